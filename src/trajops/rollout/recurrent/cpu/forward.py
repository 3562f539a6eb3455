"""The forward kernel of the recurrence in `../op.py`, from x [rows, T, features] to h [rows, T, hidden].

It multiplies the inputs of a chunk of steps by W at once, and then takes the steps one by one.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import (
    Flags,
    Scratch,
    Values,
    carve,
    launch,
    scratch_bytes,
    unpack,
)
from trajops._runtime.cpu.loops import copy_elements, load_upto, store_upto
from trajops._runtime.cpu.parallel import parallel_stages
from trajops._runtime.cpu.powers import exp2_fraction, fraction, nearest_whole, scale2
from trajops._runtime.cpu.span import Span, itemsize_of, lanes_of, load, span_at, splat, store
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import Vector, fma, full_like, maximum, minimum
from trajops._runtime.memory import contiguous, recycled
from trajops._runtime.threads import Threads
from trajops.rollout.recurrent import op
from trajops.rollout.recurrent.cpu.matmul import (
    ONE,
    ZERO,
    Panels,
    Rows,
    Strided,
    multiply,
    pack_transposed,
    panel_width,
)
from trajops.rollout.recurrent.cpu.plan import (
    FORWARD_LINES,
    LayerPlan,
    LayerSizes,
    Part,
    is_mostly_packing,
    make_plan,
    measure,
    on_tape,
    part_of,
    place_of,
    state_slot,
)
from trajops.rollout.recurrent.op import (
    SLOTS,
    LayerJob,
    LayerResults,
    new_results,
)

_LOG2_E = math.log2(math.e)
_SATURATED = 120  # 2**120 fits every float type, and swamps the 1 that it is added to.
_TAYLOR = np.array([math.log(2) ** k / math.factorial(k) for k in range(14)])  # Of 2**x.


@inline
def _split(power: Vector) -> tuple[Vector, Vector]:
    power = maximum(-_SATURATED, minimum(_SATURATED, power))
    return nearest_whole(power), fraction(power)


@inline
def sigmoid(x: Vector) -> Vector:
    whole, part = _split(x * -_LOG2_E)
    return 1 / (1 + scale2(exp2_fraction(part), whole))


@inline
def tanh(x: Vector, like: Span) -> Vector:
    """m / (m + 2) with m = exp(2x) - 1, summed without its 1 so that a small x keeps its digits."""
    whole, part = _split(x * (2 * _LOG2_E))
    degree = 7 if itemsize_of(like) == 4 else 13
    series = full_like(x, _TAYLOR[degree])
    for k in range(degree - 1, 0, -1):
        series = fma(series, part, _TAYLOR[k])
    scale = scale2(full_like(x, 1), whole)
    m = fma(scale, series * part, scale - 1)
    return m / (m + 2)


class ForwardTensors(NamedTuple):
    x: Values
    starts: Flags
    state: Values
    initial: Values
    weight_ih: Values
    weight_hh: Values
    bias_ih: Values
    bias_hh: Values
    output: Values
    last: Values
    tape: Values
    has_initial: bool
    taped: bool
    sizes: tuple
    scratch: Scratch


class ForwardWorkspace(NamedTuple):
    bias: Span  # By slot.
    panels_ih: Span  # By gate.
    panels_hh: Span
    # Each worker has its own of these three. Threads that share a block's units also share the last two.
    inputs: Span  # A chunk of x, its rows end to end.
    sums: Span
    carried: Span  # For each row: h of even steps, h of odd steps, c.


class ForwardRow(NamedTuple):
    """Where one step of one row reads and writes."""

    sums: Span
    previous_h: Span
    h: Span
    c: Span
    output: Span
    tape: Span


def forward(job: LayerJob) -> LayerResults:
    threads, sizes, microseconds = measure(job, FORWARD_LINES)
    if is_mostly_packing(sizes):
        return op.forward(job)
    results = new_results(job, recycled)
    bias_ih, bias_hh = job.bias_ih, job.bias_hh
    if bias_ih is None or bias_hh is None:
        bias_ih = bias_hh = job.x.new_zeros(len(job.weight_hh))
    tensors = ForwardTensors(
        x=contiguous(job.x),
        starts=job.starts,
        state=job.state,
        initial=job.initial,
        weight_ih=job.weight_ih,
        weight_hh=job.weight_hh,
        bias_ih=bias_ih,
        bias_hh=bias_hh,
        output=results.output,
        last=results.last,
        tape=results.tape,
        has_initial=job.initial is not None,
        taped=job.taped,
        sizes=sizes,
        scratch=_scratch_for(sizes),
    )
    launch(_forward, tensors, job.x.dtype, microseconds, threads)
    return results


@lru_cache(maxsize=64)
@kernel
def _scratch_for(fields: tuple) -> int:
    sizes = LayerSizes(*fields)
    counts = _workspace_counts(make_plan(sizes, False), sizes.workers)
    return scratch_bytes(counts, len(counts), sizes.itemsize)


@inline
def _workspace_counts(plan: LayerPlan, workers: int) -> tuple[int, ...]:
    units, lines = plan.gates * plan.padded_hidden, workers * plan.chunk * plan.block
    panels_ih, panels_hh = units * plan.features, units * plan.hidden
    inputs, sums, carried = lines * plan.features, lines * plan.stride, workers * plan.block * plan.stride
    return SLOTS * plan.padded_hidden, panels_ih, panels_hh, inputs, sums, carried


@kernel
def _forward(given: tuple) -> None:
    threads, tensors = unpack(given, ForwardTensors)
    sizes = LayerSizes(*tensors.sizes)
    plan = make_plan(sizes, False)
    counts = _workspace_counts(plan, sizes.workers)
    work = ForwardWorkspace(
        bias=carve(tensors.scratch, counts, 0, tensors.x),
        panels_ih=carve(tensors.scratch, counts, 1, tensors.x),
        panels_hh=carve(tensors.scratch, counts, 2, tensors.x),
        inputs=carve(tensors.scratch, counts, 3, tensors.x),
        sums=carve(tensors.scratch, counts, 4, tensors.x),
        carried=carve(tensors.scratch, counts, 5, tensors.x),
    )
    # One stage packs the weights. Then one takes all steps, or one loads the state and one takes each step.
    stages = 2 if plan.shares == 1 else 2 + plan.steps
    parallel_stages(threads, _task, stages, plan.stage_tasks, (threads, plan, tensors, work))


@routine
def _task(
    number: int,
    worker: int,
    threads: Threads,
    plan: LayerPlan,
    tensors: ForwardTensors,
    work: ForwardWorkspace,
) -> None:
    stage, index = divmod(number, plan.stage_tasks)
    if stage == 0:
        for panel in range(
            index, plan.gates * plan.padded_hidden // panel_width(tensors.x), plan.stage_tasks
        ):
            _pack(plan, tensors, work, panel)
        return
    mode = flush_denormals()
    part = part_of(plan, index, ZERO, plan.rows)
    for step in range(stage - 2, plan.steps if plan.shares == 1 else stage - 1):
        if (
            threads.cancelled and span_at(threads.cancelled, 1, np.int64)[0]
        ):  # Ctrl-C: one task may last seconds.
            break
        _step(plan, tensors, work, part, step, worker)
    restore_denormals(mode)


@routine
def _pack(plan: LayerPlan, tensors: ForwardTensors, work: ForwardWorkspace, index: int) -> None:
    """One panel of each weight, and the biases of its units."""
    width = panel_width(tensors.x)
    gate, unit = divmod(index * width, plan.padded_hidden)
    row, rows = gate * plan.hidden + unit, min(width, plan.hidden - unit)
    for panels, weight, depth in (
        (work.panels_ih, tensors.weight_ih, plan.features),
        (work.panels_hh, tensors.weight_hh, plan.hidden),
    ):
        pack_transposed(panels + index * width * depth, weight + row * depth, rows, depth)
    for j in range(0, rows, lanes_of(tensors.x)):
        of_input, of_state = (
            load_upto(tensors.bias_ih + row, j, rows),
            load_upto(tensors.bias_hh + row, j, rows),
        )
        bias = work.bias + unit + j
        store(bias, state_slot(plan, gate) * plan.padded_hidden, of_state)
        store(
            bias,
            gate * plan.padded_hidden,
            of_input + of_state if state_slot(plan, gate) == gate else of_input,
        )


@inline
def _step(
    plan: LayerPlan, tensors: ForwardTensors, work: ForwardWorkspace, part: Part, step: int, worker: int
) -> None:
    """Step -1 only loads the given state."""
    first, rows, low, high = part
    hidden, padded, stride = plan.hidden, plan.padded_hidden, plan.stride
    owner = worker if plan.shares == 1 else first // plan.block
    sums = work.sums + (owner * plan.chunk * plan.block + step % plan.chunk * rows) * stride
    carried = work.carried + owner * plan.block * stride
    before, after = carried + (step & 1) * padded, carried + (~step & 1) * padded
    if step >= 0:
        if step % plan.chunk == 0:
            _project_inputs(plan, tensors, work, part, step, worker, sums)
        for gate in range(plan.gates):
            slot = state_slot(plan, gate)
            result = Rows(sums + slot * padded + low, stride)
            addend = result if slot == gate else Rows(work.bias + slot * padded + low, ZERO)
            panels = Panels(work.panels_hh + (gate * padded + low) * hidden, hidden)
            multiply(result, addend, Strided(before, stride, ONE), panels, rows, high - low, hidden)

    for i in range(rows):
        row, at = first + i, i * stride
        h, c = after + at, carried + 2 * padded + at
        if step < 0:
            _clear(h, c, low, high)
            for is_c in range(plan.gates - 2):
                given = tensors.state + (is_c * plan.rows + row) * hidden
                copy_elements((c if is_c else h) + low, given + low, high - low)
        else:
            output = tensors.output + place_of(plan, step, row) * hidden
            tape = tensors.tape + on_tape(plan, step, row)
            places = ForwardRow(sums=sums + at, previous_h=before + at, h=h, c=c, output=output, tape=tape)
            if plan.gates == 3:
                _gru(plan, places, low, high, tensors.taped)
            else:
                _lstm(plan, places, low, high, tensors.taped)
        if step + 1 == plan.steps:
            for is_c in range(plan.gates - 2):
                last = tensors.last + (is_c * plan.rows + row) * hidden
                copy_elements(last + low, (c if is_c else h) + low, high - low)
        elif tensors.starts[place_of(plan, step + 1, row)]:
            _clear(h, c, low, high)
            for is_c in range(plan.gates - 2 if tensors.has_initial else 0):
                copy_elements((c if is_c else h) + low, tensors.initial + is_c * hidden + low, high - low)


@inline
def _project_inputs(
    plan: LayerPlan,
    tensors: ForwardTensors,
    work: ForwardWorkspace,
    part: Part,
    step: int,
    worker: int,
    sums: Span,
) -> None:
    """Start a chunk's sums with the bias and the input's share."""
    first, rows, low, high = part
    features, lines = plan.features, min(plan.chunk, plan.steps - step) * rows
    inputs = work.inputs + worker * plan.chunk * plan.block * features
    for i in range(lines):
        place = place_of(plan, step + i // rows, first + i % rows)
        copy_elements(inputs + i * features, tensors.x + place * features, features)
    for gate in range(plan.gates):
        column = gate * plan.padded_hidden + low
        result, bias = Rows(sums + column, plan.stride), Rows(work.bias + column, ZERO)
        panels = Panels(work.panels_ih + column * features, features)
        multiply(result, bias, Strided(inputs, features, ONE), panels, lines, high - low, features)


@inline
def _clear(h: Span, c: Span, low: int, high: int) -> None:
    for j in range(low, high, lanes_of(h)):
        store(h, j, splat(h, 0))
        store(c, j, splat(c, 0))


@inline
def _gru(plan: LayerPlan, row: ForwardRow, low: int, high: int, taped: bool) -> None:
    sums, padded = row.sums, plan.padded_hidden
    for j in range(low, high, lanes_of(sums)):
        r = sigmoid(load(sums, j))
        z = sigmoid(load(sums + padded, j))
        from_state = load(sums + 3 * padded, j)
        n = tanh(fma(r, from_state, load(sums + 2 * padded, j)), sums)
        previous = load(row.previous_h, j)
        h = fma(z, previous - n, n)
        store(row.h, j, h)
        store_upto(row.output, j, high, h)
        if taped:
            for slot, value in enumerate((r, z, n, from_state, previous)):
                store_upto(row.tape + slot * plan.hidden, j, high, value)


@inline
def _lstm(plan: LayerPlan, row: ForwardRow, low: int, high: int, taped: bool) -> None:
    sums, padded = row.sums, plan.padded_hidden
    for j in range(low, high, lanes_of(sums)):
        i = sigmoid(load(sums, j))
        f = sigmoid(load(sums + padded, j))
        g = tanh(load(sums + 2 * padded, j), sums)
        o = sigmoid(load(sums + 3 * padded, j))
        previous = load(row.c, j)
        c = fma(f, previous, i * g)
        h = o * tanh(c, sums)
        store(row.c, j, c)
        store(row.h, j, h)
        store_upto(row.output, j, high, h)
        if taped:
            for slot, value in enumerate((i, f, g, o, previous)):
                store_upto(row.tape + slot * plan.hidden, j, high, value)
