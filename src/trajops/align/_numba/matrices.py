"""Given costs on their way into the lanes, and the alignment on its way out.

Each lane's cells are rows of a matrix, and a transposition turns a vector of each into vectors of lanes.
"""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from trajops._runtime.cpu.emit import only_with, transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.lanes import mask_bits
from trajops._runtime.cpu.loops import load_upto, store_upto
from trajops._runtime.cpu.span import itemsize_of, lanes_of, load, splat, store
from trajops._runtime.cpu.vector import any_lane, select
from trajops.align._numba.cells import SAFE_FLOAT32_COST, negligible_flow
from trajops.align._numba.job import band_of_row
from trajops.align._numba.layout import Problem, Shape, Tables, Tile, rows_of_lane

_LOWEST_FLOAT32, _LOWEST_FLOAT64 = float(np.finfo(np.float32).min), float(np.finfo(np.float64).min)


@only_with("given")
@inline
def screen_costs(problem: Problem, pair: int) -> None:
    """Set the pair's value to NaN if a cost in its band is NaN or -inf, or to inf if one needs float64."""
    safe = lowest = _LOWEST_FLOAT32 if itemsize_of(problem.x) == 4 else _LOWEST_FLOAT64
    if itemsize_of(problem.x) == 4 and problem.gamma > 0:
        # Costs far enough below 0 would outweigh a forbidden cell.
        safe = max(-2 * SAFE_FLOAT32_COST * problem.gamma, lowest)
    if not _all_at_least(problem, pair, safe):
        problem.values[pair] = math.inf if _all_at_least(problem, pair, lowest) else math.nan


@routine
def _all_at_least(problem: Problem, pair: int, lowest: float) -> bool:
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
    problem: Problem, shape: Shape, tables: Tables, strip: int, lane: int, start: int, stop: int
) -> tuple[int, int, int, int]:
    """A lane's cells in these passes: the first one's index, the steps before it, their width and height."""
    first_row, height = rows_of_lane(problem, shape, tables, strip, lane)
    column = tables.column[lane] + 2 * start
    first = max(column, 0)
    width = min(column + 2 * (stop - start), problem.y_lengths[tables.pair[lane]]) - first
    return first_row * problem.padded_columns + first, first - column, width, height if width > 0 else 0


@only_with("given")
@routine
def read_costs(problem: Problem, shape: Shape, tables: Tables, tile: Tile, start: int) -> None:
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
def write_alignment(problem: Problem, shape: Shape, tables: Tables, tile: Tile, start: int) -> None:
    """Copy out the weights of a vector of columns, from pass `start` on. The result must begin as 0."""
    weights, strip, lanes = tile.workspace, tile.strip, lanes_of(tile.workspace)
    stop, negligible = min(start + lanes // 2, tile.stop), negligible_flow(weights)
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
