"""Hard DTW of x [P, N, D] with y [Q, M, D] by the sweep of `compare.py`, and each row's smallest values."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.lanes import mask_bits
from trajops._runtime.cpu.launch import Indices, Values, bytes_to_carve, launch, unpack
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, lanes_of, load, splat
from trajops._runtime.cpu.target import VECTOR_BYTES, flush_denormals, restore_denormals
from trajops._runtime.memory import empty, scratch
from trajops._runtime.threads import threads_for
from trajops.align.cpu.across.compare import (
    MOST_GROUPS,
    RUN,
    AcrossOperands,
    buffers_for,
    compare,
    compare_survivors,
    count_tasks,
    envelope_of,
    fill_envelope,
    lanes_within,
    memory_in,
    pack,
    slack,
    task_of,
)
from trajops.align.cpu.job import COST_CODES, lengths_array
from trajops.align.nearest import Merge, Nearest
from trajops.align.op import BlockJob, band_width
from trajops.align.series import check_lengths

# Longer series take float64. In `compare.py`, a path that stays far above its tiles' least sums would drift
# in spite of their offsets, and the products that test the band would pass 2**24.
_LONGEST_FLOAT32 = 4096
_LARGEST_FLOAT32_ROOT = 1e19


def hard_block(job: BlockJob) -> Tensor:
    (x_count, rows, channels), (y_count, columns, _) = job.x.shape, job.y.shape
    check_lengths("x_lengths", job.x_lengths, rows)
    check_lengths("y_lengths", job.y_lengths, columns)
    dtype = torch.float64 if max(rows, columns) > _LONGEST_FLOAT32 else job.x.dtype
    bounded = job.limits is not None
    x_lengths = lengths_array(job.x_lengths, x_count, rows)
    y_lengths = lengths_array(job.y_lengths, y_count, columns)
    y_order = np.arange(y_count) if job.y_lengths is None else np.argsort(y_lengths, kind="stable")
    values = empty((x_count, y_count), job.x.dtype).fill_(math.inf)
    threads = threads_for(x_count * y_count * rows * columns * 5e-5)
    # Survivors fill the lanes only if a task has many candidates.
    groups = y_count * dtype.itemsize * -(-x_count // RUN) // (VECTOR_BYTES * (4 * threads.size - 3)) + 1
    buffers = buffers_for(rows, columns, channels, dtype.itemsize, bounded)
    size = bytes_to_carve(buffers, dtype.itemsize)
    problem = AcrossOperands(
        x=job.x,
        y=job.y,
        x_lengths=x_lengths,
        y_lengths=y_lengths,
        x_order=y_order if job.mirrored else np.arange(x_count),
        y_order=y_order,
        x_count=x_count,
        y_count=y_count,
        padded_rows=rows,
        padded_columns=columns,
        y_stride=columns * channels,
        channels=channels,
        cost=COST_CODES[job.cost],
        band=band_width(job.band, rows, columns),
        mirrored=job.mirrored,
        normalize=False,
        limits=np.full(x_count, math.inf)
        if job.limits is None
        else slack(job.limits, columns * channels + rows, job.x.dtype),
        values=values,
        groups=min(groups, MOST_GROUPS) if bounded else 1,
        memory=scratch(threads.size * size),
        memory_size=size,
        buffers=buffers,
    )
    launch(_compare_all, problem, dtype, threads=threads)
    if dtype == torch.float32 and job.cost == "euclidean":  # Squares may overflow.
        reach = values if job.limits is None else job.limits
        if (reach > _LARGEST_FLOAT32_ROOT).any():
            return hard_block(job._replace(x=job.x.double(), y=job.y.double())).float()
    return values


@kernel
def _compare_all(given: tuple) -> None:
    threads, problem = unpack(given, AcrossOperands)
    parallel_for(threads, _compare_run, count_tasks(problem), (problem,))


@inline
def _is_bounded(problem: AcrossOperands, query: int) -> bool:
    return problem.limits[query] < math.inf


@inline
def _lanes_with_nan(packed: Span, vectors: int) -> int:
    """Magnitudes sum to NaN only if one is NaN. `pack` fills whole squares, whose sums are independent."""
    lanes, total = lanes_of(packed), splat(packed, 0.0)
    for start in range(0, vectors, lanes):
        square = splat(packed, 0.0)
        for at in range(lanes):
            square += abs(load(packed, (start + at) * lanes))
        total += square
    return ((1 << lanes) - 1) & ~mask_bits(total <= math.inf)


@routine
def _compare_run(index: int, worker: int, problem: AcrossOperands) -> None:
    x_start, x_stop, y_start, y_stop = task_of(problem, index)
    if problem.mirrored and x_start >= y_stop:
        return
    lanes, memory, float_mode = lanes_of(problem.x), memory_in(problem, worker), flush_denormals()
    queries, order = problem.x_order + x_start, problem.y_order
    shortest, longest = problem.y_lengths[order[y_start]], problem.y_lengths[order[y_stop - 1]]
    for place in range(x_stop - x_start):
        if _is_bounded(problem, queries[place]):
            fill_envelope(problem, memory, queries[place], place, shortest, longest)
    frames = memory.y, problem.channels * lanes, lanes, memory.y, 0
    for start in range(y_start, y_stop, lanes):
        count = min(lanes, y_stop - start)
        pack(problem, memory, order + start, count)
        # A bound may pass over a candidate before it meets the NaN.
        faulty = _lanes_with_nan(memory.y, problem.y_lengths[order[start + count - 1]] * problem.channels)
        for lane in range(count if faulty else 0):
            for place in range(x_stop - x_start if faulty >> lane & 1 else 0):
                problem.values[queries[place] * problem.y_count + order[start + lane]] = math.nan
        for place in range(x_stop - x_start):
            query, everyone = queries[place], (1 << count) - 1
            within = everyone
            if _is_bounded(problem, query):
                envelope = envelope_of(problem, memory, place)
                within &= lanes_within(problem, envelope, frames, shortest, problem.limits[query])
            passed_over = everyone & ~within
            if not passed_over & (passed_over - 1):  # One idle lane costs less than packing again.
                compare(problem, memory, query, order + start, count)
                within = 0
            memory.survivors[place * MOST_GROUPS + (start - y_start) // lanes] = within
    for place in range(x_stop - x_start):
        compare_survivors(problem, memory, queries[place], place, y_start, y_stop)
    restore_denormals(float_mode)


class _Heaps(NamedTuple):
    block: Values
    width: int
    offset: int
    values: Values
    indices: Indices
    k: int


def merge(job: Merge) -> Nearest:
    (rows, width) = job.block.shape
    if job.values.shape[1]:  # Worst first, they are a heap.
        values, indices = job.values.flip(1), job.indices.flip(1)
    else:
        values = empty((rows, job.k), job.block.dtype).fill_(math.nan)
        indices = empty((rows, job.k), torch.int64).fill_(2**62)
    problem = _Heaps(job.block, width, job.offset, values, indices, job.k)
    launch(_merge_all, problem, job.block.dtype, rows * width * 1e-3, rest=(rows,))
    return Nearest(values, indices)


@kernel
def _merge_all(given: tuple, rows: int) -> None:
    threads, problem = unpack(given, _Heaps)
    parallel_for(threads, _merge_row, rows, (problem,))


@routine
def _merge_row(row: int, worker: int, problem: _Heaps) -> None:
    block, k = problem.block + row * problem.width, problem.k
    values, indices = problem.values + row * k, problem.indices + row * k
    for column in range(problem.width):
        value, index = block[column], problem.offset + column
        if not value > values[0] and _is_before(value, index, values[0], indices[0]):
            _replace_top(values, indices, k, value, index)
    for size in range(k - 1, 0, -1):
        worst = values[0], indices[0]
        _replace_top(values, indices, size, values[size], indices[size])
        values[size], indices[size] = worst


@inline
def _is_before(value: float, index: int, other: float, other_index: int) -> bool:
    if value == other or (math.isnan(value) and math.isnan(other)):
        return index < other_index
    return value < other or math.isnan(other)


@inline
def _replace_top(values: Span, indices: Span, size: int, value: float, index: int) -> None:
    at, child = 0, 1
    while child < size:
        if child + 1 < size and _is_before(
            values[child], indices[child], values[child + 1], indices[child + 1]
        ):
            child += 1
        if not _is_before(value, index, values[child], indices[child]):
            break
        values[at], indices[at] = values[child], indices[child]
        at, child = child, 2 * child + 1
    values[at], indices[at] = value, index
