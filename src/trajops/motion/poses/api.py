"""`relative_poses`: its job, its portable body and its checks."""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import check_bool, check_choice, check_device, check_float_tensor, describe
from trajops._runtime.dtypes import as_dtype, compute_dtype
from trajops._runtime.ops import define_op
from trajops.motion import rotations
from trajops.motion.clips import AXES, ORDERS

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


_relative_op = define_op(
    "relative_poses",
    Job,
    results=Poses,
    bodies={
        "torch": relative,
        "numba": "trajops.motion.poses.cpu:relative",
        "triton": "trajops.motion.poses.gpu:relative",
    },
    fake=lambda job: Poses(
        job.pos.new_empty(job.pos.shape), job.pos.new_empty(0 if job.quat is None else job.quat.shape)
    ),
    differentiable=True,
)


def relative_poses(
    pos: Tensor,
    quat: Tensor | None,
    origin_pos: Tensor,
    origin_quat: Tensor,
    *,
    order: str,
    heading_only: bool = True,
    up: str = "z",
) -> tuple[Tensor, Tensor | None]:
    """Poses in the frame of an origin: `R^-1 (pos - origin_pos)` and `R^-1 quat`. It is differentiable.

    A gradient, or a dtype other than float32 and float64, takes the slower portable path.

    Args:
        pos: `[..., 3]`.
        quat: `[..., 4]`, one for each position. If it is None, so is its result.
        origin_pos: `[..., 3]`, whose leading axes are the first axes of `pos`, or have size 1.
        origin_quat: `[..., 4]`, one for each origin. Its length is divided out.
        order: `"wxyz"` or `"xyzw"`, for all quaternions.
        heading_only: whether R is only the turn about `up` that takes the x axis to the horizontal direction
            of the origin's x axis, and none if that is vertical. Else R is the origin's whole rotation.
        up: the vertical axis, `"y"` or `"z"`.

    >>> root, facing_y = torch.tensor([1.0, 0.0, 0.0]), torch.tensor([1.0, 0.0, 0.0, 1.0])
    >>> pos, _ = relative_poses(torch.tensor([[1.0, 2.0, 0.5]]), None, root, facing_y, order="wxyz")
    >>> pos.round(decimals=3).abs()
    tensor([[2.0000, 0.0000, 0.5000]])
    """
    order, up = check_choice("order", order, ORDERS), check_choice("up", up, AXES)
    if check_bool("heading_only", heading_only) and up == "x":
        raise ValueError("up must be 'y' or 'z', as a heading is the horizontal direction of the x axis")
    given = [_checked("pos", pos, 3, pos), _checked("origin_pos", origin_pos, 3, pos)]
    given.append(_checked("origin_quat", origin_quat, 4, pos, ("origin_pos", origin_pos)))
    given += [] if quat is None else [_checked("quat", quat, 4, pos, ("pos", pos))]
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in given])
    axes = _origin_axes(pos, origin_pos)
    origins, bodies = math.prod(pos.shape[:axes]), math.prod(pos.shape[axes:-1])

    def each_body(tensor: Tensor) -> Tensor:
        return as_dtype(dtype, tensor).reshape(origins, bodies, tensor.shape[-1])

    def each_origin(tensor: Tensor) -> Tensor:
        leading = as_dtype(dtype, tensor).reshape(*tensor.shape[:axes], tensor.shape[-1])
        return leading.expand(*pos.shape[:axes], -1).reshape(origins, tensor.shape[-1])

    poses = _relative_op(
        Job(
            each_body(pos),
            None if quat is None else each_body(quat),
            each_origin(origin_pos),
            each_origin(origin_quat),
            order,
            up if heading_only else "",
        )
    )
    return poses.pos.reshape(pos.shape), None if quat is None else poses.quat.reshape(quat.shape)


def _checked(
    name: str, value: Tensor, size: int, pos: Tensor, like: tuple[str, Tensor] | None = None
) -> Tensor:
    check_device(name, check_float_tensor(name, value), pos.device, "pos")
    if value.ndim == 0 or value.shape[-1] != size:
        raise ValueError(f"{name} must have shape [..., {size}], got {describe(value)}")
    if like is not None and value.shape[:-1] != like[1].shape[:-1]:
        wanted = [*like[1].shape[:-1], size]
        raise ValueError(f"{name} must have shape {wanted} to go with {like[0]}, got {describe(value)}")
    return value


def _origin_axes(pos: Tensor, origin_pos: Tensor) -> int:
    """How many of the first axes of `pos` the origins differ along."""
    sizes = origin_pos.shape[:-1]
    if len(sizes) >= pos.ndim or any(a != b and a != 1 for a, b in zip(sizes, pos.shape, strict=False)):
        raise ValueError(
            f"the leading axes of origin_pos must be the first axes of pos, got shapes "
            f"{list(origin_pos.shape)} and {list(pos.shape)}"
        )
    axes = len(sizes)
    while axes and sizes[axes - 1] == 1:
        axes -= 1
    return axes
