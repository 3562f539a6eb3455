"""The scan on the CPU, over data seen as `[outer, T, width]`.

Vector lanes lie across the width. Where time is the last axis they lie along time instead, and a register
is scanned in log2(lanes) steps.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.lanes import ahead, first_lane, lanes_below, load_flags
from trajops._runtime.cpu.moves import bytes_at
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.powers import exp2_fraction, fraction, nearest_whole, scale2
from trajops._runtime.cpu.span import (
    Span,
    itemsize_of,
    lanes_of,
    load,
    load_first,
    reinterpret,
    span,
    splat,
    store,
    store_first,
)
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import Vector, fma, maximum, minimum, select
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.threads import Team, team_for
from trajops.episodes._layout import around_time
from trajops.rollout.returns._op import Scan

_STEPS_PER_MICROSECOND = 2500
_TILE = 2048  # The most columns that a task carries through time.
_NARROWEST_TILE = 256  # Narrower ones would have threads fetch each other's lines.
_TASKS_PER_THREAD = 4


def run(*arguments: Any) -> tuple[Tensor, Tensor]:
    scan = Scan(*arguments)
    shape, result_dtype = scan.values.shape, scan.result_dtype()
    dtype, size = compute_dtype(result_dtype), shape.numel()
    advantages, targets = memory.empty(shape, dtype), memory.empty(shape, dtype)

    def floats(tensor: Tensor | None) -> Tensor | None:
        return (
            None if tensor is None else (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
        )

    def bools(flags: Tensor | None) -> Tensor | None:
        """One for each value."""
        if flags is not None and flags.numel() != size:
            flags = flags.bool().reshape(-1, 1).expand(-1, size // flags.numel())
        return None if flags is None else flags.bool().contiguous()

    if size:
        inputs = map(floats, (scan.rewards, scan.values, scan.last_value, scan.log_ratios, scan.final_values))
        tensors = *inputs, bools(scan.dones()), bools(scan.terminated), advantages, targets
        team = team_for(size / _STEPS_PER_MICROSECOND)
        _scan(
            team,
            around_time(shape, scan.time_dim),
            (scan.gamma, scan.rho_clip, scan.c_clip),
            tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors]),
            memory.scratch(team[1] * _TILE * dtype.itemsize).view(
                np.float32 if dtype == torch.float32 else np.float64
            ),
        )
    if dtype == result_dtype:
        return advantages, targets
    return advantages.to(result_dtype), targets.to(result_dtype)


class _Rollout(NamedTuple):
    rewards: Span
    values: Span
    last_value: Span
    log_ratios: Span
    final_values: Span
    dones: Span
    terminated: Span
    advantages: Span
    targets: Span
    off_policy: bool
    has_time_limits: bool
    gamma: float
    rho_clip: float
    c_clip: float


@kernel
def _scan(team: Team, layout: Any, settings: Any, addresses: Any, scratch: np.ndarray) -> None:
    """Takes the tensors by address, as making arrays of them would take as long as a typical scan."""
    outer, steps, width = layout
    rewards, values, last_value, log_ratios, final_values, dones, terminated, advantages, targets = addresses
    size, gains = outer * steps * width, span(scratch)
    data = _Rollout(
        _floats(rewards, size, gains),
        _floats(values, size, gains),
        _floats(last_value, outer * width, gains),
        _floats(log_ratios, size, gains),
        _floats(final_values, size, gains),
        bytes_at(dones, size),
        bytes_at(terminated, size),
        _floats(advantages, size, gains),
        _floats(targets, size, gains),
        log_ratios != 0,
        final_values != 0,
        *settings,
    )
    tile = min(max(-(-width // (team[1] * 16)) * 16, _NARROWEST_TILE), _TILE)
    strips = outer * -(-width // tile)
    tasks = min(strips, team[1] * _TASKS_PER_THREAD)
    parallel_for(team, _scan_strips, tasks, (tasks, strips, steps, width, tile, data, gains))


@inline
def _floats(address: int, count: int, like: Span) -> Span:
    return reinterpret(bytes_at(address, count * itemsize_of(like)), like)


@routine
def _scan_strips(
    task: int,
    worker: int,
    tasks: int,
    strips: int,
    steps: int,
    width: int,
    tile: int,
    data: _Rollout,
    gains: Span,
) -> None:
    mode = flush_denormals()  # A lone reward decays into them.
    tiles = -(-width // tile)
    # Everything runs from the end, so that the processor sees one direction to fetch in.
    for strip in range(strips * (task + 1) // tasks - 1, strips * task // tasks - 1, -1):
        if width == 1:
            _scan_along_time(data, strip, steps)
        else:
            begin = strip % tiles * tile
            _scan_across(
                data, strip // tiles, steps, width, begin, min(tile, width - begin), gains + worker * _TILE
            )
    restore_denormals(mode)


@inline
def _scan_across(
    data: _Rollout, block: int, steps: int, width: int, begin: int, columns: int, gains: Span
) -> None:
    lanes = lanes_of(gains)
    whole = columns // lanes * lanes
    for column in range(0, columns, lanes):
        store(gains, column, splat(gains, 0))
    next_values = data.last_value + (block * width + begin)
    for t in range(steps - 1, -1, -1):
        at = (block * steps + t) * width + begin
        if whole < columns:
            _step_across(data, at + whole, next_values + whole, gains + whole, columns - whole)
        for column in range(whole - lanes, -1, -lanes):
            _step_across(data, at + column, next_values + column, gains + column, lanes)
        next_values = data.values + at


@inline
def _step_across(data: _Rollout, at: int, next_values: Span, gains: Span, count: int) -> None:
    done, value, error, rho, decay = _terms(data, at, load_first(next_values, 0, count), count)
    later = select(done, 0, load(gains, 0))
    gain = fma(decay, later, rho * error)
    store(gains, 0, gain)
    _store_results(data, at, count, value, error, rho, later, gain)


@inline
def _scan_along_time(data: _Rollout, row: int, steps: int) -> None:
    lanes = lanes_of(data.values)
    whole = steps // lanes * lanes
    next_value, next_gain = data.last_value[row], first_lane(splat(data.values, 0))
    if whole < steps:
        next_value, next_gain = _steps_along(data, row * steps + whole, next_value, next_gain, steps - whole)
    for t in range(whole - lanes, -1, -lanes):
        next_value, next_gain = _steps_along(data, row * steps + t, next_value, next_gain, lanes)


@inline
def _steps_along(data: _Rollout, at: int, next_value: float, next_gain: float, count: int) -> tuple[Any, Any]:
    """`count` steps in one register. Takes the value and the gain after them, and returns their first."""
    value = load_first(data.values, at, count)
    used = lanes_below(value, count)
    done, value, error, rho, decay = _terms(
        data, at, ahead(select(used, value, next_value), 1, next_value), count
    )
    sums, decay = select(used, rho * error, 0), select(done, 0, decay)
    sums, decay = _extend(sums, decay, ahead(sums, 1, 0), ahead(decay, 1, 1))
    sums, decay = _extend(sums, decay, ahead(sums, 2, 0), ahead(decay, 2, 1))
    sums, decay = _extend(sums, decay, ahead(sums, 4, 0), ahead(decay, 4, 1))
    sums, decay = _extend(sums, decay, ahead(sums, 8, 0), ahead(decay, 8, 1))
    gain, _ = _extend(sums, decay, splat(data.values, next_gain), decay)
    _store_results(data, at, count, value, error, rho, select(done, 0, ahead(gain, 1, next_gain)), gain)
    return first_lane(value), first_lane(gain)


@inline
def _extend(sums: Vector, decay: Vector, next_sums: Vector, next_decay: Vector) -> tuple[Vector, Vector]:
    """Join runs of steps to the runs after them. Nothing crosses a decay of 0, not even NaN."""
    goes_on = decay != 0
    return select(goes_on, fma(decay, next_sums, sums), sums), select(goes_on, decay * next_decay, 0)


@inline
def _terms(data: _Rollout, at: int, next_value: Vector, count: int) -> tuple[Vector, ...]:
    """All that does not depend on later gains: done, value, error, rho and gamma * c."""
    done = load_flags(data.dones, at, data.values, count)
    at_end = splat(data.values, 0)
    if data.has_time_limits:
        terminated = load_flags(data.terminated, at, data.values, count)
        at_end = select(terminated, 0, load_first(data.final_values, at, count))
    value = load_first(data.values, at, count)
    error = fma(select(done, at_end, next_value), data.gamma, load_first(data.rewards, at, count)) - value
    rho, c = splat(data.values, 1), splat(data.values, data.c_clip)
    if data.off_policy:
        ratio = _exp(
            load_first(data.log_ratios, at, count), 100.0 if itemsize_of(data.values) == 4 else 1000.0
        )
        rho, c = minimum(data.rho_clip, ratio), minimum(c, ratio)
    return done, value, error, rho, c * data.gamma


@inline
def _exp(x: Vector, limit: float) -> Vector:
    """As the square of 2**half, which overflows and underflows by itself with `half` cut to the limit."""
    half = minimum(limit, maximum(-limit, x * (0.5 / math.log(2))))
    root = scale2(exp2_fraction(fraction(half)), nearest_whole(half))
    return root * root


@inline
def _store_results(
    data: _Rollout,
    at: int,
    count: int,
    value: Vector,
    error: Vector,
    rho: Vector,
    later: Vector,
    gain: Vector,
) -> None:
    store_first(data.advantages, at, rho * fma(later, data.gamma, error) if data.off_policy else gain, count)
    store_first(data.targets, at, value + gain, count)
