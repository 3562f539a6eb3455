"""A whole differentiable op in one file, for contributors: it reverses each padded series within its length.

It uses the private runtime. In the package each part below is a file, so Numba is imported at first use.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import as_integers, check_float_tensor, describe
from trajops._runtime.cpu.jit import kernel, routine
from trajops._runtime.cpu.launch import Indices, Values, launch, unpack
from trajops._runtime.cpu.loops import copy_elements
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.memory import empty
from trajops._runtime.ops import Derivative, define_op
from trajops._runtime.values import checked_indices


# api.py
def reverse(x, lengths):
    """`x`, `[B, T, D]`, with the first `lengths[b]` frames of each series reversed. Padding stays."""
    if check_float_tensor("x", x).ndim != 3:
        raise ValueError(f"x must be [batch, time, channels], got {describe(x)}")
    lengths = as_integers("lengths", lengths, x.device)
    if lengths.shape != x.shape[:1]:
        raise ValueError(f"lengths must have shape [{len(x)}], got {describe(lengths)}")
    lengths = checked_indices("lengths", lengths, 0, x.shape[1])
    return reverse_op(ReverseJob(x.to(compute_dtype(x.dtype)), lengths)).to(x.dtype)


# op.py
class ReverseJob(NamedTuple):
    x: Tensor
    lengths: Tensor


def portable_body(job):
    steps, ends = torch.arange(job.x.shape[1], device=job.x.device), job.lengths[:, None]
    return job.x.gather(1, torch.where(steps < ends, ends - 1 - steps, steps)[..., None].expand_as(job.x))


def saving(job, wanted):
    return reverse_op(job), [job.lengths], None


def vjp(saved, kept, backend, gradient):
    """Reversing is its own transpose. As it calls the op, it has derivatives of its own."""
    return [reverse_op(ReverseJob(gradient, *saved), backend)]


reverse_op = define_op(
    "reverse",
    ReverseJob,
    results=Tensor,
    bodies={"torch": portable_body, "numba": f"{__name__}:cpu_body"},
    fake=lambda job: job.x.new_empty(job.x.shape),
    derivative=Derivative(("x",), saving, vjp),
)


# cpu.py
class Operands(NamedTuple):
    x: Values
    lengths: Indices
    result: Values
    batch: int
    steps: int
    channels: int


def cpu_body(job):
    result = empty(job.x.shape, job.x.dtype)
    launch(reverse_all, Operands(job.x, job.lengths, result, *job.x.shape), job.x.dtype, job.x.numel() / 2000)
    return result


@kernel
def reverse_all(given):
    threads, operands = unpack(given, Operands)
    parallel_for(threads, reverse_one, operands.batch, (operands,))


@routine
def reverse_one(series, worker, operands):
    """result[b, t] = x[b, lengths[b] - 1 - t] for t < lengths[b], and else x[b, t]."""
    x, lengths, result, _, steps, channels = operands
    for t in range(steps):
        source = lengths[series] - 1 - t if t < lengths[series] else t
        copy_elements(
            result + (series * steps + t) * channels, x + (series * steps + source) * channels, channels
        )


if __name__ == "__main__":
    print(reverse(torch.arange(8.0).view(2, 4, 1), [3, 2])[..., 0])
