"""Large CPU tensors whose memory is used again once they die.

A training step frees and allocates the same large buffers each time, and faulting fresh pages in can take a
fifth of it. A few dead blocks are kept, marked so that the system takes them back if it needs them.
"""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.memory import HUGE_PAGE, empty, tensor_in

_RECYCLED_FROM = 4 << 20

# No lock: a finaliser may run at any moment on any thread, and each call on a deque is atomic.
_dead: deque[mmap.mmap] = deque(maxlen=8)


def recycled(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor, in the memory of a dead one of about its size if there is one."""
    size = math.prod(shape) * dtype.itemsize
    if size < _RECYCLED_FROM or not hasattr(mmap, "MADV_FREE"):
        return empty(shape, dtype)
    block = _take(size)
    array = np.frombuffer(block, np.uint8, size)
    weakref.finalize(array, _give_back, block).atexit = False
    return tensor_in(array, shape, dtype)


def _take(size: int) -> mmap.mmap:
    for block in reversed(_dead.copy()):
        if size <= len(block) <= 2 * size:
            with suppress(ValueError, IndexError, RuntimeError):  # Another thread came between.
                _dead.remove(block)
                return block
    with suppress(IndexError):  # The sizes in use have changed, so let an old block go.
        _dead.popleft()
    try:
        block = mmap.mmap(-1, -(-size // HUGE_PAGE) * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size / 1e9:,.1f} GB") from error
    with suppress(AttributeError, OSError):  # A system without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    with suppress(OSError):
        block.madvise(mmap.MADV_FREE)
        _dead.append(block)
