"""Lambda-returns as a linear scan with a few ops around it: the job, the portable body and the derivative."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend
from trajops._runtime.modes import in_export, needs_gradient
from trajops._runtime.ops import define_op, needs_torch_ops
from trajops.episodes.layout import over_features, segment_ends, shifted
from trajops.rollout.scan.op import ScanJob, product_unless, scan


class LambdaJob(NamedTuple):
    """Its tensors of numbers have one shape, and one dtype of at least 32 bits."""

    x: Tensor  # The rewards, or in the backward pass the gradient of the returns.
    next_values: Tensor | None  # None in the backward pass.
    gammas: Tensor | None  # If given, these two replace the numbers below.
    lams: Tensor | None
    dones: Tensor  # Bool.
    terminal: Tensor | None  # Bool: some of the dones. None is all of them.
    time_dim: int
    gamma: float
    lam: float


class LambdaGradients(NamedTuple):
    rewards: Tensor
    next_values: Tensor


def forward(job: LambdaJob) -> Tensor:
    assert job.next_values is not None
    ends, terminal, gates, weights = _coefficients(job)
    x = job.x + product_unless(terminal, weights, job.next_values)
    return scan(ScanJob(x, gates, ends, None, job.time_dim, reverse=True))


def backward(job: LambdaJob) -> LambdaGradients:
    ends, terminal, gates, weights = _coefficients(job)
    axis = job.time_dim
    grad = scan(ScanJob(job.x, shifted(gates, 1, axis), shifted(ends, 1, axis), None, axis, False))
    return LambdaGradients(grad, product_unless(terminal, weights, grad).contiguous())


def _coefficients(job: LambdaJob) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where a return ends, where it ends for good, and the weights of the next return and the next value."""
    one = job.x.new_ones(())
    gamma = one * job.gamma if job.gammas is None else job.gammas
    lam = one * job.lam if job.lams is None else job.lams
    ends = segment_ends(job.dones, job.time_dim)
    lam = torch.where(over_features(ends, job.x), 0, lam).expand_as(job.x)
    return ends, job.dones if job.terminal is None else job.terminal, gamma * lam, gamma * (1 - lam)


_forward_op = define_op(
    "lambda_returns",
    LambdaJob,
    results=Tensor,
    bodies={"torch": forward, "numba": "trajops.rollout.returns.lambdas_cpu:forward"},
    fake=lambda job: job.x.new_empty(job.x.shape),
    differentiable=True,
)
_backward_op = define_op(
    "lambda_returns_backward",
    LambdaJob,
    results=LambdaGradients,
    bodies={"torch": backward, "numba": "trajops.rollout.returns.lambdas_cpu:backward"},
    fake=lambda job: LambdaGradients(job.x.new_empty(job.x.shape), job.x.new_empty(job.x.shape)),
    differentiable=True,
)


def returns_of(job: LambdaJob) -> Tensor:
    """The node serves the rewards and the next values. Other derivatives follow the portable body."""
    if (
        not needs_gradient(job.x, job.next_values)
        or needs_gradient(job.gammas, job.lams)
        or needs_torch_ops()
        or in_export()
    ):
        return _forward_op(job)
    return _Returns.apply(*job)


class _Returns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *fields: Any) -> Tensor:
        job = LambdaJob._make(fields)
        ctx.backend, ctx.numbers = chosen_backend(), (job.time_dim, job.gamma, job.lam)
        ctx.save_for_backward(job.gammas, job.lams, job.dones, job.terminal)
        return _forward_op(job)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = _backward_op(LambdaJob(grad, None, *ctx.saved_tensors, *ctx.numbers), ctx.backend)
        return *grads, *[None] * (len(LambdaJob._fields) - len(grads))
