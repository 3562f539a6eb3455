"""`n_step_returns`, from runs of steps that double in length: at most 2 log2(n) passes of torch's own ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_int, check_tensor, from_array
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.modes import is_eager
from trajops.episodes._episodes import Episodes
from trajops.episodes._layout import over_features, segment_ends
from trajops.rollout.returns._arguments import check_factor, check_rollout, cut_at_real_ends, promoted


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
    rewards, gamma = from_array(rewards), from_array(gamma)
    episodes = check_rollout(rewards, episodes, check_tensor("rewards", rewards).device, "rewards")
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
