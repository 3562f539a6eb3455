"""Reads a pickle as data. Python's unpickler is not used, and nothing that a file names is imported."""

import io
import math
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trajops.motion.files.source import Budget, LimitError, NoClipError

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


_DEEPEST = 32
_OBJECT_BYTES, _POINTER_BYTES = 64, 8
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "INT", "LONG1", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINSTRING", "BINSTRING"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# How many values an opcode takes from the stack. The others take those since the last mark.
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


class _RefusedError(Exception):
    kind: type[ValueError] = ValueError


class _ModelError(_RefusedError):
    kind = NoClipError


def unpickle(stream: io.BytesIO, budget: Budget, read_storage: Callable[[str], bytes] | None = None) -> Any:
    """Dicts, lists, tuples, numbers, text and arrays, which fit the budget even if nothing were shared."""
    try:
        value = _Machine(stream, budget, depth=0).load(read_storage)
    except (LimitError, MemoryError):
        raise
    except _RefusedError as error:
        raise error.kind(f"{budget.file}, byte {stream.tell():,}: {error}") from None
    except Exception as error:  # Damage surfaces as errors of many kinds.
        cause = " ".join(str(error)[:200].split())
        raise ValueError(
            f"{budget.file}, byte {stream.tell():,}: the pickle is cut short or damaged ({cause})"
        ) from None
    budget.reach(_unshared_size(value, 0, {}, budget))
    return value


def _unshared_size(value: Any, depth: int, known: dict[tuple[int, int], int], budget: Budget) -> int:
    if isinstance(value, np.ndarray):
        return _OBJECT_BYTES + math.prod(filter(None, value.shape)) * value.itemsize
    if isinstance(value, str | bytes | bytearray):
        return _POINTER_BYTES + len(value)
    if not isinstance(value, dict | list | tuple):
        return _POINTER_BYTES
    if depth == _DEEPEST:
        raise LimitError(f"{budget.file}: its content is nested more than {_DEEPEST} deep, or holds itself")
    if (key := (id(value), depth)) not in known:
        items = (*value, *value.values()) if isinstance(value, dict) else value
        known[key] = _OBJECT_BYTES + sum(_unshared_size(item, depth + 1, known, budget) for item in items)
    return known[key]


class _Machine:
    """The opcodes that protocols 2 to 5 use for plain data."""

    def __init__(self, stream: io.BytesIO, budget: Budget, depth: int) -> None:
        if depth == _DEEPEST:
            raise _RefusedError(f"its pickles are nested more than {_DEEPEST} deep")
        self._stream, self._budget, self._depth = stream, budget, depth
        self._storages: dict[str, Storage] = {}
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def load(self, read_storage: Callable[[str], bytes] | None = None) -> Any:
        value = self._run()
        if type(value) is int and value == _OLD_TORCH_MAGIC:
            return self._load_old_torch()
        for key, storage in self._storages.items():
            if read_storage is None:
                raise ValueError("its tensors' values are not in the file")
            storage.fill(read_storage(key))
        return value

    def _load_old_torch(self) -> Any:
        """Four more pickles, then each storage after its length. `pickle` writes each tensor in this form."""
        _version, _system, value, keys = (self._run() for _ in range(4))
        if type(keys) is not list or set(map(type, keys)) - {str} or sorted(keys) != sorted(self._storages):
            raise ValueError("its list of storages is not that of its tensors")
        for storage in map(self._storages.__getitem__, keys):
            if int.from_bytes(self._stream.read(8), "little") != len(storage.values):
                raise ValueError("a storage has another length than its tensor says")
            storage.fill(self._stream.read(storage.size))
        return value

    def _run(self) -> Any:
        self._stack, self._marks, self._memo = [], [], {}
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self._stream), 1):
            if opcode.name in _LITERALS:
                self._stack.append(argument)
            else:
                self._step(opcode.name, argument)
            if not count % 1024:
                self._budget.parse(1024, 1024 * _OBJECT_BYTES)
        (value,) = self._stack
        return value

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                place = len(self._memo) if argument is None else argument
                self._memo[place] = stack[-1]
                if isinstance(stack[-1], Unbuilt):
                    stack[-1].places.append(place)
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(name)))
            case "APPEND" | "APPENDS":
                items = self._take(name)
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._take(name))
            case "GLOBAL":
                stack.append(self._stand_in(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._stand_in(stack.pop(-2), stack.pop()))
            case "REDUCE" | "NEWOBJ":
                arguments = self._paid(stack.pop())
                if type(arguments) is not tuple:
                    raise ValueError("a call's arguments are not a tuple")
                stack[-1] = stack[-1](*arguments)  # Nothing but a stand-in is ever callable.
            case "BUILD":
                self._build(self._paid(stack.pop()))
            case "BINPERSID":
                stack[-1] = self._storage(stack[-1])
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name not in ("PROTO", "FRAME", "STOP"):
                raise _RefusedError(f"the pickle is damaged, or holds more than plain data (opcode {name})")

    def _take(self, name: str) -> list[Any]:
        start = len(self._stack) - _COUNTS[name] if name in _COUNTS else self._marks.pop()
        if not 0 <= start <= len(self._stack):
            raise ValueError(f"{name} lacks its values")
        items, self._stack[start:] = self._stack[start:], []
        return items

    def _set_items(self, items: list[Any]) -> None:
        keys = [x.item() if isinstance(x, np.ndarray) and not x.ndim else x for x in items[::2]]
        values = items[1::2]
        # Other keys can take any time to hash.
        if not all(type(key) is str or (type(key) is int and abs(key) < 2**61) for key in keys):
            raise _RefusedError("a dict has a key that is neither text nor an integer")
        dict.update(self._stack[-1], zip(keys, values, strict=True))

    def _paid(self, arguments: Any) -> Any:
        """A stand-in may copy its arguments, and the memo can hand it the same ones again and again."""
        if isinstance(arguments, tuple | list):
            sizes = (len(x) for x in arguments if isinstance(x, str | bytes | bytearray))
            counts = (len(x) for x in (arguments, *arguments) if isinstance(x, tuple | list))
            self._budget.build(sum(sizes) + _OBJECT_BYTES * sum(counts))
        return arguments

    def _build(self, state: Any) -> None:
        target = self._stack[-1]
        if isinstance(target, dict):
            raise _ModelError("it holds a dict with attributes, such as a model's state_dict, and no clip")
        if not isinstance(target, Unbuilt):
            raise ValueError("state is given to a value that takes none")
        self._stack[-1] = value = target.build(state)
        while target.places:
            self._memo[target.places.pop()] = value

    def _stand_in(self, module: Any, name: Any) -> Any:
        match path := ".".join((module, name)):
            case "joblib.numpy_pickle.NumpyArrayWrapper":
                return lambda: Unbuilt(self._joblib_array)
            case "torch.storage._load_from_bytes":
                return lambda content: self._load_inner(io.BytesIO(content))
            case _ if path in GLOBALS:
                return GLOBALS[path]
        raise (_ModelError if module.startswith(("__torch__", "torch.nn.")) else _RefusedError)(
            f"it names {path[:120]!r}, which is never imported or called; "
            "only arrays, tensors, numbers, text, lists and dicts are read"
        )

    def _load_inner(self, stream: io.BytesIO) -> Any:
        return _Machine(stream, self._budget, self._depth + 1).load()

    def _joblib_array(self, state: Any) -> Any:
        """Its values follow in the stream, outside the pickle's own opcodes."""
        match state:
            case {"dtype": np.dtype(kind="O")}:
                return self._load_inner(self._stream)
            case {"dtype": np.dtype() as dtype, "shape": shape, "order": order}:
                if state.get("numpy_array_alignment_bytes") is not None:
                    self._stream.read(self._stream.read(1)[0])
                content = self._stream.read(math.prod(check_sizes(shape)) * dtype.itemsize)
                return array(content, dtype, shape, order)
        raise ValueError("an array's description is not joblib's")

    def _storage(self, description: Any) -> Storage:
        match description:
            case str("storage"), np.dtype(kind="b" | "i" | "u" | "f") as dtype, str(key), _, int(count), *_:
                if key not in self._storages:
                    self._budget.build(max(count, 0) * dtype.itemsize)
                    self._storages[key] = Storage(dtype, count)
                return self._storages[key]
        raise ValueError("a tensor's storage is not described as torch does")
