"""Helpers of loops that take a span one vector at a time."""

import numpy as np

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.span import (
    Span,
    lanes_of,
    load,
    load_beside,
    load_first,
    reinterpret,
    splat,
    store,
    store_first,
)
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.cpu.vector import Vector

WIDE_LANES = VECTOR_BYTES // 4


@inline
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@inline
def load_upto(source: Span, index: int, end: int) -> Vector:
    """A vector from a row that ends at `end`. Masked moves are slow on some processors, so only tails pay."""
    return load(source, index) if index + lanes_of(source) <= end else load_first(source, index, end - index)


@inline
def load_wide(source: Span, index: int) -> Vector:
    """`WIDE_LANES` elements. As float64 they take two registers, whose work overlaps."""
    return load_beside(source, index, reinterpret(source, np.float32))


@inline
def store_upto(target: Span, index: int, end: int, vector: Vector) -> None:
    if index + lanes_of(target) <= end:
        store(target, index, vector)
    else:
        store_first(target, index, vector, end - index)


@routine
def copy_elements(target: Span, source: Span, count: int) -> None:
    for i in range(0, count, lanes_of(source)):
        store_upto(target, i, count, load_upto(source, i, count))


@inline
def fill_vectors(target: Span, size: int, value: float) -> None:
    """`size` is in whole vectors."""
    for at in range(0, size, lanes_of(target)):
        store(target, at, splat(target, value))


@routine
def clear_elements(target: Span, count: int) -> None:
    for i in range(0, count, lanes_of(target)):
        store_upto(target, i, count, splat(target, 0.0))
