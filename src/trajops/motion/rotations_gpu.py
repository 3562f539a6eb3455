"""Rotations for GPU kernels: a tuple of tiles, one for each component.

Angles come from short series. Triton's interpreter has no arctangent, and the GPU's sine needs a stack frame.
"""

import math

import triton
import triton.language as tl

_TAU = tl.constexpr(math.tau)


@triton.jit
def load_vectors(at: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The `SIZE` numbers that begin at each address, as four tiles of float32 or float64."""
    at, mask = _spread(at, mask, SIZE)
    vectors = widened(tl.load(at, mask, 0))
    even, odd = tl.split(tl.reshape(vectors, vectors.shape[:-1] + [2, 2]))  # noqa: RUF005
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def store_vectors(at: tl.tensor, v: tl.tuple, mask: tl.tensor, SIZE: tl.constexpr) -> None:
    at, mask = _spread(at, mask, SIZE)
    tl.store(at, tl.reshape(tl.join(tl.join(v[0], v[2]), tl.join(v[1], v[SIZE - 1])), at.shape), mask)


@triton.jit
def _spread(at: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """With the components as an axis of their own, neighbouring threads touch neighbouring addresses."""
    component = tl.arange(0, 4)
    return tl.expand_dims(at, -1) + component, tl.expand_dims(mask, -1) & (component < SIZE)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def slerp(a: tl.tuple, b: tl.tuple, t: tl.tensor) -> tl.tuple:
    """Along the shorter arc, in either order. Lengths are divided out, and blended linearly."""
    product, square_a, square_b = dot(a, b, 4), dot(a, a, 4), dot(b, b, 4)
    scale = 1 / tl.sqrt(square_a * square_b)
    cosine = tl.abs(product) * scale
    sine_squared = (1 - cosine) * (1 + cosine)
    ratio = _angle_over_sine(sine_squared, cosine)
    angle_squared, s = sine_squared * ratio * ratio, 1 - t
    # At a stored frame the weight is 1 exactly, which the rounded series would miss.
    weight_a = tl.where(t == 0, 1, s * _sinc(s * s * angle_squared) * ratio * (s + t * square_b * scale))
    weight_b = t * _sinc(t * t * angle_squared) * ratio * (t + s * square_a * scale)
    weight_b = tl.where(product < 0, -weight_b, weight_b)
    return (
        weight_a * a[0] + weight_b * b[0],
        weight_a * a[1] + weight_b * b[1],
        weight_a * a[2] + weight_b * b[2],
        weight_a * a[3] + weight_b * b[3],
    )


@triton.jit
def from_rotation_vectors(v: tl.tuple) -> tl.tuple:
    """xyzw, of either sign: whole turns come off the angle, to keep the series short."""
    angle = tl.sqrt(dot(v, v, 3))
    reduced = wrap(angle)
    half_squared = reduced * reduced * 0.25
    scale = _sinc(half_squared) * tl.where(angle > 1, reduced / angle, 1) * 0.5
    quarter = _sinc(half_squared * 0.25)
    return v[0] * scale, v[1] * scale, v[2] * scale, 1 - half_squared * 0.5 * quarter * quarter


@triton.jit
def to_rotation_vectors(q: tl.tuple) -> tl.tuple:
    """Of xyzw quaternions. The angle is at most π."""
    scale = _angle_over_sine(dot(q, q, 3), tl.abs(q[3])) * tl.where(q[3] < 0, -2, 2)
    return q[0] * scale, q[1] * scale, q[2] * scale


@triton.jit
def dot(a: tl.tuple, b: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    total = a[0] * b[0]
    for i in tl.static_range(1, SIZE):
        total += a[i] * b[i]
    return total


@triton.jit
def wrap(angles: tl.tensor) -> tl.tensor:
    """The same angles, from -π to π."""
    return angles - nearest(angles * (1 / _TAU)) * _TAU


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest whole numbers. A tie goes to the even one, as in torch."""
    below = tl.floor(x)
    odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & odd), below + 1, below)


@triton.jit
def _sinc(square: tl.tensor) -> tl.tensor:
    """sin(x) / x from the square of x, for x up to π / 2."""
    total = tl.full(square.shape, 1, square.dtype)
    for i in tl.static_range(10 if square.dtype == tl.float64 else 6, 0, -1):
        total = 1 - square * total * (1 / (2 * i * (2 * i + 1)))
    return total


@triton.jit
def _angle_over_sine(sine_squared: tl.tensor, cosine: tl.tensor) -> tl.tensor:
    """atan2(sine, cosine) / sine, for a cosine >= 0. Halving the angle twice makes its series short."""
    cosine += tl.sqrt(cosine * cosine + sine_squared)
    inverse = 1 / (cosine + tl.sqrt(cosine * cosine + sine_squared))
    tangent_squared, total = sine_squared * inverse * inverse, tl.zeros_like(inverse)
    for i in tl.static_range(19 if cosine.dtype == tl.float64 else 8, -1, -1):
        total = 1 / (2 * i + 1) - tangent_squared * total
    return 4 * inverse * total
