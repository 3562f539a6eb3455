"""Lambda-returns on the CPU: one sweep each way, over data seen as `[outer, T, width]`.

    G[t] = rewards[t] + gamma * ((1 - lam) * next_values[t] + lam * G[t + 1])

At the end of a segment lam counts as 0, and after a terminal step so does gamma.

Where time is the last axis, a register holds consecutive steps, and is scanned as `gae`'s is.
"""

from typing import Any, NamedTuple

from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel
from trajops._runtime.cpu.lanes import behind, first_lane, lanes_below, load_flags, reversed_lanes
from trajops._runtime.cpu.launch import (
    Flags,
    Scratch,
    Values,
    launch,
    unpack,
)
from trajops._runtime.cpu.span import Span, lanes_of, load_first, reinterpret, splat, store_first
from trajops._runtime.cpu.vector import Vector, select
from trajops.rollout.returns.cpu import sums_along
from trajops.rollout.returns.lambdas import LambdaGradients, LambdaJob
from trajops.rollout.scan.cpu import VALUES_PER_MICROSECOND, Grid, Place, grid_of, sweeper


class _LambdaData(NamedTuple):
    x: Values
    next_values: Values  # In the backward pass, their gradient.
    results: Values  # The returns, or the gradient of the rewards.
    gammas: Values
    lams: Values
    dones: Flags
    terminal: Flags
    scratch: Scratch  # One step each of what the sweep carries, of `gamma` and of `lam`.
    has_gammas: bool
    has_lams: bool
    gamma: float
    lam: float
    grid: tuple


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
    grid, dtype = grid_of(size, job.dones.shape, job.time_dim, sweep is _forward), results.dtype
    data = _LambdaData(
        x=job.x,
        next_values=next_values,
        results=results,
        gammas=job.gammas,
        lams=job.lams,
        dones=job.dones,
        terminal=job.dones if job.terminal is None else job.terminal,
        scratch=3 * size // grid[1] * dtype.itemsize,
        has_gammas=job.gammas is not None,
        has_lams=job.lams is not None,
        gamma=job.gamma,
        lam=job.lam,
        grid=grid,
    )
    launch(sweep, data, dtype, size / VALUES_PER_MICROSECOND)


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
def _line_at(grid: Grid, data: _LambdaData, place: Place) -> _Line:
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
def _prepare(grid: Grid, data: _LambdaData) -> Span:
    """Fills the scratch memory, and returns what the sweep carries."""
    scratch, size = reinterpret(data.scratch, data.x), grid.outer * grid.inner * grid.features
    for part, number in enumerate((0.0, data.gamma, data.lam)):
        for i in range(size):
            scratch[part * size + i] = number
    return scratch


@inline
def _coefficients_along(data: _LambdaData, at: int, count: int, is_last: bool) -> tuple[Vector, ...]:
    """Of `count` steps: which are terminal, and the weights of the next return and the next value."""
    gamma = load_first(data.gammas, at, count) if data.has_gammas else splat(data.x, data.gamma)
    lam = load_first(data.lams, at, count) if data.has_lams else splat(data.x, data.lam)
    ends = load_flags(data.dones, at, data.x, count) | ~lanes_below(gamma, count - is_last)
    weight = select(ends, gamma, gamma * (1 - lam))
    return load_flags(data.terminal, at, data.x, count), select(ends, 0, gamma * lam), weight


@inline
def _forward_register(data: _LambdaData, at: int, count: int, is_last: bool, later: Any) -> Any:
    terminal, gate, weight = _coefficients_along(data, at, count, is_last)
    bootstrap = select(terminal, 0, weight * load_first(data.next_values, at, count))
    returns = sums_along(load_first(data.x, at, count) + bootstrap, gate, later)
    store_first(data.results, at, returns, count)
    return first_lane(returns)


@inline
def _backward_register(data: _LambdaData, at: int, count: int, is_last: bool, earlier: tuple) -> tuple:
    """Takes the gradient and the gate of the step before, and returns both for its own last step."""
    terminal, gate, weight = _coefficients_along(data, at, count, is_last)
    grads, gates = reversed_lanes(load_first(data.x, at, count)), reversed_lanes(behind(gate, earlier[1]))
    grads = sums_along(grads, gates, earlier[0])
    store_first(data.results, at, reversed_lanes(grads), count)
    store_first(data.next_values, at, select(terminal, 0, weight * reversed_lanes(grads)), count)
    return first_lane(grads), first_lane(reversed_lanes(gate))


@inline
def _forward_along(grid: Grid, carried: Span, data: _LambdaData, row: int) -> None:
    """All registers but the last are whole, and a constant count saves their masks."""
    first, lanes = row * grid.steps, lanes_of(data.x)
    whole = (grid.steps - 1) // lanes * lanes
    later = _forward_register(data, first + whole, grid.steps - whole, True, carried[row])
    for t in range(whole - lanes, -1, -lanes):
        later = _forward_register(data, first + t, lanes, False, later)


@inline
def _backward_along(grid: Grid, carried: Span, data: _LambdaData, row: int) -> None:
    first, lanes = row * grid.steps, lanes_of(data.x)
    whole, earlier = (grid.steps - 1) // lanes * lanes, (carried[row], carried[row])
    for t in range(0, whole, lanes):
        earlier = _backward_register(data, first + t, lanes, False, earlier)
    _backward_register(data, first + whole, grid.steps - whole, True, earlier)


_sweep_forward = sweeper(_line_at, _forward_step, _forward_along)
_sweep_backward = sweeper(_line_at, _backward_step, _backward_along)


@kernel
def _forward(given: tuple) -> None:
    threads, data = unpack(given, _LambdaData)
    grid = Grid(*data.grid)
    _sweep_forward(threads, grid, _prepare(grid, data), data)


@kernel
def _backward(given: tuple) -> None:
    threads, data = unpack(given, _LambdaData)
    grid = Grid(*data.grid)
    _sweep_backward(threads, grid, _prepare(grid, data), data)
