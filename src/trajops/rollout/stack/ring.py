"""What a `FrameStack` remembers, its last n steps, and the op that stores a step and returns its stacks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.memory import check_fits
from trajops._runtime.ops import define_op
from trajops.episodes.layout import check_fill, over_features
from trajops.rollout.stack.op import StackJob, check_dim, stack_op, stack_shape


class Ring(NamedTuple):
    frames: Tensor  # [n, B, ...]
    starts: Tensor  # [n, B]
    places: Tensor  # [n, 2, B]: for each slot, the `at` that names all of its rows.
    constant: Tensor | None  # A frame of `fill`.
    fill: int | float | None
    frame_shape: torch.Size  # [B, ...]
    stack_shape: tuple[int, ...]
    end_to_end: bool  # Whether a stack's frames follow one another in memory.


def new_ring(frames: Tensor, n: int, dim: int | None, value: float | None) -> Ring:
    """A ring for steps like `frames`, `[B, ...]`, full of zeros and without a start."""
    count, *frame = frames.shape
    check_dim(dim, tuple(frame))
    check_fits(f"a stack of {n} frames", n * frames.numel() * frames.itemsize, frames.device)
    fill = None if value is None else check_fill("value", value, frames.dtype)
    with torch.inference_mode(False):  # Later pushes write to these, in any mode.
        slots, rows = (torch.arange(size, device=frames.device) for size in (n, count))
        return Ring(
            frames.new_zeros((n, *frames.shape)),
            rows.new_zeros((n, count), dtype=torch.bool),
            torch.stack(torch.meshgrid(slots, rows, indexing="ij"), 1),
            None if fill is None else frames.new_full(frame, fill),
            fill,
            frames.shape,
            (count, *stack_shape(tuple(frame), n, dim)),
            math.prod(frame[: dim or 0]) == 1,
        )


def ready_for(ring: Ring, frame: Tensor) -> Ring:
    """The ring, or a copy of it if `frame` needs another device or a wider float."""
    if frame.device != ring.frames.device:  # As after loading a state on the CPU.
        with torch.inference_mode(False):
            ring = Ring._make(
                field.to(frame.device) if isinstance(field, Tensor) else field for field in ring
            )
    if frame.dtype != ring.frames.dtype:
        with torch.inference_mode(False):
            frames = ring.frames.to(torch.promote_types(frame.dtype, ring.frames.dtype))
            constant = None if ring.fill is None else frames.new_full(frame.shape[1:], ring.fill)
            ring = ring._replace(frames=frames, constant=constant)
    return ring


class Buffers(NamedTuple):
    frames: Tensor
    starts: Tensor
    places: Tensor


class PushJob(NamedTuple):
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
    job = StackJob(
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
    return stack_op(job)


def store_then_stack(job: PushJob) -> Tensor:
    """The portable body. Its stacks come from `stack_op`, and so from a kernel where there is one."""
    ring, slot, frame, starts = job.ring, job.slot, job.new_frame, job.new_starts
    if not job.every_row and starts is not None:
        rows = over_features(starts, frame)
        frame, starts = torch.where(rows, frame, ring.frames[slot]), starts | ring.starts[slot]
    ring.frames[slot] = frame
    ring.starts[slot] = False if starts is None else starts
    return stacks_at(ring.frames, ring.starts, ring.places[slot], dim=job.dim, fill=job.fill)


push_frame = define_op(
    "push_frame",
    PushJob,
    results=Tensor,
    bodies={"torch": store_then_stack, "numba": "trajops.rollout.stack.ring_cpu:push_frame"},
    fake=lambda job: job.ring.frames.new_empty(job.stack_shape),
    mutates=["ring"],
    differentiable=True,
)
