"""The scan on a GPU, in one launch.

A program carries a block of columns from the last step to the first, a tile of steps at a time, and scans
each tile in parallel. It reads only inputs, and writes only its own columns.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.gpu.jit import kernel, launch
from trajops.episodes.layout import around_time
from trajops.rollout.returns.op import Estimates, ReturnsJob, empty_estimates

# A tile's last axis is the one that is contiguous in memory: [steps, columns], or [columns, steps].
TILE = (64, 16)
TIME_LAST_TILE = (8, 64)
ONE_ROW_STEPS = 1024  # Episodes end to end have few columns to share the work, and many steps.


def scan_returns(scan: ReturnsJob) -> Estimates:
    scan = ReturnsJob._make(field.contiguous() if isinstance(field, Tensor) else field for field in scan)
    results = empty_estimates(scan)
    if scan.values.numel() == 0:
        return results
    outer, steps, width = around_time(scan.values.shape, scan.time_dim)
    time_last = scan.time_dim == scan.values.ndim - 1
    tile_steps, tile_columns = TIME_LAST_TILE[::-1] if time_last else TILE
    if scan.flags.ndim == 1:
        tile_steps, tile_columns = ONE_ROW_STEPS, 1
    launch(
        _scan,
        triton.cdiv(outer * width, tile_columns),
        rewards=scan.rewards,
        values=scan.values,
        last_value=scan.last_value,
        log_ratios=scan.log_ratios,
        terminated=scan.terminated,
        extra=scan.extra,
        final_values=scan.final_values,
        mask=scan.mask,
        gammas=scan.gammas,
        lams=scan.lams,
        flags=scan.flags,
        last=None if scan.are_dones else scan.edge,
        advantages=results.advantages,
        targets=results.targets,
        columns=outer * width,
        steps=steps,
        width=width,
        features=scan.values.numel() // scan.flags.numel(),
        gamma=scan.gamma,
        lam=scan.lam,
        rho_clip=scan.rho_clip,
        c_clip=scan.c_clip,
        FLOAT=tl.float64 if scan.result_dtype() == torch.float64 else tl.float32,
        TIME=int(time_last),
        STEPS=tile_steps,
        COLUMNS=tile_columns,
        num_warps=8,
    )
    return results


@triton.jit
def _extend(later_sums: tl.tensor, later_decay: tl.tensor, sums: tl.tensor, decay: tl.tensor) -> Any:
    """Join a run of steps to the run after it. A decay of 0 stops even a NaN."""
    goes_on = decay != 0
    return tl.where(goes_on, sums + decay * later_sums, sums), tl.where(goes_on, decay * later_decay, 0)


@kernel
def _scan(
    rewards: tl.tensor,
    values: tl.tensor,
    last_value: tl.tensor,
    log_ratios: tl.tensor,
    terminated: tl.tensor,
    extra: tl.tensor,
    final_values: tl.tensor,
    mask: tl.tensor,
    gammas: tl.tensor,
    lams: tl.tensor,
    flags: tl.tensor,
    last: tl.tensor,  # None if the flags are dones.
    advantages: tl.tensor,
    targets: tl.tensor,
    columns: tl.int64,
    steps: tl.int64,
    width: tl.int64,
    features: tl.int64,
    gamma: tl.float64,
    lam: tl.float64,
    rho_clip: tl.float64,
    c_clip: tl.float64,
    FLOAT: tl.constexpr,
    TIME: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.expand_dims(tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS), TIME)
    back = tl.expand_dims(tl.arange(0, STEPS), 1 - TIME)  # A tile lies in reverse, to be scanned forward.
    exists = column < columns
    origin = column // width * steps * width + column % width
    flag_origin, flag_stride = origin // features, width // features
    after_last = _load(last_value, column, exists).to(FLOAT)
    next_gain, next_following = tl.zeros_like(after_last), after_last

    end = tl.full((), steps, tl.int64)
    while end > 0:
        t = end - 1 - back
        used = exists & (t >= 0)
        inner = used & (t < steps - 1)
        at, flag_at = origin + t * width, flag_origin + t * flag_stride
        if last is None:
            done = _is_set(flags, flag_at, used)
        else:
            done = tl.where(
                inner,
                _is_set(flags, flag_at + flag_stride, inner),
                _is_set(last, column // features, exists),
            )
        at_end = tl.zeros(at.shape, FLOAT)
        if final_values is not None:
            timed_out = done & used & ~_is_set(terminated, flag_at, used)
            at_end = _load(final_values, at, timed_out).to(FLOAT)
        discount = tl.full((), gamma, FLOAT) if gammas is None else _load(gammas, at, used).to(FLOAT)
        mix = tl.full((), lam, FLOAT) if lams is None else _load(lams, at, used).to(FLOAT)
        value = _load(values, at, used).to(FLOAT)
        if extra is not None:
            is_extra = _is_set(extra, flag_at, used)
            done, at_end = done | _is_set(terminated, flag_at, used), tl.where(is_extra, value, at_end)
        next_value = tl.where(inner, _load(values, at + width, inner).to(FLOAT), after_last)
        following = tl.where(done, at_end, next_value)
        if mask is not None:
            passes = inner & ~done & ~_is_set(mask, flag_at + flag_stride, inner)
            following = _sums(tl.where(passes, 0, following), passes.to(FLOAT), next_following, TIME)
            next_following = _earliest(following, back, TIME, STEPS)
        error = _load(rewards, at, used).to(FLOAT) + discount * following - value
        if extra is not None:
            error = tl.where(is_extra, 0, error)

        rho, trace = tl.full((), 1, FLOAT), mix
        if log_ratios is not None:
            ratio = tl.exp(_load(log_ratios, at, used).to(FLOAT))
            if extra is not None:
                ratio = tl.where(is_extra, 0, ratio)
            rho = _at_most(ratio, tl.full((), rho_clip, FLOAT))
            trace = trace * _at_most(ratio, tl.full((), c_clip, FLOAT))
        decay = discount * trace
        if mask is not None:
            kept = _is_set(mask, flag_at, used)
            error, decay = tl.where(kept, error, 0), tl.where(kept, decay, 1)
        gain = _sums(rho * error, tl.where(done, 0, decay), next_gain, TIME)

        advantage, target = gain, value + gain
        if log_ratios is not None:
            later = tl.gather(gain, tl.broadcast_to(tl.maximum(back - 1, 0), gain.shape), TIME)
            later = tl.where(done, 0, tl.where(back == 0, next_gain, later))
            advantage = rho * (error + discount * mix * later)
        if extra is not None:
            advantage = tl.where(is_extra, 0, advantage)
        if mask is not None:
            advantage, target = tl.where(kept, advantage, 0), tl.where(kept, target, 0)
        _store(advantages, at, advantage, used)
        _store(targets, at, target, used)
        next_gain = _earliest(gain, back, TIME, STEPS)
        end -= STEPS


@triton.jit
def _sums(terms: tl.tensor, decay: tl.tensor, after: tl.tensor, TIME: tl.constexpr) -> tl.tensor:
    """A tile's discounted sums, given the sum `after` its last step."""
    sums, decay = tl.associative_scan((terms, decay), TIME, _extend)
    return _extend(after, decay, sums, decay)[0]


@triton.jit
def _earliest(tile: tl.tensor, back: tl.tensor, TIME: tl.constexpr, STEPS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(back == STEPS - 1, tile, 0), TIME, keep_dims=True)


@triton.jit
def _load(tensor: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Flat, so that lanes lie along the last axis. Given a tile, Triton 3.6 lays them along the first."""
    return tl.load(tensor + tl.ravel(at), tl.ravel(mask), 0).reshape(at.shape)


@triton.jit
def _store(tensor: tl.tensor, at: tl.tensor, tile: tl.tensor, mask: tl.tensor) -> None:
    tl.store(tensor + tl.ravel(at), tl.ravel(tile), tl.ravel(mask))


@triton.jit
def _is_set(flags: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return _load(flags, at, mask) != 0


@triton.jit
def _at_most(ratio: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(ratio > limit, limit, ratio)  # Unlike `tl.minimum`, it keeps a NaN.
