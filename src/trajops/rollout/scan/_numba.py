"""The scan on the CPU: one sweep for h, and one the other way for all its gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span
from trajops._runtime.threads import Team
from trajops.episodes._layout import without_time
from trajops.rollout.scan._job import Adjoint, Gradients, Recurrence
from trajops.rollout.scan._sweep import Grid, Place, plan_sweep, sweeper


class _Forward(NamedTuple):
    carried: Span
    x: Span
    gates: Span
    cuts: Span
    h: Span
    shares_gates: bool  # If so, `gates` holds one step's, for all its rows.


class _Backward(NamedTuple):
    carried: Span  # The gradient that reaches h from the step after, and in the end the state's.
    grad_h: Span
    gates: Span
    cuts: Span
    h: Span
    state: Span
    grad_x: Span
    grad_gates: Span
    shares_gates: bool
    for_gates: bool


def forward(job: Recurrence) -> Tensor:
    x, pointers = job.x, Pointers()
    h = memory.recycled(x.shape, x.dtype)
    if h.numel():
        data = _Forward(
            carried=pointers.to(_zero_state(job, x) if job.state is None else job.state.clone()),
            x=pointers.to(x),
            gates=pointers.to(_gates(job, x)),
            cuts=pointers.to(job.cuts, torch.bool),
            h=pointers.to(h),
            shares_gates=job.gates.ndim < x.ndim,
        )
        _forward(*plan_sweep(h.numel(), job.cuts.shape, job.time_dim, job.reverse), data)
    return h


def backward(job: Adjoint) -> Gradients:
    shape, dtype, pointers = job.grad_h.shape, job.grad_h.dtype, Pointers()
    grads = Gradients(
        x=memory.empty(shape, dtype),
        gates=memory.empty((0,) if job.h is None else shape, dtype),
        state=_zero_state(job, job.grad_h),
    )
    if shape.numel():
        data = _Backward(
            carried=pointers.to(grads.state),
            grad_h=pointers.to(memory.contiguous(job.grad_h)),
            gates=pointers.to(_gates(job, job.grad_h)),
            cuts=pointers.to(job.cuts, torch.bool),
            h=pointers.to(job.h, dtype),
            state=pointers.to(_zero_state(job, job.grad_h) if job.state is None else job.state),
            grad_x=pointers.to(grads.x),
            grad_gates=pointers.to(grads.gates),
            shares_gates=job.gates.ndim < len(shape),
            for_gates=job.h is not None,
        )
        _backward(*plan_sweep(shape.numel(), job.cuts.shape, job.time_dim, not job.reverse), data)
    return grads


def _zero_state(job: Recurrence | Adjoint, x: Tensor) -> Tensor:
    return x.new_zeros(without_time(x.shape, job.time_dim))


def _gates(job: Recurrence | Adjoint, x: Tensor) -> Tensor:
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
    # This sweep runs against the forward one, so the h that a step took in is that of the step to come.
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
def _forward(team: Team, grid: Grid, given: _Forward) -> None:
    data = spans(given)
    _sweep_forward(team, grid, data.carried, data)


@kernel
def _backward(team: Team, grid: Grid, given: _Backward) -> None:
    data = spans(given)
    _sweep_backward(team, grid, data.carried, data)
