"""How a pair lies across the vector lanes.

A *strip* is `HEIGHT` consecutive rows, one a lane. At *step* t, lane l holds the cell of column t - l:

    lane 0   . . . #        step 3
    lane 1   . . #
    lane 2   . #

So under every pattern a cell's predecessors lie in its own lane or the one before, at most three steps back.
The *edge* holds the last row computed in each column: a strip reads it into lane 0, and overwrites it from
its last lane. Above the first strip, it holds the places where a path may begin. Costs come a *chunk* of
steps at a time.
"""

from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.launch import Typed, Values
from trajops._runtime.cpu.loops import WIDE_LANES, ceil_div
from trajops._runtime.cpu.span import Span, reinterpret
from trajops.align._numba.job import band_of_row

HEIGHT = WIDE_LANES
CHUNK = 128
ROW_SIZE = HEIGHT + CHUNK
MARGIN = 3 * HEIGHT  # The places that a row has beside its columns: one third before, and the rest after.


class Problem(NamedTuple):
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
    want: int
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


class Places(NamedTuple):
    """Where the parts of a `Pair` and of a `Workspace` lie in the scratch memory, in float64."""

    line: int  # The size of a row with its margins.
    y_gradient: int
    x_gradient: int
    edge: int
    starts: int
    progress: int
    kept: int
    shares: int
    pair_size: int
    workspaces: int
    workspace_size: int


class Pair(NamedTuple):
    number: int  # In the batch.
    rows: int
    columns: int
    line: int
    y: Span  # [channel, line]
    y_gradient: Span  # [channel, line]
    x_gradient: Span  # [row, channel]
    edge: Span  # Three lines. Hard sums take one; soft ones take two, and their flows the third.
    starts: Span  # int64: for each strip, the steps of all before it.
    progress: Span  # int64: the step that each strip has reached.
    kept: Span  # For the backward sweep, something of every step.
    shares: Span  # Those of one strip's cells.


class Workspace(NamedTuple):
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


def workspace_size(channels: int) -> int:
    return HEIGHT * (CHUNK + ROW_SIZE + HEIGHT + 2 + channels)


@inline
def workspace_in(scratch: Span, places: Places, worker: int) -> Workspace:
    cells = scratch + places.workspaces + worker * places.workspace_size
    square = cells + HEIGHT * (CHUNK + ROW_SIZE)
    limits = square + HEIGHT * HEIGHT
    return Workspace(cells, cells + HEIGHT * CHUNK, square, limits, limits + 2 * HEIGHT)


@inline
def pair_in(scratch: Span, places: Places, worker: int, problem: Problem, index: int) -> Pair:
    memory = scratch + worker * places.pair_size
    return Pair(
        number=index,
        rows=problem.x_lengths[index],
        columns=problem.y_lengths[index],
        line=places.line,
        y=memory + HEIGHT,
        y_gradient=memory + places.y_gradient + HEIGHT,
        x_gradient=memory + places.x_gradient,
        edge=memory + places.edge + HEIGHT,
        starts=reinterpret(memory + places.starts, np.int64),
        progress=reinterpret(memory + places.progress, np.int64),
        kept=memory + places.kept,
        shares=memory + places.shares,
    )


@inline
def strip_of(problem: Problem, pair: Pair, number: int) -> Strip:
    top = number * HEIGHT
    last_lane = min(HEIGHT, pair.rows - top) - 1
    start = band_of_row(top, pair.rows, pair.columns, problem.band)[0]
    last = band_of_row(top + last_lane, pair.rows, pair.columns, problem.band)[1] + last_lane
    return Strip(top, last_lane, start, start + ceil_div(last + 1 - start, HEIGHT) * HEIGHT)


@inline
def count_steps(problem: Problem, pair: Pair) -> int:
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
