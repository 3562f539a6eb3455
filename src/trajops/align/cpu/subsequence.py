"""The best match of any length that ends at each frame of a stream, with its start.

Each lane holds a run of the query's rows, and works one frame behind the lane above. Beside each sum goes the
frame at which its path began.

Threads that share a query take a part of the stream each. A part begins from nothing, some way before its
first frame, by when old paths have usually lost. If they have not, it is done again from the true column.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.lanes import behind
from trajops._runtime.cpu.launch import Doubles, Typed, launch, unpack
from trajops._runtime.cpu.loops import WIDE_LANES, load_wide
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, store
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import Vector, full_like, minimum, select, sqrt
from trajops._runtime.memory import empty, scratch
from trajops._runtime.threads import threads_for
from trajops.align.cpu.job import COST_CODES, EUCLIDEAN, SQEUCLIDEAN, add_difference
from trajops.align.search_op import Ends, Stretch

_LANES = WIDE_LANES
_BLOCK = 256  # The frames that are copied in at a time.
_LINE = _BLOCK + _LANES


class _Search(NamedTuple):
    queries: Typed
    stream: Typed
    length: int
    frames: int
    channels: int
    cost: int
    penalty: float
    offset: int
    values: Doubles
    starts: Doubles
    columns: Doubles  # [query, part, at its start and at its stop, sums and starts, row]
    parts: int
    lead: int  # The frames by which a part begins early.
    memory: Span
    memory_size: int  # Each thread's.


def match_ends(job: Stretch) -> Ends:
    (queries, length, channels), frames = job.queries.shape, len(job.stream)
    threads, lead = threads_for(queries * frames * length * 1e-4), 8 * length + 256
    parts = max(min(threads.size // math.gcd(threads.size, queries), frames // (4 * lead)), 1)
    values, starts = empty((queries, frames), torch.float64), empty((queries, frames), torch.float64)
    columns = empty((queries, parts, 2, 2, length), torch.float64)
    columns[:, 0, 0] = job.column
    size = -(-length // _LANES) * _LANES * (channels + 2) + channels * _LINE
    problem = _Search(
        queries=job.queries,
        stream=job.stream,
        length=length,
        frames=frames,
        channels=channels,
        cost=COST_CODES[job.cost],
        penalty=job.penalty,
        offset=job.offset,
        values=values,
        starts=starts,
        columns=columns,
        parts=parts,
        lead=lead,
        memory=scratch(threads.size * size * 8).view(np.float64),
        memory_size=size,
    )
    launch(_match_all, problem, threads=threads, rest=(queries,))
    return Ends(values, starts, columns[:, -1, 1].contiguous())


@kernel
def _match_all(given: tuple, queries: int) -> None:
    threads, problem = unpack(given, _Search)
    parallel_for(threads, _match_part, queries * problem.parts, (problem, True))
    for task in range(queries * problem.parts):
        guessed, length, same = problem.columns + 4 * task * problem.length, problem.length, True
        for at in range(2 * length if task % problem.parts else 0):
            true = guessed[at - 2 * length]
            same &= guessed[at] == true or (at >= length and guessed[at - length] == math.inf)
            guessed[at] = true
        if not same:
            _match_part(task, 0, problem, False)


@routine
def _match_part(task: int, worker: int, problem: _Search, guesses: bool) -> None:
    query, part, length = task // problem.parts, task % problem.parts, problem.length
    start, stop = problem.frames * part // problem.parts, problem.frames * (part + 1) // problem.parts
    first, last = problem.columns + 4 * task * length, problem.columns + (4 * task + 2) * length
    float_mode = flush_denormals()
    if part and guesses:
        for row in range(length):
            first[row], first[length + row] = math.inf, 0.0
        _sweep(problem, worker, query, first, start - problem.lead, start, False)
    for at in range(2 * length):
        last[at] = first[at]
    _sweep(problem, worker, query, last, start, stop, True)
    restore_denormals(float_mode)


@routine
def _sweep(
    problem: _Search, worker: int, query: int, column: Span, start: int, stop: int, writes: bool
) -> None:
    """Move `column` from before frame `start` to before `stop`."""
    length, channels, height = problem.length, problem.channels, (problem.length + _LANES - 1) // _LANES
    sums = problem.memory + worker * problem.memory_size
    starts, x = sums + height * _LANES, sums + 2 * height * _LANES
    y = x + height * _LANES * channels
    for row in range(height * _LANES):
        at, frame = row % height * _LANES + row // height, (query * length + min(row, length - 1)) * channels
        sums[at], starts[at] = math.inf, 0.0
        for channel in range(channels):
            x[channel * height * _LANES + at] = problem.queries[frame + channel]
    last_lane, count = (length - 1) // height, stop - start
    last_at, bottom = (length - 1) % height * _LANES + last_lane, (height - 1) * _LANES
    # Above the first row lies a path of no cost, which begins with the next cell that it enters diagonally.
    nothing = full_like(load_wide(sums, 0), math.inf)
    corner = behind(nothing, 0.0), behind(nothing, problem.offset + start)
    for step in range(count + _LANES - 1):
        if step % _BLOCK == 0:
            _copy_block(problem, y, start + step, stop)
        for row in range(step * height, min((step + 1) * height, length) if step < _LANES else 0):
            at = (row - step * height) * _LANES + step
            sums[at], starts[at] = column[row], column[length + row]
        above = (
            behind(load_wide(sums, bottom), 0.0),
            behind(load_wide(starts, bottom), problem.offset + start + step + 1),
        )
        memory = sums, starts, x, y + (_BLOCK - 1 - step % _BLOCK)
        if problem.cost == SQEUCLIDEAN and channels == 1 and not problem.penalty:
            _advance(memory, corner, above, height, 1, SQEUCLIDEAN, -0.0)  # LLVM drops a sum with -0, not 0.
        else:
            _advance(memory, corner, above, height, channels, problem.cost, problem.penalty)
        corner, frame, lane = above, step - last_lane, step - count + 1
        if writes and 0 <= frame < count:
            problem.values[query * problem.frames + start + frame] = sums[last_at]
            problem.starts[query * problem.frames + start + frame] = starts[last_at]
        for row in range(lane * height, min((lane + 1) * height, length) if lane >= 0 else lane * height):
            at = (row - lane * height) * _LANES + lane
            column[row], column[length + row] = sums[at], starts[at]


@inline
def _copy_block(problem: _Search, y: Span, first: int, stop: int) -> None:
    """Backwards, so that one load gives each lane its frame. No path crosses a NaN, as none crosses inf."""
    for channel in range(problem.channels):
        for at in range(_LINE):
            frame = min(max(first + _BLOCK - 1 - at, 0), stop - 1)
            value = problem.stream[frame * problem.channels + channel]
            y[channel * _LINE + at] = math.inf if math.isnan(value) else value


@inline
def _advance(
    memory: tuple[Span, Span, Span, Span],
    corner: tuple[Vector, Vector],
    above: tuple[Vector, Vector],
    height: int,
    channels: int,
    cost: int,
    penalty: float,
) -> None:
    (sums, starts, x, y), (diagonal, diagonal_start), (up, up_start) = memory, corner, above
    frames = load_wide(y, 0)
    for at in range(0, height * _LANES, _LANES):
        difference = load_wide(x, at) - frames
        costs = difference * difference if cost <= EUCLIDEAN else abs(difference)
        for channel in range(1, channels):
            difference = load_wide(x, channel * height * _LANES + at) - load_wide(y, channel * _LINE)
            costs = add_difference(costs, difference, cost)
        left, left_start = load_wide(sums, at), load_wide(starts, at)
        up, across = up + penalty, left + penalty
        others = minimum(across, diagonal)
        others_start = select(across < diagonal, left_start, diagonal_start)
        up_start = select((up < diagonal) & (up <= across), up_start, others_start)
        up = minimum(up, others) + (sqrt(costs) if cost == EUCLIDEAN else costs)
        store(sums, at, up)
        store(starts, at, up_start)
        diagonal, diagonal_start = left, left_start
