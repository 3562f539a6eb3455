"""Prepares what both kernels need: contiguous frames, and a contiguous result that overlaps no input."""

from collections.abc import Callable

import torch
from torch import Tensor

from trajops._runtime.memory import recycled
from trajops.rollout.stack import _torch
from trajops.rollout.stack._job import Job

Kernel = Callable[[Job, Tensor], None]


def stack(kernel: Kernel, job: Job) -> Tensor:
    readable = _readable(job)
    if readable is None:
        return _torch.stack(job)
    shape = job.result_shape()
    # Faulting fresh pages in would take as long as the copy.
    out = recycled(shape, readable.x.dtype) if job.x.is_cpu else readable.x.new_empty(shape)
    kernel(readable, out)
    return out


def stack_into(kernel: Kernel, job: Job) -> None:
    out = job.out
    assert out is not None
    if job.history is not None and _overlap(out, job.history):  # As in `history=out[-1]`.
        job = job._replace(history=job.history.clone())
    inputs = job.x, job.flags, job.edge, job.next_frames, job.at
    apart = not any(tensor is not None and _overlap(out, tensor) for tensor in inputs)
    readable = _readable(job) if apart and out.is_contiguous() else None
    if readable is None:
        _torch.copy_into(out, stack(kernel, job))
    else:
        kernel(readable, out)
        torch.autograd.graph.increment_version(out)


def _readable(job: Job) -> Job | None:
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
