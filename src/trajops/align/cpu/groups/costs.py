"""A pass's costs, from series or from given matrices, and what the backward sweep does with its weights.

Each lane's cells are rows of a matrix, and a transposition turns a vector of each into vectors of lanes.
"""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from trajops._runtime.cpu.emit import only_with, transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.lanes import mask_bits
from trajops._runtime.cpu.loops import load_upto, store_upto
from trajops._runtime.cpu.span import Span, itemsize_of, lanes_of, load, load_beside, splat, store
from trajops._runtime.cpu.vector import Vector, any_lane, select, sqrt
from trajops.align.cpu.cells import SAFE_FLOAT32_COST, negligible_adjoint
from trajops.align.cpu.groups import layout
from trajops.align.cpu.groups.channels import TWO_PASSES, sum_differences, sum_panels, vjp_lane, vjp_packed
from trajops.align.cpu.groups.layout import (
    ROW_BLOCK,
    GroupMemory,
    GroupOperands,
    GroupShape,
    GroupTables,
    GroupTile,
    column_at,
    rows_of_lane,
)
from trajops.align.cpu.job import ALIGNMENT, EUCLIDEAN, GRADIENT, MANHATTAN, SQEUCLIDEAN, band_of_row

_LOWEST_FLOAT32, _LOWEST_FLOAT64 = float(np.finfo(np.float32).min), float(np.finfo(np.float64).min)


@only_with("given")
@inline
def screen_costs(problem: GroupOperands, pair: int) -> None:
    """Set the pair's value to NaN if a cost in its band is NaN or -inf, or to inf if one needs float64."""
    safe = lowest = _LOWEST_FLOAT32 if itemsize_of(problem.x) == 4 else _LOWEST_FLOAT64
    if itemsize_of(problem.x) == 4 and problem.gamma > 0:
        # Costs far enough below 0 would outweigh a forbidden cell.
        safe = max(-2 * SAFE_FLOAT32_COST * problem.gamma, lowest)
    if not _all_at_least(problem, pair, safe):
        problem.values[pair] = math.inf if _all_at_least(problem, pair, lowest) else math.nan


@routine
def _all_at_least(problem: GroupOperands, pair: int, lowest: float) -> bool:
    """Whether every cost in the pair's band is at least `lowest`. A NaN is not."""
    rows, columns = problem.x_lengths[pair], problem.y_lengths[pair]
    for row in range(rows):
        first, last = band_of_row(row, rows, columns, problem.band)
        costs = problem.x + (pair * problem.padded_rows + row) * problem.padded_columns
        passed = load_upto(costs, first, last + 1) >= lowest
        for at in range(first + lanes_of(costs), last + 1, lanes_of(costs)):
            passed &= load_upto(costs, at, last + 1) >= lowest
        if any_lane(~passed):
            return False
    return True


@inline
def _run_of_lane(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    strip: int,
    lane: int,
    start: int,
    stop: int,
) -> tuple[int, int, int, int]:
    """A lane's cells in these passes: the first one's index, the steps before it, their width and height."""
    first_row, height = rows_of_lane(problem, shape, tables, strip, lane)
    column = tables.column[lane] + 2 * start
    first = max(column, 0)
    width = min(column + 2 * (stop - start), problem.y_lengths[tables.pair[lane]]) - first
    return first_row * problem.padded_columns + first, first - column, width, height if width > 0 else 0


@only_with("given")
@routine
def read_costs(
    problem: GroupOperands, shape: GroupShape, tables: GroupTables, tile: GroupTile, start: int
) -> None:
    """Copy in the costs of a vector of columns, from pass `start` on. Missing cells get any value."""
    costs, strip, lanes = tile.costs, tile.strip, lanes_of(tile.costs)
    stop = min(start + lanes // 2, tile.stop)
    for lane in range(lanes):
        at, skipped, width, height = _run_of_lane(problem, shape, tables, strip, lane, start, stop)
        for row in range(height):
            run = load_upto(problem.x + at + row * problem.padded_columns, 0, width)
            store(costs, lane * shape.column_size + row * lanes + skipped, run)
    for at in range(0, shape.rows * lanes, lanes):
        transpose_square(costs + at, shape.column_size, costs + at, shape.column_size)


@routine
def write_alignment(
    problem: GroupOperands, shape: GroupShape, tables: GroupTables, tile: GroupTile, start: int
) -> None:
    """Copy out the weights of a vector of columns, from pass `start` on. The result must begin as 0."""
    weights, strip, lanes = tile.workspace, tile.strip, lanes_of(tile.workspace)
    stop, negligible = min(start + lanes // 2, tile.stop), negligible_adjoint(weights)
    for row in range(shape.rows):
        cells, total = weights + row * lanes, splat(weights, 0.0)
        for column in range(2 * (stop - start)):
            total += load(cells, column * shape.column_size)
        reached = mask_bits(total > negligible)
        if reached:
            transpose_square(cells, shape.column_size, cells, shape.column_size)
        while reached:
            lane, reached = trailing_zeros(reached), reached & (reached - 1)
            at, skipped, width, _ = _run_of_lane(problem, shape, tables, strip, lane, start, stop)
            run = load(cells, lane * shape.column_size + skipped)
            target = problem.x_result + at + row * problem.padded_columns
            store_upto(target, 0, width, select(run > negligible, run, 0.0))


@only_with("panels")
@inline
def fill_from_panels(
    problem: GroupOperands, shape: GroupShape, tables: GroupTables, memory: GroupMemory, tile: GroupTile
) -> None:
    """Compute all of a tile's costs."""
    sum_panels(problem, shape, tables, memory.x, tile)
    if problem.cost == EUCLIDEAN:
        _take_roots(tile.costs, shape, 2 * (tile.stop - tile.start))


@inline
def costs_of(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    memory: GroupMemory,
    tile: GroupTile,
    current: int,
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
def _sum_packed(
    problem: GroupOperands, shape: GroupShape, memory: GroupMemory, tile: GroupTile, current: int
) -> None:
    x = memory.x + tile.strip * shape.stored_rows * problem.channels * lanes_of(memory.x)
    series = x, memory.y + column_at(shape, 2 * current)
    if problem.cost == MANHATTAN:
        sum_differences(tile.costs, shape.rows, series, shape, problem.channels, True, TWO_PASSES)
    else:
        sum_differences(tile.costs, shape.rows, series, shape, problem.channels, False, TWO_PASSES)
    if problem.cost == EUCLIDEAN:
        _take_roots(tile.costs, shape, 2 + 2 * TWO_PASSES)


@inline
def _take_roots(costs: Span, shape: GroupShape, columns: int) -> None:
    for column in range(columns):
        cells = costs + column * shape.column_size
        for at in range(0, shape.rows * lanes_of(costs), lanes_of(costs)):
            store(cells, at, sqrt(load(cells, at)))


@inline
def _forbid_outside(costs: Span, shape: GroupShape, limits: Span, step: int) -> None:
    """Give an infinite cost to the cells that do not exist or lie out of their band."""
    lanes, odd = lanes_of(costs), costs + shape.column_size
    for at in range(0, shape.rows * lanes, lanes):
        first, last = load_beside(limits, 2 * at, costs), load_beside(limits, 2 * at + lanes, costs)
        # Without the added 0, these become masked stores, which are slow on some processors.
        store(costs, at, select((first > step) | (last < step), math.inf, load(costs, at) + 0.0))
        store(odd, at, select((first > step + 1) | (last <= step), math.inf, load(odd, at) + 0.0))


@inline
def weights_of(problem: GroupOperands, shape: GroupShape, tile: GroupTile, current: int) -> Span:
    """Where a pass's weights go. An alignment's are written out a vector of columns at a time."""
    waiting = (current - tile.start) % (lanes_of(tile.workspace) // 2) * (problem.mode == ALIGNMENT)
    return tile.workspace + 2 * waiting * shape.column_size


@inline
def use_weights(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    memory: GroupMemory,
    tile: GroupTile,
    current: int,
) -> None:
    """Add a pass's weights to the results. Call it for each pass of a tile, from the last to the first."""
    weights, lanes = tile.workspace, lanes_of(tile.workspace)
    if problem.mode == GRADIENT:
        for row in range(0, shape.rows, ROW_BLOCK):
            block, total = weights + row * lanes, splat(weights, 0.0)
            for at in range(0, ROW_BLOCK * lanes, lanes):
                total += load(block, at) + load(block, at + shape.column_size)
            reached = total > negligible_adjoint(weights)
            if any_lane(reached):  # Only one of these two is compiled.
                _vjp_by_lanes(problem, shape, tables, tile, current, row, reached)
                _vjp_across_lanes(problem, shape, memory, tile, current, row)
    elif (current - tile.start) % (lanes // 2) == 0:
        write_alignment(problem, shape, tables, tile, current)


@only_with("packed")
@inline
def _vjp_across_lanes(
    problem: GroupOperands, shape: GroupShape, memory: GroupMemory, tile: GroupTile, current: int, row: int
) -> None:
    lanes, channels = lanes_of(memory.x), problem.channels
    block = tile.workspace + row * lanes
    x_at, y_at = (tile.strip * shape.stored_rows + row) * channels * lanes, column_at(shape, 2 * current)
    series = memory.x + x_at, memory.y + y_at
    gradients = memory.x_gradient + x_at, memory.y_gradient + y_at
    if problem.cost == MANHATTAN:
        vjp_packed(block, series, gradients, shape, channels, True)
        return
    if problem.cost == EUCLIDEAN:
        squares = block + 2 * shape.column_size
        sum_differences(squares, ROW_BLOCK, series, shape, channels, False, False)
        for odd in range(2):
            for at in range(odd * shape.column_size, odd * shape.column_size + ROW_BLOCK * lanes, lanes):
                store(block, at, _over_distance(load(block, at), sqrt(load(squares, at))))
    vjp_packed(block, series, gradients, shape, channels, False)


@only_with("panels")
@inline
def _vjp_by_lanes(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    tile: GroupTile,
    current: int,
    row: int,
    reached: Vector,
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
            vjp_lane(block + lane, problem, shape, frames, True)
        else:
            vjp_lane(block + lane, problem, shape, frames, False)


@inline
def _over_distance(weights: Vector, distances: Vector) -> Vector:
    return select(distances > 0.0, weights / distances, 0.0)
