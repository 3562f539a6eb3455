"""Tensors on their way into a kernel.

They go by address. `Tensor.numpy` would forbid resizing them for good, which FSDP does to parameters, and
making an array can take as long as a small kernel.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from trajops._runtime.cpu.span import SpanType, make_array_span, make_span, span_type_of

# An address, a number of elements, and a zero that carries their type. `spans` turns it into a span.
Pointer: TypeAlias = tuple[int, int, Any]

_ZEROS = {
    torch.float32: np.float32(0),
    torch.float64: np.float64(0),
    torch.complex64: np.complex64(0),
    torch.complex128: np.complex128(0),
    torch.int64: np.int64(0),
    torch.uint8: np.uint8(0),
    torch.bool: np.uint8(0),
}


class Pointers(list[Tensor]):
    """Makes pointers, and keeps their tensors alive for as long as it lives."""

    def to(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> Pointer:
        """To the tensor's elements, or to a copy if they are not contiguous or of `dtype`. None gives 0."""
        if tensor is None:
            return 0, 0, _ZEROS[dtype]  # type: ignore[index]
        if dtype is not None and tensor.dtype != dtype:
            tensor = tensor.to(dtype)
        self.append(tensor := tensor.contiguous())
        return tensor.data_ptr(), tensor.numel(), _ZEROS[tensor.dtype]


@intrinsic
def spans(typing: Any, fields: Any) -> Any:
    """A NamedTuple like this one, with a span in place of each pointer and each C-contiguous array."""

    def converted(field: Any) -> Any:
        if isinstance(field, types.Array):
            return span_type_of(field)
        return SpanType(field[2]) if isinstance(field, types.Tuple | types.UniTuple) else field

    result = types.BaseTuple.from_types([converted(field) for field in fields], fields.instance_class)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = cgutils.unpack_tuple(builder, values[0])
        for index, (field, kind) in enumerate(zip(fields, result, strict=True)):
            if isinstance(field, types.Array):
                items[index] = make_array_span(context, builder, field, items[index])
            elif kind != field:
                address, count, _ = cgutils.unpack_tuple(builder, items[index])
                items[index] = make_span(context, builder, kind, address, count)
        return context.make_tuple(builder, result, items)

    return result(fields), build
