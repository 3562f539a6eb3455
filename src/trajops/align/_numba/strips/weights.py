"""What the backward sweep of soft-DTW does with a chunk's weights."""

from trajops._runtime.cpu.emit import transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.lanes import sum_lanes
from trajops._runtime.cpu.span import Span, lanes_of, load, splat, store
from trajops._runtime.cpu.vector import any_lane, fma, select, sqrt
from trajops.align._numba.cells import negligible_flow
from trajops.align._numba.few_channels import slope
from trajops.align._numba.job import EUCLIDEAN, GRADIENT, MANHATTAN, SQEUCLIDEAN
from trajops.align._numba.strips.layout import (
    HEIGHT,
    ROW_SIZE,
    Pair,
    Problem,
    Strip,
    Workspace,
    fill_line,
)


@routine
def use_weights(problem: Problem, pair: Pair, strip: Strip, work: Workspace, start: int, count: int) -> None:
    """Add `work.cells` to the gradients, or copy them out. A dense result must begin as 0."""
    lanes, negligible = lanes_of(work.cells), negligible_flow(problem.x)
    for top in range(0, strip.last_lane + 1, lanes):
        for step in range(0, count, lanes):
            transpose_square(
                work.rows + top * ROW_SIZE + step, ROW_SIZE, work.cells + step * HEIGHT + top, HEIGHT
            )
    for lane in range(strip.last_lane + 1):
        weights, first, stop = work.rows + lane * ROW_SIZE, 0, count
        while first < stop and not any_lane(load(weights, first) > negligible):
            first += lanes
        while first < stop and not any_lane(load(weights, stop - lanes) > negligible):
            stop -= lanes
        column = start - lane
        if problem.want != GRADIENT:
            row = pair.number * problem.padded_rows + strip.top + lane
            target = problem.x_result + (row * problem.padded_columns + column)
            for at in range(max(first, -column), min(stop, pair.columns - column)):
                target[at] = weights[at] if weights[at] > negligible else 0.0
        elif first < stop:
            x = work.x + lane * problem.channels, pair.x_gradient + (strip.top + lane) * problem.channels
            _pull_row(problem, pair, weights + first, x, column + first, stop - first)


@inline
def _pull_row(
    problem: Problem, pair: Pair, weights: Span, x: tuple[Span, Span], column: int, count: int
) -> None:
    """Add a run of one row to the gradients, which are halved for squared distances."""
    (frame, gradient), lanes, absolute = x, lanes_of(weights), problem.cost == MANHATTAN
    for at in range(0, count if problem.cost == EUCLIDEAN else 0, lanes):
        squares = splat(weights, 0.0)
        for channel in range(problem.channels):
            difference = frame[channel] - load(pair.y, channel * pair.line + column + at)
            squares = fma(difference, difference, squares)
        store(weights, at, select(squares > 0.0, load(weights, at) / sqrt(squares), 0.0))
    for channel in range(problem.channels):
        y, y_gradient = pair.y + channel * pair.line + column, pair.y_gradient + channel * pair.line + column
        value, total = frame[channel], splat(weights, 0.0)
        for at in range(0, count, lanes):
            weight = load(weights, at)
            # A path may pass over an infinite frame.
            pull = select(weight > 0.0, weight * slope(value - load(y, at), absolute), 0.0)
            store(y_gradient, at, load(y_gradient, at) - pull)
            total += pull
        gradient[channel] += sum_lanes(total)


@inline
def clear_gradients(problem: Problem, pair: Pair) -> None:
    for at in range(pair.rows * problem.channels):
        pair.x_gradient[at] = 0.0
    for channel in range(problem.channels):
        fill_line(pair.y_gradient + channel * pair.line, pair, 0.0)


@inline
def write_gradients(problem: Problem, pair: Pair) -> None:
    channels, factor = problem.channels, 2.0 if problem.cost == SQEUCLIDEAN else 1.0
    x_result = problem.x_result + pair.number * problem.padded_rows * channels
    y_result = problem.y_result + pair.number * problem.padded_columns * channels
    for at in range(pair.rows * channels):
        x_result[at] = factor * pair.x_gradient[at]
    for column in range(pair.columns):
        for channel in range(channels):
            y_result[column * channels + channel] = factor * pair.y_gradient[channel * pair.line + column]
