"""A pass's costs in the forward sweep, and what the backward sweep does with its cells' weights."""

import math

from numba.cpython.unsafe.numbers import trailing_zeros

from trajops._runtime.cpu.emit import only_with
from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.lanes import mask_bits
from trajops._runtime.cpu.span import Span, lanes_of, load, load_beside, splat, store
from trajops._runtime.cpu.vector import Vector, any_lane, select, sqrt
from trajops.align._numba import layout
from trajops.align._numba.cells import negligible_flow
from trajops.align._numba.few_channels import TWO_PASSES, pull_packed, sum_differences
from trajops.align._numba.job import ALIGNMENT, EUCLIDEAN, GRADIENT, MANHATTAN, SQEUCLIDEAN
from trajops.align._numba.layout import (
    ROW_BLOCK,
    Memory,
    Problem,
    Shape,
    Tables,
    Tile,
    column_at,
    rows_of_lane,
)
from trajops.align._numba.many_channels import pull_lane, sum_panels
from trajops.align._numba.matrices import read_costs, write_alignment


@only_with("panels")
@inline
def fill_from_panels(problem: Problem, shape: Shape, tables: Tables, memory: Memory, tile: Tile) -> None:
    """Compute all of a tile's costs."""
    sum_panels(problem, shape, tables, memory.x, tile)
    if problem.cost == EUCLIDEAN:
        _take_roots(tile.costs, shape, 2 * (tile.stop - tile.start))


@inline
def costs_of(
    problem: Problem, shape: Shape, tables: Tables, memory: Memory, tile: Tile, current: int
) -> Span:
    """Where a pass's costs are. Call it for each pass of a tile in turn: some calls compute the next few."""
    lanes, ahead = lanes_of(tile.costs), current - tile.start
    if problem.given is not None:
        ahead %= lanes // 2
    elif problem.packed is not None:
        ahead %= 1 + TWO_PASSES
    if not ahead:  # At most one of these two is compiled.
        read_costs(problem, shape, tables, tile, current)
        _sum_packed(problem, shape, memory, tile, current)
    costs = tile.costs + 2 * ahead * shape.column_size
    record = tables.strips + tile.strip * layout.STRIP_FIELDS
    if not record[layout.INNER_START] <= current < record[layout.INNER_STOP]:
        _forbid_outside(costs, shape, tables.limits + 2 * tile.strip * shape.rows * lanes, 2 * current)
    return costs


@only_with("packed")
@inline
def _sum_packed(problem: Problem, shape: Shape, memory: Memory, tile: Tile, current: int) -> None:
    x = memory.x + tile.strip * shape.stored_rows * problem.channels * lanes_of(memory.x)
    series = x, memory.y + column_at(shape, 2 * current)
    if problem.cost == MANHATTAN:
        sum_differences(tile.costs, shape.rows, series, shape, problem.channels, True, TWO_PASSES)
    else:
        sum_differences(tile.costs, shape.rows, series, shape, problem.channels, False, TWO_PASSES)
    if problem.cost == EUCLIDEAN:
        _take_roots(tile.costs, shape, 2 + 2 * TWO_PASSES)


@inline
def _take_roots(costs: Span, shape: Shape, columns: int) -> None:
    for column in range(columns):
        cells = costs + column * shape.column_size
        for at in range(0, shape.rows * lanes_of(costs), lanes_of(costs)):
            store(cells, at, sqrt(load(cells, at)))


@inline
def _forbid_outside(costs: Span, shape: Shape, limits: Span, step: int) -> None:
    """Give an infinite cost to the cells that do not exist or lie out of their band."""
    lanes, odd = lanes_of(costs), costs + shape.column_size
    for at in range(0, shape.rows * lanes, lanes):
        first, last = load_beside(limits, 2 * at, costs), load_beside(limits, 2 * at + lanes, costs)
        # Without the added 0, these become masked stores, which are slow on some processors.
        store(costs, at, select((first > step) | (last < step), math.inf, load(costs, at) + 0.0))
        store(odd, at, select((first > step + 1) | (last <= step), math.inf, load(odd, at) + 0.0))


@inline
def weights_of(problem: Problem, shape: Shape, tile: Tile, current: int) -> Span:
    """Where a pass's weights go. An alignment's are written out a vector of columns at a time."""
    waiting = (current - tile.start) % (lanes_of(tile.workspace) // 2) * (problem.want == ALIGNMENT)
    return tile.workspace + 2 * waiting * shape.column_size


@inline
def use_weights(
    problem: Problem, shape: Shape, tables: Tables, memory: Memory, tile: Tile, current: int
) -> None:
    """Add a pass's weights to the results. Call it for each pass of a tile, from the last to the first."""
    weights, lanes = tile.workspace, lanes_of(tile.workspace)
    if problem.want == GRADIENT:
        for row in range(0, shape.rows, ROW_BLOCK):
            block, total = weights + row * lanes, splat(weights, 0.0)
            for at in range(0, ROW_BLOCK * lanes, lanes):
                total += load(block, at) + load(block, at + shape.column_size)
            reached = total > negligible_flow(weights)
            if any_lane(reached):  # Only one of these two is compiled.
                _pull_by_lanes(problem, shape, tables, tile, current, row, reached)
                _pull_across_lanes(problem, shape, memory, tile, current, row)
    elif (current - tile.start) % (lanes // 2) == 0:
        write_alignment(problem, shape, tables, tile, current)


@only_with("packed")
@inline
def _pull_across_lanes(
    problem: Problem, shape: Shape, memory: Memory, tile: Tile, current: int, row: int
) -> None:
    lanes, channels = lanes_of(memory.x), problem.channels
    block = tile.workspace + row * lanes
    x_at, y_at = (tile.strip * shape.stored_rows + row) * channels * lanes, column_at(shape, 2 * current)
    series = memory.x + x_at, memory.y + y_at
    gradients = memory.x_gradient + x_at, memory.y_gradient + y_at
    if problem.cost == MANHATTAN:
        pull_packed(block, series, gradients, shape, channels, True)
        return
    if problem.cost == EUCLIDEAN:
        squares = block + 2 * shape.column_size
        sum_differences(squares, ROW_BLOCK, series, shape, channels, False, False)
        for odd in range(2):
            for at in range(odd * shape.column_size, odd * shape.column_size + ROW_BLOCK * lanes, lanes):
                store(block, at, _over_distance(load(block, at), sqrt(load(squares, at))))
    pull_packed(block, series, gradients, shape, channels, False)


@only_with("panels")
@inline
def _pull_by_lanes(
    problem: Problem, shape: Shape, tables: Tables, tile: Tile, current: int, row: int, reached: Vector
) -> None:
    lanes = lanes_of(tile.workspace)
    block, costs = tile.workspace + row * lanes, tile.costs + 2 * (current - tile.start) * shape.column_size
    for odd in range(2):
        for at in range(odd * shape.column_size, odd * shape.column_size + ROW_BLOCK * lanes, lanes):
            if problem.cost == EUCLIDEAN:
                store(block, at, _over_distance(load(block, at), load(costs, row * lanes + at)))
            elif problem.cost == SQEUCLIDEAN:
                store(block, at, load(block, at) * 2.0)
    left = mask_bits(reached)
    while left:
        lane = trailing_zeros(left)
        left &= left - 1
        first, height = rows_of_lane(problem, shape, tables, tile.strip, lane)
        pair, column = tables.pair[lane], tables.column[lane] + 2 * current
        # A pair's last column is an odd one, so only the even one can be missing.
        before_y = pair * problem.padded_columns
        frames = first + row, first + height - 1, before_y + max(column, 0), before_y + column + 1
        if problem.cost == MANHATTAN:
            pull_lane(block + lane, problem, shape, frames, True)
        else:
            pull_lane(block + lane, problem, shape, frames, False)


@inline
def _over_distance(weights: Vector, distances: Vector) -> Vector:
    return select(distances > 0.0, weights / distances, 0.0)
