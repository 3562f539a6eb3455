"""Arithmetic for kernels on real or complex numbers. A number is a tuple of its one or two parts."""

import triton
import triton.language as tl


@triton.jit
def load(at: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr) -> tuple:
    number = ()  # type: tuple
    for part in tl.static_range(PARTS):
        number += (tl.load(at + part, mask, 0.0),)
    return number


@triton.jit
def store(at: tl.tensor, number: tl.tuple, mask: tl.tensor) -> None:
    for part in tl.static_range(len(number)):
        tl.store(at + part, number[part], mask)


@triton.jit
def zeros(like: tl.tensor, dtype: tl.constexpr, PARTS: tl.constexpr) -> tuple:
    zero = tl.full(like.shape, 0, dtype)
    return (zero,) if PARTS == 1 else (zero, zero)


@triton.jit
def cast(a: tl.tuple, dtype: tl.constexpr) -> tuple:
    return (a[0].to(dtype),) if len(a) == 1 else (a[0].to(dtype), a[1].to(dtype))


@triton.jit
def conjugate(a: tl.tuple) -> tuple:
    return a if len(a) == 1 else (a[0], -a[1])


@triton.jit
def plus(a: tl.tuple, b: tl.tuple) -> tuple:
    return (a[0] + b[0],) if len(a) == 1 else (a[0] + b[0], a[1] + b[1])


@triton.jit
def times(a: tl.tuple, b: tl.tuple) -> tuple:
    return (a[0] * b[0],) if len(a) == 1 else (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])


@triton.jit
def where(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tuple:
    real = tl.where(condition, a[0], b[0])
    return (real,) if len(a) == 1 else (real, tl.where(condition, a[1], b[1]))


@triton.jit
def gather(a: tl.tuple, index: tl.tensor) -> tuple:
    real = tl.gather(a[0], index, 0)
    return (real,) if len(a) == 1 else (real, tl.gather(a[1], index, 0))
