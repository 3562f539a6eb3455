"""The GPU body: one launch for an update, another to close a recorded step, and two to four for a refresh."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.gpu.jit import build, kernel, launch
from trajops.motion.sampler import op as t
from trajops.motion.sampler.op import RefreshJob, UpdateJob

ENVS_PER_PROGRAM = 128
BLOCK = 1024

# Triton's cache sees the value of a constant only as a constexpr that a kernel reads by its bare name.
LENGTH = tl.constexpr(t.LENGTH)
FIRST_BIN = tl.constexpr(t.FIRST_BIN)
FIRST_FRAME = tl.constexpr(t.FIRST_FRAME)
EXPOSURE = tl.constexpr(t.EXPOSURE)
FAILURES = tl.constexpr(t.FAILURES)
BASE = tl.constexpr(t.BASE)
ADAPTIVE = tl.constexpr(t.ADAPTIVE)
STEPS = tl.constexpr(t.STEPS)
KEY = tl.constexpr(t.KEY)
BIN_FRAMES = tl.constexpr(t.BIN_FRAMES)
KERNEL_SIZE = tl.constexpr(t.KERNEL_SIZE)
REFRESH_EVERY = tl.constexpr(t.REFRESH_EVERY)
MIN_REMAINING = tl.constexpr(t.MIN_REMAINING)
WEIGHT = tl.constexpr(t.WEIGHT)
GROWTH = tl.constexpr(t.GROWTH)
UNIFORM_RATIO = tl.constexpr(t.UNIFORM_RATIO)
START_RATIO = tl.constexpr(t.START_RATIO)
KERNEL_DECAY = tl.constexpr(t.KERNEL_DECAY)
MAX_RATIO = tl.constexpr(t.MAX_RATIO)
LARGEST_WEIGHT = tl.constexpr(t.LARGEST_WEIGHT)
SMALLEST_MASS = tl.constexpr(t.SMALLEST_MASS)
NUMBERS_PER_DRAW = tl.constexpr(t.NUMBERS_PER_DRAW)
STRIDE = tl.constexpr(t.STRIDE)
FIRST_MIXER = tl.constexpr(t.FIRST_MIXER)
SECOND_MIXER = tl.constexpr(t.SECOND_MIXER)


def update(job: UpdateJob) -> Tensor:
    tables, stages = job.tables, job.stages
    envs, bins = len(tables.draws), len(tables.bin_clip)
    flags, active = (None if mask is None else mask.contiguous() for mask in (job.flags, job.active))
    ended = tables.draws.new_empty(envs if stages & t.ADVANCE else 0, dtype=torch.bool)
    closing = {
        "counts": tables.counts,
        "integers": tables.integers,
        "reals": tables.reals,
        "failed": flags,
        "active": active,
        "envs": envs,
        "bins": bins,
        "BLOCK": BLOCK,
    }
    if stages & t.RECORD:  # Once the first kernel has counted, the portable body would count again.
        build(_close_step, **closing)
    launch(
        _update,
        triton.cdiv(envs, ENVS_PER_PROGRAM),
        clip_of=tables.clip,
        frame_of=tables.frame,
        global_frame_of=tables.global_frame,
        draws=tables.draws,
        clips=tables.clips,
        bin_clip=tables.bin_clip,
        counts=tables.counts,
        cumulative=tables.cumulative,
        integers=tables.integers,
        reals=tables.reals,
        flags=flags,
        active=active,
        key=job.key,
        ended=ended if stages & t.ADVANCE else None,
        envs=envs,
        clip_count=len(tables.clips),
        bins=bins,
        RECORD=bool(stages & t.RECORD),
        RESET=bool(stages & t.RESET),
        BLOCK=ENVS_PER_PROGRAM,
    )
    if stages & t.RECORD:
        launch(_close_step, 1, **closing)
    if stages != t.RECORD:
        # Autograd must notice if it has saved one of them as an index.
        torch.autograd.graph.increment_version((tables.clip, tables.frame, tables.global_frame))
    return ended


@kernel
def _update(
    clip_of: tl.tensor,
    frame_of: tl.tensor,
    global_frame_of: tl.tensor,
    draws: tl.tensor,
    clips: tl.tensor,
    bin_clip: tl.tensor,
    counts: tl.tensor,
    cumulative: tl.tensor,
    integers: tl.tensor,
    reals: tl.tensor,
    flags: tl.tensor,
    active: tl.tensor,
    key: tl.tensor,
    ended: tl.tensor,
    envs: tl.int64,
    clip_count: tl.int64,
    bins: tl.int64,
    RECORD: tl.constexpr,
    RESET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    env = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    taking_part = _flags(active, env, envs)
    chosen = taking_part & _flags(flags, env, envs)
    bin_frames = tl.load(integers + BIN_FRAMES)
    # The user can write to `clip` and `frame`, so their values are clamped.
    clip = _clamp(tl.load(clip_of + env, taking_part, other=0), clip_count - 1)
    last = tl.load(clips + 3 * clip + LENGTH) - 1
    frame = _clamp(tl.load(frame_of + env, taking_part, other=0), last)

    if RECORD:
        # Every atomic add of a launch adds the same weight, so their order cannot change a sum.
        weight = tl.load(reals + WEIGHT) * tl.load(reals + GROWTH) + tl.zeros([BLOCK], tl.float64)
        count = counts + tl.load(clips + 3 * clip + FIRST_BIN) + frame // bin_frames
        tl.atomic_add(count + EXPOSURE * (bins + 1), weight, taking_part, sem="relaxed")
        tl.atomic_add(count + FAILURES * (bins + 1), weight, chosen, sem="relaxed")
    if ended is not None:
        tl.store(ended + env, taking_part & (frame == last), env < envs)
        chosen |= taking_part & (frame == last)
        frame = tl.minimum(frame + 1, last)
    if RESET:
        if key is None:
            drawn = tl.load(draws + env, chosen, other=0)
            stream = _number(tl.load(integers + KEY), env) + NUMBERS_PER_DRAW * drawn * STRIDE
            tl.store(draws + env, drawn + 1, chosen)
        else:
            stream = _number(tl.load(key), env)
        bin_ = _draw_bin(stream, chosen, cumulative, reals, bins)
        clip = tl.where(chosen, tl.load(bin_clip + bin_, chosen, other=0), clip)
        starts = tl.maximum(tl.load(clips + 3 * clip + LENGTH) - tl.load(integers + MIN_REMAINING), 1)
        start = tl.minimum((bin_ - tl.load(clips + 3 * clip + FIRST_BIN)) * bin_frames, starts - 1)
        width = tl.minimum(starts - start, bin_frames)
        within = start + _shift(_number(stream, tl.full([BLOCK], 2, tl.int64)), 1) % width
        frame = tl.where(
            chosen, tl.where(_uniform(stream, 3) < tl.load(reals + START_RATIO), 0, within), frame
        )
        tl.store(clip_of + env, clip, chosen)
    if RESET or ended is not None:
        moved = chosen if ended is None else taking_part
        tl.store(frame_of + env, frame, moved)
        tl.store(global_frame_of + env, tl.load(clips + 3 * clip + FIRST_FRAME) + frame, moved)


@triton.jit
def _flags(flags: tl.tensor, env: tl.tensor, envs: tl.tensor) -> tl.tensor:
    """All are set where `flags` is None."""
    result = env < envs
    if flags is not None:
        result &= tl.load(flags + env, result, other=0) != 0
    return result


@triton.jit
def _clamp(index: tl.tensor, last: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), last)


@triton.jit
def _shift(bits: tl.tensor, places: tl.constexpr) -> tl.tensor:
    return (bits.to(tl.uint64, bitcast=True) >> places).to(tl.int64, bitcast=True)


@triton.jit
def _number(stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = stream + index * STRIDE
    bits = (bits ^ _shift(bits, 30)) * FIRST_MIXER
    bits = (bits ^ _shift(bits, 27)) * SECOND_MIXER
    return bits ^ _shift(bits, 31)


@triton.jit
def _uniform(stream: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return _shift(_number(stream, tl.full(stream.shape, index, tl.int64)), 11).to(tl.float64) * 2.0**-53


@triton.jit
def _draw_bin(
    stream: tl.tensor, chosen: tl.tensor, cumulative: tl.tensor, reals: tl.tensor, bins: tl.tensor
) -> tl.tensor:
    any_failed = tl.load(cumulative + ADAPTIVE * (bins + 1) + bins) > SMALLEST_MASS
    adapts = _uniform(stream, 0) >= tl.where(any_failed, tl.load(reals + UNIFORM_RATIO), 1)
    sums = cumulative + tl.where(adapts, ADAPTIVE, BASE).to(tl.int64) * (bins + 1)
    target = _uniform(stream, 1) * tl.load(sums + bins)
    # The last bin whose sum so far is at most the target. Eight loads at once wait no longer than one.
    found = tl.zeros(stream.shape, tl.int64)
    candidates = bins
    while candidates > 1:
        candidates = (candidates + 7) // 8
        passed = tl.zeros(stream.shape, tl.int64)
        for part in tl.static_range(1, 8):
            probe = found + part * candidates
            inside = chosen & (probe < bins)
            passed += (inside & (tl.load(sums + probe, inside, other=0) <= target)).to(tl.int64)
        found += passed * candidates
    return found


@kernel(aligned=["counts"])
def _close_step(
    counts: tl.tensor,
    integers: tl.tensor,
    reals: tl.tensor,
    failed: tl.tensor,
    active: tl.tensor,
    envs: tl.int64,
    bins: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds the step to the totals, and moves the weight and the count of steps on."""
    exposed, failures = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    first = tl.zeros([], tl.int64)
    while first < envs:
        taking_part = _flags(active, first + tl.arange(0, BLOCK), envs)
        exposed += taking_part.to(tl.int32)
        failures += (taking_part & _flags(failed, first + tl.arange(0, BLOCK), envs)).to(tl.int32)
        first += BLOCK
    exposure_of, failures_of = counts + EXPOSURE * (bins + 1), counts + FAILURES * (bins + 1)
    weight = tl.load(reals + WEIGHT) * tl.load(reals + GROWTH)
    total_exposure = tl.load(exposure_of + bins) + tl.sum(exposed).to(tl.float64) * weight
    total_failures = tl.load(failures_of + bins) + tl.sum(failures).to(tl.float64) * weight
    steps = tl.load(integers + STEPS) + 1
    tl.debug_barrier()  # Every warp has read these scalars before one overwrites them.
    if weight > LARGEST_WEIGHT:
        first = tl.zeros([], tl.int64)
        while first < bins:
            bin_ = first + tl.arange(0, BLOCK)
            tl.store(
                exposure_of + bin_, tl.load(exposure_of + bin_, bin_ < bins) / LARGEST_WEIGHT, bin_ < bins
            )
            tl.store(
                failures_of + bin_, tl.load(failures_of + bin_, bin_ < bins) / LARGEST_WEIGHT, bin_ < bins
            )
            first += BLOCK
        weight /= LARGEST_WEIGHT
        total_exposure /= LARGEST_WEIGHT
        total_failures /= LARGEST_WEIGHT
    tl.store(exposure_of + bins, total_exposure)
    tl.store(failures_of + bins, total_failures)
    tl.store(reals + WEIGHT, weight)
    tl.store(integers + STEPS, steps)


def refresh(job: RefreshJob) -> None:
    tables, bins = job.tables, len(job.tables.bin_clip)
    blocks = triton.cdiv(bins, BLOCK)
    shared = {
        "cumulative": tables.cumulative,
        "block_totals": tables.reals.new_empty(blocks),
        "integers": tables.integers,
        "bins": bins,
        "only_if_due": int(job.only_if_due),
        "BLOCK": BLOCK,
    }
    scoring = {"counts": tables.counts, "bin_clip": tables.bin_clip, "reals": tables.reals}
    scores, cap = (tables.reals.new_empty(size) if job.capped else None for size in (bins, 2))
    launch(_sum_block, blocks, scores=scores, cap=None, **scoring, **shared)
    if job.capped:
        launch(_find_cap, 1, scores=scores, cap=cap, reals=tables.reals, **shared)
        launch(_sum_block, blocks, scores=None, cap=cap, **scoring, **shared)
    launch(_offset_block, blocks if blocks > 1 else 0, **shared)


@triton.jit
def _is_wanted(integers: tl.tensor, only_if_due: tl.tensor) -> tl.tensor:
    return (only_if_due == 0) | (tl.load(integers + STEPS) % tl.load(integers + REFRESH_EVERY) == 0)


@kernel(aligned=["counts", "bin_clip", "scores", "cumulative"])
def _sum_block(
    counts: tl.tensor,
    bin_clip: tl.tensor,
    reals: tl.tensor,
    scores: tl.tensor,
    cap: tl.tensor,
    cumulative: tl.tensor,
    block_totals: tl.tensor,
    integers: tl.tensor,
    bins: tl.int64,
    only_if_due: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """The running sums of base x score, from the block's start. Given `scores`, it stores them too.

    Given `cap`, a bin's mass is base x min(cap[0] + cap[1] x score, max_ratio - uniform_ratio).
    """
    if _is_wanted(integers, only_if_due):
        bin_ = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        exposure, failures = counts + EXPOSURE * (bins + 1), counts + FAILURES * (bins + 1)
        weight, total = tl.load(reals + WEIGHT), tl.load(exposure + bins)
        prior = weight * (tl.load(failures + bins) / tl.where(total > 0, total, 1))
        clip = tl.load(bin_clip + bin_, bin_ < bins, other=-1)
        score, shares = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
        ahead, share = tl.zeros([], tl.int64), tl.full([], 1, tl.float64)
        while ahead < tl.load(integers + KERNEL_SIZE):
            at = bin_ + ahead
            inside = tl.load(bin_clip + at, at < bins, other=-2) == clip
            rate = (tl.load(failures + at, inside, other=0) + prior) / (
                tl.load(exposure + at, inside, other=0) + weight
            )
            score += tl.where(inside, share * rate, 0)
            shares += tl.where(inside, share, 0)
            ahead += 1
            share *= tl.load(reals + KERNEL_DECAY)
        base = cumulative + BASE * (bins + 1) + bin_
        mass = tl.load(base + 1, bin_ < bins, other=0) - tl.load(base, bin_ < bins, other=0)
        score /= tl.maximum(shares, 1)
        if scores is not None:
            tl.store(scores + bin_, score, bin_ < bins)
        if cap is not None:
            ceiling = tl.load(reals + MAX_RATIO) - tl.load(reals + UNIFORM_RATIO)
            score = tl.minimum(tl.load(cap) + tl.load(cap + 1) * score, ceiling)
        mass *= score
        tl.store(cumulative + ADAPTIVE * (bins + 1) + bin_ + 1, tl.cumsum(mass, 0), bin_ < bins)
        tl.store(block_totals + tl.program_id(0), tl.sum(mass))


@triton.jit
def _sum_to(block_totals: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    first, total = tl.zeros([], tl.int64), tl.zeros([BLOCK], tl.float64)
    while first < blocks:
        block = first + tl.arange(0, BLOCK)
        total += tl.load(block_totals + block, block < blocks, other=0)
        first += BLOCK
    return tl.sum(total)


@kernel(aligned=["scores", "cumulative", "block_totals"])
def _find_cap(
    scores: tl.tensor,
    cap: tl.tensor,
    reals: tl.tensor,
    cumulative: tl.tensor,
    block_totals: tl.tensor,
    integers: tl.tensor,
    bins: tl.int64,
    only_if_due: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Newton's method for the c of `op.py`, in one program, as only the device knows when it is done."""
    if _is_wanted(integers, only_if_due):
        base = cumulative + BASE * (bins + 1)
        uniform, most, whole = (
            tl.load(reals + UNIFORM_RATIO),
            tl.load(reals + MAX_RATIO),
            tl.load(base + bins),
        )
        total = _sum_to(block_totals, (bins + BLOCK - 1) // BLOCK, BLOCK)
        grows = total > SMALLEST_MASS
        slope = tl.where(grows, (1 - uniform) * whole / total, 0)
        scale, capped_before = tl.full([], 1, tl.float64), tl.zeros([], tl.float64)
        while grows:
            capped, free = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
            first = tl.zeros([], tl.int64)
            while first < bins:
                bin_ = first + tl.arange(0, BLOCK)
                mass = tl.load(base + bin_ + 1, bin_ < bins, other=0) - tl.load(
                    base + bin_, bin_ < bins, other=0
                )
                ratio = uniform + slope * tl.load(scores + bin_, bin_ < bins, other=0)
                capped += tl.where(scale * ratio > most, mass, 0)
                free += tl.where(scale * ratio > most, 0, mass * ratio)
                first += BLOCK
            capped_base, free_mass = tl.sum(capped), tl.sum(free)
            grows = (capped_base > capped_before) & (free_mass > 0)
            scale = tl.where(grows, tl.maximum(scale, (whole - most * capped_base) / free_mass), scale)
            capped_before = capped_base
        tl.store(cap, (scale - 1) * uniform)
        tl.store(cap + 1, scale * slope)


@kernel(aligned=["cumulative", "block_totals"])
def _offset_block(
    cumulative: tl.tensor,
    block_totals: tl.tensor,
    integers: tl.tensor,
    bins: tl.int64,
    only_if_due: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    if _is_wanted(integers, only_if_due):
        block = tl.program_id(0).to(tl.int64)
        bin_ = block * BLOCK + tl.arange(0, BLOCK)
        sums = cumulative + ADAPTIVE * (bins + 1) + bin_ + 1
        tl.store(sums, tl.load(sums, bin_ < bins) + _sum_to(block_totals, block, BLOCK), bin_ < bins)
