"""Describes a job's tensors to the CPU kernel by address and strides, so that no view is copied."""

import math

import numpy as np
import torch
from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.moves import WEAVE_WIDTH
from trajops._runtime.cpu.pointers import Pointers
from trajops._runtime.threads import team_for
from trajops.episodes._layout import wrapped_indices
from trajops.rollout.stack import _operands
from trajops.rollout.stack._job import Job
from trajops.rollout.stack._numba.kernel import MOST_WOVEN, SCRATCH, Weave, stack_steps
from trajops.rollout.stack._numba.steps import Plan

_BYTES_PER_MICROSECOND = 20_000
_STEP_BYTES = 200  # What a copy moves in the time that it takes to find a step's frames.
_STREAM_FROM = 24 << 20  # A larger result would leave the cache before anything reads it.
_SHORTEST_STREAM = 2048  # Streaming shorter chunks would write too many partial cache lines.


def stack(job: Job) -> Tensor:
    return _operands.stack(_run, job)


def stack_into(job: Job) -> None:
    _operands.stack_into(_run, job)


def _run(job: Job, out: Tensor) -> None:
    n, flags, itemsize = job.n, job.flags, out.itemsize
    chunks, elements = job.chunks()
    chunk, stacks = elements * itemsize, math.prod(job.steps_shape())
    constant = None if job.fill is None else out.new_full((chunks * elements,), job.fill).view(torch.uint8)
    team = team_for(stacks * (_STEP_BYTES + chunks * n * chunk) / _BYTES_PER_MICROSECOND)
    pointers = Pointers()
    plan = Plan(
        table=_table(job),
        axes=flags.ndim,
        time_dim=job.time_dim,
        stacks=stacks,
        n=n,
        chunks=chunks,
        chunk=chunk,
        itemsize=itemsize,
        are_dones=job.are_dones,
        circular=job.circular,
        streamed=out.nbytes >= _STREAM_FROM and chunk >= _SHORTEST_STREAM,
        at=pointers.to(job.at, torch.int64),
        has_at=job.at is not None,
        constant=pointers.to(constant, torch.uint8),
        has_constant=constant is not None,
    )
    woven = 1 < n <= MOST_WOVEN and 0 < chunk < 16 and n * chunk <= 64 and chunks >= WEAVE_WIDTH
    sizes = Weave(slots=(0,) * n, chunk_bytes=(0,) * chunk) if woven else None
    in_range = stack_steps(team, plan, out.data_ptr(), memory.scratch(team.size * SCRATCH), sizes)
    if not in_range and job.at is not None:
        wrapped_indices(job.at, flags.shape)  # It raises, and names the index.


def _table(job: Job) -> np.ndarray:
    """The rows of `Plan.table`. History and edge have no time axis, so its stride is 0."""
    axes, time_dim = job.flags.ndim, job.time_dim
    table, absent = [*job.flags.shape, 0], (0,) * (axes + 1)
    for tensor in (job.x, job.flags, job.next_frames):
        table += absent if tensor is None else (*tensor.stride()[:axes], tensor.data_ptr())
    for tensor in (job.history, job.edge):
        if tensor is None:
            table += absent
        else:
            strides = tensor.stride()
            table += (*strides[:time_dim], 0, *strides[time_dim : axes - 1], tensor.data_ptr())
    return np.array(table, np.int64)
