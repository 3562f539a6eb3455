"""The ops that read a field: at rows, between pairs of rows, and its velocity. Rows must be in range."""

from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.motion.library._torch import Blend, Gather, Velocity, blend, gather, velocity

gather_op = define_op(
    "gather_frames",
    Gather,
    results=Tensor,
    bodies={"torch": gather, "numba": "trajops.motion.library._numba:gather"},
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
