"""Hands a job to a CPU kernel.

A kernel's operands are one NamedTuple. A body fills it with tensors and calls `launch`, and the kernel gets
it back from `unpack` with a span in place of each. A field's annotation says what its span holds.

Tensors go by address, as `Tensor.numpy` would forbid resizing them for good, which FSDP does to parameters.
And all goes in one plain tuple, whose type Numba finds several times as fast as that of a named one.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeAlias, get_type_hints

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.span import (
    Span,
    SpanType,
    itemsize_of,
    make_array_span,
    make_span,
    part,
    reinterpret,
    span_type_of,
)
from trajops._runtime.memory import CACHE_LINE, scratch_at
from trajops._runtime.threads import INTERRUPTIBLE_FROM, Threads, run_interruptibly, threads_for

# A tensor is copied if it is not contiguous or has another dtype, so a result must be allocated as it is
# annotated. None gives an empty span.
Values: TypeAlias = Annotated[Any, "values"]  # Of the launch's dtype.
Doubles: TypeAlias = Annotated[Any, torch.float64]
Indices: TypeAlias = Annotated[Any, torch.int64]
Flags: TypeAlias = Annotated[Any, torch.bool]  # The span holds bytes of 0 and 1.
Typed: TypeAlias = Annotated[Any, "typed"]  # Of its own dtype, for which the kernel is compiled again.
Bytes: TypeAlias = Annotated[Any, "bytes"]  # A tensor of any dtype.
Scratch: TypeAlias = Annotated[Any, "scratch"]  # The body gives a number of bytes. They are uninitialised.

_ZEROS = {
    torch.float32: np.float32(0),
    torch.float64: np.float64(0),
    torch.complex64: np.complex64(0),
    torch.complex128: np.complex128(0),
    torch.int64: np.int64(0),
    torch.bool: np.uint8(0),
}
_ELEMENTS = {torch.float64: types.float64, torch.int64: types.int64}


@cache
def _kinds_of(operands: Any) -> tuple[Any, ...]:
    """For each field its annotation's tag, or None for a number, a plain tuple or an array."""
    hints = get_type_hints(operands, include_extras=True).values()
    return tuple(getattr(hint, "__metadata__", [None])[0] for hint in hints)


def launch(
    kernel: Callable[..., Any],
    operands: Any,
    dtype: torch.dtype = torch.bool,
    microseconds: float = 0,
    threads: Threads | None = None,
    rest: tuple = (),
) -> Any:
    """Run `kernel`, with any `rest` as further arguments, and return its result.

    `microseconds` is roughly what one thread would take. It decides on the threads, unless the body has
    already needed its `threads`, and on whether Ctrl-C can stop the work.
    """
    given, kept = [_ZEROS[dtype]], []
    for value, kind in zip(operands, _kinds_of(operands.__class__), strict=True):
        if kind is None:
            given.append(value)
        elif value is None:
            given += 0, 0
        elif kind == "scratch":
            block, address = scratch_at(value)
            kept.append(block)
            given += address, value
        else:
            wanted = dtype if kind == "values" else value.dtype if isinstance(kind, str) else kind
            if value.dtype != wanted or not value.is_contiguous():
                kept.append(value := value.to(wanted).contiguous())
            given += value.data_ptr(), value.nbytes
            if kind == "typed":
                given.append(_ZEROS[wanted])
    threads = threads or threads_for(microseconds)
    if microseconds < INTERRUPTIBLE_FROM:
        return kernel((*given, *threads), *rest)
    return run_interruptibly(lambda threads: kernel((*given, *threads), *rest), threads)


@intrinsic
def unpack(typing: Any, given: Any, operands: Any) -> Any:
    """In a kernel: the `Threads`, and the NamedTuple of the class `operands`, from what `launch` gave."""
    places, fields, place = [], [], 1
    for kind in (kinds := _kinds_of(operands.instance_class)):
        if kind is not None:
            zero = given[place + 2 if kind == "typed" else 0]
            fields.append(SpanType(zero if kind in ("values", "typed") else _ELEMENTS.get(kind, types.uint8)))
        else:
            fields.append(
                span_type_of(given[place]) if isinstance(given[place], types.Array) else given[place]
            )
        places.append(place)
        place += 1 if kind is None else 3 if kind == "typed" else 2
    threads = types.BaseTuple.from_types(given.types[place:], Threads)
    record = types.BaseTuple.from_types(fields, operands.instance_class)
    result = types.Tuple([threads, record])

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items, built = cgutils.unpack_tuple(builder, values[0]), []
        for at, kind, field in zip(places, kinds, fields, strict=True):
            if kind is not None:
                count = builder.sdiv(items[at + 1], items[at + 1].type(field.itemsize))
                built.append(make_span(context, builder, field, items[at], count))
            elif field != given[at]:
                built.append(make_array_span(context, builder, given[at], items[at]))
            else:
                built.append(items[at])
        parts = (
            context.make_tuple(builder, threads, items[place:]),
            context.make_tuple(builder, record, built),
        )
        return context.make_tuple(builder, result, parts)

    return result(given, operands), build


@intrinsic
def spans(typing: Any, fields: Any) -> Any:
    """A NamedTuple like this one, with a span in place of each C-contiguous array."""
    kinds = [span_type_of(field) if isinstance(field, types.Array) else field for field in fields]
    result = types.BaseTuple.from_types(kinds, fields.instance_class)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = zip(cgutils.unpack_tuple(builder, values[0]), fields, kinds, strict=True)
        built = [
            x if field == kind else make_array_span(context, builder, field, x) for x, field, kind in items
        ]
        return context.make_tuple(builder, result, built)

    return result(fields), build


@inline
def scratch_bytes(counts: tuple[int, ...], buffers: int, itemsize: int) -> int:
    """The bytes of the first `buffers` buffers of `counts` elements, laid end to end on cache lines."""
    total = 0
    for earlier in range(buffers):
        total += (counts[earlier] * itemsize + CACHE_LINE - 1) & -CACHE_LINE
    return total


def bytes_to_carve(counts: tuple[int, ...], itemsize: int) -> int:
    """`scratch_bytes` of all the buffers, for Python."""
    return scratch_bytes.py_func(counts, len(counts), itemsize)  # type: ignore[attr-defined]


@inline
def carve(scratch: Span, counts: tuple[int, ...], index: int, like: Span) -> Span:
    """Buffer `index` of `scratch_bytes`' layout, with the elements of the span `like`."""
    size = itemsize_of(like)
    return reinterpret(part(scratch, scratch_bytes(counts, index, size), counts[index] * size), like)
