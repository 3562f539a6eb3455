"""A layer on the GPU.

A step is a matrix product with the gates fused to it, in tiles of rows and hidden units. No program reads
what another of its launch writes, so none waits. They share the work in one of two ways:

- `STEPWISE`: a launch takes one step, and a program one tile.
- Otherwise a launch takes all steps. Time is cut into *chunks*, and a program takes all units of a block of
  rows through the episodes that it enters in its chunk. It follows each to its end, even beyond the chunk.

What a step hands to the next goes through `carried`, `[slabs, chunks, rows, parts, hidden]`: a step reads one
of the first two slabs and writes the other. The third is for the state at a start, or for its gradient.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.dtypes import without_autocast
from trajops._runtime.gpu.jit import kernel, launch
from trajops.rollout.recurrent import op
from trajops.rollout.recurrent.op import (
    SLOTS,
    TAPE_SLOTS,
    LayerBackwardJob,
    LayerGradients,
    LayerJob,
    LayerResults,
    new_results,
)

_TAPE_SLOTS = tl.constexpr(TAPE_SLOTS)
_SLOTS = tl.constexpr(SLOTS)
_TF32_UNIT = tl.constexpr(1 << 13)  # TF32's last place, in the bits of a float32.


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the quotient cancels, and the series keeps the digits.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(square < 0.04, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def _to_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds, where a tensor core would truncate. The carry could make a number of a NaN."""
    bits = (x.to(tl.int32, bitcast=True) + _TF32_UNIT // 2) & -_TF32_UNIT
    return tl.where(x != x, x, bits.to(tl.float32, bitcast=True))


@triton.jit
def _share_of_program(
    chunks: tl.int64, HIDDEN: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, STEPWISE: tl.constexpr
) -> tuple:
    """Its chunk, a column of its rows, and its first unit."""
    across = (HIDDEN + UNITS - 1) // UNITS if STEPWISE else chunks
    program = tl.program_id(0).to(tl.int64)
    row, index = program // across * ROWS + tl.arange(0, ROWS)[:, None], (program % across).to(tl.int32)
    return (0, row, index * UNITS) if STEPWISE else (index, row, 0)


@triton.jit
def _goes_on(turn: tl.tensor, end: tl.tensor, turns: tl.tensor, owned: tl.tensor) -> tl.tensor:
    """Whether the program's chunk or one of its episodes has steps left."""
    # The next step reads units that other threads of this program wrote, and overwrites what they read.
    tl.debug_barrier()
    return (turn < turns) & ((turn < end) | (tl.max(owned.to(tl.int32)) != 0))


@triton.jit
def _products(
    left: tl.tensor,
    owned: tl.tensor,
    weight: tl.tensor,
    unit: tl.tensor,
    COUNT: tl.constexpr,
    SUMMED: tl.constexpr,
    HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
) -> tuple:
    """Each left @ weight[i][:, unit], from pointers to the rows of `left`. Rows not owned are zero.

    `weight` is `[COUNT, SUMMED, HIDDEN]`, and for tensor cores already rounded, and column-major.
    """
    totals = ()  # type: tuple
    for _ in tl.static_range(COUNT):
        totals += (tl.zeros((left.shape[0], unit.shape[1]), tl.float32),)
    for start in range(0, SUMMED, DEPTH):
        k = start + tl.arange(0, DEPTH)
        # weight_hh has no part in a GRU's third slot, which holds the input's term of n.
        column = k + (k >= 2 * HIDDEN) * HIDDEN if SUMMED == 3 * HIDDEN else k
        a = tl.load(left + column[None, :], owned & (k[None, :] < SUMMED), 0.0)
        if TF32:
            a = _to_tf32(a)
        right = weight + (k[:, None] + unit * SUMMED if TF32 else k[:, None] * HIDDEN + unit)
        added = ()  # type: tuple
        for i in tl.static_range(COUNT):
            b = tl.load(right + i * SUMMED * HIDDEN, (unit < HIDDEN) & (k[:, None] < SUMMED), 0.0)
            added += (tl.dot(a, b, totals[i], input_precision="tf32" if TF32 else "ieee"),)
        totals = added
    return totals


@kernel(aligned=["sums", "weight", "carried", "output", "last", "tape"])
def forward_steps(
    sums: tl.tensor,  # The input's share of each gate, `[outer, T, inner, gates, hidden]`.
    starts: tl.tensor,
    weight: tl.tensor,  # Each gate of weight_hh, transposed.
    bias: tl.tensor,
    carried: tl.tensor,
    output: tl.tensor,
    last: tl.tensor,
    tape: tl.tensor,
    begin: tl.int64,
    chunk_length: tl.int64,
    chunks: tl.int64,
    steps: tl.int64,
    rows: tl.int64,
    inner: tl.int64,
    taped: tl.int32,
    GATES: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPWISE: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    chunk, row, first_unit = _share_of_program(chunks, HIDDEN, ROWS, UNITS, STEPWISE)
    exists, origin = row < rows, row // inner * steps * inner + row % inner
    own = carried + (rows.to(tl.int64) * chunk + row) * (GATES - 2) * HIDDEN
    slab = rows.to(tl.int64) * chunks * (GATES - 2) * HIDDEN
    step = begin + chunk_length.to(tl.int64) * chunk
    end, owned = step + chunk_length, exists & (chunk == 0)
    goes_on = True
    while goes_on:
        place = origin + step * inner
        is_start = tl.load(starts + place, exists, 0) != 0
        owned = tl.where(is_start, step < end, owned)
        before = own + tl.where(is_start, 2, step % 2) * slab
        after = own + (step + 1) % 2 * slab
        for offset in range(0, UNITS if STEPWISE else HIDDEN, UNITS):
            unit = first_unit + offset + tl.arange(0, UNITS)[None, :]
            valid = owned & (unit < HIDDEN)
            products = _products(before, owned, weight, unit, GATES, HIDDEN, HIDDEN, DEPTH, TF32)
            from_state = ()  # type: tuple
            from_input = ()  # type: tuple
            for gate in tl.static_range(GATES):
                from_state += (_plus(products[gate], tl.load(bias + gate * HIDDEN + unit, valid, 0.0)),)
                from_input += (tl.load(sums + (place * GATES + gate) * HIDDEN + unit, valid, 0.0),)
            previous = tl.load(before + unit + (GATES - 3) * HIDDEN, valid, 0.0)
            if GATES == 3:
                r = tl.sigmoid(from_input[0] + from_state[0])
                z = tl.sigmoid(from_input[1] + from_state[1])
                n = _tanh(from_input[2] + r * from_state[2])
                h = n + z * (previous - n)
                state, record = (h,), (r, z, n, from_state[2], previous)  # type: tuple, tuple
            else:
                i = tl.sigmoid(from_input[0] + from_state[0])
                f = tl.sigmoid(from_input[1] + from_state[1])
                g = _tanh(from_input[2] + from_state[2])
                o = tl.sigmoid(from_input[3] + from_state[3])
                c = f * previous + i * g
                state, record = (o * _tanh(c), c), (i, f, g, o, previous)
            tl.store(output + place * HIDDEN + unit, state[0], valid)
            _store_all(after + unit, HIDDEN, state, valid)
            if step == steps - 1:
                _store_all(last + row * HIDDEN + unit, rows.to(tl.int64) * HIDDEN, state, valid)
            if taped != 0:
                _store_all(tape + (row * steps + step) * _TAPE_SLOTS * HIDDEN + unit, HIDDEN, record, valid)
        step += 1
        goes_on = False if STEPWISE else _goes_on(step, end, steps, owned)


@kernel(aligned=["tape", "first_h", "weight", "carried", "deltas", "previous_h"])
def backward_steps(
    tape: tl.tensor,
    starts: tl.tensor,
    first_h: tl.tensor,  # `[2, rows, hidden]`: h before step 0, and h at a start.
    weight: tl.tensor,
    grad_output: tl.tensor,
    carried: tl.tensor,  # The state's gradient, less the part that reaches h through weight_hh.
    deltas: tl.tensor,  # The gradients of the gates' sums, `[outer, T, inner, slots, hidden]`.
    previous_h: tl.tensor,  # What each step multiplied by weight_hh.
    begin: tl.int64,
    chunk_length: tl.int64,
    chunks: tl.int64,
    steps: tl.int64,
    rows: tl.int64,
    inner: tl.int64,
    GATES: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPWISE: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """Each of its T + 1 *turns* multiplies one step's deltas by weight_hh, and finds the step before's.

    Chunks count turns. The last state's gradient comes in slab 0 of `carried`, and the first state's
    leaves in slab 3.
    """
    chunk, row, first_unit = _share_of_program(chunks, HIDDEN, ROWS, UNITS, STEPWISE)
    exists, origin = row < rows, row // inner * steps * inner + row % inner
    own = carried + (rows.to(tl.int64) * chunk + row) * (GATES - 2) * HIDDEN
    slab = rows.to(tl.int64) * chunks * (GATES - 2) * HIDDEN
    turn = begin + chunk_length.to(tl.int64) * chunk
    end, owned = turn + chunk_length, exists & (chunk == 0)
    goes_on = True
    while goes_on:
        step = steps - 1 - turn
        place = origin + step * inner
        restarts = tl.load(starts + place + inner, exists & (turn > 0), 0) != 0
        owned_later, owned = owned, tl.where(restarts, turn < end, owned)
        arriving = own + turn % 2 * slab
        leaving = own + tl.where(step < 0, 3, (turn + 1) % 2) * slab
        for offset in range(0, UNITS if STEPWISE else HIDDEN, UNITS):
            unit = first_unit + offset + tl.arange(0, UNITS)[None, :]
            valid, valid_later = owned & (unit < HIDDEN), owned_later & (unit < HIDDEN)
            dh = tl.zeros((ROWS, UNITS), tl.float32)
            if turn > 0:
                left = deltas + (place + inner) * _SLOTS * HIDDEN
                dh = _products(left, owned_later, weight, unit, 1, GATES * HIDDEN, HIDDEN, DEPTH, TF32)[0]
            dh = _plus(dh, tl.load(arriving + unit, valid_later, 0.0))
            dc = tl.load(arriving + unit + (GATES - 3) * HIDDEN, valid_later, 0.0)
            of_initial, diverted = own + 2 * slab + unit, restarts & valid_later
            tl.store(of_initial, tl.load(of_initial, diverted, 0.0) + dh, diverted)
            if GATES == 4:
                tl.store(of_initial + HIDDEN, tl.load(of_initial + HIDDEN, diverted, 0.0) + dc, diverted)
            dh, dc = tl.where(restarts, 0.0, dh), tl.where(restarts, 0.0, dc)
            if step >= 0:
                dh += tl.load(grad_output + place * HIDDEN + unit, valid, 0.0)
                record = tape + (row * steps + step) * _TAPE_SLOTS * HIDDEN + unit
                if GATES == 3:
                    h = tl.load(record + 4 * HIDDEN, valid, 0.0)
                    found, dh = _gru_deltas(record, valid, dh, h, HIDDEN)
                else:
                    # The previous h is not on the tape, but its o and its c are.
                    c = tl.load(record + 4 * HIDDEN, valid, 0.0)
                    begins = tl.load(starts + place, exists, 1) != 0
                    given = begins | (step == 0)
                    h = tl.load(record + (3 - _TAPE_SLOTS) * HIDDEN, valid & ~given, 0.0) * _tanh(c)
                    h += tl.load(
                        first_h + (tl.where(begins, rows, 0) + row) * HIDDEN + unit, valid & given, 0.0
                    )
                    found, dc = _lstm_deltas(record, valid, dh, dc, c, HIDDEN)
                    dh = tl.zeros_like(dh)
                tl.store(previous_h + place * HIDDEN + unit, h, valid)
                _store_all(deltas + place * _SLOTS * HIDDEN + unit, HIDDEN, found, valid)
            _store_all(leaving + unit, HIDDEN, (dh,) if GATES == 3 else (dh, dc), valid)
        turn += 1
        goes_on = False if STEPWISE else _goes_on(turn, end, steps + 1, owned)


@triton.jit
def _plus(product: tl.tensor, loaded: tl.tensor) -> tl.tensor:
    """Flat, or Triton would move every tile that meets the sum into the tensor cores' layout, and back."""
    return (tl.ravel(product) + tl.ravel(loaded)).reshape(loaded.shape)


@triton.jit
def _store_all(first: tl.tensor, stride: tl.tensor, tiles: tl.tuple, valid: tl.tensor) -> None:
    for i in tl.static_range(len(tiles)):
        tl.store(first + i * stride, tiles[i], valid)


@triton.jit
def _gru_deltas(
    record: tl.tensor, valid: tl.tensor, dh: tl.tensor, h: tl.tensor, HIDDEN: tl.constexpr
) -> tuple:
    r, z = tl.load(record, valid, 0.0), tl.load(record + HIDDEN, valid, 0.0)
    n, from_state = tl.load(record + 2 * HIDDEN, valid, 0.0), tl.load(record + 3 * HIDDEN, valid, 0.0)
    dn = dh * (1 - z) * (1 - n * n)
    return (dn * from_state * r * (1 - r), dh * (h - n) * z * (1 - z), dn, dn * r), dh * z


@triton.jit
def _lstm_deltas(
    record: tl.tensor, valid: tl.tensor, dh: tl.tensor, dc: tl.tensor, c: tl.tensor, HIDDEN: tl.constexpr
) -> tuple:
    i, f = tl.load(record, valid, 0.0), tl.load(record + HIDDEN, valid, 0.0)
    g, o = tl.load(record + 2 * HIDDEN, valid, 0.0), tl.load(record + 3 * HIDDEN, valid, 0.0)
    squashed = _tanh(f * c + i * g)
    dc += dh * o * (1 - squashed * squashed)
    return (
        dc * g * i * (1 - i),
        dc * c * f * (1 - f),
        dc * i * (1 - g * g),
        dh * squashed * o * (1 - o),
    ), dc * f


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


def forward(job: LayerJob) -> LayerResults:
    if not _fits(job.state):
        return op.forward(job)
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


def backward(job: LayerBackwardJob) -> LayerGradients:
    if not _fits(job.state):
        return op.backward(job)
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
    return op.gradients_from_deltas(job, deltas, previous_h, grad_state, grad_initial)


def _at_start(job: LayerJob | LayerBackwardJob) -> Tensor:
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


def _rounded(weight: Tensor) -> Tensor:
    """As `_to_tf32`, but once for all steps."""
    bits = (weight.view(torch.int32) + _TF32_UNIT.value // 2) & -_TF32_UNIT.value
    return torch.where(weight.isnan(), weight, bits.view(torch.float32))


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
    kernel: Any, job: LayerJob | LayerBackwardJob, plan: _Plan, turns: int, weight: Tensor, **arguments: Any
) -> None:
    _, steps, inner = job.starts.shape
    parts, rows, hidden = job.state.shape
    tf32 = _allows_tf32()
    # Either is a copy, and so aligned: a module's weights may be slices of one buffer.
    weight = _rounded(weight.mT.contiguous()) if tf32 else weight.clone(memory_format=torch.contiguous_format)
    arguments.update(
        starts=job.starts.contiguous(),
        weight=weight,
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
