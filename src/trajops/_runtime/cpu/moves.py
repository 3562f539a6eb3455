"""Copies between spans of bytes, for kernels that move data of any dtype without reading it."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.span import Span, SpanType, check_access, span_at
from trajops._runtime.cpu.target import INT32, INT64, IS_X86, call_llvm
from trajops._runtime.memory import CACHE_LINE

INTERLEAVE_WIDTH = 16  # The chunks that `interleave` takes from each source.

_BYTES = SpanType(types.uint8)


@inline
def bytes_at(address: int, size: int) -> Span:
    return span_at(address, size, np.uint8)


def _block(context: Any, builder: Any, source: Any, size: int, offset: Any = None) -> Any:
    """A pointer to `size` bytes of a span, as one vector."""
    pointer = builder.gep(builder.extract_value(source, 0), [INT64(0) if offset is None else offset])
    check_access(context, builder, source, pointer, INT64(size))
    return builder.bitcast(pointer, ir.VectorType(ir.IntType(8), size).as_pointer())


@intrinsic(prefer_literal=True)
def _move(typing: Any, target: Any, source: Any, size: Any) -> Any:
    if not isinstance(size, types.IntegerLiteral):
        return None

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = builder.load(_block(context, builder, values[1], size.literal_value), align=1)
        builder.store(block, _block(context, builder, values[0], size.literal_value), align=1)
        return context.get_dummy_value()

    return types.none(_BYTES, _BYTES, size), build


@inline
def copy(target: Span, source: Span, size: int) -> None:
    """`memcpy` without the call. The last move overlaps the one before it, so none is partial."""
    if size >= 64:
        done = 0
        while done < size - 64:
            _move(target + done, source + done, 64)
            done += 64
        _move(target + (size - 64), source + (size - 64), 64)
    elif size >= 32:
        _move(target, source, 32)
        _move(target + (size - 32), source + (size - 32), 32)
    elif size >= 16:
        _move(target, source, 16)
        _move(target + (size - 16), source + (size - 16), 16)
    elif size >= 8:
        _move(target, source, 8)
        _move(target + (size - 8), source + (size - 8), 8)
    elif size >= 4:
        _move(target, source, 4)
        _move(target + (size - 4), source + (size - 4), 4)
    elif size:
        target[0], target[size // 2], target[size - 1] = source[0], source[size // 2], source[size - 1]


@intrinsic
def _stream_line(typing: Any, target: Any, source: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        line = builder.load(_block(context, builder, values[1], CACHE_LINE), align=1)
        store = builder.store(line, _block(context, builder, values[0], CACHE_LINE), align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
        return context.get_dummy_value()

    return types.none(_BYTES, _BYTES), build


@intrinsic
def _to_next_line(typing: Any, source: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.ptrtoint(builder.extract_value(values[0], 0), INT64)
        return builder.and_(builder.neg(address), INT64(CACHE_LINE - 1))

    return types.int64(_BYTES), build


@inline
def stream(target: Span, source: Span, size: int) -> None:
    """`copy` past the cache, which saves reading the lines that it overwrites. End with `finish_streams`."""
    done = min(_to_next_line(target), size)
    copy(target, source, done)
    while done + CACHE_LINE <= size:
        _stream_line(target + done, source + done)
        done += CACHE_LINE
    copy(target + done, source + done, size - done)


@intrinsic
def finish_streams(typing: Any) -> Any:
    """Make what this thread has streamed visible to the others."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse.sfence", ir.VoidType())
        else:
            builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), build


@intrinsic
def prefetch(typing: Any, source: Any) -> Any:
    """Start to fetch the line that the span begins in. Any address is safe."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.bitcast(builder.extract_value(values[0], 0), cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))
        return context.get_dummy_value()

    return types.none(source), build


@intrinsic
def interleave(typing: Any, target: Any, source: Any, stride: Any, sources: Any, chunk: Any) -> Any:
    """Interleave `INTERLEAVE_WIDTH` chunks from each of several sources, which lie `stride` bytes apart.

    The shuffles are compiled in: the lengths of the tuples `sources` and `chunk` give the number of sources
    and the bytes in a chunk. Up to a `CACHE_LINE` past each source's chunks is read, and not used.
    """
    count, size = len(sources), len(chunk)
    # For each byte of the result: its source, and its place there.
    order = [(k, i * size + j) for i in range(INTERLEAVE_WIDTH) for k in range(count) for j in range(size)]
    width = 16  # The bytes that one instruction can reorder freely.

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for block in range(0, len(order), width):
            begin = min(block, len(order) - width)
            wanted = order[begin : begin + width]
            interleaved = ir.Constant(ir.VectorType(ir.IntType(8), width), None)
            for k in sorted({k for k, _ in wanted}):
                first = min(place for source, place in wanted if source == k)
                offset = builder.add(builder.mul(values[2], INT64(k)), INT64(first))
                part = builder.load(_block(context, builder, values[1], width, offset), align=1)
                picks = [
                    width + place - first if source == k else i for i, (source, place) in enumerate(wanted)
                ]
                interleaved = builder.shuffle_vector(
                    interleaved, part, ir.Constant(ir.VectorType(INT32, width), picks)
                )
            builder.store(interleaved, _block(context, builder, values[0], width, INT64(begin)), align=1)
        return context.get_dummy_value()

    return types.none(_BYTES, _BYTES, types.int64, sources, chunk), build
