"""The CPU kernel of `Episodes.window`, whose formula is in `window.py`."""

import numpy as np
import torch

from trajops._runtime.cpu.jit import inline, kernel
from trajops._runtime.cpu.moves import bytes_at, prefetch
from trajops._runtime.cpu.span import Span, reinterpret, span_at
from trajops._runtime.memory import CACHE_LINE, empty
from trajops.episodes._layout import wrapped_indices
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
