"""A linear scan: its jobs, its portable body of log2(T) passes, and its derivative.

    h[t] = x[t] + (0 if cuts[t] else gates[t] * h[t - 1])

`state` stands before step 0. With `reverse`, read t + 1 for t - 1, and `state` stands after step T-1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.modes import at_this_size
from trajops._runtime.ops import Derivative, define_op
from trajops.episodes.layout import over_features, shifted, without_time


class ScanJob(NamedTuple):
    """Its tensors of numbers have one dtype, of at least 32 bits a float."""

    x: Tensor
    gates: Tensor  # Shaped as x, or as x less the axes of cuts.
    cuts: Tensor  # Bool, in the leading shape of x.
    state: Tensor | None  # None is zero.
    time_dim: int
    reverse: bool


class ScanBackwardJob(NamedTuple):
    grad_h: Tensor
    gates: Tensor
    cuts: Tensor
    state: Tensor | None
    h: Tensor | None  # Only the gates' gradient needs it.
    time_dim: int
    reverse: bool


class ScanGradients(NamedTuple):
    x: Tensor
    gates: Tensor  # One for each step, even if the steps share their gates. Empty without `h`.
    state: Tensor


def empty_gradients(job: ScanBackwardJob) -> ScanGradients:
    shape = job.grad_h.shape
    shapes = shape, (0,) if job.h is None else shape, without_time(shape, job.time_dim)
    return ScanGradients._make(map(job.grad_h.new_empty, shapes))


def forward(job: ScanJob) -> Tensor:
    # A product of many gates leaves float32's range long before h does.
    dtype = torch.promote_types(job.x.dtype, wide_dtype(job.x.device))

    def in_order(tensor: Tensor) -> Tensor:
        return (tensor.flip(job.time_dim) if job.reverse else tensor).movedim(job.time_dim, 0)

    h, cut = (
        in_order(at_this_size(job.x, job.time_dim)).to(dtype, copy=True),
        in_order(over_features(job.cuts, job.x)),
    )
    gates = torch.where(cut, 0, in_order(job.gates.expand_as(job.x)).to(dtype))
    state = h.new_zeros(()) if job.state is None else job.state.to(dtype)
    h = torch.cat([h[:1] + gates[:1] * torch.where(cut[:1], 0, state), h[1:]])
    reach = 1  # Each step's h, gate and cut stand for the run of that many steps that ends there.
    while reach < len(h):
        gate, is_cut = gates[reach:], cut[reach:]
        h = torch.cat([h[:reach], h[reach:] + gate * torch.where(is_cut, 0, h[:-reach])])
        is_cut = is_cut | cut[:-reach]
        products = torch.where(is_cut, 0, gate) * torch.where(is_cut, 0, gates[:-reach])
        gates, cut = torch.cat([gates[:reach], products]), torch.cat([cut[:reach], is_cut])
        reach *= 2
    h = h.movedim(0, job.time_dim)
    return (h.flip(job.time_dim) if job.reverse else h).to(job.x.dtype).contiguous()


def backward(job: ScanBackwardJob, scan: Callable[[ScanJob], Tensor] = forward) -> ScanGradients:
    """The gradient of x is the same `scan` the other way, with each gate and cut moved on by one step."""
    axis, onward = job.time_dim, -1 if job.reverse else 1
    gates, first = job.gates.conj().expand_as(job.grad_h), -1 if job.reverse else 0
    later_gates, cuts = shifted(gates, -onward, axis), shifted(job.cuts, -onward, axis)
    grad_x = scan(ScanJob(job.grad_h, later_gates, cuts, None, axis, not job.reverse))
    grad_state = product_unless(*(part.select(axis, first) for part in (job.cuts, grad_x, gates)))
    grad_gates = grad_x.new_empty(0)
    if job.h is not None:
        before = shifted(job.h, onward, axis, job.state)
        grad_gates = product_unless(job.cuts, grad_x, before.conj())
    return ScanGradients(grad_x, grad_gates.contiguous(), grad_state.contiguous())


def product_unless(cuts: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """0 at the cuts. Both factors are selected, so that no derivative multiplies a NaN by 0 there."""
    cuts = over_features(cuts, a)
    return torch.where(cuts, 0, a) * torch.where(cuts, 0, b)


def _saving(job: ScanJob, wanted: Sequence[bool]) -> tuple[Tensor, tuple, tuple]:
    h = scan_op(job)
    return h, (job.gates, job.cuts, job.state, h if wanted[1] else None), (job.time_dim, job.reverse)


def _vjp(saved: tuple, numbers: tuple, backend: str, grad_h: Tensor) -> tuple[Tensor | None, ...]:
    job = ScanBackwardJob(grad_h, *saved, *numbers)
    grads = backward(job, scan_op) if torch.is_grad_enabled() else backward_op(job, backend)
    return grads.x, None if job.h is None else grads.gates.sum_to_size(job.gates.shape), grads.state


scan_op = define_op(
    "linear_scan",
    ScanJob,
    results=Tensor,
    bodies={
        "torch": forward,
        "numba": "trajops.rollout.scan.cpu:forward",
        "triton": "trajops.rollout.scan.gpu:forward",
    },
    fake=lambda job: job.x.new_empty(job.x.shape),
    differentiable=True,
    derivative=Derivative(("x", "gates", "state"), _saving, _vjp),
)
backward_op = define_op(
    "linear_scan_backward",
    ScanBackwardJob,
    results=ScanGradients,
    bodies={
        "torch": backward,
        "numba": "trajops.rollout.scan.cpu:backward",
        "triton": "trajops.rollout.scan.gpu:backward",
    },
    fake=empty_gradients,
    differentiable=True,
)
