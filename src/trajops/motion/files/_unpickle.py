"""Reads a pickle as data. Python's unpickler is not used, and nothing that a file names is imported."""

import io
import math
import pickletools
from collections.abc import Callable
from typing import Any

import numpy as np

from trajops.motion.files._limits import Budget, LimitError
from trajops.motion.files._rebuild import GLOBALS, Storage, Unbuilt, array, check_sizes
from trajops.motion.files._source import NoClipError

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
        raise _RefusedError(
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
