"""The checks that all estimators of returns share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_device, check_float, check_tensor, describe
from trajops._runtime.modes import savable
from trajops._runtime.threads import fork_safe
from trajops._runtime.values import refuse
from trajops.episodes._episodes import (
    Episodes,
    dones_of,
    endings_of,
    fitted_to_rewards,
    real_ends_of,
)
from trajops.episodes._layout import over_features
from trajops.episodes.marks import Endings, check_terminated


def check_rollout(rewards: Tensor, episodes: Episodes, device: torch.device, owner: str) -> Episodes:
    """The episodes, fitted to `rewards`, which must lie on the `device` of the argument `owner`."""
    check_device("rewards", check_tensor("rewards", rewards), device, owner)
    return fitted_to_rewards(episodes, rewards)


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


@fork_safe
def check_endings(terminated: TensorLike | None, episodes: Episodes) -> Endings | None:
    """How the episodes end, with any `terminated` in place of their own. None if all ends are terminal."""
    endings = endings_of(episodes)
    if terminated is None:
        return endings
    flags = check_terminated(terminated, real_ends_of(episodes))
    return Endings(flags) if endings is None else endings._replace(terminated=flags)


def cut_at_real_ends(
    rewards: Tensor, episodes: Episodes, terminated: TensorLike | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rewards, the dones, and which dones are terminal, or None if all are.

    An extra step becomes a terminated episode of its own, which earns nothing.
    """
    endings = check_endings(terminated, episodes)
    if endings is None or endings.extra is None:
        return rewards, dones_of(episodes), None if endings is None else endings.terminated
    rewards = rewards.masked_fill(over_features(savable(endings.extra), rewards), 0)
    return rewards, real_ends_of(episodes) | endings.extra, endings.terminated | endings.extra


def check_factor(
    name: str, value: object, rewards: Tensor, episodes: Episodes
) -> tuple[float, Tensor | None]:
    """`gamma` or `lam`: a number and None, or 1 and a view in the shape of `rewards`."""
    if not isinstance(value, Tensor):
        if isinstance(value, list):
            raise TypeError(f"{name} must be a number or a tensor, got {describe(value)}")
        return check_float(name, value, minimum=0, maximum=1), None
    if value.shape == (*rewards.shape, 1) and rewards.shape == episodes.shape:  # As flags `[..., 1]` are.
        value = value.squeeze(-1)
    if value.ndim and value.shape != episodes.shape and value.shape != rewards.shape:
        raise ValueError(
            f"{name} must be a number, a 0-d tensor, or shaped as the flags, {list(episodes.shape)}, or as "
            f"rewards, {list(rewards.shape)}, got shape {list(value.shape)}"
        )
    if value.is_complex():
        raise TypeError(f"{name} must be real, got {describe(value)}")
    if value.ndim:
        check_device(name, value, rewards.device, "rewards")
    plain = value.detach()
    message = f"{name} must be from 0 to 1, got {{value}}"
    value = refuse(
        (plain < 0) | (plain > 1),
        message,
        value if value.is_floating_point() else value.float(),
        math.nan,
        shown=plain,
    )
    return 1.0, over_features(value.to(rewards.device), rewards).expand(rewards.shape)


def promoted(dtype: torch.dtype, *factors: object) -> torch.dtype:
    """As in torch's arithmetic, a number or a 0-d tensor does not widen a float."""
    for factor in factors:
        if isinstance(factor, Tensor) and factor.ndim and factor.is_floating_point():
            dtype = torch.promote_types(dtype, factor.dtype)
    return dtype
