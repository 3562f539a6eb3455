"""The CPU body of `relative_poses`: one pass, with each origin's rotation held in registers."""

import math
from typing import NamedTuple

import torch

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import (
    Values,
    launch,
    unpack,
)
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import lanes_of, splat
from trajops._runtime.memory import recycled
from trajops.motion.poses import api
from trajops.motion.rotations_cpu import (
    dot_triples,
    fit_lanes,
    from_wxyz,
    load_quaternions,
    load_triples,
    multiply,
    store_quaternions,
    store_triples,
    to_wxyz,
)

_UP = ("", "y", "z")
_NO_AXIS, _Y, _Z = range(len(_UP))
_BODIES_PER_TASK = 4096


class _Arguments(NamedTuple):
    """The job as its kernel takes it."""

    pos: Values
    quat: Values
    origin_pos: Values
    origin_quat: Values
    new_pos: Values
    new_quat: Values
    origins: int
    bodies: int  # Of each origin.
    has_quat: bool
    w_is_last: bool
    up: int
    vertical: float


def relative(job: api.Job) -> api.Poses:
    pos = job.pos
    if not fit_lanes(pos):
        return api.relative(job)
    shapes = pos.shape, (0,) if job.quat is None else job.quat.shape
    poses = api.Poses(*(recycled(shape, pos.dtype) for shape in shapes))
    arguments = _Arguments(
        pos=pos,
        quat=job.quat,
        origin_pos=job.origin_pos,
        origin_quat=job.origin_quat,
        new_pos=poses.pos,
        new_quat=poses.quat,
        origins=pos.shape[0],
        bodies=pos.shape[1],
        has_quat=job.quat is not None,
        w_is_last=job.order == "xyzw",
        up=_UP.index(job.up),
        vertical=api.VERTICAL * torch.finfo(pos.dtype).eps,
    )
    launch(_relative, arguments, pos.dtype, pos.numel() * 1e-3)
    return poses


@kernel
def _relative(given: tuple) -> None:
    threads, arguments = unpack(given, _Arguments)
    tasks = ceil_div(arguments.origins * arguments.bodies, _BODIES_PER_TASK)
    parallel_for(threads, _relate_bodies, tasks, (arguments,))


@routine
def _relate_bodies(task: int, worker: int, job: _Arguments) -> None:
    first, lanes = task * _BODIES_PER_TASK, lanes_of(job.pos)
    last = min(first + _BODIES_PER_TASK, job.origins * job.bodies)
    for origin in range(first // job.bodies, (last - 1) // job.bodies + 1):
        begin, end = max(first, origin * job.bodies), min(last, (origin + 1) * job.bodies)
        w, x, y, z = _rotation(job, origin)
        # The origin's axes, which are the rows of the inverse rotation.
        x_axis = 1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)
        y_axis = 2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)
        z_axis = 2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)
        centre = job.origin_pos + 3 * origin
        for i in range(begin, end, lanes):
            p = load_triples(job.pos + 3 * i, 3 * (end - i))
            p = p[0] - centre[0], p[1] - centre[1], p[2] - centre[2]
            p = dot_triples(p, x_axis), dot_triples(p, y_axis), dot_triples(p, z_axis)
            store_triples(job.new_pos + 3 * i, p, 3 * (end - i))
        undo = splat(job.pos, w), splat(job.pos, -x), splat(job.pos, -y), splat(job.pos, -z)
        for i in range(begin, end if job.has_quat else begin, lanes):
            q = to_wxyz(load_quaternions(job.quat + 4 * i, 4 * (end - i)), job.w_is_last)
            store_quaternions(
                job.new_quat + 4 * i, from_wxyz(multiply(undo, q), job.w_is_last), 4 * (end - i)
            )


@inline
def _rotation(job: _Arguments, origin: int) -> tuple[float, float, float, float]:
    """The origin's unit wxyz quaternion, or that of its heading."""
    q = job.origin_quat + 4 * origin
    w, x, y, z = to_wxyz((1.0 * q[0], 1.0 * q[1], 1.0 * q[2], 1.0 * q[3]), job.w_is_last)
    if job.up != _NO_AXIS:
        cosine = w * w + x * x - y * y - z * z
        sine = 2 * (w * z + x * y if job.up == _Z else w * y - x * z)
        horizontal = math.sqrt(cosine * cosine + sine * sine)
        if horizontal < job.vertical * (w * w + x * x + y * y + z * z):
            return 1.0, 0.0, 0.0, 0.0
        # Two forms of the half angle, each used where it does not cancel.
        large = horizontal + abs(cosine)
        w, along = (large, sine) if cosine >= 0 else (abs(sine), large if sine >= 0 else -large)
        x, y, z = (0.0, 0.0, along) if job.up == _Z else (0.0, along, 0.0)
    scale = 1 / math.sqrt(w * w + x * x + y * y + z * z)
    return w * scale, x * scale, y * scale, z * scale
