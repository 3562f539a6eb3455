"""The CPU body: one pass over the environments for an update, and one over the bins for a refresh."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.lanes import sum_lanes
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.moves import prefetch
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import (
    Span,
    keep_alive,
    lanes_of,
    load_first,
    reinterpret,
    span,
    span_at,
    splat,
    store,
    store_first,
)
from trajops._runtime.cpu.vector import Vector, fma, maximum, minimum, select
from trajops._runtime.memory import empty
from trajops._runtime.threads import Threads, threads_for
from trajops.motion.sampler import op as t
from trajops.motion.sampler.op import RefreshJob, Tables, UpdateJob

_BLOCK = 8192  # The bins of one task of a refresh.
_RUN, _AHEAD = 64, 256  # A refresh sums `_RUN` bins at a time, and prefetches `_AHEAD` bins further on.
# To apply `max_ratio`, each `_PART` bins have a row: the base and the lowest score of the capped bins, and of
# the others the base, base x score and the top score. A register's worth of room follows.
_PART, _ROW = 512, 16
_CAPPED_BASE, _FREE_BASE, _FREE_MASS, _TOP, _BOTTOM = range(5)
_SEARCHES = 32  # The draws whose searches are interleaved, so that their cache misses overlap.


class _State(NamedTuple):
    """`Tables` as kernels see them."""

    envs: int
    clip_count: int
    bins: int
    clip: Span
    frame: Span
    global_frame: Span
    draws: Span
    clips: Span
    bin_clip: Span
    exposure: Span
    failures: Span
    cumulative: Span
    integers: Span
    reals: Span


class _Masks(NamedTuple):
    flags: Span
    active: Span
    ended: Span


def _addresses(tables: Tables) -> tuple[int, ...]:
    """What `_state_at` takes. The tables never change their layout, so they need none of `launch`."""
    size = tables.draws.nbytes
    if not tables.clip.nbytes == tables.frame.nbytes == tables.global_frame.nbytes == size:
        raise ValueError("the sampler's clip, frame and global_frame must keep their shape")
    return size // 8, tables.clips.numel() // 3, tables.bin_clip.numel(), *map(Tensor.data_ptr, tables)


@inline
def _state_at(addresses: Any) -> _State:
    (
        envs,
        clip_count,
        bins,
        clip,
        frame,
        global_frame,
        draws,
        clips,
        bin_clip,
        counts,
        cumulative,
        integers,
        reals,
    ) = addresses
    both_counts = span_at(counts, 2 * (bins + 1), np.float64)
    return _State(
        envs=envs,
        clip_count=clip_count,
        bins=bins,
        clip=span_at(clip, envs, np.int64),
        frame=span_at(frame, envs, np.int64),
        global_frame=span_at(global_frame, envs, np.int64),
        draws=span_at(draws, envs, np.int64),
        clips=span_at(clips, 3 * clip_count, np.int64),
        bin_clip=span_at(bin_clip, bins, np.int64),
        exposure=both_counts + t.EXPOSURE * (bins + 1),
        failures=both_counts + t.FAILURES * (bins + 1),
        cumulative=span_at(cumulative, 2 * (bins + 1), np.float64),
        integers=span_at(integers, t.INTEGERS, np.int64),
        reals=span_at(reals, t.REALS, np.float64),
    )


def update(job: UpdateJob) -> Tensor:
    tables, stages, flags, active, key = job
    flags = None if flags is None else flags.contiguous()
    active = None if active is None else active.contiguous()
    ended = (
        torch.empty_like(tables.draws, dtype=torch.bool) if stages & t.ADVANCE else empty((0,), torch.bool)
    )
    _update(
        _addresses(tables),
        stages,
        0 if flags is None else flags.data_ptr(),
        0 if active is None else active.data_ptr(),
        ended.data_ptr(),
        -1 if key is None else int(key),
    )
    if stages != t.RECORD:
        # Autograd must notice if it has saved one of them as an index.
        torch.autograd.graph.increment_version((tables.clip, tables.frame, tables.global_frame))
    return ended


@kernel
def _update(addresses: Any, stages: int, flags: int, active: int, ended: int, key: int) -> None:
    """The three masks are addresses, and 0 if absent. `key` is -1 unless a generator has drawn one."""
    state, masked = _state_at(addresses), active != 0
    envs, bins = state.envs, state.bins
    masks = _Masks(
        span_at(flags, envs, np.bool_), span_at(active, envs, np.bool_), span_at(ended, envs, np.bool_)
    )
    weight = state.reals[t.WEIGHT] * state.reals[t.GROWTH]
    # Three lists for `_draw`, then the environments to reset, then the bins that `_visit` exposes.
    work = np.empty(3 * _SEARCHES + 2 * envs, np.int64)
    chosen = span(work) + 3 * _SEARCHES
    for env in range(envs if stages & t.ADVANCE else 0):
        masks.ended[env] = False

    # `_visit` is inlined with constant stages, so its loop does not test them.
    exposed = failed = resets = 0
    if stages == t.RECORD | t.ADVANCE | t.RESET and not masked:
        exposed, failed, resets = _visit(t.RECORD | t.ADVANCE | t.RESET, False, state, masks, weight, chosen)
    else:
        if stages & t.RECORD:
            exposed, failed, _ = _visit(t.RECORD, masked, state, masks, weight, chosen)
        if stages & t.ADVANCE:
            _visit(t.ADVANCE, masked, state, masks, weight, chosen)
        if stages & t.RESET:
            resets = _list_chosen(
                envs, masks.flags, masks.ended if stages & t.ADVANCE else masks.flags, chosen
            )

    if stages & t.RECORD:
        state.exposure[bins] += exposed * weight
        state.failures[bins] += failed * weight
        if weight > t.LARGEST_WEIGHT:
            weight /= t.LARGEST_WEIGHT
            for i in range(bins + 1):
                state.exposure[i] /= t.LARGEST_WEIGHT
                state.failures[i] /= t.LARGEST_WEIGHT
        state.reals[t.WEIGHT] = weight
        state.integers[t.STEPS] += 1

    for first in range(0, resets, _SEARCHES):
        _draw(state, chosen + first, min(_SEARCHES, resets - first), key, span(work))
    keep_alive(work)


@inline
def _visit(
    stages: int, masked: bool, state: _State, masks: _Masks, weight: float, chosen: Span
) -> tuple[int, int, int]:
    """Record and advance every environment, and list those to reset in `chosen`.

    Returns how many were active, how many failed, and how many are listed.
    """
    bin_frames = np.uint64(state.integers[t.BIN_FRAMES])
    visited, exposed = chosen + state.envs, 0
    failed = resets = 0
    for env in range(state.envs):
        if masked and not masks.active[env]:
            continue
        # The user can write to `clip` and `frame`, so their values are clamped.
        row = state.clips + 3 * _clamp(state.clip[env], state.clip_count - 1)
        last = row[t.LENGTH] - 1
        now = _clamp(state.frame[env], last)
        bin_ = row[t.FIRST_BIN] + np.int64(np.uint64(now) // bin_frames)
        flagged = stages != t.ADVANCE and masks.flags[env]
        if stages & t.RECORD:
            visited[exposed] = bin_
            exposed += 1
        if stages & t.ADVANCE:
            state.frame[env] = min(now + 1, last)
            state.global_frame[env] = row[t.FIRST_FRAME] + min(now + 1, last)
        if flagged | (now == last):
            if stages & t.RECORD and flagged:
                state.failures[bin_] += weight
                failed += 1
            if stages & t.ADVANCE:
                masks.ended[env] = now == last
            if stages & t.RESET:
                chosen[resets] = env
                resets += 1
    for i in range(exposed):
        state.exposure[visited[i]] += weight
    return exposed, failed, resets


@inline
def _list_chosen(envs: int, flags: Span, more_flags: Span, chosen: Span) -> int:
    count = 0
    for env in range(envs):
        chosen[count] = env
        count += flags[env] | more_flags[env]
    return count


@inline
def _clamp(index: int, last: int) -> int:
    return min(max(index, 0), last)


@inline
def _shift(bits: int, places: int) -> Any:
    return np.int64(np.uint64(bits) >> np.uint64(places))


@inline
def _mix(bits: int) -> int:
    """SplitMix64's output function."""
    bits = (bits ^ _shift(bits, 30)) * t.FIRST_MIXER
    bits = (bits ^ _shift(bits, 27)) * t.SECOND_MIXER
    return bits ^ _shift(bits, 31)


@inline
def _number(stream: int, index: int) -> int:
    return _mix(stream + index * t.STRIDE)


@inline
def _uniform(stream: int, index: int) -> float:
    return _shift(_number(stream, index), 11) * 2.0**-53


@routine
def _draw(state: _State, envs: Span, count: int, given_key: int, work: Span) -> None:
    """Draw a new frame for each of the first `count` of `envs`."""
    draws, bin_clip, cumulative, reals = state.draws, state.bin_clip, state.cumulative, state.reals
    bins, bin_frames, keyed = state.bins, state.integers[t.BIN_FRAMES], given_key >= 0
    key = given_key if keyed else state.integers[t.KEY]
    streams, found, targets = work, work + _SEARCHES, reinterpret(work + 2 * _SEARCHES, reals)
    adaptive = t.ADAPTIVE * (bins + 1)
    any_failed = cumulative[adaptive + bins] > t.SMALLEST_MASS
    for i in range(count):
        streams[i] = _number(key, envs[i])
        if not keyed:
            streams[i] += t.NUMBERS_PER_DRAW * draws[envs[i]] * t.STRIDE
            draws[envs[i]] += 1
        adapts = any_failed and _uniform(streams[i], 0) >= reals[t.UNIFORM_RATIO]
        found[i] = adaptive if adapts else t.BASE
        targets[i] = _uniform(streams[i], 1) * cumulative[found[i] + bins]

    # The last bin whose sum so far is at most the target.
    candidates = bins
    while candidates > 1:
        half = candidates // 2
        for i in range(count):
            found[i] += half * (cumulative[found[i] + half] <= targets[i])
        candidates -= half

    for i in range(count):
        env, bin_ = envs[i], found[i] - adaptive if found[i] >= adaptive else found[i]
        row = state.clips + 3 * bin_clip[bin_]
        starts = max(row[t.LENGTH] - state.integers[t.MIN_REMAINING], 1)
        start = min((bin_ - row[t.FIRST_BIN]) * bin_frames, starts - 1)
        drawn = start + _shift(_number(streams[i], 2), 1) % min(starts - start, bin_frames)
        if _uniform(streams[i], 3) < reals[t.START_RATIO]:
            drawn = 0
        state.clip[env], state.frame[env] = bin_clip[bin_], drawn
        state.global_frame[env] = row[t.FIRST_FRAME] + drawn


class _Scores(NamedTuple):
    """What the tasks of a refresh share."""

    bins: int
    bin_clip: Span
    exposure: Span
    failures: Span
    weight: float
    overall_rate: float
    kernel_size: int
    kernel_decay: float
    base: Span  # The running sums of the base distribution, from 0.
    sums: Span  # The running sums of the adaptive distribution, without the 0.


class _Cap(NamedTuple):
    """Makes a bin's mass base x min(offset + slope x score, ceiling). Its score is then stored in `sums`."""

    applies: bool
    offset: float
    slope: float
    ceiling: float


def refresh(job: RefreshJob) -> None:
    threads = threads_for(job.tables.bin_clip.numel() * job.kernel_size * 1e-3)
    _refresh(threads, _addresses(job.tables), job.kernel_size, job.capped, job.only_if_due)


@kernel
def _refresh(threads: Threads, addresses: Any, kernel_size: int, capped: bool, only_if_due: bool) -> None:
    state = _state_at(addresses)
    if only_if_due and state.integers[t.STEPS] % state.integers[t.REFRESH_EVERY]:
        return
    bins, exposure, failures = state.bins, state.exposure, state.failures
    scores = _Scores(
        bins=bins,
        bin_clip=state.bin_clip,
        exposure=exposure,
        failures=failures,
        weight=state.reals[t.WEIGHT],
        overall_rate=failures[bins] / exposure[bins] if exposure[bins] > 0 else 0.0,
        kernel_size=kernel_size,
        kernel_decay=state.reals[t.KERNEL_DECAY],
        base=state.cumulative + t.BASE * (bins + 1),
        sums=state.cumulative + t.ADAPTIVE * (bins + 1) + 1,
    )
    offsets = np.empty(ceil_div(bins, _BLOCK))
    cap = _find_cap(threads, scores, state.reals) if capped else _Cap(False, 0.0, 1.0, np.inf)
    parallel_for(threads, _sum_block, offsets.size, (scores, cap))
    offsets[0] = 0
    for block in range(1, offsets.size):
        offsets[block] = offsets[block - 1] + scores.sums[block * _BLOCK - 1]
    parallel_for(threads, _offset_block, offsets.size, (bins, span(offsets), scores.sums))
    keep_alive(offsets)


@inline
def _rate(scores: _Scores, first: int) -> Vector:
    """The failure rates of a register of bins, from bin `first` on."""
    failures = load_first(scores.failures, first, scores.bins - first)
    exposure = load_first(scores.exposure, first, scores.bins - first)
    return (failures + scores.weight * scores.overall_rate) / (exposure + scores.weight)


@inline
def _score(scores: _Scores, first: int) -> Vector:
    bins, bin_clip, base = scores.bins, scores.bin_clip, scores.base
    score = _rate(scores, first)
    if scores.kernel_size == 1:
        return score
    clip, shares, share = load_first(bin_clip, first, bins - first), splat(base, 1), 1.0
    for i in range(first + 1, min(first + scores.kernel_size, bins)):
        share *= scores.kernel_decay
        # Lanes past the last bin load as clip 0, but with a base sum of 0, unlike a bin with mass.
        inside = (load_first(bin_clip, i, bins - i) == clip) & (load_first(base, i + 1, bins - i) > 0)
        score += select(inside, share * _rate(scores, i), 0)
        shares += select(inside, splat(base, share), 0)
    return score / shares


@inline
def _find_cap(threads: Threads, scores: _Scores, reals: Span) -> _Cap:
    """Newton's method for the c of `op.py`: first on one part of each block, and from there on all.

    Any set of capped bins gives a c that is not too large. From then on the set only grows, so it ends
    exactly.
    """
    uniform, most, blocks = reals[t.UNIFORM_RATIO], reals[t.MAX_RATIO], ceil_div(scores.bins, _BLOCK)
    memory = np.empty(ceil_div(scores.bins, _PART) * _ROW)
    rows, limit, scale, slope = span(memory), np.inf, 1.0, 0.0
    for stride in _PART, _BLOCK, _PART:  # The first round only finds the mean score.
        scale = 1.0
        while True:
            parallel_for(threads, _cap_block, blocks, (scores, limit, stride, rows))
            capped_base = free_base = free_mass = top = 0.0
            bottom = np.inf
            for row in range(0, memory.size, stride // _PART * _ROW):
                capped_base += rows[row + _CAPPED_BASE]
                free_base += rows[row + _FREE_BASE]
                free_mass += rows[row + _FREE_MASS]
                top, bottom = max(top, rows[row + _TOP]), min(bottom, rows[row + _BOTTOM])
            whole, is_first = capped_base + free_base, limit == np.inf
            if is_first:
                slope = (1 - uniform) * whole / free_mass if free_mass > t.SMALLEST_MASS else 0.0
            elif free_mass > 0 and slope > 0:
                scale = max(scale, (whole - most * capped_base) / (uniform * free_base + slope * free_mass))
            # No score is above 1.
            limit = min(max(most / scale - uniform, 0.0) / slope, 2.0) if slope > 0 else 2.0
            if is_first or not (top > limit or bottom <= limit):
                break
    keep_alive(memory)
    return _Cap(True, (scale - 1) * uniform, scale * slope, most - uniform)


@routine
def _cap_block(block: int, worker: int, scores: _Scores, limit: float, stride: int, rows: Span) -> None:
    """Cap the scores above `limit`, in the parts where that changes any. With no limit, store the scores."""
    base, stored, zero = scores.base, scores.sums, splat(scores.base, 0)
    for first in range(block * _BLOCK, min((block + 1) * _BLOCK, scores.bins), stride):
        row, end = rows + first // _PART * _ROW, min(first + _PART, scores.bins)
        if limit == np.inf:
            for i in range(first, end, lanes_of(base)):
                prefetch(scores.exposure + (i + _AHEAD))
                prefetch(scores.failures + (i + _AHEAD))
                store_first(stored, i, _score(scores, i), end - i)
        elif row[_TOP] <= limit < row[_BOTTOM]:
            continue
        capped_base = free_base = free_mass = top = zero
        bottom = splat(base, np.inf)
        for i in range(first, end, lanes_of(base)):
            prefetch(base + (i + _AHEAD))
            prefetch(stored + (i + _AHEAD))
            score = load_first(stored, i, end - i)
            mass = load_first(base, i + 1, end - i) - load_first(base, i, end - i)
            is_free = score <= limit
            free, bottom = select(is_free, mass, 0), minimum(bottom, select(is_free, bottom, score))
            capped_base, free_base = capped_base + (mass - free), free_base + free
            free_mass, top = fma(free, score, free_mass), maximum(top, select(is_free, score, 0))
        row[_CAPPED_BASE], row[_FREE_BASE] = sum_lanes(capped_base), sum_lanes(free_base)
        row[_FREE_MASS] = sum_lanes(free_mass)
        row[_TOP] = _largest(top, row + _BOTTOM)
        row[_BOTTOM] = -_largest(-bottom, row + _BOTTOM)


@inline
def _largest(vector: Vector, room: Span) -> float:
    store(room, 0, vector)
    largest = room[0]
    for lane in range(1, lanes_of(room)):
        largest = max(largest, room[lane])
    return largest


@routine
def _sum_block(block: int, worker: int, scores: _Scores, cap: _Cap) -> None:
    """The running sums of base x score, from the block's start."""
    base, sums = scores.base, scores.sums
    begin, end, total = block * _BLOCK, min((block + 1) * _BLOCK, scores.bins), 0.0
    for first in range(begin, end, _RUN):
        stop = min(first + _RUN, end)
        for i in range(first, stop, lanes_of(sums)):
            prefetch(base + (i + _AHEAD))
            prefetch(sums + (i + _AHEAD))
            if cap.applies:
                score = minimum(cap.slope * load_first(sums, i, end - i) + cap.offset, cap.ceiling)
            else:
                prefetch(scores.exposure + (i + _AHEAD))
                prefetch(scores.failures + (i + _AHEAD))
                score = _score(scores, i)
            mass = load_first(base, i + 1, end - i) - load_first(base, i, end - i)
            store_first(sums, i, mass * score, end - i)
        total = _accumulate(sums + first, stop - first, total)


@inline
def _accumulate(values: Span, count: int, total: float) -> float:
    """Running sums in place, four at a time, so that only one addition in four waits for the total."""
    whole = count - count % 4
    for i in range(0, whole, 4):
        part = 0.0
        for j in range(4):
            part += values[i + j]
            values[i + j] = total + part
        total += part
    for i in range(whole, count):
        values[i] = total = total + values[i]
    return total


@routine
def _offset_block(block: int, worker: int, bins: int, offsets: Span, sums: Span) -> None:
    offset = offsets[block]
    for i in range(block * _BLOCK, min((block + 1) * _BLOCK, bins)):
        sums[i] += offset
