"""Vectors along a sequence: flags as masks, and moves between lanes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from trajops._runtime.cpu.span import lane_mask, vector_address
from trajops._runtime.cpu.target import INT32, INT64, call_llvm
from trajops._runtime.cpu.vector import VectorType, as_vector


@intrinsic
def load_flags(typing: Any, source: Any, index: Any, like: Any, count: Any) -> Any:
    """At most `count` bools, as a mask for vectors of the span `like`. The other lanes are false."""
    flags = VectorType(types.uint8, like.vector.lanes)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, mask = lane_mask(context, builder, values[3], flags.lanes)
        pointer = vector_address(context, builder, signature, values, flags, count)
        zero = ir.Constant(context.get_value_type(flags), None)
        loaded = call_llvm(
            builder, f"llvm.masked.load.{flags.suffix}.p0", zero.type, pointer, INT32(1), mask, zero
        )
        return builder.icmp_unsigned("!=", loaded, zero)

    return flags.mask(source, types.int64, like, types.int64), build


@intrinsic
def lanes_below(typing: Any, like: Any, count: Any) -> Any:
    """The mask of the first `count` lanes of a vector like this one."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return lane_mask(context, builder, values[1], like.lanes)[1]

    return like.mask(like, types.int64), build


@intrinsic(prefer_literal=True)
def ahead(typing: Any, vector: Any, by: Any, beyond: Any) -> Any:
    """Lane i + `by`, a literal, in each lane i. Past the last lane comes `beyond`, a number or a vector."""
    if not isinstance(by, types.IntegerLiteral):
        return None
    first = min(by.literal_value, vector.lanes)
    picks = ir.Constant(ir.VectorType(INT32, vector.lanes), list(range(first, first + vector.lanes)))

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.shuffle_vector(
            values[0], as_vector(context, builder, values[2], beyond, vector), picks
        )

    return vector(vector, by, beyond), build


@intrinsic
def behind(typing: Any, vector: Any, before: Any) -> Any:
    """Lane i - 1 in each lane i, and the number `before` in the first."""
    picks = ir.Constant(
        ir.VectorType(INT32, vector.lanes), list(range(vector.lanes - 1, 2 * vector.lanes - 1))
    )

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.shuffle_vector(
            as_vector(context, builder, values[1], before, vector), values[0], picks
        )

    return vector(vector, before), build


@intrinsic
def reversed_lanes(typing: Any, vector: Any) -> Any:
    picks = ir.Constant(ir.VectorType(INT32, vector.lanes), list(range(vector.lanes))[::-1])
    return vector(vector), lambda _, builder, __, values: builder.shuffle_vector(values[0], values[0], picks)


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """The sum of a float vector's lanes, by halves."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = values[0]
        while (half := total.type.count // 2) > 0:
            low, high = (ir.VectorType(INT32, half)(list(range(at, at + half))) for at in (0, half))
            total = builder.fadd(*(builder.shuffle_vector(total, total, picks) for picks in (low, high)))
        return builder.extract_element(total, INT32(0))

    return vector.dtype(vector), build


@intrinsic
def first_lane(typing: Any, vector: Any) -> Any:
    return vector.dtype(vector), lambda _, builder, __, values: builder.extract_element(values[0], INT32(0))


@intrinsic
def mask_bits(typing: Any, mask: Any) -> Any:
    """An integer whose bit i is lane i."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), INT64)

    return types.int64(mask), build
