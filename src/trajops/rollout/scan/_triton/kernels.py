"""The kernels of a linear scan.

A program takes a `block` of columns through time, a tile at a time. In a tile, a thread holds a *run* of
steps of one column in its registers, and thread i + block holds the next run. Each thread sums its run up,
the threads scan those sums together, and each then takes its steps in order from the value that enters its
run. So memory is read once and written once, and a program touches only its own columns.

Steps are counted in the order of the sweep. A *line* is where a column's step 0 lies, and the stride.
"""

import triton
import triton.language as tl

from trajops._runtime.gpu.jit import kernel
from trajops.rollout.scan._triton import numbers


@kernel
def scan_forward(
    x: tl.tensor,
    gates: tl.tensor,
    cuts: tl.tensor,
    state: tl.tensor,
    h: tl.tensor,
    columns: tl.int64,
    steps: tl.int64,
    width: tl.int64,
    features: tl.int64,
    block: tl.int32,
    reverse: tl.int32,
    shares_gates: tl.int32,
    PARTS: tl.constexpr,
    THREADS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    thread = tl.arange(0, THREADS)
    column = tl.program_id(0).to(tl.int64) * block + thread % block
    exists = column < columns
    line, gate_line, cut_line = _lines(column, steps, width, features, reverse, shares_gates)
    carry = numbers.zeros(column, x.dtype.element_ty, PARTS)
    if state is not None:
        carry = numbers.load(state + column * PARTS, exists, PARTS)

    begin = tl.full((), 0, tl.int64)
    while begin < steps:
        first = begin + thread // block * RUN
        left = _steps_left(exists, first, steps, RUN)
        xs = _load_run(x, line, first, left, PARTS, RUN)
        factors = _load_run(gates, gate_line, first, left, PARTS, RUN)
        are_cut = _load_cuts(cuts, cut_line, first, left, RUN)
        value, carry = _entering(xs, factors, are_cut, carry, thread, block)
        hs = ()  # type: tuple
        for i in tl.static_range(RUN):
            value = _step(xs[i], factors[i], are_cut[i], value)
            hs += (value,)
        _store_run(h, line, first, left, hs)
        begin += THREADS // block * RUN


@kernel
def scan_backward(
    grad_h: tl.tensor,
    gates: tl.tensor,
    cuts: tl.tensor,
    state: tl.tensor,
    h: tl.tensor,  # This and `grad_gates` are None if the gates need no gradient.
    grad_x: tl.tensor,
    grad_gates: tl.tensor,
    grad_state: tl.tensor,
    columns: tl.int64,
    steps: tl.int64,
    width: tl.int64,
    features: tl.int64,
    block: tl.int32,
    reverse: tl.int32,
    shares_gates: tl.int32,
    PARTS: tl.constexpr,
    THREADS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """It scans the gradient that a step passes on: 0 at a cut, and else gate * (grad_h + what it got)."""
    thread = tl.arange(0, THREADS)
    column = tl.program_id(0).to(tl.int64) * block + thread % block
    exists = column < columns
    line, gate_line, cut_line = _lines(column, steps, width, features, reverse, shares_gates)
    zero = numbers.zeros(column, grad_h.dtype.element_ty, PARTS)
    carry, edge = zero, zero
    if state is not None:
        edge = numbers.load(state + column * PARTS, exists, PARTS)

    begin = tl.full((), 0, tl.int64)
    while begin < steps:
        first = begin + thread // block * RUN
        left = _steps_left(exists, first, steps, RUN)
        given = _load_run(grad_h, line, first, left, PARTS, RUN)
        loaded = _load_run(gates, gate_line, first, left, PARTS, RUN)
        are_cut = _load_cuts(cuts, cut_line, first, left, RUN)
        if h is not None:  # This sweep runs against the forward one, so a step took in the next one's h.
            taken_in = _load_run(h, line, first + 1, left - 1, PARTS, RUN)
        factors, xs = (), ()  # type: tuple, tuple
        for i in tl.static_range(RUN):
            factors += (numbers.conjugate(loaded[i]),)
            xs += (numbers.where(are_cut[i], zero, numbers.times(factors[i], given[i])),)
        passed, carry = _entering(xs, factors, are_cut, carry, thread, block)
        of_x, of_gates, of_state = (), (), zero  # type: tuple, tuple, tuple
        for i in tl.static_range(RUN):
            grad, is_last = numbers.plus(given[i], passed), left == i + 1
            of_x += (grad,)
            if h is not None:
                product = numbers.times(grad, numbers.conjugate(numbers.where(is_last, edge, taken_in[i])))
                of_gates += (numbers.where(are_cut[i], zero, product),)
            passed = numbers.where(are_cut[i], zero, numbers.times(factors[i], grad))
            of_state = numbers.where(is_last, passed, of_state)
        _store_run(grad_x, line, first, left, of_x)
        if h is not None:
            _store_run(grad_gates, line, first, left, of_gates)
        numbers.store(grad_state + column * PARTS, of_state, (left > 0) & (left <= RUN))
        begin += THREADS // block * RUN


@triton.jit
def _lines(
    column: tl.tensor,
    steps: tl.int64,
    width: tl.int64,
    features: tl.int64,
    reverse: tl.int32,
    shares_gates: tl.int32,
) -> tuple:
    """Those of x, of the gates and of the cuts."""
    origin = (column // width * steps + tl.where(reverse != 0, steps - 1, 0)) * width + column % width
    stride = tl.where(reverse != 0, -width, width)
    gate_line = tl.where(shares_gates != 0, column % features, origin), tl.where(shares_gates != 0, 0, stride)
    return (origin, stride), gate_line, (origin // features, stride // features)


@triton.jit
def _steps_left(exists: tl.tensor, first: tl.tensor, steps: tl.int64, RUN: tl.constexpr) -> tl.tensor:
    """From a run's first step on. It counts no further than one past the run, so 32 bits hold it."""
    return tl.where(exists, tl.minimum(steps - first, RUN + 1), 0).to(tl.int32)


@triton.jit
def _load_run(
    floats: tl.tensor,
    line: tl.tuple,
    first: tl.tensor,
    left: tl.tensor,
    PARTS: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple:
    run = ()  # type: tuple
    at = floats + (line[0] + first * line[1]) * PARTS
    for i in tl.static_range(RUN):
        run += (numbers.load(at, i < left, PARTS),)
        at += line[1] * PARTS
    return run


@triton.jit
def _store_run(floats: tl.tensor, line: tl.tuple, first: tl.tensor, left: tl.tensor, run: tl.tuple) -> None:
    at = floats + (line[0] + first * line[1]) * len(run[0])
    for i in tl.static_range(len(run)):
        numbers.store(at, run[i], i < left)
        at += line[1] * len(run[0])


@triton.jit
def _load_cuts(
    cuts: tl.tensor, line: tl.tuple, first: tl.tensor, left: tl.tensor, RUN: tl.constexpr
) -> tuple:
    run = ()  # type: tuple
    at = cuts + (line[0] + first * line[1])
    for i in tl.static_range(RUN):
        run += (tl.load(at, i < left, 0) != 0,)
        at += line[1]
    return run


@triton.jit
def _step(x: tl.tuple, gate: tl.tuple, is_cut: tl.tensor, before: tl.tuple) -> tuple:
    """It selects and does not multiply by 0, so that no inf or NaN crosses a cut."""
    return numbers.where(is_cut, x, numbers.plus(x, numbers.times(gate, before)))


@triton.jit
def _entering(
    xs: tl.tuple, gates: tl.tuple, are_cut: tl.tuple, carry: tl.tuple, thread: tl.tensor, block: tl.int32
) -> tuple:
    """The value before each run, and the next tile's `carry`. Only a tile's first runs hold a carry."""
    # A run acts as one step. The product of its gates leaves float32's range long before h does.
    leads = thread < block
    total = numbers.cast(_step(xs[0], gates[0], are_cut[0] | ~leads, carry), tl.float64)
    product, is_cut = numbers.cast(gates[0], tl.float64), are_cut[0] | leads
    for i in tl.static_range(1, len(xs)):
        gate = numbers.cast(gates[i], tl.float64)
        total = _step(numbers.cast(xs[i], tl.float64), gate, are_cut[i], total)
        product, is_cut = numbers.times(gate, product), is_cut | are_cut[i]

    # Each round doubles the runs that a thread stands for. Those that reach the tile's start count as cut.
    last: tl.constexpr = thread.shape[0] - 1
    reach = tl.full((), block, tl.int32)
    while reach <= last:
        earlier = (thread - reach) & last
        total = _step(total, product, is_cut, numbers.gather(total, earlier))
        product = numbers.times(product, numbers.gather(product, earlier))
        is_cut |= tl.gather(is_cut.to(tl.int32), earlier, 0) != 0
        reach *= 2
    before = numbers.gather(numbers.cast(total, carry[0].dtype), (thread - block) & last)
    return numbers.where(leads, carry, before), before
