"""The GPU bodies: a kernel for the time loop, and torch's matrix products for all that is outside it."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from trajops._runtime.dtypes import without_autocast
from trajops._runtime.gpu.jit import launch
from trajops.rollout.recurrent import _torch
from trajops.rollout.recurrent._op import SLOTS, BackwardJob, ForwardJob, Gradients, Results, new_results
from trajops.rollout.recurrent._triton.kernels import backward_steps, forward_steps


class _Tile(NamedTuple):
    rows: int
    units: int
    depths: tuple[int, int]  # How much of the summed axis a TF32 `tl.dot` takes, forward and backward.
    warps: int


class _Plan(NamedTuple):
    tile: _Tile
    stepwise: bool
    programs: int
    chunks: int
    chunk_length: int


# From this width on, one program would take longer to read all of weight_hh than the host takes to launch.
_STEPWISE_FROM = 256
_WIDEST = 2048  # Beyond it a step's product outweighs the portable path's launches.
# `tl.dot` takes no side under 16. A small tile spreads few rows over many multiprocessors, and a large one
# reads the weights less often.
_LOOP_TILE = _Tile(rows=16, units=64, depths=(32, 64), warps=8)
_SMALL_TILE = _Tile(rows=16, units=16, depths=(64, 128), warps=4)
_LARGE_TILE = _Tile(rows=64, units=64, depths=(16, 32), warps=8)
_IEEE_DEPTH = 16  # Without tensor cores, more would spill out of the registers.
_ENOUGH_LARGE_TILES = 64
_LOOP_PROGRAMS = 32  # Time is cut to make up this many. More would compete for the cache with the weights.
_SHORTEST_CHUNK = 8


def forward(job: ForwardJob) -> Results:
    if not _fits(job.state):
        return _torch.forward(job)
    results, turns = new_results(job), job.starts.shape[1]
    plan = _plan(job.state, turns)
    with without_autocast(job.x):
        sums = torch.nn.functional.linear(job.x.flatten(0, 2), job.weight_ih, job.bias_ih)
    _run(
        forward_steps,
        job,
        plan,
        turns,
        sums=sums.contiguous(),
        weight=job.weight_hh.unflatten(0, (-1, job.state.shape[2])).mT,
        bias=job.x.new_zeros(len(job.weight_hh)) if job.bias_hh is None else job.bias_hh.contiguous(),
        carried=_carried(plan, job.state, job.state, _at_start(job)),
        output=results.output,
        last=results.last,
        tape=results.tape,
        taped=int(job.taped),
    )
    return results


def backward(job: BackwardJob) -> Gradients:
    if not _fits(job.state):
        return _torch.backward(job)
    lines, hidden, turns = job.starts.numel(), job.state.shape[2], job.starts.shape[1] + 1
    plan = _plan(job.state, turns)
    deltas, previous_h = job.x.new_empty(lines, SLOTS * hidden), job.x.new_empty(lines, hidden)
    zeros = torch.zeros_like(job.grad_last)
    carried = _carried(plan, job.grad_last, job.grad_last, zeros, zeros)
    _run(
        backward_steps,
        job,
        plan,
        turns,
        tape=job.tape.contiguous(),
        first_h=torch.stack([job.state[0], _at_start(job)[0]]).contiguous(),
        weight=job.weight_hh,
        grad_output=job.grad_output.contiguous(),
        carried=carried,
        deltas=deltas,
        previous_h=previous_h,
    )
    grad_initial, grad_state = carried[2:].sum(1).transpose(1, 2)
    return _torch.gradients_from_deltas(job, deltas, previous_h, grad_state, grad_initial)


def _at_start(job: ForwardJob | BackwardJob) -> Tensor:
    return torch.zeros_like(job.state) if job.initial is None else job.initial.expand_as(job.state)


def _carried(plan: _Plan, *slabs: Tensor) -> Tensor:
    return torch.stack(slabs).transpose(1, 2)[:, None].expand(-1, plan.chunks, -1, -1, -1).contiguous()


def _fits(state: Tensor) -> bool:
    return state.dtype == torch.float32 and state.shape[2] <= _WIDEST


def _allows_tf32() -> bool:
    """As `nn.GRU` decides. `fp32_precision` reflects `allow_tf32`, whose reading raises if both are set."""
    backends = torch.backends
    setting = backends.cudnn.rnn if backends.cudnn.enabled else backends.cuda.matmul
    return setting.fp32_precision == "tf32" and torch.version.hip is None


def _plan(state: Tensor, turns: int) -> _Plan:
    _, rows, hidden = state.shape

    def tiles(tile: _Tile) -> int:
        return triton.cdiv(rows, tile.rows) * triton.cdiv(hidden, tile.units)

    if hidden >= _STEPWISE_FROM:
        tile = _LARGE_TILE if tiles(_LARGE_TILE) >= _ENOUGH_LARGE_TILES else _SMALL_TILE
        return _Plan(tile, stepwise=True, programs=tiles(tile), chunks=1, chunk_length=1)
    tile = _LOOP_TILE if hidden > _SMALL_TILE.units else _SMALL_TILE
    blocks = triton.cdiv(rows, tile.rows)
    length = max(triton.cdiv(turns, max(_LOOP_PROGRAMS // blocks, 1)), _SHORTEST_CHUNK)
    chunks = triton.cdiv(turns, length)
    return _Plan(tile, stepwise=False, programs=blocks * chunks, chunks=chunks, chunk_length=length)


def _run(
    kernel: Any, job: ForwardJob | BackwardJob, plan: _Plan, turns: int, weight: Tensor, **arguments: Any
) -> None:
    _, steps, inner = job.starts.shape
    parts, rows, hidden = job.state.shape
    tf32 = _allows_tf32()
    arguments.update(
        starts=job.starts.contiguous(),
        weight=(weight.mT if tf32 else weight).contiguous(),
        chunk_length=plan.chunk_length,
        chunks=plan.chunks,
        steps=steps,
        rows=rows,
        inner=inner,
        GATES=2 + parts,
        HIDDEN=hidden,
        ROWS=plan.tile.rows,
        UNITS=plan.tile.units,
        DEPTH=plan.tile.depths[kernel is backward_steps] if tf32 else _IEEE_DEPTH,
        STEPWISE=plan.stepwise,
        TF32=tf32,
        num_warps=plan.tile.warps,
    )
    for begin in range(0, turns, plan.chunks * plan.chunk_length):
        launch(kernel, plan.programs, begin=begin, **arguments)
