"""`relative_poses`: its checks and its op."""

import math
from functools import reduce

import torch
from torch import Tensor

from trajops._runtime.checks import check_bool, check_choice, check_device, check_float_tensor, describe
from trajops._runtime.dtypes import as_dtype
from trajops._runtime.ops import define_op
from trajops.motion._clips import AXES, ORDERS
from trajops.motion.poses._torch import Job, Poses, relative

_relative_op = define_op(
    "relative_poses",
    Job,
    results=Poses,
    bodies={
        "torch": relative,
        "numba": "trajops.motion.poses._numba:relative",
        "triton": "trajops.motion.poses._triton:relative",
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
