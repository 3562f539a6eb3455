"""`stack_frames`, and its online form, `FrameStack`."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from trajops._runtime.checks import (
    TensorLike,
    check_bool,
    check_choice,
    check_int,
    check_tensor,
    describe,
    from_array,
    tensor_of,
)
from trajops._runtime.memory import check_fits
from trajops._runtime.modes import (
    check_not_replayed,
    check_not_traced,
    in_fake_mode,
    is_eager,
    is_transformed,
    needs_gradient,
)
from trajops._runtime.state import check_state, seal_state
from trajops._runtime.values import as_flags
from trajops.episodes.episodes import Episodes, fitted, knows_first, marks_of, ring_history_of
from trajops.episodes.layout import (
    check_at,
    check_fill,
    check_like,
    dtypes_agree,
    over_features,
    without_time,
)
from trajops.rollout.stack.op import (
    StackJob,
    check_dim,
    common_dtype,
    split_stacks,
    stack_into_op,
    stack_op,
    stack_shape,
)
from trajops.rollout.stack.ring import Buffers, PushJob, Ring, new_ring, push_frame, ready_for, stacks_at

Padding = Literal["same", "constant"]


def stack_frames(
    x: Tensor,
    episodes: Episodes,
    n: int,
    *,
    dim: int | None = None,
    padding: Padding = "same",
    value: float = 0,
    history: Tensor | None = None,
    next_frames: Tensor | None = None,
    at: Sequence[TensorLike] | None = None,
    circular: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Give each step its last `n` frames, oldest first, never reaching into an earlier episode.

    Gradients reach `x`, `history` and `next_frames`, to any order and in forward mode. The slower portable
    path serves `torch.func`, forward mode, and a gradient with `at` or under `torch.compile`. The backward
    pass has a kernel only on the CPU, for float32 and float64. Channels-last images compile a CPU kernel for
    each `n` and each size of pixel. `out` may overlap `history`.

    Args:
        x: frames `[*episodes.shape, ...]`, of any dtype. Floats promote with `history` and `next_frames`.
        episodes: the boundaries.
        n: the frames in a stack.
        dim: `None` puts the frames on a new axis after the leading ones. A negative axis of the frame
            concatenates them along it: -3 for CHW, -1 for vectors and HWC.
        padding: what the slots before an episode's start hold: its first frame (`"same"`), or `value`
            (`"constant"`).
        value: the constant.
        history: the stack of the step before step 0, shaped as the result less its time axis. Rows that
            do not start an episode at step 0 continue from it; without it they are padded.
        next_frames: shaped as `x`. With it the result is the stack after each step: the step's own, less
            its oldest frame, plus `next_frames[t]`.
        at: an index tensor for each axis of `episodes.shape`. The result is `stack_frames(...)[at]`, at a
            cost that depends on `at` alone.
        circular: read step T-1 as the one before step 0, as in a ring. `ReplaySampler.episodes` implies it.
        out: a tensor to write the result to.

    >>> episodes = Episodes.from_dones([0, 0, 1, 0], time_dim=0)
    >>> stack_frames(torch.tensor([1, 2, 3, 4]), episodes, 3)
    tensor([[1, 1, 1],
            [1, 1, 2],
            [1, 2, 3],
            [4, 4, 4]])
    """
    x, history, next_frames = from_array(x), from_array(history), from_array(next_frames)
    episodes = fitted(episodes, "x", x)
    shape, time_dim = episodes.shape, episodes.time_dim
    frame = tuple(x.shape)[len(shape) :]
    n, dim = check_stacking(n, dim, padding)
    check_dim(dim, frame)
    circular = check_bool("circular", circular)
    if (kept := ring_history_of(episodes)) is not None:
        if n - 1 > kept:
            raise ValueError(
                f"stacks of n = {n} frames need a ReplaySampler with history={n - 1}, got one with "
                f"history={kept}, which draws steps whose earlier frames are overwritten"
            )
        circular = True
    flags, are_dones, edge = marks_of(episodes)
    if history is not None:
        if circular:
            raise ValueError(
                "history cannot be used in a ring, or with circular=True, where step T-1 precedes step 0"
            )
        if not knows_first(episodes):
            raise ValueError(
                "history needs to know which rows start an episode at step 0: give Episodes.from_dones "
                "or from_ids the dones of the step before as `first`"
            )
        check_like("history", history, without_time(shape, time_dim) + stack_shape(frame, n, dim), x, "x")
    if next_frames is not None:
        check_like("next_frames", next_frames, x.shape, x, "x")
    index = None if at is None else check_at(at, shape, x.device)

    dtype = common_dtype(x, history, next_frames)
    job = StackJob(
        x=x,
        flags=flags,
        are_dones=are_dones,
        edge=edge,
        time_dim=time_dim,
        n=n,
        dim=dim,
        fill=check_fill("value", value, dtype) if padding == "constant" else None,
        history=history,
        next_frames=next_frames,
        at=index,
        circular=circular,
    )
    if out is None:
        if not torch.compiler.is_compiling():
            check_fits("the result", math.prod(job.result_shape()) * dtype.itemsize, x.device)
        return stack_op(job)
    if check_like("out", out, job.result_shape(), x, "x").dtype != dtype:
        raise TypeError(f"out must be {dtype}, as the result is, got {out.dtype}")
    # Autograd, transforms and a lazy conjugate or sign all need to see the write as a plain copy.
    lazy = not torch.compiler.is_compiling() and (out.is_conj() or out.is_neg())
    if lazy or needs_gradient(x, history, next_frames, out) or is_transformed():
        return out.copy_(stack_op(job))
    stack_into_op(job._replace(out=out))
    return out


def check_stacking(n: int, dim: int | None, padding: str) -> tuple[int, int | None]:
    check_choice("padding", padding, ("same", "constant"))
    if dim is not None and (dim := check_int("dim", dim)) >= 0:
        raise ValueError(f"dim must be None (a new axis) or negative (an axis of the frame), got {dim}")
    return check_int("n", n, minimum=1, maximum=2**31 - 1), dim


_STATE_VERSION = 1


class FrameStack:
    """The online form of `stack_frames`, for one step of B environments at a time.

    A frame's first axis is always that of the environments. It keeps alive the autograd graphs of the n
    frames that it holds.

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
        return self._store((self._newest + 1) % self._n, *_check_step(frame, starts), every_row=True)

    def restart(self, frame: Tensor, starts: TensorLike | None = None) -> Tensor:
        """Begin an episode from `frame` in the rows that `starts` flags, by default all, between two steps.

        The other rows keep their stacks, and their frames are not read. Returns all the stacks.
        """
        frame, flags = _check_step(frame, starts)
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
        ring, followed, is_plain = self._ring, self._followed, is_eager(frame)
        if ring is None:
            ring, every_row = new_ring(frame, self._n, self._dim, self._value), True
            starts = frame.new_ones(len(frame), dtype=torch.bool)
        elif (
            not is_plain and in_fake_mode() and type(ring.frames) is Tensor
        ):  # Only its position would move on.
            raise RuntimeError("this FrameStack holds real frames, so it takes none under FakeTensorMode")
        elif (frame.shape, frame.dtype, frame.device) != (
            ring.frame_shape,
            ring.frames.dtype,
            ring.frames.device,
        ):
            _check_frame("frame", frame, ring)
            ring = ready_for(ring, frame)
        if followed or (not is_plain and (needs_gradient(frame) or is_transformed())):
            followed = self._followed_after(ring, slot, frame, None if every_row else starts)
            frame = frame.detach()
        job = PushJob(
            Buffers(ring.frames, ring.starts, ring.places),
            ring.constant,
            ring.fill,
            ring.stack_shape,
            ring.end_to_end,
            self._dim,
            slot,
            frame,
            starts,
            every_row,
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


def _check_step(frame: Tensor, starts: TensorLike | None) -> tuple[Tensor, Tensor | None]:
    if (frame := tensor_of("frame", frame)).ndim == 0:
        raise ValueError(f"frame must have shape [B, ...], got {describe(frame)}")
    return frame, None if starts is None else as_flags("starts", starts, frame.device, (frame.shape[0],))
