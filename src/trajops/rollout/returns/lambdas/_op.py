"""The two ops of `lambda_returns`, and the autograd node that joins them."""

from typing import Any

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend
from trajops._runtime.modes import in_export, needs_gradient
from trajops._runtime.ops import define_op, needs_torch_ops
from trajops.rollout.returns.lambdas import _torch
from trajops.rollout.returns.lambdas._job import Gradients, Job

_forward_op = define_op(
    "lambda_returns",
    Job,
    results=Tensor,
    bodies={"torch": _torch.forward, "numba": f"{__package__}._numba:forward"},
    fake=lambda job: job.x.new_empty(job.x.shape),
    differentiable=True,
)
_backward_op = define_op(
    "lambda_returns_backward",
    Job,
    results=Gradients,
    bodies={"torch": _torch.backward, "numba": f"{__package__}._numba:backward"},
    fake=lambda job: Gradients(job.x.new_empty(job.x.shape), job.x.new_empty(job.x.shape)),
    differentiable=True,
)


def returns_of(job: Job) -> Tensor:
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
        job = Job._make(fields)
        ctx.backend, ctx.numbers = chosen_backend(), (job.time_dim, job.gamma, job.lam)
        ctx.save_for_backward(job.gammas, job.lams, job.dones, job.terminal)
        return _forward_op(job)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = _backward_op(Job(grad, None, *ctx.saved_tensors, *ctx.numbers), ctx.backend)
        return *grads, *[None] * (len(Job._fields) - len(grads))
