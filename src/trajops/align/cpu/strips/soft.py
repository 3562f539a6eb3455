"""Soft-DTW: the recurrence of `hard.py` with a soft minimum, in the mantissas and exponents of `cells.py`.

The forward sweep keeps only the edge that enters each strip. The backward sweep computes a strip again from
there, as far as any path reaches, and sends each cell's adjoint on to its predecessors by the transition
probabilities.
"""

import math

import numpy as np

from trajops._runtime.cpu.emit import transpose_square
from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.lanes import ahead, behind, first_lane, lanes_below, sum_lanes
from trajops._runtime.cpu.launch import unpack
from trajops._runtime.cpu.loops import ceil_div, load_wide
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.powers import exp2_fraction, fraction, nearest_whole, rescaled
from trajops._runtime.cpu.span import Span, lanes_of, load, span, splat, store
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import Vector, any_lane, fma, full_like, maximum, select, sqrt
from trajops._runtime.threads import Threads
from trajops.align.cpu.cells import Scaled, forbidden_exponent, negligible_adjoint, normalised, soft_cell
from trajops.align.cpu.groups.channels import slope
from trajops.align.cpu.job import ALIGNMENT, EUCLIDEAN, GRADIENT, MANHATTAN, SQEUCLIDEAN, VALUE
from trajops.align.cpu.strips.layout import (
    CHUNK,
    HEIGHT,
    ROW_SIZE,
    Pair,
    Strip,
    StripOperands,
    StripScratch,
    StripWorkspace,
    count_steps,
    fill_chunk,
    fill_line,
    pair_in,
    start_pair,
    start_strip,
    strip_of,
    workspace_in,
)


@routine
def use_weights(
    problem: StripOperands, pair: Pair, strip: Strip, work: StripWorkspace, start: int, count: int
) -> None:
    """Add `work.cells` to the gradients, or copy them out. A dense result must begin as 0."""
    lanes, negligible = lanes_of(work.cells), negligible_adjoint(problem.x)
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
        if problem.mode != GRADIENT:
            row = pair.number * problem.padded_rows + strip.top + lane
            target = problem.x_result + (row * problem.padded_columns + column)
            for at in range(max(first, -column), min(stop, pair.columns - column)):
                target[at] = weights[at] if weights[at] > negligible else 0.0
        elif first < stop:
            x = work.x + lane * problem.channels, pair.x_gradient + (strip.top + lane) * problem.channels
            _vjp_row(problem, pair, weights + first, x, column + first, stop - first)


@inline
def _vjp_row(
    problem: StripOperands, pair: Pair, weights: Span, x: tuple[Span, Span], column: int, count: int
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
            term = select(weight > 0.0, weight * slope(value - load(y, at), absolute), 0.0)
            store(y_gradient, at, load(y_gradient, at) - term)
            total += term
        gradient[channel] += sum_lanes(total)


@inline
def clear_gradients(problem: StripOperands, pair: Pair) -> None:
    for at in range(pair.rows * problem.channels):
        pair.x_gradient[at] = 0.0
    for channel in range(problem.channels):
        fill_line(pair.y_gradient + channel * pair.line, pair, 0.0)


@inline
def write_gradients(problem: StripOperands, pair: Pair) -> None:
    channels, factor = problem.channels, 2.0 if problem.cost == SQEUCLIDEAN else 1.0
    x_result = problem.x_result + pair.number * problem.padded_rows * channels
    y_result = problem.y_result + pair.number * problem.padded_columns * channels
    for at in range(pair.rows * channels):
        x_result[at] = factor * pair.x_gradient[at]
    for column in range(pair.columns):
        for channel in range(channels):
            y_result[column * channels + channel] = factor * pair.y_gradient[channel * pair.line + column]


_LN2 = math.log(2)


@kernel
def align_soft(given: tuple, order: np.ndarray, sizes: StripScratch, scratch: np.ndarray) -> None:
    threads, problem = unpack(given, StripOperands)
    alone = Threads(size=1, launcher=0, cancelled=threads.cancelled)
    parallel_for(threads, _align_pair, len(order), (problem, span(order), sizes, span(scratch), alone))


@routine
def _align_pair(
    task: int,
    worker: int,
    problem: StripOperands,
    order: Span,
    sizes: StripScratch,
    scratch: Span,
    alone: Threads,
) -> None:
    pair, work = pair_in(scratch, sizes, worker, problem, order[task]), workspace_in(scratch, sizes, worker)
    float_mode = flush_denormals()
    start_pair(problem, pair)
    fill_line(pair.edge, pair, 1.0)
    fill_line(pair.edge + pair.line, pair, forbidden_exponent(pair.edge))
    for column in range(pair.columns if problem.open_begin else 1):
        pair.edge[pair.line + column] = 0.0
    strips = count_steps(problem, pair)
    # Strips are tasks so that Ctrl-C is heard between them.
    parallel_for(alone, _forward_strip, strips, (problem, pair, work))
    if not math.isnan(problem.values[pair.number]) and _read_ends(problem, pair) and problem.mode != VALUE:
        if problem.mode == GRADIENT:
            clear_gradients(problem, pair)
        parallel_for(alone, _backward_strip, strips, (problem, pair, work, strips))
        if problem.mode == GRADIENT:
            write_gradients(problem, pair)
    restore_denormals(float_mode)


@inline
def _checkpoint(pair: Pair, number: int, steps: int) -> tuple[Span, Span]:
    """The mantissas and the exponents that enter a strip, from two places before its start."""
    mantissas = pair.kept + 2 * (pair.starts[number] + 2 * number)
    return mantissas, mantissas + steps + 2


@routine
def _forward_strip(
    number: int, worker: int, problem: StripOperands, pair: Pair, work: StripWorkspace
) -> None:
    strip = strip_of(problem, pair, number)
    entering = pair.edge + (strip.start - 2), pair.edge + (pair.line + strip.start - 2)
    mantissas, exponents = _checkpoint(pair, number, strip.stop - strip.start)
    for at in range(0 if problem.mode == VALUE else strip.stop - strip.start + 2):
        mantissas[at], exponents[at] = entering[0][at], entering[1][at]
    _sweep(problem, pair, work, number, entering, strip.stop, False)


@inline
def _power(log: Vector) -> Scaled:
    return exp2_fraction(fraction(log)), nearest_whole(log)


@inline
def _times(a: Scaled, b: Scaled) -> Scaled:
    return a[0] * b[0], a[1] + b[1]


@routine
def _sweep(
    problem: StripOperands,
    pair: Pair,
    work: StripWorkspace,
    number: int,
    entering: tuple[Span, Span],
    stop: int,
    record: bool,
) -> None:
    """A strip's steps before `stop`. It writes the edge, or with `record` the transitions."""
    strip = strip_of(problem, pair, number)
    scale = -1 / (_LN2 * problem.gamma)
    floor = forbidden_exponent(pair.y)
    start_strip(problem, pair, strip, work)
    one = full_like(load_wide(work.cells, 0), 1.0)
    z = one, full_like(one, floor)
    mantissas, exponents = entering
    far = behind(z[0], mantissas[0]), behind(z[1], exponents[0])
    diagonal = behind(z[0], mantissas[1]), behind(z[1], exponents[1])
    # A path begins as a step from above that has no penalty, and no other step comes from there.
    first_row = lanes_below(one, number == 0)
    up_factor = _power(select(first_row, 0.0, maximum(one * (problem.up_penalty * scale), floor)))
    third_factor = _power(maximum(one * (problem.third_penalty * scale), floor))
    for start in range(strip.start, stop, CHUNK):
        count = min(CHUNK, stop - start)
        fill_chunk(problem, pair, strip, work, start, count)
        for step in range(count):
            at = start + step - strip.start
            log_k = maximum(load_wide(work.cells, step * HEIGHT) * scale, floor)
            above = behind(z[0], mantissas[at + 2]), behind(z[1], exponents[at + 2])
            first = _times(diagonal, _power(log_k)) if problem.doubles else diagonal
            third = _times(far if problem.skips else z, third_factor)
            z, terms = soft_cell(first, _times(above, up_factor), third, log_k)
            z = normalised(z[0], maximum(z[1], floor))
            diagonal, far = (above[0], select(first_row, floor, above[1])), diagonal
            if record:
                inverse = 1.0 / (terms[0] + terms[2] + terms[1])
                for k in range(3):
                    store(pair.transitions, (3 * at + k) * HEIGHT, terms[k] * inverse)
            else:
                store(work.square, 0, z[0])
                store(work.square, HEIGHT, z[1])
                edge = pair.edge + (start + step - strip.last_lane)
                edge[0], edge[pair.line] = work.square[strip.last_lane], work.square[HEIGHT + strip.last_lane]


@inline
def _read_ends(problem: StripOperands, pair: Pair) -> bool:
    """Set the value, and the adjoints to each end's probability. Returns whether there are any."""
    exponents, adjoints = pair.edge + pair.line, pair.edge + 2 * pair.line
    first, peak = 0 if problem.open_end else pair.columns - 1, forbidden_exponent(adjoints)
    for column in range(first, pair.columns):
        peak = max(peak, exponents[column])
    if not forbidden_exponent(adjoints) / 2 < peak < math.inf:
        problem.values[pair.number] = math.inf
        return False
    fill_line(adjoints, pair, 0.0)
    total = 0.0
    for column in range(first, pair.columns, HEIGHT):
        terms = rescaled(load_wide(pair.edge, column), load_wide(exponents, column), peak)
        store(adjoints, column, terms)
        total += sum_lanes(terms)
    for column in range(first, pair.columns):
        adjoints[column] /= total
    problem.values[pair.number] = 0 - problem.gamma * (peak * _LN2 + math.log(total))
    return True


@routine
def _backward_strip(
    task: int, worker: int, problem: StripOperands, pair: Pair, work: StripWorkspace, strips: int
) -> None:
    number, adjoints = strips - 1 - task, pair.edge + 2 * pair.line
    strip = strip_of(problem, pair, number)
    last = min(strip.stop - strip.last_lane, pair.columns) - 1
    while last > strip.start and not adjoints[last] > negligible_adjoint(problem.x):
        last -= 1
    stop = strip.start + ceil_div(last + strip.last_lane + 1 - strip.start, HEIGHT) * HEIGHT
    _sweep(problem, pair, work, number, _checkpoint(pair, number, strip.stop - strip.start), stop, True)

    # The adjoints into the cell on the left, and into those above it, above and left, and one further.
    left = above = diagonal = far = zero = full_like(load_wide(work.cells, 0), 0.0)
    last_row = lanes_below(zero, strip.last_lane + 1) & ~lanes_below(zero, strip.last_lane)
    doubles = problem.doubles and problem.mode != ALIGNMENT
    for chunk in range(ceil_div(stop - strip.start, CHUNK) - 1, -1, -1):
        start = strip.start + chunk * CHUNK
        count = min(CHUNK, stop - start)
        for step in range(count - 1, -1, -1):
            transitions = pair.transitions + 3 * (chunk * CHUNK + step) * HEIGHT
            weights = (
                left + select(last_row, adjoints[start + step - strip.last_lane], zero) + ahead(above, 1, 0.0)
            )
            first, third = weights * load_wide(transitions, 0), weights * load_wide(transitions, 2 * HEIGHT)
            above, diagonal = weights * load_wide(transitions, HEIGHT) + diagonal, first + far
            left, far = (zero, third) if problem.skips else (third, zero)
            adjoints[start + step] = first_lane(above)
            store(work.cells, step * HEIGHT, weights + first if doubles else weights)
        use_weights(problem, pair, strip, work, start, count)
    adjoints[strip.start - 1], adjoints[strip.start - 2] = first_lane(diagonal), first_lane(far)
