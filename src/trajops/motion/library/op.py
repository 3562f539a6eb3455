"""The library's ops and their portable bodies: a lookup of all fields, and one's velocity or columns."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.ops import define_op
from trajops._runtime.rows import take_rows
from trajops._runtime.values import checked_indices
from trajops.motion import rotations
from trajops.motion.clips import ANGLES, MARKERS, ORDERS, PLAIN, QPOS, QUATERNIONS, ROTATION_VECTORS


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


# A time this near a frame, in frames, keeps the markers that were seen in it. It covers float32's rounding.
NEAR_A_FRAME = 1e-3
SMALLEST_SQUARE = 1e-12  # A rotation vector with a smaller squared length has no axis to speak of.


class Gather(NamedTuple):
    values: Tensor  # [all frames, ...]
    rows: Tensor  # int64 [n]
    shift: Tensor | None = None  # [n, 3]
    points: int = 0  # How many triples at the start of a row are moved by `shift`.


class Blend(NamedTuple):
    values: Tensor  # floats [all frames, ...]
    lower: Tensor  # int64 [n]: the row before each place
    upper: Tensor  # int64 [n]: the row after it
    fraction: Tensor  # [n]: from 0 at `lower` to 1 at `upper`
    kind: str
    shift: Tensor | None = None  # These two are as in `Gather`.
    points: int = 0


class ColumnsJob(NamedTuple):
    values: Tensor  # [all frames, width, ...]
    columns: Tensor  # int64 [n], in range

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's shape."""
        return self.values.shape[0], self.columns.shape[0], *self.values.shape[2:]


class VelocityJob(NamedTuple):
    values: Tensor  # floats [all frames, ...]
    first: Tensor  # int64 [clips]: the row at which each begins
    last: Tensor  # int64 [clips]: the number of its last frame
    fps: float
    kind: str

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's shape."""
        return (*self.values.shape[:-1], 3) if self.kind in ORDERS else tuple(self.values.shape)


def take_columns(job: ColumnsJob) -> Tensor:
    return job.values.index_select(1, job.columns)


def gather(job: Gather) -> Tensor:
    return _moved(take_rows(job.values, job.rows), job.shift, job.points)


def blend(job: Blend) -> Tensor:
    values, dtype = job.values, compute_dtype(job.values.dtype)
    a, b = take_rows(values, job.lower).to(dtype), take_rows(values, job.upper).to(dtype)
    result = _between(a, b, job.fraction.to(dtype).reshape(-1, *[1] * (values.ndim - 1)), job.kind)
    return _moved(result, job.shift, job.points).to(values.dtype)


def _moved(rows: Tensor, shift: Tensor | None, points: int) -> Tensor:
    if shift is None:
        return rows
    shifts = torch.nn.functional.pad(shift.repeat(1, points), (0, math.prod(rows.shape[1:]) - 3 * points))
    total = rows + shifts.reshape(rows.shape)
    return (total if rows.is_floating_point() else total.round()).to(rows.dtype)


def _between(a: Tensor, b: Tensor, t: Tensor, kind: str) -> Tensor:
    if kind in ORDERS:
        return rotations.slerp(a, b, t)
    if kind == ROTATION_VECTORS:
        return _between_vectors(_triples(a), _triples(b), t[..., None]).flatten(-2)
    if kind == ANGLES:
        return torch.addcmul(a, t, rotations.wrap(b - a))
    if kind == MARKERS:
        a, b = a.where(~a.isnan() | (t < 1 - NEAR_A_FRAME), b), b.where(~b.isnan() | (t > NEAR_A_FRAME), a)
    linear = torch.lerp(a, b, t)
    if kind == QPOS:
        return torch.cat([linear[:, :3], rotations.slerp(a[:, 3:7], b[:, 3:7], t), linear[:, 7:]], 1)
    return linear


def _between_vectors(a: Tensor, b: Tensor, t: Tensor) -> Tensor:
    """The angle is at most π, unless that of `a` is not: then whole turns are added, to stay near `a`."""
    blended = rotations.slerp(rotations.from_rotation_vector(a), rotations.from_rotation_vector(b), t)
    v = rotations.to_rotation_vector(blended)
    square = v.square().sum(-1, keepdim=True)
    follows = ((a.square().sum(-1, keepdim=True) > math.pi**2) | (t == 0)) & (square > SMALLEST_SQUARE)
    angle = square.where(follows, 1).sqrt()
    turns = (((a * v).sum(-1, keepdim=True) / angle - angle) / math.tau).detach().round()
    v = v * (1 + math.tau * turns.where(follows, 0) / angle)
    return torch.where(t == 0, a.detach() + (v - v.detach()), v)  # A stored frame, with the blend's slope.


def velocity(job: VelocityJob) -> Tensor:
    values, dtype = job.values, compute_dtype(job.values.dtype)
    rows = torch.arange(len(values), device=values.device)
    clip = torch.repeat_interleave(job.last + 1, output_size=len(values))
    lower, upper = (rows - 1).maximum(job.first[clip]), (rows + 1).minimum((job.first + job.last)[clip])
    step = _step(values.index_select(0, lower).to(dtype), values.index_select(0, upper).to(dtype), job.kind)
    frames = (upper - lower).to(dtype).reshape(-1, *[1] * (values.ndim - 1))
    return (step * job.fps / frames.clamp(min=1)).masked_fill(frames == 0, 0).to(values.dtype)


def _step(a: Tensor, b: Tensor, kind: str) -> Tensor:
    if kind in ORDERS:
        return _turn(rotations.to_wxyz(a, kind), rotations.to_wxyz(b, kind))
    if kind == ROTATION_VECTORS:
        return _turn(*(rotations.from_rotation_vector(_triples(v)) for v in (a, b))).flatten(-2)
    return rotations.wrap(b - a) if kind == ANGLES else b - a


def _turn(a: Tensor, b: Tensor) -> Tensor:
    return rotations.to_rotation_vector(rotations.multiply(b, rotations.conjugate(a)))


def _triples(values: Tensor) -> Tensor:
    return values.unflatten(-1, (values.shape[-1] // 3, 3))


# Jobs and kernels give a field's kind as its place here.
CODES = (PLAIN, *ORDERS, ROTATION_VECTORS, ANGLES, QPOS, MARKERS)
_CODE_OF = {kind: code for code, kind in enumerate(CODES)} | {QUATERNIONS: 1}  # Slerp needs no order.


class LookupJob(NamedTuple):
    """Its result is `[*clip.shape, ...]` for each field.

    A NaN time gives NaN, or the first frame of a field that cannot hold one.
    """

    clip: Tensor  # int64. One out of range raises on the CPU, and is clamped elsewhere.
    position: Tensor  # Of the same shape: int64 frames, or with `fps`, seconds of any real dtype.
    fps: Tensor | None  # One number, of the `wide_dtype`.
    first: Tensor  # int64 [clips]: the row at which each begins
    last: Tensor  # int64 [clips]: the number of its last frame
    fields: list[Tensor]  # Each is [all frames, ...].
    kinds: tuple[int, ...]  # For each field, from `codes_of`.
    points: tuple[int, ...]  # For each field, how many triples at a frame's start move on with the root.
    loop: bool = False  # These four are as in `Locate`.
    root: Tensor | None = None
    column: int = 0
    up: int = 2


def codes_of(names: Iterable[str], kinds: Mapping[str, str]) -> tuple[int, ...]:
    return tuple(_CODE_OF.get(kinds.get(name, PLAIN), 0) for name in names)


def read(job: LookupJob) -> list[Tensor]:
    """The portable body, which is differentiable."""
    clip = checked_indices("clip", job.clip, 0, len(job.first) - 1)
    position = job.position if job.fps is None else job.position.to(job.fps.dtype) * job.fps
    where = Locate(
        job.first, job.last, clip.reshape(-1), position.reshape(-1), job.loop, job.root, job.column, job.up
    )
    lower, upper, fraction, shift = locate(where)
    results = []
    for values, kind, points in zip(job.fields, job.kinds, job.points, strict=True):
        moves = shift if points else None
        if job.fps is None:
            found = gather(Gather(values, lower, moves, points))
        elif values.is_floating_point():
            found = blend(Blend(values, lower, upper, fraction, CODES[kind], moves, points))
        elif points:
            frames = (where.position.detach() + 0.5).floor().nan_to_num(0, 0, 0).long()
            nearest = locate(where._replace(position=frames))
            found = gather(Gather(values, nearest.lower, nearest.shift, points))
        else:
            found = gather(Gather(values, torch.where(fraction >= 0.5, upper, lower)))
        results.append(found.reshape((*clip.shape, *values.shape[1:])))
    return results


lookup_op = define_op(
    "read_frames",
    LookupJob,
    results=list[Tensor],
    bodies={
        "torch": read,
        "numba": "trajops.motion.library.cpu:read",
        "triton": "trajops.motion.library.gpu:read",
    },
    fake=lambda job: [values.new_empty((*job.clip.shape, *values.shape[1:])) for values in job.fields],
    differentiable=True,
)
velocity_op = define_op(
    "frame_velocities",
    VelocityJob,
    results=Tensor,
    bodies={"torch": velocity, "numba": "trajops.motion.library.cpu:velocity"},
    fake=lambda job: job.values.new_empty(job.shape),
    differentiable=True,
)
columns_op = define_op(
    "take_columns",
    ColumnsJob,
    results=Tensor,
    bodies={"torch": take_columns, "numba": "trajops.motion.library.cpu:take_columns"},
    fake=lambda job: job.values.new_empty(job.shape),
    differentiable=True,
)
