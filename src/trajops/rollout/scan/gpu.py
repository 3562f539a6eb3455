"""The scan on the GPU.

A program takes a `block` of columns through time, a tile at a time. In a tile, a thread holds a *run* of
steps of one column in its registers, and thread i + block holds the next run. Each thread sums its run up,
the threads scan those sums together, and each then takes its steps in order from the value that enters its
run. So memory is read once and written once, and a program touches only its own columns.

Steps are counted in the order of the sweep. A *line* is where a column's step 0 lies, and the stride.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.gpu.jit import kernel, launch
from trajops.episodes.layout import around_time
from trajops.rollout.scan.op import ScanBackwardJob, ScanGradients, ScanJob, empty_gradients


@triton.jit
def load(at: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr) -> tuple:
    number = ()  # type: tuple
    for part in tl.static_range(PARTS):
        number += (tl.load(at + part, mask, 0.0),)
    return number


@triton.jit
def store(at: tl.tensor, number: tl.tuple, mask: tl.tensor) -> None:
    for part in tl.static_range(len(number)):
        tl.store(at + part, number[part], mask)


@triton.jit
def zeros(like: tl.tensor, dtype: tl.constexpr, PARTS: tl.constexpr) -> tuple:
    zero = tl.full(like.shape, 0, dtype)
    return (zero,) if PARTS == 1 else (zero, zero)


@triton.jit
def cast(a: tl.tuple, dtype: tl.constexpr) -> tuple:
    return (a[0].to(dtype),) if len(a) == 1 else (a[0].to(dtype), a[1].to(dtype))


@triton.jit
def conjugate(a: tl.tuple) -> tuple:
    return a if len(a) == 1 else (a[0], -a[1])


@triton.jit
def plus(a: tl.tuple, b: tl.tuple) -> tuple:
    return (a[0] + b[0],) if len(a) == 1 else (a[0] + b[0], a[1] + b[1])


@triton.jit
def times(a: tl.tuple, b: tl.tuple) -> tuple:
    return (a[0] * b[0],) if len(a) == 1 else (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])


@triton.jit
def where(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tuple:
    real = tl.where(condition, a[0], b[0])
    return (real,) if len(a) == 1 else (real, tl.where(condition, a[1], b[1]))


@triton.jit
def gather(a: tl.tuple, index: tl.tensor) -> tuple:
    real = tl.gather(a[0], index, 0)
    return (real,) if len(a) == 1 else (real, tl.gather(a[1], index, 0))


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
    carry = zeros(column, x.dtype.element_ty, PARTS)
    if state is not None:
        carry = load(state + column * PARTS, exists, PARTS)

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
    zero = zeros(column, grad_h.dtype.element_ty, PARTS)
    carry, edge = zero, zero
    if state is not None:
        edge = load(state + column * PARTS, exists, PARTS)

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
            factors += (conjugate(loaded[i]),)
            xs += (where(are_cut[i], zero, times(factors[i], given[i])),)
        passed, carry = _entering(xs, factors, are_cut, carry, thread, block)
        of_x, of_gates, of_state = (), (), zero  # type: tuple, tuple, tuple
        for i in tl.static_range(RUN):
            grad, is_last = plus(given[i], passed), left == i + 1
            of_x += (grad,)
            if h is not None:
                product = times(grad, conjugate(where(is_last, edge, taken_in[i])))
                of_gates += (where(are_cut[i], zero, product),)
            passed = where(are_cut[i], zero, times(factors[i], grad))
            of_state = where(is_last, passed, of_state)
        _store_run(grad_x, line, first, left, of_x)
        if h is not None:
            _store_run(grad_gates, line, first, left, of_gates)
        store(grad_state + column * PARTS, of_state, (left > 0) & (left <= RUN))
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
    """A column's first offset and its stride through time, in x, in the gates and in the cuts."""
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
        run += (load(at, i < left, PARTS),)
        at += line[1] * PARTS
    return run


@triton.jit
def _store_run(floats: tl.tensor, line: tl.tuple, first: tl.tensor, left: tl.tensor, run: tl.tuple) -> None:
    at = floats + (line[0] + first * line[1]) * len(run[0])
    for i in tl.static_range(len(run)):
        store(at, run[i], i < left)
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
    return where(is_cut, x, plus(x, times(gate, before)))


@triton.jit
def _entering(
    xs: tl.tuple, gates: tl.tuple, are_cut: tl.tuple, carry: tl.tuple, thread: tl.tensor, block: tl.int32
) -> tuple:
    """The value before each run, and the next tile's `carry`. Only a tile's first runs hold a carry."""
    # A run acts as one step. The product of its gates leaves float32's range long before h does.
    leads = thread < block
    total = cast(_step(xs[0], gates[0], are_cut[0] | ~leads, carry), tl.float64)
    product, is_cut = cast(gates[0], tl.float64), are_cut[0] | leads
    for i in tl.static_range(1, len(xs)):
        gate = cast(gates[i], tl.float64)
        total = _step(cast(xs[i], tl.float64), gate, are_cut[i], total)
        product, is_cut = times(gate, product), is_cut | are_cut[i]

    # Each round doubles the runs that a thread stands for. Those that reach the tile's start count as cut.
    last: tl.constexpr = thread.shape[0] - 1
    reach = tl.full((), block, tl.int32)
    while reach <= last:
        earlier = (thread - reach) & last
        total = _step(total, product, is_cut, gather(total, earlier))
        product = times(product, gather(product, earlier))
        is_cut |= tl.gather(is_cut.to(tl.int32), earlier, 0) != 0
        reach *= 2
    before = gather(cast(total, carry[0].dtype), (thread - block) & last)
    return where(leads, carry, before), before


_THREADS = 256
_RUN_BYTES = 32  # Of each input, a thread has this much in flight.
_SECTOR, _LINE = 8, 32  # The floats in the smallest read from memory, and in a cache line.
_PROGRAMS = 256  # About two for each multiprocessor, so that one reads while the other computes.


def forward(job: ScanJob) -> Tensor:
    h = job.x.new_empty(job.x.shape)
    _launch(scan_forward, job, h, job.reverse, x=_floats(job.x), h=_floats(h))
    return h


def backward(job: ScanBackwardJob) -> ScanGradients:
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


def _launch(kernel: Any, job: ScanJob | ScanBackwardJob, like: Tensor, reverse: bool, **tensors: Any) -> None:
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
