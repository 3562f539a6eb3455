"""The ops behind `stack_frames`."""

from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.rollout.stack import _torch
from trajops.rollout.stack._job import Job, Slots

stack = define_op(
    "stack_frames",
    Job,
    results=Tensor,
    bodies={
        "torch": _torch.stack,
        "numba": "trajops.rollout.stack._numba.body:stack",
        "triton": "trajops.rollout.stack._triton:stack",
    },
    fake=lambda job: job.x.new_empty(job.result_shape(), dtype=job.result_dtype()),
    differentiable=True,
)
stack_into = define_op(
    "stack_frames_into",
    Job,
    results=None,
    bodies={
        "torch": _torch.stack_into,
        "numba": "trajops.rollout.stack._numba.body:stack_into",
        "triton": "trajops.rollout.stack._triton:stack_into",
    },
    fake=lambda job: None,
    mutates=["out"],
)
add_to_frames = define_op(
    "add_to_frames",
    Slots,
    results=Tensor,
    bodies={"torch": _torch.add_to_frames, "numba": "trajops.rollout.stack._numba.unstack:add_to_frames"},
    fake=lambda job: job.gradient.new_empty(job.frames, job.gradient.shape[1], job.gradient.shape[3]),
    differentiable=True,
)
