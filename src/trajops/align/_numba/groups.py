"""The kernel of the plain steps: threads take whole groups of pairs, or share the tiles of one."""

from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import spans, unpack
from trajops._runtime.cpu.loops import ceil_div, fill_vectors
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, keep_alive, lanes_of, reinterpret, span
from trajops._runtime.memory import CACHE_LINE
from trajops._runtime.threads import Team
from trajops.align._numba import layout
from trajops.align._numba.borders import locate_pairs, locate_strips, start_borders
from trajops.align._numba.cells import state_size
from trajops.align._numba.job import GRADIENT, VALUE
from trajops.align._numba.layout import Geometry, Memory, Problem, Shape, Tables, largest_of
from trajops.align._numba.many_channels import pack_panels
from trajops.align._numba.matrices import screen_costs
from trajops.align._numba.packing import clear_gradients, pack_series, unpack_gradients
from trajops.align._numba.tiles import Wave, keep_all_costs, sweep_tile
from trajops.align._numba.working import bytes_of, memory_in, places_of, shape_of


class Groups(NamedTuple):
    """How a batch divides into groups, and the groups among threads."""

    geometry: Geometry
    order: Span  # The pairs' indices. Neighbours in it form a group.
    batch: int
    shares_tiles: bool  # Whether all threads work on one group at a time.
    group_bytes: int  # The scratch memory of each thread that takes groups.


@kernel
def align_groups(given: tuple, arrays: Groups, scratch: np.ndarray) -> None:
    team, problem = unpack(given, Problem)
    groups = spans(arrays)
    alone = Team(size=1, launcher=0, cancelled=team.cancelled)
    group_team, tile_team = (alone, team) if groups.shares_tiles else (team, alone)
    count = ceil_div(groups.batch * groups.geometry.depth, lanes_of(problem.x))
    parallel_for(group_team, _align_group, count, (problem, groups, span(scratch), tile_team))


@routine
def _align_group(
    index: int, worker: int, problem: Problem, groups: Groups, scratch: Span, team: Team
) -> None:
    lanes = lanes_of(problem.x)
    pairs = lanes // groups.geometry.depth
    members = groups.order + index * pairs
    count = min(pairs, groups.batch - index * pairs)
    rows, columns = largest_of(problem.x_lengths, problem.y_lengths, members, count)
    shape = shape_of(groups.geometry, lanes, problem.want, count, rows, columns)

    ends_at = shape.strips * layout.STRIP_FIELDS
    lanes_at = ends_at + lanes * layout.END_FIELDS
    integers = np.empty(lanes_at + (5 + shape.strips * shape.rows) * lanes, np.int64)
    strips = span(integers)
    lane = strips + lanes_at
    tables = Tables(
        strips=strips,
        ends=strips + ends_at,
        pair=lane,
        row=lane + lanes,
        column=lane + 2 * lanes,
        run_starts=lane + 3 * lanes,
        run_lengths=lane + 4 * lanes,
        limits=reinterpret(lane + 5 * lanes, np.int32),
    )
    locate_pairs(problem, shape, tables, members)
    tiles = locate_strips(problem, shape, tables)
    places = places_of(shape, lanes, problem.channels, problem.want, team.size)
    # The plan only estimates the tiles in a band, so its scratch may fall short.
    size = bytes_of(places, lanes, tiles)
    own = np.empty((size + CACHE_LINE) // 8 if size > groups.group_bytes else 0, np.int64)
    floats = scratch + worker * groups.group_bytes
    if len(own):
        floats = reinterpret(span(own), scratch) + (-np.int64(own.ctypes.data) & (CACHE_LINE - 1))
    memory = memory_in(reinterpret(floats, problem.x), places)

    for member in range(shape.members):
        problem.values[members[member]] = 0.0
        screen_costs(problem, members[member])
    # Each of these is compiled only for its own source of costs.
    pack_series(problem, shape, tables, memory)
    pack_panels(problem, shape, tables, memory.x, memory.workspaces)
    if shape.keeps_costs:
        keep_all_costs(problem, shape, tables, memory, tiles, team)
    start_borders(problem, shape, tables, memory)
    for sweep in range(1 if problem.want == VALUE else 2):
        backward = sweep == 1
        if backward:  # The states, and the edge's mantissas that lie after them, now hold flows.
            fill_vectors(memory.states, shape.strips * state_size(shape.rows, lanes) + 2 * shape.odd_at, 0.0)
        if backward and problem.want == GRADIENT:
            clear_gradients(problem, shape, tables)
        _sweep_waves(problem, shape, tables, memory, team, backward)
    if problem.want == GRADIENT:
        unpack_gradients(problem, shape, tables, memory)
    keep_alive(integers)
    keep_alive(own)


@inline
def _wave_of(shape: Shape, tables: Tables, strip: int, last: bool) -> int:
    """The wave of a strip's first tile, or its last. Both grow from strip to strip."""
    record = tables.strips + strip * layout.STRIP_FIELDS
    return 2 * strip + (record[layout.STOP] - 1 if last else record[layout.START]) // shape.tile_passes


@inline
def _sweep_waves(
    problem: Problem, shape: Shape, tables: Tables, memory: Memory, team: Team, backward: bool
) -> None:
    waves = _wave_of(shape, tables, shape.strips - 1, True) + 1
    first = stop = shape.strips if backward else 0  # The strips that have a tile in the wave.
    for count in range(waves):
        wave = waves - 1 - count if backward else count
        if backward:
            while first > 0 and _wave_of(shape, tables, first - 1, True) >= wave:
                first -= 1
            while _wave_of(shape, tables, stop - 1, False) > wave:
                stop -= 1
        else:
            while stop < shape.strips and _wave_of(shape, tables, stop, False) <= wave:
                stop += 1
            while _wave_of(shape, tables, first, True) < wave:
                first += 1
        parallel_for(
            team, sweep_tile, stop - first, (problem, shape, tables, memory, Wave(wave, first, backward))
        )
