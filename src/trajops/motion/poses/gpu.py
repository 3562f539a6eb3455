"""The GPU body of `relative_poses`: one launch, in which each body works out its origin's rotation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.gpu.jit import kernel, launch
from trajops.motion.poses.api import VERTICAL, Job, Poses
from trajops.motion.rotations_gpu import dot, load_vectors, store_vectors

BODIES = 256  # Of a program.


def relative(job: Job) -> Poses:
    pos, origin_pos, origin_quat = _dense(job.pos), _dense(job.origin_pos), _dense(job.origin_quat)
    quat = None if job.quat is None else _dense(job.quat)
    poses = Poses(pos.new_empty(pos.shape), pos.new_empty(0 if quat is None else quat.shape))
    origins, bodies, _ = pos.shape
    launch(
        _relative,
        triton.cdiv(origins * bodies, BODIES),
        pos=pos,
        quat=quat,
        origin_pos=origin_pos,
        origin_quat=origin_quat,
        new_pos=poses.pos,
        new_quat=None if quat is None else poses.quat,
        count=origins * bodies,
        bodies=bodies,
        pos0=pos.stride(0),
        pos1=pos.stride(1),
        quat0=0 if quat is None else quat.stride(0),
        quat1=0 if quat is None else quat.stride(1),
        origin_pos0=origin_pos.stride(0),
        origin_quat0=origin_quat.stride(0),
        W_IS_LAST=job.order == "xyzw",
        UP=job.up,
        LEAST=VERTICAL * torch.finfo(compute_dtype(pos.dtype)).eps,
        BODIES=BODIES,
    )
    return poses


def _dense(vectors: Tensor) -> Tensor:
    """Only the last axis must be dense, so a slice of a simulator's state is read where it lies."""
    return vectors if vectors.stride(-1) == 1 else vectors.contiguous()


@kernel(aligned=["new_pos", "new_quat"])
def _relative(
    pos: tl.tensor,
    quat: tl.tensor,
    origin_pos: tl.tensor,
    origin_quat: tl.tensor,
    new_pos: tl.tensor,
    new_quat: tl.tensor,
    count: tl.int64,
    bodies: tl.int64,
    pos0: tl.int64,
    pos1: tl.int64,
    quat0: tl.int64,
    quat1: tl.int64,
    origin_pos0: tl.int64,
    origin_quat0: tl.int64,
    W_IS_LAST: tl.constexpr,
    UP: tl.constexpr,
    LEAST: tl.constexpr,
    BODIES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BODIES + tl.arange(0, BODIES)
    origin, used = index // bodies, index < count
    body = index - origin * bodies
    # All loads come before a store, which they could not pass.
    p = load_vectors(pos + origin * pos0 + body * pos1, used, 3)
    if quat is not None:
        qw, qx, qy, qz = _load_wxyz(quat + origin * quat0 + body * quat1, used, W_IS_LAST)
    centre = load_vectors(origin_pos + origin * origin_pos0, used, 3)
    rotation = _normalised(_load_wxyz(origin_quat + origin * origin_quat0, used, W_IS_LAST))
    w, x, y, z = rotation if UP == "" else _normalised(_heading(rotation, UP, LEAST))

    # The origin's axes, which are the rows of the inverse rotation.
    x_axis = 1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)
    y_axis = 2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)
    z_axis = 2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)
    offset = p[0] - centre[0], p[1] - centre[1], p[2] - centre[2]
    turned = dot(offset, x_axis, 3), dot(offset, y_axis, 3), dot(offset, z_axis, 3)
    store_vectors(new_pos + 3 * index, turned, used, 3)
    if quat is not None:
        q = (
            w * qw + x * qx + y * qy + z * qz,
            w * qx - x * qw - y * qz + z * qy,
            w * qy + x * qz - y * qw - z * qx,
            w * qz - x * qy + y * qx - z * qw,
        )
        store_vectors(new_quat + 4 * index, (q[1], q[2], q[3], q[0]) if W_IS_LAST else q, used, 4)


@triton.jit
def _load_wxyz(at: tl.tensor, mask: tl.tensor, W_IS_LAST: tl.constexpr) -> tl.tuple:
    q = load_vectors(at, mask, 4)
    return (q[3], q[0], q[1], q[2]) if W_IS_LAST else q


@triton.jit
def _normalised(q: tl.tuple) -> tl.tuple:
    scale = 1 / tl.sqrt(dot(q, q, 4))
    return q[0] * scale, q[1] * scale, q[2] * scale, q[3] * scale


@triton.jit
def _heading(q: tl.tuple, UP: tl.constexpr, LEAST: tl.constexpr) -> tl.tuple:
    """The turn about `UP` that gives the x axis its horizontal direction, with w >= 0 and of any length."""
    w, x, y, z = q
    cosine = w * w + x * x - y * y - z * z
    sine = 2 * (w * z + x * y if UP == "z" else w * y - x * z)
    horizontal = tl.sqrt(cosine * cosine + sine * sine)
    # Two forms of the half angle, each used where it does not cancel.
    large, ahead, vertical = horizontal + tl.abs(cosine), cosine >= 0, horizontal < LEAST
    w = tl.where(vertical, 1, tl.where(ahead, large, tl.abs(sine)))
    along = tl.where(vertical, 0, tl.where(ahead, sine, tl.where(sine >= 0, large, -large)))
    zero = tl.zeros_like(w)
    return (w, zero, zero, along) if UP == "z" else (w, zero, along, zero)
