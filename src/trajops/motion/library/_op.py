"""The library's ops: a lookup of all fields, and the velocity or some columns of one."""

from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.motion.library._lookup import Lookup, read
from trajops.motion.library._torch import Columns, Velocity, take_columns, velocity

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
columns_op = define_op(
    "take_columns",
    Columns,
    results=Tensor,
    bodies={"torch": take_columns, "numba": "trajops.motion.library._numba:take_columns"},
    fake=lambda job: job.values.new_empty(job.shape),
    differentiable=True,
)
