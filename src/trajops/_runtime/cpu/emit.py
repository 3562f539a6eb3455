"""Intrinsics built from other intrinsics, for code whose length depends on the processor or on a tuple."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.span import load, splat, store
from trajops._runtime.cpu.target import INT32, INT64
from trajops._runtime.cpu.vector import fma


def _call(context: Any, builder: Any, function: Any, argument_types: tuple[Any, ...], *values: Any) -> Any:
    callee = context.typing_context.resolve_value_type(function)
    signature = callee.get_call_type(context.typing_context, argument_types, {})
    return context.get_function(callee, signature)(builder, values)


class Emitter:
    """Calls to the runtime's own operations from an intrinsic, so that their bounds checks apply."""

    def __init__(self, context: Any, builder: Any, span: Any) -> None:
        self.context, self.builder, self.span, self.vector = context, builder, span, span.vector

    def index(self, row: Any, stride: Any, offset: Any = 0) -> Any:
        row, stride, offset = (INT64(n) if isinstance(n, int) else n for n in (row, stride, offset))
        return self.builder.add(self.builder.mul(row, stride), offset)

    def load(self, source: Any, index: Any) -> Any:
        return _call(self.context, self.builder, load, (self.span, types.int64), source, index)

    def store(self, target: Any, index: Any, vector: Any) -> None:
        _call(self.context, self.builder, store, (self.span, types.int64, self.vector), target, index, vector)

    def broadcast(self, source: Any, index: Any) -> Any:
        element = _call(self.context, self.builder, operator.getitem, (self.span, types.int64), source, index)
        return _call(self.context, self.builder, splat, (self.span, self.span.dtype), source, element)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return _call(self.context, self.builder, fma, (self.vector,) * 3, a, b, c)


@intrinsic
def transpose_square(typing: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Transpose a square of one vector a side: log2(lanes) perfect shuffles of its rows."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit, lanes = Emitter(context, builder, source), source.vector.lanes
        half, indices = lanes // 2, ir.VectorType(INT32, lanes)
        zips = [indices([first + i // 2 + i % 2 * lanes for i in range(lanes)]) for first in (0, half)]
        rows = [emit.load(values[2], emit.index(i, values[3])) for i in range(lanes)]
        for _ in range(lanes.bit_length() - 1):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], way) for i in range(half) for way in zips]
        for i, row in enumerate(rows):
            emit.store(values[0], emit.index(i, values[1]), row)
        return context.get_dummy_value()

    return types.none(target, types.int64, source, types.int64), build


def only_with(field: str) -> Callable[[Any], Any]:
    """Leave a function that returns nothing out of the kernels in which its first argument's `field` is None.

    A call then compiles only the code that it needs.
    """

    def decorate(function: Any) -> Any:
        @intrinsic
        def call_if_present(typing: Any, first: Any, *others: Any) -> Any:
            others = tuple(map(types.unliteral, others))
            present = first[first.fields.index(field)] != types.none

            def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                if present:
                    rest = cgutils.unpack_tuple(builder, values[1])
                    _call(context, builder, function, (first, *others), values[0], *rest)
                return context.get_dummy_value()

            return types.none(first, types.StarArgTuple.from_types(others)), build

        return call_if_present

    return decorate
