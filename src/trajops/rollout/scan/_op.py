"""The two ops of a linear scan."""

from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.episodes._layout import without_time
from trajops.rollout.scan import _torch
from trajops.rollout.scan._job import Adjoint, Gradients, Recurrence


def _empty_gradients(job: Adjoint) -> Gradients:
    shape = job.grad_h.shape
    shapes = shape, (0,) if job.h is None else shape, without_time(shape, job.time_dim)
    return Gradients._make(map(job.grad_h.new_empty, shapes))


forward_op = define_op(
    "linear_scan",
    Recurrence,
    results=Tensor,
    bodies={"torch": _torch.forward, "numba": f"{__package__}._numba:forward"},
    fake=lambda job: job.x.new_empty(job.x.shape),
    differentiable=True,
)
backward_op = define_op(
    "linear_scan_backward",
    Adjoint,
    results=Gradients,
    bodies={"torch": _torch.backward, "numba": f"{__package__}._numba:backward"},
    fake=_empty_gradients,
    differentiable=True,
)
