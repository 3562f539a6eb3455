"""The choice of a call's layout (see `layout.py`): the fastest, by `estimate.py`."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from trajops._runtime.cpu.jit import inline, kernel
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.span import Span, span
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.memory import check_fits
from trajops._runtime.threads import Team, team_for
from trajops.align._numba.estimate import Choice, Work, estimate
from trajops.align._numba.groups import Groups
from trajops.align._numba.job import VALUE
from trajops.align._numba.layout import ROW_BLOCK, Geometry, largest_of
from trajops.align._numba.timings import TIMINGS
from trajops.align._numba.working import bytes_of, places_of, shape_of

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
    want: int
    threads: int


class Plan(NamedTuple):
    call: Call
    x_lengths: np.ndarray
    y_lengths: np.ndarray
    groups: Groups
    team: Team
    scratch_bytes: int
    microseconds: float  # On one thread.


def plan_ragged(call: Call, x_lengths: np.ndarray, y_lengths: np.ndarray) -> Plan:
    order = (-x_lengths * y_lengths).argsort(kind="stable")
    geometry, shares_tiles, microseconds, group_bytes = _choose_layout(call, x_lengths, y_lengths, order)
    team = team_for(microseconds)
    count = math.ceil(len(order) * geometry.depth * call.itemsize / VECTOR_BYTES)
    scratch_bytes = group_bytes * (1 if shares_tiles else min(count, team.size))
    check_fits("the working memory", scratch_bytes, torch.device("cpu"))
    groups = Groups(geometry, order, len(order), shares_tiles, group_bytes)
    return Plan(call, x_lengths, y_lengths, groups, team, scratch_bytes, microseconds)


@lru_cache(maxsize=16)
def plan_full(call: Call, batch: int, rows: int, columns: int) -> Plan:
    """For a batch with no padding, whose sizes tend to come again."""
    return plan_ragged(call, np.full(batch, rows), np.full(batch, columns))


@kernel
def _choose_layout(
    call: Call, x_lengths: np.ndarray, y_lengths: np.ndarray, order: np.ndarray
) -> tuple[Geometry, bool, float, int]:
    """The geometry, whether threads share each group's tiles, one thread's microseconds, and a group's bytes.

    `order` puts the largest pairs first.
    """
    channels, itemsize, band, want, threads = call
    n, m, batch, lanes = span(x_lengths), span(y_lengths), len(order), VECTOR_BYTES // itemsize
    rows, columns = largest_of(n, m, span(order), batch)
    alike = square = True
    for pair in range(batch):
        alike &= n[pair] == rows and m[pair] == columns
        square &= n[pair] == m[pair]

    most_kept = min(max(_KEPT_BY_ALL // threads, _LEAST_KEPT), MOST_KEPT)
    best = Work(channels, lanes, band, want != VALUE), Choice(1, 1, False, False), 1, False, 0.0
    fastest, depth = math.inf, 1
    while depth <= lanes:
        # A group sweeps the union of its pairs' bands, which may be everything if their slopes differ.
        reach = band if alike or square or depth == lanes else max(rows, columns)
        work, groups = Work(channels, lanes, reach, want != VALUE), ceil_div(batch * depth, lanes)
        for panels in range(1 + (channels >= PANELS_FROM)):
            choice = _best_strip(work, rows, columns, depth, panels == 1, most_kept, groups % threads != 0)
            total, longest, stride = 0.0, 0.0, groups if alike else ceil_div(groups, _GROUPS_SAMPLED)
            for group in range(0, groups, stride):
                group_rows, group_columns = _sizes_of_group(n, m, span(order), batch, lanes // depth, group)
                time = estimate(TIMINGS, work, group_rows, group_columns, choice).total_ns
                total, longest = total + min(stride, groups - group) * time, max(longest, time)
            whole = estimate(TIMINGS, work, rows, columns, choice)
            parallel = whole.parallel_ns / whole.total_ns
            by_groups = max(total / groups * ceil_div(groups, threads), longest)
            by_tiles = total * parallel * (_PARALLEL_OVERHEAD + 1 / threads)
            by_tiles += total * (1 - parallel) * (_WAVE_OVERHEAD + 1 / min(threads, whole.wave_threads))
            if min(by_groups, by_tiles) < fastest:
                fastest = min(by_groups, by_tiles)
                best = work, choice, whole.tile_passes, by_tiles < by_groups, total
        depth *= 2

    work, choice, tile_passes, shares_tiles, total = best
    geometry = Geometry(choice.depth, choice.most_rows, tile_passes, choice.in_panels, choice.keep)
    groups, size = ceil_div(batch * choice.depth, lanes), 0
    for group in range(0, groups, groups if alike else ceil_div(groups, _GROUPS_SAMPLED)):
        rows, columns = _sizes_of_group(n, m, span(order), batch, lanes // choice.depth, group)
        shape = shape_of(geometry, lanes, want, 1, rows, columns)
        passes = int(estimate(TIMINGS, work, rows, columns, choice).strip_passes) + 1
        tiles = shape.strips * (passes // tile_passes + 1 + (passes < shape.passes))
        places = places_of(shape, lanes, channels, want, threads if shares_tiles else 1)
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
