"""One series against a vector of candidates: their layout, the recurrence, and Keogh's lower bound.

Sums in float64 would halve the speed, and plain float32 sums drift and lose small costs beside an outlier.
So the matrix is cut into tiles, and each sums in float32 from a float64 offset: the least that enters it.

A path has a cell in each column, and that cell costs at least the distance from the candidate's frame to the
query's *envelope*: the box around the frames that the band allows there.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from trajops._runtime.cpu.emit import transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.lanes import lanes_below, mask_bits
from trajops._runtime.cpu.launch import Typed, Values, carve
from trajops._runtime.cpu.loops import ceil_div, fill_vectors, load_upto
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
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.cpu.vector import Vector, any_lane, convert_like, fma, maximum, minimum, select, sqrt
from trajops._runtime.memory import as_array
from trajops.align.cpu.job import EUCLIDEAN, SQEUCLIDEAN, add_difference, band_of_row

ROWS = 4  # Of a pass.
TILE_ROWS, TILE_COLUMNS = 32, 64
SIDE_VECTORS = TILE_ROWS // ROWS * (ROWS + 1)
RUN = 16  # The queries of one task, which share the packing of its candidates.
MOST_GROUPS = 1024  # The vectors of candidates in one task.


class AcrossOperands(NamedTuple):
    x: Values
    y: Values
    x_lengths: Span
    y_lengths: Span
    x_order: Span
    y_order: Span  # Shortest first, so that the lanes' bands are alike.
    x_count: int
    y_count: int
    padded_rows: int
    padded_columns: int
    y_stride: int  # From one candidate to the next.
    channels: int
    cost: int
    band: int
    mirrored: bool  # Whether x is y, so that each pair is computed once.
    normalize: bool
    limits: Span  # float64, for each query: a value above it may be left as inf.
    values: Typed
    groups: int  # The vectors of candidates in one task.
    memory: Span
    memory_size: int  # Each thread's.
    buffers: tuple[int, ...]


class AcrossMemory(NamedTuple):
    y: Span  # [column, channel, lane], padded with inf.
    square: Span
    lengths: Span  # Each lane's.
    edge: Span  # The last row computed in each column, less its tile's offset.
    side: Span  # For each pass of a tile, its last column and the cell above that.
    offsets: Span  # float64: the side's offset, and then one for each tile of the edge.
    members: Span  # int64: the candidates in the lanes.
    survivors: Span  # uint16 [query, group]: the lanes that are left to compare.
    envelopes: Span  # [query, column, channel, least and greatest]
    suffixes: Span  # [row, least and greatest]
    lines: Span  # A run of a stream, for `windows.py`.


def buffers_for(
    rows: int, columns: int, channels: int, itemsize: int, bounded: bool, lines: int = 0
) -> tuple[int, ...]:
    """The size of each field of `AcrossMemory`, in elements of x."""
    lanes = VECTOR_BYTES // itemsize
    return AcrossMemory(
        y=(columns * channels + lanes) * lanes,
        square=lanes * lanes,
        lengths=lanes,
        edge=columns * lanes,
        side=SIDE_VECTORS * lanes,
        offsets=2 * (columns // TILE_COLUMNS + 2) * lanes,
        members=2 * lanes,
        survivors=2 * RUN * MOST_GROUPS // itemsize,
        envelopes=bounded * 2 * RUN * columns * channels,
        suffixes=bounded * 2 * rows,
        lines=lines,
    )[:]


def slack(limits: Tensor, terms: int, dtype: torch.dtype) -> np.ndarray:
    """The limits, raised past what rounding can add to a lower bound of so many terms."""
    return as_array(limits.double()) * (1 + 2 * (terms + 100) * torch.finfo(dtype).eps)


@inline
def memory_in(problem: AcrossOperands, worker: int) -> AcrossMemory:
    own, buffers, x = problem.memory + worker * problem.memory_size, problem.buffers, problem.x
    return AcrossMemory(
        y=carve(own, buffers, 0, x),
        square=carve(own, buffers, 1, x),
        lengths=carve(own, buffers, 2, x),
        edge=carve(own, buffers, 3, x),
        side=carve(own, buffers, 4, x),
        offsets=reinterpret(carve(own, buffers, 5, x), np.float64),
        members=reinterpret(carve(own, buffers, 6, x), np.int64),
        survivors=reinterpret(carve(own, buffers, 7, x), np.uint16),
        envelopes=carve(own, buffers, 8, x),
        suffixes=carve(own, buffers, 9, x),
        lines=carve(own, buffers, 10, x),
    )


@inline
def task_of(problem: AcrossOperands, index: int) -> tuple[int, int, int, int]:
    """Where a task's queries and its candidates begin and stop, in their orders."""
    runs, width = ceil_div(problem.x_count, RUN), problem.groups * lanes_of(problem.x)
    x_start, y_start = index % runs * RUN, index // runs * width
    return x_start, min(x_start + RUN, problem.x_count), y_start, min(y_start + width, problem.y_count)


@inline
def count_tasks(problem: AcrossOperands) -> int:
    return ceil_div(problem.x_count, RUN) * ceil_div(problem.y_count, problem.groups * lanes_of(problem.x))


@routine
def pack(problem: AcrossOperands, memory: AcrossMemory, members: Span, count: int) -> None:
    """Spare lanes repeat the last candidate."""
    lanes, channels, square = lanes_of(problem.x), problem.channels, memory.square
    for lane in range(lanes):
        memory.lengths[lane] = problem.y_lengths[members[min(lane, count - 1)]]
    shortest, longest = problem.y_lengths[members[0]], problem.y_lengths[members[count - 1]]
    for at in range(0, longest * channels, lanes):
        for lane in range(lanes):
            member = members[min(lane, count - 1)]
            source = problem.y + member * problem.y_stride
            if at + lanes <= shortest * channels:
                store(square, lane * lanes, load(source, at))
            else:
                size = problem.y_lengths[member] * channels
                run = load_upto(source, min(at, size), size)
                store(square, lane * lanes, select(lanes_below(run, size - at), run, math.inf))
        transpose_square(memory.y + at * lanes, lanes, square, lanes)
    for channel in range(channels if problem.normalize else 0):
        _normalize(memory.y + channel * lanes, channels * lanes, longest)


@inline
def _normalize(y: Span, stride: int, length: int) -> None:
    """In two passes about the first frame, so that equal windows give equal bits."""
    origin, total, squares = load(y, 0), splat(y, 0.0), splat(y, 0.0)
    for at in range(0, length * stride, stride):
        total += load(y, at) - origin
    mean = total / length
    for at in range(0, length * stride, stride):
        centred = load(y, at) - origin - mean
        squares = fma(centred, centred, squares)
    scale = select(squares > 0.0, 1.0 / sqrt(squares / length), 0.0)
    for at in range(0, length * stride, stride):
        store(y, at, (load(y, at) - origin - mean) * scale)


Column: TypeAlias = tuple[Vector, Vector, Vector, Vector]

_ONE_CHANNEL = -1  # Beside the cost codes: squared distances of one channel, fused into the recurrence.


class _Sizes(NamedTuple):
    rows: int
    shortest: int
    longest: int


@routine
def compare(problem: AcrossOperands, memory: AcrossMemory, query: int, members: Span, count: int) -> None:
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
def _sweep_all(problem: AcrossOperands, memory: AcrossMemory, x: Span, sizes: _Sizes, limit: float) -> bool:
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
def _is_past(memory: AcrossMemory, first: int, stop: int, limit: float) -> bool:
    lanes = lanes_of(memory.edge)
    for tile in range(first // TILE_COLUMNS, ceil_div(stop, TILE_COLUMNS)):
        start = max(first, tile * TILE_COLUMNS)
        offset = load_beside(memory.offsets, (1 + tile) * lanes, memory.edge)
        least = _least(memory.edge + start * lanes, min(stop, (tile + 1) * TILE_COLUMNS) - start)
        if any_lane(offset + convert_like(offset, least) <= limit):
            return False
    return True


@inline
def _rebase(memory: AcrossMemory, tile: int, width: int) -> None:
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
def _pass(
    problem: AcrossOperands, memory: AcrossMemory, x: Span, sizes: _Sizes, row: int, start: int, stop: int
) -> None:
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
    memory: AcrossMemory, left: Column, corner: Vector, stretch: tuple, band: tuple, cost: int, inner: bool
) -> tuple[Column, Vector]:
    if inner:
        return _sweep(memory, left, corner, stretch, band, cost, True)
    return _sweep(memory, left, corner, stretch, band, cost, False)


@inline
def _sweep(
    memory: AcrossMemory, left: Column, corner: Vector, stretch: tuple, band: tuple, cost: int, inner: bool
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


_COMB = 8  # The columns between checks. They lie far apart, so that the first few already tell much.


@inline
def envelope_of(problem: AcrossOperands, memory: AcrossMemory, place: int) -> Span:
    return memory.envelopes + 2 * place * problem.padded_columns * problem.channels


@routine
def fill_envelope(
    problem: AcrossOperands, memory: AcrossMemory, query: int, place: int, shortest: int, longest: int
) -> None:
    """For the columns that candidates of all these lengths have, and the rows in any of their bands."""
    rows, channels, suffixes = problem.x_lengths[query], problem.channels, memory.suffixes
    for channel in range(channels):
        x = problem.x + (query * problem.padded_rows * channels + channel)
        envelope = envelope_of(problem, memory, place) + 2 * channel
        # The rows up to the pivot have their extremes in `suffixes`, and those after it in these two.
        pivot, taken, least, greatest = -1, -1, math.inf, -math.inf
        for column in range(shortest):
            first = band_of_row(column, longest, rows, problem.band)[0]
            last = band_of_row(column, shortest, rows, problem.band)[1]
            if first > pivot:
                least, greatest = math.inf, -math.inf
                for row in range(last, first - 1, -1):
                    least, greatest = min(least, x[row * channels]), max(greatest, x[row * channels])
                    suffixes[2 * row], suffixes[2 * row + 1] = least, greatest
                pivot, taken, least, greatest = last, last, math.inf, -math.inf
            for row in range(taken + 1, last + 1):
                least, greatest = min(least, x[row * channels]), max(greatest, x[row * channels])
            taken = last
            envelope[2 * column * channels] = min(least, suffixes[2 * first])
            envelope[2 * column * channels + 1] = max(greatest, suffixes[2 * first + 1])


@inline
def lanes_within(problem: AcrossOperands, envelope: Span, frames: tuple, columns: int, limit: float) -> int:
    """The bits of the lanes whose bound is at most `limit`.

    `frames` holds a span of the candidates' vectors, its strides for a column and for a channel, a span of
    origins and a distance. Unless that is 0, each frame becomes (y - origin) * scale + shift. The scales lie
    that far after the origins, the shifts as far again, and all three have the channels' stride.
    """
    if problem.cost == SQEUCLIDEAN and problem.channels == 1:
        return _lanes_within(envelope, frames, columns, limit, 1, SQEUCLIDEAN)
    return _lanes_within(envelope, frames, columns, limit, problem.channels, problem.cost)


@inline
def _lanes_within(envelope: Span, frames: tuple, columns: int, limit: float, channels: int, cost: int) -> int:
    y, column_stride, channel_stride, statistics, distance = frames
    bound, spacing, within = splat(y, 0.0), ceil_div(columns, _COMB), 0
    for first in range(spacing):
        for column in range(first, columns, spacing):
            total = splat(y, 0.0)
            for channel in range(channels):
                at, box = channel * channel_stride, envelope + 2 * (column * channels + channel)
                value = load(y, column * column_stride + at)
                if distance:
                    origin, scale = load(statistics, at), load(statistics, at + distance)
                    value = fma(value - origin, scale, load(statistics, at + 2 * distance))
                total = add_difference(total, value - minimum(maximum(value, box[0]), box[1]), cost)
            bound += sqrt(total) if cost == EUCLIDEAN else total
        within = mask_bits(bound <= limit)
        if not within:
            break
    return within


@routine
def compare_survivors(
    problem: AcrossOperands, memory: AcrossMemory, query: int, place: int, start: int, stop: int
) -> None:
    """Fill the lanes with the candidates that `memory.survivors` marks, a vector at a time."""
    lanes, count = lanes_of(problem.x), 0
    groups = ceil_div(stop - start, lanes)
    for group in range(groups):
        left = 0 + memory.survivors[place * MOST_GROUPS + group]  # The sum widens it to int64.
        while left or (count and group == groups - 1):
            if left:
                memory.members[count] = problem.y_order[start + group * lanes + trailing_zeros(left)]
                left, count = left & (left - 1), count + 1
            if count == lanes or (not left and group == groups - 1):
                pack(problem, memory, memory.members, count)
                compare(problem, memory, query, memory.members, count)
                count = 0
