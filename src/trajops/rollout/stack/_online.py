"""`FrameStack`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_flags, check_tensor, describe
from trajops._runtime.modes import check_not_replayed, check_not_traced, in_fake_mode
from trajops._runtime.state import check_state, seal_state
from trajops.episodes._layout import check_fill, dtypes_agree
from trajops.rollout.stack._job import split_stacks
from trajops.rollout.stack._offline import Padding, check_stacking
from trajops.rollout.stack._push import Buffers, Push, push_frame, stacks_at
from trajops.rollout.stack._ring import Ring, new_ring, ready_for

_STATE_VERSION = 1


class FrameStack:
    """The online form of `stack_frames`, for one step of B environments at a time.

    Args:
        n, dim, padding, value: as in `stack_frames`, whose stacks it gives bit for bit.

    >>> stack = FrameStack(3, dim=-1)
    >>> stack.push(torch.tensor([[1], [5]]))
    tensor([[1, 1, 1],
            [5, 5, 5]])
    >>> stack.push(torch.tensor([[2], [6]]), starts=[False, True])
    tensor([[1, 1, 2],
            [6, 6, 6]])
    """

    def __init__(
        self, n: int, *, dim: int | None = None, padding: Padding = "same", value: float = 0
    ) -> None:
        self._n, self._dim = check_stacking(n, dim, padding)
        check_fill("value", value, torch.float64)
        self._value = value if padding == "constant" else None
        self._ring: Ring | None = None
        self._newest = 0

    def __repr__(self) -> str:
        padding = "" if self._value is None else f", padding='constant', value={self._value}"
        return f"FrameStack({self._n}, dim={self._dim}{padding})"

    def push(self, frame: Tensor, starts: TensorLike | None = None) -> Tensor:
        """Add the frames `[B, ...]` of one step, and return its stacks as a new tensor.

        `starts`, shaped `[B]`, flags the rows whose frame begins an episode. The first push starts all.
        """
        return self._store((self._newest + 1) % self._n, frame, _check_step(frame, starts), every_row=True)

    def restart(self, frame: Tensor, starts: TensorLike | None = None) -> Tensor:
        """Begin an episode from `frame` in the rows that `starts` flags, by default all, between two steps.

        The other rows keep their stacks, and their frames are not read. Returns all the stacks.
        """
        starts = _check_step(frame, starts)
        if starts is None:
            starts = frame.new_ones(len(frame), dtype=torch.bool)
        return self._store(self._newest, frame, starts, every_row=False)

    def peek(self) -> Tensor:
        """The stacks of the last push, as a new tensor."""
        check_not_traced("FrameStack")
        if self._ring is None:
            raise ValueError("there is no stack to peek at before the first push")
        ring = self._ring
        return stacks_at(ring.frames, ring.starts, ring.places[self._newest], dim=self._dim, fill=ring.fill)

    def state_dict(self) -> dict[str, Any]:
        """The present stacks."""
        stack = None if self._ring is None else self.peek().detach()
        return seal_state("FrameStack", _STATE_VERSION, self._settings(), stack=stack)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, which must come from a `FrameStack` with the same settings."""
        stack = check_state(state, "FrameStack", _STATE_VERSION, self._settings(), ["stack"])["stack"]
        ring = None
        if stack is not None:
            frames = self._frames_of(check_tensor("state['stack']", stack).detach())
            if self._ring is not None:
                _check_frame("state's frames", frames[0], self._ring)
            ring = new_ring(frames[0], self._n, self._dim, self._value)
            ring.frames.copy_(frames)
        self._ring, self._newest = ring, self._n - 1

    def _settings(self) -> dict[str, Any]:
        # The value as text, since NaN is a fine one and does not equal itself.
        padding = "same" if self._value is None else f"constant {float(self._value)}"
        return {"n": self._n, "dim": self._dim, "padding": padding}

    def _frames_of(self, stack: Tensor) -> Tensor:
        n, dim = self._n, self._dim
        if stack.ndim > -(dim or -1) and (stack.shape[1] == n if dim is None else stack.shape[dim] % n == 0):
            return split_stacks(stack, 1, n, dim).transpose(0, 1)
        raise ValueError(f"state['stack'] must hold {n} frames a row, got {describe(stack)}")

    def _store(self, slot: int, frame: Tensor, starts: Tensor | None, *, every_row: bool) -> Tensor:
        check_not_replayed("FrameStack")
        if self._ring is None:
            ring, every_row = new_ring(frame, self._n, self._dim, self._value), True
            starts = frame.new_ones(len(frame), dtype=torch.bool)
        elif in_fake_mode() and type(self._ring.frames) is Tensor:  # Only its position would move on.
            raise RuntimeError("this FrameStack holds real frames, so it takes none under FakeTensorMode")
        else:
            _check_frame("frame", frame, self._ring)
            ring = ready_for(self._ring, frame)
        job = Push(
            Buffers(ring.frames, ring.starts, ring.places),
            ring.constant,
            ring.fill,
            ring.stack_shape,
            ring.end_to_end,
            dim=self._dim,
            slot=slot,
            new_frame=frame,
            new_starts=starts,
            every_row=every_row,
        )
        stacks = push_frame(job)
        self._ring, self._newest = ring, slot  # Only now, so that a push that failed can be tried again.
        return stacks


def _check_frame(name: str, frame: Tensor, ring: Ring) -> None:
    if frame.shape != ring.frame_shape or not dtypes_agree(frame.dtype, ring.frames.dtype):
        raise ValueError(
            f"{name} must be like the frames pushed before, {describe(ring.frames[0])}, got {describe(frame)}"
        )


def _check_step(frame: Tensor, starts: TensorLike | None) -> Tensor | None:
    if check_tensor("frame", frame).ndim == 0:
        raise ValueError(f"frame must have shape [B, ...], got {describe(frame)}")
    if starts is None:
        return None
    starts = as_flags("starts", starts, frame.device)
    if starts.shape != (frame.shape[0],):
        raise ValueError(
            f"starts must have one flag a row, shape {[len(frame)]}, got shape {list(starts.shape)}"
        )
    return starts
