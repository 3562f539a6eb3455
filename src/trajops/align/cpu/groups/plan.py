"""A call's layout: how its pairs lie across the vector lanes, and how the threads divide them.

Of the layouts that fit in memory, it takes the one that sweeps the fewest rows of vectors.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.span import Span, span
from trajops._runtime.cpu.target import VECTOR_BYTES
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

_PASS_ROWS = 1.5  # Starting a pass takes as long as this many of its rows.
_ROW_NS, _CHANNELS_PER_ROW = 16.0, 32  # Roughly: a row of one pass, and the channels that double its time.
_PANELS_FROM = 48 if VECTOR_BYTES == 64 else 32  # Channels.
_MOST_ROWS = 32  # More could overflow a mantissa, or a sum of forbidden exponents.
_MOST_CHECKPOINT_BYTES = 192 << 20  # Unless every layout needs more.
_LONGEST_TILE = 1024  # Passes.
# The bytes that a thread may keep for the backward sweep: its part of the first, within the other two.
_KEPT_BY_ALL, _LEAST_KEPT, _MOST_KEPT = 12 << 20, 3 << 19, 6 << 20
_GROUPS_SAMPLED = 16
_SHORTEST_SHARED_TILE = 3000  # Nanoseconds. Shorter tiles are not worth a barrier.
_WAVE_OVERHEAD = 0.25  # What sharing a group's tiles adds, as a fraction of one thread's time.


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


class Sweep(NamedTuple):
    """One group in one layout."""

    geometry: Geometry
    passes: float  # Of a strip.
    ns: float
    shared_ns: float  # If all threads share its tiles.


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
    n, m, batch, lanes = span(x_lengths), span(y_lengths), len(order), VECTOR_BYTES // call.itemsize
    rows, columns = largest_of(n, m, span(order), batch)
    square = alike = True
    for pair in range(batch):
        alike &= n[pair] == rows and m[pair] == columns
        square &= n[pair] == m[pair]
    step = max(ROW_BLOCK, (call.channels >= _PANELS_FROM) * lanes)  # A panel is whole vectors high.

    best, fastest = (0, 0, 0, False, 0.0), math.inf
    for power in range(int(math.log2(lanes)) + 1):
        depth = 1 << power
        # A group sweeps the union of its pairs' bands, which may be everything if their slopes differ.
        band = call.band if alike or square or depth == lanes else max(rows, columns)
        groups = ceil_div(batch * depth, lanes)
        stride = groups if alike else ceil_div(groups, _GROUPS_SAMPLED)
        for most_rows in range(step, _MOST_ROWS + 1, step):
            total = longest = by_tiles = 0.0
            for group in range(0, groups, stride):
                group_rows, group_columns = _sizes_of_group(n, m, span(order), batch, lanes // depth, group)
                sweep = _sweep(call, band, group_rows, group_columns, depth, most_rows)
                count = min(stride, groups - group)
                total, longest = total + count * sweep.ns, max(longest, sweep.ns)
                by_tiles += count * sweep.shared_ns
            by_groups = max(total / groups * ceil_div(groups, call.workers), longest)
            if min(by_groups, by_tiles) < fastest:
                fastest = min(by_groups, by_tiles)
                best = depth, most_rows, band, by_tiles < by_groups, total

    depth, most_rows, band, shares_tiles, total = best
    geometry = _sweep(call, band, rows, columns, depth, most_rows).geometry
    groups, size = ceil_div(batch * depth, lanes), 0
    for group in range(0, groups, groups if alike else ceil_div(groups, _GROUPS_SAMPLED)):
        rows, columns = _sizes_of_group(n, m, span(order), batch, lanes // depth, group)
        shape = shape_of(geometry, lanes, call.mode, 1, rows, columns)
        passes = int(_sweep(call, band, rows, columns, depth, most_rows).passes) + 1
        tiles = shape.strips * (passes // geometry.tile_passes + 1 + (passes < shape.passes))
        places = places_of(shape, lanes, call.channels, call.mode, call.workers if shares_tiles else 1)
        size = max(size, bytes_of(places, lanes, tiles))
    return geometry, shares_tiles, total / 1000, size


@inline
def _sizes_of_group(n: Span, m: Span, order: Span, batch: int, pairs: int, group: int) -> tuple[int, int]:
    return largest_of(n, m, order + group * pairs, min(pairs, batch - group * pairs))


@routine
def _sweep(call: Call, band: int, all_rows: int, columns: int, depth: int, most_rows: int) -> Sweep:
    lanes, backward = VECTOR_BYTES // call.itemsize, call.mode != VALUE
    in_panels = call.channels >= _PANELS_FROM
    strips, rows = strips_of(all_rows, depth, most_rows, in_panels)
    slope = columns / all_rows
    on_diagonal = depth * (rows * slope / 2 + 1)
    passes = min(columns / 2 + depth, on_diagonal + band * min(slope, 1.0) + 1)

    # Short tiles let the backward sweep of a short strip skip more, and long ones need fewer checkpoints.
    tile_passes = max(depth, 32 if passes > 512 or not backward else 16 if passes > 128 else 8)
    while True:
        edge_bytes = 2 * (tile_passes / depth + 1) * (VECTOR_BYTES + 8 * lanes)
        size = backward * strips * (passes / tile_passes + 1) * (state_size(rows, VECTOR_BYTES) + edge_bytes)
        # A checkpoint holds its tile's edge, so tiles near the length of a band's strips save nothing.
        if size <= _MOST_CHECKPOINT_BYTES or tile_passes >= min(_LONGEST_TILE, passes / 8):
            break
        tile_passes *= 2
    kept = strips * (passes + tile_passes) * rows * (2 if in_panels else TERMS_PER_ROW) * VECTOR_BYTES
    most_kept = min(max(_KEPT_BY_ALL // call.workers, _LEAST_KEPT), _MOST_KEPT)
    keep = (backward or in_panels) and kept + size * in_panels <= most_kept

    # The backward sweep goes only where paths reach, and they spread as a random walk does.
    reached = min(passes, on_diagonal + 2 * math.sqrt(min(all_rows, columns)) * max(slope, 1.0) + tile_passes)
    swept = strips * (rows + _PASS_ROWS) * (passes + backward * reached * (0.5 if keep else 1.5))
    ns = swept * _ROW_NS * (1 + call.channels / _CHANNELS_PER_ROW)
    ns *= max(size / _MOST_CHECKPOINT_BYTES, 1.0)  # Past the limit, memory counts as much as time.

    # A wave holds every other tile of an anti-diagonal, and on average half of the longest one's.
    long_tiles = ns * tile_passes / (strips * (passes + backward * reached)) > _SHORTEST_SHARED_TILE
    wave = max(1.0, min(strips, (passes - on_diagonal) / tile_passes / 2) * long_tiles / 2)
    shared = _WAVE_OVERHEAD + 1 / min(call.workers, wave)
    if keep and in_panels:  # Kept costs, about half of the work, are computed in any order.
        shared = (shared + _WAVE_OVERHEAD / 2 + 1 / call.workers) / 2
    return Sweep(Geometry(depth, most_rows, tile_passes, in_panels, keep), passes, ns, ns * shared)
