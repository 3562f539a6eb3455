"""The two ops of a linear scan."""

from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.rollout.scan import _torch
from trajops.rollout.scan._job import Adjoint, Gradients, Recurrence, empty_gradients

forward_op = define_op(
    "linear_scan",
    Recurrence,
    results=Tensor,
    bodies={
        "torch": _torch.forward,
        "numba": f"{__package__}._numba:forward",
        "triton": f"{__package__}._triton.body:forward",
    },
    fake=lambda job: job.x.new_empty(job.x.shape),
    differentiable=True,
)
backward_op = define_op(
    "linear_scan_backward",
    Adjoint,
    results=Gradients,
    bodies={
        "torch": _torch.backward,
        "numba": f"{__package__}._numba:backward",
        "triton": f"{__package__}._triton.body:backward",
    },
    fake=empty_gradients,
    differentiable=True,
)
