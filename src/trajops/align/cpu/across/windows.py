"""Hard DTW of queries [Q, N, D] with every window of a stream [M, D], which gives [Q, M - N + 1].

`compare.py` has the sweep. Neighbouring windows fill its lanes by one plain load.
"""

import math

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import bytes_to_carve, launch, unpack
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, lanes_of, load, store
from trajops._runtime.cpu.target import VECTOR_BYTES, flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import fma, select, sqrt
from trajops._runtime.memory import empty, scratch
from trajops._runtime.threads import threads_for
from trajops.align.cpu.across.compare import (
    MOST_GROUPS,
    AcrossOperands,
    buffers_for,
    compare_survivors,
    count_tasks,
    envelope_of,
    fill_envelope,
    lanes_within,
    memory_in,
    slack,
    task_of,
)
from trajops.align.cpu.job import COST_CODES
from trajops.align.op import band_width
from trajops.align.search_op import SearchWindows

_LANES = VECTOR_BYTES // 8
# With a slack as wide as for float32, this is well above what running statistics can add to a bound.
_ROUNDING = 1e-9


def score_windows(job: SearchWindows) -> Tensor:
    (queries, length, channels), count = job.queries.shape, len(job.stream) - job.queries.shape[1] + 1
    values = empty((queries, count), torch.float64).fill_(math.inf)
    threads = threads_for(queries * count * 0.01)
    groups = min(count // (_LANES * (4 * threads.size - 3)) + 1, MOST_GROUPS // min(channels, 16))
    line = (groups + length // _LANES + 2) * _LANES
    buffers = buffers_for(length, length, channels, job.queries.itemsize, True, 4 * channels * line)
    size = bytes_to_carve(buffers, job.queries.itemsize)
    problem = AcrossOperands(
        x=job.queries,
        y=job.stream,
        x_lengths=np.full(queries, length),
        y_lengths=np.full(count, length),
        x_order=np.arange(queries),
        y_order=np.arange(count),
        x_count=queries,
        y_count=count,
        padded_rows=length,
        padded_columns=length,
        y_stride=channels,
        channels=channels,
        cost=COST_CODES[job.cost],
        band=band_width(job.band, length, length),
        mirrored=False,
        normalize=job.normalize,
        limits=slack(job.limits, length * channels, torch.float32) + job.normalize * _ROUNDING,
        values=values,
        groups=groups,
        memory=scratch(threads.size * size),
        memory_size=size,
        buffers=buffers,
    )
    launch(_score_all, problem, job.queries.dtype, threads=threads, rest=(line,))
    return values


@kernel
def _score_all(given: tuple, line: int) -> None:
    threads, problem = unpack(given, AcrossOperands)
    parallel_for(threads, _score_run, count_tasks(problem), (problem, line))


@routine
def _score_run(index: int, worker: int, problem: AcrossOperands, line: int) -> None:
    x_start, x_stop, y_start, y_stop = task_of(problem, index)
    lanes, memory, float_mode = lanes_of(problem.x), memory_in(problem, worker), flush_denormals()
    length, channels, count = problem.padded_rows, problem.channels, y_stop - y_start
    # For each channel a line of the stream, and then for each its origins, its scales and its shifts.
    lines, distance = memory.lines, channels * line
    for channel in range(channels):
        y, source = lines + channel * line, problem.y + (y_start * channels + channel)
        for at in range(count + length - 1):
            y[at] = source[at * channels]
        if problem.normalize:
            _fill_statistics(y, y + distance, distance, count, length)
    for place in range(x_stop - x_start):
        query, envelope = x_start + place, envelope_of(problem, memory, place)
        fill_envelope(problem, memory, query, place, length, length)
        for at in range(0, count, lanes):
            frames = lines + at, 1, line, lines + (distance + at), distance * problem.normalize
            within = lanes_within(problem, envelope, frames, length, problem.limits[query])
            memory.survivors[place * MOST_GROUPS + at // lanes] = within & ((1 << min(lanes, count - at)) - 1)
        compare_survivors(problem, memory, query, place, y_start, y_stop)
    restore_denormals(float_mode)


@inline
def _fill_statistics(y: Span, origins: Span, distance: int, count: int, length: int) -> None:
    """For each window, what makes (y - origin) * scale + shift normal.

    The `length` windows that share a frame take it as their origin, and sum from there outwards. Nothing is
    ever taken from a running sum, so a window owes nothing to a level, a spike or a NaN outside it.
    """
    squares, sums = origins + distance, origins + 2 * distance
    for first in range(0, count, length):
        pivot, windows = first + length - 1, min(length, count - first)
        origin, total, square = y[pivot], 0.0, 0.0
        for at in range(pivot, first - 1, -1):
            total, square = total + (y[at] - origin), square + (y[at] - origin) * (y[at] - origin)
            origins[at], sums[at], squares[at] = origin, total, square
        total = square = 0.0
        for at in range(first + 1, first + windows):
            added = y[at + length - 1] - origin
            total, square = total + added, square + added * added
            sums[at] += total
            squares[at] += square
    for at in range(0, count, lanes_of(y)):
        mean = load(sums, at) * (1 / length)
        variance = fma(load(squares, at), 1 / length, -mean * mean)
        scale = select(variance > 0.0, 1.0 / sqrt(variance), 0.0)
        store(squares, at, scale)
        store(sums, at, -mean * scale)
