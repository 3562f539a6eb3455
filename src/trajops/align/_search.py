"""Finding queries in a long stream, a piece at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend, resolve_backend
from trajops._runtime.checks import TensorLike, check_bool, check_choice, check_device, check_int, describe
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops._runtime.memory import as_array, check_fits
from trajops._runtime.modes import check_not_traced, uncompiled
from trajops._runtime.ops import define_op
from trajops._runtime.progress import progress_bar
from trajops._runtime.vmap import one_at_a_time
from trajops.align._costs import cosine_features
from trajops.align._matches import Matches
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
from trajops.align._series import Series, SeriesLike, as_floats, as_series

_QUERIES = 16  # At a time.
_FIRST_PIECE = 4096  # Frames. Pieces grow, and each need only beat the matches before it.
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
    progress: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` best matches of each query in one stream that do not overlap.

    The candidates are the best match that ends at each frame. One that overlaps a better, chosen match is
    passed over, and ties go to the earlier end. No match covers a NaN. There is no gradient.

    Args:
        query: `[Q, N, D]`.
        stream: `[M, D]`. It is read a piece at a time, so a memory map may be larger than the memory.
        k: the matches for each query.
        fixed_length: a match has N frames. By default it has any number.
        band: that of `dtw`. It needs `fixed_length`.
        normalize: give each channel of the query, and of every window, mean 0 and deviation 1; a constant
            one becomes 0. It needs `fixed_length`.
        cost: `"sqeuclidean"`, `"euclidean"`, `"manhattan"` or `"cosine"`.
        progress: show a progress bar.

    Returns:
        `values, starts, ends`, each `[Q, k]` and best first: `dtw` with `stream[start:end]`. A slot with no
        match holds inf, -1, -1; the value is NaN if the query holds one.

    >>> dtw_search(torch.tensor([[[1.0], [2.0]]]), torch.tensor([[5.0], [1], [1], [2], [7]]))
    (tensor([[0.]]), tensor([[2]]), tensor([[4]]))
    """
    k, cost = check_int("k", k, minimum=1), check_choice("cost", cost, NAMED_COSTS)
    fixed_length, normalize = check_bool("fixed_length", fixed_length), check_bool("normalize", normalize)
    if not fixed_length and (band is not None or normalize):
        raise ValueError(
            f"fixed_length must be True with {'normalize' if normalize else 'a band'}, got False"
        )
    queries, lengths = as_series(
        "query", query, "lengths", None, stream.device if isinstance(stream, Tensor) else None
    )
    if lengths is not None and not (lengths == queries.shape[1]).all():
        raise ValueError(f"query must hold series of one length, got {describe(lengths.tolist())}")
    if isinstance(stream, np.ndarray) and stream.dtype.kind != "f":
        raise TypeError(f"stream must be float16, float32 or float64, got {describe(stream)}")
    # None of an array is copied here.
    sample = as_floats(
        "stream", stream[:0] if isinstance(stream, np.ndarray) and stream.ndim else stream, queries.device
    )
    check_device("stream", sample, queries.device, "query")
    if sample.is_nested or sample.ndim != 2 or (len(queries) and sample.shape[1] != queries.shape[2]):
        hint = ": add a channel axis with stream[:, None]" if sample.ndim == 1 else ""
        raise ValueError(
            f"stream must be [time, {queries.shape[2]}], as query has, got {describe(stream)}{hint}"
        )
    band = None if band is None else band_width(check_int("band", band, minimum=0), *[queries.shape[1]] * 2)
    queries = queries.detach().to(compute_dtype(torch.promote_types(queries.dtype, sample.dtype)))
    job = _Job(
        queries, sample.detach(), k, fixed_length, band, normalize, cost, check_bool("progress", progress)
    )
    if isinstance(stream, Tensor):
        values, starts, ends = _search_tensor(job)
    else:
        check_not_traced("dtw_search of an array")
        values, starts, ends = uncompiled(_search)(job, stream)
    return values, starts, ends


class _Job(NamedTuple):
    queries: Tensor
    stream: Tensor
    k: int
    fixed_length: bool
    band: int | None
    normalize: bool
    cost: str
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
        for first in range(0, len(finite), _QUERIES):
            chosen = finite[first : first + _QUERIES].tolist()
            every = _scan(job._replace(queries=queries[chosen]), stream, positions, advance)
            for index, matches in zip(chosen, every, strict=True):
                best = matches.best()
                found[:, index, : best.shape[1]] = best
    dtypes = job.queries.dtype, torch.int64, torch.int64
    return _Found._make(
        torch.tensor(part, dtype=dtype, device=queries.device)
        for part, dtype in zip(found, dtypes, strict=True)
    )


def _scan(
    job: _Job, stream: Tensor | np.ndarray, positions: int, advance: Callable[[int], object]
) -> list[Matches]:
    queries, cost, (count, length, channels) = job.queries, job.cost, job.queries.shape
    queries = normalized(queries) if job.normalize else queries
    # The cosine of normalised windows is no distance between the stream's frames, so those are copied out.
    by_features = cost == "cosine" and not job.normalize
    if by_features:
        queries, cost = cosine_features(Series(queries, None), 0), "sqeuclidean"
    score = score_copied_windows if cost == "cosine" else score_windows
    cells = length * (min(length, 2 * band_width(job.band, length, length) + 8) if job.fixed_length else 1)
    scale = _GPU_SCALE if resolve_backend(chosen_backend(), ("triton",), queries) == "triton" else 1
    fitting = min(_PIECE_ELEMENTS // max(count, channels), _PIECE_CELLS // (count * cells * channels))
    longest = scale * max(fitting, 16)
    every = [Matches(job.k) for _ in queries]
    column, start = queries.new_full((count, 2, length), math.inf), 0
    while start < positions:
        stop = min(start + min(max(2 * start, _FIRST_PIECE), longest), positions)
        piece = as_floats("stream", stream[start : stop + job.fixed_length * (length - 1)], queries.device)
        piece = piece.to(queries.dtype)
        piece = cosine_features(Series(piece[None], None), 1)[0] if by_features else piece
        if job.fixed_length:
            limits = queries.new_tensor([matches.limit for matches in every])
            scores = as_array(score(Windows(queries, piece, limits, job.band, job.normalize, cost)))
            for matches, values in zip(every, scores, strict=True):
                matches.add(values, length, start + length)
        else:
            *ends, column = match_ends(Stretch(queries, piece, column, start, cost))
            for matches, values, starts in zip(every, *map(as_array, ends), strict=True):
                matches.add(values, starts, start + 1)
        advance(count * (stop - start))
        start = stop
    return every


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
