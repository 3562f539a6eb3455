"""The CPU kernels of `Episodes.window` and `Episodes.reduce`.

It reads x in memory's order, and each row keeps the number of its current segment. No branch depends on a
flag. Floats accumulate in float64, and all else in int64.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import (
    Flags,
    Typed,
    Values,
    launch,
    unpack,
)
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.moves import bytes_at, prefetch
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, reinterpret, span_at
from trajops._runtime.dtypes import as_dtype, compute_dtype
from trajops._runtime.memory import CACHE_LINE, empty
from trajops.episodes import segments as episodes_segments
from trajops.episodes.layout import around_time, wrapped_indices
from trajops.episodes.segments import ReduceJob
from trajops.episodes.window import WindowJob, Windows


def window(job: WindowJob) -> Windows:
    flags, at, offsets = job.flags, job.at.contiguous(), job.offsets.contiguous()
    shape = at.shape[1:] + offsets.shape
    steps, inside = empty(shape, torch.int64), empty(shape, torch.bool)
    addresses = flags.data_ptr(), at.data_ptr(), offsets.data_ptr(), steps.data_ptr(), inside.data_ptr()
    numbers = at.numel() // flags.ndim, shape[-1], job.time_dim, int(job.are_dones), int(job.is_ring)
    if not _window(tuple(flags.shape), flags.stride(), addresses, numbers):
        wrapped_indices(at, flags.shape)  # It raises, and names the index.
    return Windows(steps, inside)


@kernel
def _window(shape: tuple, strides: tuple, addresses: tuple, numbers: tuple) -> bool:
    """`shape` and `strides` are the flags'. Returns false if `at` is out of range."""
    count, width, time_dim, are_dones, is_ring = numbers
    axes, size, stride = len(shape), shape[time_dim], strides[time_dim]
    extent = 1
    for axis in range(axes):
        extent += (shape[axis] - 1) * strides[axis]
    flags, at = bytes_at(addresses[0], extent), span_at(addresses[1], axes * count, np.int64)
    offsets = span_at(addresses[2], width, np.int64)
    steps, inside = span_at(addresses[3], count * width, np.int64), bytes_at(addresses[4], count * width)
    most_back = most_ahead = 0
    for k in range(width):
        most_back, most_ahead = (
            max(most_back, -max(offsets[k], -size)),
            max(most_ahead, min(offsets[k], size)),
        )

    # Find every step first, so that the waits for their flags overlap.
    times, rows = np.empty(count, np.int64), np.zeros(count, np.int64)
    for axis in range(axes):
        for i in range(count):
            place = at[axis * count + i]
            place += shape[axis] if place < 0 else 0
            if not 0 <= place < shape[axis]:
                return False
            if axis == time_dim:
                times[i] = place
            else:
                rows[i] += place * strides[axis]
    for i in range(count):
        prefetch(flags + (rows[i] + times[i] * stride))
        prefetch(flags + (rows[i] + times[i] * stride + min(most_ahead, CACHE_LINE)))

    for i in range(count):
        row, t = flags + rows[i], times[i]
        # Flag `cut` says whether step t + 1 begins an episode, and the one before it whether step t does.
        cut = t + 1 - are_dones
        back = _clear_before(row, stride, cut, min(most_back, t))
        ahead = _clear_from(row, stride, cut, min(most_ahead, size - 1 - t))
        if is_ring and back == t < most_back and not row[0]:  # A ring's flags are starts.
            back += 1 + _clear_before(row, stride, size, min(most_back, size) - t - 1)
        if is_ring and ahead == size - 1 - t:
            ahead += _clear_from(row, stride, 0, most_ahead - ahead)
        own_steps, own_inside = steps + i * width, inside + i * width
        is_whole = back == most_back and ahead == most_ahead and max(back, ahead) < size
        for k in range(width):
            own_steps[k] = t + (offsets[k] if is_whole else min(max(offsets[k], -back), ahead))
        for k in range(width):
            own_inside[k] = is_whole or own_steps[k] - t == offsets[k]
        for k in range(width if t < back or t + ahead >= size else 0):
            own_steps[k] %= size
    return True


@inline
def _clear_from(flags: Span, stride: int, begin: int, most: int) -> int:
    """How many flags in a row are false from `begin` on, up to `most`."""
    count = 0
    while stride == 1 and count + 8 <= most and reinterpret(flags + (begin + count), np.int64)[0] == 0:
        count += 8
    while count < most and not flags[(begin + count) * stride]:
        count += 1
    return count


@inline
def _clear_before(flags: Span, stride: int, end: int, most: int) -> int:
    """How many flags in a row are false just before `end`, up to `most`."""
    count = 0
    while stride == 1 and count + 8 <= most and reinterpret(flags + (end - count - 8), np.int64)[0] == 0:
        count += 8
    while count < most and not flags[(end - count - 1) * stride]:
        count += 1
    return count


_SUM, _MAX, _MIN, _FIRST, _LAST = range(5)
_CODES = {"sum": _SUM, "max": _MAX, "min": _MIN, "first": _FIRST, "last": _LAST}
_VALUES_PER_MICROSECOND = 2000
_STRIP = 512  # Rows that go through time together, so that their results stay in the first cache.


class _Reduction(NamedTuple):
    flags: Flags
    segments: Span  # For each row: the number of the segment before its first, and then of its current one.
    lag: int  # A segment begins at step t > 0 if the flag of step t - lag is set.
    outer: int
    steps: int
    inner: int
    x: Values = None
    results: Typed = torch.empty(0, device="cpu")
    features: int = 0
    how: int = 0


def reduce(job: ReduceJob) -> Tensor:
    x, features = job.x, job.x.shape[job.flags.ndim :]
    if x.is_complex() or x.numel() == 0:
        return episodes_segments.reduce(job)
    outer, steps, inner = around_time(job.flags.shape, job.time_dim)
    is_float = x.is_floating_point()
    segments = np.empty(outer * inner, np.int64)
    rows = job.flags, segments, int(job.are_dones), outer, steps, inner
    count = launch(_number_segments, _Reduction(*rows))
    results = memory.empty((count, *features), torch.float64 if is_float else torch.int64)
    read_as = compute_dtype(x.dtype) if is_float else torch.bool if x.dtype == torch.bool else torch.int64
    operands = _Reduction(*rows, x, results, math.prod(features), _CODES[job.how])
    launch(_reduce, operands, read_as, x.numel() / _VALUES_PER_MICROSECOND)
    return as_dtype(job.result_dtype(), results)


@kernel
def _number_segments(given: tuple) -> int:
    """Fills `segments`, and returns how many there are."""
    flags, segments, lag, outer, steps, inner = unpack(given, _Reduction)[1][:6]
    total = 0
    for block in range(outer):
        counts, cuts = segments + block * inner, flags + (block * steps + 1 - lag) * inner
        for row in range(inner):
            counts[row] = 1
        if inner == 1:
            counts[0] += _count(cuts, steps - 1)
        else:
            for t in range(steps - 1):
                for row in range(inner):
                    counts[row] += cuts[t * inner + row] != 0
        for row in range(inner):
            counts[row], total = total - 1, total + counts[row]
    return total


@inline
def _count(flags: Span, size: int) -> int:
    total = 0
    for i in range(size):
        total += flags[i] != 0
    return total


@kernel
def _reduce(given: tuple) -> None:
    threads, job = unpack(given, _Reduction)
    strips = job.outer * ceil_div(job.inner, _STRIP)
    tasks = min(strips, 4 * threads.size)
    parallel_for(threads, _reduce_strips, tasks, (tasks, strips, job))


@routine
def _reduce_strips(task: int, worker: int, tasks: int, strips: int, job: _Reduction) -> None:
    for strip in range(strips * task // tasks, strips * (task + 1) // tasks):
        # With constants for the commonest case, its loop has no test inside.
        if job.features == 1 and job.how == _SUM:
            _reduce_strip(job, strip, 1, _SUM)
        else:
            _reduce_strip(job, strip, job.features, job.how)


@inline
def _reduce_strip(job: _Reduction, strip: int, features: int, how: int) -> None:
    block, tile = divmod(strip, ceil_div(job.inner, _STRIP))
    count, segments = (
        min(_STRIP, job.inner - tile * _STRIP),
        job.segments + block * job.inner + tile * _STRIP,
    )
    for t in range(job.steps):
        at = (block * job.steps + t) * job.inner + tile * _STRIP
        cuts, x = job.flags + (at - min(t, job.lag) * job.inner), job.x + at * features
        for row in range(count):
            begins = (cuts[row] != 0) | (t == 0)
            segment = segments[row] + begins
            segments[row] = segment
            result = job.results + segment * features
            for i in range(features):
                value = x[row * features + i]
                combined = _combine(result[i], value, how)
                result[i] = value if begins else combined


@inline
def _combine(so_far: Any, value: Any, how: int) -> Any:
    if how == _SUM:
        return so_far + value
    replaces = (value > so_far if how == _MAX else value < so_far) | (value != value)
    return value if how == _LAST or (how != _FIRST and replaces) else so_far
