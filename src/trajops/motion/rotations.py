"""Rotations as wxyz quaternions `[..., 4]`, in torch ops that broadcast, compile and differentiate."""

import math

import torch
from torch import Tensor


def to_wxyz(q: Tensor, order: str) -> Tensor:
    return q if order == "wxyz" else q.roll(1, -1)


def from_wxyz(q: Tensor, order: str) -> Tensor:
    return q if order == "wxyz" else q.roll(-1, -1)


def normalise(q: Tensor) -> Tensor:
    return q * q.square().sum(-1, keepdim=True).rsqrt()


def conjugate(q: Tensor) -> Tensor:
    """The inverse rotation."""
    return torch.cat([q[..., :1], -q[..., 1:]], -1)


def multiply(p: Tensor, q: Tensor) -> Tensor:
    """The rotation q, followed by p."""
    (pw, px, py, pz), (qw, qx, qy, qz) = p.unbind(-1), q.unbind(-1)
    product = (
        pw * qw - px * qx - py * qy - pz * qz,
        pw * qx + px * qw + py * qz - pz * qy,
        pw * qy - px * qz + py * qw + pz * qx,
        pw * qz + px * qy - py * qx + pz * qw,
    )
    return torch.stack(product, -1)


def rotate(q: Tensor, v: Tensor) -> Tensor:
    """The vectors `[..., 3]`, turned by unit quaternions with as many axes."""
    twice = 2 * torch.linalg.cross(q[..., 1:], v)
    return v + q[..., :1] * twice + torch.linalg.cross(q[..., 1:], twice)


def from_rotation_vector(v: Tensor) -> Tensor:
    square = v.square().sum(-1, keepdim=True)
    small = square < _series_limit(v)
    half = square.masked_fill(small, 1).sqrt() / 2
    w = torch.where(small, 1 - square / 8 * (1 - square / 48), half.cos())
    scale = torch.where(small, 1 - square / 24 * (1 - square / 80), half.sin() / half) / 2
    return torch.cat([w, v * scale], -1)


def to_rotation_vector(q: Tensor) -> Tensor:
    """The axis times an angle of at most π. The quaternions may have any length."""
    q = torch.where(q[..., :1] < 0, -q, q)
    w, v = q[..., :1], q[..., 1:]
    square = v.square().sum(-1, keepdim=True)
    small = square < _series_limit(q) * w * w
    sine, cosine = square.masked_fill(small, 1).sqrt(), w.masked_fill(~small, 1)
    tangent2 = square / (cosine * cosine)
    series = (1 - tangent2 * (1 / 3 - tangent2 / 5)) / cosine
    return 2 * v * torch.where(small, series, torch.atan2(sine, w) / sine)


def slerp(a: Tensor, b: Tensor, t: Tensor) -> Tensor:
    """Along the shorter arc, in either order. Lengths are divided out, and blended linearly."""
    dot, square_a, square_b = ((p * q).sum(-1, keepdim=True) for p, q in ((a, b), (a, a), (b, b)))
    scale = (square_a * square_b).rsqrt()
    excess = dot.abs() * scale - 1
    small = excess > -_series_limit(a)
    angle = torch.acos(1 + excess.masked_fill(small, -0.5))
    sine = angle.sin()

    def weight(u: Tensor) -> Tensor:
        series = u + u * (u * u - 1) / 3 * excess * (1 + (u * u - 4) / 10 * excess)
        return torch.where(small, series, (u * angle).sin() / sine)

    s = 1 - t
    weight_a, weight_b = weight(s) * (s + t * square_b * scale), weight(t) * (t + s * square_a * scale)
    return torch.addcmul(weight_a * a, torch.where(dot < 0, -weight_b, weight_b), b)


def wrap(angles: Tensor) -> Tensor:
    """The same angles, from -π to π."""
    return angles - math.tau * (angles.detach() / math.tau).round()


def _series_limit(like: Tensor) -> float:
    """Below this squared angle, three terms of a series are exact, where the closed form nears 0 / 0."""
    return torch.finfo(like.dtype).eps ** (1 / 3)
