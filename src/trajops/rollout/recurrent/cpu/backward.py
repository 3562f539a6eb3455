"""The backward kernel of the recurrence in `../op.py`.

It takes a slab of rows back through a chunk of steps, keeping the gradients of the gates' sums, the *deltas*,
in cache. Then it turns those into the gradients of the weights and of x. Each element has one writer, and is
summed in a fixed order, so a result does not depend on which thread took which task.
"""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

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
from trajops._runtime.cpu.loops import ceil_div, copy_elements, fill_vectors, load_upto, store_upto
from trajops._runtime.cpu.parallel import parallel_stages
from trajops._runtime.cpu.span import Span, lanes_of, load, splat, store
from trajops._runtime.cpu.target import VECTOR_BYTES, flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import fma
from trajops._runtime.memory import contiguous, empty, recycled
from trajops.rollout.recurrent import op
from trajops.rollout.recurrent.cpu.forward import tanh
from trajops.rollout.recurrent.cpu.matmul import (
    ONE,
    ZERO,
    Panels,
    Rows,
    Strided,
    in_panels,
    multiply,
    pack_row,
)
from trajops.rollout.recurrent.cpu.plan import (
    BACKWARD_LINES,
    BAND,
    LayerPlan,
    LayerSizes,
    Part,
    is_mostly_packing,
    make_plan,
    measure,
    on_tape,
    part_of,
    place_of,
    round_up,
    state_slot,
)
from trajops.rollout.recurrent.op import (
    LayerBackwardJob,
    LayerGradients,
    new_gradients,
)


class BackwardTensors(NamedTuple):
    x: Values
    starts: Flags
    state: Values
    initial: Values
    weight_ih: Values
    weight_hh: Values
    tape: Values
    grad_output: Values
    grad_last: Values
    grad_x: Values
    grad_initial: Values  # Each row's share. It begins as zeros.
    grad_state: Values  # The rows of these three are padded to whole vectors.
    grad_ih: Values
    grad_hh: Values
    grad_bias_ih: Values
    grad_bias_hh: Values
    has_initial: bool
    for_x: bool
    for_weights: bool
    sizes: tuple
    scratch: Scratch


class BackwardWorkspace(NamedTuple):
    zeros: Span
    panels_ih: Span  # By gate.
    panels_hh: Span
    deltas: Span
    panels_x: Span  # The x and the previous h that each row of deltas was computed from.
    panels_h: Span
    bands: Span  # Of the gradient of x, by worker.


class StepWindow(NamedTuple):
    """A slab's chunk. Its deltas are ordered by step, then row."""

    first: int
    rows: int
    begin: int
    end: int


class BackwardRow(NamedTuple):
    """Where one step of one row reads and writes."""

    tape: Span
    grad_output: Span
    grad_h: Span
    grad_c: Span
    deltas: Span


def backward(job: LayerBackwardJob) -> LayerGradients:
    threads, sizes, microseconds = measure(job, BACKWARD_LINES)
    if is_mostly_packing(sizes):
        return op.backward(job)
    gradients = new_gradients(job, empty)
    # The kernel writes these in whole vectors, so an odd width is padded, and cut back afterwards.
    padded = gradients._replace(
        state=_in_whole_vectors(gradients.state),
        weight_ih=_in_whole_vectors(gradients.weight_ih),
        weight_hh=_in_whole_vectors(gradients.weight_hh),
    )
    tensors = BackwardTensors(
        x=contiguous(job.x),
        starts=job.starts,
        state=job.state,
        initial=job.initial,
        weight_ih=job.weight_ih,
        weight_hh=job.weight_hh,
        tape=job.tape,
        grad_output=contiguous(job.grad_output),
        grad_last=job.grad_last,
        grad_x=padded.x,
        grad_initial=padded.initial.zero_(),
        grad_state=padded.state,
        grad_ih=padded.weight_ih,
        grad_hh=padded.weight_hh,
        grad_bias_ih=padded.bias_ih,
        grad_bias_hh=padded.bias_hh,
        has_initial=job.initial is not None,
        for_x=job.for_x,
        for_weights=job.for_weights,
        sizes=sizes,
        scratch=_scratch_for(sizes),
    )
    launch(_backward, tensors, job.x.dtype, 2 * microseconds, threads)
    for gradient, written in zip(gradients, padded, strict=True):
        if written is not gradient:
            gradient.copy_(written[..., : gradient.shape[-1]])
    return gradients


def _in_whole_vectors(tensor: Tensor) -> Tensor:
    """`tensor` if its rows are whole vectors, and else an uninitialised one with longer rows."""
    *leading, width = tensor.shape
    padding = -width % (VECTOR_BYTES // tensor.itemsize)
    return recycled((*leading, width + padding), tensor.dtype) if padding else tensor


@lru_cache(maxsize=64)
@kernel
def _scratch_for(fields: tuple) -> int:
    sizes = LayerSizes(*fields)
    counts = _workspace_counts(make_plan(sizes, True), sizes.workers)
    return scratch_bytes(counts, len(counts), sizes.itemsize)


@inline
def _workspace_counts(plan: LayerPlan, workers: int) -> tuple[int, ...]:
    units, lines = plan.gates * plan.hidden, plan.chunk * plan.slab
    features, hidden = plan.padded_features, plan.padded_hidden
    zeros, panels_ih, panels_hh = max(features, hidden), units * features, units * hidden
    deltas, panels_x, panels_h = lines * plan.stride, lines * features, lines * hidden
    return zeros, panels_ih, panels_hh, deltas, panels_x, panels_h, workers * BAND * features


@kernel
def _backward(given: tuple) -> None:
    threads, tensors = unpack(given, BackwardTensors)
    sizes = LayerSizes(*tensors.sizes)
    plan = make_plan(sizes, True)
    counts = _workspace_counts(plan, sizes.workers)
    work = BackwardWorkspace(
        zeros=carve(tensors.scratch, counts, 0, tensors.x),
        panels_ih=carve(tensors.scratch, counts, 1, tensors.x),
        panels_hh=carve(tensors.scratch, counts, 2, tensors.x),
        deltas=carve(tensors.scratch, counts, 3, tensors.x),
        panels_x=carve(tensors.scratch, counts, 4, tensors.x),
        panels_h=carve(tensors.scratch, counts, 5, tensors.x),
        bands=carve(tensors.scratch, counts, 6, tensors.x),
    )
    fill_vectors(work.zeros, counts[0], 0.0)
    windows = ceil_div(plan.rows, plan.slab) * ceil_div(plan.steps, plan.chunk)
    stages = 1 + windows * _stages_per_window(plan)  # The first packs the weights.
    parallel_stages(threads, _task, stages, plan.stage_tasks, (plan, tensors, work))


@inline
def _stages_per_window(plan: LayerPlan) -> int:
    """One for all calls of `_step`, or one for each. Then one for the gradients of the weights and of x."""
    return 2 if plan.shares == 1 else plan.chunk + 2


@routine
def _task(
    number: int, worker: int, plan: LayerPlan, tensors: BackwardTensors, work: BackwardWorkspace
) -> None:
    stage, index = divmod(number, plan.stage_tasks)
    if stage == 0:
        for gate in range(index, plan.gates, plan.stage_tasks):
            _pack(plan, tensors, work, gate)
        return
    windows_done, phase = divmod(stage - 1, _stages_per_window(plan))
    slab, chunk = divmod(windows_done, ceil_div(plan.steps, plan.chunk))
    first, end = slab * plan.slab, plan.steps - chunk * plan.chunk
    window = StepWindow(first, min(plan.slab, plan.rows - first), max(end - plan.chunk, 0), end)

    mode = flush_denormals()
    if phase + 1 < _stages_per_window(plan):
        part = part_of(plan, index, first, first + window.rows)
        lowest = window.begin if plan.shares == 1 else max(window.begin, end - phase)
        if part.rows > 0:
            for later in range(end - phase, lowest - 1, -1):
                _step(plan, tensors, work, window, part, later)
    else:
        weight_bands = plan.gates * ceil_div(plan.hidden, BAND) if tensors.for_weights else 0
        x_bands = ceil_div((end - window.begin) * window.rows, BAND) if tensors.for_x else 0
        for band in range(index, weight_bands + x_bands, plan.stage_tasks):
            if band < weight_bands:
                _add_to_weights(plan, tensors, work, window, band)
            else:
                _write_grad_x(plan, tensors, work, window, band - weight_bands, worker)
    restore_denormals(mode)


@routine
def _pack(plan: LayerPlan, tensors: BackwardTensors, work: BackwardWorkspace, gate: int) -> None:
    hidden, features = plan.hidden, plan.features
    panels_hh = Panels(work.panels_hh + gate * hidden * plan.padded_hidden, hidden)
    panels_ih = Panels(work.panels_ih + gate * hidden * plan.padded_features, hidden)
    for unit in range(hidden):
        row = gate * hidden + unit
        pack_row(panels_hh, unit, tensors.weight_hh + row * hidden, ZERO, hidden)
        if tensors.for_x:
            pack_row(panels_ih, unit, tensors.weight_ih + row * features, ZERO, features)


@inline
def _step(
    plan: LayerPlan,
    tensors: BackwardTensors,
    work: BackwardWorkspace,
    window: StepWindow,
    part: Part,
    later: int,
) -> None:
    """Carry the deltas of step `later` to the state's gradient, then find the deltas of the step before it.

    Each half is left out if its step lies outside the window.
    """
    first, rows, low, high = part
    hidden, padded, stride = plan.hidden, plan.padded_hidden, plan.stride
    width = _in_vectors(hidden, tensors.x)
    grad_h = tensors.grad_state + first * width
    grad_c = grad_h + (plan.gates - 3) * plan.rows * width  # A GRU has no c, so this is its grad_h again.
    later_line = (later - window.begin) * window.rows + first - window.first
    if later == plan.steps:
        for is_c in range(plan.gates - 2):
            for row in range(is_c * plan.rows + first, is_c * plan.rows + first + rows):
                given = tensors.grad_last + row * hidden
                for j in range(low, high, lanes_of(given)):
                    store(tensors.grad_state, row * width + j, load_upto(given, j, high))
    elif later < window.end:
        result = Rows(grad_h + low, width)
        for gate in range(plan.gates):
            left = Strided(work.deltas + later_line * stride + state_slot(plan, gate) * padded, stride, ONE)
            panels = Panels(work.panels_hh + (gate * padded + low) * hidden, hidden)
            multiply(result, result, left, panels, rows, high - low, hidden)
        for i in range(rows):
            if tensors.starts[place_of(plan, later, first + i)]:
                for is_c in range(plan.gates - 2 if tensors.has_initial else 0):
                    share = tensors.grad_initial + (is_c * plan.rows + first + i) * hidden
                    arriving = (grad_c if is_c else grad_h) + i * width
                    for j in range(low, high, lanes_of(share)):
                        store_upto(share, j, high, load_upto(share, j, high) + load(arriving, j))
                copy_elements(grad_h + i * width + low, work.zeros, high - low)
                copy_elements(grad_c + i * width + low, work.zeros, high - low)

    step, depth = later - 1, plan.chunk * plan.slab
    panels_x, panels_h = Panels(work.panels_x, depth), Panels(work.panels_h, depth)
    for i in range(rows if step >= window.begin else 0):
        row, line = first + i, later_line - window.rows + i
        place = place_of(plan, step, row)
        if low == 0:
            pack_row(panels_x, line, tensors.x + place * plan.features, low, plan.features)
        tape = tensors.tape + on_tape(plan, step, row)
        places = BackwardRow(
            tape=tape,
            grad_output=tensors.grad_output + place * hidden,
            grad_h=grad_h + i * width,
            grad_c=grad_c + i * width,
            deltas=work.deltas + line * stride,
        )
        if plan.gates == 3:
            _gru(plan, places, low, high)
            before = tape + 4 * hidden
        else:
            _lstm(plan, places, low, high)
            at_start = tensors.initial if tensors.has_initial else work.zeros
            before = at_start if tensors.starts[place] else tensors.state + row * hidden
            if step and not tensors.starts[place]:
                # The previous h is not on the tape, but its o and its c are.
                o, c = tensors.tape + on_tape(plan, step - 1, row) + 3 * hidden, tape + 4 * hidden
                for j in range(low, high, lanes_of(tape)):
                    h = load_upto(o, j, high) * tanh(load_upto(c, j, high), tape)
                    store(in_panels(panels_h, line, j), 0, h)
                continue
        pack_row(panels_h, line, before, low, high)


@inline
def _gru(plan: LayerPlan, row: BackwardRow, low: int, high: int) -> None:
    tape, deltas, hidden, padded = row.tape, row.deltas, plan.hidden, plan.padded_hidden
    for j in range(low, high, lanes_of(tape)):
        r, z = load_upto(tape, j, high), load_upto(tape + hidden, j, high)
        n, from_state = load_upto(tape + 2 * hidden, j, high), load_upto(tape + 3 * hidden, j, high)
        dh = load(row.grad_h, j) + load_upto(row.grad_output, j, high)
        dn = dh * (1 - z) * fma(-n, n, 1)
        store(deltas, j, dn * from_state * r * (1 - r))
        store(deltas + padded, j, dh * (load_upto(tape + 4 * hidden, j, high) - n) * z * (1 - z))
        store(deltas + 2 * padded, j, dn)
        store(deltas + 3 * padded, j, dn * r)
        store(row.grad_h, j, dh * z)


@inline
def _lstm(plan: LayerPlan, row: BackwardRow, low: int, high: int) -> None:
    tape, deltas, hidden, padded = row.tape, row.deltas, plan.hidden, plan.padded_hidden
    for j in range(low, high, lanes_of(tape)):
        i, f = load_upto(tape, j, high), load_upto(tape + hidden, j, high)
        g, o = load_upto(tape + 2 * hidden, j, high), load_upto(tape + 3 * hidden, j, high)
        previous = load_upto(tape + 4 * hidden, j, high)
        squashed = tanh(fma(f, previous, i * g), tape)
        dh = load(row.grad_h, j) + load_upto(row.grad_output, j, high)
        dc = fma(dh * o, fma(-squashed, squashed, 1), load(row.grad_c, j))
        store(deltas, j, dc * g * i * (1 - i))
        store(deltas + padded, j, dc * previous * f * (1 - f))
        store(deltas + 2 * padded, j, dc * i * fma(-g, g, 1))
        store(deltas + 3 * padded, j, dh * squashed * o * (1 - o))
        store(row.grad_h, j, splat(tape, 0))
        store(row.grad_c, j, dc * f)


@routine
def _add_to_weights(
    plan: LayerPlan, tensors: BackwardTensors, work: BackwardWorkspace, window: StepWindow, index: int
) -> None:
    gate, unit = index % plan.gates, index // plan.gates * BAND
    units, row = min(BAND, plan.hidden - unit), gate * plan.hidden + unit
    lines = (window.end - window.begin) * window.rows
    is_first = window.first == 0 and window.end == plan.steps
    for slot, grad, grad_bias, panels, columns in (
        (gate, tensors.grad_ih, tensors.grad_bias_ih, work.panels_x, plan.features),
        (state_slot(plan, gate), tensors.grad_hh, tensors.grad_bias_hh, work.panels_h, plan.hidden),
    ):
        deltas, width = work.deltas + slot * plan.padded_hidden + unit, _in_vectors(columns, grad)
        result = Rows(grad + row * width, width)
        addend = Rows(work.zeros, ZERO) if is_first else result
        left, right = Strided(deltas, ONE, plan.stride), Panels(panels, plan.chunk * plan.slab)
        multiply(result, addend, left, right, units, columns, lines)
        for j in range(0, units, lanes_of(grad)):
            even, odd = splat(grad, 0), load(deltas, j) if lines % 2 else splat(grad, 0)
            for line in range(lines % 2, lines, 2):  # Two sums, so that neither waits for its last add.
                even += load(deltas, line * plan.stride + j)
                odd += load(deltas, (line + 1) * plan.stride + j)
            so_far = splat(grad, 0) if is_first else load_upto(grad_bias + row, j, units)
            store_upto(grad_bias + row, j, units, so_far + (even + odd))


@routine
def _write_grad_x(
    plan: LayerPlan,
    tensors: BackwardTensors,
    work: BackwardWorkspace,
    window: StepWindow,
    index: int,
    worker: int,
) -> None:
    line = index * BAND
    lines = min(BAND, (window.end - window.begin) * window.rows - line)
    hidden, features, stride = plan.hidden, plan.features, plan.padded_features
    band = work.bands + worker * BAND * stride
    for gate in range(plan.gates):
        left = Strided(work.deltas + line * plan.stride + gate * plan.padded_hidden, plan.stride, ONE)
        addend = Rows(band, stride) if gate else Rows(work.zeros, ZERO)
        panels = Panels(work.panels_ih + gate * hidden * stride, hidden)
        multiply(Rows(band, stride), addend, left, panels, lines, features, hidden)
    for i in range(lines):
        step, row = divmod(line + i, window.rows)
        place = place_of(plan, window.begin + step, window.first + row)
        copy_elements(tensors.grad_x + place * features, band + i * stride, features)


@inline
def _in_vectors(count: int, like: Span) -> int:
    return round_up(count, lanes_of(like))
