"""Advantages and targets as the papers' sums over later steps, in float64."""

import torch

from tests.oracles.episodes import rows_of, segments_of


def _futures(values, dones, time_dim, last_value, terminated, final_values):
    """For each step: it and the later steps of its segment, each with the value of the state it leads to."""
    for row, steps in rows_of(dones.shape, time_dim):
        future = []
        for t, step in reversed(list(enumerate(steps))):
            if not dones[step]:
                future = [(step, last_value[row] if step == steps[-1] else values[steps[t + 1]]), *future]
            else:
                future = [(step, 0.0 if terminated is None or terminated[step] else final_values[step])]
            yield future


def _doubles(*tensors):
    return [None if tensor is None else tensor.double().cpu().numpy() for tensor in tensors]


def gae(
    rewards, values, dones, time_dim, *, last_value, terminated=None, final_values=None, gamma=0.99, lam=0.95
):
    rewards, values, last_value, final_values = _doubles(rewards, values, last_value, final_values)
    advantages = values.copy()
    for future in _futures(values, dones, time_dim, last_value, terminated, final_values):
        errors = [rewards[step] + gamma * following - values[step] for step, following in future]
        advantages[future[0][0]] = sum((gamma * lam) ** k * error for k, error in enumerate(errors))
    return torch.tensor(advantages), torch.tensor(advantages + values)


def vtrace(
    rewards, values, log_ratios, dones, time_dim, *, last_value, terminated=None, final_values=None,
    gamma=0.99, rho_clip=1.0, c_clip=1.0,
):  # fmt: skip
    ratios = log_ratios.double().exp()
    rho, c = _doubles(ratios.clamp(max=rho_clip), ratios.clamp(max=c_clip))
    rewards, values, last_value, final_values = _doubles(rewards, values, last_value, final_values)
    advantages, targets = values.copy(), values.copy()
    for future in _futures(values, dones, time_dim, last_value, terminated, final_values):
        now, weight = future[0][0], 1.0
        for step, following in future:
            targets[now] += weight * rho[step] * (rewards[step] + gamma * following - values[step])
            weight = weight * gamma * c[step]
        next_target = targets[future[1][0]] if len(future) > 1 else future[0][1]
        advantages[now] = rho[now] * (rewards[now] + gamma * next_target - values[now])
    return torch.tensor(advantages), torch.tensor(targets)


def _at(factor, step):
    return factor[step] if isinstance(factor, torch.Tensor) and factor.ndim else factor


def _later_steps(dones, time_dim):
    """For each step: it and the later steps of its segment."""
    for segment in segments_of(dones, time_dim):
        yield from (segment[t:] for t in range(len(segment)))


def n_step_returns(rewards, dones, time_dim, n, *, terminated=None, gamma=0.99):
    returns, discounts = torch.zeros_like(rewards), torch.ones_like(rewards)
    steps = torch.zeros_like(dones, dtype=torch.int64)
    for later in _later_steps(dones, time_dim):
        now = later[0]
        for step in later[:n]:
            returns[now] += discounts[now] * rewards[step]
            terminal = dones[step] and (terminated is None or terminated[step])
            discounts[now] *= 0 if terminal else _at(gamma, step)
            steps[now] += 1
    return returns, discounts, steps


def lambda_returns(rewards, next_values, dones, time_dim, *, terminated=None, gamma=0.99, lam=0.95):
    """The mixture of all n-step returns, in differentiable ops."""
    returns = torch.zeros_like(rewards)
    for later in _later_steps(dones, time_dim):
        total, discount, weight, mixture = 0, 1, 1, 0
        for step in later:
            total, discount = total + discount * rewards[step], discount * _at(gamma, step)
            terminal = dones[step] and (terminated is None or terminated[step])
            stops = 1 if step == later[-1] else 1 - _at(lam, step)
            mixture = mixture + weight * stops * (total + (0 if terminal else discount * next_values[step]))
            weight = weight * _at(lam, step)
        returns[later[0]] = mixture
    return returns


def masked_gae(rewards, values, dones, time_dim, mask, *, last_value, terminated, final_values, gamma, lam):
    """Walks from each true step to the next true one, or to a done before it."""
    advantages = torch.zeros_like(values)
    for row, steps in rows_of(dones.shape, time_dim):
        for t in reversed([t for t, step in enumerate(steps) if mask[step]]):
            following, later = last_value[row], 0
            for ahead in steps[t:]:
                if ahead != steps[t] and mask[ahead]:
                    following, later = values[ahead], advantages[ahead]
                    break
                if dones[ahead]:
                    following = 0 if terminated[ahead] else final_values[ahead]
                    break
            step = steps[t]
            advantages[step] = (
                rewards[step] + _at(gamma, step) * (following + _at(lam, step) * later) - values[step]
            )
    return advantages, torch.where(
        mask.view(*mask.shape, *[1] * (values.ndim - mask.ndim)), advantages + values, 0
    )
