"""Every series against every other, in chunks: memory stays bounded, and Ctrl-C is heard between them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.backend import resolve_backend
from trajops._runtime.checks import TensorLike, check_bool
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops._runtime.memory import check_fits
from trajops._runtime.modes import is_recorded, uncompiled
from trajops._runtime.progress import progress_bar
from trajops._runtime.rows import add_rows
from trajops.align.api import (
    check_divergence,
    check_options,
    divergence_of,
    pairs_of,
    rounding_error,
    scales_penalty,
    values_of,
    wide_values_of,
)
from trajops.align.autograd import check_gamma, gradients_of, times
from trajops.align.op import (
    BlockJob,
    Cost,
    Options,
    Pairs,
    band_width,
    hard_block,
    is_plain,
    is_symmetric,
    padded_sizes,
)
from trajops.align.series import Series, SeriesLike, check_lengths
from trajops.align.sets import SeriesSet, as_set, as_set_pair, band_in_frames

_CHUNK_CELLS = {"torch": 1 << 24, "numba": 1 << 27, "host": 1 << 27, "triton": 1 << 31}
_CHUNK_ELEMENTS = 1 << 23  # Of the series or the cost matrices that a chunk copies.
BLOCK_CELLS = 1 << 31
_BLOCK_MULTIPLE = 16


def pairwise_dtw(
    x: SeriesLike | SeriesSet,
    y: SeriesLike | SeriesSet | None = None,
    *,
    gamma: float | Tensor = 0.0,
    divergence: bool = False,
    band: float | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
    progress: bool = False,
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> Tensor:
    """`[P, Q]`: each of x's P series against each of y's Q. It is differentiable.

    It works in chunks, which its backward pass computes again. In a list, a few long series do not pad the
    others. `[P, 1]` is refused, as it may be one series. With open ends, or `"asymmetric"` or `"monotonic"`
    steps, the result is not symmetric.

    Args:
        x: `[P, N, D]`, any form that `soft_dtw` takes, or for one channel `[P, N]`, also as a DataFrame.
        y: `[Q, M, D]`. By default `x`, which with a named cost and symmetric steps takes half the work.
        x_lengths, y_lengths: `[P]` and `[Q]`, the lengths of a padded `x` and `y`.
        gamma: 0 for `dtw`; more, or a 0-d tensor, for `soft_dtw`.
        divergence: subtract the mean of each side's value against itself, as `soft_dtw_divergence` does.
        band: as in `soft_dtw`, or a float below 1: that fraction of the longest series, rounded down.
        progress: show a progress bar.
        cost, steps, penalty, open_begin, open_end: as in `soft_dtw`.

    >>> pairwise_dtw([torch.zeros(2, 1), torch.ones(3, 1)])
    tensor([[0., 3.],
            [3., 0.]])
    """
    gamma = check_gamma(gamma, may_be_zero=True)
    divergence, progress = check_bool("divergence", divergence), check_bool("progress", progress)
    if y is not None:
        first, second = as_set_pair(x, y, x_lengths, y_lengths)
    elif y_lengths is None:
        first = second = as_set("x", x, "x_lengths", x_lengths)
    else:
        raise ValueError("y_lengths must be None when y is omitted")
    if not is_recorded():  # The ops check them too, but would count the index from their chunk.
        for name, side in (("x_lengths", first), ("y_lengths", second)):
            for (frames, lengths), _ in side.groups:
                check_lengths(name, lengths, frames.shape[1])
    width = band_in_frames(band, lambda: max(first.longest(), second.longest()))
    options = check_options(gamma, width, cost, steps, penalty, open_begin, open_end)
    if divergence:
        check_divergence(options)
    shape = int(first.size), int(second.size)
    dtype, device = compute_dtype(first.dtype), first.device
    working = wide_dtype(device) if divergence or isinstance(gamma, Tensor) else dtype
    check_fits(f"a result of {shape[0]:,} x {shape[1]:,} pairs", math.prod(shape) * working.itemsize, device)
    if 0 in shape:
        rows, columns = (side.each(lambda part: part.frames[..., :0].sum((1, 2))) for side in (first, second))
        return (rows[:, None] + columns).to(dtype)

    symmetric = y is None and _in_kernels(options) and is_symmetric(options)
    with progress_bar(progress, _count(shape, symmetric), "pair") as advance:
        values = _between_sets(options, first, second, symmetric, working, advance)
    if not divergence:
        return values.to(dtype)
    x_own = with_themselves(options, first, values.diagonal() if y is None else None)
    return divergences(values, x_own, x_own if y is None else with_themselves(options, second)).to(dtype)


def with_themselves(options: Options, x: SeriesSet, known: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each series' value with itself, unless it is `known`, and a bound on its rounding error."""

    def own_values(series: Series) -> Tensor:
        size = max(1, _CHUNK_CELLS["torch"] // series.frames.shape[1] ** 2)
        parts = (series.select(slice(start, start + size)) for start in range(0, len(series.frames), size))
        return torch.cat([wide_values_of(options, part, part) for part in parts])

    own = x.each(own_values) if known is None else known
    errors = [rounding_error(options, series, own.detach()[places]) for series, places in x.groups]
    return own, x.in_order(errors)


def divergences(across: Tensor, x_own: tuple[Tensor, Tensor], y_own: tuple[Tensor, Tensor]) -> Tensor:
    """`[P, Q]`, from the values of all pairs and what `with_themselves` gave for each side."""
    return divergence_of(across, x_own[0][:, None] + y_own[0], x_own[1][:, None] + y_own[1])


def _in_kernels(options: Options) -> bool:
    return isinstance(options.cost, str) and not scales_penalty(options)


def _between_sets(
    options: Options,
    x: SeriesSet,
    y: SeriesSet,
    symmetric: bool,
    dtype: torch.dtype,
    advance: Callable[[int], object],
) -> Tensor:
    if len(x.groups) == len(y.groups) == 1:
        return _between(options, x.groups[0].series, y.groups[0].series, symmetric, dtype, advance)
    result = torch.empty(x.size, y.size, dtype=dtype, device=x.device)
    for index, (first, rows) in enumerate(x.groups):
        for second, columns in y.groups[index if symmetric else 0 :]:
            mirrored = symmetric and rows is columns
            result[rows[:, None], columns] = values = _between(
                options, first, second, mirrored, dtype, advance
            )
            if symmetric and not mirrored:
                result[columns[:, None], rows] = values.T
    return result


def _between(
    options: Options,
    x: Series,
    y: Series,
    symmetric: bool,
    dtype: torch.dtype,
    advance: Callable[[int], object],
) -> Tensor:
    if _in_kernels(options):
        values = uncompiled(_AllValues.apply)(*pairs_of(options, x, y), symmetric, dtype, advance)
        return times(values, options.gamma) if isinstance(options.gamma, Tensor) else values
    # Autograd has to see each chunk, as a cost function may have parameters.
    shape, size = (len(x.frames), len(y.frames)), _CHUNK_ELEMENTS // (x.frames.shape[1] * y.frames.shape[1])
    return _filled(
        shape,
        False,
        _chunks(shape, False, size, x.frames.device),
        lambda i, j: values_of(options, pairs_of(options, x.select(i), y.select(j)), dtype),
        advance,
    )


def _count(shape: tuple[int, int], symmetric: bool) -> int:
    return shape[0] * (shape[0] + 1) // 2 if symmetric else shape[0] * shape[1]


def _chunks(
    shape: tuple[int, int], symmetric: bool, size: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """The pairs' indices in x and in y, at most `size` at a time; if `symmetric`, from the diagonal on."""
    rows, total, size = torch.arange(shape[0], device=device), _count(shape, symmetric), max(size, 1)
    row_ends = (shape[1] - rows * symmetric).cumsum(0)
    for start in range(0, total, size):
        flat = torch.arange(start, min(start + size, total), device=device)
        i = torch.searchsorted(row_ends, flat, right=True)
        yield i, flat - row_ends[i] + shape[1]


def _filled(
    shape: tuple[int, int],
    symmetric: bool,
    chunks: Iterator[tuple[Tensor, Tensor]],
    values_at: Callable[[Tensor, Tensor], Tensor],
    advance: Callable[[int], object],
) -> Tensor:
    result = None
    for i, j in chunks:
        values = values_at(i, j)
        result = values.new_empty(shape) if result is None else result
        result[i, j] = values
        if symmetric:
            result[j, i] = values
        advance(len(i))
    assert result is not None
    return result


def _sides(pairs: Pairs) -> tuple[Series, Series]:
    assert pairs.y is not None
    return Series(pairs.x, pairs.x_lengths), Series(pairs.y, pairs.y_lengths)


def _selected(pairs: Pairs, i: Tensor, j: Tensor) -> Pairs:
    x, y = (side.select(index) for side, index in zip(_sides(pairs), (i, j), strict=True))
    return pairs._replace(x=x.frames, y=y.frames, x_lengths=x.lengths, y_lengths=y.lengths)


def _backend_of(pairs: Pairs) -> str:
    return resolve_backend(pairs.options.backend, _CHUNK_CELLS, pairs.x, "align")


def _cells_in_band(x: Tensor, y: Tensor | None, band: int | None) -> int:
    _, rows, columns = padded_sizes(x, y)
    return min(rows * columns, max(rows, columns) * (2 * band_width(band, rows, columns) + 32))


def work_of_a_pair(x: Tensor, y: Tensor | None, band: int | None) -> int:
    """The time that `hard_block` takes for it, in cells of one channel."""
    return _cells_in_band(x, y, band) * (1 + x.shape[2] // 4)


def _chunks_of(pairs: Pairs, shape: tuple[int, int], symmetric: bool) -> Iterator[tuple[Tensor, Tensor]]:
    elements = sum(padded_sizes(pairs.x, pairs.y)[1:]) * pairs.x.shape[2]
    size = min(
        _CHUNK_CELLS[_backend_of(pairs)] // _cells_in_band(pairs.x, pairs.y, pairs.options.band),
        _CHUNK_ELEMENTS // elements,
    )
    return _chunks(shape, symmetric, size, pairs.x.device)


def _block_side(pairs: Pairs, shape: tuple[int, int]) -> int:
    """How many series a side `hard_block` takes at a time, or 0 if it does not suit."""
    if (
        resolve_backend(pairs.options.backend, ("numba", "host"), pairs.x) == "torch"
        or pairs.options.gamma > 0
        or not is_plain(pairs.options)
        or max(shape) < _BLOCK_MULTIPLE // 2
    ):
        return 0
    side = math.isqrt(BLOCK_CELLS // work_of_a_pair(pairs.x, pairs.y, pairs.options.band))
    return min(side, 1024) // _BLOCK_MULTIPLE * _BLOCK_MULTIPLE


def _by_blocks(pairs: Pairs, side: int, symmetric: bool, advance: Callable[[int], object]) -> Tensor:
    (x, y), options = _sides(pairs), pairs.options
    if len(y.frames) < min(len(x.frames), 4 * _BLOCK_MULTIPLE):  # y's series fill the vector lanes.
        swapped = Pairs(y.frames, x.frames, y.lengths, x.lengths, options)
        return _by_blocks(swapped, side, False, advance).T.contiguous()
    result = x.frames[:, :1, 0] + y.frames[:, 0, 0]  # Unlike `empty`, mapped by vmap if either side is.
    for top in range(0, len(x.frames), side):
        for left in range(top if symmetric else 0, len(y.frames), side):
            rows, columns = slice(top, top + side), slice(left, left + side)
            a, b, mirrored = x.select(rows), y.select(columns), symmetric and top == left
            job = BlockJob(a.frames, b.frames, a.lengths, b.lengths, options.cost, options.band, mirrored)
            result[rows, columns] = block = hard_block(job, options.backend)
            if symmetric:
                result[columns, rows] = block.T
            advance(_count((len(a.frames), len(b.frames)), mirrored))
    return result


class _AllValues(torch.autograd.Function):
    """Keeps no pair's gradient: the backward pass computes each chunk again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        *fields, symmetric, dtype, advance = inputs
        pairs = Pairs(*fields)
        x, y = _sides(pairs)
        shape = len(x.frames), len(y.frames)
        if side := _block_side(pairs, shape):
            return _by_blocks(pairs, side, symmetric, advance).to(dtype)
        chunks = _chunks_of(pairs, shape, symmetric)
        return _filled(
            shape,
            symmetric,
            chunks,
            lambda i, j: _selected(pairs, i, j).run("value").values.to(dtype),
            advance,
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *fields, ctx.symmetric, _dtype, _advance = inputs
        Pairs(*fields).save(ctx)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        pairs = Pairs.saved_in(ctx)
        if ctx.symmetric:
            upstream = upstream + upstream.tril(-1).T
        x_gradient, y_gradient = (torch.zeros_like(side.frames) for side in _sides(pairs))
        for i, j in _chunks_of(pairs, (len(x_gradient), len(y_gradient)), ctx.symmetric):
            x_parts, y_parts = gradients_of(_selected(pairs, i, j), upstream[i, j])
            x_gradient, y_gradient = add_rows(x_gradient, i, x_parts), add_rows(y_gradient, j, y_parts)
        return x_gradient, y_gradient, *(None,) * 6
