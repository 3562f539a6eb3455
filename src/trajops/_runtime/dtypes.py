"""The float types that ops compute in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_WITHOUT_FLOAT64 = {"mps"}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The half types compute in float32."""
    if dtype.is_complex:
        return torch.complex128 if dtype == torch.complex128 else torch.complex64
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_dtype(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """`Tensor.to` takes a microsecond even if it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def wide_dtype(device: torch.device) -> torch.dtype:
    """float64, on every device that has it."""
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def autocasts(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if autocasts(x) else nullcontext()
