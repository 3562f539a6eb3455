"""The range check of indices. It is an op, so that it sees their values under `torch.compile` and `vmap`."""

from typing import NamedTuple

from torch import Tensor

from trajops._runtime.modes import in_onnx_export
from trajops._runtime.ops import define_op


class _Indices(NamedTuple):
    values: Tensor
    name: str
    lowest: int
    highest: int


def checked_indices(name: str, values: Tensor, lowest: int, highest: int) -> Tensor:
    """A copy of `values`. One out of range raises on a CPU; elsewhere a check would wait, so it is clamped.

    Use the copy: a compiler drops a check whose result is unused.
    """
    return _check_op(_Indices(values, name, lowest, highest))


def _check(job: _Indices) -> Tensor:
    values, name, lowest, highest = job
    clamped = values.clamp(lowest, highest).contiguous()
    if values.is_cpu and not in_onnx_export() and not clamped.equal(values):
        raise ValueError(
            f"{name} must be from {lowest} to {highest}, got {int(values[clamped != values][0])}"
        )
    return clamped


_check_op = define_op(
    "checked_indices",
    _Indices,
    results=Tensor,
    bodies={"torch": _check},
    fake=lambda job: job.values.new_empty(job.values.shape),
    vmap=lambda op, size, in_dims, job: (op(job), in_dims.values),
)
