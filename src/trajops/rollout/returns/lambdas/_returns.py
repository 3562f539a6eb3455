"""`lambda_returns`."""

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_float_tensor, from_array
from trajops._runtime.dtypes import as_dtype, compute_dtype
from trajops._runtime.modes import distinct, savable
from trajops.episodes._episodes import Episodes
from trajops.rollout.returns._arguments import (
    check_factor,
    check_real,
    check_rollout,
    cut_at_real_ends,
    promoted,
)
from trajops.rollout.returns.lambdas._job import Job
from trajops.rollout.returns.lambdas._op import returns_of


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
    rewards, next_values, gamma, lam = map(from_array, (rewards, next_values, gamma, lam))
    episodes = check_rollout(
        rewards, episodes, check_float_tensor("next_values", next_values).device, "next_values"
    )
    check_real("next_values", next_values, rewards.shape, rewards)
    dtype = promoted(torch.promote_types(rewards.dtype, next_values.dtype), gamma, lam)
    gamma, gammas = check_factor("gamma", gamma, rewards, episodes)
    lam, lams = check_factor("lam", lam, rewards, episodes)
    rewards, dones, terminal = cut_at_real_ends(rewards, episodes, terminated)
    wide = compute_dtype(dtype)
    job = Job(
        x=as_dtype(wide, rewards),
        next_values=as_dtype(wide, distinct(next_values, rewards)),
        gammas=None if gammas is None else savable(as_dtype(wide, gammas)),
        lams=None if lams is None else savable(as_dtype(wide, lams)),
        dones=savable(dones),
        terminal=savable(terminal),
        time_dim=episodes.time_dim,
        gamma=gamma,
        lam=lam,
    )
    return as_dtype(dtype, returns_of(job))
