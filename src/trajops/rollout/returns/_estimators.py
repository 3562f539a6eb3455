"""`gae` and `vtrace`."""

import math

import torch
from torch import Tensor

from trajops._runtime.checks import (
    TensorLike,
    can_read,
    check_float,
    check_float_tensor,
    check_tensor,
    from_array,
)
from trajops._runtime.dtypes import as_dtype, compute_dtype
from trajops._runtime.threads import fork_safe
from trajops._runtime.values import as_flags, refuse
from trajops.episodes._episodes import Episodes, dones_of, marks_of
from trajops.episodes._layout import over_features, without_time
from trajops.episodes.marks import Endings
from trajops.rollout.returns._arguments import (
    check_endings,
    check_factor,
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
    do, see `lambda_returns`. An extra step's advantage is 0.

    Args:
        rewards: `[*episodes.shape, ...]`.
        values: shaped as `rewards`: the value of the state that each step acts in.
        episodes: the boundaries. They must say whether step T-1 ends an episode.
        last_value: the value of the state after step T-1: shaped as `values` less the time axis, or one
            number for all. It may be left out if every row ends its last episode.
        terminated: shaped as the flags, in place of `episodes.terminated`: which of the episodes' last real
            steps are terminal. The others are time limits. Without either, all are terminal.
        final_values: shaped as `values`, and read at time limits only: the value of the episode's true last
            observation. `values` itself is the common approximation. In next-step mode it is an error, as
            the extra step has that value.
        gamma: the discount, from 0 to 1: a number, a 0-d tensor, or a tensor shaped as the flags or as
            `rewards`, whose entry t weighs what follows step t.
        lam: in the same forms, from 0 (one-step errors) to 1 (whole discounted returns).
        mask: shaped as the flags. False steps are as if cut out, whatever their rewards and values, and get
            0. The first end from an episode's last true step on ends it, and `terminated` and `final_values`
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
        log_ratios=check_tensor("log_ratios", from_array(log_ratios)),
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
    rewards, values, last_value, final_values, gamma, lam = map(
        from_array, (rewards, values, last_value, final_values, gamma, lam)
    )
    device = check_float_tensor("values", values).device
    episodes = check_rollout(rewards, episodes, device, "values")
    rewards = as_dtype(promoted(rewards.dtype, gamma, lam), rewards)
    shape, time_dim = rewards.shape, episodes.time_dim
    endings = check_endings(terminated, episodes)
    if final_values is not None and endings is None:
        raise ValueError(
            "final_values is read at time limits, so it needs terminated: give that to "
            "Episodes.from_dones, or to this call"
        )
    if final_values is not None and endings is not None and endings.next_step:
        raise ValueError(
            "final_values must be None with autoreset='next_step', where a time limit bootstraps from the "
            "value of its extra step"
        )
    mask = None if mask is None else as_flags("mask", mask, device, episodes.shape)
    rows = without_time(shape, time_dim)
    if not isinstance(last_value, Tensor):
        number = 0.0 if last_value is None else check_float("last_value", last_value, finite=False)
        dtype = compute_dtype(torch.promote_types(rewards.dtype, values.dtype))
        # A product, as torch.compile would compile `torch.full` again for each number.
        given, last_value = last_value, (values.new_ones((), dtype=dtype) * number).expand(rows)
        if given is None and shape[time_dim]:
            message = "last_value must be given, as row {at} ends inside an episode"
            unfinished = over_features(_unfinished_rows(episodes, endings, mask), last_value)
            last_value = refuse(unfinished, message, last_value, math.nan)
    if final_values is None and endings is not None and not endings.next_step:
        values = _refuse_time_limits(check_real("values", values, shape, rewards), episodes, endings)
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
        terminated=None if endings is None else endings.terminated,
        extra=None if endings is None else endings.extra,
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


@fork_safe
def _unfinished_rows(episodes: Episodes, endings: Endings | None, mask: Tensor | None) -> Tensor:
    """The rows whose returns reach past step T-1."""
    axis, stops = episodes.time_dim, dones_of(episodes)
    if endings is not None and endings.extra is not None:
        stops = stops | endings.terminated
    unfinished = ~stops.select(axis, -1)
    if mask is None or (can_read(unfinished) and not unfinished.any()):
        return unfinished
    steps = torch.arange(1, episodes.shape[axis] + 1, dtype=torch.int32, device=mask.device)
    last_true, last_stop = ((flags.movedim(axis, -1) * steps).amax(-1) for flags in (mask, stops))
    return last_true > last_stop


@fork_safe
def _refuse_time_limits(values: Tensor, episodes: Episodes, endings: Endings) -> Tensor:
    """`values`, if no time limit lacks an extra step to bootstrap from."""
    known = endings.terminated if endings.extra is None else endings.terminated | endings.extra
    message = (
        "final_values must be given, as a time limit ends an episode at index {at}: it is the value of that "
        "episode's last observation. final_values=values is the common approximation"
    )
    return refuse(over_features(dones_of(episodes) & ~known, values), message, values, math.nan)
