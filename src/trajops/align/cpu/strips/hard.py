"""Hard DTW of each pair of [B, N, D] and [B, M, D], or of costs [B, N, M], in the strips of `layout.py`.

    R[i, j] = cost[i, j] + min(R[i-1, j-1], R[i-1, j] + penalty, R[i, j-1] + penalty)

The other patterns change these three options. The forward sweep keeps two bits a cell for the best option,
and a walk back along them gives the path, the alignment or the gradient.
"""

import math

import numpy as np

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.lanes import behind, lanes_below, mask_bits
from trajops._runtime.cpu.launch import unpack
from trajops._runtime.cpu.loops import load_wide
from trajops._runtime.cpu.moves import prefetch
from trajops._runtime.cpu.parallel import parallel_for, publish, wait_for
from trajops._runtime.cpu.span import Span, reinterpret, span, store
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import Vector, full_like, minimum, select
from trajops._runtime.threads import Threads
from trajops.align.cpu.job import ALIGNMENT, EUCLIDEAN, GRADIENT, MANHATTAN, PATH, VALUE
from trajops.align.cpu.strips.layout import (
    CHUNK,
    HEIGHT,
    Pair,
    Strip,
    StripOperands,
    StripScratch,
    count_steps,
    fill_chunk,
    fill_line,
    next_chunk,
    pair_in,
    start_pair,
    start_strip,
    strip_of,
    workspace_in,
)

_FINISHED = 2**62


@kernel
def align_hard(
    given: tuple, order: np.ndarray, shares_strips: bool, sizes: StripScratch, scratch: np.ndarray
) -> None:
    """Threads take whole pairs, or with `shares_strips` follow each other down one pair."""
    threads, problem = unpack(given, StripOperands)
    alone = Threads(size=1, launcher=0, cancelled=threads.cancelled)
    pair_threads, strip_threads = (alone, threads) if shares_strips else (threads, alone)
    arguments = problem, span(order), sizes, span(scratch), strip_threads
    parallel_for(pair_threads, _align_pair, len(order), arguments)


@routine
def _align_pair(
    task: int,
    worker: int,
    problem: StripOperands,
    order: Span,
    sizes: StripScratch,
    scratch: Span,
    threads: Threads,
) -> None:
    pair = pair_in(scratch, sizes, worker, problem, order[task])
    start_pair(problem, pair)
    fill_line(pair.edge, pair, math.inf)
    for column in range(pair.columns if problem.open_begin else 1):
        pair.edge[column - problem.scores] = 0.0  # Scores have no step from above, so begin diagonally.
    strips = count_steps(problem, pair)
    parallel_for(threads, _sweep_strip, strips, (problem, pair, sizes, scratch, worker))
    if pair.progress[strips - 1] != _FINISHED or math.isnan(problem.values[pair.number]):
        return
    end = pair.columns - 1
    for column in range(end if problem.open_end else 0):
        if pair.edge[pair.columns - 2 - column] <= pair.edge[end]:
            end = pair.columns - 2 - column
    has_path = math.isfinite(pair.edge[end])
    problem.values[pair.number] = pair.edge[end] if has_path else math.inf
    if has_path and problem.mode != VALUE:
        _walk_back(problem, pair, end)


@routine
def _sweep_strip(
    number: int,
    worker: int,
    problem: StripOperands,
    pair: Pair,
    sizes: StripScratch,
    scratch: Span,
    pair_worker: int,
) -> None:
    strip, work = strip_of(problem, pair, number), workspace_in(scratch, sizes, worker + pair_worker)
    float_mode = flush_denormals()
    start_strip(problem, pair, strip, work)
    sums = diagonal = far = full_like(load_wide(work.cells, 0), math.inf)
    for start in range(strip.start, strip.stop, CHUNK):
        count = min(CHUNK, strip.stop - start)
        fill_chunk(problem, pair, strip, work, start, count)
        if number:
            wait_for(pair.progress + (number - 1), start + count + HEIGHT)
        if start == strip.start:
            diagonal, far = behind(sums, pair.edge[start - 1]), behind(sums, pair.edge[start - 2])
        bits = reinterpret(pair.kept, np.uint16) + 2 * (pair.starts[number] + start - strip.start)
        if problem.mode == VALUE:
            bits = reinterpret(work.cells, np.uint16)  # Over costs that have been used.
        state, ahead = (sums, diagonal, far), next_chunk(problem, pair, strip, start)
        memory = work.cells, pair.edge + start, bits, work.square, ahead
        if problem.scores:
            sums, diagonal, far = _sweep_chunk(problem, strip, state, memory, count, True, False)
        elif problem.skips or problem.doubles or problem.up_penalty:
            sums, diagonal, far = _sweep_chunk(problem, strip, state, memory, count, False, False)
        else:
            sums, diagonal, far = _sweep_chunk(problem, strip, state, memory, count, False, True)
        publish(pair.progress + number, start + count)
    publish(pair.progress + number, _FINISHED)
    restore_denormals(float_mode)


@inline
def _sweep_chunk(
    problem: StripOperands,
    strip: Strip,
    state: tuple[Vector, Vector, Vector],
    memory: tuple[Span, Span, Span, Span, Span],
    count: int,
    scores: bool,
    plain: bool,
) -> tuple[Vector, Vector, Vector]:
    """`state` is the sums at (i, j-1), (i-1, j-1) and (i-1, j-2)."""
    (sums, diagonal, far), (cells, edge, bits, spare, ahead) = state, memory
    # A path begins as a step from above that has no penalty, and no other step comes from there.
    first_row = lanes_below(sums, strip.top == 0)
    up_penalty = select(first_row, 0.0, full_like(sums, problem.up_penalty))
    for step in range(count):
        costs, above = load_wide(cells, step * HEIGHT), behind(sums, edge[step])
        if not problem.channels:  # The processor does not follow so many rows at once.
            prefetch(ahead + (step % HEIGHT * problem.padded_columns + step // HEIGHT * HEIGHT))
        up, first, third = above, diagonal, sums
        if scores:
            bits[2 * step], bits[2 * step + 1] = 0, mask_bits(third <= first)
            sums, diagonal = minimum(third, first) + costs, above
        else:
            if not plain:
                up, first = above + up_penalty, diagonal + costs if problem.doubles else diagonal
                third = (far if problem.skips else sums) + problem.third_penalty
            bits[2 * step] = mask_bits((up < first) & ~(third < up))
            bits[2 * step + 1] = mask_bits(third < first)
            sums = minimum(up, minimum(third, first)) + costs  # Up comes last: each step waits for it.
            diagonal, far = select(first_row, math.inf, above), diagonal
        store(spare, 0, sums)
        edge[step - strip.last_lane] = spare[strip.last_lane]
    return sums, diagonal, far


@routine
def _walk_back(problem: StripOperands, pair: Pair, column: int) -> None:
    rows, columns, channels = problem.padded_rows, problem.padded_columns, problem.channels
    path = reinterpret(problem.x_result, np.int64) + pair.number * (rows + columns - 1)
    # Gradients are summed in float64. The path never comes back to a frame, so one of each side is enough.
    x_sum, y_sum = pair.x_gradient, pair.y_gradient
    for channel in range(channels if problem.mode == GRADIENT else 0):
        x_sum[channel] = y_sum[channel] = 0.0
    row, top, bits = pair.rows - 1, pair.rows, reinterpret(pair.kept, np.uint16)
    while row >= 0:
        if row < top:
            strip = strip_of(problem, pair, row // HEIGHT)
            top = strip.top
            bits = reinterpret(pair.kept, np.uint16) + 2 * (pair.starts[row // HEIGHT] - strip.start)
        lane = row - top
        up = bits[2 * (column + lane)] >> lane & 1
        third = bits[2 * (column + lane) + 1] >> lane & 1 & ~up
        rows_back, columns_back = 1 - (third & (not problem.skips)), 1 - up + (third & problem.skips)
        weight = 1 + (problem.doubles and problem.mode != ALIGNMENT and not up | third)
        if problem.mode == PATH:
            path[row + column] = row
        elif problem.mode == GRADIENT:
            x_at, y_at = (pair.number * rows + row) * channels, (pair.number * columns + column) * channels
            _add_slopes(problem, problem.x + x_at, problem.y + y_at, x_sum, y_sum, weight)
            _move_sum(problem.x_result + x_at, x_sum, channels * rows_back)
            _move_sum(problem.y_result + y_at, y_sum, channels * (columns_back > 0 or row < rows_back))
        else:
            problem.x_result[(pair.number * rows + row) * columns + column] = weight
        row, column = row - rows_back, column - columns_back


@inline
def _add_slopes(problem: StripOperands, x: Span, y: Span, x_sum: Span, y_sum: Span, weight: int) -> None:
    factor = 2.0 * weight
    if problem.cost == EUCLIDEAN:
        squares = 0.0
        for channel in range(problem.channels):
            squares += (np.float64(x[channel]) - y[channel]) ** 2
        factor = weight / math.sqrt(squares) if squares else 0.0
    for channel in range(problem.channels):
        difference = np.float64(x[channel]) - y[channel]
        slope = weight * np.sign(difference) if problem.cost == MANHATTAN else factor * difference
        x_sum[channel] += slope
        y_sum[channel] -= slope


@inline
def _move_sum(target: Span, sums: Span, count: int) -> None:
    for channel in range(count):
        target[channel], sums[channel] = sums[channel], 0.0
