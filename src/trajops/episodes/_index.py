"""The index of `episodes[index]`."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trajops._runtime.checks import as_integers, as_tensor, can_read, check_int, describe

Pick: TypeAlias = int | slice | Tensor


def split_index(
    index: Any, shape: Sequence[int], time_dim: int, device: torch.device
) -> tuple[int, int, tuple[Pick, ...]]:
    """Where the window begins and ends in time, and what to pick on each axis, with all of time."""
    parts = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, part in enumerate(parts) if part is Ellipsis]
    if len(gaps) > 1 or len(parts) - len(gaps) > len(shape):
        raise ValueError(f"index must fit the episodes' shape {list(shape)}, got {describe(index)}")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - len(parts) + len(gaps))

    in_time, parts[time_dim] = parts[time_dim], slice(None)
    if not isinstance(in_time, slice) or in_time.step not in (None, 1):
        raise ValueError(
            f"index must take a slice of step 1 on the time axis, {time_dim}, so that the steps follow "
            f"one another, got {describe(in_time)}"
        )
    picks = [_check_pick(part, size, device) for part, size in zip(parts, shape, strict=True)]
    if sum(isinstance(pick, Tensor) and pick.ndim > 0 for pick in picks) > 1:
        raise ValueError("index must hold at most one index tensor, got several")
    steps = shape[time_dim]
    steps = int(steps) if isinstance(steps, Tensor) else steps  # As under jit.trace.
    begin, end = _bound(in_time.start, 0, steps), _bound(in_time.stop, steps, steps)
    return begin, torch.sym_max(begin, end), tuple(picks)


def _bound(bound: Any, default: int, steps: int) -> int:
    """As `slice.indices` finds it, which would make a compiler specialise on each value."""
    if bound is None:
        return default
    bound = check_int("a slice's bound in index", int(bound) if _is_integer_scalar(bound) else bound)
    return torch.sym_max(bound + steps, 0) if bound < 0 else torch.sym_min(bound, steps)


def _is_integer_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and not value.is_floating_point()


def time_dim_after(picks: Sequence[Pick], time_dim: int) -> int:
    """Where `flags[picks]` has its time axis."""
    return sum(
        1 if isinstance(pick, slice) else 0 if isinstance(pick, int) else pick.ndim
        for pick in picks[:time_dim]
    )


def _check_pick(part: Any, size: int, device: torch.device) -> Pick:
    if isinstance(part, slice):
        if part.step is not None:
            check_int("a slice's step in index", part.step, minimum=1)
        return part
    if part is None or isinstance(part, bool):
        raise TypeError(f"index must hold integers, slices or an index tensor, got {part}")
    if isinstance(part, numbers.Integral):
        _check_range(int(part), int(part), size)
        return int(part)
    tensor = as_tensor("index", part, device)
    if tensor.dtype == torch.bool:
        if tensor.shape != (size,):
            raise ValueError(f"a mask in index must have its axis' shape [{size}], got {describe(tensor)}")
        return tensor
    if tensor.dtype == torch.uint8:  # torch would read it as a mask, and NumPy as integers.
        raise TypeError(f"index must be bool or of a wider integer dtype, got {describe(tensor)}")
    tensor = as_integers("index", tensor)
    if tensor.numel() and can_read(tensor):
        _check_range(int(tensor.min()), int(tensor.max()), size)
    return tensor


def _check_range(lowest: int, highest: int, size: int) -> None:
    if lowest < -size or highest >= size:
        wrong = lowest if lowest < -size else highest
        raise ValueError(f"index must lie within an axis of size {size}, got {wrong}")
