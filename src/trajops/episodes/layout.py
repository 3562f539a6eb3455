"""How data lies under a layout of flags."""

import math
import numbers
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from trajops._runtime.checks import as_integers, check_device, check_tensor, describe
from trajops._runtime.values import checked_indices

Item = TypeVar("Item")

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def without_time(shape: Sequence[Item], time_dim: int) -> tuple[Item, ...]:
    return (*shape[:time_dim], *shape[time_dim + 1 :])


def around_time(shape: Sequence[int], time_dim: int) -> tuple[int, int, int]:
    """Any layout as three axes, `[outer, T, inner]`: a view of contiguous data, with the rows in order."""
    return math.prod(shape[:time_dim]), shape[time_dim], math.prod(shape[time_dim + 1 :])


def over_features(flags: Tensor, data: Tensor) -> Tensor:
    """A view of `flags` that broadcasts along the axes that `data` has beyond theirs."""
    return flags if flags.ndim == data.ndim else flags[(..., *(None,) * (data.ndim - flags.ndim))]


def selected(mask: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    """`torch.where` for frames of any dtype: torch 2.11 has none for wide unsigned integers."""
    if signed := _SIGNED.get(others.dtype):
        return torch.where(mask, chosen.view(signed), others.view(signed)).view(others.dtype)
    return torch.where(mask, chosen, others)


def shifted(x: Tensor, by: int, time_dim: int, edge: Tensor | None = None) -> Tensor:
    """`x` one step later (1) or earlier (-1), with `edge` or zeros in the step that this frees."""
    if x.shape[time_dim] == 0:
        return x.clone()
    kept = x.narrow(time_dim, 0 if by > 0 else 1, x.shape[time_dim] - 1)
    freed = torch.zeros_like(x.narrow(time_dim, 0, 1)) if edge is None else edge.unsqueeze(time_dim)
    return torch.cat([freed, kept] if by > 0 else [kept, freed], time_dim)


def dones_from(flags: Tensor, are_dones: bool, edge: Tensor | None, time_dim: int) -> Tensor:
    """The dones, from the fields of `Marks`. Dones that were given are not copied."""
    return flags if are_dones else shifted(flags, -1, time_dim, edge)


def segment_ends(dones: Tensor, time_dim: int) -> Tensor:
    """A copy of bool `dones` that is also true at step T-1."""
    ends = dones.clone()
    ends.movedim(time_dim, 0)[-1:].fill_(1)
    return ends


def check_leading(name: str, value: object, shape: Sequence[int]) -> Tensor:
    """Refuse data whose first axes are not the flags' `shape`."""
    tensor = check_tensor(name, value)
    if tensor.shape[: len(shape)] == tuple(shape):
        return tensor
    hint = ""
    if len(shape) > 1 and shape[-1] == 1 and tensor.shape[: len(shape) - 1] == tuple(shape[:-1]):
        hint = "; build the episodes from flags.squeeze(-1)"
    raise ValueError(
        f"{name} must have the episodes' shape {list(shape)} in front, got shape {list(tensor.shape)}{hint}"
    )


def check_at(at: object, shape: Sequence[int], device: torch.device) -> Tensor:
    """An index for each axis of the flags, as one int64 `[axes, ...]`. Its values are not checked."""
    if not isinstance(at, tuple | list):
        raise TypeError(f"at must be a tuple of index tensors, got {describe(at)}")
    if len(at) != len(shape):
        raise ValueError(f"at must hold one index for each axis of the episodes {list(shape)}, got {len(at)}")
    parts = [as_integers("at", part, device) for part in at]
    if len(parts) > 1 and any(part.shape != parts[0].shape for part in parts):
        try:
            parts = torch.broadcast_tensors(*parts)
        except RuntimeError:
            shapes = [list(part.shape) for part in parts]
            raise ValueError(f"at must hold indices that broadcast together, got shapes {shapes}") from None
    if 0 in shape and parts[0].numel():
        raise ValueError(
            f"at must be empty, as the episodes' shape is {list(shape)}, got {describe(parts[0])}"
        )
    return torch.stack(parts) if len(parts) > 1 else parts[0].unsqueeze(0)


def wrapped_indices(at: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """Each axis of `at`, counted from the front. A bad index raises on a CPU, and wraps around elsewhere."""
    wrapped = []
    for axis, size in enumerate(shape):
        index = checked_indices(f"at[{axis}]", at[axis], -size, size - 1) if at.is_cpu else at[axis]
        wrapped.append(index % max(size, 1))
    return wrapped


def dtypes_agree(a: torch.dtype, b: torch.dtype) -> bool:
    """Whether frames of these dtypes may share a stack. Floats promote; any other mix is likely a mistake."""
    return a == b or (a.is_floating_point and b.is_floating_point)


def check_like(name: str, value: object, shape: Sequence[int], like: Tensor, owner: str) -> Tensor:
    """Refuse another shape, or a device or dtype that does not go with `like`, whose name is `owner`."""
    tensor = check_tensor(name, value)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got shape {list(tensor.shape)}")
    if not dtypes_agree(tensor.dtype, like.dtype):
        raise TypeError(f"{name} must be {like.dtype}, as {owner} is, got {tensor.dtype}")
    check_device(name, tensor, like.device, owner)
    return tensor


def check_fill(name: str, value: object, dtype: torch.dtype) -> int | float:
    """A padding value that `dtype` holds without wrapping around, losing a fraction or overflowing."""
    if not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    number = int(value) if isinstance(value, int | numbers.Integral) else float(value)
    if dtype.is_floating_point or dtype.is_complex:
        if not torch.finfo(dtype).max < abs(number) < math.inf:
            return float(number)
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if low <= number <= high and number == int(number):
            return int(number)
    raise ValueError(f"{name} must be a number that {dtype} can hold, got {number}")
