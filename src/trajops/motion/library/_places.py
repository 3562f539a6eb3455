"""Finds the rows that a frame or a time of a clip lies between: the job and its portable body."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.rows import take_rows


class Locate(NamedTuple):
    first: Tensor  # int64 [clips]: the row at which each begins
    last: Tensor  # int64 [clips]: the number of its last frame
    clip: Tensor  # int64 [n], in range
    position: Tensor  # int64 or floats [n]: in frames from the clip's start
    loop: bool = False  # Whether positions outside the clip wrap. Else they are clamped.
    root: Tensor | None = None  # [all frames, ...]: for a loop, the field whose travel moves positions on
    column: int = 0  # Where the root's position begins in a frame of that field.
    up: int = 2


class Places(NamedTuple):
    lower: Tensor  # int64 [n]: the row before each position
    upper: Tensor  # int64 [n]: the row after it. For integer positions this and `fraction` are empty.
    fraction: Tensor  # [n]: from 0 at `lower` to 1 at `upper`
    shift: Tensor  # [n, 3]: how far world positions have moved on. It is empty without a root.


def locate(job: Locate) -> Places:
    first, last = job.first.index_select(0, job.clip), job.last.index_select(0, job.clip)
    return _wrapped(job, first, last) if job.loop else _clamped(job.position, first, last)


def _clamped(position: Tensor, first: Tensor, last: Tensor) -> Places:
    position = position.clamp(min=0).clamp(max=last.to(position.dtype))
    if not position.is_floating_point():
        return Places(first + position, first.new_empty(0), position.new_empty(0), _no_shift(first))
    whole = position.detach().nan_to_num(0).long().minimum(last)
    return Places(first + whole, first + (whole + 1).minimum(last), position - whole, _no_shift(first))


def _wrapped(job: Locate, first: Tensor, last: Tensor) -> Places:
    position, period = job.position, last.clamp(min=1)
    within = position.remainder(period)
    if not position.is_floating_point():
        shift = _shift(job, first, last, position.div(period, rounding_mode="floor"))
        return Places(first + within, first.new_empty(0), position.new_empty(0), shift)
    whole = within.detach().nan_to_num(0).long().minimum(period - 1)
    # A period's last interval ends at frame 0 moved on, so that the motion has no jump.
    fraction, wraps = within - whole, whole == period - 1
    periods = ((position - within).detach() / period).round() + fraction * wraps
    upper = first + (whole + 1).masked_fill(wraps, 0)
    return Places(first + whole, upper, fraction, _shift(job, first, last, periods))


def _shift(job: Locate, first: Tensor, last: Tensor, periods: Tensor) -> Tensor:
    if job.root is None:
        return _no_shift(first)
    root, dtype = job.root.flatten(1).narrow(1, job.column, 3), compute_dtype(job.root.dtype)
    travel = take_rows(root, first + last).to(dtype) - take_rows(root, first).to(dtype)
    return periods[:, None].to(dtype) * travel * (torch.arange(3, device=first.device) != job.up)


def _no_shift(like: Tensor) -> Tensor:
    return like.new_empty((0, 3), dtype=torch.float32)
