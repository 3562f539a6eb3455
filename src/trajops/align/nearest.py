"""Each series' nearest neighbours among many."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend, resolve_backend
from trajops._runtime.checks import TensorLike, can_read, check_bool, check_int
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.modes import is_recorded, is_transformed, needs_gradient, uncompiled
from trajops._runtime.ops import define_op
from trajops._runtime.progress import progress_bar
from trajops._runtime.vmap import one_at_a_time
from trajops.align.api import check_options, pairs_of, values_of
from trajops.align.op import BlockJob, Cost, Options, hard_block
from trajops.align.pairwise import BLOCK_CELLS, pairwise_dtw, work_of_a_pair
from trajops.align.series import Series, SeriesLike, as_lengths, borrowed, check_lengths, unwrapped
from trajops.align.sets import Group, SeriesSet, as_set_pair, band_in_frames

_QUERIES = 256  # At a time.
_FIRST_CANDIDATES = 256
_BLOCK_PAIRS = 1 << 19
_LEAST_WIDTH = 16
_PIECE_ELEMENTS = 1 << 22  # Of an array that must be copied or converted.


def nearest_dtw(
    x: SeriesLike | SeriesSet,
    y: SeriesLike | SeriesSet,
    *,
    k: int = 1,
    band: float | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
    progress: bool = False,
) -> tuple[Tensor, Tensor]:
    """For each of x's P series, its `k` nearest in y: their `dtw` and their indices, both `[P, k]`.

    They are the smallest of each row of `pairwise_dtw(x, y)`, nearest first, with ties to the lower index.
    That matrix is never held, and on the CPU lower bounds skip most of it. The values are differentiable.

    Trailing frames of NaN are padding. Any other NaN is an error on the CPU. Elsewhere it makes its pairs'
    values NaN, and they come last.

    Args:
        x, y: `[P, N, D]` and `[Q, M, D]`, or any form that `pairwise_dtw` takes. As `y`, a memory map is read
            a piece at a time.
        x_lengths, y_lengths: `[P]` and `[Q]`, the lengths of a padded `x` and `y`.
        k: the number of neighbours.
        band, cost: as in `pairwise_dtw`.
        progress: show a progress bar.

    >>> nearest_dtw(torch.zeros(1, 2, 1), torch.tensor([[[3.0], [0]], [[0], [1]], [[2], [2]]]), k=2)
    (tensor([[1., 8.]]), tensor([[1, 2]]))
    """
    options, progress = check_options(0.0, None, cost), check_bool("progress", progress)
    k = check_int("k", k, minimum=1)
    candidates = _Candidates(x, y, x_lengths, y_lengths, only_ends=isinstance(cost, str))
    first = candidates.queries
    if k > candidates.size:
        raise ValueError(f"k must be at most the number of series in y, {candidates.size}, got {k}")
    options = options._replace(band=band_in_frames(band, candidates.longest))
    # A cost's parameters, a transform's tensors and a trace's later inputs do not say that they need one.
    unseen = (callable(cost) and torch.is_grad_enabled()) or is_transformed() or is_recorded()
    queries, second = first.groups[0].series, candidates.head.groups[0]
    differentiable = needs_gradient(queries.frames, second.series.frames) or unseen
    if len(first.groups) == 1 and second.places.shape[0] == candidates.size:
        values, indices = _in_group(options, queries, second, k, progress)
        if not differentiable:
            return values, indices
        rows = torch.arange(len(indices), device=indices.device).repeat_interleave(k)
        pairs = pairs_of(options, queries.select(rows), second.series.select(indices.flatten()))
        again = values_of(options, pairs, values.dtype).view(values.shape)
    else:
        values, indices = _in_all_groups(options, candidates, k, progress)
        if not differentiable:
            return values, indices
        again = _values_again(options, candidates, indices)
    return torch.where(values.isfinite(), values + (again - again.detach()), again), indices


class Nearest(NamedTuple):
    values: Tensor
    indices: Tensor


class _Candidates:
    """The groups of y. An array that cannot be used in place is read a piece at a time, in each pass."""

    def __init__(self, x: Any, y: Any, x_lengths: TensorLike, y_lengths: TensorLike, only_ends: bool) -> None:
        self._y, self._lengths, self._only_ends = borrowed(unwrapped(y), beside=x), y_lengths, only_ends
        y, self._step = self._y, 0
        if not torch.compiler.is_compiling() and isinstance(y, np.ndarray) and y.size > _PIECE_ELEMENTS:
            self._step = max(_PIECE_ELEMENTS * len(y) // y.size, 1) if y.ndim in (2, 3) else 0
        if self._step:
            self._lengths = as_lengths("y_lengths", y_lengths, torch.empty(*y.shape[:2], 0, device="cpu"), 1)
            check_lengths("y_lengths", self._lengths, y.shape[1])
        queries, self.head = self._read(x, x_lengths, 0)
        self.queries = queries.unpadded("x", "x_lengths")
        self.size = len(y) if self._step else self.head.size

    def _read(self, x: Any, x_lengths: TensorLike, start: int) -> tuple[SeriesSet, SeriesSet]:
        y, lengths = self._y, self._lengths
        if self._step:
            y, lengths = (None if part is None else part[start : start + self._step] for part in (y, lengths))
        first, second = as_set_pair(x, y, x_lengths, lengths)
        if start:
            second = SeriesSet([Group(series, places + start) for series, places in second.groups])
        return first, second.unpadded("y", "y_lengths", only_ends=self._only_ends)

    def __iter__(self) -> Iterator[Group]:
        yield from self.head.groups
        for start in range(self._step, self.size, self._step) if self._step else ():
            yield from self._read(self.queries, None, start)[1].groups

    def longest(self) -> int:
        """Of both sides."""
        return max(self.queries.longest(), *(SeriesSet([group]).longest() for group in self))


def _in_group(options: Options, x: Series, y: Group, k: int, progress: bool) -> Nearest:
    """The indices count within the group."""
    if isinstance(options.cost, str):
        pairs = pairs_of(options, x.detach(), y.series.detach())
        named, width = pairs.options.cost, pairs.options.band
        assert pairs.y is not None
        found = _nearest(
            _NearestJob(pairs.x, pairs.y, x.lengths, y.series.lengths, named, width, k, progress)
        )
    else:
        with torch.no_grad():
            found = uncompiled(_search)(options, x, y.series, k, progress)
    # The search reads all of y anyway. A pass of its own, to look for NaN, could take half as long again.
    if can_read(found.met_nan) and found.met_nan:
        SeriesSet([y]).unpadded("y", "y_lengths")
    return Nearest(found.values, found.indices)


def _in_all_groups(options: Options, y: _Candidates, k: int, progress: bool) -> Nearest:
    x = y.queries
    best = [_new_results(series.frames, 0) for series, _ in x.groups]
    with progress_bar(progress, x.size * y.size, "pair") as advance:
        for group in y:
            for index, (series, places) in enumerate(x.groups):
                values, indices = _in_group(options, series, group, min(k, len(group.places)), False)
                indices, order = torch.cat([best[index].indices, group.places[indices]], 1).sort()
                values, order = torch.cat([best[index].values, values], 1).gather(1, order).sort(stable=True)
                best[index] = Nearest(values[:, :k].contiguous(), indices.gather(1, order[:, :k]))
                advance(len(places) * len(group.places))
    return Nearest._make(x.in_order(list(parts)) for parts in zip(*best, strict=True))


def _values_again(options: Options, y: _Candidates, indices: Tensor) -> Tensor:
    """The values of the chosen pairs, differentiable."""
    result = torch.empty(indices.shape, dtype=compute_dtype(y.queries.dtype), device=indices.device)
    for second, columns in y:
        for first, places in y.queries.groups:
            rows, slots = torch.isin(indices[places], columns).nonzero().T
            chosen = torch.searchsorted(columns, indices[places[rows], slots])
            pairs = pairs_of(options, first.select(rows), second.select(chosen))
            result[places[rows], slots] = values_of(options, pairs, result.dtype)
    return result


class _NearestResults(NamedTuple):
    values: Tensor
    indices: Tensor
    met_nan: Tensor  # 0-d: true if y holds a NaN, and perhaps if it holds inf.


class Merge(NamedTuple):
    """Merges the `k` smallest values so far, if any, with a block whose first index is `offset`."""

    values: Tensor
    indices: Tensor
    block: Tensor
    offset: int
    k: int


class _NearestJob(NamedTuple):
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


def _new_found(x: Tensor, k: int) -> _NearestResults:
    return _NearestResults(*_new_results(x, k), x.new_zeros((), dtype=torch.bool))


def _search(options: Options, x: Series, y: Series, k: int, progress: bool) -> _NearestResults:
    values, indices, met_nan = _new_found(x.frames, k)
    with progress_bar(progress, len(x.frames) * len(y.frames), "pair") as advance:
        for top in range(0, len(x.frames), _QUERIES):
            rows = slice(top, top + _QUERIES)
            values[rows], indices[rows], met_nan = _search_all(options, x.select(rows), y, k, advance)
    return _NearestResults(values, indices, met_nan)


def _search_all(
    options: Options, x: Series, y: Series, k: int, advance: Callable[[int], object]
) -> _NearestResults:
    """Blocks of candidates grow, and each need only beat the k-th best before it."""
    best, start, count = _new_results(x.frames, 0), 0, len(x.frames)
    first_row = x.frames.new_zeros((), dtype=best.values.dtype)  # Its sum: a NaN in y shows in every row.
    quick = BLOCK_CELLS // (count * work_of_a_pair(x.frames, y.frames, options.band))
    prunes = quick >= _LEAST_WIDTH and resolve_backend(chosen_backend(), ("numba",), x.frames) == "numba"
    widest = min(_BLOCK_PAIRS // count, quick // _LEAST_WIDTH * _LEAST_WIDTH if prunes else _BLOCK_PAIRS)
    while start < len(y.frames):
        part = y.select(
            slice(start, start + (min(3 * start, widest) if start else max(k, _FIRST_CANDIDATES)))
        )
        if start and prunes and isinstance(options.cost, str):
            limits = best.values[:, -1].nan_to_num(math.inf, math.inf)
            job = BlockJob(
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
        first_row += block[0].sum()
        advance(block.numel())
    return _NearestResults(*best, first_row.isnan())


def _merge_by_sorting(job: Merge) -> Nearest:
    indices = torch.arange(job.offset, job.offset + job.block.shape[1], device=job.block.device)
    values, order = torch.cat([job.values, job.block], 1).sort(stable=True)
    indices = torch.cat([job.indices, indices.expand_as(job.block)], 1)
    return Nearest(values[:, : job.k].contiguous(), indices.gather(1, order[:, : job.k]))


def _run(job: _NearestJob) -> _NearestResults:
    x, y = Series(job.x, job.x_lengths), Series(job.y, job.y_lengths)
    return _search(check_options(0.0, job.band, job.cost), x, y, job.k, job.progress)


_merge = define_op(
    "merge_nearest",
    Merge,
    results=Nearest,
    bodies={"torch": _merge_by_sorting, "numba": "trajops.align.cpu.across.all_pairs:merge"},
    fake=lambda job: _new_results(job.block, job.k),
)
# An op of its own, so that a compiler sees one call and not the loop.
_nearest = define_op(
    "nearest_dtw",
    _NearestJob,
    results=_NearestResults,
    bodies={"torch": _run},
    fake=lambda job: _new_found(job.x, job.k),
    vmap=one_at_a_time,
    on_host=True,
)
