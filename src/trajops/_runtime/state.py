"""The envelope of every `state_dict`: whose it is, its format version, and the data it was built for."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from trajops._runtime.checks import describe
from trajops._runtime.memory import as_array


def fingerprint(values: Tensor | np.ndarray) -> str:
    """A digest of an array's shape and values, the same on every machine. Saved states hold it."""
    array = as_array(values) if isinstance(values, Tensor) else values
    digest = hashlib.sha256(repr(array.shape).encode())
    digest.update(np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()[:16]


def seal_state(kind: str, version: int, built_for: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    """A state of tensors and plain values. `built_for` holds the plain values that a loader must share."""
    return {"kind": kind, "version": version, "built_for": dict(built_for), **fields}


def check_state(
    state: object, kind: str, version: int, built_for: Mapping[str, Any], fields: Iterable[str]
) -> Mapping[str, Any]:
    """Refuse a state of another class, a newer format or other data, or one that lacks any of `fields`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict from {kind}.state_dict(), got {describe(state)}")
    if state.get("kind") != kind:
        raise ValueError(f"state must come from a {kind}, got one of kind {state.get('kind')!r}")
    found = state.get("version")
    if not isinstance(found, int) or not 1 <= found <= version:
        raise ValueError(
            f"state has format version {found!r}, and this trajops reads {kind} states up to version "
            f"{version}; a newer state needs a newer trajops"
        )
    saved_for = state.get("built_for")
    for key, expected in built_for.items():
        saved = saved_for.get(key) if isinstance(saved_for, Mapping) else None
        if saved != expected:
            raise ValueError(f"state was saved for {key} = {saved!r}, but this {kind} has {expected!r}")
    missing = [field for field in fields if field not in state]
    if missing:
        raise ValueError(f"state lacks {', '.join(map(repr, missing))}")
    return state
