"""Where a group's strips and bands begin and end, and the values that enter them."""

import math

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.loops import ceil_div, fill_vectors
from trajops._runtime.cpu.span import Span, lanes_of, load_beside, splat, store
from trajops._runtime.cpu.vector import full_like
from trajops.align._numba import layout
from trajops.align._numba.cells import hard_sums_of, offsets_of, state_size
from trajops.align._numba.job import band_of_row
from trajops.align._numba.layout import Memory, Problem, Shape, Tables, column_at, column_shift

_NEVER = 2**31 - 1


@inline
def locate_pairs(problem: Problem, shape: Shape, tables: Tables, members: Span) -> None:
    for level in range(shape.depth):
        for member in range(shape.pairs):
            lane, pair = level * shape.pairs + member, members[min(member, shape.members - 1)]
            tables.pair[lane] = pair
            tables.row[lane] = level * shape.rows
            tables.column[lane] = -2 * level - column_shift(problem.y_lengths[pair])
    for member in range(shape.members):
        end, last_row = tables.ends + member * layout.END_FIELDS, problem.x_lengths[members[member]] - 1
        level = last_row // shape.rows % shape.depth
        end[layout.END_STRIP] = last_row // (shape.rows * shape.depth)
        end[layout.END_PASS] = (problem.y_lengths[members[member]] >> 1) + level
        end[layout.END_ROW] = last_row % shape.rows
        end[layout.END_LANE] = level * shape.pairs + member


@inline
def locate_strips(problem: Problem, shape: Shape, tables: Tables) -> int:
    """Fill in the limits and the strips' records, and return the number of tiles."""
    lanes, tiles, last_column = lanes_of(problem.x), 0, 0
    for strip in range(shape.strips):
        limits = tables.limits + 2 * strip * shape.rows * lanes
        for row in range(shape.rows):
            store(limits, 2 * row * lanes, full_like(load_beside(limits, 0, problem.x), _NEVER))
            store(limits, (2 * row + 1) * lanes, full_like(load_beside(limits, 0, problem.x), -1))
        first_column, inner_first, inner_last = _NEVER, 0, _NEVER
        for level in range(shape.depth):
            first_row = (strip * shape.depth + level) * shape.rows
            for member in range(shape.pairs):
                lane = level * shape.pairs + member
                rows, columns = problem.x_lengths[tables.pair[lane]], problem.y_lengths[tables.pair[lane]]
                lag = -tables.column[lane]
                height = min(shape.rows, rows - first_row) if member < shape.members else 0
                first, last = band_of_row(first_row, rows, columns, problem.band)
                if height > 0:
                    first_column = min(first_column, first + lag - 2 * level)
                    inner_last = min(inner_last, last + lag)
                for row in range(height):
                    if problem.band < max(rows, columns):
                        first, last = band_of_row(first_row + row, rows, columns, problem.band)
                    limits[2 * row * lanes + lane] = first + lag
                    limits[(2 * row + 1) * lanes + lane] = last + lag
                if height > 0:
                    last_column = max(last_column, last + lag - 2 * level)
                    inner_first = max(inner_first, first + lag)
                # A lane's missing rows must be forbidden, unless `pack_series` puts them far away.
                if height < shape.rows and problem.packed is None:
                    inner_first = _NEVER
        record = tables.strips + strip * layout.STRIP_FIELDS
        # A strip begins a column early, for the diagonal. It never ends before the strip above, whose
        # values would stay in the edge.
        start, stop = (first_column - 1) >> 1, (last_column >> 1) + shape.depth
        record[layout.START], record[layout.STOP] = start, stop
        record[layout.INNER_START], record[layout.INNER_STOP] = (inner_first + 1) >> 1, (inner_last + 1) >> 1
        record[layout.CHECKPOINT] = tiles
        tiles += ceil_div(stop, shape.tile_passes) - start // shape.tile_passes
    return tiles


@inline
def start_borders(problem: Problem, shape: Shape, tables: Tables, memory: Memory) -> None:
    """Z is 0 all round, and 1 diagonally before each pair's first cell."""
    lanes = lanes_of(memory.x)
    for strip in range(shape.strips):
        state = memory.states + strip * state_size(shape.rows, lanes)
        offsets = offsets_of(state, shape.rows)
        zero = full_like(load_beside(offsets, 0, state), 0.0)
        store(offsets, 0, zero)
        for row in range(shape.rows + 1):
            if problem.gamma == 0:
                store(hard_sums_of(state, row), 0, zero - math.inf)
            else:
                store(state, 2 * row * lanes, splat(state, 1.0))
                store(state, (2 * row + 1) * lanes, splat(state, -math.inf))
        store(state, (2 * shape.rows + 2) * lanes, splat(state, -math.inf))
    fill_vectors(memory.edge_mantissas, 2 * shape.odd_at, 1.0)
    fill_vectors(memory.edge_exponents, 2 * shape.odd_at, -math.inf)
    for member in range(shape.members):
        before_first = column_shift(problem.y_lengths[tables.pair[member]]) - 1
        memory.edge_exponents[column_at(shape, before_first) + member] = 0.0
