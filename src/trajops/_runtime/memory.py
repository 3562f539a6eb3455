"""Allocation of results and of working memory."""

import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, UntypedStorage

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
_HUGE_PAGES_FROM = 4 << 20  # NumPy asks for huge pages from this size on.
_KEPT_SCRATCH = 16 << 20
_ALWAYS_FITS = 256 << 20

_thread = threading.local()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """`torch.empty` for op bodies. Large CPU tensors lie in huge pages, which fault in faster."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGES_FROM or torch.device(device).type != "cpu":
        return torch.empty(size=shape, dtype=dtype, device=device)  # By name, it is parsed in half the time.
    return tensor_in(_aligned_bytes(size), shape, dtype)


def tensor_in(block: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor that lies in these bytes, and keeps them alive."""
    return tensor_on(torch.from_numpy(block).untyped_storage(), shape, dtype)


def tensor_on(storage: UntypedStorage, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # Not a view, so that autograd lets the caller change the result in place.
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, ())


def scratch(size: int) -> np.ndarray:
    """`size` uninitialised bytes on a cache line, valid until this thread asks again.

    Modest sizes are kept between calls, as faulting fresh pages in can take longer than a kernel.
    """
    if size > _KEPT_SCRATCH:
        return _aligned_bytes(size)
    kept = getattr(_thread, "scratch", None)
    if kept is None or kept.size < size:
        kept = _thread.scratch = _aligned_bytes(size)
    return kept[:size]


def _aligned_bytes(size: int) -> np.ndarray:
    block = np.empty(size + CACHE_LINE, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + size]


def check_fits(what: str, size: int, device: torch.device) -> None:
    """Refuse `size` bytes that the device could never hold, before the system kills the process for them."""
    if size <= _ALWAYS_FITS:
        return
    capacity = _capacity(device)
    if size > capacity:
        raise ValueError(f"{what} needs {size / 1e9:,.1f} GB, but {device} has {capacity / 1e9:,.1f} GB")


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return math.inf
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # No container, or one without a limit.
        return physical
