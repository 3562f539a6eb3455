"""The ops that read a field: at rows, between pairs of rows, and its velocity. Rows must be in range."""

import torch
from torch import Tensor

from trajops._runtime.memory import empty
from trajops._runtime.ops import define_op
from trajops.motion.library._torch import Blend, Gather, Velocity, blend, gather, velocity


def _gather_on_cpu(job: Gather) -> Tensor:
    """Torch's kernel, writing to huge pages: faulting small pages in would take longer than the copy."""
    result = empty((len(job.rows), *job.values.shape[1:]), job.values.dtype)
    return torch.index_select(job.values.detach(), 0, job.rows, out=result)


gather_op = define_op(
    "gather_frames",
    Gather,
    results=Tensor,
    bodies={"torch": gather, "numba": _gather_on_cpu},
    fake=lambda job: job.values.new_empty((*job.rows.shape, *job.values.shape[1:])),
    differentiable=True,
)
blend_op = define_op(
    "blend_frames",
    Blend,
    results=Tensor,
    bodies={"torch": blend, "numba": "trajops.motion.library._numba:blend"},
    fake=lambda job: job.values.new_empty((*job.lower.shape, *job.values.shape[1:])),
    differentiable=True,
)
velocity_op = define_op(
    "frame_velocities",
    Velocity,
    results=Tensor,
    bodies={"torch": velocity, "numba": "trajops.motion.library._numba:velocity"},
    fake=lambda job: job.values.new_empty(job.shape),
    differentiable=True,
)
