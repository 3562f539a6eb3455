"""The CPU body of interpolation: gathers and blends in one pass, a register of quaternions at a time."""

from typing import Any, NamedTuple, TypeAlias

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.moves import prefetch
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span, lanes_of, load_first, splat, store_first
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.cpu.vector import Vector, any_lane, fma, minimum, select, sqrt
from trajops._runtime.memory import empty
from trajops._runtime.threads import Team, team_for
from trajops.motion.library import _torch

Quaternions: TypeAlias = tuple[Vector, Vector, Vector, Vector]  # One vector for each component.

_ROWS_PER_TASK = 256
_ROWS_AHEAD, _PREFETCHED_REGISTERS = 4, 32
_FIRST_TERMS = 3


class _Arguments(NamedTuple):
    """A `Blend` as its kernel takes it."""

    values: Span
    lower: Span
    upper: Span
    fraction: Span
    result: Span
    rows: int  # Of the result.
    width: int  # The elements of a row.
    tolerance: float  # The slerp's series stops at a term below this. It is 0 for a linear blend.


def blend(job: _torch.Blend) -> Tensor:
    values, pointers = job.values, Pointers()
    if values.dtype not in (torch.float32, torch.float64) or 4 * values.itemsize > VECTOR_BYTES:
        return _torch.blend(job)
    if job.kind not in ("plain", "wxyz", "xyzw") or job.shift is not None:
        return _torch.blend(job)
    result = empty((len(job.lower), *values.shape[1:]), values.dtype)
    arguments = _Arguments(
        values=pointers.to(values),
        lower=pointers.to(job.lower),
        upper=pointers.to(job.upper),
        fraction=pointers.to(job.fraction),
        result=pointers.to(result),
        rows=len(result),
        width=values.shape[1:].numel(),
        tolerance=torch.finfo(values.dtype).eps / 4 if job.kind != "plain" else 0.0,
    )
    _blend(team_for(result.numel() * 5e-4), arguments)
    return result


@kernel
def _blend(team: Team, arguments: _Arguments) -> None:
    parallel_for(team, _blend_rows, -(-arguments.rows // _ROWS_PER_TASK), (spans(arguments),))


@routine
def _blend_rows(task: int, worker: int, job: _Arguments) -> None:
    values, lower, rows, width, lanes = job.values, job.lower, job.rows, job.width, lanes_of(job.values)
    for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, rows)):
        before, after = values + lower[row] * width, values + job.upper[row] * width
        target, t = job.result + row * width, splat(values, job.fraction[row])
        upcoming = values + lower[min(row + _ROWS_AHEAD, rows - 1)] * width
        for i in range(0, min(2 * width, _PREFETCHED_REGISTERS * lanes), lanes):
            prefetch(upcoming + i)
        if job.tolerance:
            for i in range(0, width, 4 * lanes):
                a, b = _load_quaternions(before + i, width - i), _load_quaternions(after + i, width - i)
                _store_quaternions(target + i, _slerp(a, b, t, job.tolerance), width - i)
        else:
            for i in range(0, width, lanes):
                start, end = load_first(before, i, width - i), load_first(after, i, width - i)
                store_first(target, i, fma(t, end - start, start), width - i)


@inline
def _slerp(a: Quaternions, b: Quaternions, t: Vector, tolerance: float) -> Quaternions:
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
def _dot(a: Quaternions, b: Quaternions) -> Vector:
    return fma(a[0], b[0], a[1] * b[1]) + fma(a[2], b[2], a[3] * b[3])


@inline
def _load_quaternions(source: Span, count: int) -> Quaternions:
    n = lanes_of(source)
    first, second = load_first(source, 0, count), load_first(source, n, count - n)
    third, fourth = load_first(source, 2 * n, count - 2 * n), load_first(source, 3 * n, count - 3 * n)
    return _transpose_fours((first, second, third, fourth))


@inline
def _store_quaternions(target: Span, quaternions: Quaternions, count: int) -> None:
    n, registers = lanes_of(target), _transpose_fours(quaternions)
    store_first(target, 0, registers[0], count)
    store_first(target, n, registers[1], count - n)
    store_first(target, 2 * n, registers[2], count - 2 * n)
    store_first(target, 3 * n, registers[3], count - 3 * n)


@intrinsic
def _transpose_fours(typing: Any, vectors: Any) -> Any:
    """Transposes each 4 x 4 block of four vectors: whole quaternions to a vector a component, and back."""
    lanes = vectors.dtype.lanes

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, values[0])
        order = ir.VectorType(ir.IntType(32), lanes)
        zips = [
            ir.Constant(order, [i % 2 * lanes + i // 4 * 4 + half + i % 4 // 2 for i in range(lanes)])
            for half in (0, 2)
        ]
        for _ in range(2):
            rows = [builder.shuffle_vector(rows[i], rows[i + 2], way) for i in range(2) for way in zips]
        return context.make_tuple(builder, vectors, rows)

    return vectors(vectors), build
