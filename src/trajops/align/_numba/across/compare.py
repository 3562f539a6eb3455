"""The recurrence, four rows a pass.

Sums in float64 would halve the speed, and plain float32 sums drift and lose small costs beside an outlier.
So the matrix is cut into tiles, and each sums in float32 from a float64 offset: the least that enters it.
"""

import math
from typing import NamedTuple, TypeAlias

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import ceil_div, fill_vectors
from trajops._runtime.cpu.span import Span, itemsize_of, lanes_of, load, load_beside, splat, store
from trajops._runtime.cpu.vector import Vector, any_lane, convert_like, fma, maximum, minimum, select, sqrt
from trajops.align._numba.across.layout import ROWS, SIDE_VECTORS, TILE_COLUMNS, TILE_ROWS, Memory, Problem
from trajops.align._numba.job import EUCLIDEAN, SQEUCLIDEAN, add_difference, band_of_row

Column: TypeAlias = tuple[Vector, Vector, Vector, Vector]

_ONE_CHANNEL = -1  # Beside the cost codes: squared distances of one channel, fused into the recurrence.


class _Sizes(NamedTuple):
    rows: int
    shortest: int
    longest: int


@routine
def compare(problem: Problem, memory: Memory, query: int, members: Span, count: int) -> None:
    """Write the query's values with the packed candidates, unless all turn out to pass its limit."""
    lanes, channels = lanes_of(problem.x), problem.channels
    x, rows = problem.x + query * problem.padded_rows * channels, problem.x_lengths[query]
    sizes = _Sizes(rows, problem.y_lengths[members[0]], problem.y_lengths[members[count - 1]])
    if not _sweep_all(problem, memory, x, sizes, problem.limits[query]):
        return
    for lane in range(count):
        member, last = members[lane], problem.y_lengths[members[lane]] - 1
        value = memory.offsets[(1 + last // TILE_COLUMNS) * lanes + lane] + memory.edge[last * lanes + lane]
        if not value < math.inf:  # To the sweep, a NaN frame is a row or a column that no path can cross.
            y = problem.y + member * problem.y_stride
            value = (
                math.nan if _has_nan(x, rows * channels) or _has_nan(y, (last + 1) * channels) else math.inf
            )
        if not problem.mirrored:
            problem.values[query * problem.y_count + member] = value
        elif (rows, query) <= (last + 1, member):
            problem.values[query * problem.y_count + member] = value
            problem.values[member * problem.y_count + query] = value


@inline
def _has_nan(series: Span, size: int) -> bool:
    found = False
    for at in range(size):
        found |= math.isnan(series[at])
    return found


@inline
def _bands_of_row(row: int, sizes: _Sizes, band: int) -> tuple[int, int, int, int]:
    """The first and the last column in some lane's band, and those in every lane's."""
    first, last = band_of_row(row, sizes.rows, sizes.longest, band)
    if sizes.shortest == sizes.longest or band >= max(sizes.rows, sizes.longest):
        return first, last, first, last
    earliest, inner_last = band_of_row(row, sizes.rows, sizes.shortest, band)
    return earliest, last, first, inner_last


@inline
def _sweep_all(problem: Problem, memory: Memory, x: Span, sizes: _Sizes, limit: float) -> bool:
    """Leave the last row in the edge, or return False as soon as a row is past the limit in every lane."""
    lanes, (rows, _, columns) = lanes_of(x), sizes
    fill_vectors(memory.edge, columns * lanes, math.inf)
    fill_vectors(memory.offsets, (1 + ceil_div(columns, TILE_COLUMNS)) * lanes, 0.0)
    for top in range(0, rows, TILE_ROWS):
        bottom = min(top + TILE_ROWS, rows)
        first = _bands_of_row(top, sizes, problem.band)[0]
        last = _bands_of_row(bottom - 1, sizes, problem.band)[1]
        if top and limit < math.inf:
            above = _bands_of_row(top - 1, sizes, problem.band)
            if _is_past(memory, above[0], above[1] + 1, limit):
                return False
        fill_vectors(memory.side, SIDE_VECTORS * lanes, math.inf)
        if top == 0:  # Paths begin diagonally before the first cell.
            store(memory.side, ROWS * lanes, splat(x, 0.0))
        for tile in range(max(first - 1, 0) // TILE_COLUMNS, last // TILE_COLUMNS + 1):
            start, stop = tile * TILE_COLUMNS, min((tile + 1) * TILE_COLUMNS, columns)
            if itemsize_of(x) == 4:
                _rebase(memory, tile, stop - start)
            for row in range(top, bottom, ROWS):
                _pass(problem, memory, x, sizes, row, start, stop)
    return True


@inline
def _is_past(memory: Memory, first: int, stop: int, limit: float) -> bool:
    lanes = lanes_of(memory.edge)
    for tile in range(first // TILE_COLUMNS, ceil_div(stop, TILE_COLUMNS)):
        start = max(first, tile * TILE_COLUMNS)
        offset = load_beside(memory.offsets, (1 + tile) * lanes, memory.edge)
        least = _least(memory.edge + start * lanes, min(stop, (tile + 1) * TILE_COLUMNS) - start)
        if any_lane(offset + convert_like(offset, least) <= limit):
            return False
    return True


@inline
def _rebase(memory: Memory, tile: int, width: int) -> None:
    """Give the side and the tile's piece of the edge one offset: the least sum in either."""
    side, lanes = memory.side, lanes_of(memory.side)
    edge, edge_offsets = memory.edge + tile * TILE_COLUMNS * lanes, memory.offsets + (1 + tile) * lanes
    side_offset, edge_offset = load_beside(memory.offsets, 0, side), load_beside(edge_offsets, 0, side)
    offset = minimum(
        side_offset + convert_like(side_offset, _least(side, SIDE_VECTORS)),
        edge_offset + convert_like(edge_offset, _least(edge, width)),
    )
    offset = select(offset < math.inf, offset, 0.0)
    _shift(side, SIDE_VECTORS, convert_like(side, side_offset - offset))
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
def _pass(problem: Problem, memory: Memory, x: Span, sizes: _Sizes, row: int, start: int, stop: int) -> None:
    """Four rows of a tile. If the query has fewer, its last stands in for the others."""
    lanes, channels, last = lanes_of(x), problem.channels, min(ROWS, sizes.rows - row) - 1
    upper, lower = _bands_of_row(row, sizes, problem.band), _bands_of_row(row + last, sizes, problem.band)
    # The column before the band gives the first corner.
    column, stop = max(upper[0] - 1, start), min(lower[1] + 1, stop)
    if column >= stop:
        return
    inner_start, inner_stop = lower[2], min(upper[3] + 1, stop) if last == ROWS - 1 else 0
    x += row * channels
    frames = x, x + min(1, last) * channels, x + min(2, last) * channels, x + last * channels
    side = memory.side + row % TILE_ROWS // ROWS * (ROWS + 1) * lanes
    left = load(side, 0), load(side, lanes), load(side, 2 * lanes), load(side, 3 * lanes)
    corner = load(side, ROWS * lanes)
    while column < stop:
        inner = inner_start <= column < inner_stop
        until = inner_stop if inner else inner_start if column < inner_start < inner_stop else stop
        stretch, band = (frames, channels, column, until), (problem.band, sizes.rows, row, last)
        if problem.cost == SQEUCLIDEAN and channels == 1:
            left, corner = _either_sweep(memory, left, corner, stretch, band, _ONE_CHANNEL, inner)
        elif problem.cost == SQEUCLIDEAN:
            left, corner = _either_sweep(memory, left, corner, stretch, band, SQEUCLIDEAN, inner)
        else:
            left, corner = _either_sweep(memory, left, corner, stretch, band, problem.cost, inner)
        column = until
    for k in range(ROWS):
        store(side, k * lanes, left[k])
    store(side, ROWS * lanes, corner)


@inline
def _either_sweep(
    memory: Memory, left: Column, corner: Vector, stretch: tuple, band: tuple, cost: int, inner: bool
) -> tuple[Column, Vector]:
    if inner:
        return _sweep(memory, left, corner, stretch, band, cost, True)
    return _sweep(memory, left, corner, stretch, band, cost, False)


@inline
def _sweep(
    memory: Memory, left: Column, corner: Vector, stretch: tuple, band: tuple, cost: int, inner: bool
) -> tuple[Column, Vector]:
    """A stretch of columns. In an `inner` one, all four rows exist and lie inside every lane's band."""
    (frames, channels, start, stop), (width, rows, row, last) = stretch, band
    edge, y, lanes = memory.edge, memory.y, lanes_of(memory.edge)
    a, b, c, d = frames[0][0], frames[1][0], frames[2][0], frames[3][0]
    # A band keeps |j * last_row - i * last_column| <= reach. Floats hold these products exactly.
    slope = load(memory.lengths, 0) - 1.0
    reach = maximum(minimum(slope, rows - 1) * width, maximum(slope, rows - 1) * 0.5)
    off_centre = start * (rows - 1) - slope * row
    for column in range(start, stop):
        if cost == _ONE_CHANNEL:
            other = load(y, column * lanes)
            terms = a - other, b - other, c - other, d - other
        else:
            terms = _costs(frames, y + column * channels * lanes, channels, cost)
        if not inner:
            terms = (
                select(abs(off_centre) <= reach, terms[0], math.inf),
                select(abs(off_centre - slope) <= reach, terms[1], math.inf),
                select(abs(off_centre - slope * 2.0) <= reach, terms[2], math.inf),
                select(abs(off_centre - slope * 3.0) <= reach, terms[3], math.inf),
            )
            off_centre += rows - 1
        above = load(edge, column * lanes)
        left, corner = _next_column(left, corner, above, terms, cost == _ONE_CHANNEL), above
        store(edge, column * lanes, left[3] if inner or last == ROWS - 1 else left[last])
    return left, corner


@inline
def _costs(frames: tuple[Span, Span, Span, Span], y: Span, channels: int, cost: int) -> Column:
    a = b = c = d = splat(y, 0.0)
    for channel in range(channels):
        other = load(y, channel * lanes_of(y))
        a = add_difference(a, frames[0][channel] - other, cost)
        b = add_difference(b, frames[1][channel] - other, cost)
        c = add_difference(c, frames[2][channel] - other, cost)
        d = add_difference(d, frames[3][channel] - other, cost)
    return (sqrt(a), sqrt(b), sqrt(c), sqrt(d)) if cost == EUCLIDEAN else (a, b, c, d)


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
