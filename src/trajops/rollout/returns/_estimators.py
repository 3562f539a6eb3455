"""`gae` and `vtrace`."""

import math
import numbers

import torch
from torch import Tensor

from trajops._runtime.checks import (
    TensorLike,
    as_tensor,
    check_device,
    check_float,
    check_float_tensor,
    check_tensor,
    describe,
)
from trajops._runtime.dtypes import compute_dtype
from trajops.episodes._episodes import Episodes, check_episodes, marks_of
from trajops.episodes._layout import check_leading, without_time
from trajops.rollout.returns._op import Scan, scan_returns


def gae(
    rewards: Tensor,
    values: Tensor,
    episodes: Episodes,
    *,
    last_value: Tensor | float,
    terminated: TensorLike | None = None,
    final_values: Tensor | None = None,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2016). Returns `(advantages, returns)`.

    Inside an episode, `advantages[t] = rewards[t] + gamma * values[t + 1] - values[t] + gamma * lam *
    advantages[t + 1]`, and `returns = advantages + values`. Neither carries a gradient.

    Args:
        rewards: `[*episodes.shape, ...]`.
        values: shaped as `rewards`: the value of the state that each step acts in.
        episodes: the boundaries. They must say whether step T-1 ends an episode.
        last_value: the value of the state after step T-1: shaped as `values` less the time axis, or one
            number for all.
        terminated: shaped as the flags: which of the episodes' ends are terminal. The others are time
            limits. Without it, all are terminal.
        final_values: shaped as `values`, and read at time limits only: the value of the episode's true last
            observation. `values` itself is the common approximation. It comes with `terminated`.
        gamma: the discount, from 0 to 1.
        lam: from 0 (one-step errors) to 1 (whole discounted returns).

    >>> episodes = Episodes.from_dones([0, 1, 0], time_dim=0)
    >>> gae(torch.ones(3), torch.zeros(3), episodes, last_value=4.0, gamma=0.5, lam=1.0)[0]
    tensor([1.5000, 1.0000, 3.0000])
    """
    return _estimate(
        rewards,
        values,
        episodes,
        last_value=last_value,
        terminated=terminated,
        final_values=final_values,
        gamma=gamma,
        lam=check_float("lam", lam, minimum=0, maximum=1),
    )


def vtrace(
    rewards: Tensor,
    values: Tensor,
    log_ratios: Tensor,
    episodes: Episodes,
    *,
    last_value: Tensor | float,
    terminated: TensorLike | None = None,
    final_values: Tensor | None = None,
    gamma: float = 0.99,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018), for steps taken by another policy. Returns `(advantages, targets)`.

    With `rho` and `c` the probability ratio cut to `rho_clip` and `c_clip`, inside an episode:

        targets[t] = values[t] + rho[t] * (rewards[t] + gamma * values[t + 1] - values[t])
                               + gamma * c[t] * (targets[t + 1] - values[t + 1])
        advantages[t] = rho[t] * (rewards[t] + gamma * targets[t + 1] - values[t])

    Neither carries a gradient.

    Args:
        rewards, values, episodes, last_value, terminated, final_values, gamma: as in `gae`.
        log_ratios: shaped as `values`: each action's log-probability under the policy that learns, less
            that under the policy that acted.
        rho_clip, c_clip: from 0; `math.inf` cuts nothing.

    >>> episodes = Episodes.from_lengths([2])
    >>> log_ratios = torch.tensor([0.5, 3.0]).log()
    >>> vtrace(torch.ones(2), torch.zeros(2), log_ratios, episodes, last_value=0, gamma=0.5)[1]
    tensor([0.7500, 1.0000])
    """
    return _estimate(
        rewards,
        values,
        episodes,
        last_value=last_value,
        terminated=terminated,
        final_values=final_values,
        gamma=gamma,
        log_ratios=check_tensor("log_ratios", log_ratios),
        rho_clip=check_float("rho_clip", rho_clip, minimum=0, finite=False),
        c_clip=check_float("c_clip", c_clip, minimum=0, finite=False),
    )


def _estimate(
    rewards: Tensor,
    values: Tensor,
    episodes: Episodes,
    *,
    last_value: Tensor | float,
    terminated: TensorLike | None,
    final_values: Tensor | None,
    gamma: float,
    lam: float = 1.0,
    log_ratios: Tensor | None = None,
    rho_clip: float = math.inf,
    c_clip: float = math.inf,
) -> tuple[Tensor, Tensor]:
    gamma = check_float("gamma", gamma, minimum=0, maximum=1)
    time_dim = check_episodes(episodes).time_dim
    shape = check_leading("rewards", rewards, episodes.shape).shape
    device = check_float_tensor("values", values).device
    flags, are_dones, edge = marks_of(episodes.to(device))
    if not are_dones and edge is None:
        raise ValueError(
            "episodes must say which rows end an episode at step T-1: give Episodes.from_starts the starts "
            "of the step after as `last`"
        )
    if (terminated is None) != (final_values is None):
        raise ValueError(
            "terminated and final_values must come together, got only "
            f"{'terminated' if final_values is None else 'final_values'}; "
            "final_values=values is the common approximation"
        )
    if terminated is not None:
        terminated = as_tensor("terminated", terminated, device).detach()
        if terminated.shape != flags.shape:
            raise ValueError(
                f"terminated must have the episodes' shape {list(flags.shape)}, got {describe(terminated)}"
            )
    rows = without_time(shape, time_dim)
    if isinstance(last_value, int | float | numbers.Real):
        number = check_float("last_value", last_value, finite=False)
        dtype = compute_dtype(torch.promote_types(rewards.dtype, values.dtype))
        # A product, as torch.compile would compile `torch.full` again for each number.
        last_value = (values.new_ones((), dtype=dtype) * number).expand(rows)

    def checked(name: str, value: object, shape: tuple[int, ...]) -> Tensor:
        tensor = check_tensor(name, value)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must have shape {list(shape)}, as rewards has {list(rewards.shape)}, "
                f"got shape {list(tensor.shape)}"
            )
        if tensor.is_complex():
            raise TypeError(f"{name} must be real, got {describe(tensor)}")
        check_device(name, tensor, device, "values")
        return tensor.detach()

    scan = Scan(
        rewards=checked("rewards", rewards, shape),
        values=checked("values", values, shape),
        last_value=checked("last_value", last_value, rows),
        log_ratios=None if log_ratios is None else checked("log_ratios", log_ratios, shape),
        terminated=terminated,
        final_values=None if final_values is None else checked("final_values", final_values, shape),
        flags=flags,
        are_dones=are_dones,
        edge=edge,
        time_dim=time_dim,
        gamma=gamma,
        lam=lam,
        rho_clip=rho_clip,
        c_clip=c_clip,
    )
    advantages, targets = scan_returns(scan)
    return advantages, targets
