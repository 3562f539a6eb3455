"""How a pair lies across the vector lanes, and a chunk's costs, which come by rows and are transposed.

A *strip* is `HEIGHT` consecutive rows, one a lane. At *step* t, lane l holds the cell of column t - l:

    lane 0   . . . #        step 3
    lane 1   . . #
    lane 2   . #

So under every pattern a cell's predecessors lie in its own lane or the one before, at most three steps back.
The *edge* holds the last row computed in each column: a strip reads it into lane 0, and overwrites it from
its last lane. Above the first strip, it holds the places where a path may begin. Costs come a *chunk* of
steps at a time.
"""

import math
from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.emit import transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.launch import Typed, Values, carve
from trajops._runtime.cpu.loops import WIDE_LANES, ceil_div, load_upto, load_wide
from trajops._runtime.cpu.span import Span, lanes_of, reinterpret, store
from trajops._runtime.cpu.vector import Vector, any_lane, convert_like, full_like, minimum, select, sqrt
from trajops.align.cpu.job import EUCLIDEAN, MANHATTAN, SQEUCLIDEAN, add_difference, band_of_row

HEIGHT = WIDE_LANES
CHUNK = 128
ROW_SIZE = HEIGHT + CHUNK
MARGIN = 3 * HEIGHT  # The places that a row has beside its columns: one third before, and the rest after.


class StripOperands(NamedTuple):
    """A call's arguments and results."""

    x: Values  # Or the given costs.
    y: Values
    x_lengths: Span
    y_lengths: Span
    padded_rows: int
    padded_columns: int
    size: int  # Of x.
    channels: int  # 0 for given costs.
    cost: int
    gamma: float
    band: int
    mode: int
    values: Typed
    x_result: Typed
    y_result: Typed
    up_penalty: float  # inf if the pattern has no step from (i-1, j).
    third_penalty: float
    skips: bool  # Whether the third step is from (i-1, j-2), and not from (i, j-1).
    doubles: bool  # Whether a cell that is entered diagonally counts twice.
    scores: bool  # Whether x holds minus the costs, and the third step wins a tie with the diagonal.
    open_begin: bool
    open_end: bool


class StripScratch(NamedTuple):
    """The scratch memory: a `Pair` for each pair under way, then a `StripWorkspace` for each thread."""

    line: int  # The size of a row with its margins.
    buffers: tuple[int, ...]  # The float64s in each span of a `Pair`.
    pair_bytes: int
    workspaces_at: int
    workspace_bytes: int


class Pair(NamedTuple):
    number: int  # In the batch.
    rows: int
    columns: int
    line: int
    y: Span  # [channel, line]
    y_gradient: Span  # [channel, line]
    x_gradient: Span  # [row, channel]
    edge: Span  # Three lines. Hard sums take one; soft ones take two, and their adjoints the third.
    starts: Span  # int64: for each strip, the steps of all before it.
    progress: Span  # int64: the step that each strip has reached.
    kept: Span  # For each step: hard, two bits a lane for the move; soft, the edge that enters its strip.
    transitions: Span  # [step, move, lane], for one strip.


class StripWorkspace(NamedTuple):
    cells: Span  # [step, lane]: a chunk's costs, or its weights.
    rows: Span  # [lane, ROW_SIZE]: the same, by rows.
    square: Span
    limits: Span  # The first step in each lane's band, and then the last.
    x: Span  # [lane, channel]


class Strip(NamedTuple):
    top: int
    last_lane: int
    start: int
    stop: int  # Whole vectors after `start`.


def workspace_bytes(channels: int) -> int:
    return 8 * HEIGHT * (CHUNK + ROW_SIZE + HEIGHT + 2 + channels)


@inline
def workspace_in(scratch: Span, sizes: StripScratch, worker: int) -> StripWorkspace:
    cells = reinterpret(scratch + (sizes.workspaces_at + worker * sizes.workspace_bytes), np.float64)
    square = cells + HEIGHT * (CHUNK + ROW_SIZE)
    limits = square + HEIGHT * HEIGHT
    return StripWorkspace(cells, cells + HEIGHT * CHUNK, square, limits, limits + 2 * HEIGHT)


@inline
def pair_in(scratch: Span, sizes: StripScratch, worker: int, problem: StripOperands, index: int) -> Pair:
    own, buffers, like = scratch + worker * sizes.pair_bytes, sizes.buffers, problem.values
    return Pair(
        number=index,
        rows=problem.x_lengths[index],
        columns=problem.y_lengths[index],
        line=sizes.line,
        y=carve(own, buffers, 0, like) + HEIGHT,
        y_gradient=carve(own, buffers, 1, like) + HEIGHT,
        x_gradient=carve(own, buffers, 2, like),
        edge=carve(own, buffers, 3, like) + HEIGHT,
        starts=reinterpret(carve(own, buffers, 4, like), np.int64),
        progress=reinterpret(carve(own, buffers, 5, like), np.int64),
        kept=carve(own, buffers, 6, like),
        transitions=carve(own, buffers, 7, like),
    )


@inline
def strip_of(problem: StripOperands, pair: Pair, number: int) -> Strip:
    top = number * HEIGHT
    last_lane = min(HEIGHT, pair.rows - top) - 1
    start = band_of_row(top, pair.rows, pair.columns, problem.band)[0]
    last = band_of_row(top + last_lane, pair.rows, pair.columns, problem.band)[1] + last_lane
    return Strip(top, last_lane, start, start + ceil_div(last + 1 - start, HEIGHT) * HEIGHT)


@inline
def count_steps(problem: StripOperands, pair: Pair) -> int:
    """Fill in the starts, and return the number of strips."""
    strips, steps = ceil_div(pair.rows, HEIGHT), 0
    for number in range(strips):
        strip = strip_of(problem, pair, number)
        pair.starts[number], pair.progress[number] = steps, 0
        steps += strip.stop - strip.start
    return strips


@inline
def fill_line(line: Span, pair: Pair, value: float) -> None:
    """The pair's columns and the margins."""
    for column in range(-HEIGHT, pair.columns + 2 * HEIGHT):
        line[column] = value


@routine
def start_pair(problem: StripOperands, pair: Pair) -> None:
    """Copy y in, and set the value to 0, or to NaN if either series holds one."""
    channels, is_nan = problem.channels, False
    x = problem.x + pair.number * problem.padded_rows * channels
    y = problem.y + pair.number * problem.padded_columns * channels
    for at in range(pair.rows * channels):
        is_nan |= math.isnan(x[at])
    for channel in range(channels):
        line = pair.y + channel * pair.line
        for column in range(pair.columns):
            line[column] = y[column * channels + channel]
            is_nan |= math.isnan(line[column])
        for column in range(HEIGHT):
            line[column - HEIGHT] = line[pair.columns + column] = line[pair.columns + HEIGHT + column] = 0.0
    problem.values[pair.number] = math.nan if is_nan else 0.0


@routine
def start_strip(problem: StripOperands, pair: Pair, strip: Strip, work: StripWorkspace) -> None:
    limits, channels = reinterpret(work.limits, np.int32), problem.channels
    for lane in range(HEIGHT):
        row = strip.top + min(lane, strip.last_lane)
        first, last = band_of_row(row, pair.rows, pair.columns, problem.band)
        limits[lane], limits[HEIGHT + lane] = first + lane, last + lane if lane <= strip.last_lane else -1
        frame = problem.x + (pair.number * problem.padded_rows + row) * channels
        for channel in range(channels):
            work.x[lane * channels + channel] = frame[channel]


@routine
def fill_chunk(
    problem: StripOperands, pair: Pair, strip: Strip, work: StripWorkspace, start: int, count: int
) -> None:
    """Put the costs of `count` steps into `work.cells`, with inf outside the band.

    Call it for a strip's chunks in turn. A given cost of NaN or -inf makes the pair's value NaN.
    """
    if problem.channels:
        if problem.cost == SQEUCLIDEAN:
            _sum_rows(pair, work, problem.channels, strip.last_lane, start, count, SQEUCLIDEAN)
        elif problem.cost == EUCLIDEAN:
            _sum_rows(pair, work, problem.channels, strip.last_lane, start, count, EUCLIDEAN)
        else:
            _sum_rows(pair, work, problem.channels, strip.last_lane, start, count, MANHATTAN)
        for step in range(0, count, HEIGHT):
            cells = work.cells + step * HEIGHT
            _transpose(cells, work.rows + HEIGHT + step, ROW_SIZE - 1)
            if not _is_inside(work, start + step):
                _keep_band(work, cells, start, step, 1.0, False)
        return
    square, stride = reinterpret(work.square, problem.x), problem.padded_columns - 1
    sign = -1.0 if problem.scores else 1.0
    first = (pair.number * problem.padded_rows + strip.top) * problem.padded_columns + start
    for step in range(0, count, HEIGHT):
        source, distance = problem.x + first + step, stride
        if first + step + (HEIGHT - 1) * stride + HEIGHT > problem.size:  # The batch ends within the square.
            for lane in range(strip.last_lane + 1):
                for k in range(0, HEIGHT, lanes_of(square)):
                    at = min(first + step + lane * stride + k, problem.size)
                    store(
                        reinterpret(work.rows, square),
                        lane * HEIGHT + k,
                        load_upto(problem.x, at, problem.size),
                    )
            source, distance = reinterpret(work.rows, square), HEIGHT
        _transpose(square, source, distance)
        if _is_inside(work, start + step):
            passed = _keep_band(work, square, start, step, sign, True)
        else:
            passed = _keep_band(work, square, start, step, sign, False)
        if not passed:
            problem.values[pair.number] = math.nan


@inline
def next_chunk(problem: StripOperands, pair: Pair, strip: Strip, start: int) -> Span:
    """About where the given costs of the chunk after this one begin."""
    row, column = (
        (strip.top, start + CHUNK) if start + CHUNK < strip.stop else (strip.top + HEIGHT, strip.start)
    )
    return problem.x + ((pair.number * problem.padded_rows + row) * problem.padded_columns + column)


@inline
def _transpose(square: Span, source: Span, stride: int) -> None:
    lanes = lanes_of(source)
    for row in range(0, HEIGHT, lanes):
        for column in range(0, HEIGHT, lanes):
            transpose_square(square + column * HEIGHT + row, HEIGHT, source + row * stride + column, stride)


@inline
def _is_inside(work: StripWorkspace, step: int) -> bool:
    """Whether the square from this step on lies wholly in the band."""
    limits = reinterpret(work.limits, np.int32)
    return limits[HEIGHT - 1] <= step and step + HEIGHT - 1 <= min(limits[HEIGHT], limits[2 * HEIGHT - 1])


@inline
def _keep_band(work: StripWorkspace, square: Span, start: int, step: int, sign: float, inside: bool) -> bool:
    """Move a square of costs to the chunk's `step`. Returns whether all in the band are above -inf."""
    limits = reinterpret(work.limits, np.int32)
    first, last = load_wide(limits, 0), load_wide(limits, HEIGHT)
    passed = first >= 0
    for k in range(HEIGHT):
        now, costs = start + step + k, load_wide(square, k * HEIGHT) * sign
        costs = costs if inside else select((first <= now) & (last >= now), costs, math.inf)
        passed &= costs > -math.inf
        store(work.cells, (step + k) * HEIGHT, convert_like(work.cells, costs))
    return not any_lane(~passed)


@inline
def _sum_rows(
    pair: Pair, work: StripWorkspace, channels: int, last_lane: int, start: int, count: int, cost: int
) -> None:
    """Compute `count` columns, four rows at a time. The last of the chunk before move in front of them."""
    for at in range(0, HEIGHT * ROW_SIZE, ROW_SIZE):
        store(work.rows, at, load_wide(work.rows, at + CHUNK))
    for column in range(0, count, HEIGHT):
        for top in range(0, last_lane + 1, 4):
            rows, x = work.rows + top * ROW_SIZE, work.x + top * channels
            a = b = c = d = full_like(load_wide(rows, 0), 0.0)
            for channel in range(channels):
                y = load_wide(pair.y, channel * pair.line + start + column)
                a = add_difference(a, x[channel] - y, cost)
                b = add_difference(b, x[channels + channel] - y, cost)
                c = add_difference(c, x[2 * channels + channel] - y, cost)
                d = add_difference(d, x[3 * channels + channel] - y, cost)
            store(rows, HEIGHT + column, _finished(a, cost))
            store(rows, ROW_SIZE + HEIGHT + column, _finished(b, cost))
            store(rows, 2 * ROW_SIZE + HEIGHT + column, _finished(c, cost))
            store(rows, 3 * ROW_SIZE + HEIGHT + column, _finished(d, cost))


@inline
def _finished(sums: Vector, cost: int) -> Vector:
    """Two infinite frames give NaN, which forbids their cell."""
    return minimum(sqrt(sums) if cost == EUCLIDEAN else sums, math.inf)
