"""Sums and gathers over repeated indices, whose results and gradients repeat bit for bit.

On a GPU `index_add` adds atomically, in any order, and `index_put` sorts its indices first. On a CPU it is
the other way round. They are also the backward passes of `index_select` and of `source[index]`.
"""

import torch
from torch import Tensor

from trajops._runtime.dtypes import without_autocast
from trajops._runtime.modes import needs_gradient


def add_rows(target: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """`target.index_add(0, index, rows)`. A GPU adds the rows of one index one after the other."""
    if _sorts(target):
        with without_autocast(target):  # CUDA's autocast refuses the half type that is not its own.
            return target.index_put((index,), rows, accumulate=True)
    return target.index_add(0, index, rows)


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    """`source.index_select(0, index)`."""
    if source.ndim == 1 and source.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return source[index]  # With one axis, `index_select` lacks these dtypes.
    return source[index] if needs_gradient(source) and _sorts(source) else source.index_select(0, index)


def _sorts(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_mps)
