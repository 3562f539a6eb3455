"""The scan on the CPU, over data seen as `[outer, T, width]`. `op.py` defines its terms, such as the gain.

Vector lanes lie across the width. Where time is the last axis they lie along time instead, and a register
is scanned in log2(lanes) steps.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.lanes import ahead, first_lane, lanes_below, load_flags
from trajops._runtime.cpu.launch import (
    Flags,
    Scratch,
    Values,
    launch,
    unpack,
)
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.powers import exp2_fraction, fraction, nearest_whole, scale2
from trajops._runtime.cpu.span import (
    Span,
    itemsize_of,
    lanes_of,
    load,
    load_first,
    reinterpret,
    splat,
    store,
    store_first,
)
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import Vector, fma, full_like, maximum, minimum, select
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.threads import threads_for
from trajops.episodes.layout import around_time
from trajops.rollout.returns.op import Estimates, ReturnsJob

_STEPS_PER_MICROSECOND = 2500
_TILE = 2048  # The most columns that a task carries through time.
_NARROWEST_TILE = 256  # With narrower tiles, threads would fetch each other's cache lines.
_TASKS_PER_THREAD = 4


class _Rollout(NamedTuple):
    rewards: Values
    values: Values
    last_value: Values
    log_ratios: Values
    final_values: Values
    gammas: Values
    lams: Values
    dones: Flags
    terminated: Flags
    extra: Flags
    mask: Flags
    advantages: Values
    targets: Values
    scratch: Scratch  # The gains that each worker carries from step to step.
    outer: int
    steps: int
    width: int
    off_policy: bool
    has_time_limits: bool
    has_extra_steps: bool
    has_mask: bool | None  # None compiles a kernel without it, which is a sixth faster.
    has_gammas: bool
    has_lams: bool
    gamma: float
    lam: float
    rho_clip: float
    c_clip: float


class _Steps(NamedTuple):
    """The parts of the recurrence that depend on no later step, for one register of steps."""

    done: Vector
    kept: Vector  # False where the mask is, and in spare lanes.
    real: Vector  # As `kept`, and false at extra steps too.
    value: Vector
    at_end: Vector  # What follows a done.


class _Terms(NamedTuple):
    """The parts that also depend on the next step's value."""

    error: Vector
    rho: Vector
    trace: Vector  # gamma * lam, or 0 at a done.
    decay: Vector  # gamma * lam * c


def scan_returns(scan: ReturnsJob) -> Estimates:
    shape, result_dtype = scan.values.shape, scan.result_dtype()
    dtype, size = compute_dtype(result_dtype), shape.numel()
    advantages, targets = memory.empty(shape, dtype), memory.empty(shape, dtype)
    if size:
        threads, repeats = threads_for(size / _STEPS_PER_MICROSECOND), size // scan.flags.numel()
        flags = scan.dones(), scan.terminated, scan.extra, scan.mask
        dones, terminated, extra, mask = flags if repeats == 1 else (_repeated(x, repeats) for x in flags)
        outer, steps, width = around_time(shape, scan.time_dim)
        data = _Rollout(
            rewards=scan.rewards,
            values=scan.values,
            last_value=scan.last_value,
            log_ratios=scan.log_ratios,
            final_values=scan.final_values,
            gammas=scan.gammas,
            lams=scan.lams,
            dones=dones,
            terminated=terminated,
            extra=extra,
            mask=mask,
            advantages=advantages,
            targets=targets,
            scratch=threads.size * 2 * _TILE * dtype.itemsize,
            outer=outer,
            steps=steps,
            width=width,
            off_policy=scan.log_ratios is not None,
            has_time_limits=scan.final_values is not None,
            has_extra_steps=scan.extra is not None,
            has_mask=scan.mask is not None or None,
            has_gammas=scan.gammas is not None,
            has_lams=scan.lams is not None,
            gamma=scan.gamma,
            lam=scan.lam,
            rho_clip=scan.rho_clip,
            c_clip=scan.c_clip,
        )
        launch(_scan, data, dtype, threads=threads)
    if dtype == result_dtype:
        return Estimates(advantages, targets)
    return Estimates(advantages.to(result_dtype), targets.to(result_dtype))


def _repeated(flags: Tensor | None, repeats: int) -> Tensor | None:
    """A flag for each value, where the values have more axes than the flags."""
    return None if flags is None else flags.reshape(-1, 1).expand(-1, repeats)


@kernel
def _scan(given: tuple) -> None:
    """A strip is one tile of columns through all the steps, and each task takes a run of strips."""
    threads, data = unpack(given, _Rollout)
    tile = min(max(ceil_div(data.width, threads.size * 16) * 16, _NARROWEST_TILE), _TILE)
    strips = data.outer * ceil_div(data.width, tile)
    tasks = min(strips, threads.size * _TASKS_PER_THREAD)
    parallel_for(threads, _scan_strips, tasks, (tasks, strips, tile, data))


@routine
def _scan_strips(task: int, worker: int, tasks: int, strips: int, tile: int, data: _Rollout) -> None:
    mode = flush_denormals()  # A lone reward decays into denormals, which are slow.
    tiles = ceil_div(data.width, tile)
    gains = reinterpret(data.scratch, data.values) + worker * 2 * _TILE
    # Strips run from the end, as steps do, so that the processor prefetches in one direction.
    for strip in range(strips * (task + 1) // tasks - 1, strips * task // tasks - 1, -1):
        if data.width == 1:
            _scan_along_time(data, strip)
        else:
            begin = strip % tiles * tile
            _scan_across(data, strip // tiles, begin, min(tile, data.width - begin), gains)
    restore_denormals(mode)


@inline
def _scan_across(data: _Rollout, block: int, begin: int, columns: int, gains: Span) -> None:
    """With a mask, the values that steps hand on lie `_TILE` after their gains."""
    steps, width, lanes = data.steps, data.width, lanes_of(gains)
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
        next_values = data.values + at if data.has_mask is None else gains + _TILE


@inline
def _step_across(data: _Rollout, at: int, next_values: Span, gains: Span, count: int) -> None:
    steps = _read_steps(data, at, count)
    following = select(steps.done, steps.at_end, load_first(next_values, 0, count))
    terms, later = _terms(data, at, count, steps, following), select(steps.done, 0, load(gains, 0))
    gain, _ = _extend(terms.rho * terms.error, terms.decay, later, terms.decay)
    store(gains, 0, gain)
    if data.has_mask is not None:
        store(gains, _TILE, select(steps.kept, steps.value, following))
    _store_results(data, at, count, steps, terms, later, gain)


@inline
def _scan_along_time(data: _Rollout, row: int) -> None:
    steps, lanes = data.steps, lanes_of(data.values)
    whole = steps // lanes * lanes
    next_value, next_gain = data.last_value[row], first_lane(splat(data.values, 0))
    if whole < steps:
        next_value, next_gain = _steps_along(data, row * steps + whole, next_value, next_gain, steps - whole)
    for t in range(whole - lanes, -1, -lanes):
        next_value, next_gain = _steps_along(data, row * steps + t, next_value, next_gain, lanes)


@inline
def _steps_along(data: _Rollout, at: int, next_value: float, next_gain: float, count: int) -> tuple[Any, Any]:
    """`count` steps in one register. Takes the value and the gain after them, and returns their first."""
    steps = _read_steps(data, at, count)
    value = select(steps.kept, steps.value, next_value)
    if data.has_mask is not None:
        passes = select(steps.kept | steps.done, 0, splat(data.values, 1))
        value = sums_along(select(steps.kept, value, select(steps.done, steps.at_end, 0)), passes, next_value)
    terms = _terms(data, at, count, steps, select(steps.done, steps.at_end, ahead(value, 1, next_value)))
    gain = sums_along(terms.rho * terms.error, terms.decay, next_gain)
    _store_results(data, at, count, steps, terms, select(steps.done, 0, ahead(gain, 1, next_gain)), gain)
    return first_lane(value), first_lane(gain)


@inline
def sums_along(sums: Vector, decay: Vector, after: float) -> Vector:
    """The discounted sums along a register, given the sum `after` its last lane."""
    sums, decay = _extend(sums, decay, ahead(sums, 1, 0), ahead(decay, 1, 1))
    sums, decay = _extend(sums, decay, ahead(sums, 2, 0), ahead(decay, 2, 1))
    sums, decay = _extend(sums, decay, ahead(sums, 4, 0), ahead(decay, 4, 1))
    sums, decay = _extend(sums, decay, ahead(sums, 8, 0), ahead(decay, 8, 1))
    return _extend(sums, decay, full_like(sums, after), decay)[0]


@inline
def _extend(sums: Vector, decay: Vector, next_sums: Vector, next_decay: Vector) -> tuple[Vector, Vector]:
    """Join runs of steps to the runs after them. A decay of 0 stops even a NaN."""
    goes_on = decay != 0
    return select(goes_on, fma(decay, next_sums, sums), sums), select(goes_on, decay * next_decay, 0)


@inline
def _read_steps(data: _Rollout, at: int, count: int) -> _Steps:
    done, value = load_flags(data.dones, at, data.values, count), load_first(data.values, at, count)
    kept, at_end = lanes_below(value, count), splat(data.values, 0)
    if data.has_mask is not None:
        kept = load_flags(data.mask, at, data.values, count)
    if data.has_time_limits:
        terminated = load_flags(data.terminated, at, data.values, count)
        at_end = select(terminated, 0, load_first(data.final_values, at, count))
    real = kept
    if data.has_extra_steps:
        extra = load_flags(data.extra, at, data.values, count)
        done = done | load_flags(data.terminated, at, data.values, count)
        real, at_end = kept & ~extra, select(extra, value, at_end)
    return _Steps(done, kept, real, value, at_end)


@inline
def _terms(data: _Rollout, at: int, count: int, steps: _Steps, following: Vector) -> _Terms:
    gamma = load_first(data.gammas, at, count) if data.has_gammas else splat(data.values, data.gamma)
    lam = load_first(data.lams, at, count) if data.has_lams else splat(data.values, data.lam)
    error = select(steps.real, fma(following, gamma, load_first(data.rewards, at, count)) - steps.value, 0)
    trace = select(steps.done, 0, select(steps.kept, lam * gamma, 1))
    rho, decay = splat(data.values, 1), trace
    if data.off_policy:
        ratio = _exp(
            load_first(data.log_ratios, at, count), 100.0 if itemsize_of(data.values) == 4 else 1000.0
        )
        ratio = select(steps.real, ratio, 0)
        rho, decay = minimum(data.rho_clip, ratio), minimum(data.c_clip, ratio) * decay
    return _Terms(error, rho, trace, decay)


@inline
def _exp(x: Vector, limit: float) -> Vector:
    """exp(x) as the square of exp(x / 2). The root's exponent stops at `limit`, so the root stays finite."""
    half = minimum(limit, maximum(-limit, x * (0.5 / math.log(2))))
    root = scale2(exp2_fraction(fraction(half)), nearest_whole(half))
    return root * root


@inline
def _store_results(
    data: _Rollout, at: int, count: int, steps: _Steps, terms: _Terms, later: Vector, gain: Vector
) -> None:
    advantage = terms.rho * fma(later, terms.trace, terms.error) if data.off_policy else gain
    store_first(data.advantages, at, select(steps.kept, advantage, 0), count)
    store_first(data.targets, at, select(steps.kept, steps.value + gain, 0), count)
