"""The gradient of a whole rollout's stacks, several times faster than autograd's own."""

import math
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend
from trajops._runtime.modes import is_recorded, is_transformed, needs_gradient
from trajops.episodes._layout import without_time
from trajops.rollout.stack._job import Job, Slots, join_frames
from trajops.rollout.stack._op import add_to_frames, stack


def stacks_of(job: Job) -> Tensor:
    """The stacks, differentiable. Where `_Stack` does not apply, autograd follows the op's portable body."""
    # `_Stack` numbers every frame, which a minibatch through `at` must not pay for.
    if job.at is not None or not needs_gradient(job.x, job.history, job.next_frames):
        return stack(job)
    if torch.compiler.is_compiling() or is_recorded() or is_transformed():
        return stack(job)
    return _Stack.apply(job.x, job.history, job.next_frames, job)


class _Stack(torch.autograd.Function):
    """Stacking the frames' numbers in place of the frames shows where each slot's gradient belongs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, history: Tensor | None, next_frames: Tensor | None, job: Job) -> Tensor:
        steps = job.flags.shape
        past = (*without_time(steps, job.time_dim), job.n)
        ctx.shapes = [steps, None if history is None else past, None if next_frames is None else steps]
        ctx.counts = [0 if shape is None else math.prod(shape) for shape in ctx.shapes]
        ctx.frame, ctx.chunks, ctx.dim = job.frame_shape(), job.chunks(), job.dim
        ctx.row_axes, ctx.backend = len(steps) - 1, chosen_backend()
        x, history, next_frames = _split(ctx, torch.arange(sum(ctx.counts), device=x.device))
        fill = None if job.fill is None else -1
        sources = stack(job._replace(x=x, history=history, next_frames=next_frames, dim=None, fill=fill))
        ctx.save_for_backward(sources.view(-1, job.n))
        return stack(job)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (sources,), frames = ctx.saved_tensors, sum(ctx.counts)
        (stacks, n), (chunks, elements) = sources.shape, ctx.chunks
        slots = Slots(gradient.reshape(stacks, chunks, n, elements), sources, frames)
        x, history, next_frames = _split(ctx, add_to_frames(slots, ctx.backend).view(frames, *ctx.frame))
        if history is not None:
            history = join_frames(history, ctx.row_axes, ctx.dim)
        return x, history, next_frames, None


def _split(ctx: Any, frames: Tensor) -> list[Any]:
    """Cut the frames of x, history and next_frames, which lie end to end, into their own leading shapes."""
    parts = zip(frames.split(ctx.counts), ctx.shapes, strict=True)
    return [None if shape is None else part.view(*shape, *part.shape[1:]) for part, shape in parts]
