"""Tells a call that ran a Triton kernel from one that took the portable path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def triton_launches() -> Iterator[list[Any]]:
    """Lists the kernels that any thread launches. Triton's own launch hooks miss its interpreter."""
    from triton.runtime.jit import KernelInterface

    launched, with_grid = [], KernelInterface.__getitem__

    def noted(kernel: Any, grid: Any) -> Any:
        launched.append(kernel)
        return with_grid(kernel, grid)

    KernelInterface.__getitem__ = noted
    try:
        yield launched
    finally:
        KernelInterface.__getitem__ = with_grid
