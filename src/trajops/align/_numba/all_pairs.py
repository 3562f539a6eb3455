"""Hard DTW of all pairs: one x against as many y as a vector has lanes, four rows a pass.

Sums in float64 would halve the speed, and plain float32 sums drift and lose small costs beside an outlier.
So the matrix is cut into tiles, and each sums in float32 from a float64 offset: the least that enters it.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.loops import ceil_div, fill_vectors
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import (
    Span,
    itemsize_of,
    lanes_of,
    load,
    load_beside,
    reinterpret,
    splat,
    store,
)
from trajops._runtime.cpu.target import VECTOR_BYTES, flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import Vector, convert_like, fma, minimum, select, sqrt
from trajops._runtime.memory import empty, scratch
from trajops._runtime.threads import Team, team_for
from trajops.align._numba.layout import (
    COST_CODES,
    EUCLIDEAN,
    MANHATTAN,
    SQEUCLIDEAN,
    band_of_row,
    lengths_array,
)
from trajops.align._op import Block, band_width
from trajops.align._series import check_lengths

Column: TypeAlias = tuple[Vector, Vector, Vector, Vector]

_ROWS = 4
_TILE_ROWS, _TILE_COLUMNS = 32, 64
_SIDE_VECTORS = _TILE_ROWS // _ROWS * (_ROWS + 1)
_LONGEST_FLOAT32 = 4096  # A path that stays long above a tile's least sum drifts too, so longer series widen.
_RUN = 16  # The x's of one task, which share the packing of its y's.
_ONE_CHANNEL = -1  # Beside the cost codes: squared distances of one channel, fused into the recurrence.


class _Problem(NamedTuple):
    x: Span
    y: Span
    x_lengths: Span
    y_lengths: Span
    y_order: Span
    x_count: int
    y_count: int
    padded_rows: int
    padded_columns: int
    channels: int
    cost: int
    band: int
    upper: bool
    values: Span
    memory: Span
    memory_size: int  # Each thread's.


class _Memory(NamedTuple):
    y: Span  # [column, channel, lane]
    edge: Span  # The last row computed in each column, less its tile's offset.
    side: Span  # For each pass of a tile, its last column and the cell above that.
    offsets: Span  # float64: the side's, and then that of each tile of the edge.
    limits: Span  # int64: the first and the last column of the band, for each row of a tile.


def hard_block(job: Block) -> Tensor:
    (x_count, rows, channels), (y_count, columns, _) = job.x.shape, job.y.shape
    check_lengths("x_lengths", job.x_lengths, rows)
    check_lengths("y_lengths", job.y_lengths, columns)
    dtype = torch.float64 if max(rows, columns) > _LONGEST_FLOAT32 else job.x.dtype
    y_lengths = lengths_array(job.y_lengths, y_count, columns)
    values = empty((x_count, y_count), job.x.dtype).zero_()
    team, pointers = team_for(x_count * y_count * rows * columns * 5e-5), Pointers()
    vectors = columns * (channels + 1) + _SIDE_VECTORS + 2 * (columns // _TILE_COLUMNS + 2) + _TILE_ROWS
    problem = _Problem(
        x=pointers.to(job.x, dtype),
        y=pointers.to(job.y, dtype),
        x_lengths=lengths_array(job.x_lengths, x_count, rows),
        y_lengths=y_lengths,
        y_order=np.arange(y_count) if job.upper else np.argsort(y_lengths, kind="stable"),
        x_count=x_count,
        y_count=y_count,
        padded_rows=rows,
        padded_columns=columns,
        channels=channels,
        cost=COST_CODES[job.cost],
        band=band_width(job.band, rows, columns),
        upper=job.upper,
        values=pointers.to(values),
        memory=scratch(team.size * vectors * VECTOR_BYTES),
        memory_size=vectors * VECTOR_BYTES,
    )
    _compare_all(team, problem)
    if dtype == torch.float32 and job.cost == "euclidean" and values.isinf().any():  # Squares may overflow.
        return hard_block(job._replace(x=job.x.double(), y=job.y.double())).float()
    return values


@kernel
def _compare_all(team: Team, pointers: _Problem) -> None:
    problem = spans(pointers)
    tasks = ceil_div(problem.x_count, _RUN) * ceil_div(problem.y_count, lanes_of(problem.x))
    parallel_for(team, _compare_run, tasks, (problem,))


@routine
def _compare_run(index: int, worker: int, problem: _Problem) -> None:
    lanes, channels, runs = lanes_of(problem.x), problem.channels, ceil_div(problem.x_count, _RUN)
    first_x, first_y = index % runs * _RUN, index // runs * lanes
    members, count = problem.y_order + first_y, min(lanes, problem.y_count - first_y)
    if problem.upper and first_x >= first_y + count:
        return
    y = reinterpret(problem.memory + worker * problem.memory_size, problem.x)
    edge = y + problem.padded_columns * channels * lanes
    side = edge + problem.padded_columns * lanes
    limits = reinterpret(side + _SIDE_VECTORS * lanes, np.int64)
    memory = _Memory(y, edge, side, offsets=reinterpret(limits + 2 * _TILE_ROWS, np.float64), limits=limits)
    columns = 0
    for lane in range(count):
        columns = max(columns, problem.y_lengths[members[lane]])
    fill_vectors(y, columns * channels * lanes, 0.0)
    for lane in range(count):
        source = problem.y + members[lane] * problem.padded_columns * channels
        for at in range(problem.y_lengths[members[lane]] * channels):
            y[at * lanes + lane] = source[at]

    mode = flush_denormals()
    for series in range(first_x, min(first_x + _RUN, problem.x_count)):
        x = problem.x + series * problem.padded_rows * channels
        _compare(problem, memory, x, problem.x_lengths[series], columns)
        for lane in range(count):
            last = problem.y_lengths[members[lane]] - 1
            value = memory.offsets[(1 + last // _TILE_COLUMNS) * lanes + lane] + edge[last * lanes + lane]
            problem.values[series * problem.y_count + members[lane]] = value if value < math.inf else math.inf
    restore_denormals(mode)


@inline
def _compare(problem: _Problem, memory: _Memory, x: Span, rows: int, columns: int) -> None:
    """Leave the last row in the edge."""
    lanes, limits = lanes_of(x), memory.limits
    fill_vectors(memory.edge, columns * lanes, math.inf)
    fill_vectors(memory.offsets, (1 + ceil_div(columns, _TILE_COLUMNS)) * lanes, 0.0)
    for top in range(0, rows, _TILE_ROWS):
        for row in range(_TILE_ROWS):
            first, last = band_of_row(min(top + row, rows - 1), rows, columns, problem.band)
            limits[2 * row], limits[2 * row + 1] = first, last
        fill_vectors(memory.side, _SIDE_VECTORS * lanes, math.inf)
        if top == 0:  # Paths begin diagonally before the first cell.
            store(memory.side, _ROWS * lanes, splat(x, 0.0))
        for tile in range(max(limits[0] - 1, 0) // _TILE_COLUMNS, last // _TILE_COLUMNS + 1):
            start, stop = tile * _TILE_COLUMNS, min((tile + 1) * _TILE_COLUMNS, columns)
            if itemsize_of(x) == 4:
                _rebase(memory, tile, stop - start)
            for row in range(0, min(_TILE_ROWS, rows - top), _ROWS):
                _pass(problem, memory, x + (top + row) * problem.channels, row, rows - top - row, start, stop)


@inline
def _rebase(memory: _Memory, tile: int, width: int) -> None:
    """Give the side and the tile's piece of the edge one offset: the least sum in either."""
    side, lanes = memory.side, lanes_of(memory.side)
    edge, edge_offsets = memory.edge + tile * _TILE_COLUMNS * lanes, memory.offsets + (1 + tile) * lanes
    side_offset, edge_offset = load_beside(memory.offsets, 0, side), load_beside(edge_offsets, 0, side)
    offset = minimum(
        side_offset + convert_like(side_offset, _least(side, _SIDE_VECTORS)),
        edge_offset + convert_like(edge_offset, _least(edge, width)),
    )
    offset = select(offset < math.inf, offset, 0.0)
    _shift(side, _SIDE_VECTORS, convert_like(side, side_offset - offset))
    _shift(edge, width, convert_like(side, edge_offset - offset))
    store(memory.offsets, 0, offset)
    store(edge_offsets, 0, offset)


@inline
def _least(sums: Span, count: int) -> Vector:
    least = splat(sums, math.inf)
    for at in range(count):
        least = minimum(load(sums, at * lanes_of(sums)), least)
    return least


@inline
def _shift(sums: Span, count: int, shift: Vector) -> None:
    for at in range(count):
        store(sums, at * lanes_of(sums), load(sums, at * lanes_of(sums)) + shift)


@inline
def _pass(
    problem: _Problem, memory: _Memory, x: Span, row: int, rows_left: int, start: int, stop: int
) -> None:
    """Four rows of a tile, from its `row` on. If the series has fewer, its last stands in for the others."""
    lanes, channels, far = lanes_of(x), problem.channels, splat(x, math.inf)
    edge, y, limits, last = memory.edge, memory.y, memory.limits + 2 * row, min(_ROWS, rows_left) - 1
    frames = x, x + min(1, last) * channels, x + min(2, last) * channels, x + last * channels
    side = memory.side + row // _ROWS * (_ROWS + 1) * lanes
    left = load(side, 0), load(side, lanes), load(side, 2 * lanes), load(side, 3 * lanes)
    corner = load(side, _ROWS * lanes)
    # The column before the band gives the first corner.
    column, stop = max(limits[0] - 1, start), min(limits[2 * _ROWS - 1] + 1, stop)
    inner_start, inner_stop = limits[2 * _ROWS - 2], min(limits[1] + 1, stop) if last == _ROWS - 1 else 0
    while column < stop:
        if not inner_start <= column < inner_stop:
            costs = _costs(frames, y + column * channels * lanes, channels, problem.cost)
            costs = (
                costs[0] if limits[0] <= column <= limits[1] else far,
                costs[1] if limits[2] <= column <= limits[3] else far,
                costs[2] if limits[4] <= column <= limits[5] else far,
                costs[3] if limits[6] <= column <= limits[7] else far,
            )
            above = load(edge, column * lanes)
            left, corner = _next_column(left, corner, above, costs, False), above
            store(edge, column * lanes, left[last])
            column += 1
            continue
        stretch = edge, frames, y, channels, column, inner_stop
        if problem.cost == SQEUCLIDEAN and channels == 1:
            left, corner = _sweep(left, corner, stretch, _ONE_CHANNEL)
        elif problem.cost == SQEUCLIDEAN:
            left, corner = _sweep(left, corner, stretch, SQEUCLIDEAN)
        else:
            left, corner = _sweep(left, corner, stretch, problem.cost)
        column = inner_stop
    for k in range(_ROWS):
        store(side, k * lanes, left[k])
    store(side, _ROWS * lanes, corner)


@inline
def _sweep(left: Column, corner: Vector, stretch: tuple, cost: int) -> tuple[Column, Vector]:
    """A stretch of columns in which all four rows are inside the band."""
    edge, frames, y, channels, start, stop = stretch
    lanes = lanes_of(edge)
    a, b, c, d = frames[0][0], frames[1][0], frames[2][0], frames[3][0]
    for column in range(start, stop):
        if cost == _ONE_CHANNEL:
            other = load(y, column * lanes)
            terms = a - other, b - other, c - other, d - other
        else:
            terms = _costs(frames, y + column * channels * lanes, channels, cost)
        above = load(edge, column * lanes)
        left, corner = _next_column(left, corner, above, terms, cost == _ONE_CHANNEL), above
        store(edge, column * lanes, left[3])
    return left, corner


@inline
def _costs(frames: tuple[Span, Span, Span, Span], y: Span, channels: int, cost: int) -> Column:
    a = b = c = d = splat(y, 0.0)
    for channel in range(channels):
        other = load(y, channel * lanes_of(y))
        a = _add(a, frames[0][channel] - other, cost)
        b = _add(b, frames[1][channel] - other, cost)
        c = _add(c, frames[2][channel] - other, cost)
        d = _add(d, frames[3][channel] - other, cost)
    return (sqrt(a), sqrt(b), sqrt(c), sqrt(d)) if cost == EUCLIDEAN else (a, b, c, d)


@inline
def _add(total: Vector, difference: Vector, cost: int) -> Vector:
    return total + abs(difference) if cost == MANHATTAN else fma(difference, difference, total)


@inline
def _cell(diagonal: Vector, up: Vector, left: Vector, term: Vector, square: bool) -> Vector:
    best = minimum(minimum(diagonal, up), left)  # Left comes last: it is what each column waits for.
    return fma(term, term, best) if square else term + best


@inline
def _next_column(left: Column, corner: Vector, above: Vector, terms: Column, square: bool) -> Column:
    a = _cell(corner, above, left[0], terms[0], square)
    b = _cell(left[0], a, left[1], terms[1], square)
    c = _cell(left[1], b, left[2], terms[2], square)
    return a, b, c, _cell(left[2], c, left[3], terms[3], square)
