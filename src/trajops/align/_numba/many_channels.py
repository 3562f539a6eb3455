"""Costs and gradients of series with many channels, one lane at a time.

Packed across the lanes, such series would outgrow the caches. Here each lane's rows of a strip are turned
into a *panel*, [channel, row], and its costs are summed as in a matrix product, but from differences: a few
vectors of rows against a few columns of y, in registers. A transposition then lays them across the lanes.
Gradients go straight into the results, a vector of channels at a time, and only where paths go.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.emit import Emitter, only_with, transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import load_upto, store_upto
from trajops._runtime.cpu.span import Span, lanes_of, load_first, splat, store
from trajops._runtime.cpu.target import INT64, VECTOR_REGISTERS
from trajops._runtime.cpu.vector import fma, llvm_function
from trajops.align._numba.few_channels import slope
from trajops.align._numba.job import MANHATTAN
from trajops.align._numba.layout import ROW_BLOCK, Problem, Shape, Tables, Tile, rows_of_lane
from trajops.align._numba.working import panel_size

_COLUMNS = VECTOR_REGISTERS // 4  # With two vectors of rows, their sums fill half the registers.


@only_with("panels")
@inline
def pack_panels(problem: Problem, shape: Shape, tables: Tables, panels: Span, square: Span) -> None:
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
def sum_panels(problem: Problem, shape: Shape, tables: Tables, panels: Span, tile: Tile) -> None:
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
def pull_lane(
    block: Span, problem: Problem, shape: Shape, frames: tuple[int, int, int, int], absolute: bool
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
