"""Stand-ins for the globals that pickles of arrays and tensors name. Their arguments may be anything."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_MOST_AXES = 32
_DTYPE = re.compile(r"[biufcUSO]\d{0,9}")
_STORAGES = {
    **{"Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": "<u2", "Bool": "?"},
    **{"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1"},
}


@dataclass(eq=False)
class Unbuilt:
    """An object that awaits its state, and the places in the pickle's memo that hold it."""

    build: Callable[[Any], Any]
    places: list[int] = field(default_factory=list)


class Storage:
    """A tensor's memory. Its bytes lie outside the pickle, and arrive after the tensors that view it."""

    def __init__(self, stored: np.dtype, count: int) -> None:
        self._stored, self.size = stored, count * stored.itemsize
        self._is_bfloat16 = stored == _STORAGES["BFloat16"]  # NumPy has none: it is half of a float32.
        self.values = np.empty(count, np.float32 if self._is_bfloat16 else stored)

    def fill(self, content: bytes) -> None:
        if len(content) != self.size:
            raise ValueError(f"a tensor needs {self.size:,} bytes, and has {len(content):,}")
        values = np.frombuffer(content, self._stored)
        self.values[:] = (values.astype(np.uint32) << 16).view(np.float32) if self._is_bfloat16 else values


def check_sizes(sizes: Any) -> tuple[int, ...]:
    if (
        type(sizes) is not tuple
        or len(sizes) > _MOST_AXES
        or not all(type(n) is int and n >= 0 for n in sizes)
    ):
        raise ValueError("a shape is not a tuple of sizes")
    return sizes


def array(content: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    """A view of `content`. An array of objects is its items: nested lists, or the only one."""
    shape = check_sizes(shape)
    match content, dtype, order:
        case list(), np.dtype(kind="O"), _ if len(content) == math.prod(shape):
            for size in shape[:0:-1] if content else ():
                content = [content[start : start + size] for start in range(0, len(content), size)]
            return content if shape else content[0]
        case bytes() | bytearray() | str(), np.dtype(hasobject=False), str("C" | "F" | "K"):
            raw = content.encode("latin-1") if isinstance(content, str) else content  # Python 2's bytes.
            values = np.frombuffer(raw, dtype).reshape(shape, order="F" if order == "F" else "C")
            return values if axes is None else values.transpose(check_sizes(axes))
    raise ValueError("an array's content does not suit its dtype")


def _empty_array(*_: Any) -> Unbuilt:
    def build(state: Any) -> Any:
        match state:
            case int(), shape, dtype, int(column_major), content:
                return array(content, dtype, shape, "F" if column_major else "C")
        raise ValueError("an array's state is not NumPy's")

    return Unbuilt(build)


def _dtype(code: Any, *_: Any) -> Unbuilt:
    def build(state: Any) -> np.dtype:
        match code, state:
            case str(), [int(), str("<" | ">" | "|" | "=" as order), *_] if _DTYPE.fullmatch(code):
                return np.dtype("O" if code[0] == "O" else order + code)
        raise ValueError("a dtype is neither numbers nor text")

    return Unbuilt(build)


def _scalar(dtype: Any, content: Any) -> Any:
    is_empty_text = isinstance(dtype, np.dtype) and not dtype.itemsize
    return "" if is_empty_text else array(content, dtype, (), "C")


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> np.ndarray:
    (offset,), shape, strides = check_sizes((offset,)), check_sizes(shape), check_sizes(strides)
    if not isinstance(storage, Storage) or len(rest) > 2:  # A further argument can negate the tensor.
        raise ValueError("a tensor is not a plain view of a storage")
    values = storage.values
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and last >= len(values):
        raise ValueError(f"a tensor reaches value {last:,} of a storage of {len(values):,}")
    return np.lib.stride_tricks.as_strided(values[offset:], shape, [n * values.itemsize for n in strides])


def _bytes(text: Any = "", encoding: Any = "latin1") -> bytes:
    """Protocol 2 has no bytes, and writes them as text."""
    match text, encoding:
        case str(), str("latin1"):
            return text.encode("latin-1")
    raise ValueError("bytes are not written as pickle writes them")


GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": lambda: {},
    "_codecs.encode": _bytes,
    "__builtin__.bytes": _bytes,
    "numpy.dtype": _dtype,
    # Classes that are only passed to the others.
    **dict.fromkeys(("numpy.ndarray", "numpy.memmap")),
    **{f"torch.{name}Storage": np.dtype(code) for name, code in _STORAGES.items()},
    **{
        f"numpy.{core}.{name}": stand_in
        for core in ("core", "_core")
        for name, stand_in in (
            ("multiarray._reconstruct", _empty_array),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", array),
        )
    },
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, requires_grad, hooks: tensor,
    "protomotions.simulator.base_simulator.simulator_state.StateConversion": lambda value: None,
}
