"""DBA: the best paths from each centre to its series, and the sums of the frames along them.

A vector lane holds a series. Rows are the centre's frames, columns the series', and both count from 1::

    R[i, j] = |centre[i] - series[j]|^2 + min(R[i-1, j-1], R[i, j-1], R[i-1, j])

All of R is kept, `[N + 1, M + 1, lanes]`, for the walk back. A cell above a pair's value cannot lie on its
path, so a row spans only the cells that are below a limit in some lane, as in PrunedDTW. The limit is a
little above the value at the step before. If that was too low, the sweep is done again without it.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import Doubles, Typed, launch, unpack
from trajops._runtime.cpu.loops import WIDE_LANES, clear_elements, fill_vectors, load_wide
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, store
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import any_lane, fma, full_like, minimum, select
from trajops._runtime.memory import as_array, scratch
from trajops._runtime.threads import threads_for
from trajops.align.cluster import Averaged, Averaging, portable
from trajops.align.cpu.job import band_of_row, lengths_array
from trajops.align.op import band_width

_LANES = WIDE_LANES
_MOST_CELLS = 1 << 17  # Of a pair. Longer series take the kernel of paths, which keeps two bits a cell.
_MARGIN, _TINY = 1.15, 1e-300  # From a pair's last value to its limit.
_DONE = -1.0  # The limit of a lane with nothing to do.
_STRIDE = 4  # The columns by which a row grows at a time.


class _Averages(NamedTuple):
    x: Doubles
    centres: Typed
    weights: Typed
    values: Typed
    lengths: Span
    labels: Span  # For each pair, its centre.
    members: Span  # For each pair, its series.
    firsts: Span  # For each task, its first pair.
    series: int
    rows: int
    padded: int
    channels: int
    band: int
    least_gain: float
    gains: Span  # For each task.
    parts: Span  # [task, row, channels + 1]
    memory: Span
    memory_size: int  # Each thread's.


class _Memory(NamedTuple):
    limits: Span  # For each lane.
    band: Span  # Each lane's first column in this row, and then each one's last.
    y: Span  # [column, channel, lane], padded with inf.
    cells: Span


def averaged(job: Averaging) -> Averaged:
    assert job.x is not None
    (count, padded, channels), rows = job.x.shape, job.centres.shape[1]
    if rows * padded > _MOST_CELLS or rows > _LANES * padded:  # With the latter, `parts` would outgrow x.
        return portable(job)
    lengths = lengths_array(job.lengths, count, padded)
    order = lengths.argsort(kind="stable")  # So that a task's series are about equally long.
    labels, ranks = as_array(job.weights)[:, order].nonzero()
    firsts = np.flatnonzero((np.arange(len(labels)) - labels.searchsorted(labels)) % _LANES == 0)
    microseconds = len(labels) * rows * padded * (1 + channels / 4) * 3e-4
    threads = threads_for(microseconds)
    results = Averaged._make(given.clone(memory_format=torch.contiguous_format) for given in job[:3])
    size = (3 + padded * channels + (rows + 1) * (padded + 1)) * _LANES
    problem = _Averages(
        x=job.x,
        centres=results.centres,
        weights=results.weights,
        values=results.values,
        lengths=lengths,
        labels=labels.copy(),
        members=order[ranks],
        firsts=np.append(firsts, len(labels)),
        series=count,
        rows=rows,
        padded=padded,
        channels=channels,
        band=band_width(job.band, rows, padded),
        least_gain=job.least_gain,
        gains=np.zeros(len(firsts)),
        parts=np.zeros(len(firsts) * rows * (channels + 1)),
        memory=scratch(threads.size * size * 8).view(np.float64),
        memory_size=size,
    )
    # A thread of its own pays only if the steps are long. They seldom number more than a hundred.
    rest = len(firsts), min(job.steps, 2**62)
    launch(_take_steps, problem, microseconds=microseconds * min(job.steps, 100), threads=threads, rest=rest)
    return results


@kernel
def _take_steps(given: tuple, tasks: int, steps: int) -> None:
    threads, problem = unpack(given, _Averages)
    for _ in range(steps):
        parallel_for(threads, _sum_task, tasks, (problem,))
        first, moving = 0, False
        for stop in range(1, tasks + 1):
            if stop == tasks or problem.labels[problem.firsts[stop]] != problem.labels[problem.firsts[first]]:
                moving |= _move_centre(problem, first, stop)
                first = stop
        if not moving:
            break


@inline
def _move_centre(problem: _Averages, first: int, stop: int) -> bool:
    """From the sums of these tasks, added in order so that threads change no bit. False if it stops."""
    label, channels = problem.labels[problem.firsts[first]], problem.channels
    weights, size = problem.weights + label * problem.series, problem.rows * (channels + 1)
    if not weights[problem.members[problem.firsts[first]]]:
        return False
    sums, gain = problem.parts + first * size, 0.0
    for task in range(first, stop):
        gain += problem.gains[task]
        problem.gains[task] = 0.0
        for at in range(size if task > first else 0):
            sums[at] += problem.parts[task * size + at]
    for row in range(problem.rows):
        frame, total = problem.centres + (label * problem.rows + row) * channels, sums + row * (channels + 1)
        for channel in range(channels if total[channels] > 0 else 0):
            frame[channel] = total[channel] / total[channels]
    if not gain > problem.least_gain:
        clear_elements(weights, problem.series)
    return gain > problem.least_gain


@routine
def _sum_task(task: int, worker: int, problem: _Averages) -> None:
    first, channels = problem.firsts[task], problem.channels
    label, members, count = problem.labels[first], problem.members + first, problem.firsts[task + 1] - first
    weights, values = problem.weights + label * problem.series, problem.values + label * problem.series
    if not weights[members[0]]:
        return
    float_mode, size = flush_denormals(), problem.rows * (channels + 1)
    clear_elements(problem.parts + task * size, size)
    limits = problem.memory + worker * problem.memory_size
    y, columns = limits + 3 * _LANES, problem.lengths[members[count - 1]]
    memory = _Memory(limits, limits + _LANES, y, y + columns * channels * _LANES)
    fill_vectors(y, columns * channels * _LANES, math.inf)
    fill_vectors(limits, _LANES, _DONE)
    for lane in range(count):
        member = members[lane]
        for at in range(problem.lengths[member] * channels):
            y[at * _LANES + lane] = problem.x[member * problem.padded * channels + at]
        limits[lane] = values[member] * _MARGIN + _TINY
    for again in range(2):
        start, stop = _sweep(problem, memory, label, members, count)
        for lane in range(count):
            member, length = members[lane], problem.lengths[members[lane]]
            last = memory.cells + ((problem.rows * (columns + 1) + length) * _LANES + lane)
            if limits[lane] == _DONE:
                continue
            value = last[0] if start <= length < stop else math.inf
            if value < limits[lane]:
                _walk_back(problem, last, columns, task, member, weights[member])
            elif not again:
                limits[lane] = math.inf
                continue
            problem.gains[task] += weights[member] * (values[member] - value)
            values[member], limits[lane] = value, _DONE
        if not any_lane(load_wide(limits, 0) > _DONE):
            break
    restore_denormals(float_mode)


@inline
def _sweep(problem: _Averages, memory: _Memory, label: int, members: Span, count: int) -> tuple[int, int]:
    """Fill the cells, and return where those below their limits start and stop in the last row."""
    rows, channels, columns = problem.rows, problem.channels, problem.lengths[members[count - 1]]
    limits, above, banded = load_wide(memory.limits, 0), memory.cells, problem.band < max(rows, columns)
    never, start, stop = full_like(limits, math.inf), 1, 1
    store(above, 0, full_like(limits, 0.0))
    store(memory.band, 0, full_like(limits, 0.0))
    store(memory.band, _LANES, never)
    for row in range(rows):
        for lane in range(count if banded else 0):
            first, last = band_of_row(row, rows, problem.lengths[members[lane]], problem.band)
            memory.band[lane], memory.band[_LANES + lane] = first + 1, last + 1
        line, frame = above + (columns + 1) * _LANES, problem.centres + (label * rows + row) * channels
        store(line, (start - 1) * _LANES, never)
        done = start
        while done <= columns and (done <= stop or any_lane(load_wide(line, (done - 1) * _LANES) < limits)):
            end = min(max(done, stop) + _STRIDE, columns + 1)
            for column in range(max(done, stop), end):
                store(above, column * _LANES, never)
            if channels == 1 and not banded:
                _fill(memory, (above, line), frame, (done, end), 1, False)
            else:
                _fill(memory, (above, line), frame, (done, end), channels, True)
            done = end
        above, stop = line, done
        while start < stop and not any_lane(load_wide(line, start * _LANES) < limits):
            start += 1
        while start < stop and not any_lane(load_wide(line, (stop - 1) * _LANES) < limits):
            stop -= 1
        if start == stop:
            break
    return start, stop


@inline
def _fill(
    memory: _Memory, lines: tuple[Span, Span], frame: Span, span: tuple[int, int], channels: int, banded: bool
) -> None:
    (above, line), (start, stop), value = lines, span, frame[0]
    diagonal, left = load_wide(above, (start - 1) * _LANES), load_wide(line, (start - 1) * _LANES)
    for column in range(start, stop):
        y = memory.y + (column - 1) * channels * _LANES
        difference = load_wide(y, 0) - value
        costs = difference * difference
        for channel in range(1, channels):
            difference = load_wide(y, channel * _LANES) - frame[channel]
            costs = fma(difference, difference, costs)
        if banded:
            inside = (load_wide(memory.band, 0) <= column) & (load_wide(memory.band, _LANES) >= column)
            costs = select(inside, costs, math.inf)
        up = load_wide(above, column * _LANES)
        diagonal, left = up, minimum(minimum(diagonal, up), left) + costs
        store(line, column * _LANES, left)


@inline
def _walk_back(problem: _Averages, last: Span, columns: int, task: int, member: int, weight: float) -> None:
    """From a lane's `last` cell. Ties go diagonally, and then back in the series, as in `dtw_path`."""
    row, column, at, channels = problem.rows, problem.lengths[member], 0, problem.channels
    pitch = (columns + 1) * _LANES
    while row:
        frame = problem.x + (member * problem.padded + column - 1) * channels
        sums = problem.parts + (task * problem.rows + row - 1) * (channels + 1)
        for channel in range(channels):
            sums[channel] += weight * frame[channel]
        sums[channels] += weight
        diagonal, left, up = last[at - pitch - _LANES], last[at - _LANES], last[at - pitch]
        if diagonal <= min(left, up):
            row, column, at = row - 1, column - 1, at - pitch - _LANES
        elif left <= up:
            column, at = column - 1, at - _LANES
        else:
            row, at = row - 1, at - pitch
