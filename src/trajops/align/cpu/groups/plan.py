"""A call's layout: the fastest, by a model of its time that `benchmarks/fit_planner.py` fits."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.span import Span, span
from trajops._runtime.cpu.target import HAS_AVX512, VECTOR_BYTES
from trajops._runtime.memory import check_fits
from trajops._runtime.threads import Threads, threads_for
from trajops.align.cpu.cells import TERMS_PER_ROW, state_size
from trajops.align.cpu.groups.kernel import Groups
from trajops.align.cpu.groups.layout import (
    ROW_BLOCK,
    Geometry,
    bytes_of,
    largest_of,
    places_of,
    shape_of,
    strips_of,
)
from trajops.align.cpu.job import VALUE


class Timings(NamedTuple):
    """Each is the time of one of what it names. A row is one of a pass: two vectors of cells."""

    group: float
    tile: float
    band_row: float  # Finding a row's limits.
    forward_pass: float
    forward_row: float
    backward_row: float
    spilled_row: float  # Extra, as what is kept outgrows the cache.
    # With given costs. "Far" is extra for each cache's worth of input.
    given_pass: float
    given_row: float
    given_far_row: float
    alignment_row: float
    # With packed series.
    x_vector: float  # A row's channel, in one pass.
    crowded_x_vector: float  # Extra, if a strip of x outgrows the first cache.
    y_vector: float
    x_vector_gradient: float
    x_vector_packing: float
    y_square_packing: float
    # With panels. A cell is a vector of one column's rows, and a frame's vector holds its channels.
    panel_cell: float
    panel_channel: float
    short_panel_channel: float  # Extra, if a panel is one vector high.
    far_panel_channel: float
    frame_vector_packing: float
    frame_vector_clearing: float
    block_gradient: float
    block_vector_gradient: float


_AVX512 = Timings(
    group=3000.0,
    tile=140.0,
    band_row=53.0,
    forward_pass=7.5,
    forward_row=7.7,
    backward_row=4.2,
    spilled_row=1.4,
    given_pass=12.0,
    given_row=2.8,
    given_far_row=2.0,
    alignment_row=3.8,
    x_vector=0.33,
    crowded_x_vector=0.1,
    y_vector=0.28,
    x_vector_gradient=0.72,
    x_vector_packing=2.3,
    y_square_packing=50.0,
    panel_cell=2.4,
    panel_channel=0.1,
    short_panel_channel=0.025,
    far_panel_channel=0.017,
    frame_vector_packing=2.8,
    frame_vector_clearing=1.7,
    block_gradient=10.6,
    block_vector_gradient=0.27,
)
# From a Zen 1 core, where the chosen layout is 2.5% slower than the best on average, and 19% at worst.
_AVX2 = Timings(
    group=5600.0,
    tile=280.0,
    band_row=110.0,
    forward_pass=15.0,
    forward_row=27.0,
    backward_row=10.0,
    spilled_row=2.8,
    given_pass=25.0,
    given_row=6.3,
    given_far_row=3.6,
    alignment_row=8.6,
    x_vector=0.56,
    crowded_x_vector=0.18,
    y_vector=0.52,
    x_vector_gradient=1.1,
    x_vector_packing=4.2,
    y_square_packing=83.0,
    panel_cell=4.9,
    panel_channel=0.16,
    short_panel_channel=0.048,
    far_panel_channel=0.017,
    frame_vector_packing=5.9,
    frame_vector_clearing=3.2,
    block_gradient=20.0,
    block_vector_gradient=0.52,
)

TIMINGS = _AVX512 if HAS_AVX512 else _AVX2


_MOST_CHECKPOINT_BYTES = 192 << 20  # Unless every layout needs more.
_LONGEST_TILE = 1024  # Passes.
_FIRST_CACHE_BYTES, _SECOND_CACHE_BYTES = 32 << 10, 1 << 20
_FARTHEST = 4.0  # Input of more second caches than this is no slower to read.
_SHORTEST_SHARED_TILE = 3000  # Nanoseconds. Shorter tiles are not worth a barrier.
_PATH_SPREAD = 3  # The width that paths reach, over the root of their length: they spread as a random walk.


class Work(NamedTuple):
    channels: int  # 0 for given costs.
    lanes: int
    band: int
    backward: bool


class Choice(NamedTuple):
    """A `Geometry` but for its tiles, which follow from the rest."""

    depth: int
    most_rows: int
    in_panels: bool
    keep: bool


class Estimate(NamedTuple):
    total_ns: float
    parallel_ns: float  # The part of the time that splits over any number of threads.
    wave_threads: float  # How many threads the rest can keep busy.
    tile_passes: int
    strip_passes: float
    kept_bytes: float  # Checkpoints, and kept costs or terms.


@routine
def estimate(ns: Timings, work: Work, all_rows: int, columns: int, choice: Choice) -> Estimate:
    depth, most_rows, in_panels, keep = choice
    channels, pairs, sweeps = work.channels, work.lanes // depth, 1 + work.backward
    strips, rows = strips_of(all_rows, depth, most_rows, in_panels)
    slope = columns / all_rows
    reach = work.band * min(slope, 1.0)  # In columns: a band counts steps along the longer side.
    on_diagonal = depth * (rows * slope / 2 + 1)
    passes = min(columns / 2 + depth, on_diagonal + reach + 1)
    tile_passes, size = _tiles(work, strips, rows, passes, depth)
    spill = 0.0
    if keep:
        kept = strips * (passes + tile_passes) * rows * (2 if in_panels else TERMS_PER_ROW) * VECTOR_BYTES
        size, spill = size * in_panels + kept, math.sqrt(max(kept / _SECOND_CACHE_BYTES - 1, 0.0))

    # The passes of all strips: forward, backward where paths reach, and those whose costs are computed.
    forward = strips * passes
    spread = _PATH_SPREAD * math.sqrt(min(all_rows, columns)) * max(slope, 1.0)
    spread_of_group = spread * (1 + math.log2(pairs) / 4)
    backward = work.backward * strips * min(passes, on_diagonal + spread_of_group / 2 + tile_passes)
    costed = forward + backward * (1 - keep)
    time = ns.group + ns.tile * sweeps * (forward / tile_passes + strips)
    time += ns.band_row * strips * rows * (work.band < max(all_rows, columns))
    time += (ns.forward_pass + ns.forward_row * rows) * (forward + backward if in_panels else costed)
    time += (ns.backward_row * backward + ns.spilled_row * forward * spill) * rows

    elements = sweeps * (all_rows + columns) * channels if channels else all_rows * columns
    far, parallel = min(elements * VECTOR_BYTES / depth / _SECOND_CACHE_BYTES, _FARTHEST), 0.0
    vectors = ceil_div(channels, work.lanes)
    if in_panels:
        width = min(columns, 2 * reach + rows * slope + ROW_BLOCK) + ROW_BLOCK
        channel = (
            ns.panel_channel + ns.short_panel_channel * (rows <= work.lanes) + ns.far_panel_channel * far
        )
        cells = pairs * ceil_div(all_rows, work.lanes) * width * costed / forward
        sums = (ns.panel_cell + channel * channels) * cells
        blocks = all_rows * min(columns, 2 * reach + 2, spread) / (2 * ROW_BLOCK)
        gradients = ns.frame_vector_clearing * (all_rows + columns) * vectors
        gradients += (ns.block_gradient + ns.block_vector_gradient * vectors) * blocks
        time += sums + pairs * (ns.frame_vector_packing * all_rows * vectors + work.backward * gradients)
        parallel = keep * sums
    elif channels:
        x_vectors = ceil_div(rows, ROW_BLOCK) * ROW_BLOCK * channels
        crowded = x_vectors * VECTOR_BYTES > _FIRST_CACHE_BYTES
        time += (ns.x_vector + ns.crowded_x_vector * crowded) * costed * x_vectors
        time += ns.y_vector * costed * max(far, 1.0) * channels + ns.x_vector_gradient * backward * x_vectors
        time += ns.x_vector_packing * sweeps * strips * x_vectors
        time += ns.y_square_packing * sweeps * (columns / depth + 3) * vectors
    else:
        time += (ns.given_pass + (ns.given_row + ns.given_far_row * far) * rows) * costed
        time += ns.alignment_row * backward * rows

    time *= max(size / _MOST_CHECKPOINT_BYTES, 1.0)  # Past the limit, memory counts as much as time.

    # A wave holds every other tile of an anti-diagonal, and on average half of the longest one's.
    long_tiles = tile_passes * (time - parallel) / (forward + backward) > _SHORTEST_SHARED_TILE
    longest_wave = min(strips, (passes - on_diagonal) / tile_passes / 2) * long_tiles
    return Estimate(time, parallel, max(1.0, longest_wave / 2), tile_passes, passes, size)


@inline
def _tiles(work: Work, strips: int, rows: int, passes: float, depth: int) -> tuple[int, float]:
    """A tile's passes, and the bytes of all checkpoints."""
    # Short tiles let the backward sweep of a short strip skip more.
    tile_passes = max(depth, 32 if passes > 512 or not work.backward else 16 if passes > 128 else 8)
    while True:
        edge_bytes = 2 * (tile_passes / depth + 1) * (VECTOR_BYTES + 8 * work.lanes)
        checkpoint_bytes = state_size(rows, VECTOR_BYTES) + edge_bytes
        size = work.backward * strips * (passes / tile_passes + 1) * checkpoint_bytes
        # A checkpoint holds its tile's edge, so tiles near the length of a band's strips save nothing.
        if size <= _MOST_CHECKPOINT_BYTES or tile_passes >= min(_LONGEST_TILE, passes / 8):
            return tile_passes, size
        tile_passes *= 2


_MOST_ROWS = 32  # More could overflow a mantissa, or a sum of forbidden exponents.
_MOST_X_VECTORS = 4096  # In a packed strip, which every pass reads whole.
# The bytes that a thread may keep for the backward sweep: its share of the first, within the other two.
_KEPT_BY_ALL, _LEAST_KEPT, MOST_KEPT = 12 << 20, 3 << 19, 6 << 20
PANELS_FROM = 8  # Channels.
_GROUPS_SAMPLED = 16
# What sharing a group's tiles adds, as a part of one thread's time: to work in any order, and to waves.
_PARALLEL_OVERHEAD, _WAVE_OVERHEAD = 0.1, 0.25
_IDLE_DISCOUNT = 0.25  # If threads would stand idle, this part of the work that they could share is free.


class Call(NamedTuple):
    channels: int  # 0 for given costs.
    itemsize: int
    band: int
    mode: int
    workers: int


class GroupPlan(NamedTuple):
    call: Call
    x_lengths: np.ndarray
    y_lengths: np.ndarray
    groups: Groups
    threads: Threads
    scratch_bytes: int
    microseconds: float  # On one thread.


def plan_ragged(call: Call, x_lengths: np.ndarray, y_lengths: np.ndarray) -> GroupPlan:
    order = (-x_lengths * y_lengths).argsort(kind="stable")
    geometry, shares_tiles, microseconds, group_bytes = _choose_layout(call, x_lengths, y_lengths, order)
    threads = threads_for(microseconds)
    count = math.ceil(len(order) * geometry.depth * call.itemsize / VECTOR_BYTES)
    scratch_bytes = group_bytes * (1 if shares_tiles else min(count, threads.size))
    check_fits("the working memory", scratch_bytes, torch.device("cpu"))
    groups = Groups(geometry, order, len(order), shares_tiles, group_bytes)
    return GroupPlan(call, x_lengths, y_lengths, groups, threads, scratch_bytes, microseconds)


@lru_cache(maxsize=16)
def plan_full(call: Call, batch: int, rows: int, columns: int) -> GroupPlan:
    """For a batch with no padding, whose sizes tend to come again."""
    return plan_ragged(call, np.full(batch, rows), np.full(batch, columns))


@kernel
def _choose_layout(
    call: Call, x_lengths: np.ndarray, y_lengths: np.ndarray, order: np.ndarray
) -> tuple[Geometry, bool, float, int]:
    """The geometry, whether threads share each group's tiles, one thread's microseconds, and a group's bytes.

    `order` puts the largest pairs first.
    """
    channels, itemsize, band, mode, workers = call
    n, m, batch, lanes = span(x_lengths), span(y_lengths), len(order), VECTOR_BYTES // itemsize
    rows, columns = largest_of(n, m, span(order), batch)
    alike = square = True
    for pair in range(batch):
        alike &= n[pair] == rows and m[pair] == columns
        square &= n[pair] == m[pair]

    most_kept = min(max(_KEPT_BY_ALL // workers, _LEAST_KEPT), MOST_KEPT)
    best = Work(channels, lanes, band, mode != VALUE), Choice(1, 1, False, False), 1, False, 0.0
    fastest, depth = math.inf, 1
    while depth <= lanes:
        # A group sweeps the union of its pairs' bands, which may be everything if their slopes differ.
        reach = band if alike or square or depth == lanes else max(rows, columns)
        work, groups = Work(channels, lanes, reach, mode != VALUE), ceil_div(batch * depth, lanes)
        for panels in range(1 + (channels >= PANELS_FROM)):
            choice = _best_strip(work, rows, columns, depth, panels == 1, most_kept, groups % workers != 0)
            total, longest, stride = 0.0, 0.0, groups if alike else ceil_div(groups, _GROUPS_SAMPLED)
            for group in range(0, groups, stride):
                group_rows, group_columns = _sizes_of_group(n, m, span(order), batch, lanes // depth, group)
                time = estimate(TIMINGS, work, group_rows, group_columns, choice).total_ns
                total, longest = total + min(stride, groups - group) * time, max(longest, time)
            whole = estimate(TIMINGS, work, rows, columns, choice)
            parallel = whole.parallel_ns / whole.total_ns
            by_groups = max(total / groups * ceil_div(groups, workers), longest)
            by_tiles = total * parallel * (_PARALLEL_OVERHEAD + 1 / workers)
            by_tiles += total * (1 - parallel) * (_WAVE_OVERHEAD + 1 / min(workers, whole.wave_threads))
            if min(by_groups, by_tiles) < fastest:
                fastest = min(by_groups, by_tiles)
                best = work, choice, whole.tile_passes, by_tiles < by_groups, total
        depth *= 2

    work, choice, tile_passes, shares_tiles, total = best
    geometry = Geometry(choice.depth, choice.most_rows, tile_passes, choice.in_panels, choice.keep)
    groups, size = ceil_div(batch * choice.depth, lanes), 0
    for group in range(0, groups, groups if alike else ceil_div(groups, _GROUPS_SAMPLED)):
        rows, columns = _sizes_of_group(n, m, span(order), batch, lanes // choice.depth, group)
        shape = shape_of(geometry, lanes, mode, 1, rows, columns)
        passes = int(estimate(TIMINGS, work, rows, columns, choice).strip_passes) + 1
        tiles = shape.strips * (passes // tile_passes + 1 + (passes < shape.passes))
        places = places_of(shape, lanes, channels, mode, workers if shares_tiles else 1)
        size = max(size, bytes_of(places, lanes, tiles))
    return geometry, shares_tiles, total / 1000, size


@inline
def _sizes_of_group(n: Span, m: Span, order: Span, batch: int, pairs: int, group: int) -> tuple[int, int]:
    return largest_of(n, m, order + group * pairs, min(pairs, batch - group * pairs))


@inline
def strip_heights(work: Work, in_panels: bool) -> range:
    """The rows that a level may have."""
    step = max(ROW_BLOCK, in_panels * work.lanes)
    limit = _MOST_ROWS if in_panels else min(_MOST_X_VECTORS // max(work.channels, 1), _MOST_ROWS)
    return range(step, max(limit, step) + 1, step)


@inline
def _best_strip(
    work: Work, rows: int, columns: int, depth: int, in_panels: bool, most_kept: int, threads_idle: bool
) -> Choice:
    best, fastest = Choice(depth, 0, in_panels, False), math.inf
    for most_rows in strip_heights(work, in_panels):
        for keep in range(1 + (work.backward or in_panels)):
            choice = Choice(depth, most_rows, in_panels, keep == 1)
            expected = estimate(TIMINGS, work, rows, columns, choice)
            time = expected.total_ns - threads_idle * _IDLE_DISCOUNT * expected.parallel_ns
            if time < fastest and not (keep and expected.kept_bytes > most_kept):
                best, fastest = choice, time
    return best
