"""Powers of two on float vectors: single instructions with AVX-512, arithmetic on the bits elsewhere."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from trajops._runtime.cpu.target import HAS_AVX512, INT32, call_llvm, has_feature
from trajops._runtime.cpu.vector import VectorType, lanewise, llvm_function

_CURRENT_ROUNDING = INT32(4)
_NEAREST_WITHOUT_TRAPS = INT32(8)


def _has_instructions(vector: VectorType) -> bool:
    return HAS_AVX512 and vector.dtype.bitwidth * vector.lanes in (512, 1024)


def _avx512(builder: Any, vector: VectorType, name: str, *values: Any) -> Any:
    if vector.dtype.bitwidth * vector.lanes > 512:
        half, results = VectorType(vector.dtype, vector.lanes // 2), []
        for at in (0, half.lanes):
            picks = ir.VectorType(INT32, half.lanes)(list(range(at, at + half.lanes)))
            parts = [v if v.type == INT32 else builder.shuffle_vector(v, v, picks) for v in values]
            results.append(_avx512(builder, half, name, *parts))
        return builder.shuffle_vector(*results, ir.VectorType(INT32, vector.lanes)(list(range(vector.lanes))))
    name = f"llvm.x86.avx512.mask.{name}.{'ps' if vector.dtype.bitwidth == 32 else 'pd'}.512"
    all_lanes = ir.IntType(vector.lanes)(-1)
    return call_llvm(builder, name, values[0].type, *values, values[0], all_lanes, _CURRENT_ROUNDING)


def _layout(vector: VectorType) -> tuple[Any, int, int]:
    """The integer vector of the same bits, the mantissa's width and the exponent's bias."""
    info = np.finfo(str(vector.dtype))
    return ir.VectorType(ir.IntType(info.bits), vector.lanes), int(info.nmant), int(info.maxexp) - 1


@intrinsic
def fraction(typing: Any, x: Any) -> Any:
    """Finite x less the nearest integer, exactly: from -1/2 to 1/2."""

    def emit(builder: Any, vector: VectorType, value: Any) -> Any:
        if _has_instructions(vector):
            return _avx512(builder, vector, "reduce", value, _NEAREST_WITHOUT_TRAPS)
        return builder.fsub(value, llvm_function("rint")(builder, vector, value))

    return lanewise(emit, x)


@intrinsic
def nearest_whole(typing: Any, x: Any) -> Any:
    """x - fraction(x), whose work it shares."""

    def emit(builder: Any, vector: VectorType, value: Any) -> Any:
        if _has_instructions(vector):
            return builder.fsub(value, _avx512(builder, vector, "reduce", value, _NEAREST_WITHOUT_TRAPS))
        return llvm_function("rint")(builder, vector, value)

    return lanewise(emit, x)


@intrinsic
def exp2_fraction(typing: Any, x: Any) -> Any:
    """2**x for x from -1/2 to 1/2, to about one unit in the last place, and exactly 1 at 0."""

    def emit(builder: Any, vector: VectorType, value: Any) -> Any:
        *lower, highest = _exp2_coefficients(6 if vector.dtype.bitwidth == 32 else 11)
        result = ir.Constant(value.type, highest)
        for coefficient in reversed(lower):
            result = llvm_function("fmuladd")(
                builder, vector, result, value, ir.Constant(value.type, coefficient)
            )
        return result

    return lanewise(emit, x)


def _exp2_coefficients(degree: int) -> list[float]:
    """1 + x q(x), where q is the Taylor series of (2**x - 1) / x, shortened in the Chebyshev basis."""
    taylor = Polynomial([math.log(2) ** k / math.factorial(k) for k in range(1, 20)])
    shortened = taylor.convert(kind=Chebyshev, domain=[-0.5, 0.5]).truncate(degree)
    return [1.0, *map(float, shortened.convert(kind=Polynomial).coef)]


def _scale2(builder: Any, vector: VectorType, value: Any, power: Any) -> Any:
    if _has_instructions(vector):
        return _avx512(builder, vector, "scalef", value, power)
    bits, width, bias = _layout(vector)
    lowest = ir.Constant(value.type, float(-bias))
    power = builder.select(builder.fcmp_ordered(">", power, lowest), power, lowest)
    # Beside 2**width, the biased exponent lands in the lowest bits of the mantissa.
    biased = builder.bitcast(builder.fadd(power, ir.Constant(value.type, 2.0**width + bias)), bits)
    return builder.fmul(value, builder.bitcast(builder.shl(biased, ir.Constant(bits, width)), value.type))


@intrinsic
def scale2(typing: Any, x: Any, n: Any) -> Any:
    """x * 2**n, for whole n no greater than the largest exponent. It may be 0 where 2**n is denormal."""
    return lanewise(_scale2, x, n)


def _counts_in_bits(vector: VectorType) -> bool:
    return has_feature("avx2") and vector.dtype.bitwidth == 32 and vector.lanes == 8


@intrinsic
def exponent_unit(typing: Any, like: Any) -> Any:
    """What a doubling counts for in `rescaled`'s exponents, for a vector or a span: a constant.

    With AVX2 it is the lowest bit of a float32's exponent, which saves `rescaled` two instructions of five.
    """
    unit = 2.0**23 if _counts_in_bits(getattr(like, "vector", like)) else 1.0
    return types.float64(like), lambda context, *_: context.get_constant(types.float64, unit)


@intrinsic
def rescaled(typing: Any, x: Any, exponent: Any, larger: Any) -> Any:
    """The mantissa that positive x with `exponent` has with a `larger` one. An underflow is 0 or denormal."""

    def emit(builder: Any, vector: VectorType, value: Any, old: Any, new: Any) -> Any:
        if not _counts_in_bits(vector):
            return _scale2(builder, vector, value, builder.fsub(old, new))
        # Too large a step converts to 2**31. Taken from the upper 16 bits, any step stops at 0.
        step = call_llvm(builder, "llvm.x86.avx.cvtt.ps2dq.256", _layout(vector)[0], builder.fsub(new, old))
        halves = ir.VectorType(ir.IntType(16), 16)
        operands = builder.bitcast(value, halves), builder.bitcast(step, halves)
        return builder.bitcast(call_llvm(builder, "llvm.usub.sat.v16i16", halves, *operands), value.type)

    return lanewise(emit, x, exponent, larger)


@intrinsic
def exponent_of(typing: Any, x: Any) -> Any:
    """floor(log2(x)) of a positive normal x."""

    def emit(builder: Any, vector: VectorType, value: Any) -> Any:
        if _has_instructions(vector):
            return _avx512(builder, vector, "getexp", value)
        bits, width, bias = _layout(vector)
        biased = builder.lshr(builder.bitcast(value, bits), ir.Constant(bits, width))
        shifted = builder.or_(biased, ir.Constant(bits, (bias + width) << width))
        return builder.fsub(builder.bitcast(shifted, value.type), ir.Constant(value.type, 2.0**width + bias))

    return lanewise(emit, x)


@intrinsic
def mantissa_of(typing: Any, x: Any) -> Any:
    """x / 2**exponent_of(x), from 1 to 2, of a positive normal x."""

    def emit(builder: Any, vector: VectorType, value: Any) -> Any:
        if _has_instructions(vector):
            return _avx512(builder, vector, "getmant", value, INT32(0))
        bits, width, bias = _layout(vector)
        digits = builder.and_(builder.bitcast(value, bits), ir.Constant(bits, (1 << width) - 1))
        return builder.bitcast(builder.or_(digits, ir.Constant(bits, bias << width)), value.type)

    return lanewise(emit, x)
