"""Lambda-returns as a linear scan with a few ops around it: the job, the portable body and the derivative."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.ops import Derivative, define_op
from trajops.episodes.layout import over_features, segment_ends, shifted
from trajops.rollout.scan.op import ScanJob, product_unless, scan_op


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
    return scan_op(ScanJob(x, gates, ends, None, job.time_dim, reverse=True))


def backward(job: LambdaJob) -> LambdaGradients:
    ends, terminal, gates, weights = _coefficients(job)
    axis = job.time_dim
    grad = scan_op(ScanJob(job.x, shifted(gates, 1, axis), shifted(ends, 1, axis), None, axis, False))
    return LambdaGradients(grad, product_unless(terminal, weights, grad).contiguous())


def _coefficients(job: LambdaJob) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where a return ends, where it ends for good, and the weights of the next return and the next value."""
    one = job.x.new_ones(())
    gamma = one * job.gamma if job.gammas is None else job.gammas
    lam = one * job.lam if job.lams is None else job.lams
    ends = segment_ends(job.dones, job.time_dim)
    lam = torch.where(over_features(ends, job.x), 0, lam).expand_as(job.x)
    return ends, job.dones if job.terminal is None else job.terminal, gamma * lam, gamma * (1 - lam)


def _saving(job: LambdaJob, wanted: Sequence[bool]) -> tuple[Tensor, tuple, tuple]:
    return (
        lambdas_op(job),
        (job.gammas, job.lams, job.dones, job.terminal),
        (job.time_dim, job.gamma, job.lam),
    )


def _vjp(saved: tuple, numbers: tuple, backend: str, grad: Tensor) -> LambdaGradients:
    return _backward_op(LambdaJob(grad, None, *saved, *numbers), backend)


lambdas_op = define_op(
    "lambda_returns",
    LambdaJob,
    results=Tensor,
    bodies={"torch": forward, "numba": "trajops.rollout.returns.lambdas_cpu:forward"},
    fake=lambda job: job.x.new_empty(job.x.shape),
    differentiable=True,
    derivative=Derivative(("x", "next_values"), _saving, _vjp),
)
_backward_op = define_op(
    "lambda_returns_backward",
    LambdaJob,
    results=LambdaGradients,
    bodies={"torch": backward, "numba": "trajops.rollout.returns.lambdas_cpu:backward"},
    fake=lambda job: LambdaGradients(job.x.new_empty(job.x.shape), job.x.new_empty(job.x.shape)),
    differentiable=True,
)
