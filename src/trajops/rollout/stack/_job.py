"""A checked request for stacks, as every body takes it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Job(NamedTuple):
    x: Tensor
    flags: Tensor  # This and the next two are the episodes' `Marks`.
    are_dones: bool
    edge: Tensor | None
    time_dim: int
    n: int
    dim: int | None
    fill: int | float | None  # None pads with the episode's first frame.
    history: Tensor | None = None
    next_frames: Tensor | None = None
    at: Tensor | None = None  # Int64 `[flags.ndim, ...]`. Its values are not checked yet.
    circular: bool = False
    out: Tensor | None = None

    def result_dtype(self) -> torch.dtype:
        return common_dtype(self.x, self.history, self.next_frames)

    def frame_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)[self.flags.ndim :]

    def steps_shape(self) -> tuple[int, ...]:
        """The result's leading shape."""
        return tuple(self.flags.shape) if self.at is None else tuple(self.at.shape)[1:]

    def result_shape(self) -> tuple[int, ...]:
        return self.steps_shape() + stack_shape(self.frame_shape(), self.n, self.dim)

    def chunks(self) -> tuple[int, int]:
        """A frame as `[chunks, elements]`, such that a stack is `[chunks, n, elements]`."""
        frame = self.frame_shape()
        return math.prod(frame[: self.dim or 0]), math.prod(frame[self.dim or 0 :])


class Slots(NamedTuple):
    """The stacks' gradient, to be summed into the frames' gradient, `[frames, chunks, elements]`."""

    gradient: Tensor  # [stacks, chunks, n, elements]
    sources: Tensor  # Int64 [stacks, n]: the number of the frame in each slot, or -1 for constant padding.
    frames: int


def common_dtype(frames: Tensor, *others: Tensor | None) -> torch.dtype:
    dtype = frames.dtype
    for other in others:
        if other is not None and other.dtype != dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


def stack_shape(frame: tuple[int, ...], n: int, dim: int | None) -> tuple[int, ...]:
    if dim is None:
        return (n, *frame)
    return (*frame[:dim], n * frame[dim], *frame[dim:][1:])


def join_frames(frames: Tensor, axis: int, dim: int | None) -> Tensor:
    """Frames that lie along `axis`, just before their own axes, as stacks."""
    if dim is None:
        return frames
    shape = tuple(frames.shape)
    return frames.movedim(axis, dim - 1).reshape(
        shape[:axis] + stack_shape(shape[axis + 1 :], shape[axis], dim)
    )


def split_stacks(stacks: Tensor, axis: int, n: int, dim: int | None) -> Tensor:
    """The inverse of `join_frames`, as a view."""
    if dim is None:
        return stacks
    return stacks.unflatten(dim, (n, stacks.shape[dim] // n)).movedim(dim - 1, axis)


def check_dim(dim: int | None, frame: tuple[int, ...]) -> None:
    if dim is not None and -dim > len(frame):
        raise ValueError(f"dim must be None or an axis of a frame, whose shape is {list(frame)}, got {dim}")
