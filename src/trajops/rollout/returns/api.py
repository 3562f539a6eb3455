"""`gae`, `vtrace`, `lambda_returns` and `n_step_returns`, and the checks that they share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import (
    TensorLike,
    can_read,
    check_device,
    check_float,
    check_float_tensor,
    check_int,
    describe,
    from_array,
    tensor_of,
)
from trajops._runtime.dtypes import as_dtype, compute_dtype
from trajops._runtime.modes import is_eager, savable
from trajops._runtime.threads import fork_safe
from trajops._runtime.values import as_flags, refuse
from trajops.episodes.episodes import (
    Episodes,
    dones_of,
    endings_of,
    fitted_to_rewards,
    marks_of,
    real_ends_of,
)
from trajops.episodes.flags import Endings, check_terminated
from trajops.episodes.layout import over_features, segment_ends, without_time
from trajops.rollout.returns.lambdas import LambdaJob, lambdas_op
from trajops.rollout.returns.op import ReturnsJob, returns_op


def check_rollout(
    rewards: Any, name: str, values: Any, episodes: Episodes
) -> tuple[Tensor, Tensor, Episodes]:
    """The rewards, the floats `values` in their shape, and the episodes fitted to both."""
    rewards, values = tensor_of("rewards", rewards), check_float_tensor(name, tensor_of(name, values))
    check_device("rewards", rewards, values.device, name)
    episodes = fitted_to_rewards(episodes, rewards)
    return rewards, check_real(name, values, rewards.shape, rewards), episodes


def check_real(name: str, value: object, shape: Sequence[int], rewards: Tensor) -> Tensor:
    """A tensor of real numbers beside `rewards`, from a tensor or an array."""
    tensor = tensor_of(name, value)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)}, as rewards has {list(rewards.shape)}, "
            f"got shape {list(tensor.shape)}"
        )
    if tensor.dtype.is_complex:
        raise TypeError(f"{name} must be real, got {describe(tensor)}")
    if tensor.device != rewards.device:
        check_device(name, tensor, rewards.device, "rewards")
    return tensor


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


def check_factors(
    gamma: Any, lam: Any, rewards: Tensor, episodes: Episodes
) -> tuple[float, Tensor | None, float, Tensor | None, torch.dtype]:
    """`check_factor` of both, and the dtype that they widen the rewards to."""
    if type(gamma) is type(lam) is float and 0 <= gamma <= 1 and 0 <= lam <= 1:
        return gamma, None, lam, None, rewards.dtype
    gamma, lam = from_array(gamma), from_array(lam)
    checked = *check_factor("gamma", gamma, rewards, episodes), *check_factor("lam", lam, rewards, episodes)
    return *checked, promoted(rewards.dtype, gamma, lam)


def promoted(dtype: torch.dtype, *factors: object) -> torch.dtype:
    """As in torch's arithmetic, a number or a 0-d tensor does not widen a float."""
    for factor in factors:
        if isinstance(factor, Tensor) and factor.ndim and factor.is_floating_point():
            dtype = torch.promote_types(dtype, factor.dtype)
    return dtype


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
        log_ratios=tensor_of("log_ratios", log_ratios),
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
    rewards, values, episodes = check_rollout(rewards, "values", values, episodes)
    shape, device, time_dim = rewards.shape, rewards.device, episodes.time_dim
    gamma, gammas, lam, lams, dtype = check_factors(gamma, lam, rewards, episodes)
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
    if isinstance(last_value, (Tensor, np.ndarray)):
        last_value = check_real("last_value", last_value, rows, rewards)
    else:
        number = 0.0 if last_value is None else check_float("last_value", last_value, finite=False)
        wide = compute_dtype(torch.promote_types(dtype, values.dtype))
        # A product, as torch.compile would compile `torch.full` again for each number.
        given, last_value = last_value, (values.new_ones((), dtype=wide) * number).expand(rows)
        if given is None and shape[time_dim]:
            message = "last_value must be given, as row {at} ends inside an episode"
            unfinished = over_features(_unfinished_rows(episodes, endings, mask), last_value)
            last_value = refuse(unfinished, message, last_value, math.nan)
    if final_values is None and endings is not None and not endings.next_step:
        values = _refuse_time_limits(values, episodes, endings)
    flags, are_dones, edge = marks_of(episodes)
    job = ReturnsJob(
        rewards=rewards if rewards.dtype == dtype else rewards.to(dtype),
        values=values,
        last_value=last_value,
        log_ratios=None if log_ratios is None else check_real("log_ratios", log_ratios, shape, rewards),
        terminated=None if endings is None else endings.terminated,
        extra=None if endings is None else endings.extra,
        final_values=None
        if final_values is None
        else check_real("final_values", final_values, shape, rewards),
        mask=mask,
        flags=flags,
        are_dones=are_dones,
        edge=edge,
        time_dim=time_dim,
        gamma=gamma,
        lam=lam,
        gammas=gammas,
        lams=lams,
        rho_clip=rho_clip,
        c_clip=c_clip,
    )
    advantages, targets = returns_op(job)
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


def lambda_returns(
    rewards: Tensor,
    next_values: Tensor,
    episodes: Episodes,
    *,
    terminated: TensorLike | None = None,
    gamma: Tensor | float = 0.99,
    lam: Tensor | float = 0.95,
) -> Tensor:
    """The returns of TD(lambda) (Sutton 1988), shaped as `rewards`::

        G[t] = rewards[t] + gamma[t] * ((1 - lam[t]) * next_values[t] + lam[t] * G[t + 1])

    At step T-1 and at a time limit, G[t + 1] is `next_values[t]`. At a terminal step, G[t] = rewards[t], and
    at an extra step 0. They are differentiable in `rewards`, `next_values`, `gamma` and `lam`.

    If `gamma` or `lam` needs a gradient, the call is a few torch ops around a `linear_scan`, and not one
    kernel.

    Args:
        rewards: `[*episodes.shape, ...]`.
        next_values: shaped as `rewards`: the value of the state that each step leads to.
        episodes: the boundaries. They must say whether step T-1 ends an episode.
        terminated: shaped as the flags, in place of `episodes.terminated`: which of the episodes' last real
            steps are terminal. The others are time limits. Without either, all are terminal.
        gamma, lam: from 0 to 1: a number, a 0-d tensor, or a tensor shaped as the flags or as `rewards`.

    >>> episodes = Episodes.from_dones([1, 0], time_dim=0)
    >>> lambda_returns(torch.ones(2), torch.tensor([10.0, 20.0]), episodes, gamma=0.5)
    tensor([ 1., 11.])
    """
    rewards, next_values, episodes = check_rollout(rewards, "next_values", next_values, episodes)
    gamma, gammas, lam, lams, dtype = check_factors(gamma, lam, rewards, episodes)
    dtype = dtype if dtype == next_values.dtype else torch.promote_types(dtype, next_values.dtype)
    rewards, dones, terminal = cut_at_real_ends(rewards, episodes, terminated)
    wide = compute_dtype(dtype)
    job = LambdaJob(
        x=as_dtype(wide, rewards),
        next_values=as_dtype(wide, next_values),
        gammas=None if gammas is None else as_dtype(wide, gammas),
        lams=None if lams is None else as_dtype(wide, lams),
        dones=dones,
        terminal=terminal,
        time_dim=episodes.time_dim,
        gamma=gamma,
        lam=lam,
    )
    return as_dtype(dtype, lambdas_op(job))


class _Runs(NamedTuple):
    """For each step, the run of steps that begins there."""

    returns: Tensor
    discounts: Tensor
    steps: Tensor
    ended: Tensor  # Whether it holds a done or step T-1.


def n_step_returns(
    rewards: Tensor,
    episodes: Episodes,
    n: int,
    *,
    terminated: TensorLike | None = None,
    gamma: Tensor | float = 0.99,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each step, the discounted sum of the next `n` rewards, or of fewer if its episode or window ends.

    The n-step target is `returns[t] + discounts[t] * value`, with the value of the state after step
    `t + steps[t] - 1`. Nothing carries a gradient.

    Args:
        rewards: `[*episodes.shape, ...]`.
        episodes, terminated, gamma: as in `lambda_returns`.
        n: at least 1.

    Returns:
        `returns` and `discounts`, shaped as `rewards`, and `steps`, int64 and shaped as the flags. A discount
        is 0 after a terminal step. At an extra step, the return and the discount are 0, and `steps` is 1.

    >>> episodes = Episodes.from_dones([0, 1, 0], time_dim=0)
    >>> n_step_returns(torch.tensor([1.0, 2.0, 4.0]), episodes, 2, gamma=0.5)
    (tensor([2., 2., 4.]), tensor([0.0000, 0.0000, 0.5000]), tensor([2, 1, 1]))
    """
    rewards, gamma = tensor_of("rewards", rewards), from_array(gamma)
    episodes = fitted_to_rewards(episodes, rewards)
    axis = episodes.time_dim
    n = check_int("n", n, minimum=1)
    n = min(n, max(episodes.shape[axis], 1) if is_eager() else 2**31)  # A graph may meet a longer rollout.
    dtype = promoted(rewards.dtype, gamma)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    gamma, gammas = check_factor("gamma", gamma, rewards, episodes)
    rewards, dones, terminal = cut_at_real_ends(rewards.detach(), episodes, terminated)
    returns = rewards.to(compute_dtype(dtype), memory_format=torch.contiguous_format, copy=True)
    factors = returns.new_ones(()) * gamma if gammas is None else gammas.detach().to(returns.dtype)
    terminal = over_features(dones if terminal is None else terminal, returns)
    runs = one = _Runs(
        returns=returns,
        discounts=torch.where(terminal, 0, factors).expand_as(returns),
        steps=torch.ones_like(dones, dtype=torch.int64),
        ended=segment_ends(dones, axis),
    )
    digits, length = [], 1
    while n > 1:
        digits.append(n % 2)
        n //= 2
    for digit in reversed(digits):
        runs, length = _join(runs, length, runs, axis), 2 * length
        if digit == 1:
            runs, length = _join(runs, length, one, axis), length + 1
    return runs.returns.to(dtype).contiguous(), runs.discounts.to(dtype).contiguous(), runs.steps.contiguous()


def _join(early: _Runs, length: int, late: _Runs, axis: int) -> _Runs:
    """Each `early` run that has its whole `length`, and then the `late` one that follows it."""
    # What rolls round from the window's start meets only runs that have ended.
    returns, discounts, steps, ended = (part.roll(-length, axis) for part in late)
    stays = over_features(early.ended, returns)
    return _Runs(
        returns=torch.where(stays, early.returns, early.returns.addcmul(early.discounts, returns)),
        discounts=torch.where(stays, early.discounts, early.discounts * discounts),
        steps=torch.where(early.ended, early.steps, steps + length),
        ended=early.ended | ended,
    )
