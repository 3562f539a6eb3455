"""Allocation of results and of working memory.

Faulting fresh pages in can take longer than a kernel. So large CPU tensors lie in huge pages, and the
buffers that every training step frees and allocates again are recycled.
"""

import ctypes
import errno
import math
import mmap
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.torch_internals import hidden_from_dynamo

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_LARGE = 4 << 20
_KEPT_SCRATCH = 16 << 20
_ALWAYS_FITS = 256 << 20
_ROOT = Path("/")
# Only a GPU's caching allocator raises torch.OutOfMemoryError. Others put these words in a RuntimeError.
_SYMPTOMS = re.compile(
    r"DefaultCPUAllocator|std::bad_alloc|out of memory|_ALLOC_FAILED"
    r"|Failed to allocate \d+ bytes"  # Warp
    r"|Invalid buffer size"  # MPS
    # AOTInductor prints the cause and raises only this, so its other errors count too.
    r"|(aoti_torch_empty_strided|run_func_?|AOTInductorModelContainerRun)\(.* API call failed",
    re.DOTALL,
)

_thread = threading.local()
# No lock: a finaliser may run at any moment on any thread, and each call on a deque is atomic.
_freed: deque[mmap.mmap] = deque(maxlen=8)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor that can be resized, as a user's gradient must be."""
    tensor = torch.empty(size=shape, dtype=dtype, device="cpu")  # By name, a size is parsed in half the time.
    if tensor.nbytes >= _LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, size = tensor.data_ptr() + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def recycled(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`empty`, but a large tensor reuses a freed one's memory, and cannot be resized."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE or not hasattr(mmap, "MADV_FREE"):
        return empty(shape, dtype)
    block = _take_block(size)
    array = np.frombuffer(block, np.uint8, size)
    weakref.finalize(array, _keep_block, block).atexit = False
    # Not a view, so that autograd lets the caller change the result in place.
    storage = torch.from_numpy(array).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, ())


def contiguous(tensor: Tensor) -> Tensor:
    """A large copy, such as that of a sum's expanded gradient, goes to recycled memory."""
    return tensor if tensor.is_contiguous() else recycled(tensor.shape, tensor.dtype).copy_(tensor)


def _take_block(size: int) -> mmap.mmap:
    for block in reversed(_freed.copy()):
        if size <= len(block) <= 2 * size:
            with suppress(ValueError, IndexError, RuntimeError):  # Another thread took it first.
                _freed.remove(block)
                return block
    with suppress(IndexError):  # The sizes in use have changed, so let an old block go.
        _freed.popleft()
    try:
        block = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size / 1e9:,.1f} GB") from error
    with suppress(AttributeError, OSError):  # A system without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep_block(block: mmap.mmap) -> None:
    with suppress(OSError):
        block.madvise(mmap.MADV_FREE)  # The system takes its pages back if it needs them.
        _freed.append(block)


def scratch_at(size: int) -> tuple[np.ndarray, int]:
    """At least `size` uninitialised bytes on a cache line, valid until this thread asks again; and where."""
    kept = getattr(_thread, "scratch", None)
    if kept is None or len(kept[0]) < size:
        block = np.empty(size + CACHE_LINE, np.uint8)
        block = block[-block.ctypes.data % CACHE_LINE :]
        kept = block, block.ctypes.data
        if size <= _KEPT_SCRATCH:
            _thread.scratch = kept
    return kept


def scratch(size: int) -> np.ndarray:
    return scratch_at(size)[0][:size]


@hidden_from_dynamo
def as_array(tensor: Tensor) -> np.ndarray:
    """A tensor's values, which may share its memory. `Tensor.numpy` would forbid resizing it for good."""
    return np.from_dlpack(tensor.detach().cpu().resolve_conj().resolve_neg())


def check_fits(what: str, size: int, device: torch.device) -> None:
    """Refuse `size` bytes that the device could never hold, before the system kills the process for them."""
    if size <= _ALWAYS_FITS:
        return
    capacity = _capacity(device)
    if size > capacity:
        raise ValueError(f"{what} needs {size / 1e9:,.1f} GB, but {device} has {capacity / 1e9:,.1f} GB")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_SYMPTOMS.search(str(error)))
    )


@contextmanager
def naming_out_of_memory(what: object) -> Iterator[None]:
    """Turn a failed allocation into a `ValueError` that begins with `what`, such as a file."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise ValueError(f"{what}: the process ran out of memory") from None
        raise


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return math.inf
    capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):  # The group is not visible from here, or its limit is "max".
            capacity = min(capacity, int(file.read_text()))
    return capacity


def _cgroup_limit_files() -> Iterator[Path]:
    """Where the memory limits of this process's control group, and of all that enclose it, would be."""
    listing, mount = _ROOT / "proc/self/cgroup", _ROOT / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield mount / folder / "memory.max"
            elif "memory" in controllers.split(","):  # Version 1.
                yield mount / "memory" / folder / "memory.limit_in_bytes"
