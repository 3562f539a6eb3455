"""The scan in torch's own ops, which have every derivative: log2(T) passes that double its reach."""

from collections.abc import Callable

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.modes import at_this_size
from trajops.episodes._layout import over_features, shifted
from trajops.rollout.scan._job import Adjoint, Gradients, Recurrence


def forward(job: Recurrence) -> Tensor:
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


def backward(job: Adjoint, scan: Callable[[Recurrence], Tensor] = forward) -> Gradients:
    """The gradient of x is the same `scan` the other way, with each gate and cut moved on by one step."""
    axis, onward = job.time_dim, -1 if job.reverse else 1
    gates, first = job.gates.conj().expand_as(job.grad_h), -1 if job.reverse else 0
    later_gates, cuts = shifted(gates, -onward, axis), shifted(job.cuts, -onward, axis)
    grad_x = scan(Recurrence(job.grad_h, later_gates, cuts, None, axis, not job.reverse))
    grad_state = product_unless(*(part.select(axis, first) for part in (job.cuts, grad_x, gates)))
    grad_gates = grad_x.new_empty(0)
    if job.h is not None:
        before = shifted(job.h, onward, axis, job.state)
        grad_gates = product_unless(job.cuts, grad_x, before.conj())
    return Gradients(grad_x, grad_gates.contiguous(), grad_state.contiguous())


def product_unless(cuts: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """0 at the cuts. Both factors are selected, so that no derivative multiplies a NaN by 0 there."""
    cuts = over_features(cuts, a)
    return torch.where(cuts, 0, a) * torch.where(cuts, 0, b)
