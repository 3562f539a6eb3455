"""The scan on the CPU: one sweep through time for h, and one the other way for all its gradients.

It sees data as `[outer, T, inner, features]`. Memory sets the pace, so its loops are plain ones over real or
complex numbers, which LLVM vectorises across a step. Steps follow one another exactly as in the definition.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import (
    Flags,
    Values,
    launch,
    unpack,
)
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.threads import Threads
from trajops.episodes.layout import around_time, without_time
from trajops.rollout.scan.op import ScanBackwardJob, ScanGradients, ScanJob

VALUES_PER_MICROSECOND = 1500
_WIDEST_STRIP = 32_768  # So that what a strip carries stays in the cache.
_NARROWEST_STRIP = 256  # With narrower strips, threads would fetch each other's cache lines.
_TASKS_PER_THREAD = 4


class Grid(NamedTuple):
    outer: int
    steps: int
    inner: int
    features: int
    reverse: bool


class Place(NamedTuple):
    """Where one step of a strip begins."""

    t: int
    value: int  # In the data.
    flag: int  # In the flags.
    state: int  # In the data less their time axis.
    column: int  # In `[inner, features]`.


def grid_of(size: int, flags: Sequence[int], time_dim: int, reverse: bool) -> tuple:
    """The fields of the `Grid` of `size` values, at least one, under flags of that shape."""
    outer, steps, inner = around_time(flags, time_dim)
    return outer, steps, inner, size // (outer * steps * inner), reverse


def sweeper(
    line_at: Callable[..., Any], step: Callable[..., Any], along: Callable[..., None] | None = None
) -> Callable[..., None]:
    """Makes `sweep(threads, grid, carried, data)`, for a kernel to call.

    Args:
        line_at: `(grid, data, place) -> line`: whatever `step` needs of one step.
        step: `(line, i, row, carried) -> carried`, for the line's value i, whose flag is its flag `row`.
        along: `(grid, carried, data, row)`: a faster way through one row, where time is the last axis.
    """

    @inline
    def step_by_step(grid: Grid, carried: Span, data: Any, row: int) -> None:
        number = carried[row]
        for done in range(grid.steps):
            t = grid.steps - 1 - done if grid.reverse else done
            at = row * grid.steps + t
            number = step(line_at(grid, data, Place(t, at, at, row, 0)), 0, 0, number)
        carried[row] = number

    along_time = along or step_by_step

    @inline
    def across(grid: Grid, carried: Span, data: Any, block: int, rows: Any, features: Any) -> None:
        column, count = rows[0] * grid.features + features[0], features[1] - features[0]
        state = block * grid.inner * grid.features + column
        numbers = carried + state
        for done in range(grid.steps):
            t = grid.steps - 1 - done if grid.reverse else done
            flag = (block * grid.steps + t) * grid.inner + rows[0]
            line = line_at(grid, data, Place(t, flag * grid.features + features[0], flag, state, column))
            if grid.features == 1:
                for i in range(rows[1] - rows[0]):
                    numbers[i] = step(line, i, i, numbers[i])
            else:
                for row in range(rows[1] - rows[0]):
                    for i in range(row * grid.features, row * grid.features + count):
                        numbers[i] = step(line, i, row, numbers[i])

    @routine
    def task(
        index: int, worker: int, split: tuple[int, int, int], grid: Grid, carried: Span, data: Any
    ) -> None:
        mode = flush_denormals()  # A lone input decays into denormals, which are slow.
        tasks, by_rows, by_features = split
        strips = grid.outer * by_rows * by_features
        for strip in range(*_share(strips, index, tasks)):
            if grid.inner * grid.features == 1:
                along_time(grid, carried, data, strip)
            else:
                rows = _share(grid.inner, strip // by_features % by_rows, by_rows)
                features = _share(grid.features, strip % by_features, by_features)
                across(grid, carried, data, strip // (by_rows * by_features), rows, features)
        restore_denormals(mode)

    @inline
    def sweep(threads: Threads, grid: Grid, carried: Span, data: Any) -> None:
        width = grid.inner * grid.features
        parts = min(ceil_div(threads.size, grid.outer), ceil_div(width, _NARROWEST_STRIP))
        parts = max(parts, ceil_div(width, _WIDEST_STRIP))
        by_rows, by_features = min(parts, grid.inner), ceil_div(parts, grid.inner)
        tasks = min(grid.outer * by_rows * by_features, threads.size * _TASKS_PER_THREAD)
        parallel_for(threads, task, tasks, ((tasks, by_rows, by_features), grid, carried, data))

    return sweep


@inline
def _share(total: int, index: int, parts: int) -> tuple[int, int]:
    return total * index // parts, total * (index + 1) // parts


class _Forward(NamedTuple):
    carried: Values
    x: Values
    gates: Values
    cuts: Flags
    h: Values
    shares_gates: bool  # If so, `gates` holds one step's, for all its rows.
    grid: tuple


class _Backward(NamedTuple):
    carried: Values  # The gradient that reaches h from the step after, and in the end the state's.
    grad_h: Values
    gates: Values
    cuts: Flags
    h: Values
    state: Values
    grad_x: Values
    grad_gates: Values
    shares_gates: bool
    for_gates: bool
    grid: tuple


def forward(job: ScanJob) -> Tensor:
    x = job.x
    h = memory.recycled(x.shape, x.dtype)
    if h.numel():
        data = _Forward(
            carried=_zero_state(job, x) if job.state is None else job.state.clone(),
            x=x,
            gates=_gates(job, x),
            cuts=job.cuts,
            h=h,
            shares_gates=job.gates.ndim < x.ndim,
            grid=grid_of(h.numel(), job.cuts.shape, job.time_dim, job.reverse),
        )
        launch(_forward, data, x.dtype, h.numel() / VALUES_PER_MICROSECOND)
    return h


def backward(job: ScanBackwardJob) -> ScanGradients:
    shape, dtype = job.grad_h.shape, job.grad_h.dtype
    grads = ScanGradients(
        x=memory.empty(shape, dtype),
        gates=memory.empty((0,) if job.h is None else shape, dtype),
        state=_zero_state(job, job.grad_h),
    )
    if shape.numel():
        data = _Backward(
            carried=grads.state,
            grad_h=memory.contiguous(job.grad_h),
            gates=_gates(job, job.grad_h),
            cuts=job.cuts,
            h=job.h,
            state=_zero_state(job, job.grad_h) if job.state is None else job.state,
            grad_x=grads.x,
            grad_gates=grads.gates,
            shares_gates=job.gates.ndim < len(shape),
            for_gates=job.h is not None,
            grid=grid_of(shape.numel(), job.cuts.shape, job.time_dim, not job.reverse),
        )
        launch(_backward, data, dtype, shape.numel() / VALUES_PER_MICROSECOND)
    return grads


def _zero_state(job: ScanJob | ScanBackwardJob, x: Tensor) -> Tensor:
    return x.new_zeros(without_time(x.shape, job.time_dim))


def _gates(job: ScanJob | ScanBackwardJob, x: Tensor) -> Tensor:
    return job.gates if job.gates.ndim == x.ndim else job.gates.expand(x.shape[job.time_dim + 1 :])


@inline
def _forward_line(grid: Grid, data: _Forward, place: Place) -> tuple[Span, ...]:
    gates = data.gates + (place.column if data.shares_gates else place.value)
    return data.x + place.value, gates, data.cuts + place.flag, data.h + place.value


@inline
def _forward_step(line: tuple[Span, ...], i: int, row: int, before: Any) -> Any:
    x, gates, cuts, h = line
    alone = x[i]
    joined = gates[i] * before + alone
    h[i] = result = alone if cuts[row] else joined
    return result


@inline
def _backward_line(grid: Grid, data: _Backward, place: Place) -> tuple[Any, ...]:
    at, width = place.value, grid.inner * grid.features
    # This sweep runs against the forward one, so a step's input h belongs to the step that it visits next.
    is_edge = place.t == (0 if grid.reverse else grid.steps - 1)
    before = data.state + place.state if is_edge else data.h + (at - width if grid.reverse else at + width)
    gates = data.gates + (place.column if data.shares_gates else at)
    inputs = data.grad_h + at, gates, data.cuts + place.flag, before
    return inputs, data.grad_x + at, data.grad_gates + at, data.for_gates


@inline
def _backward_step(line: tuple[Any, ...], i: int, row: int, later: Any) -> Any:
    (grad_h, gates, cuts, before), grad_x, grad_gates, for_gates = line
    is_cut, zero = cuts[row] != 0, type(later)(0)
    grad = grad_h[i] + later
    passed = grad * gates[i].conjugate()
    if for_gates:
        product = grad * before[i].conjugate()
        grad_gates[i] = zero if is_cut else product
    grad_x[i] = grad
    return zero if is_cut else passed


_sweep_forward = sweeper(_forward_line, _forward_step)
_sweep_backward = sweeper(_backward_line, _backward_step)


@kernel
def _forward(given: tuple) -> None:
    threads, data = unpack(given, _Forward)
    _sweep_forward(threads, Grid(*data.grid), data.carried, data)


@kernel
def _backward(given: tuple) -> None:
    threads, data = unpack(given, _Backward)
    _sweep_backward(threads, Grid(*data.grid), data.carried, data)
