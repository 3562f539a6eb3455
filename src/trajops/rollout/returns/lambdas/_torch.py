"""Lambda-returns as a few differentiable ops around a linear scan."""

import torch
from torch import Tensor

from trajops.episodes._layout import over_features, segment_ends, shifted
from trajops.rollout.returns.lambdas._job import Gradients, Job
from trajops.rollout.scan._autograd import scan
from trajops.rollout.scan._job import Recurrence
from trajops.rollout.scan._torch import product_unless


def forward(job: Job) -> Tensor:
    assert job.next_values is not None
    ends, terminal, gates, weights = _coefficients(job)
    x = job.x + product_unless(terminal, weights, job.next_values)
    return scan(Recurrence(x, gates, ends, None, job.time_dim, reverse=True))


def backward(job: Job) -> Gradients:
    ends, terminal, gates, weights = _coefficients(job)
    axis = job.time_dim
    grad = scan(Recurrence(job.x, shifted(gates, 1, axis), shifted(ends, 1, axis), None, axis, False))
    return Gradients(grad, product_unless(terminal, weights, grad).contiguous())


def _coefficients(job: Job) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where a return ends, where it ends for good, and the weights of the next return and the next value."""
    one = job.x.new_ones(())
    gamma = one * job.gamma if job.gammas is None else job.gammas
    lam = one * job.lam if job.lams is None else job.lams
    ends = segment_ends(job.dones, job.time_dim)
    lam = torch.where(over_features(ends, job.x), 0, lam).expand_as(job.x)
    return ends, job.dones if job.terminal is None else job.terminal, gamma * lam, gamma * (1 - lam)
