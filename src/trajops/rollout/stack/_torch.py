"""Stacks as one gather, in torch's own ops: every derivative and transform of theirs applies."""

import torch
from torch import Tensor

from trajops._runtime.rows import add_rows, take_rows
from trajops.episodes._layout import selected, without_time, wrapped_indices
from trajops.rollout.stack._job import Job, Slots, join_frames, split_stacks

_SPARE_ROWS = 256  # They collect the padding's gradient. A GPU would add it all to one row serially.


def stack(job: Job) -> Tensor:
    axis, n = job.time_dim, job.n
    index = [part.unsqueeze(-1) for part in _coordinates(job)]
    slots = torch.arange(n, device=job.x.device)
    before = index[axis] - (n - 1)  # The step of slot 0.
    begin = (_starts(job, index, before + slots) * slots).amax(-1, keepdim=True)
    if job.next_frames is not None:
        slots = slots + 1
    steps = before + slots.clamp(max=n - 1).maximum(begin)

    def where(mask: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
        return selected(mask.reshape(*mask.shape, *(1 for _ in job.frame_shape())), chosen, others)

    frames = _gather(job.x, _with_steps(index, axis, _stored(job, steps))).to(job.result_dtype())
    if job.history is not None:
        past = split_stacks(job.history, len(index) - 1, n, job.dim)
        rows = without_time(index, axis)
        frames = where(steps < 0, _gather(past, [*rows, (steps + n).clamp(max=n - 1)]), frames)
    if job.fill is not None:
        frames = where(slots < begin, frames.new_full((), job.fill), frames)
    if job.next_frames is not None:
        frames = where(slots == n, _gather(job.next_frames, index), frames)
    return join_frames(frames, len(job.steps_shape()), job.dim).contiguous()


def stack_into(job: Job) -> None:
    assert job.out is not None
    copy_into(job.out, stack(job))


def copy_into(out: Tensor, stacks: Tensor) -> None:
    """`out.copy_(stacks)`. As a kernel does, it also writes to a tensor that was made in inference mode."""
    with torch.inference_mode(out.is_inference()):
        out.copy_(stacks)


def add_to_frames(job: Slots) -> Tensor:
    slots, sources, frames = job
    spares = min(len(sources), _SPARE_ROWS)
    sums = slots.new_zeros(frames + spares, slots.shape[1], slots.shape[3])
    spare = frames + torch.arange(len(sources), device=sources.device)[:, None] % _SPARE_ROWS
    by_slot = slots.transpose(1, 2).reshape(sources.numel(), *sums.shape[1:])
    return add_rows(sums, torch.where(sources < 0, spare, sources).flatten(), by_slot)[:frames]


def _coordinates(job: Job) -> list[Tensor]:
    """For each of the flags' axes, the index of every step asked for. They broadcast."""
    shape = job.flags.shape
    if job.at is not None:
        return wrapped_indices(job.at, shape)
    ranges = [torch.arange(size, device=job.x.device) for size in shape]
    return [part.view(part.shape[0], *(1 for _ in shape[axis + 1 :])) for axis, part in enumerate(ranges)]


def _with_steps(index: list[Tensor], time_dim: int, steps: Tensor) -> list[Tensor]:
    return [*index[:time_dim], steps, *index[time_dim + 1 :]]


def _stored(job: Job, steps: Tensor) -> Tensor:
    """Where steps lie in their row. Those before step 0 wrap around in a ring, and read step 0 otherwise."""
    return steps % max(job.flags.shape[job.time_dim], 1) if job.circular else steps.clamp(min=0)


def _starts(job: Job, index: list[Tensor], steps: Tensor) -> Tensor:
    """Whether a stack may not reach back past each of these steps."""
    marked = _stored(job, steps - 1 if job.are_dones else steps)
    starts = job.flags[tuple(_with_steps(index, job.time_dim, marked))]
    edge = None if job.edge is None else _gather(job.edge, list(without_time(index, job.time_dim)))
    if job.circular:
        return starts if edge is None else starts | (edge & (_stored(job, steps) == 0))
    if job.history is None:
        return starts | (steps <= 0)
    first = edge if job.are_dones and edge is not None else starts
    return (starts & (steps > 0)) | (first & (steps == 0))  # onnxruntime has no `where` for bools.


def _gather(source: Tensor, index: list[Tensor]) -> Tensor:
    """`source[index]`. Whole frames move several times faster through `index_select`, and so do gradients."""
    if not index or not source.is_contiguous():
        return source[tuple(index)]
    flat = index[0]
    for size, part in zip(source.shape[1:], index[1:], strict=False):
        flat = flat * size + part
    return take_rows(source.flatten(0, len(index) - 1), flat.flatten()).unflatten(0, flat.shape)
