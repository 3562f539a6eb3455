"""Finding queries in a long stream, a piece at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend, resolve_backend
from trajops._runtime.checks import (
    TensorLike,
    check_bool,
    check_choice,
    check_device,
    check_float,
    check_int,
    describe,
)
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops._runtime.memory import as_array, check_fits
from trajops._runtime.modes import check_not_traced, uncompiled
from trajops._runtime.ops import define_op
from trajops._runtime.progress import progress_bar
from trajops._runtime.vmap import one_at_a_time
from trajops.align._costs import cosine_features
from trajops.align._matches import BLOCK, BestWindows, best_of_any_length, summarise
from trajops.align._op import band_width
from trajops.align._options import NAMED_COSTS
from trajops.align._search_ops import (
    Stretch,
    Windows,
    match_ends,
    normalized,
    score_copied_windows,
    score_windows,
)
from trajops.align._series import Series, SeriesLike, as_frames, as_series, is_padded, unwrapped

_QUERIES = 16  # At a time.
_FIRST_PIECE = 4096  # Windows. Pieces grow, and each need only beat the windows before it.
_PIECE_ELEMENTS, _PIECE_CELLS = 1 << 18, 1 << 31
_GPU_SCALE = 16  # A GPU's pieces are that many times as large, or they would not fill it.


def dtw_search(
    query: SeriesLike,
    stream: TensorLike,
    *,
    k: int = 1,
    fixed_length: bool = False,
    band: int | None = None,
    normalize: bool = False,
    cost: str = "sqeuclidean",
    penalty: float = 0.0,
    progress: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` best matches of each query in one stream that do not overlap.

    They are what you would get by taking the best match, forbidding its frames, and searching again, k times.
    Ties go to the earlier end. No match covers a NaN. There is no gradient.

    Args:
        query: `[Q, N, D]`, a list of series of one length, or `[N]`, which is a batch of one.
        stream: `[M, D]` or `[M]`. It is read and converted a piece at a time, so a memory map may be larger
            than the memory.
        k: the matches for each query.
        fixed_length: a match has N frames. By default it has any number.
        band: that of `dtw`. It needs `fixed_length`.
        normalize: give each channel of the query, and of every window, mean 0 and deviation 1; a constant
            one becomes 0. It needs `fixed_length`.
        cost: `"sqeuclidean"`, `"euclidean"`, `"manhattan"` or `"cosine"`.
        penalty: that of `dtw`. It makes a match pay for being longer or shorter than the query.
        progress: show a progress bar.

    Returns:
        `values, starts, ends`, each `[Q, k]` and best first: `dtw` with `stream[start:end]`. A slot with no
        match holds inf, -1, -1; the value is NaN if the query holds one.

    >>> dtw_search(torch.tensor([1.0, 2]), torch.tensor([5.0, 1, 1, 2, 7]))
    (tensor([[0.]]), tensor([[2]]), tensor([[4]]))
    """
    k, cost = check_int("k", k, minimum=1), check_choice("cost", cost, NAMED_COSTS)
    fixed_length, normalize = check_bool("fixed_length", fixed_length), check_bool("normalize", normalize)
    if not fixed_length and (band is not None or normalize):
        raise ValueError(
            f"fixed_length must be True with {'normalize' if normalize else 'a band'}, got False"
        )
    penalty, progress = check_float("penalty", penalty, minimum=0), check_bool("progress", progress)
    stream = as_frames("stream", stream).numpy() if isinstance(stream, list | tuple) else unwrapped(stream)
    queries = _as_queries(query, stream.device if isinstance(stream, Tensor) else None)
    try:  # None of the stream is copied here.
        sample = as_frames(
            "stream", stream[:0] if is_padded(stream) and stream.ndim else stream, queries.device
        )
    except TypeError:
        raise TypeError(f"stream must hold floats or integers, got {describe(stream)}") from None
    check_device("stream", sample, queries.device, "query")
    channels = None if sample.is_nested or sample.ndim not in (1, 2) else (*sample.shape, 1)[1]
    if channels is None or (len(queries) and channels != queries.shape[2]):
        raise ValueError(f"stream must be [time, {queries.shape[2]}], as query has, got {describe(stream)}")
    stream = stream[:, None] if sample.ndim == 1 else stream
    band = None if band is None else band_width(check_int("band", band, minimum=0), *[queries.shape[1]] * 2)
    queries = queries.detach().to(compute_dtype(torch.promote_types(queries.dtype, sample.dtype)))
    held = stream.detach() if isinstance(stream, Tensor) else sample
    job = _Job(queries, held, k, fixed_length, band, normalize, cost, penalty, progress)
    if isinstance(stream, Tensor):
        values, starts, ends = _search_tensor(job)
    else:
        check_not_traced("dtw_search of an array")
        values, starts, ends = uncompiled(_search)(job, stream)
    return values, starts, ends


def _as_queries(query: SeriesLike, device: torch.device | None) -> Tensor:
    given = unwrapped(query)
    if isinstance(given, list | tuple) and given and isinstance(given[0], int | float | np.number):
        given = as_frames("query", given, device)
    if is_padded(given) and given.ndim == 1:
        given = given[None, :, None]
    queries, lengths = as_series("query", given, "lengths", None, device)
    if lengths is not None and not (lengths == queries.shape[1]).all():
        raise ValueError(f"query must hold series of one length, got {describe(lengths.tolist())}")
    return queries


class _Job(NamedTuple):
    queries: Tensor
    stream: Tensor
    k: int
    fixed_length: bool
    band: int | None
    normalize: bool
    cost: str
    penalty: float
    progress: bool


class _Found(NamedTuple):
    values: Tensor
    starts: Tensor
    ends: Tensor


def _search(job: _Job, stream: Tensor | np.ndarray) -> _Found:
    queries = job.queries.to(wide_dtype(job.queries.device))
    if len(stream) > 2 / torch.finfo(queries.dtype).eps:  # Starts are kept as floats.
        raise ValueError(f"stream must have at most 2**24 frames on {queries.device}, got {len(stream):,}")
    check_fits(f"a result of k = {job.k:,}", 24 * len(queries) * job.k, torch.device("cpu"))
    found = np.full((3, len(queries), job.k), -1.0)
    found[0] = np.where(as_array(queries.isnan().any((1, 2))), math.nan, math.inf)[:, None]
    finite = np.flatnonzero(as_array(queries.isfinite().all((1, 2))))
    positions = max(len(stream) - job.fixed_length * (queries.shape[1] - 1), 0)
    with progress_bar(job.progress, len(finite) * positions, "frame") as advance:
        for first in range(0, len(finite) if positions else 0, _QUERIES):
            chosen = finite[first : first + _QUERIES].tolist()
            scan = _Scan(job._replace(queries=queries[chosen]), stream)
            every = scan.windows(positions, advance) if job.fixed_length else scan.any_length(advance)
            for index, best in zip(chosen, every, strict=True):
                found[:, index, : best.shape[1]] = best
    dtypes = job.queries.dtype, torch.int64, torch.int64
    return _Found._make(
        torch.tensor(part, dtype=dtype, device=queries.device)
        for part, dtype in zip(found, dtypes, strict=True)
    )


class _Scan:
    """The search of a stream for a few finite queries. Both kinds give each query's matches, best first."""

    def __init__(self, job: _Job, stream: Tensor | np.ndarray) -> None:
        queries, (count, length, channels) = job.queries, job.queries.shape
        queries = normalized(queries) if job.normalize else queries
        # The cosine of normalised windows is no distance between the stream's frames, so those are copied.
        self.by_features = job.cost == "cosine" and not job.normalize
        if self.by_features:
            queries, job = cosine_features(Series(queries, None), 0), job._replace(cost="sqeuclidean")
        self.job, self.stream, self.queries = job, stream, queries
        width = min(length, 2 * band_width(job.band, length, length) + 8) if job.fixed_length else 1
        cells = count * length * width * channels
        scale = _GPU_SCALE if resolve_backend(chosen_backend(), ("triton",), queries) == "triton" else 1
        self.piece = scale * max(min(_PIECE_ELEMENTS // max(count, channels), _PIECE_CELLS // cells), 16)
        self.piece_blocks = max(self.piece // BLOCK, 1)

    def read(self, frames: slice | np.ndarray) -> Tensor:
        piece = as_frames("stream", self.stream[frames], self.queries.device).to(self.queries.dtype)
        return cosine_features(Series(piece[None], None), 1)[0] if self.by_features else piece

    def windows(self, positions: int, advance: Callable[[int], object]) -> list[np.ndarray]:
        job, queries, length = self.job, self.queries, self.queries.shape[1]
        score = score_copied_windows if job.cost == "cosine" else score_windows
        every, start = [BestWindows(job.k, length) for _ in queries], 0
        while start < positions:
            stop = min(start + min(max(2 * start, _FIRST_PIECE), self.piece), positions)
            piece, limits = self.read(slice(start, stop + length - 1)), [best.limit for best in every]
            windows = Windows(queries, piece, queries.new_tensor(limits), job.band, job.normalize, job.cost)
            for query, best, values in zip(queries, every, as_array(score(windows)), strict=True):
                # A penalty only adds to a value, so few windows have to be scored again with it.
                if job.penalty and len(hopeful := np.flatnonzero(values < best.limit)):
                    starts = torch.tensor(hopeful, device=piece.device)
                    again = score_copied_windows(windows._replace(queries=query[None]), job.penalty, starts)
                    values = np.full(len(values), math.inf)
                    values[hopeful] = as_array(again[0])
                best.add(values, start)
            advance(len(queries) * (stop - start))
            start = stop
        return [best.best() for best in every]

    def any_length(self, advance: Callable[[int], object]) -> list[np.ndarray]:
        def pieces() -> Iterator[Tensor]:
            for start in range(0, len(self.stream), size := self.piece_blocks * BLOCK):
                yield (piece := self.read(slice(start, start + size)))
                advance(len(self.queries) * len(piece))

        return [
            best_of_any_length(blocks, self.job.k, partial(self._sweep_again, query[None]))
            for query, blocks in zip(self.queries, self._sweep(self.queries, pieces()), strict=True)
        ]

    def _sweep(self, queries: Tensor, pieces: Iterable[Tensor]) -> np.ndarray:
        """The summaries of the blocks of the stream that these pieces form."""
        column, offset = queries.new_full((len(queries), 2, queries.shape[1]), math.inf), 0
        kept = bytearray()  # A small array for each piece would keep glibc from reusing the pieces' memory.
        for piece in pieces:
            stretch = Stretch(queries, piece, column, offset, self.job.cost, self.job.penalty)
            values, starts, column = match_ends(stretch)
            kept += summarise(as_array(values), as_array(starts), offset).tobytes()
            offset += len(piece)
        return np.frombuffer(kept).reshape(-1, len(queries), 4).transpose(1, 2, 0)

    def _sweep_again(self, query: Tensor, numbers: np.ndarray, matches: np.ndarray) -> np.ndarray:
        """The blocks with these numbers are swept as one stream, with NaN where no path may go."""
        bounds = np.sort(matches[1:].astype(np.int64), axis=None)
        inside, after_gap = np.arange(len(bounds) + 1) % 2 == 1, np.diff(numbers, prepend=-1) > 1

        def pieces() -> Iterator[Tensor]:
            for first in range(0, len(numbers), self.piece_blocks):
                part = slice(first, first + self.piece_blocks)
                frames = (numbers[part, None] * BLOCK + np.arange(BLOCK)).ravel()
                frames = frames[: frames.searchsorted(len(self.stream))]
                forbidden = inside.repeat(np.diff(frames.searchsorted(bounds), prepend=0, append=len(frames)))
                forbidden[::BLOCK] |= after_gap[part]
                piece = self.read(frames)
                yield piece.masked_fill_(torch.as_tensor(forbidden[:, None], device=piece.device), math.nan)

        (blocks,) = self._sweep(query, pieces())
        blocks[1:] += (numbers - np.arange(len(numbers))) * BLOCK
        return blocks


# An op of its own, so that a compiler sees one call and not the loop.
_search_tensor = define_op(
    "dtw_search",
    _Job,
    results=_Found,
    bodies={"torch": lambda job: _search(job, job.stream)},
    fake=lambda job: _Found._make(
        job.queries.new_empty(len(job.queries), job.k, dtype=dtype)
        for dtype in (None, torch.int64, torch.int64)
    ),
    vmap=one_at_a_time,
)
