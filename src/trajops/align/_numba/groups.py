"""The kernel: threads take whole groups of pairs, or share the tiles of one."""

import numpy as np

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.loops import ceil_div, fill_vectors
from trajops._runtime.cpu.moves import bytes_at
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, keep_alive, lanes_of, reinterpret, span
from trajops._runtime.memory import CACHE_LINE
from trajops._runtime.threads import Team
from trajops.align._numba import layout
from trajops.align._numba.borders import locate_pairs, locate_strips, start_borders
from trajops.align._numba.cells import state_size
from trajops.align._numba.layout import Call, Geometry, Memory, Problem, Shape, Tables, largest_of
from trajops.align._numba.many_channels import pack_panels
from trajops.align._numba.matrices import screen_costs
from trajops.align._numba.packing import clear_gradients, pack_series, unpack_gradients
from trajops.align._numba.tiles import keep_costs, sweep_tile
from trajops.align._numba.working import bytes_of, memory_in, places_of, shape_of


@kernel
def align_groups(
    group_team: Team,
    tile_team: Team,
    geometry: Geometry,
    call: Call,
    order: np.ndarray,
    x_lengths: np.ndarray,
    y_lengths: np.ndarray,
    group_bytes: int,
    scratch: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    cost: int,
    gamma: float,
    results: tuple[int, int, int, int, int, int],
) -> None:
    """Neighbours in `order` form the groups. `scratch` has `group_bytes` for each thread that takes groups.

    The op's `results` come as addresses and sizes, as an array of one would keep it from being resized.
    """
    rows, columns, channels, _, band, want = call
    problem = Problem(
        span(x), span(y), span(x_lengths), span(y_lengths), rows, columns, channels, cost, gamma, band, want,
        reinterpret(bytes_at(results[0], results[1]), np.float64),
        reinterpret(bytes_at(results[2], results[3]), span(x)),
        reinterpret(bytes_at(results[4], results[5]), span(x)),
    )  # fmt: skip
    groups = ceil_div(len(order) * geometry[0], lanes_of(problem.x))
    shared = problem, geometry, span(order), len(order), span(scratch), group_bytes, tile_team
    parallel_for(group_team, _align_group, groups, shared)


@routine
def _align_group(
    index: int,
    worker: int,
    problem: Problem,
    geometry: Geometry,
    order: Span,
    batch: int,
    scratch: Span,
    scratch_size: int,
    team: Team,
) -> None:
    lanes = lanes_of(problem.x)
    pairs = lanes // geometry[0]
    members = order + index * pairs
    count = min(pairs, batch - index * pairs)
    rows, columns = largest_of(problem.x_lengths, problem.y_lengths, members, count)
    shape = shape_of(geometry, lanes, problem.want, count, rows, columns)

    ends_at = shape.strips * layout.STRIP_FIELDS
    lanes_at = ends_at + lanes * layout.END_FIELDS
    integers = np.empty(lanes_at + (5 + shape.strips * shape.rows) * lanes, np.int64)
    strips = span(integers)
    lane = strips + lanes_at
    by_lane = lane, lane + lanes, lane + 2 * lanes, lane + 3 * lanes, lane + 4 * lanes
    tables = Tables(strips, strips + ends_at, *by_lane, reinterpret(lane + 5 * lanes, np.int32))
    locate_pairs(problem, shape, tables, members)
    tiles = locate_strips(problem, shape, tables)
    places = places_of(shape, lanes, problem.channels, problem.want, team[1])
    # The plan only estimates the tiles in a band, so its scratch may fall short.
    size = bytes_of(places, lanes, tiles)
    own = np.empty((size + CACHE_LINE) // 8 if size > scratch_size else 0, np.int64)
    floats = scratch + worker * scratch_size
    if len(own):
        floats = reinterpret(span(own), scratch) + (-np.int64(own.ctypes.data) & (CACHE_LINE - 1))
    memory = memory_in(reinterpret(floats, problem.x), places)

    for member in range(shape.members):
        pair = members[member]
        problem.values[pair] = screen_costs(problem, pair) if problem.cost == layout.GIVEN else 0.0
    if shape.in_panels:
        pack_panels(problem, shape, tables, memory.x, memory.workspaces)
    elif problem.cost != layout.GIVEN:
        pack_series(problem, shape, tables, memory)
    if shape.keeps_costs:
        parallel_for(team, keep_costs, tiles, (problem, shape, tables, memory))
    start_borders(problem, shape, tables, memory)
    for back in range(1 if problem.want == layout.VALUE else 2):
        if back:
            fill_vectors(memory.states, shape.strips * state_size(shape.rows, lanes) + 2 * shape.odd_at, 0.0)
        if back and problem.want == layout.GRADIENT:
            clear_gradients(problem, shape, tables)
        _sweep_waves(problem, shape, tables, memory, team, back == 1)
    if problem.want == layout.GRADIENT and not shape.in_panels:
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
    problem: Problem, shape: Shape, tables: Tables, memory: Memory, team: Team, back: bool
) -> None:
    waves = _wave_of(shape, tables, shape.strips - 1, True) + 1
    first = stop = shape.strips if back else 0  # The strips that have a tile in the wave.
    for count in range(waves):
        wave = waves - 1 - count if back else count
        if back:
            while first > 0 and _wave_of(shape, tables, first - 1, True) >= wave:
                first -= 1
            while _wave_of(shape, tables, stop - 1, False) > wave:
                stop -= 1
        else:
            while stop < shape.strips and _wave_of(shape, tables, stop, False) <= wave:
                stop += 1
            while _wave_of(shape, tables, first, True) < wave:
                first += 1
        parallel_for(team, sweep_tile, stop - first, (problem, shape, tables, memory, first, wave, back))
