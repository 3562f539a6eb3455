"""`Episodes.window`: its checks, its op and its portable body.

For a step t whose segment goes `back` steps before it and `ahead` steps after it::

    index[k] = t + clamp(offsets[k], -back, ahead)      inside[k] = -back <= offsets[k] <= ahead

`back` and `ahead` are counted only as far as the offsets reach.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import CPU, TensorLike, as_integers, describe
from trajops._runtime.modes import in_onnx_export
from trajops._runtime.ops import define_op
from trajops.episodes.layout import check_at, wrapped_indices

_ARRAYS = np.ndarray, np.integer


class WindowJob(NamedTuple):
    flags: Tensor  # This and the next are the episodes' `Marks`.
    are_dones: bool
    time_dim: int
    is_ring: bool  # Whether step 0 follows step T-1.
    at: Tensor  # Int64 `[flags.ndim, ...]`. Its values are not checked yet.
    offsets: Tensor  # Int64 `[K]`, on the CPU.


class Windows(NamedTuple):
    steps: Tensor  # Int64 `[..., K]`: the index on the time axis.
    inside: Tensor


def window_of(
    flags: Tensor, are_dones: bool, time_dim: int, is_ring: bool, at: Any, offsets: TensorLike
) -> tuple[Any, Any]:
    is_tuple = isinstance(at, tuple) or (isinstance(at, list) and flags.ndim > 1)
    parts = at if is_tuple or flags.ndim > 1 else (at,)
    places = check_at(parts, flags.shape, flags.device)
    shifts = as_integers("offsets", list(offsets) if isinstance(offsets, range) else offsets, CPU)
    if shifts.ndim != 1:
        raise ValueError(f"offsets must be K integers, got {describe(offsets)}")
    steps, inside = _window_op(WindowJob(flags, are_dones, time_dim, is_ring, places, shifts))
    index, is_array = [], False
    for axis, size in enumerate(flags.shape):
        index.append(steps if axis == time_dim else (places[axis] % max(size, 1))[..., None].expand_as(steps))
        is_array = is_array or isinstance(parts[axis], _ARRAYS)
    if is_array:
        index, inside = [part.numpy(force=True) for part in index], inside.numpy(force=True)
    return tuple(index) if is_tuple else index[0], inside


def _portable(job: WindowJob) -> Windows:
    flags, axis = job.flags, job.time_dim
    size, index = flags.shape[axis], [part.unsqueeze(-1) for part in wrapped_indices(job.at, flags.shape)]
    lowest, highest = -size, size  # An ONNX graph cannot take a shape from the offsets' values.
    if not in_onnx_export():
        lowest, highest = map(int, job.offsets.aminmax()) if len(job.offsets) else (0, 0)
    t, offsets = index[axis], job.offsets.to(flags.device, non_blocking=True)

    def reach(later: Tensor) -> Tensor:
        """How many of these steps, taken in order, continue the episode of the step before them."""
        index[axis] = (later - int(job.are_dones)) % max(size, 1)
        cut = flags[tuple(index)] if job.is_ring else flags[tuple(index)] | (later <= 0) | (later >= size)
        return (cut.cumsum(-1) == 0).sum(-1, keepdim=True)

    back = reach(t - torch.arange(min(max(-lowest, 0), size), device=flags.device))
    ahead = reach(t + 1 + torch.arange(min(max(highest, 0), size), device=flags.device))
    clamped = offsets.clamp(-back, ahead)
    return Windows(((t + clamped) % max(size, 1)).contiguous(), (clamped == offsets).contiguous())


def _fake(job: WindowJob) -> Windows:
    shape = (*job.at.shape[1:], job.offsets.shape[0])
    return Windows(job.at.new_empty(shape), job.flags.new_empty(shape))


_window_op = define_op(
    "window",
    WindowJob,
    results=Windows,
    bodies={"torch": _portable, "numba": "trajops.episodes.cpu:window"},
    fake=_fake,
)
