"""Costs and gradients of series: packed across the lanes for few channels, and else a lane at a time.

Distances come from differences, since |x|^2 + |y|^2 - 2xy cancels for data far from the origin.

Packed across the lanes, such series would outgrow the caches. Here each lane's rows of a strip are turned
into a *panel*, [channel, row], and its costs are summed as in a matrix product, but from differences: a few
vectors of rows against a few columns of y, in registers. A transposition then lays them across the lanes.
Gradients go straight into the results, a vector of channels at a time, and only where paths go.
"""

from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.emit import Emitter, only_with, transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import clear_elements, load_upto, store_upto
from trajops._runtime.cpu.span import Span, itemsize_of, lanes_of, load, load_first, splat, store
from trajops._runtime.cpu.target import INT64, VECTOR_REGISTERS, keep_in_order
from trajops._runtime.cpu.vector import Vector, fma, full_like, llvm_function, select
from trajops.align.cpu.groups.layout import (
    ROW_BLOCK,
    GroupMemory,
    GroupOperands,
    GroupShape,
    GroupTables,
    GroupTile,
    panel_size,
    rows_of_lane,
)
from trajops.align.cpu.job import MANHATTAN, SQEUCLIDEAN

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
    shape: GroupShape,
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
def _add_vjp(sums: Row, weights: Row, x: Span, x_gradient: Span, at: int, y: Row, absolute: bool) -> Row:
    """Add one channel of a row's weighted differences to x's gradient, and to the `sums` for y's."""
    even, odd = slope(load(x, at) - y[0], absolute), slope(load(x, at) - y[1], absolute)
    store(x_gradient, at, fma(weights[0], even, fma(weights[1], odd, load(x_gradient, at))))
    return fma(weights[0], even, sums[0]), fma(weights[1], odd, sums[1])


@inline
def vjp_packed(
    block: Span,
    series: tuple[Span, Span],
    gradients: tuple[Span, Span],
    shape: GroupShape,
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
        sums = _add_vjp(sums, a, x, x_gradient, at, columns, absolute)
        sums = _add_vjp(sums, b, x, x_gradient, at + stride, columns, absolute)
        sums = _add_vjp(sums, c, x, x_gradient, at + 2 * stride, columns, absolute)
        sums = _add_vjp(sums, d, x, x_gradient, at + 3 * stride, columns, absolute)
        store(y_gradient, even_at, sums[0])
        store(y_gradient, even_at + odd_at, sums[1])


_SHORT_RUN = 3  # Runs up to this length move faster element by element than by a transposition.
_FAR_FLOAT32, _FAR_FLOAT64 = 1e30, 1e290  # Finite, as is any difference from them: times 0 they give 0.


@routine
def _move_runs(
    batch: Span, group: Span, stride: int, length: int, tables: GroupTables, square: Span, factor: float
) -> None:
    """Move each lane's run of `batch` into that lane of `length` vectors of `group`, padded with zeros.

    With a `factor`, move them back instead, multiplied.
    """
    lanes, starts, lengths = lanes_of(batch), tables.run_starts, tables.run_lengths
    if length <= _SHORT_RUN:
        for k in range(length):
            vector = group + k * stride
            for lane in range(lanes):
                if not factor:
                    vector[lane] = batch[starts[lane] + k] if k < lengths[lane] else 0
                elif k < lengths[lane]:
                    batch[starts[lane] + k] = vector[lane] * factor
        return
    for at in range(0, length, lanes):
        count = min(lanes, length - at)
        if factor:
            for k in range(count):
                store(square, k * lanes, load(group, (at + k) * stride) * factor)
        else:
            for lane in range(lanes):
                store(square, lane * lanes, load_upto(batch + starts[lane], at, lengths[lane]))
        transpose_square(square, lanes, square, lanes)
        if factor:
            for lane in range(lanes):
                store_upto(batch + starts[lane], at, lengths[lane], load(square, lane * lanes))
        else:
            for k in range(count):
                store(group, (at + k) * stride, load(square, k * lanes))


@routine
def _move_series(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    series: tuple[Span, Span, Span, Span],
    square: Span,
    factor: float,
) -> None:
    """`_move_runs` for all of x, a strip at a time, and all of y, a vector of columns at a time."""
    batch_x, batch_y, x, y = series
    lanes, channels, starts, lengths = lanes_of(x), problem.channels, tables.run_starts, tables.run_lengths
    for strip in range(shape.strips):
        for lane in range(lanes):
            first, height = rows_of_lane(problem, shape, tables, strip, lane)
            starts[lane], lengths[lane] = first * channels, height * channels
        size = shape.stored_rows * channels
        _move_runs(batch_x, x + strip * size * lanes, lanes, size, tables, square, factor)
    for odd in range(2):
        for vector in range(shape.odd_at // lanes):
            step = 2 * (shape.passes - 1 - vector * shape.depth) + odd
            for lane in range(lanes):
                pair, column = tables.pair[lane], tables.column[lane] + step
                exists = 0 <= column < problem.y_lengths[pair] and lane & (shape.pairs - 1) < shape.members
                starts[lane] = (pair * problem.padded_columns + column) * channels
                lengths[lane] = exists * channels
            place = y + odd * shape.odd_at + vector * lanes
            _move_runs(batch_y, place, 2 * shape.odd_at, channels, tables, square, -factor)


@only_with("packed")
@inline
def pack_series(problem: GroupOperands, shape: GroupShape, tables: GroupTables, memory: GroupMemory) -> None:
    """Rows that a lane lacks are put far from every frame, so that their cells need not be forbidden."""
    _move_series(problem, shape, tables, (problem.x, problem.y, memory.x, memory.y), memory.workspaces, 0.0)
    lanes, far = lanes_of(memory.x), _FAR_FLOAT32 if itemsize_of(memory.x) == 4 else _FAR_FLOAT64
    for strip in range(shape.strips):
        for lane in range(lanes):
            for row in range(rows_of_lane(problem, shape, tables, strip, lane)[1], shape.rows):
                memory.x[(strip * shape.stored_rows + row) * problem.channels * lanes + lane] = far


@only_with("packed")
@inline
def unpack_gradients(
    problem: GroupOperands, shape: GroupShape, tables: GroupTables, memory: GroupMemory
) -> None:
    factor = 2.0 if problem.cost == SQEUCLIDEAN else 1.0
    gradients = problem.x_result, problem.y_result, memory.x_gradient, memory.y_gradient
    _move_series(problem, shape, tables, gradients, memory.workspaces, factor)


@inline
def clear_gradients(problem: GroupOperands, shape: GroupShape, tables: GroupTables) -> None:
    """Clear the results whole if panels will add to them, and else only their padding."""
    x_size, y_size = problem.padded_rows * problem.channels, problem.padded_columns * problem.channels
    for member in range(shape.members):
        pair, spared = tables.pair[member], 0 if shape.in_panels else problem.channels
        x_from, y_from = problem.x_lengths[pair] * spared, problem.y_lengths[pair] * spared
        clear_elements(problem.x_result + pair * x_size + x_from, x_size - x_from)
        clear_elements(problem.y_result + pair * y_size + y_from, y_size - y_from)


_COLUMNS = VECTOR_REGISTERS // 4  # With two vectors of rows, their sums fill half the registers.


@only_with("panels")
@inline
def pack_panels(
    problem: GroupOperands, shape: GroupShape, tables: GroupTables, panels: Span, square: Span
) -> None:
    lanes, channels = lanes_of(panels), problem.channels
    for strip in range(shape.strips):
        for lane in range(lanes):
            first, height = rows_of_lane(problem, shape, tables, strip, lane)
            panel = panels + (strip * lanes + lane) * panel_size(shape, channels, lanes)
            for row in range(0, height, lanes):
                for channel in range(0, channels, lanes):
                    source, stride = problem.x + (first + row) * channels + channel, channels
                    if row + lanes > height or channel + lanes > channels:
                        for k in range(lanes):
                            count = channels - channel if row + k < height else 0
                            store(square, k * lanes, load_first(source, k * stride, count))
                        source, stride = square, lanes
                    place = panel + channel * shape.stored_rows + row
                    transpose_square(place, shape.stored_rows, source, stride)


@intrinsic
def _sum_block(
    typing: Any, costs: Any, panel: Any, y: Any, sizes: Any, two_vectors: Any, absolute: Any
) -> Any:
    """The summed differences of one or two vectors of a panel's rows from `_COLUMNS` frames of y.

    `sizes` are the strides of the costs' columns and of the panel's channels, the channels, and the last
    frame, which stands in for any after it.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit, lanes = Emitter(context, builder, y), y.vector.lanes
        column_size, panel_stride, channels, last = cgutils.unpack_tuple(builder, values[3])
        columns = [
            builder.select(builder.icmp_signed("<", last, INT64(k)), last, INT64(k)) for k in range(_COLUMNS)
        ]

        def add(total: Any, difference: Any, is_absolute: bool) -> Any:
            if is_absolute:
                return builder.fadd(total, llvm_function("fabs")(builder, y.vector, difference))
            return emit.fma(difference, difference, total)

        def sum_block(vectors: int, is_absolute: bool) -> None:
            zero, rows = context.get_value_type(y.vector)(None), range(0, vectors * lanes, lanes)
            sums = [[cgutils.alloca_once_value(builder, zero) for _ in rows] for _ in columns]
            with cgutils.for_range(builder, channels) as loop:
                xs = [emit.load(values[1], emit.index(loop.index, panel_stride, row)) for row in rows]
                for column, totals in zip(columns, sums, strict=True):
                    element = emit.broadcast(values[2], emit.index(column, channels, loop.index))
                    for x, total in zip(xs, totals, strict=True):
                        builder.store(add(builder.load(total), builder.fsub(x, element), is_absolute), total)
            for column, totals in zip(columns, sums, strict=True):
                for row, total in zip(rows, totals, strict=True):
                    emit.store(values[0], emit.index(column, column_size, row * lanes), builder.load(total))

        with builder.if_else(values[4]) as by_vectors:
            for vectors, vectors_branch in zip((2, 1), by_vectors, strict=True):
                with vectors_branch, builder.if_else(values[5]) as by_cost:
                    for is_absolute, cost_branch in zip((True, False), by_cost, strict=True):
                        with cost_branch:
                            sum_block(vectors, is_absolute)
        return context.get_dummy_value()

    return types.none(costs, panel, y, types.UniTuple(types.int64, 4), types.boolean, types.boolean), build


@routine
def sum_panels(
    problem: GroupOperands, shape: GroupShape, tables: GroupTables, panels: Span, tile: GroupTile
) -> None:
    """Fill a tile's costs with the summed differences. Cells out of the band are skipped."""
    costs, strip, start, stop = tile.costs, tile.strip, tile.start, tile.stop
    lanes, channels, size = lanes_of(costs), problem.channels, shape.column_size
    for lane in range(lanes):
        height = rows_of_lane(problem, shape, tables, strip, lane)[1]
        limits = tables.limits + 2 * strip * shape.rows * lanes + lane
        panel = panels + (strip * lanes + lane) * panel_size(shape, channels, lanes)
        before_y = tables.pair[lane] * problem.padded_columns + tables.column[lane]
        for row in range(0, height, 2 * lanes):
            last_row = min(row + 2 * lanes, height) - 1
            first_step = max(limits[2 * row * lanes], 2 * start)
            last_step = min(limits[(2 * last_row + 1) * lanes], 2 * stop - 1)
            for step in range(first_step, last_step + 1, _COLUMNS):
                _sum_block(
                    costs + (step - 2 * start) * size + (row + lane) * lanes,
                    panel + row,
                    problem.y + (before_y + step) * channels,
                    (size, shape.stored_rows, channels, last_step - step),
                    last_row - row >= lanes,
                    problem.cost == MANHATTAN,
                )
    for column in range(2 * (stop - start)):
        for row in range(0, shape.rows, lanes):
            square = costs + column * size + row * lanes
            transpose_square(square, lanes, square, lanes)


@inline
def vjp_lane(
    block: Span, problem: GroupOperands, shape: GroupShape, frames: tuple[int, int, int, int], absolute: bool
) -> None:
    """Add a row block's part of one lane's gradients. `block` begins with that lane's first weight.

    `frames` are the block's first frame of x, the lane's last, and two of y. A cell that does not exist has
    no weight, so a neighbour's frames can stand in for its own.
    """
    lanes, channels = lanes_of(block), problem.channels
    first, last, even_frame, odd_frame = frames
    even_y, odd_y = problem.y + even_frame * channels, problem.y + odd_frame * channels
    for channel in range(0, channels, lanes):
        columns = load_upto(even_y, channel, channels), load_upto(odd_y, channel, channels)
        even_sum = odd_sum = splat(block, 0.0)
        for row in range(ROW_BLOCK):
            at = min(first + row, last) * channels
            x, x_gradient = load_upto(problem.x + at, channel, channels), problem.x_result + at
            even, odd = slope(x - columns[0], absolute), slope(x - columns[1], absolute)
            even_weight, odd_weight = block[row * lanes], block[row * lanes + shape.column_size]
            total = fma(even_weight, even, fma(odd_weight, odd, load_upto(x_gradient, channel, channels)))
            store_upto(x_gradient, channel, channels, total)
            even_sum, odd_sum = fma(even_weight, even, even_sum), fma(odd_weight, odd, odd_sum)
        for frame, total in ((even_frame, even_sum), (odd_frame, odd_sum)):
            y_gradient = problem.y_result + frame * channels
            store_upto(y_gradient, channel, channels, load_upto(y_gradient, channel, channels) - total)
