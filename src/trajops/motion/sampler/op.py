"""The sampler's tables, the jobs that change them, and their portable bodies, which wait for no device.

Counts decay without being touched. Each recorded step adds a `weight` that grows by `2 ** (1 / half_life)`,
and a count's present value is its entry over that weight.

Random numbers are SplitMix64 (Steele, Lea and Flood 2014) of a key, the environment and its number of
draws so far. They are the same on every backend, and no environment's draws depend on another's.

A bin's probability over its base is r = u + (1 - u) score / mean score, where u is `uniform_ratio`. With
`max_ratio` R it becomes min(R, c r), for the c >= 1 at which the probabilities sum to 1. Draws still take the
share u from the base, so the adaptive distribution holds base x (min(R, c r) - u).
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, describe
from trajops._runtime.distributed import key_for
from trajops._runtime.memory import as_array
from trajops._runtime.ops import define_op
from trajops._runtime.values import checked_indices, mask_of, spread

# The stages of an update, which may be combined.
RECORD, ADVANCE, RESET = 1, 2, 4

# The columns of `clips`.
LENGTH, FIRST_BIN, FIRST_FRAME = range(3)
# The rows of `counts`.
EXPOSURE, FAILURES = range(2)
# The rows of `cumulative`.
BASE, ADAPTIVE = range(2)
# The entries of `integers` and of `reals`.
INTEGERS, REALS = 7, 6
STEPS, KEY, BIN_FRAMES, KERNEL_SIZE, REFRESH_EVERY, MIN_REMAINING, SAMPLES = range(INTEGERS)
WEIGHT, GROWTH, UNIFORM_RATIO, START_RATIO, KERNEL_DECAY, MAX_RATIO = range(REALS)

# A weight past this is divided by it, with all counts. A power of two, so nothing is rounded.
LARGEST_WEIGHT = 2.0**100
# An adaptive distribution with less mass than this is nearly denormal, and counts as empty.
SMALLEST_MASS = 1e-280

# A draw takes four numbers, which choose the distribution, the bin, the frame, and whether to start at 0.
NUMBERS_PER_DRAW = 4
# SplitMix64's constants, as int64.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
FIRST_MIXER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MIXER = 0x94D049BB133111EB - 2**64


class Tables(NamedTuple):
    clip: Tensor  # int64 [envs]
    frame: Tensor  # int64 [envs]
    global_frame: Tensor  # int64 [envs]
    draws: Tensor  # int64 [envs]: how many draws each has made
    clips: Tensor  # int64 [clips, 3]
    bin_clip: Tensor  # int64 [bins]
    counts: Tensor  # float64 [2, bins + 1]; the last column holds the totals
    cumulative: Tensor  # float64 [2, bins + 1]: running sums of the bins' masses from 0, not normalised
    integers: Tensor  # int64 [INTEGERS]
    reals: Tensor  # float64 [REALS]

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrays, since multiprocessing would share a tensor's memory with the other process.
        return _restore, (self.clip.device, *(as_array(tensor) for tensor in self))


def _restore(device: torch.device, *arrays: np.ndarray) -> Tables:
    with torch.inference_mode(False):
        return Tables._make(torch.tensor(array, device=device) for array in arrays)


class UpdateJob(NamedTuple):
    """Its result is bool `[envs]`, which environments ended. It is empty unless the update advances."""

    tables: Tables
    stages: int
    flags: Tensor | None  # bool [envs]: the failed environments, or the ones to reset
    active: Tensor | None = None  # bool [envs]: the environments that take part, if not all
    key: Tensor | None = None  # int64 []: takes the place of the sampler's key and its counts of draws


class RekeyJob(NamedTuple):
    tables: Tables
    seed: str  # In digits, as it may not fit an int64.
    rank: int


class RefreshJob(NamedTuple):
    tables: Tables
    kernel_size: int
    capped: bool  # Whether `reals[MAX_RATIO]` applies.
    only_if_due: bool  # By the count of steps on the device.


def update(job: UpdateJob) -> Tensor:
    tables, stages, flags, active = job.tables, job.stages, job.flags, job.active
    clip = tables.clip.clamp(0, len(tables.clips) - 1)
    length, first_bin, first_frame = tables.clips.index_select(0, clip).unbind(1)
    frame = tables.frame.clamp(min=0).minimum(length - 1)
    ended = None
    if stages & RECORD:
        assert flags is not None
        _record(tables, first_bin + frame // tables.integers[BIN_FRAMES], flags, active)
    if stages & ADVANCE:
        at_end = frame == length - 1
        ended = at_end if active is None else at_end & active
        torch.add(frame, ~at_end if active is None else ~at_end & active, out=tables.frame)
        torch.add(first_frame, tables.frame, out=tables.global_frame)
    if stages & RESET:
        assert flags is not None
        _reset(tables, flags if ended is None else flags | ended, job.key)
    return clip.new_empty(0, dtype=torch.bool) if ended is None else ended


def _may_hold(condition: Tensor) -> bool:
    """Off the CPU, reading the condition would wait for the device, so it counts as true."""
    return not condition.is_cpu or bool(condition)


def _record(tables: Tables, bins: Tensor, failed: Tensor, active: Tensor | None) -> None:
    weight = tables.reals[WEIGHT].mul_(tables.reals[GROWTH])
    events = torch.stack([torch.ones_like(failed), failed] if active is None else [active, failed & active])
    for counts, amounts in zip(tables.counts, events * weight, strict=True):
        counts.index_add_(0, bins, amounts)
    tables.counts[:, -1].add_(events.sum(1) * weight)
    tables.integers[STEPS].add_(1)
    too_large = weight > LARGEST_WEIGHT
    if _may_hold(too_large):
        divisor = torch.ones_like(weight).masked_fill_(too_large, LARGEST_WEIGHT)
        tables.counts.div_(divisor)
        weight.div_(divisor)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift(bits, 30)) * FIRST_MIXER
    bits = (bits ^ _shift(bits, 27)) * SECOND_MIXER
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, places: int) -> Tensor:
    """The right shift of unsigned integers."""
    return (bits >> places) & ((1 << 64 - places) - 1)


def _reset(tables: Tables, chosen: Tensor, key: Tensor | None) -> None:
    envs = chosen.nonzero()[:, 0] if chosen.is_cpu else torch.arange(len(chosen), device=chosen.device)
    counters = torch.arange(NUMBERS_PER_DRAW, device=chosen.device)[:, None]
    if key is None:
        key = tables.integers[KEY]
        counters = counters + NUMBERS_PER_DRAW * tables.draws[envs]
        tables.draws.add_(chosen)
    numbers = _mix(_mix(key + envs * STRIDE) + counters * STRIDE)
    for_mixture, for_bin, _, for_start = _shift(numbers, 11).double() * 2.0**-53

    base, adaptive = (torch.searchsorted(sums, for_bin * sums[-1], right=True) for sums in tables.cumulative)
    any_failed = tables.cumulative[ADAPTIVE, -1] > SMALLEST_MASS
    adapts = any_failed & (for_mixture >= tables.reals[UNIFORM_RATIO])
    bins = (torch.where(adapts, adaptive, base) - 1).clamp(0, len(tables.bin_clip) - 1)

    clip = tables.bin_clip[bins]
    length, first_bin, first_frame = tables.clips.index_select(0, clip).unbind(1)
    bin_frames = tables.integers[BIN_FRAMES]
    starts = (length - tables.integers[MIN_REMAINING]).clamp(min=1)
    start = ((bins - first_bin) * bin_frames).minimum(starts - 1)
    frame = start + _shift(numbers[2], 1) % (starts - start).minimum(bin_frames)
    frame = frame.masked_fill(for_start < tables.reals[START_RATIO], 0)
    for live, drawn in (tables.clip, clip), (tables.frame, frame), (tables.global_frame, first_frame + frame):
        live[envs] = torch.where(chosen[envs], drawn, live[envs])


def refresh(job: RefreshJob) -> None:
    tables, only_if_due = job.tables, job.only_if_due
    due = tables.integers[STEPS] % tables.integers[REFRESH_EVERY] == 0
    if only_if_due and not _may_hold(due):
        return
    exposure, failures = tables.counts
    weight, bin_clip = tables.reals[WEIGHT], tables.bin_clip
    overall = torch.where(exposure[-1] > 0, failures[-1] / exposure[-1], 0)
    rate = (failures[:-1] + weight * overall) / (exposure[:-1] + weight)
    score, shares = rate.clone(), torch.ones_like(rate)
    for ahead in range(1, job.kernel_size):
        share = (bin_clip[ahead:] == bin_clip[:-ahead]) * tables.reals[KERNEL_DECAY] ** ahead
        score[:-ahead] += share * rate[ahead:]
        shares[:-ahead] += share
    base = tables.cumulative[BASE].diff()
    sums = (base * (_capped(score / shares, base, tables.reals) if job.capped else score / shares)).cumsum(0)
    adaptive = tables.cumulative[ADAPTIVE, 1:]
    adaptive.copy_(torch.where(due, sums, adaptive) if only_if_due else sums)


def _capped(score: Tensor, base: Tensor, reals: Tensor) -> Tensor:
    """min(R, c r) - u, as above. Each count of capped bins bounds c from below, and one bound is c."""
    uniform, most, total = reals[UNIFORM_RATIO], reals[MAX_RATIO], base.dot(score)
    adaptive = torch.where(total > SMALLEST_MASS, (1 - uniform) * base.sum() * (score / total), 0)
    rising, order = (uniform + adaptive).sort()
    sorted_base = base[order]
    free_base, free_mass = sorted_base.cumsum(0), (sorted_base * rising).cumsum(0)
    bounds = (free_base[-1] - most * (free_base[-1] - free_base)) / free_mass
    scale = torch.where(free_mass > 0, bounds, 1).max().clamp(min=1)
    return ((scale - 1) * uniform + scale * adaptive).minimum(most - uniform) * (total > SMALLEST_MASS)


class PlaceJob(NamedTuple):
    tables: Tables
    envs: Tensor  # From `check_envs`.
    clip: Tensor  # int64: one number, one for each chosen environment, or [envs] beside a mask
    frame: Tensor  # Likewise.


def as_numbers(name: str, value: TensorLike, device: torch.device) -> Tensor:
    """`as_integers`, but one number is made on the device, as a CUDA graph cannot capture a host copy."""
    if isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63:
        return torch.full((), value, device=device)
    return as_integers(name, value, device)


def place(job: PlaceJob) -> None:
    """The body of `MotionSampler.place`. It changes nothing until every check has passed."""
    tables, envs, count = job.tables, job.envs, len(job.tables.draws)
    mask = mask_of(envs, count)
    if envs.is_cpu and envs.dtype != torch.bool and int(mask.sum()) < len(envs):
        raise ValueError(
            f"envs must differ from each other, got {int(envs.bincount().argmax())} more than once"
        )
    clips, wanted = (
        torch.where(mask, _for_every_env(name, values, envs, count), 0)
        for name, values in (("clip", job.clip), ("frame", job.frame))
    )
    clips = checked_indices("clip", clips, 0, len(tables.clips) - 1)
    last = tables.clips[clips, LENGTH] - 1
    frames = wanted.clamp(min=0).minimum(last)
    if envs.is_cpu and not torch.equal(frames, wanted):
        env = (frames != wanted).nonzero()[0, 0]
        raise ValueError(
            f"frame must be from 0 to {int(last[env])} in clip {int(clips[env])}, got {int(wanted[env])}"
        )
    global_frames = tables.clips[clips, FIRST_FRAME] + frames
    for live, new in (tables.clip, clips), (tables.frame, frames), (tables.global_frame, global_frames):
        live.copy_(torch.where(mask, new, live))


def _for_every_env(name: str, values: Tensor, envs: Tensor, count: int) -> Tensor:
    if values.ndim == 0 or (envs.dtype == torch.bool and values.shape == (count,)):
        return values
    ids = envs.nonzero()[:, 0] if envs.dtype == torch.bool else envs
    if values.shape != ids.shape:
        raise ValueError(
            f"{name} must be one number, or one for each of the {len(ids)} envs, got {describe(values)}"
        )
    return spread(ids, values, count)


def _bodies(function: str) -> dict[str, str]:
    modules = {"torch": "op", "numba": "cpu", "triton": "gpu"}
    return {backend: f"{__package__}.{module}:{function}" for backend, module in modules.items()}


def _fake_update(job: UpdateJob) -> Tensor:
    return job.tables.draws.new_empty(job.tables.draws.shape if job.stages & ADVANCE else 0, dtype=torch.bool)


def _rekey(job: RekeyJob) -> None:
    job.tables.integers[KEY].fill_(key_for(int(job.seed), job.rank))


update_op = define_op(
    "update_sampler",
    UpdateJob,
    results=Tensor,
    bodies=_bodies("update"),
    fake=_fake_update,
    mutates=["tables"],
)
refresh_op = define_op(
    "refresh_sampler",
    RefreshJob,
    results=None,
    bodies=_bodies("refresh"),
    fake=lambda job: None,
    mutates=["tables"],
)
# An op, as a compiler cannot follow the hash.
rekey_op = define_op(
    "rekey_sampler",
    RekeyJob,
    results=None,
    bodies={"torch": _rekey},
    fake=lambda job: None,
    mutates=["tables"],
)
place_op = define_op(
    "place_sampler",
    PlaceJob,
    results=None,
    bodies={"torch": place},
    fake=lambda job: None,
    mutates=["tables"],
)
