"""Each series' nearest neighbours among many."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend, resolve_backend
from trajops._runtime.checks import TensorLike, check_bool, check_int
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.modes import is_recorded, is_transformed, needs_gradient, uncompiled
from trajops._runtime.ops import define_op
from trajops._runtime.progress import progress_bar
from trajops._runtime.vmap import one_at_a_time
from trajops.align._op import Block, hard_block
from trajops.align._options import Cost, Options, check_options
from trajops.align._pairwise import BLOCK_CELLS, pairwise_dtw, work_of_a_pair
from trajops.align._series import Series, SeriesLike, as_series_pair, borrowed, check_lengths

_QUERIES = 256  # At a time.
_FIRST_CANDIDATES = 256
_BLOCK_PAIRS = 1 << 19
_LEAST_WIDTH = 16


def nearest_dtw(
    x: SeriesLike,
    y: SeriesLike,
    *,
    k: int = 1,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
    progress: bool = False,
) -> tuple[Tensor, Tensor]:
    """For each of x's P series, its `k` nearest in y: their `dtw` and their indices, both `[P, k]`.

    They are the smallest of each row of `pairwise_dtw(x, y)`, nearest first, with ties to the lower index and
    NaN last. That matrix is never held, and on the CPU lower bounds skip most of it. The values are
    differentiable.

    Args:
        x, y: `[P, N, D]` and `[Q, M, D]`, or any form that `soft_dtw` takes.
        x_lengths, y_lengths: `[P]` and `[Q]`, the lengths of a padded `x` and `y`.
        k: the number of neighbours.
        band, cost: as in `soft_dtw`.
        progress: show a progress bar.

    >>> nearest_dtw(torch.zeros(1, 2, 1), torch.tensor([[[3.0], [0]], [[0], [1]], [[2], [2]]]), k=2)
    (tensor([[1., 8.]]), tensor([[1, 2]]))
    """
    options, progress = check_options(0.0, band, cost), check_bool("progress", progress)
    first, second = as_series_pair(x, borrowed(y, beside=x), x_lengths, y_lengths, matched=False)
    k = check_int("k", k, minimum=1)
    if k > len(second.frames):
        raise ValueError(f"k must be at most the number of series in y, {len(second.frames)}, got {k}")
    if isinstance(cost, str):
        pairs = options.pairs(first.detach(), second.detach())
        named, width = pairs.settings.cost, pairs.settings.band
        assert pairs.y is not None
        values, indices = _nearest(
            _Job(pairs.x, pairs.y, first.lengths, second.lengths, named, width, k, progress)
        )
    else:
        with torch.no_grad():
            values, indices = uncompiled(_search)(options, first, second, k, progress)
    # A cost's parameters, a transform's tensors and a trace's later inputs do not say that they need one.
    unseen = (callable(cost) and torch.is_grad_enabled()) or is_transformed() or is_recorded()
    if not (needs_gradient(first.frames, second.frames) or unseen):
        return values, indices
    queries = torch.arange(len(indices), device=indices.device).repeat_interleave(k)
    again = options.values(
        options.pairs(first.select(queries), second.select(indices.flatten())), values.dtype
    )
    again = again.view(values.shape)
    return torch.where(values.isfinite(), values + (again - again.detach()), again), indices


class Nearest(NamedTuple):
    values: Tensor
    indices: Tensor


class Merge(NamedTuple):
    """The `k` smallest of those so far, which may be none, and of a block whose first index is `offset`."""

    values: Tensor
    indices: Tensor
    block: Tensor
    offset: int
    k: int


class _Job(NamedTuple):
    x: Tensor
    y: Tensor
    x_lengths: Tensor | None
    y_lengths: Tensor | None
    cost: str
    band: int | None
    k: int
    progress: bool


def _new_results(x: Tensor, k: int) -> Nearest:
    return Nearest(
        x.new_empty(len(x), k, dtype=compute_dtype(x.dtype)), x.new_empty(len(x), k, dtype=torch.int64)
    )


def _search(options: Options, x: Series, y: Series, k: int, progress: bool) -> Nearest:
    check_lengths("x_lengths", x.lengths, x.frames.shape[1])
    check_lengths("y_lengths", y.lengths, y.frames.shape[1])
    results = _new_results(x.frames, k)
    with progress_bar(progress, len(x.frames) * len(y.frames), "pair") as advance:
        for top in range(0, len(x.frames), _QUERIES):
            rows = slice(top, top + _QUERIES)
            results.values[rows], results.indices[rows] = _search_all(options, x.select(rows), y, k, advance)
    return results


def _search_all(options: Options, x: Series, y: Series, k: int, advance: Callable[[int], object]) -> Nearest:
    """Blocks of candidates grow, and each need only beat the k-th best before it."""
    best, start, count = _new_results(x.frames, 0), 0, len(x.frames)
    quick = BLOCK_CELLS // (count * work_of_a_pair(x.frames, y.frames, options.band))
    prunes = quick >= _LEAST_WIDTH and resolve_backend(chosen_backend(), ("numba",), x.frames) == "numba"
    widest = min(_BLOCK_PAIRS // count, quick // _LEAST_WIDTH * _LEAST_WIDTH if prunes else _BLOCK_PAIRS)
    while start < len(y.frames):
        part = y.select(
            slice(start, start + (min(3 * start, widest) if start else max(k, _FIRST_CANDIDATES)))
        )
        if start and prunes and isinstance(options.cost, str):
            limits = best.values[:, -1].nan_to_num(math.inf, math.inf)
            job = Block(
                x.frames, part.frames, x.lengths, part.lengths, options.cost, options.band, False, limits
            )
            block = hard_block(job)
        else:
            block = pairwise_dtw(
                x.frames,
                part.frames,
                band=options.band,
                x_lengths=x.lengths,
                y_lengths=part.lengths,
                cost=options.cost,
            )
        best, start = _merge(Merge(*best, block, start, k)), start + len(part.frames)
        advance(block.numel())
    return best


def _merge_by_sorting(job: Merge) -> Nearest:
    indices = torch.arange(job.offset, job.offset + job.block.shape[1], device=job.block.device)
    values, order = torch.cat([job.values, job.block], 1).sort(stable=True)
    indices = torch.cat([job.indices, indices.expand_as(job.block)], 1)
    return Nearest(values[:, : job.k].contiguous(), indices.gather(1, order[:, : job.k]))


def _run(job: _Job) -> Nearest:
    x, y = Series(job.x, job.x_lengths), Series(job.y, job.y_lengths)
    return _search(check_options(0.0, job.band, job.cost), x, y, job.k, job.progress)


_merge = define_op(
    "merge_nearest",
    Merge,
    results=Nearest,
    bodies={"torch": _merge_by_sorting, "numba": "trajops.align._numba.smallest:merge"},
    fake=lambda job: _new_results(job.block, job.k),
)
# An op of its own, so that a compiler sees one call and not the loop.
_nearest = define_op(
    "nearest_dtw",
    _Job,
    results=Nearest,
    bodies={"torch": _run},
    fake=lambda job: _new_results(job.x, job.k),
    vmap=one_at_a_time,
)
