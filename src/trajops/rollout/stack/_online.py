"""`FrameStack`."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_tensor, describe, from_array
from trajops._runtime.modes import (
    check_not_replayed,
    check_not_traced,
    in_fake_mode,
    is_transformed,
    needs_gradient,
)
from trajops._runtime.state import check_state, seal_state
from trajops._runtime.values import as_flags
from trajops.episodes._layout import check_fill, dtypes_agree, over_features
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
        # By slot, the frames that autograd follows. Written into one tensor, they would chain every graph.
        self._followed: dict[int, Tensor] = {}

    def __repr__(self) -> str:
        padding = "" if self._value is None else f", padding='constant', value={self._value}"
        return f"FrameStack({self._n}, dim={self._dim}{padding})"

    def push(self, frame: Tensor, starts: TensorLike | None = None) -> Tensor:
        """Add the frames `[B, ...]` of one step, and return its stacks as a new tensor.

        `starts`, shaped `[B]`, flags the rows whose frame begins an episode. The first push starts all.
        """
        frame = from_array(frame)
        return self._store((self._newest + 1) % self._n, frame, _check_step(frame, starts), every_row=True)

    def restart(self, frame: Tensor, starts: TensorLike | None = None) -> Tensor:
        """Begin an episode from `frame` in the rows that `starts` flags, by default all, between two steps.

        The other rows keep their stacks, and their frames are not read. Returns all the stacks.
        """
        frame = from_array(frame)
        flags = _check_step(frame, starts)
        flags = frame.new_ones(len(frame), dtype=torch.bool) if flags is None else flags
        return self._store(self._newest, frame, flags, every_row=starts is None)

    def peek(self, frame: Tensor | None = None, starts: TensorLike | None = None) -> Tensor:
        """What `push(frame, starts)` would return, with nothing changed. Without `frame`: the last stacks."""
        check_not_traced("FrameStack")
        ring = self._ring
        if frame is not None:
            twin = copy.copy(self)
            if ring is not None:
                twin._ring = ring._replace(frames=ring.frames.clone(), starts=ring.starts.clone())
            return twin.push(frame, starts)
        if starts is not None:
            raise ValueError(f"starts needs a frame, got only starts: {describe(starts)}")
        if ring is None:
            raise ValueError("there is no stack to peek at before the first push")
        frames = _with_graphs(ring.frames, self._followed)
        return stacks_at(frames, ring.starts, ring.places[self._newest], dim=self._dim, fill=ring.fill)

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
        self._ring, self._newest, self._followed = ring, self._n - 1, {}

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
        followed = self._followed
        if followed or needs_gradient(frame) or is_transformed():
            followed = self._followed_after(ring, slot, frame, None if every_row else starts)
            frame = frame.detach()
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
        # Only now, so that a push that failed can be tried again.
        self._ring, self._newest, self._followed = ring, slot, followed
        return self.peek() if followed else stacks

    def _followed_after(self, ring: Ring, slot: int, frame: Tensor, rows: Tensor | None) -> dict[int, Tensor]:
        """The frames that autograd follows once `frame` is in `slot`: in those `rows`, or else in all."""
        if not (torch.is_grad_enabled() or is_transformed()):
            return {}
        followed = {place: held for place, held in self._followed.items() if place != slot}
        if rows is not None:
            held = self._followed.get(slot, ring.frames[slot]).to(frame.device)
            # A copy, as autograd cannot save flags that were made in inference mode.
            followed[slot] = torch.where(over_features(rows.clone(), frame), frame, held)
        elif frame.requires_grad or is_transformed():
            followed[slot] = frame.clone()
        return followed


def _with_graphs(frames: Tensor, followed: dict[int, Tensor]) -> Tensor:
    if not followed:
        return frames
    return torch.stack([followed.get(slot, frame).to(frames) for slot, frame in enumerate(frames)])


def _check_frame(name: str, frame: Tensor, ring: Ring) -> None:
    if frame.shape != ring.frame_shape or not dtypes_agree(frame.dtype, ring.frames.dtype):
        raise ValueError(
            f"{name} must be like the frames pushed before, {describe(ring.frames[0])}, got {describe(frame)}"
        )


def _check_step(frame: Tensor, starts: TensorLike | None) -> Tensor | None:
    if check_tensor("frame", frame).ndim == 0:
        raise ValueError(f"frame must have shape [B, ...], got {describe(frame)}")
    return None if starts is None else as_flags("starts", starts, frame.device, frame.shape[:1])
