"""A flat pointer into an array, and the loads and stores of vectors.

Unlike an array, a span has no reference count and no negative-index fix-up, and is passed in one
register, so code on spans compiles and runs faster. `s[i]` reads and writes an element, and `s + n`
is the span n elements on. A span does not keep its array alive: use an argument, or `keep_alive`.
With `NUMBA_BOUNDSCHECK=1`, every access is checked against that array.
"""

import operator
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from trajops._runtime.cpu.target import INT32, INT64, VECTOR_BYTES, call_llvm
from trajops._runtime.cpu.vector import VectorType, as_vector

Span: TypeAlias = Any  # For annotations: spans exist only in compiled code.

BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)


class SpanType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Span({dtype})")

    @property
    def itemsize(self) -> int:
        return getattr(self.dtype, "bitwidth", 8) // 8

    @property
    def vector(self) -> VectorType:
        """What fills one register."""
        return VectorType(self.dtype, VECTOR_BYTES // self.itemsize)


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: SpanType) -> None:
        limits = [("begin", types.int64), ("end", types.int64)] if BOUNDS_CHECKED else []
        super().__init__(manager, span, [("pointer", types.CPointer(span.dtype)), *limits])


def make_span(context: Any, builder: Any, kind: SpanType, address: Any, count: Any) -> Any:
    """The LLVM value of a span of `count` elements from an integer address."""
    pointer = builder.inttoptr(address, context.get_data_type(kind.dtype).as_pointer())
    limits = (
        [address, builder.add(address, builder.mul(count, INT64(kind.itemsize)))] if BOUNDS_CHECKED else []
    )
    return cgutils.make_anonymous_struct(builder, [pointer, *limits])


@intrinsic
def span_at(typing: Any, address: Any, count: Any, dtype: Any) -> Any:
    """`count` elements of a type such as `np.int64`, from an address that `Tensor.data_ptr` gave."""
    kind = SpanType(dtype.instance_type)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return make_span(context, builder, kind, values[0], values[1])

    return kind(types.int64, types.int64, dtype), build


def span_type_of(array: Any) -> SpanType:
    if not isinstance(array, types.Array) or array.layout != "C":
        raise errors.TypingError(f"a span needs a C-contiguous array, got {array}")
    return SpanType(array.dtype)


def make_array_span(context: Any, builder: Any, array: Any, value: Any) -> Any:
    """The LLVM value of the span of a whole array."""
    source = context.make_array(array)(context, builder, value)
    address = builder.ptrtoint(source.data, INT64)
    return make_span(context, builder, span_type_of(array), address, source.nitems)


@intrinsic
def span(typing: Any, array: Any) -> Any:
    """The elements of a C-contiguous array, from its first."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return make_array_span(context, builder, array, values[0])

    return span_type_of(array)(array), build


@intrinsic
def part(typing: Any, source: Any, start: Any, count: Any) -> Any:
    """`count` elements from `start` on, as a span whose bounds are checked on its own."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.ptrtoint(_element(context, builder, signature, values, values[2]), INT64)
        return make_span(context, builder, source, address, values[2])

    return source(source, types.int64, types.int64), build


@intrinsic
def reinterpret(typing: Any, source: Any, like: Any) -> Any:
    """The same memory with other elements: those of the span `like`, or a type such as `np.int32`."""
    result = like if isinstance(like, SpanType) else SpanType(like.instance_type)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, *limits = cgutils.unpack_tuple(builder, values[0], len(values[0].type.elements))
        pointer = builder.bitcast(pointer, context.get_data_type(result.dtype).as_pointer())
        return cgutils.make_anonymous_struct(builder, [pointer, *limits])

    return result(source, like), build


def check_access(context: Any, builder: Any, source: Any, pointer: Any, size: Any) -> None:
    if not BOUNDS_CHECKED:
        return
    begin = builder.ptrtoint(pointer, INT64)
    before = builder.icmp_unsigned("<", begin, builder.extract_value(source, 1))
    after = builder.icmp_unsigned(">", builder.add(begin, size), builder.extract_value(source, 2))
    outside = builder.and_(builder.or_(before, after), builder.icmp_signed(">", size, INT64(0)))
    with cgutils.if_unlikely(builder, outside):
        context.call_conv.return_user_exc(builder, IndexError, ("a span was accessed out of bounds",))


def _element(context: Any, builder: Any, signature: Any, values: Any, count: Any = 1) -> Any:
    """The address of `count` elements, for a call whose first arguments are a span and an index."""
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    pointer = builder.gep(builder.extract_value(values[0], 0), [index])
    count = INT64(count) if isinstance(count, int) else count
    if BOUNDS_CHECKED:
        check_access(
            context, builder, values[0], pointer, builder.mul(count, INT64(signature.args[0].itemsize))
        )
    return pointer


def _indexes(source: Any, index: Any) -> bool:
    return isinstance(source, SpanType) and isinstance(index, types.Integer)


type_callable(operator.add)(lambda typing: lambda a, b: a if _indexes(a, b) else None)
type_callable(operator.iadd)(lambda typing: lambda a, b: a if _indexes(a, b) else None)
type_callable(operator.getitem)(lambda typing: lambda a, b: a.dtype if _indexes(a, b) else None)
type_callable(operator.setitem)(lambda typing: lambda a, b, value: types.none if _indexes(a, b) else None)


@lower_builtin(operator.add, SpanType, types.Integer)
@lower_builtin(operator.iadd, SpanType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.insert_value(values[0], _element(context, builder, signature, values, 0), 0)


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, _element(context, builder, signature, values))


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    dtype = signature.args[0].dtype
    value = context.cast(builder, values[2], signature.args[2], dtype)
    context.pack_value(builder, dtype, value, _element(context, builder, signature, values))
    return context.get_dummy_value()


@intrinsic
def lanes_of(typing: Any, source: Any) -> Any:
    """How many of the span's elements fill a register: a constant."""
    return types.int64(source), lambda *_: INT64(source.vector.lanes)


@intrinsic
def itemsize_of(typing: Any, source: Any) -> Any:
    """The bytes in one of the span's elements: a constant."""
    return types.int64(source), lambda *_: INT64(source.itemsize)


@intrinsic
def splat(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane of a vector of the span `like`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return as_vector(context, builder, values[1], value, like.vector)

    return like.vector(like, value), build


def vector_address(
    context: Any, builder: Any, signature: Any, values: Any, vector: Any, count: Any = None
) -> Any:
    pointer = _element(context, builder, signature, values, vector.lanes if count is None else count)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = vector_address(context, builder, signature, values, signature.return_type)
    return builder.load(pointer, align=signature.args[0].itemsize)


@intrinsic
def load(typing: Any, source: Any, index: Any) -> Any:
    """One register of elements from `index` on, aligned or not."""
    return source.vector(source, types.int64), _load


@intrinsic
def load_beside(typing: Any, source: Any, index: Any, like: Any) -> Any:
    """As many elements as a vector of the span `like` has lanes, whatever their own size."""
    return VectorType(source.dtype, like.vector.lanes)(source, types.int64, like), _load


@intrinsic
def store(typing: Any, target: Any, index: Any, vector: Any) -> Any:
    if not isinstance(vector, VectorType) or vector.dtype != target.dtype:
        return None

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(
            values[2], vector_address(context, builder, signature, values, vector), align=target.itemsize
        )
        return context.get_dummy_value()

    return types.none(target, types.int64, vector), build


def lane_mask(context: Any, builder: Any, count: Any, lanes: int) -> tuple[Any, Any]:
    """`count` cut to the lanes, and the mask of that many."""
    count = builder.select(builder.icmp_signed("<", count, INT64(lanes)), count, INT64(lanes))
    limit = as_vector(context, builder, count, types.int64, VectorType(types.int32, lanes))
    return count, builder.icmp_signed("<", ir.Constant(limit.type, list(range(lanes))), limit)


@intrinsic
def load_first(typing: Any, source: Any, index: Any, count: Any) -> Any:
    """`load` of at most `count` elements. The other lanes are zero, and their memory is not touched."""
    vector = source.vector

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, mask = lane_mask(context, builder, values[2], vector.lanes)
        pointer = vector_address(context, builder, signature, values, vector, count)
        zero = ir.Constant(context.get_value_type(vector), None)
        name = f"llvm.masked.load.{vector.suffix}.p0"
        return call_llvm(builder, name, zero.type, pointer, INT32(source.itemsize), mask, zero)

    return vector(source, types.int64, types.int64), build


@intrinsic
def store_first(typing: Any, target: Any, index: Any, vector: Any, count: Any) -> Any:
    """`store` of at most `count` elements."""
    if vector != target.vector:
        return None

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, mask = lane_mask(context, builder, values[3], vector.lanes)
        pointer = vector_address(context, builder, signature, values, vector, count)
        name = f"llvm.masked.store.{vector.suffix}.p0"
        call_llvm(builder, name, ir.VoidType(), values[2], pointer, INT32(target.itemsize), mask)
        return context.get_dummy_value()

    return types.none(target, types.int64, vector, types.int64), build


def _lane_addresses(context: Any, builder: Any, source: SpanType, values: Any) -> Any:
    """A pointer for each lane, for a call whose first arguments are a span, int64 indices and a mask."""
    base, indices, mask = values[:3]
    pointer = builder.extract_value(base, 0)
    lanes = indices.type.count
    for lane in range(lanes if BOUNDS_CHECKED else 0):
        size = builder.select(builder.extract_element(mask, INT32(lane)), INT64(source.itemsize), INT64(0))
        check_access(
            context,
            builder,
            base,
            builder.gep(pointer, [builder.extract_element(indices, INT32(lane))]),
            size,
        )
    start = as_vector(
        context, builder, builder.ptrtoint(pointer, INT64), types.int64, VectorType(types.int64, lanes)
    )
    addresses = builder.add(start, builder.mul(indices, ir.Constant(indices.type, source.itemsize)))
    return builder.inttoptr(addresses, ir.VectorType(pointer.type, lanes))


@intrinsic
def gather(typing: Any, source: Any, indices: Any, mask: Any) -> Any:
    """`source[indices]` in the lanes of `mask`, and zero in the others. The indices are int64."""
    if indices != VectorType(types.int64, mask.lanes):
        return None
    vector = VectorType(source.dtype, mask.lanes)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = _lane_addresses(context, builder, source, values)
        zero = ir.Constant(context.get_value_type(vector), None)
        name = f"llvm.masked.gather.{vector.suffix}.v{vector.lanes}p0"
        return call_llvm(builder, name, zero.type, pointers, INT32(source.itemsize), values[2], zero)

    return vector(source, indices, mask), build


@intrinsic
def scatter(typing: Any, target: Any, indices: Any, mask: Any, vector: Any) -> Any:
    """`target[indices] = vector` in the lanes of `mask`. The indices are int64."""
    if indices != VectorType(types.int64, mask.lanes) or vector != VectorType(target.dtype, mask.lanes):
        return None

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = _lane_addresses(context, builder, target, values)
        name = f"llvm.masked.scatter.{vector.suffix}.v{vector.lanes}p0"
        call_llvm(builder, name, ir.VoidType(), values[3], pointers, INT32(target.itemsize), values[2])
        return context.get_dummy_value()

    return types.none(target, indices, mask, vector), build


@intrinsic
def keep_alive(typing: Any, array: Any) -> Any:
    """Nothing but a use of `array`, which Numba frees after its last. Put it after the last use of a span."""
    return types.none(array), lambda context, *_: context.get_dummy_value()
