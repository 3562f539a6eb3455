"""The GPU bodies: one launch for the time loop, and torch's matrix products for all that is outside it."""

from typing import Any

import torch
import triton
from torch import Tensor

from trajops._runtime.dtypes import without_autocast
from trajops._runtime.gpu.jit import launch
from trajops.rollout.recurrent import _torch
from trajops.rollout.recurrent._op import SLOTS, BackwardJob, ForwardJob, Gradients, Results, new_results
from trajops.rollout.recurrent._triton.kernels import backward_steps, forward_steps

# One program reads all of weight_hh at every step, which stops paying for wide layers.
_WIDEST = 512
# `tl.dot` takes no side under 16.
_ROWS = 16
_UNITS = 64
_DEPTH = 16
_UNITS_PER_WARP = 8  # With more, the gates spill out of the registers.


def forward(job: ForwardJob) -> Results:
    if not _fits(job.state):
        return _torch.forward(job)
    results = new_results(job)
    with without_autocast(job.x):
        sums = torch.nn.functional.linear(job.x.flatten(0, 2), job.weight_ih, job.bias_ih)
    carried = torch.stack([job.state, job.state, _at_start(job)]).contiguous()
    _launch(
        forward_steps,
        job,
        sums=sums.contiguous(),
        weight=job.weight_hh.unflatten(0, (-1, job.state.shape[2])).mT.contiguous(),
        bias=job.x.new_zeros(len(job.weight_hh)) if job.bias_hh is None else job.bias_hh.contiguous(),
        carried=carried,
        output=results.output,
        tape=results.tape,
        taped=int(job.taped),
    )
    results.last.copy_(carried[job.x.shape[1] % 2])
    return results


def backward(job: BackwardJob) -> Gradients:
    if not _fits(job.state):
        return _torch.backward(job)
    lines, hidden = job.starts.numel(), job.state.shape[2]
    deltas, previous_h = job.x.new_empty(lines, SLOTS * hidden), job.x.new_empty(lines, hidden)
    carried = torch.stack([job.grad_last, job.grad_last, torch.zeros_like(job.grad_last)]).contiguous()
    _launch(
        backward_steps,
        job,
        tape=job.tape.contiguous(),
        first_h=torch.stack([job.state[0], _at_start(job)[0]]).contiguous(),
        weight=job.weight_hh.contiguous(),
        grad_output=job.grad_output.contiguous(),
        carried=carried,
        deltas=deltas,
        previous_h=previous_h,
    )
    return _torch.gradients_from_deltas(
        job, deltas, previous_h, grad_state=carried[1], grad_initial=carried[2]
    )


def _at_start(job: ForwardJob | BackwardJob) -> Tensor:
    return torch.zeros_like(job.state) if job.initial is None else job.initial.expand_as(job.state)


def _fits(state: Tensor) -> bool:
    return state.dtype == torch.float32 and state.shape[2] <= _WIDEST


def _launch(kernel: Any, job: ForwardJob | BackwardJob, **arguments: Any) -> None:
    _, steps, inner = job.starts.shape
    parts, rows, hidden = job.state.shape
    units = min(_UNITS, max(16, triton.next_power_of_2(hidden)))
    launch(
        kernel,
        triton.cdiv(rows, _ROWS),
        starts=job.starts.contiguous(),
        steps=steps,
        rows=rows,
        inner=inner,
        GATES=2 + parts,
        HIDDEN=hidden,
        ROWS=_ROWS,
        UNITS=units,
        DEPTH=_DEPTH,
        num_warps=units // _UNITS_PER_WARP,
        **arguments,
    )
