"""`stack_frames`."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_bool, check_choice, check_int, from_array
from trajops._runtime.memory import check_fits
from trajops._runtime.modes import is_transformed, needs_gradient
from trajops.episodes._episodes import Episodes, fitted, knows_first, marks_of, ring_history_of
from trajops.episodes._layout import check_at, check_fill, check_like, without_time
from trajops.rollout.stack._autograd import stacks_of
from trajops.rollout.stack._job import Job, check_dim, common_dtype, stack_shape
from trajops.rollout.stack._op import stack_into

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
    job = Job(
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
        return stacks_of(job)
    if check_like("out", out, job.result_shape(), x, "x").dtype != dtype:
        raise TypeError(f"out must be {dtype}, as the result is, got {out.dtype}")
    # Autograd, transforms and a lazy conjugate or sign all need to see the write as a plain copy.
    lazy = not torch.compiler.is_compiling() and (out.is_conj() or out.is_neg())
    if lazy or needs_gradient(x, history, next_frames, out) or is_transformed():
        return out.copy_(stacks_of(job))
    stack_into(job._replace(out=out))
    return out


def check_stacking(n: int, dim: int | None, padding: str) -> tuple[int, int | None]:
    check_choice("padding", padding, ("same", "constant"))
    if dim is not None and (dim := check_int("dim", dim)) >= 0:
        raise ValueError(f"dim must be None (a new axis) or negative (an axis of the frame), got {dim}")
    return check_int("n", n, minimum=1, maximum=2**31 - 1), dim
