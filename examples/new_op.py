"""A whole op in one file, for contributors: it reverses each padded series within its length.

It uses the private runtime. In the package each part below is a file, so Numba is imported at first use.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend
from trajops._runtime.checks import as_integers, check_float_tensor, describe
from trajops._runtime.cpu.jit import kernel, routine
from trajops._runtime.cpu.loops import copy_elements
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.memory import empty
from trajops._runtime.modes import in_export
from trajops._runtime.ops import define_op
from trajops._runtime.threads import team_for
from trajops._runtime.values import checked_indices
from trajops._runtime.vmap import fold_into_batch


# The public function.
def reverse(x, lengths):
    """`x`, `[B, T, D]`, with the first `lengths[b]` frames of each series reversed. Padding stays."""
    if check_float_tensor("x", x).ndim != 3:
        raise ValueError(f"x must be [batch, time, channels], got {describe(x)}")
    lengths = as_integers("lengths", lengths, x.device)
    if lengths.shape != x.shape[:1]:
        raise ValueError(f"lengths must have shape [{len(x)}], got {describe(lengths)}")
    lengths = checked_indices("lengths", lengths, 0, x.shape[1])
    apply = Reverse.forward if in_export() else Reverse.apply
    return apply(x.to(compute_dtype(x.dtype)), lengths, chosen_backend()).to(x.dtype)


# _op.py
class Job(NamedTuple):
    x: Tensor
    lengths: Tensor


reverse_op = define_op(
    "reverse",
    Job,
    results=Tensor,
    bodies={"torch": f"{__name__}:torch_body", "numba": f"{__name__}:numba_body"},
    fake=lambda job: job.x.new_empty(job.x.shape),
    vmap=fold_into_batch,
)


# _autograd.py
class Reverse(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, lengths, backend):
        return reverse_op(Job(x, lengths), backend)

    @staticmethod
    def setup_context(ctx, inputs, output):
        _, lengths, ctx.backend = inputs
        ctx.save_for_backward(lengths)

    @staticmethod
    def backward(ctx, gradient):
        (lengths,) = ctx.saved_tensors
        return Reverse.apply(gradient, lengths, ctx.backend), None, None


# _torch.py
def torch_body(job):
    steps, ends = torch.arange(job.x.shape[1], device=job.x.device), job.lengths[:, None]
    return job.x.gather(1, torch.where(steps < ends, ends - 1 - steps, steps)[..., None].expand_as(job.x))


# _numba.py
class Problem(NamedTuple):
    steps: int
    channels: int
    x: Span
    lengths: Span
    result: Span


def numba_body(job):
    batch, steps, channels = job.x.shape
    result, pointers = empty(job.x.shape, job.x.dtype), Pointers()
    problem = Problem(
        steps, channels, x=pointers.to(job.x), lengths=pointers.to(job.lengths), result=pointers.to(result)
    )
    reverse_all(team_for(microseconds=job.x.numel() / 2000), batch, problem)
    return result


@kernel
def reverse_all(team, batch, problem):
    parallel_for(team, reverse_one, batch, (spans(problem),))


@routine
def reverse_one(series, worker, problem):
    first, length, channels = series * problem.steps, problem.lengths[series], problem.channels
    for t in range(problem.steps):
        source = length - 1 - t if t < length else t
        copy_elements(
            problem.result + (first + t) * channels, problem.x + (first + source) * channels, channels
        )


if __name__ == "__main__":
    print(reverse(torch.arange(8.0).view(2, 4, 1), [3, 2])[..., 0])
