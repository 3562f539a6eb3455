"""The time loops of GRU and LSTM on a GPU.

A step is a matrix product with the gates fused to it, in tiles of rows and hidden units. No program reads
what another of its launch writes, so none waits. They share the work in one of two ways:

- `STEPWISE`: a launch takes one step, and a program one tile.
- Otherwise a launch takes all steps. Time is cut into *chunks*, and a program takes all units of a block of
  rows through the episodes that it enters in its chunk. It follows each to its end, even beyond the chunk.

What a step hands to the next goes through `carried`, `[slabs, chunks, rows, parts, hidden]`: a step reads one
of the first two slabs and writes the other. The third is for the state at a start, or for its gradient.
"""

import triton
import triton.language as tl

from trajops._runtime.gpu.jit import kernel
from trajops.rollout.recurrent._op import SLOTS, TAPE_SLOTS

_TAPE_SLOTS = tl.constexpr(TAPE_SLOTS)
_SLOTS = tl.constexpr(SLOTS)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the quotient cancels, and the series keeps the digits.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(square < 0.04, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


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

    `weight` is `[COUNT, SUMMED, HIDDEN]`, and column-major for tensor cores, which read it that way.
    """
    totals = ()  # type: tuple
    for _ in tl.static_range(COUNT):
        totals += (tl.zeros((left.shape[0], unit.shape[1]), tl.float32),)
    for start in range(0, SUMMED, DEPTH):
        k = start + tl.arange(0, DEPTH)
        # A GRU's deltas have a slot that weight_hh has no part in: that of the input's share of n.
        column = k + (k >= 2 * HIDDEN) * HIDDEN if SUMMED == 3 * HIDDEN else k
        a = tl.load(left + column[None, :], owned & (k[None, :] < SUMMED), 0.0)
        right = weight + (k[:, None] + unit * SUMMED if TF32 else k[:, None] * HIDDEN + unit)
        added = ()  # type: tuple
        for i in tl.static_range(COUNT):
            b = tl.load(right + i * SUMMED * HIDDEN, (unit < HIDDEN) & (k[:, None] < SUMMED), 0.0)
            added += (tl.dot(a, b, totals[i], input_precision="tf32" if TF32 else "ieee"),)
        totals = added
    return totals


@kernel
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


@kernel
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
