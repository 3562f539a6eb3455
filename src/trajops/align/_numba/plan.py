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
from trajops._runtime.lending import LENT_FROM
from trajops._runtime.memory import check_fits
from trajops._runtime.threads import ALONE, Team, team_for
from trajops.align._numba.estimate import Choice, Work, estimate
from trajops.align._numba.layout import ALIGNMENT, ROW_BLOCK, VALUE, Call, Geometry, largest_of
from trajops.align._numba.working import bytes_of, places_of, shape_of

_MOST_ROWS = 32  # More could overflow a mantissa, or a sum of forbidden exponents.
_MOST_X_VECTORS = 4096  # In a packed strip, which every pass reads whole.
# The bytes that a thread may keep for the way back: its share of the first, within the other two.
_KEPT_BY_ALL, _LEAST_KEPT, _MOST_KEPT = 12 << 20, 3 << 19, 6 << 20
_PANELS_FROM = 8  # Channels.
_GROUPS_SAMPLED = 16


class Plan(NamedTuple):
    # The first of `align_groups`.
    arguments: tuple[Team, Team, Geometry, Call, np.ndarray, np.ndarray, np.ndarray, int]
    scratch_bytes: int
    large: bool  # Whether a result may be worth lending.


def plan_ragged(x_lengths: np.ndarray, y_lengths: np.ndarray, call: Call, everyone: Team) -> Plan:
    rows, columns, channels, itemsize, band, want = call
    order = (-x_lengths * y_lengths).argsort(kind="stable")
    geometry, shared, groups, microseconds, group_bytes = _choose_layout(
        x_lengths, y_lengths, order, channels, itemsize, band, want, everyone[1]
    )
    team = team_for(microseconds)
    scratch_bytes = group_bytes * (1 if shared else min(groups, team[1]))
    check_fits("the working memory", scratch_bytes, torch.device("cpu"))
    elements = len(order) * (rows * columns if want == ALIGNMENT else max(rows, columns) * channels)
    teams = (ALONE, team) if shared else (team, ALONE)
    arguments = *teams, geometry, call, order, x_lengths, y_lengths, group_bytes
    return Plan(arguments, scratch_bytes, elements * itemsize >= LENT_FROM)


@lru_cache(maxsize=16)
def plan_full(batch: int, call: Call, everyone: Team) -> Plan:
    """For a batch with no padding, whose sizes tend to come again."""
    return plan_ragged(np.full(batch, call[0]), np.full(batch, call[1]), call, everyone)


@kernel
def _choose_layout(
    x_lengths: np.ndarray,
    y_lengths: np.ndarray,
    order: np.ndarray,
    channels: int,
    itemsize: int,
    band: int,
    want: int,
    threads: int,
) -> tuple[Geometry, bool, int, float, int]:
    """The geometry, whether threads share each group, the groups, their microseconds, and a group's bytes.

    `order` puts the largest pairs first.
    """
    n, m, batch, lanes = span(x_lengths), span(y_lengths), len(order), VECTOR_BYTES // itemsize
    rows, columns = largest_of(n, m, span(order), batch)
    alike = square = True
    for pair in range(batch):
        alike &= n[pair] == rows and m[pair] == columns
        square &= n[pair] == m[pair]

    most_kept = min(max(_KEPT_BY_ALL // threads, _LEAST_KEPT), _MOST_KEPT)
    best = Work(channels, lanes, band, want != VALUE), Choice(1, 1, 0, 0), 1, False, 0.0
    fastest, depth = math.inf, 1
    while depth <= lanes:
        # Together, bands of different slopes can cover everything.
        reach = band if alike or square or depth == lanes else max(rows, columns)
        work, groups = Work(channels, lanes, reach, want != VALUE), ceil_div(batch * depth, lanes)
        for in_panels in range(1 + (channels >= _PANELS_FROM)):
            choice = _best_strip(work, rows, columns, depth, in_panels, most_kept, groups % threads != 0)
            total, longest, stride = 0.0, 0.0, groups if alike else ceil_div(groups, _GROUPS_SAMPLED)
            for group in range(0, groups, stride):
                sizes = _sizes_of_group(n, m, span(order), batch, lanes // depth, group)
                time = estimate(work, sizes[0], sizes[1], choice).nanoseconds
                total, longest = total + min(stride, groups - group) * time, max(longest, time)
            whole = estimate(work, rows, columns, choice)
            unordered = whole.unordered / whole.nanoseconds
            by_groups = max(total / groups * ceil_div(groups, threads), longest)
            by_tiles = total * unordered * (0.1 + 1 / threads)
            by_tiles += total * (1 - unordered) * (0.25 + 1 / min(threads, whole.side_by_side))
            if min(by_groups, by_tiles) < fastest:
                fastest = min(by_groups, by_tiles)
                best = work, choice, whole.tile_passes, by_tiles < by_groups, total
        depth *= 2

    work, choice, tile_passes, shared, total = best
    geometry = choice.depth, choice.most_rows, tile_passes, choice.in_panels, choice.keep
    groups, size = ceil_div(batch * choice.depth, lanes), 0
    for group in range(0, groups, groups if alike else ceil_div(groups, _GROUPS_SAMPLED)):
        rows, columns = _sizes_of_group(n, m, span(order), batch, lanes // choice.depth, group)
        shape = shape_of(geometry, lanes, want, 1, rows, columns)
        passes = int(estimate(work, rows, columns, choice).passes) + 1
        tiles = shape.strips * (passes // tile_passes + 1 + (passes < shape.passes))
        places = places_of(shape, lanes, channels, want, threads if shared else 1)
        size = max(size, bytes_of(places, lanes, tiles))
    return geometry, shared, groups, total / 1000, size


@inline
def _sizes_of_group(n: Span, m: Span, order: Span, batch: int, pairs: int, group: int) -> tuple[int, int]:
    return largest_of(n, m, order + group * pairs, min(pairs, batch - group * pairs))


@inline
def _best_strip(
    work: Work, rows: int, columns: int, depth: int, in_panels: int, most_kept: int, idle: bool
) -> Choice:
    """If threads would stand `idle`, the work that they could share counts for less."""
    step = max(ROW_BLOCK, in_panels * work.lanes)
    limit = _MOST_ROWS if in_panels else min(_MOST_X_VECTORS // max(work.channels, 1), _MOST_ROWS)
    best, fastest = Choice(depth, step, in_panels, 0), math.inf
    for most_rows in range(step, max(limit, step) + 1, step):
        for keep in range(1 + (work.back or in_panels)):
            choice = Choice(depth, most_rows, in_panels, keep)
            time, unordered, _, _, _, size = estimate(work, rows, columns, choice)
            time -= idle * unordered / 4
            if time < fastest and not (keep and size > most_kept):
                best, fastest = choice, time
    return best
