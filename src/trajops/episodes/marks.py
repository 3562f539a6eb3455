"""The flags that an `Episodes` holds, and the checks of those that users give."""

from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_choice, check_int, describe
from trajops._runtime.values import as_flags, refuse
from trajops.episodes._layout import without_time

ENDS_AT_EXTRA_STEP = (
    "terminated and truncated must be false at the step after an episode's end, which is extra with "
    "autoreset='next_step', got a flag at index {at}. Does the environment reset in the same step?"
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
    return check_choice("autoreset", mode, ("next_step", "same_step"))


def check_time_dim(name: str, flags: Tensor, time_dim: int) -> int:
    if flags.ndim == 0:
        raise ValueError(f"{name} must have a time axis, got {describe(flags)}")
    return check_int("time_dim", time_dim, minimum=-flags.ndim, maximum=flags.ndim - 1) % flags.ndim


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
