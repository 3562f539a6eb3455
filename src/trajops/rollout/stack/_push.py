"""The op behind `FrameStack`, which stores a step's frames in a ring and returns its stacks."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.episodes._layout import over_features
from trajops.rollout.stack._job import Job
from trajops.rollout.stack._op import stack


class Buffers(NamedTuple):
    frames: Tensor
    starts: Tensor
    places: Tensor


class Push(NamedTuple):
    ring: Buffers  # This and the next four are the `Ring`'s.
    constant: Tensor | None
    fill: int | float | None
    stack_shape: tuple[int, ...]
    end_to_end: bool
    dim: int | None
    slot: int
    new_frame: Tensor
    new_starts: Tensor | None  # Bool. None starts no row.
    every_row: bool  # If false, only the rows that start are written.


def stacks_at(frames: Tensor, starts: Tensor, at: Tensor, *, dim: int | None, fill: float | None) -> Tensor:
    """The stacks of those steps of a ring."""
    job = Job(
        x=frames,
        flags=starts,
        are_dones=False,
        edge=None,
        time_dim=0,
        n=frames.shape[0],
        dim=dim,
        fill=fill,
        at=at,
        circular=True,
    )
    return stack(job)


def store_then_stack(job: Push) -> Tensor:
    """The portable body. Its stacks come from `stack`, and so from a kernel where there is one."""
    ring, slot, frame, starts = job.ring, job.slot, job.new_frame, job.new_starts
    if not job.every_row and starts is not None:
        rows = over_features(starts, frame)
        frame, starts = torch.where(rows, frame, ring.frames[slot]), starts | ring.starts[slot]
    ring.frames[slot] = frame
    ring.starts[slot] = False if starts is None else starts
    return stacks_at(ring.frames, ring.starts, ring.places[slot], dim=job.dim, fill=job.fill)


push_frame = define_op(
    "push_frame",
    Push,
    results=Tensor,
    bodies={"torch": store_then_stack, "numba": "trajops.rollout.stack._numba.push:push_frame"},
    fake=lambda job: job.ring.frames.new_empty(job.stack_shape),
    mutates=["ring"],
    differentiable=True,
)
