"""The jobs of the library's ops, and their portable bodies, which are differentiable."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype


class Gather(NamedTuple):
    values: Tensor  # [all frames, ...]
    rows: Tensor  # int64 [n]


class Blend(NamedTuple):
    values: Tensor  # floats [all frames, ...]
    lower: Tensor  # int64 [n]: the row before each place
    upper: Tensor  # int64 [n]: the row after it
    fraction: Tensor  # [n]: from 0 at `lower` to 1 at `upper`
    spherical: bool  # Whether the last axis holds quaternions.


def gather(job: Gather) -> Tensor:
    return job.values.index_select(0, job.rows)


def blend(job: Blend) -> Tensor:
    values, dtype = job.values, compute_dtype(job.values.dtype)
    a, b = values.index_select(0, job.lower).to(dtype), values.index_select(0, job.upper).to(dtype)
    t = job.fraction.to(dtype).reshape(-1, *[1] * (values.ndim - 1))
    return (_slerp(a, b, t) if job.spherical else torch.lerp(a, b, t)).to(values.dtype)


def _slerp(a: Tensor, b: Tensor, t: Tensor) -> Tensor:
    """Stored lengths are only near 1, so they are divided out, and blended linearly."""
    dot, square_a, square_b = ((p * q).sum(-1, keepdim=True) for p, q in ((a, b), (a, a), (b, b)))
    scale = (square_a * square_b).rsqrt()
    excess = dot.abs() * scale - 1
    # At small angles the sines' quotient is 0 / 0 and its derivatives cancel, but its series is exact.
    small = excess > -(torch.finfo(a.dtype).eps ** (1 / 3))
    angle = torch.acos(1 + excess.masked_fill(small, -0.5))
    sine = angle.sin()

    def weight(u: Tensor) -> Tensor:
        series = u + u * (u * u - 1) / 3 * excess * (1 + (u * u - 4) / 10 * excess)
        return torch.where(small, series, (u * angle).sin() / sine)

    s = 1 - t
    weight_a, weight_b = weight(s) * (s + t * square_b * scale), weight(t) * (t + s * square_a * scale)
    return torch.addcmul(weight_a * a, torch.where(dot < 0, -weight_b, weight_b), b)
