"""Lambda-returns on the CPU: one sweep each way."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span, reinterpret
from trajops._runtime.threads import Team
from trajops.rollout.returns.lambdas import LambdaGradients, LambdaJob
from trajops.rollout.scan.cpu import Grid, Place, plan_sweep, sweeper


class _Data(NamedTuple):
    x: Span
    next_values: Span  # In the backward pass, their gradient.
    results: Span  # The returns, or the gradient of the rewards.
    gammas: Span
    lams: Span
    dones: Span
    terminal: Span
    scratch: Span  # One step each of what the sweep carries, of `gamma` and of `lam`.
    has_gammas: bool
    has_lams: bool
    gamma: float
    lam: float


def forward(job: LambdaJob) -> Tensor:
    returns = memory.empty(job.x.shape, job.x.dtype)
    _launch(_forward, job, job.next_values, returns)
    return returns


def backward(job: LambdaJob) -> LambdaGradients:
    grads = LambdaGradients(memory.empty(job.x.shape, job.x.dtype), memory.empty(job.x.shape, job.x.dtype))
    _launch(_backward, job, grads.next_values, grads.rewards)
    return grads


def _launch(sweep: Any, job: LambdaJob, next_values: Tensor | None, results: Tensor) -> None:
    if not (size := results.numel()):
        return
    team, grid = plan_sweep(size, job.dones.shape, job.time_dim, reverse=sweep is _forward)
    pointers, dtype = Pointers(), results.dtype
    data = _Data(
        x=pointers.to(job.x),
        next_values=pointers.to(next_values),
        results=pointers.to(results),
        gammas=pointers.to(job.gammas, dtype),
        lams=pointers.to(job.lams, dtype),
        dones=pointers.to(job.dones, torch.bool),
        terminal=pointers.to(job.dones if job.terminal is None else job.terminal, torch.bool),
        scratch=memory.scratch(3 * size // grid.steps * dtype.itemsize),
        has_gammas=job.gammas is not None,
        has_lams=job.lams is not None,
        gamma=job.gamma,
        lam=job.lam,
    )
    sweep(team, grid, data)


class _Line(NamedTuple):
    x: Span
    next_values: Span
    results: Span
    gammas: Span
    lams: Span
    dones: Span
    terminal: Span
    is_last: bool


@inline
def _line_at(grid: Grid, data: _Data, place: Place) -> _Line:
    at, size = place.value, grid.outer * grid.inner * grid.features
    numbers = reinterpret(data.scratch, data.x) + place.state
    return _Line(
        x=data.x + at,
        next_values=data.next_values + at,
        results=data.results + at,
        gammas=data.gammas + at if data.has_gammas else numbers + size,
        lams=data.lams + at if data.has_lams else numbers + 2 * size,
        dones=data.dones + place.flag,
        terminal=data.terminal + place.flag,
        is_last=place.t == grid.steps - 1,
    )


@inline
def _coefficients(line: _Line, i: int, row: int) -> tuple[Any, ...]:
    """Whether the return ends here, whether for good, and the weights of the next return and value."""
    done, gamma, lam = line.dones[row] != 0, line.gammas[i], line.lams[i]
    ends, mixed = done | line.is_last, gamma * (type(lam)(1) - lam)
    return ends, line.terminal[row] != 0, gamma * lam, gamma if ends else mixed


@inline
def _forward_step(line: _Line, i: int, row: int, later: Any) -> Any:
    ends, terminal, gate, weight = _coefficients(line, i, row)
    reward = line.x[i]
    bootstrapped = reward + weight * line.next_values[i]
    alone, joined = reward if terminal else bootstrapped, bootstrapped + gate * later
    line.results[i] = result = alone if ends else joined
    return result


@inline
def _backward_step(line: _Line, i: int, row: int, earlier: Any) -> Any:
    ends, terminal, gate, weight = _coefficients(line, i, row)
    grad, zero = line.x[i] + earlier, type(earlier)(0)
    line.results[i] = grad
    line.next_values[i] = zero if terminal else weight * grad
    return zero if ends else gate * grad


@inline
def _prepare(grid: Grid, data: _Data) -> Span:
    """Fills the scratch memory, and returns what the sweep carries."""
    scratch, size = reinterpret(data.scratch, data.x), grid.outer * grid.inner * grid.features
    for part, number in enumerate((0.0, data.gamma, data.lam)):
        for i in range(size):
            scratch[part * size + i] = number
    return scratch


_sweep_forward = sweeper(_line_at, _forward_step)
_sweep_backward = sweeper(_line_at, _backward_step)


@kernel
def _forward(team: Team, grid: Grid, given: _Data) -> None:
    data = spans(given)
    _sweep_forward(team, grid, _prepare(grid, data), data)


@kernel
def _backward(team: Team, grid: Grid, given: _Data) -> None:
    data = spans(given)
    _sweep_backward(team, grid, _prepare(grid, data), data)
