"""The library's ops: a lookup of all fields, and the velocity of one."""

from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.motion.library._lookup import Lookup, read
from trajops.motion.library._torch import Velocity, velocity

lookup_op = define_op(
    "read_frames",
    Lookup,
    results=list[Tensor],
    bodies={
        "torch": read,
        "numba": "trajops.motion.library._numba:read",
        "triton": "trajops.motion.library._triton:read",
    },
    fake=lambda job: [values.new_empty((job.clip.numel(), *values.shape[1:])) for values in job.fields],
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
