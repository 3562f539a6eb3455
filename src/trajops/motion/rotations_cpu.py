"""Rotations for CPU kernels: a register of them at a time, with one vector for each component."""

import math
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.span import Span, lanes_of, load_first, store_first
from trajops._runtime.cpu.target import INT32, VECTOR_BYTES
from trajops._runtime.cpu.vector import (
    Vector,
    any_lane,
    fma,
    full_like,
    lanewise,
    llvm_function,
    maximum,
    minimum,
    select,
    sqrt,
)

Quaternions: TypeAlias = tuple[Vector, Vector, Vector, Vector]
Triples: TypeAlias = tuple[Vector, Vector, Vector]

_FIRST_TERMS = 3  # Of a series, before it is asked whether it has converged.


def fit_lanes(values: Tensor) -> bool:
    """Whether these are floats that the kernels take, with a whole quaternion or more in a register."""
    return values.dtype in (torch.float32, torch.float64) and 4 * values.itemsize <= VECTOR_BYTES


def tolerance_of(values: Tensor) -> float:
    """A series stops at a term below this."""
    return torch.finfo(values.dtype).eps / 4


@inline
def slerp(a: Quaternions, b: Quaternions, t: Vector, tolerance: float) -> Quaternions:
    """With no trigonometry: sin(s w) / sin(w) is a power series in cos(w) - 1 (Eberly 2011).

    Its first term is s, and term i is the one before it times (s^2 - i^2) / (i (2i + 1)) x (cos(w) - 1).
    The terms at least halve, and between neighbouring frames of a clip they vanish after three or four.
    Stored lengths are only near 1, so they are divided out, and blended linearly.
    """
    dot, square_a, square_b = _dot(a, b), _dot(a, a), _dot(b, b)
    # Lanes past the row's end hold zeros, and become NaN, which does not prolong the series.
    scale = 1 / sqrt(square_a * square_b)
    excess = minimum(1, abs(dot) * scale) - 1
    s = 1 - t
    weight_a = term_a = s
    weight_b = term_b = t
    i = 1
    while i <= _FIRST_TERMS or any_lane(term_a + term_b > tolerance):
        factor = excess * (1 / (i * (2 * i + 1)))
        term_a *= fma(s, s, -i * i) * factor
        term_b *= fma(t, t, -i * i) * factor
        weight_a, weight_b, i = weight_a + term_a, weight_b + term_b, i + 1
    weight_a *= fma(t, square_b * scale, s)
    weight_b *= fma(s, square_a * scale, t)
    weight_b = select(dot < 0, -weight_b, weight_b)
    return (
        fma(weight_a, a[0], weight_b * b[0]),
        fma(weight_a, a[1], weight_b * b[1]),
        fma(weight_a, a[2], weight_b * b[2]),
        fma(weight_a, a[3], weight_b * b[3]),
    )


@inline
def multiply(p: Quaternions, q: Quaternions) -> Quaternions:
    """The wxyz rotation q, followed by p."""
    return (
        p[0] * q[0] - fma(p[1], q[1], fma(p[2], q[2], p[3] * q[3])),
        fma(p[0], q[1], fma(p[1], q[0], p[2] * q[3])) - p[3] * q[2],
        fma(p[0], q[2], fma(p[2], q[0], p[3] * q[1])) - p[1] * q[3],
        fma(p[0], q[3], fma(p[3], q[0], p[1] * q[2])) - p[2] * q[1],
    )


@inline
def from_rotation_vectors(v: Triples, tolerance: float) -> Quaternions:
    """wxyz, of either sign: whole turns come off the angle, to keep the series of sine and cosine short."""
    half = sqrt(dot_triples(v, v)) * 0.5
    # The limits matter only where rounding has lost the angle, and there let the series end.
    reduced = minimum(2, maximum(-2, fma(nearest(half * (1 / math.pi)), -math.pi, half)))
    step = -reduced * reduced
    term = cosine = sinc = full_like(half, 1)
    i = 1
    while i <= _FIRST_TERMS or any_lane(abs(term) > tolerance):
        term *= step * (1 / (2 * i * (2 * i - 1)))
        cosine, sinc, i = cosine + term, fma(term, 1 / (2 * i + 1), sinc), i + 1
    scale = sinc * select(half > 1, reduced / half, 1) * 0.5
    return cosine, v[0] * scale, v[1] * scale, v[2] * scale


@inline
def to_rotation_vectors(q: Quaternions, tolerance: float) -> Triples:
    """Of wxyz quaternions of any length. Halving the angle twice makes the series of its arctangent short."""
    v = q[1], q[2], q[3]
    square, adjacent = dot_triples(v, v), abs(q[0])
    adjacent += sqrt(fma(adjacent, adjacent, square))
    adjacent += sqrt(fma(adjacent, adjacent, square))
    inverse = 1 / adjacent
    step = -square * inverse * inverse
    power = total = full_like(step, 1)
    i = 1
    while i <= _FIRST_TERMS or any_lane(abs(power) > tolerance):
        power *= step
        total, i = fma(power, 1 / (2 * i + 1), total), i + 1
    return scaled(v, select(q[0] < 0, -inverse, inverse) * total * 8)


@inline
def wrap(angles: Vector) -> Vector:
    """The same angles, from -π to π."""
    return fma(nearest(angles * (1 / math.tau)), -math.tau, angles)


@inline
def scaled(v: Triples, factor: Vector) -> Triples:
    return v[0] * factor, v[1] * factor, v[2] * factor


@inline
def dot_triples(a: Triples, b: Triples) -> Vector:
    return fma(a[0], b[0], fma(a[1], b[1], a[2] * b[2]))


@inline
def _dot(a: Quaternions, b: Quaternions) -> Vector:
    return fma(a[0], b[0], a[1] * b[1]) + fma(a[2], b[2], a[3] * b[3])


@inline
def to_wxyz(q: Quaternions, w_is_last: bool) -> Quaternions:
    return (q[3], q[0], q[1], q[2]) if w_is_last else q


@inline
def from_wxyz(q: Quaternions, w_is_last: bool) -> Quaternions:
    return (q[1], q[2], q[3], q[0]) if w_is_last else q


@intrinsic
def nearest(typing: Any, a: Any) -> Any:
    """The nearest whole numbers."""
    return lanewise(llvm_function("rint"), a)


@inline
def load_quaternions(source: Span, count: int) -> Quaternions:
    """Of the next `count` elements, as many as fill four registers. The lanes are not in memory's order."""
    n = lanes_of(source)
    first, second = load_first(source, 0, count), load_first(source, n, count - n)
    third, fourth = load_first(source, 2 * n, count - 2 * n), load_first(source, 3 * n, count - 3 * n)
    return _transpose_fours((first, second, third, fourth))


@inline
def store_quaternions(target: Span, quaternions: Quaternions, count: int) -> None:
    n, registers = lanes_of(target), _transpose_fours(quaternions)
    store_first(target, 0, registers[0], count)
    store_first(target, n, registers[1], count - n)
    store_first(target, 2 * n, registers[2], count - 2 * n)
    store_first(target, 3 * n, registers[3], count - 3 * n)


@inline
def load_triples(source: Span, count: int) -> Triples:
    """As `load_quaternions`, for triples in three registers. The lanes are in the same order."""
    n = lanes_of(source)
    first, second = load_first(source, 0, count), load_first(source, n, count - n)
    return _split_threes((first, second, load_first(source, 2 * n, count - 2 * n)))


@inline
def store_triples(target: Span, triples: Triples, count: int) -> None:
    n, registers = lanes_of(target), _join_threes(triples)
    store_first(target, 0, registers[0], count)
    store_first(target, n, registers[1], count - n)
    store_first(target, 2 * n, registers[2], count - 2 * n)


@intrinsic
def _transpose_fours(typing: Any, vectors: Any) -> Any:
    """Transposes each 4 x 4 block of four vectors: whole quaternions to a vector a component, and back."""
    lanes = vectors.dtype.lanes

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, values[0])
        zips = [[i % 2 * lanes + i // 4 * 4 + half + i % 4 // 2 for i in range(lanes)] for half in (0, 2)]
        for _ in range(2):
            rows = [_shuffle(builder, rows[i], rows[i + 2], way) for i in range(2) for way in zips]
        return context.make_tuple(builder, vectors, rows)

    return vectors(vectors), build


@intrinsic
def _split_threes(typing: Any, vectors: Any) -> Any:
    return _rearranged(vectors, _places_of_triples(vectors.dtype.lanes))


@intrinsic
def _join_threes(typing: Any, vectors: Any) -> Any:
    places = _places_of_triples(vectors.dtype.lanes)
    return _rearranged(vectors, sorted(range(len(places)), key=places.__getitem__))


def _places_of_triples(lanes: int) -> list[int]:
    """Where each lane of each component lies in memory, for the order that `_transpose_fours` gives."""
    return [3 * (lane % 4 * (lanes // 4) + lane // 4) + axis for axis in range(3) for lane in range(lanes)]


def _rearranged(vectors: Any, places: list[int]) -> Any:
    """The intrinsic that picks these places from three vectors laid end to end, in two shuffles a result."""
    lanes = vectors.dtype.lanes

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second, third = cgutils.unpack_tuple(builder, values[0])
        results = []
        for wanted in (places[start : start + lanes] for start in range(0, 3 * lanes, lanes)):
            early = _shuffle(builder, first, second, [place % (2 * lanes) for place in wanted])
            late = [lane if place < 2 * lanes else place - lanes for lane, place in enumerate(wanted)]
            results.append(_shuffle(builder, early, third, late))
        return context.make_tuple(builder, vectors, results)

    return vectors(vectors), build


def _shuffle(builder: Any, a: Any, b: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT32, len(places)), places))
