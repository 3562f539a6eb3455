"""What a `FrameStack` remembers: its last n steps, each stored once, so that a push writes one frame."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.memory import check_fits
from trajops.episodes._layout import check_fill
from trajops.rollout.stack._job import check_dim, stack_shape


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
