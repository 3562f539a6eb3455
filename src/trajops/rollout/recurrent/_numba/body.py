"""The CPU bodies: they plan the work, lay out memory and call the kernels."""

import numpy as np
from torch import Tensor

from trajops._runtime.cpu.pointers import Pointers
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.memory import CACHE_LINE, contiguous, empty, recycled, scratch
from trajops._runtime.threads import run_interruptibly, team_for
from trajops.rollout.recurrent import _torch
from trajops.rollout.recurrent._numba.backward import BAND, BackwardBuffers, run_backward
from trajops.rollout.recurrent._numba.forward import ForwardBuffers, run_forward
from trajops.rollout.recurrent._numba.plan import Plan
from trajops.rollout.recurrent._numba.tile import PANEL_VECTORS, TILE_ROWS
from trajops.rollout.recurrent._op import (
    SLOTS,
    BackwardJob,
    ForwardJob,
    Gradients,
    Results,
    new_gradients,
    new_results,
)

_TERMS_PER_MICROSECOND = 50_000  # Multiply-adds, on one thread.
_BLOCK_ROWS = 96
_FORWARD_LINES = 96  # Rows times steps in a chunk.
_BACKWARD_LINES = 512
_SHARED_FROM_BYTES = 512 << 10  # From this size of weight_hh on, threads may share out the hidden units.
# The kernels first repack the weights, which for this many costs more than one or two steps save.
_SLOW_TO_PACK = 1 << 19


def forward(job: ForwardJob) -> Results:
    if _is_mostly_packing(job):
        return _torch.forward(job)
    microseconds = _microseconds(job)
    team = team_for(microseconds)
    plan = _plan(job, team.size, backward=False)
    results, pointers = new_results(job, recycled), Pointers()
    bias_ih, bias_hh = job.bias_ih, job.bias_hh
    if bias_ih is None or bias_hh is None:
        bias_ih = bias_hh = job.x.new_zeros(len(job.weight_hh))
    units, lines = plan.gates * plan.padded_hidden, team.size * plan.chunk * plan.block
    buffers = ForwardBuffers(
        x=pointers.to(contiguous(job.x)),
        starts=pointers.to(job.starts),
        state=pointers.to(job.state),
        weight_ih=pointers.to(job.weight_ih),
        weight_hh=pointers.to(job.weight_hh),
        bias_ih=pointers.to(bias_ih),
        bias_hh=pointers.to(bias_hh),
        output=pointers.to(results.output),
        last=pointers.to(results.last),
        tape=pointers.to(results.tape),
        **_scratch_arrays(
            job.x.itemsize,
            bias=SLOTS * plan.padded_hidden,
            panels_ih=units * plan.features,
            panels_hh=units * plan.hidden,
            inputs=lines * plan.features,
            sums=lines * plan.stride,
            carried=team.size * plan.block * plan.stride,
        ),
    )
    run_interruptibly(run_forward, microseconds, team, plan, buffers, job.taped)
    return results


def backward(job: BackwardJob) -> Gradients:
    if _is_mostly_packing(job):
        return _torch.backward(job)
    microseconds = _microseconds(job)
    team = team_for(microseconds)
    plan = _plan(job, team.size, backward=True)
    gradients, pointers = new_gradients(job, empty), Pointers()
    # The kernel writes these in whole vectors, so an odd width is padded, and cut back afterwards.
    padded = gradients._replace(
        state=_in_whole_vectors(gradients.state),
        weight_ih=_in_whole_vectors(gradients.weight_ih),
        weight_hh=_in_whole_vectors(gradients.weight_hh),
    )
    units, lines = plan.gates * plan.hidden, plan.chunk * plan.slab
    features, hidden = plan.padded_features, plan.padded_hidden
    buffers = BackwardBuffers(
        x=pointers.to(contiguous(job.x)),
        starts=pointers.to(job.starts),
        state=pointers.to(job.state),
        weight_ih=pointers.to(job.weight_ih),
        weight_hh=pointers.to(job.weight_hh),
        tape=pointers.to(job.tape),
        grad_output=pointers.to(contiguous(job.grad_output)),
        grad_last=pointers.to(job.grad_last),
        grad_x=pointers.to(padded.x),
        grad_state=pointers.to(padded.state),
        grad_ih=pointers.to(padded.weight_ih),
        grad_hh=pointers.to(padded.weight_hh),
        grad_bias_ih=pointers.to(padded.bias_ih),
        grad_bias_hh=pointers.to(padded.bias_hh),
        **_scratch_arrays(
            job.x.itemsize,
            zeros=max(features, hidden),
            panels_ih=units * features,
            panels_hh=units * hidden,
            deltas=lines * plan.stride,
            panels_x=lines * features,
            panels_h=lines * hidden,
            bands=team.size * BAND * features,
        ),
    )
    buffers.zeros[:] = 0
    run_interruptibly(run_backward, 2 * microseconds, team, plan, buffers, job.for_x, job.for_weights)
    for gradient, written in zip(gradients, padded, strict=True):
        if written is not gradient:
            gradient.copy_(written[..., : gradient.shape[-1]])
    return gradients


def _is_mostly_packing(job: ForwardJob | BackwardJob) -> bool:
    return job.starts.numel() <= 2 and job.weight_hh.numel() >= _SLOW_TO_PACK


def _microseconds(job: ForwardJob | BackwardJob) -> float:
    """A forward pass's time on one thread. Up to four rows take the same: they wait for the weights."""
    lines = job.x.shape[1] * max(job.state.shape[1], 4)
    return lines * (job.weight_ih.numel() + job.weight_hh.numel()) / _TERMS_PER_MICROSECOND


def _plan(job: ForwardJob | BackwardJob, threads: int, *, backward: bool) -> Plan:
    _, steps, inner, features = job.x.shape
    parts, rows, hidden = job.state.shape
    gates, size = 2 + parts, job.x.itemsize
    panel = PANEL_VECTORS * VECTOR_BYTES // size
    shares = 1
    if gates * hidden * hidden * size >= _SHARED_FROM_BYTES:
        shares = min(threads, _ceil_div(2 * TILE_ROWS * threads, rows))
    share = _round_up(_ceil_div(hidden, shares), panel)
    shares = _ceil_div(hidden, share)
    # Equal blocks: as many for each thread, or one for each group of threads that share its units.
    block = _ceil_div(
        rows, threads // shares if shares > 1 else _round_up(_ceil_div(rows, _BLOCK_ROWS), threads)
    )
    if rows > threads * _BLOCK_ROWS:
        block = _round_up(block, TILE_ROWS)
    slab = min(rows, block * threads)
    chunk = min(steps, _ceil_div(_BACKWARD_LINES, slab) if backward else _ceil_div(_FORWARD_LINES, block))
    stage_tasks = _ceil_div(slab if backward else rows, block) * shares
    if backward and shares == 1:
        # A task for each band evens out the load. With a stage for each step, idle tasks would cost too much.
        stage_tasks = max(stage_tasks, gates * _ceil_div(hidden, BAND) + _ceil_div(chunk * slab, BAND))
    return Plan(
        steps=steps,
        rows=rows,
        inner=inner,
        features=features,
        hidden=hidden,
        gates=gates,
        padded_features=_round_up(features, panel),
        padded_hidden=_round_up(hidden, panel),
        # An odd number of cache lines, so that the rows of a column fall in different sets of the cache.
        stride=SLOTS * _round_up(hidden, panel) + CACHE_LINE // size,
        block=block,
        share=share,
        shares=shares,
        chunk=chunk,
        slab=slab,
        stage_tasks=stage_tasks,
    )


def _ceil_div(total: int, size: int) -> int:
    """For Python, which cannot call the kernels' `ceil_div`."""
    return -(-total // size)


def _round_up(count: int, multiple: int) -> int:
    return _ceil_div(count, multiple) * multiple


def _in_whole_vectors(tensor: Tensor) -> Tensor:
    """`tensor` if its rows are whole vectors, and else an uninitialised one with longer rows."""
    *leading, width = tensor.shape
    padded = _round_up(width, VECTOR_BYTES // tensor.itemsize)
    return tensor if padded == width else recycled((*leading, padded), tensor.dtype)


def _scratch_arrays(itemsize: int, **counts: int) -> dict[str, np.ndarray]:
    """Uninitialised arrays of floats in scratch memory, each on a cache line."""
    spaced = [_round_up(count, CACHE_LINE // itemsize) for count in counts.values()]
    memory = scratch(sum(spaced) * itemsize).view(np.float32 if itemsize == 4 else np.float64)
    arrays, start = {}, 0
    for (name, count), room in zip(counts.items(), spaced, strict=True):
        arrays[name] = memory[start : start + count]
        start += room
    return arrays
