"""A linear scan as a sum of products over the steps of a segment, in differentiable ops."""

import torch

from tests.oracles.episodes import rows_of


def linear_scan(gates, x, starts, dones, time_dim, state=None, reverse=False):
    gates, cuts, far_cuts = gates.expand_as(x), *((dones, starts) if reverse else (starts, dones))
    h, final = torch.zeros_like(x), torch.zeros_like(x.select(time_dim, 0))
    for row, steps in rows_of(starts.shape, time_dim):
        steps = steps[::-1] if reverse else steps
        for t, now in enumerate(steps):
            total, weight = 0, 1
            for step in reversed(steps[: t + 1]):
                total, weight = total + weight * x[step], weight * gates[step]
                if cuts[step]:
                    break
            else:
                total = total if state is None else total + weight * state[row]
            h[now] = total
        if not far_cuts[steps[-1]]:
            final[row] = total
    return h, final
