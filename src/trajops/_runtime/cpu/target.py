"""The processors that kernels are compiled for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.numba_internals import TARGET

_TRIPLE, _, _FEATURES = TARGET


def has_feature(name: str) -> bool:
    return f"+{name}" in _FEATURES.split(",")


IS_X86 = _TRIPLE.startswith("x86_64")
HAS_AVX512 = has_feature("avx512f") and has_feature("avx512dq")
VECTOR_BYTES = 64 if HAS_AVX512 else 32 if has_feature("avx") else 16
VECTOR_REGISTERS = 16 if IS_X86 and not HAS_AVX512 else 32

INT32, INT64 = ir.IntType(32), ir.IntType(64)

_FLUSH_BITS = 0x8040  # Flush-to-zero and denormals-are-zero, in MXCSR.


def call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def keep_in_order(typing: Any) -> Any:
    """No instruction, but the compiler moves no load or store across it."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
        return context.get_dummy_value()

    return types.none(), build


def _access_float_mode(builder: Any, instruction: str, mode: Any) -> Any:
    slot = cgutils.alloca_once_value(builder, mode)
    if IS_X86:
        address = builder.bitcast(slot, cgutils.voidptr_t)
        call_llvm(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), address)
    return builder.load(slot)


@intrinsic
def flush_denormals(typing: Any) -> Any:
    """Have this thread treat denormals as zero, as they stall x86. Returns the mode to restore."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        mode = _access_float_mode(builder, "stmxcsr", INT32(0))
        _access_float_mode(builder, "ldmxcsr", builder.or_(mode, INT32(_FLUSH_BITS)))
        return mode

    return types.int32(), build


@intrinsic
def restore_denormals(typing: Any, mode: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _access_float_mode(builder, "ldmxcsr", values[0])
        return context.get_dummy_value()

    return types.none(types.int32), build
