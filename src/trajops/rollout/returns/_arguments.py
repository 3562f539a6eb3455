"""The checks that all estimators of returns share."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import (
    TensorLike,
    as_tensor,
    can_read,
    check_device,
    check_float,
    check_tensor,
    describe,
    warn_of_fractions,
)
from trajops.episodes._episodes import Episodes, check_rewards, dones_of
from trajops.episodes._layout import over_features


def check_rollout(rewards: Tensor, episodes: Episodes, device: torch.device, owner: str) -> Episodes:
    """The episodes, on the `device` of the argument `owner`."""
    check_rewards(rewards, episodes)
    check_device("rewards", rewards, device, owner)
    return episodes.to(device)


def check_real(name: str, value: object, shape: Sequence[int], rewards: Tensor) -> Tensor:
    tensor = check_tensor(name, value)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)}, as rewards has {list(rewards.shape)}, "
            f"got shape {list(tensor.shape)}"
        )
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, got {describe(tensor)}")
    check_device(name, tensor, rewards.device, "rewards")
    return tensor


def check_flags(name: str, value: TensorLike, episodes: Episodes) -> Tensor:
    """Flags of any dtype, in the episodes' shape and on their device."""
    flags = as_tensor(name, value, episodes.device).detach()
    if flags.shape != episodes.shape:
        raise ValueError(
            f"{name} must have the episodes' shape {list(episodes.shape)}, got {describe(flags)}"
        )
    warn_of_fractions(name, flags)
    return flags


def check_terminated(terminated: TensorLike | None, episodes: Episodes) -> Tensor | None:
    """`terminated` as bools, with a warning if it is set at a step that is not done."""
    if terminated is None:
        return None
    flags = check_flags("terminated", terminated, episodes).bool()
    warn_of_stray_terminals(flags, dones_of(episodes))
    return flags


def warn_of_stray_terminals(terminated: Tensor, dones: Tensor) -> None:
    if can_read(terminated, dones) and (terminated.bool() & ~dones).count_nonzero():
        warnings.warn(
            "terminated is set at steps that are not done, where it is ignored. "
            "Build the episodes from terminated | truncated.",
            stacklevel=1,
        )


def check_factor(
    name: str, value: object, rewards: Tensor, episodes: Episodes
) -> tuple[float, Tensor | None]:
    """`gamma` or `lam`: a number and None, or 1 and a view in the shape of `rewards`."""
    if not isinstance(value, Tensor):
        if isinstance(value, (np.ndarray, list)):
            raise TypeError(f"{name} must be a number or a tensor, got {describe(value)}")
        return check_float(name, value, minimum=0, maximum=1), None
    if value.ndim and value.shape != episodes.shape and value.shape != rewards.shape:
        raise ValueError(
            f"{name} must be a number, a 0-d tensor, or shaped as the flags, {list(episodes.shape)}, or as "
            f"rewards, {list(rewards.shape)}, got shape {list(value.shape)}"
        )
    if value.is_complex():
        raise TypeError(f"{name} must be real, got {describe(value)}")
    if value.ndim:
        check_device(name, value, rewards.device, "rewards")
    if value.numel() and can_read(value.detach()):
        lowest, highest = map(float, value.detach().nan_to_num(0).aminmax())
        if lowest < 0 or highest > 1:
            raise ValueError(f"{name} must be from 0 to 1, got {lowest if lowest < 0 else highest}")
    return 1.0, over_features(value.to(rewards.device), rewards).expand(rewards.shape)


def promoted(dtype: torch.dtype, *factors: object) -> torch.dtype:
    """As in torch's arithmetic, a number or a 0-d tensor does not widen a float."""
    for factor in factors:
        if isinstance(factor, Tensor) and factor.ndim and factor.is_floating_point():
            dtype = torch.promote_types(dtype, factor.dtype)
    return dtype
