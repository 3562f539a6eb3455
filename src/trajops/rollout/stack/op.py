"""Stacks of a rollout's frames: the job, the portable body (one gather), and the gradient.

    stack[t, k] = x[t - (n - 1 - k)], or for a step before t's episode: its first frame, or `fill`

x is `[*steps, *frame]`. The n slots k lie on a new axis after the steps, or along the frame's axis `dim`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime.memory import recycled
from trajops._runtime.modes import is_recorded
from trajops._runtime.ops import Derivative, define_op
from trajops._runtime.rows import add_rows, take_rows
from trajops.episodes.layout import selected, without_time, wrapped_indices


class StackJob(NamedTuple):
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


class UnstackJob(NamedTuple):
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


def check_dim(dim: int | None, frame: tuple[int, ...], name: str = "a frame") -> None:
    if dim is not None and -dim > len(frame):
        raise ValueError(
            f"dim must be None (a new axis) or an axis of {name}, whose shape is {list(frame)}, got {dim}"
        )


_SPARE_ROWS = 256  # They collect the padding's gradient. A GPU would add it all to one row serially.


def stack(job: StackJob) -> Tensor:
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


def stack_into(job: StackJob) -> None:
    assert job.out is not None
    copy_into(job.out, stack(job))


def copy_into(out: Tensor, stacks: Tensor) -> None:
    """`out.copy_(stacks)`. As a kernel does, it also writes to a tensor that was made in inference mode."""
    with torch.inference_mode(out.is_inference()):
        out.copy_(stacks)


def add_to_frames(job: UnstackJob) -> Tensor:
    slots, sources, frames = job
    spares = min(len(sources), _SPARE_ROWS)
    sums = slots.new_zeros(frames + spares, slots.shape[1], slots.shape[3])
    spare = frames + torch.arange(len(sources), device=sources.device)[:, None] % _SPARE_ROWS
    by_slot = slots.transpose(1, 2).reshape(sources.numel(), *sums.shape[1:])
    return add_rows(sums, torch.where(sources < 0, spare, sources).flatten(), by_slot)[:frames]


def _coordinates(job: StackJob) -> list[Tensor]:
    """For each of the flags' axes, the index of every step asked for. They broadcast."""
    shape = job.flags.shape
    if job.at is not None:
        return wrapped_indices(job.at, shape)
    ranges = [torch.arange(size, device=job.x.device) for size in shape]
    return [part.view(part.shape[0], *(1 for _ in shape[axis + 1 :])) for axis, part in enumerate(ranges)]


def _with_steps(index: list[Tensor], time_dim: int, steps: Tensor) -> list[Tensor]:
    return [*index[:time_dim], steps, *index[time_dim + 1 :]]


def _stored(job: StackJob, steps: Tensor) -> Tensor:
    """Where steps lie in their row. Steps before 0 wrap around in a ring, and read step 0 otherwise."""
    return steps % max(job.flags.shape[job.time_dim], 1) if job.circular else steps.clamp(min=0)


def _starts(job: StackJob, index: list[Tensor], steps: Tensor) -> Tensor:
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


def _saving(job: StackJob, wanted: Sequence[bool]) -> tuple[Tensor, tuple, tuple]:
    """Stacking the frames' numbers in place of the frames shows where each slot's gradient belongs."""
    steps = job.flags.shape
    past = None if job.history is None else (*without_time(steps, job.time_dim), job.n)
    shapes = steps, past, None if job.next_frames is None else steps
    count = sum(math.prod(shape) for shape in shapes if shape is not None)
    x, history, next_frames = _split(torch.arange(count, device=job.x.device), shapes)
    fill = None if job.fill is None else -1
    sources = stack_op(job._replace(x=x, history=history, next_frames=next_frames, dim=None, fill=fill))
    return (
        stack_op(job),
        (sources.view(-1, job.n),),
        (shapes, count, job.frame_shape(), job.chunks(), job.dim),
    )


def _vjp(saved: tuple, kept: tuple, backend: str, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (sources,), (shapes, count, frame, (chunks, elements), dim) = saved, kept
    slots = UnstackJob(gradient.reshape(len(sources), chunks, sources.shape[1], elements), sources, count)
    x, history, next_frames = _split(unstack_op(slots, backend).view(count, *frame), shapes)
    return x, None if history is None else join_frames(history, len(shapes[0]) - 1, dim), next_frames


def _split(frames: Tensor, shapes: Sequence[Any]) -> list[Any]:
    """Cut the frames of x, history and next_frames, which lie end to end, into their own leading shapes."""
    parts = frames.split([0 if shape is None else math.prod(shape) for shape in shapes])
    return [
        None if shape is None else part.view(*shape, *part.shape[1:])
        for part, shape in zip(parts, shapes, strict=True)
    ]


def _has_vjp(job: StackJob) -> bool:
    """It numbers every frame, which a minibatch through `at` must not pay for. A compiler fuses its own."""
    return job.at is None and not (torch.compiler.is_compiling() or is_recorded())


stack_op = define_op(
    "stack_frames",
    StackJob,
    results=Tensor,
    bodies={
        "torch": stack,
        "numba": "trajops.rollout.stack.cpu:stack",
        "triton": "trajops.rollout.stack.gpu:stack",
    },
    fake=lambda job: job.x.new_empty(job.result_shape(), dtype=job.result_dtype()),
    differentiable=True,
    derivative=Derivative(("x", "history", "next_frames"), _saving, _vjp, _has_vjp),
)
stack_into_op = define_op(
    "stack_frames_into",
    StackJob,
    results=None,
    bodies={
        "torch": stack_into,
        "numba": "trajops.rollout.stack.cpu:stack_into",
        "triton": "trajops.rollout.stack.gpu:stack_into",
    },
    fake=lambda job: None,
    mutates=["out"],
)
unstack_op = define_op(
    "add_to_frames",
    UnstackJob,
    results=Tensor,
    bodies={"torch": add_to_frames, "numba": "trajops.rollout.stack.cpu:add_to_frames"},
    fake=lambda job: job.gradient.new_empty(job.frames, job.gradient.shape[1], job.gradient.shape[3]),
    differentiable=True,
)


Kernel = Callable[[StackJob, Tensor], None]


def run_kernel(kernel: Kernel, job: StackJob) -> Tensor:
    readable = _readable(job)
    if readable is None:
        return stack(job)
    shape = job.result_shape()
    # Faulting fresh pages in would take as long as the copy.
    out = recycled(shape, readable.x.dtype) if job.x.is_cpu else readable.x.new_empty(shape)
    kernel(readable, out)
    return out


def run_kernel_into(kernel: Kernel, job: StackJob) -> None:
    out = job.out
    assert out is not None
    if job.history is not None and _overlap(out, job.history):  # As in `history=out[-1]`.
        job = job._replace(history=job.history.clone())
    inputs = job.x, job.flags, job.edge, job.next_frames, job.at
    apart = not any(tensor is not None and _overlap(out, tensor) for tensor in inputs)
    readable = _readable(job) if apart and out.is_contiguous() else None
    if readable is None:
        copy_into(out, run_kernel(kernel, job))
    else:
        kernel(readable, out)
        torch.autograd.graph.increment_version(out)


def _readable(job: StackJob) -> StackJob | None:
    """The job in a form that a kernel can read, or None if that would copy whole inputs for a few steps."""
    x, history, next_frames, axes = job.x, job.history, job.next_frames, job.flags.ndim
    dtype = job.result_dtype()
    if (
        _has_whole_frames(x, axes, dtype)
        and (next_frames is None or _has_whole_frames(next_frames, axes, dtype))
        and (history is None or _has_whole_frames(history, axes - 1, dtype))
    ):
        return job
    if job.at is not None:
        return None
    return job._replace(
        x=x.to(dtype).contiguous(),
        history=None if history is None else history.to(dtype).contiguous(),
        next_frames=None if next_frames is None else next_frames.to(dtype).contiguous(),
    )


def _has_whole_frames(tensor: Tensor, axes: int, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype and (tensor.is_contiguous() or tensor[(0,) * axes].is_contiguous())


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the two tensors' address ranges intersect."""
    return -_extent(b) < b.data_ptr() - a.data_ptr() < _extent(a)


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
