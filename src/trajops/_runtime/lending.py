"""Large CPU results that are used again once their owner lets go, and can be resized like any other tensor.

A `recycled` tensor cannot be, which a gradient's owner may not expect. Torch has no word of a storage's death
in time to save its memory, so the latest few are held here, and their other holders are counted.
"""

import ctypes
import math
import mmap
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from trajops._runtime.memory import HUGE_PAGE, tensor_on

LENT_FROM = 1 << 20  # Below it, fresh pages cost less than the search.
_MOST_HELD = 128 << 20

# No lock: each call on a deque is atomic, and a thread examines only a storage that it has taken out.
_held: deque[UntypedStorage] = deque(maxlen=8)


def lent(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor, in the storage of an abandoned one of its size if there is one."""
    size = math.prod(shape) * dtype.itemsize
    if size < LENT_FROM:
        return torch.empty(size=shape, dtype=dtype, device="cpu")
    storage = _take_abandoned(size)
    if storage is None:
        storage = _allocate(size)
    if size <= _MOST_HELD // 2:
        _held.append(storage)
        with suppress(IndexError):
            while sum(held.nbytes() for held in _held.copy()) > _MOST_HELD:
                _held.popleft()
    return tensor_on(storage, shape, dtype)


def _take_abandoned(size: int) -> UntypedStorage | None:
    unshared = object()  # Interpreters differ in the references that they count for a local.
    with suppress(IndexError):
        for _ in range(len(_held)):
            storage = _held.popleft()
            # Its owner may have resized it, or given it to NumPy or to another process.
            if (
                sys.getrefcount(storage) == sys.getrefcount(unshared)
                and torch._C._storage_Use_Count(storage._cdata) == 1
                and storage.nbytes() == size
                and storage.resizable()
                and not storage.is_shared()
            ):
                return storage
            _held.append(storage)
    return None


def _allocate(size: int) -> UntypedStorage:
    """In huge pages where it covers any, as they fault in faster."""
    storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
    skipped = -storage.data_ptr() % HUGE_PAGE
    covered = (size - skipped) // HUGE_PAGE * HUGE_PAGE
    if covered > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(
            ctypes.c_void_p(storage.data_ptr() + skipped), ctypes.c_size_t(covered), mmap.MADV_HUGEPAGE
        )
    return storage


@cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise
