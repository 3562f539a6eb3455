"""The job of `relative_poses`, and its portable body, which is differentiable."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops.motion import _rotations as rotations

# An x axis whose horizontal part is shorter than this many roundings counts as vertical.
VERTICAL = 8


class Job(NamedTuple):
    """All tensors have one float dtype."""

    pos: Tensor  # [origins, bodies, 3]
    quat: Tensor | None  # [origins, bodies, 4]
    origin_pos: Tensor  # [origins, 3]
    origin_quat: Tensor  # [origins, 4]
    order: str
    up: str  # "y" or "z" for the heading about that axis, or "" for the whole rotation.


class Poses(NamedTuple):
    pos: Tensor
    quat: Tensor  # Empty if the job has none.


def relative(job: Job) -> Poses:
    stored, dtype = job.pos.dtype, compute_dtype(job.pos.dtype)
    origin = rotations.normalise(rotations.to_wxyz(job.origin_quat.to(dtype), job.order))
    undo = rotations.conjugate(rotations.normalise(_heading(origin, job.up)) if job.up else origin)[:, None]
    pos = rotations.rotate(undo, job.pos.to(dtype) - job.origin_pos.to(dtype)[:, None]).to(stored)
    if job.quat is None:
        return Poses(pos, pos.new_empty(0))
    quat = rotations.multiply(undo, rotations.to_wxyz(job.quat.to(dtype), job.order))
    return Poses(pos, rotations.from_wxyz(quat, job.order).to(stored))


def _heading(q: Tensor, up: str) -> Tensor:
    """The turn about `up` that gives the x axis its horizontal direction, with w >= 0 and of any length."""
    w, x, y, z = q.unbind(-1)
    cosine = w * w + x * x - y * y - z * z
    sine = 2 * (w * z + x * y if up == "z" else w * y - x * z)
    least = VERTICAL * torch.finfo(q.dtype).eps
    vertical = cosine * cosine + sine * sine < least * least
    cosine, sine = cosine.masked_fill(vertical, 1), sine.masked_fill(vertical, 0)
    # Two forms of the half angle, each used where it does not cancel.
    ahead = cosine >= 0
    large = (cosine * cosine + sine * sine).sqrt() + cosine.where(ahead, -cosine)
    w = torch.where(ahead, large, sine.where(sine >= 0, -sine))
    along = torch.where(ahead, sine, large.where(sine >= 0, -large))
    zero = torch.zeros_like(w)
    return torch.stack([w, zero, zero, along] if up == "z" else [w, zero, along, zero], -1)
