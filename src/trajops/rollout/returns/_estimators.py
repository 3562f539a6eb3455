"""`gae` and `vtrace`."""

import math

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, can_read, check_float, check_float_tensor, check_tensor
from trajops._runtime.dtypes import as_dtype, compute_dtype
from trajops.episodes._episodes import Episodes, marks_of
from trajops.episodes._layout import without_time
from trajops.rollout.returns._arguments import (
    check_factor,
    check_flags,
    check_real,
    check_rollout,
    promoted,
)
from trajops.rollout.returns._op import Scan, scan_returns


def gae(
    rewards: Tensor,
    values: Tensor,
    episodes: Episodes,
    *,
    last_value: Tensor | float | None = None,
    terminated: TensorLike | None = None,
    final_values: Tensor | None = None,
    gamma: Tensor | float = 0.99,
    lam: Tensor | float = 0.95,
    mask: TensorLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2016). Returns `(advantages, returns)`.

    Inside an episode, `advantages[t] = rewards[t] + gamma * values[t + 1] - values[t] + gamma * lam *
    advantages[t + 1]`, and `returns = advantages + values`. Neither carries a gradient: for returns that
    do, see `lambda_returns`.

    Args:
        rewards: `[*episodes.shape, ...]`.
        values: shaped as `rewards`: the value of the state that each step acts in.
        episodes: the boundaries. They must say whether step T-1 ends an episode.
        last_value: the value of the state after step T-1: shaped as `values` less the time axis, or one
            number for all. It may be left out if every row ends its last episode.
        terminated: shaped as the flags: which of the episodes' ends are terminal. The others are time
            limits. Without it, all are terminal.
        final_values: shaped as `values`, and read at time limits only: the value of the episode's true last
            observation. `values` itself is the common approximation. It comes with `terminated`.
        gamma: the discount, from 0 to 1: a number, a 0-d tensor, or a tensor shaped as the flags or as
            `rewards`, whose entry t weighs what follows step t.
        lam: in the same forms, from 0 (one-step errors) to 1 (whole discounted returns).
        mask: shaped as the flags. False steps are as if cut out, whatever their rewards and values, and get
            0. The first done from an episode's last true step on ends it, and `terminated` and `final_values`
            are read there.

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
        lam=lam,
        mask=mask,
    )


def vtrace(
    rewards: Tensor,
    values: Tensor,
    log_ratios: Tensor,
    episodes: Episodes,
    *,
    last_value: Tensor | float | None = None,
    terminated: TensorLike | None = None,
    final_values: Tensor | None = None,
    gamma: Tensor | float = 0.99,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    lam: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018), for steps taken by another policy. Returns `(advantages, targets)`.

    With `rho` and `c` the probability ratio cut to `rho_clip` and `c_clip`, inside an episode::

        targets[t] = values[t] + rho[t] * (rewards[t] + gamma * values[t + 1] - values[t])
                               + gamma * lam * c[t] * (targets[t + 1] - values[t + 1])
        following = lam * targets[t + 1] + (1 - lam) * values[t + 1]
        advantages[t] = rho[t] * (rewards[t] + gamma * following - values[t])

    Neither carries a gradient. Where all ratios are 1, they equal `gae`'s.

    Args:
        rewards, values, episodes, last_value, terminated, final_values, gamma, lam: as in `gae`.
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
        lam=lam,
        log_ratios=check_tensor("log_ratios", log_ratios),
        rho_clip=check_float("rho_clip", rho_clip, minimum=0, finite=False),
        c_clip=check_float("c_clip", c_clip, minimum=0, finite=False),
    )


def _estimate(
    rewards: Tensor,
    values: Tensor,
    episodes: Episodes,
    *,
    last_value: Tensor | float | None,
    terminated: TensorLike | None,
    final_values: Tensor | None,
    gamma: Tensor | float,
    lam: Tensor | float,
    mask: TensorLike | None = None,
    log_ratios: Tensor | None = None,
    rho_clip: float = math.inf,
    c_clip: float = math.inf,
) -> tuple[Tensor, Tensor]:
    device = check_float_tensor("values", values).device
    episodes = check_rollout(rewards, episodes, device, "values")
    rewards = as_dtype(promoted(rewards.dtype, gamma, lam), rewards)
    shape, time_dim = rewards.shape, episodes.time_dim
    if (terminated is None) != (final_values is None):
        raise ValueError(
            "terminated and final_values must come together, got only "
            f"{'terminated' if final_values is None else 'final_values'}; "
            "final_values=values is the common approximation"
        )
    mask = None if mask is None else check_flags("mask", mask, episodes).bool()
    if last_value is None:
        _check_rows_end(episodes, mask)
    rows = without_time(shape, time_dim)
    if not isinstance(last_value, Tensor):
        number = math.nan if last_value is None else check_float("last_value", last_value, finite=False)
        dtype = compute_dtype(torch.promote_types(rewards.dtype, values.dtype))
        # A product, as torch.compile would compile `torch.full` again for each number.
        last_value = (values.new_ones((), dtype=dtype) * number).expand(rows)
    gamma, gammas = check_factor("gamma", gamma, rewards, episodes)
    lam, lams = check_factor("lam", lam, rewards, episodes)
    flags, are_dones, edge = marks_of(episodes)

    def checked(name: str, value: object, shape: tuple[int, ...]) -> Tensor:
        return check_real(name, value, shape, rewards).detach()

    scan = Scan(
        rewards=rewards.detach(),
        values=checked("values", values, shape),
        last_value=checked("last_value", last_value, rows),
        log_ratios=None if log_ratios is None else checked("log_ratios", log_ratios, shape),
        terminated=None if terminated is None else check_flags("terminated", terminated, episodes),
        final_values=None if final_values is None else checked("final_values", final_values, shape),
        mask=mask,
        flags=flags,
        are_dones=are_dones,
        edge=edge,
        time_dim=time_dim,
        gamma=gamma,
        lam=lam,
        gammas=None if gammas is None else gammas.detach(),
        lams=None if lams is None else lams.detach(),
        rho_clip=rho_clip,
        c_clip=c_clip,
    )
    advantages, targets = scan_returns(scan)
    return advantages, targets


def _check_rows_end(episodes: Episodes, mask: Tensor | None) -> None:
    """Refuse a row that needs `last_value`. Where the flags cannot be read, its NaN shows in the results."""
    axis, last = episodes.time_dim, episodes.last
    if last is None or episodes.shape[axis] == 0 or not can_read(last, last if mask is None else mask):
        return
    unfinished = ~last
    if mask is not None and unfinished.any():
        steps = torch.arange(1, episodes.shape[axis] + 1, dtype=torch.int32, device=mask.device)
        last_true, last_done = ((f.movedim(axis, -1) * steps).amax(-1) for f in (mask, episodes.dones))
        unfinished = last_true > last_done
    if unfinished.any():
        row = int(unfinished.flatten().nonzero()[0])
        raise ValueError(f"last_value must be given, as row {row} ends inside an episode")
