"""The scan on a GPU: one launch for h, and one the other way for all its gradients."""

from typing import Any

import torch
import triton
from torch import Tensor

from trajops._runtime.gpu.jit import launch
from trajops.episodes._layout import around_time
from trajops.rollout.scan._job import Adjoint, Gradients, Recurrence, empty_gradients
from trajops.rollout.scan._triton.kernels import scan_backward, scan_forward

_THREADS = 256
_RUN_BYTES = 32  # Of each input, a thread has this much in flight.
_SECTOR, _LINE = 8, 32  # The floats in the smallest read from memory, and in a cache line.
_PROGRAMS = 256  # About two for each multiprocessor, so that one reads while the other computes.


def forward(job: Recurrence) -> Tensor:
    h = job.x.new_empty(job.x.shape)
    _launch(scan_forward, job, h, job.reverse, x=_floats(job.x), h=_floats(h))
    return h


def backward(job: Adjoint) -> Gradients:
    grads = empty_gradients(job)
    _launch(
        scan_backward,
        job,
        grads.x,
        not job.reverse,
        grad_h=_floats(job.grad_h),
        h=_floats(job.h),
        grad_x=_floats(grads.x),
        grad_gates=None if job.h is None else _floats(grads.gates),
        grad_state=_floats(grads.state),
    )
    return grads


def _floats(tensor: Tensor | None) -> Tensor | None:
    """Contiguous, with a complex number as two floats."""
    if tensor is None:
        return None
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _columns_of_program(columns: int, width: int, runs: int) -> int:
    """Few columns make many programs, whose threads then share out the steps, as far as there are any."""
    to_fill_the_device = min(max(triton.next_power_of_2(columns // _PROGRAMS), _SECTOR), _LINE)
    to_coalesce = min(to_fill_the_device, triton.next_power_of_2(width))
    return max(to_coalesce, _THREADS // triton.next_power_of_2(runs))


def _launch(kernel: Any, job: Recurrence | Adjoint, like: Tensor, reverse: bool, **tensors: Any) -> None:
    if like.numel() == 0:
        return
    outer, steps, width = around_time(like.shape, job.time_dim)
    run = _RUN_BYTES // like.itemsize
    block = _columns_of_program(outer * width, width, triton.cdiv(steps, run))
    launch(
        kernel,
        triton.cdiv(outer * width, block),
        **tensors,
        gates=_floats(job.gates),
        cuts=job.cuts.contiguous(),
        state=_floats(job.state),
        columns=outer * width,
        steps=steps,
        width=width,
        features=like.numel() // job.cuts.numel(),
        block=block,
        reverse=int(reverse),
        shares_gates=int(job.gates.ndim < like.ndim),
        PARTS=1 + like.is_complex(),
        THREADS=_THREADS,
        RUN=run,
        num_warps=triton.cdiv(_THREADS, 32),
    )
