"""A linear scan as one autograd node."""

from typing import Any

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend
from trajops._runtime.modes import distinct, in_export, needs_gradient, savable
from trajops._runtime.ops import needs_torch_ops
from trajops.rollout.scan import _torch
from trajops.rollout.scan._job import Adjoint, Recurrence
from trajops.rollout.scan._op import backward_op, forward_op


def scan(job: Recurrence) -> Tensor:
    """h, with derivatives of any order."""
    if not needs_gradient(job.x, job.gates, job.state) or needs_torch_ops() or in_export():
        return forward_op(job)
    state = None if job.state is None else job.state.clone()  # So that the caller may overwrite it.
    gates = savable(distinct(job.gates, job.x))
    return _Scan.apply(job.x, gates, savable(job.cuts), state, job.time_dim, job.reverse)


class _Scan(torch.autograd.Function):
    """It needs no `setup_context` or vmap rule, as a transform takes the portable body."""

    @staticmethod
    def forward(ctx: Any, *fields: Any) -> Tensor:
        job = Recurrence._make(fields)
        h = forward_op(job)
        ctx.backend, ctx.time_dim, ctx.reverse = chosen_backend(), job.time_dim, job.reverse
        ctx.save_for_backward(job.gates, job.cuts, job.state, h if ctx.needs_input_grad[1] else None)
        return h

    @staticmethod
    def backward(ctx: Any, grad_h: Tensor) -> tuple[Tensor | None, ...]:
        gates, cuts, state, h = ctx.saved_tensors
        job = Adjoint(grad_h, gates, cuts, state, h, ctx.time_dim, ctx.reverse)
        grads = _torch.backward(job, scan) if torch.is_grad_enabled() else backward_op(job, ctx.backend)
        grad_gates = None if h is None else grads.gates.sum_to_size(gates.shape)
        return grads.x, grad_gates, None, None if state is None else grads.state, None, None
