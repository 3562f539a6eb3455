"""Finding queries in a long stream, a piece at a time, and the k best matches that do not overlap.

Matches are held as the columns of a float64 array, whose first rows are the value, the start and the end. One
match is *better* than another if its value is lower, or equal with an earlier end.
"""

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
from trajops.align.api import NAMED_COSTS
from trajops.align.op import band_width
from trajops.align.search_op import (
    SearchWindows,
    Stretch,
    match_ends,
    normalized,
    score_copied_windows,
    score_windows,
)
from trajops.align.series import (
    Series,
    SeriesLike,
    as_frames,
    as_series,
    cosine_features,
    is_padded,
    unwrapped,
)

BLOCK = 512
_MOST_AT_ONCE = 4096  # Testing so many matches against each other can take the square of it.


class BestWindows:
    """Windows of one length, which come in order. Forbidding frames changes no other window's value.

    A window overlaps at most two that are apart. So once 2k - 1 are apart, nothing worse than all of them can
    be among the k chosen, and it is dropped.
    """

    def __init__(self, k: int, length: int) -> None:
        self.limit = math.inf  # What a later window must be below.
        self._k, self._length, self._settled = k, length, 0
        self._pool = np.empty((3, 0))

    def add(self, values: np.ndarray, first_start: int) -> None:
        kept = np.flatnonzero(values < self.limit)
        if not len(kept):
            return
        added = [values[kept], kept + first_start, kept + first_start + self._length]
        self._pool = pool = np.concatenate([self._pool, added], 1)
        if 4 * pool.shape[1] < 5 * self._settled:  # Choosing takes as long as the pool is.
            return
        if len(apart := self._choose(2 * self._k - 1)) == 2 * self._k - 1:
            self.limit = pool[0, apart[-1]]
            self._pool = pool[:, ~_is_better(pool[:, apart[-1]], pool)]
        self._settled = self._pool.shape[1]

    def best(self) -> np.ndarray:
        return self._pool[:, self._choose(self._k)]

    def _choose(self, count: int) -> list[int]:
        values, starts, ends = self._pool
        left = np.full((len(values) // BLOCK + 1, BLOCK), math.inf)
        left.flat[: len(values)] = values
        least, chosen = left.min(1), list[int]()
        while len(chosen) < count and least[block := int(least.argmin())] < math.inf:
            chosen.append(best := block * BLOCK + int(left[block].argmin()))
            first, stop = ends.searchsorted(starts[best], "right"), starts.searchsorted(ends[best])
            left.reshape(-1)[first:stop] = math.inf
            blocks = slice(first // BLOCK, stop // BLOCK + 1)
            least[blocks] = left[blocks].min(1)
        return chosen


def summarise(values: np.ndarray, starts: np.ndarray, offset: int) -> np.ndarray:
    """`[blocks, Q, 4]`, from the best match that ends at each frame from `offset` on, `[Q, M]`.

    For each `BLOCK` of frames: the best match that ends in it, and the earliest start of any that does.
    """
    if spare := -values.shape[1] % BLOCK:
        filler = np.full((len(values), spare), math.inf)
        values, starts = np.hstack([values, filler]), np.hstack([starts, filler])
    values, starts = (part.reshape(len(part), -1, BLOCK) for part in (values, starts))
    best = values.argmin(2, keepdims=True)
    ends = best[..., 0] + offset + 1 + BLOCK * np.arange(values.shape[1])
    earliest = starts.min(2, initial=math.inf, where=values < math.inf)
    value, start = (np.take_along_axis(part, best, 2)[..., 0] for part in (values, starts))
    return np.stack([value, start, ends, earliest], dtype=np.float64).T


def best_of_any_length(
    blocks: np.ndarray, k: int, sweep: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """The best k matches of one query, from the summaries `[4, blocks]` of the whole stream.

    Forbidding frames changes only the paths that cross them, and makes those shorter and no cheaper. So a
    match that no better block reaches will be chosen in its turn, whatever is chosen before it. A round takes
    many such matches, and sweeps again only the blocks that reach one of them.

    `sweep(numbers, forbidden)` summarises the blocks with these ascending numbers, in one pass. No path may
    cross a frame of the `forbidden` matches, or the first frame after a gap in the numbers.
    """
    found, blocks = np.empty((3, 0)), blocks[:, blocks[0] < math.inf]
    while blocks.shape[1]:
        taken = _unrivalled(blocks, min(2 * k, _MOST_AT_ONCE))
        found = np.hstack([found, taken])
        found = found[:, np.lexsort((found[2], found[0]))[:k]]
        if found.shape[1] == k:
            blocks = blocks[:, _is_better(blocks, found[:, -1])]
        # The first match that ends after a block's earliest start is the one that it may reach.
        numbers = _numbers(blocks)
        reached = np.append(taken[1], math.inf)[taken[2].searchsorted(blocks[3], "right")]
        if len(stale := np.flatnonzero(reached < (numbers + 1) * BLOCK)):
            # The sweep must begin before a block's earliest start.
            swept = _covered(np.maximum(blocks[3, stale].astype(np.int64) - 1, 0) // BLOCK, numbers[stale])
            blocks[:, stale] = sweep(swept, found)[:, swept.searchsorted(numbers[stale])]
            kept = _is_better(blocks, found[:, -1]) if found.shape[1] == k else blocks[0] < math.inf
            blocks = blocks if kept.all() else blocks[:, kept]
    return found


def _is_better(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[0] < second[0]) | ((first[0] == second[0]) & (first[2] < second[2]))


def _numbers(blocks: np.ndarray) -> np.ndarray:
    return (blocks[2].astype(np.int64) - 1) // BLOCK


def _unrivalled(blocks: np.ndarray, count: int) -> np.ndarray:
    """Of the best `count` blocks' matches, those that no better block reaches, in the stream's order."""
    best = blocks[0].argsort(kind="stable")[:count]
    ranks = best.argsort()
    blocks = blocks[:, best[ranks]]
    earliest = np.minimum.accumulate(blocks[3, ::-1])[::-1]
    first, stop = _numbers(blocks).searchsorted(blocks[1] // BLOCK), earliest.searchsorted(blocks[2])
    least = np.minimum.reduceat(np.append(ranks, 0), np.stack([first, stop], 1).ravel())[::2]
    return blocks[:3, least == ranks]


def _covered(firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """The integers that lie in any of these closed ranges, whose `lasts` ascend."""
    firsts = np.minimum.accumulate(firsts[::-1])[::-1]
    counts = lasts + 1 - np.maximum(firsts, np.append(0, lasts[:-1] + 1))
    return np.repeat(lasts + 1 - counts.cumsum(), counts) + np.arange(counts.sum())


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

    A search of any length keeps 32 bytes for each query and 512 frames. `normalize` uses the population's
    deviation, and is accurate for deviations from 1e-150 to 1e150.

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
    job = _SearchJob(queries, held, k, fixed_length, band, normalize, cost, penalty, progress)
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


class _SearchJob(NamedTuple):
    queries: Tensor
    stream: Tensor
    k: int
    fixed_length: bool
    band: int | None
    normalize: bool
    cost: str
    penalty: float
    progress: bool


class _SearchResults(NamedTuple):
    values: Tensor
    starts: Tensor
    ends: Tensor


def _search(job: _SearchJob, stream: Tensor | np.ndarray) -> _SearchResults:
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
    return _SearchResults._make(
        torch.tensor(part, dtype=dtype, device=queries.device)
        for part, dtype in zip(found, dtypes, strict=True)
    )


class _Scan:
    """The search of a stream for a few finite queries. Both kinds give each query's matches, best first."""

    def __init__(self, job: _SearchJob, stream: Tensor | np.ndarray) -> None:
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
            windows = SearchWindows(
                queries, piece, queries.new_tensor(limits), job.band, job.normalize, job.cost
            )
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
    _SearchJob,
    results=_SearchResults,
    bodies={"torch": lambda job: _search(job, job.stream)},
    fake=lambda job: _SearchResults._make(
        job.queries.new_empty(len(job.queries), job.k, dtype=dtype)
        for dtype in (None, torch.int64, torch.int64)
    ),
    vmap=one_at_a_time,
    on_host=True,
)
