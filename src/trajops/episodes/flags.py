"""The flags that an `Episodes` holds, and the checks of the flags and indices that users give."""

import numbers
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trajops._runtime.checks import (
    TensorLike,
    as_integers,
    as_tensor,
    can_read,
    check_choice,
    check_int,
    describe,
)
from trajops._runtime.threads import fork_safe
from trajops._runtime.values import as_flags, refuse
from trajops.episodes.layout import without_time

ENDS_AT_EXTRA_STEP = (
    "terminated and truncated must be false at the step after an episode's end, which is extra with "
    "autoreset='next_step', got a flag at index {at}. Does the environment reset in the same step? "
    "Or was it reset by hand, with no `restart` or `restarted`?"
)
_GYMNASIUM_MODES = {"NEXT_STEP": "next_step", "SAME_STEP": "same_step", "DISABLED": "same_step"}


class Marks(NamedTuple):
    """The boundaries in the form that was given. Kernels read these, to save deriving starts."""

    flags: Tensor  # Bool, with any strides.
    are_dones: bool  # Else they are starts.
    edge: Tensor | None  # One bool for each row: `first` if the flags are dones, and `last` if starts.


class Endings(NamedTuple):
    """How the episodes end. An extra step holds its episode's last observation, and is always a done."""

    terminated: Tensor  # Bool, shaped as the flags.
    extra: Tensor | None = None  # Likewise. None if there can be no extra step.
    extra_after: Tensor | None = None  # One bool for each row: whether the step after T-1 is extra.
    next_step: bool = False  # Whether an extra step follows every time limit.


@fork_safe
def check_terminated(terminated: TensorLike, ends: Tensor) -> Tensor:
    """A bool copy of `terminated`, which may be true only where `ends` is."""
    flags = as_flags("terminated", terminated, ends.device, ends.shape, copy=True)
    message = (
        "terminated must be true only at an episode's last real step, got a flag at index {at}. "
        "Build the episodes with Episodes.from_gymnasium, or from the dones terminated | truncated"
    )
    return refuse(flags & ~ends, message, flags, 0)


def check_autoreset(mode: object) -> str:
    """`"next_step"` or `"same_step"`, also from Gymnasium's enum."""
    mode = _GYMNASIUM_MODES.get(mode.name, mode) if isinstance(mode, Enum) else mode
    hint = (
        ". A vector environment states it in metadata['autoreset_mode']. For one that you reset by hand, "
        "it is 'same_step'"
    )
    return check_choice("autoreset", mode, ("next_step", "same_step"), hint)


def check_time_dim(name: str, flags: Tensor, time_dim: int) -> int:
    if not (axes := flags.ndim):
        raise ValueError(f"{name} must have a time axis, got {describe(flags)}")
    return check_int("time_dim", time_dim, minimum=-axes, maximum=axes - 1) % axes


def check_edge(name: str, edge: TensorLike, flags: Tensor, time_dim: int) -> Tensor:
    rows = without_time(flags.shape, time_dim)
    if isinstance(edge, bool):  # jit.trace cannot record `torch.full` of a bool.
        return (torch.ones if edge else torch.zeros)((), dtype=torch.bool, device=flags.device).expand(rows)
    edge = as_flags(name, edge, flags.device, copy=True)
    if edge.ndim and edge.shape != rows:
        raise ValueError(
            f"{name} must be a bool or one flag a row, of shape {list(rows)}, got shape {list(edge.shape)}"
        )
    return edge.expand(rows)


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
