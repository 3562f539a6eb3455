"""The portable body. Off the CPU it reads no value, and all its shapes are fixed."""

import torch
from torch import Tensor

from trajops.motion.sampler import _tables as t
from trajops.motion.sampler._tables import Refresh, Tables, Update


def update(job: Update) -> Tensor:
    tables, stages, flags, active = job.tables, job.stages, job.flags, job.active
    clip = tables.clip.clamp(0, len(tables.clips) - 1)
    length, first_bin, first_frame = tables.clips.index_select(0, clip).unbind(1)
    frame = tables.frame.clamp(min=0).minimum(length - 1)
    ended = None
    if stages & t.RECORD:
        assert flags is not None
        _record(tables, first_bin + frame // tables.integers[t.BIN_FRAMES], flags, active)
    if stages & t.ADVANCE:
        at_end = frame == length - 1
        ended = at_end if active is None else at_end & active
        torch.add(frame, ~at_end if active is None else ~at_end & active, out=tables.frame)
        torch.add(first_frame, tables.frame, out=tables.global_frame)
    if stages & t.RESET:
        assert flags is not None
        _reset(tables, flags if ended is None else flags | ended, job.key)
    return clip.new_empty(0, dtype=torch.bool) if ended is None else ended


def _may_hold(condition: Tensor) -> bool:
    """Off the CPU, reading the condition would wait for the device, so it counts as true."""
    return not condition.is_cpu or bool(condition)


def _record(tables: Tables, bins: Tensor, failed: Tensor, active: Tensor | None) -> None:
    weight = tables.reals[t.WEIGHT].mul_(tables.reals[t.GROWTH])
    events = torch.stack([torch.ones_like(failed), failed] if active is None else [active, failed & active])
    for counts, amounts in zip(tables.counts, events * weight, strict=True):
        counts.index_add_(0, bins, amounts)
    tables.counts[:, -1].add_(events.sum(1) * weight)
    tables.integers[t.STEPS].add_(1)
    too_large = weight > t.LARGEST_WEIGHT
    if _may_hold(too_large):
        divisor = torch.ones_like(weight).masked_fill_(too_large, t.LARGEST_WEIGHT)
        tables.counts.div_(divisor)
        weight.div_(divisor)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift(bits, 30)) * t.FIRST_MIXER
    bits = (bits ^ _shift(bits, 27)) * t.SECOND_MIXER
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, places: int) -> Tensor:
    """The right shift of unsigned integers."""
    return (bits >> places) & ((1 << 64 - places) - 1)


def _reset(tables: Tables, chosen: Tensor, key: Tensor | None) -> None:
    envs = chosen.nonzero()[:, 0] if chosen.is_cpu else torch.arange(len(chosen), device=chosen.device)
    counters = torch.arange(t.NUMBERS_PER_DRAW, device=chosen.device)[:, None]
    if key is None:
        key = tables.integers[t.KEY]
        counters = counters + t.NUMBERS_PER_DRAW * tables.draws[envs]
        tables.draws.add_(chosen)
    numbers = _mix(_mix(key + envs * t.STRIDE) + counters * t.STRIDE)
    for_mixture, for_bin, _, for_start = _shift(numbers, 11).double() * 2.0**-53

    base, adaptive = (torch.searchsorted(sums, for_bin * sums[-1], right=True) for sums in tables.cumulative)
    any_failed = tables.cumulative[t.ADAPTIVE, -1] > t.SMALLEST_MASS
    adapts = any_failed & (for_mixture >= tables.reals[t.UNIFORM_RATIO])
    bins = (torch.where(adapts, adaptive, base) - 1).clamp(0, len(tables.bin_clip) - 1)

    clip = tables.bin_clip[bins]
    length, first_bin, first_frame = tables.clips.index_select(0, clip).unbind(1)
    bin_frames = tables.integers[t.BIN_FRAMES]
    starts = (length - tables.integers[t.MIN_REMAINING]).clamp(min=1)
    start = ((bins - first_bin) * bin_frames).minimum(starts - 1)
    frame = start + _shift(numbers[2], 1) % (starts - start).minimum(bin_frames)
    frame = frame.masked_fill(for_start < tables.reals[t.START_RATIO], 0)
    for live, drawn in (tables.clip, clip), (tables.frame, frame), (tables.global_frame, first_frame + frame):
        live[envs] = torch.where(chosen[envs], drawn, live[envs])


def refresh(job: Refresh) -> None:
    tables, only_if_due = job.tables, job.only_if_due
    due = tables.integers[t.STEPS] % tables.integers[t.REFRESH_EVERY] == 0
    if only_if_due and not _may_hold(due):
        return
    exposure, failures = tables.counts
    weight, bin_clip = tables.reals[t.WEIGHT], tables.bin_clip
    overall = torch.where(exposure[-1] > 0, failures[-1] / exposure[-1], 0)
    rate = (failures[:-1] + weight * overall) / (exposure[:-1] + weight)
    score, shares = rate.clone(), torch.ones_like(rate)
    for ahead in range(1, job.kernel_size):
        share = (bin_clip[ahead:] == bin_clip[:-ahead]) * tables.reals[t.KERNEL_DECAY] ** ahead
        score[:-ahead] += share * rate[ahead:]
        shares[:-ahead] += share
    base = tables.cumulative[t.BASE].diff()
    sums = (base * (_capped(score / shares, base, tables.reals) if job.capped else score / shares)).cumsum(0)
    adaptive = tables.cumulative[t.ADAPTIVE, 1:]
    adaptive.copy_(torch.where(due, sums, adaptive) if only_if_due else sums)


def _capped(score: Tensor, base: Tensor, reals: Tensor) -> Tensor:
    """min(R, c r) - u, as in `_tables`. Each count of capped bins bounds c from below, and one bound is c."""
    uniform, most, total = reals[t.UNIFORM_RATIO], reals[t.MAX_RATIO], base.dot(score)
    adaptive = torch.where(total > t.SMALLEST_MASS, (1 - uniform) * base.sum() * (score / total), 0)
    rising, order = (uniform + adaptive).sort()
    sorted_base = base[order]
    free_base, free_mass = sorted_base.cumsum(0), (sorted_base * rising).cumsum(0)
    bounds = (free_base[-1] - most * (free_base[-1] - free_base)) / free_mass
    scale = torch.where(free_mass > 0, bounds, 1).max().clamp(min=1)
    return ((scale - 1) * uniform + scale * adaptive).minimum(most - uniform) * (total > t.SMALLEST_MASS)
