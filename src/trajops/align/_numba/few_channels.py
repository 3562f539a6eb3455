"""Costs and gradients of series that are packed across the lanes, as the cells are.

Distances come from differences, since |x|^2 + |y|^2 - 2xy cancels for data far from the origin.
"""

from typing import TypeAlias

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.span import Span, lanes_of, load, splat, store
from trajops._runtime.cpu.target import VECTOR_REGISTERS, keep_in_order
from trajops._runtime.cpu.vector import Vector, fma, full_like, select
from trajops.align._numba.layout import ROW_BLOCK, Shape

Row: TypeAlias = tuple[Vector, Vector]  # The even column's and the odd one's.
Block: TypeAlias = tuple[Row, Row, Row, Row]

# With the registers for it, one reading of x serves two passes.
TWO_PASSES = VECTOR_REGISTERS >= 32


@inline
def _add_channel(sums: Row, x: Vector, y: Row, absolute: bool) -> Row:
    even, odd = x - y[0], x - y[1]
    if absolute:
        return sums[0] + abs(even), sums[1] + abs(odd)
    return fma(even, even, sums[0]), fma(odd, odd, sums[1])


@inline
def _add_to_block(sums: Block, x: Span, stride: int, y: Span, odd_at: int, absolute: bool) -> Block:
    columns = load(y, 0), load(y, odd_at)
    return (
        _add_channel(sums[0], load(x, 0), columns, absolute),
        _add_channel(sums[1], load(x, stride), columns, absolute),
        _add_channel(sums[2], load(x, 2 * stride), columns, absolute),
        _add_channel(sums[3], load(x, 3 * stride), columns, absolute),
    )


@inline
def _store_row(cells: Span, column_size: int, row: Row) -> None:
    store(cells, 0, row[0])
    store(cells, column_size, row[1])


@inline
def _store_block(cells: Span, column_size: int, block: Block) -> None:
    lanes = lanes_of(cells)
    _store_row(cells, column_size, block[0])
    _store_row(cells + lanes, column_size, block[1])
    _store_row(cells + 2 * lanes, column_size, block[2])
    _store_row(cells + 3 * lanes, column_size, block[3])


@inline
def sum_differences(
    costs: Span,
    rows: int,
    series: tuple[Span, Span],
    shape: Shape,
    channels: int,
    absolute: bool,
    next_too: bool,
) -> None:
    """Squared or absolute differences, summed over the channels, for one pass or for the next too."""
    x, y = series
    lanes, zero = lanes_of(x), (splat(x, 0.0), splat(x, 0.0))
    stride = channels * lanes
    for row in range(0, rows, ROW_BLOCK):
        this = following = zero, zero, zero, zero
        for channel in range(channels):
            frames, columns = x + row * stride + channel * lanes, y + 2 * channel * shape.odd_at
            this = _add_to_block(this, frames, stride, columns, shape.odd_at, absolute)
            if next_too:
                following = _add_to_block(
                    following, frames, stride, columns + -shape.pairs, shape.odd_at, absolute
                )
            if not TWO_PASSES:  # Loads taken early from the next channel would spill.
                keep_in_order()
        _store_block(costs + row * lanes, shape.column_size, this)
        if next_too:
            _store_block(costs + row * lanes + 2 * shape.column_size, shape.column_size, following)


@inline
def slope(difference: Vector, absolute: bool) -> Vector:
    """The derivative of the difference's absolute value, or of half its square."""
    if absolute:
        return select(difference > 0.0, 1.0, select(difference < 0.0, full_like(difference, -1.0), 0.0))
    return difference


@inline
def _pull(sums: Row, weights: Row, x: Span, x_gradient: Span, at: int, y: Row, absolute: bool) -> Row:
    """Add one channel of a row's weighted differences to x's gradient, and to the `sums` for y's."""
    even, odd = slope(load(x, at) - y[0], absolute), slope(load(x, at) - y[1], absolute)
    store(x_gradient, at, fma(weights[0], even, fma(weights[1], odd, load(x_gradient, at))))
    return fma(weights[0], even, sums[0]), fma(weights[1], odd, sums[1])


@inline
def pull_packed(
    block: Span,
    series: tuple[Span, Span],
    gradients: tuple[Span, Span],
    shape: Shape,
    channels: int,
    absolute: bool,
) -> None:
    """Add a row block's part of x's gradient and of minus y's, both halved for squared distances."""
    (x, y), (x_gradient, y_gradient) = series, gradients
    lanes, odd_at, odd = lanes_of(x), shape.odd_at, block + shape.column_size
    stride = channels * lanes
    a, b = (load(block, 0), load(odd, 0)), (load(block, lanes), load(odd, lanes))
    c, d = (load(block, 2 * lanes), load(odd, 2 * lanes)), (load(block, 3 * lanes), load(odd, 3 * lanes))
    for channel in range(channels):
        even_at, at = 2 * channel * odd_at, channel * lanes
        columns = load(y, even_at), load(y, even_at + odd_at)
        sums = load(y_gradient, even_at), load(y_gradient, even_at + odd_at)
        sums = _pull(sums, a, x, x_gradient, at, columns, absolute)
        sums = _pull(sums, b, x, x_gradient, at + stride, columns, absolute)
        sums = _pull(sums, c, x, x_gradient, at + 2 * stride, columns, absolute)
        sums = _pull(sums, d, x, x_gradient, at + 3 * stride, columns, absolute)
        store(y_gradient, even_at, sums[0])
        store(y_gradient, even_at + odd_at, sums[1])
