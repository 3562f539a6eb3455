"""The jobs of the library's ops, and their portable bodies, which are differentiable."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.rows import take_rows
from trajops.motion import _rotations as rotations
from trajops.motion._clips import ANGLES, MARKERS, ORDERS, QPOS, ROTATION_VECTORS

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


class Columns(NamedTuple):
    values: Tensor  # [all frames, width, ...]
    columns: Tensor  # int64 [n], in range

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's shape."""
        return self.values.shape[0], self.columns.shape[0], *self.values.shape[2:]


class Velocity(NamedTuple):
    values: Tensor  # floats [all frames, ...]
    first: Tensor  # int64 [clips]: the row at which each begins
    last: Tensor  # int64 [clips]: the number of its last frame
    fps: float
    kind: str

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's shape."""
        return (*self.values.shape[:-1], 3) if self.kind in ORDERS else tuple(self.values.shape)


def take_columns(job: Columns) -> Tensor:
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


def velocity(job: Velocity) -> Tensor:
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
