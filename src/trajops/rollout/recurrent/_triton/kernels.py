"""The time loops of GRU and LSTM on a GPU.

A program takes a block of rows through all of time, a tile of hidden units after another. Rows are
independent, so no program reads what another writes. What a step hands to the next goes through `carried`,
`[3, parts, rows, hidden]`: a step reads one of the first two slabs and writes the other. The third is for the
state at a start, or for its gradient.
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
def _rows_of_program(steps: tl.int64, rows: tl.int64, inner: tl.int64, ROWS: tl.constexpr) -> tuple:
    """A column of rows, which of them exist, and where their step 0 lies in `[outer, T, inner]`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows, row // inner * steps * inner + row % inner


@triton.jit
def _add_product(
    total: tl.tensor,
    left: tl.tensor,
    left_rows: tl.tensor,
    right: tl.tensor,
    right_columns: tl.tensor,
    HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """total + left @ right, from pointers to their first column and row. Masked rows count as zero."""
    for start in range(0, HIDDEN, DEPTH):
        k = start + tl.arange(0, DEPTH)
        a = tl.load(left + k[None, :], left_rows & (k[None, :] < HIDDEN), 0.0)
        b = tl.load(right + k[:, None] * HIDDEN, right_columns & (k[:, None] < HIDDEN), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@kernel
def forward_steps(
    sums: tl.tensor,  # The input's share of each gate, `[outer, T, inner, gates, hidden]`.
    starts: tl.tensor,
    weight: tl.tensor,  # Each gate of weight_hh, transposed.
    bias: tl.tensor,
    carried: tl.tensor,
    output: tl.tensor,
    tape: tl.tensor,
    steps: tl.int64,
    rows: tl.int64,
    inner: tl.int64,
    taped: tl.int32,
    GATES: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, exists, origin = _rows_of_program(steps, rows, inner, ROWS)
    part = rows.to(tl.int64) * HIDDEN
    step = tl.full((), 0, tl.int64)
    while step < steps:
        place = origin + step * inner
        slab = tl.where(tl.load(starts + place, exists, 1) == 0, step % 2, 2)
        before = carried + slab * (GATES - 2) * part + row * HIDDEN
        after = carried + (step + 1) % 2 * (GATES - 2) * part + row * HIDDEN
        for first in range(0, HIDDEN, UNITS):
            unit = first + tl.arange(0, UNITS)[None, :]
            inside = unit < HIDDEN
            valid = exists & inside
            from_state = ()  # type: tuple
            from_input = ()  # type: tuple
            for gate in tl.static_range(GATES):
                total = tl.load(bias + gate * HIDDEN + unit, inside, 0.0) + tl.zeros(
                    (ROWS, UNITS), tl.float32
                )
                columns = weight + gate * HIDDEN * HIDDEN + unit
                from_state += (_add_product(total, before, exists, columns, inside, HIDDEN, DEPTH),)
                from_input += (tl.load(sums + (place * GATES + gate) * HIDDEN + unit, valid, 0.0),)
            previous = tl.load(before + (GATES - 3) * part + unit, valid, 0.0)
            if GATES == 3:
                r = tl.sigmoid(from_input[0] + from_state[0])
                z = tl.sigmoid(from_input[1] + from_state[1])
                n = _tanh(from_input[2] + r * from_state[2])
                h = n + z * (previous - n)
                record = (r, z, n, from_state[2], previous)
            else:
                i = tl.sigmoid(from_input[0] + from_state[0])
                f = tl.sigmoid(from_input[1] + from_state[1])
                g = _tanh(from_input[2] + from_state[2])
                o = tl.sigmoid(from_input[3] + from_state[3])
                c = f * previous + i * g
                h = o * _tanh(c)
                record = (i, f, g, o, previous)
                tl.store(after + part + unit, c, valid)
            tl.store(after + unit, h, valid)
            tl.store(output + place * HIDDEN + unit, h, valid)
            if taped != 0:
                for slot in tl.static_range(_TAPE_SLOTS):
                    tl.store(
                        tape + ((row * steps + step) * _TAPE_SLOTS + slot) * HIDDEN + unit,
                        record[slot],
                        valid,
                    )
        # The next step reads units that other threads of this program wrote, and overwrites what they read.
        tl.debug_barrier()
        step += 1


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
    steps: tl.int64,
    rows: tl.int64,
    inner: tl.int64,
    GATES: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """From the last state's gradient in slab T % 2 of `carried`, to the first state's in slab 1."""
    row, exists, origin = _rows_of_program(steps, rows, inner, ROWS)
    part = rows.to(tl.int64) * HIDDEN
    later = steps.to(tl.int64)
    while later >= 0:
        step = later - 1
        place = origin + step * inner
        restarts = tl.load(starts + place + inner, exists & (later < steps), 0) != 0
        arriving = carried + later % 2 * (GATES - 2) * part + row * HIDDEN
        leaving = carried + (later + 1) % 2 * (GATES - 2) * part + row * HIDDEN
        for first in range(0, HIDDEN, UNITS):
            unit = first + tl.arange(0, UNITS)[None, :]
            inside = unit < HIDDEN
            valid = exists & inside
            dh = tl.load(arriving + unit, valid, 0.0)
            dc = tl.load(arriving + (GATES - 3) * part + unit, valid, 0.0)
            if later < steps:
                for gate in tl.static_range(GATES):
                    left = deltas + ((place + inner) * _SLOTS + gate + (GATES == 3 and gate == 2)) * HIDDEN
                    columns = weight + gate * HIDDEN * HIDDEN + unit
                    dh = _add_product(dh, left, exists, columns, inside, HIDDEN, DEPTH)
                of_initial, diverted = (
                    carried + 2 * (GATES - 2) * part + row * HIDDEN + unit,
                    restarts & inside,
                )
                tl.store(of_initial, tl.load(of_initial, diverted, 0.0) + dh, diverted)
                if GATES == 4:
                    tl.store(of_initial + part, tl.load(of_initial + part, diverted, 0.0) + dc, diverted)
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
                        first_h + tl.where(begins, part, 0) + row * HIDDEN + unit, valid & given, 0.0
                    )
                    found, dc = _lstm_deltas(record, valid, dh, dc, c, HIDDEN)
                    dh = tl.zeros_like(dh)
                tl.store(previous_h + place * HIDDEN + unit, h, valid)
                for slot in tl.static_range(_SLOTS):
                    tl.store(deltas + (place * _SLOTS + slot) * HIDDEN + unit, found[slot], valid)
            tl.store(leaving + unit, dh, valid)
            if GATES == 4:
                tl.store(leaving + part + unit, dc, valid)
        # The step before reads deltas that other threads of this program wrote, and overwrites their input.
        tl.debug_barrier()
        later -= 1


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
