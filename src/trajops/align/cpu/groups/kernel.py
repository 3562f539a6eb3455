"""The kernel of the plain steps: threads take whole groups of pairs, or share the tiles of one.

The backward sweep needs each cell's three terms. A small group keeps them all. A large one keeps only a
checkpoint for each tile, the state and the piece of the edge that enter it, and computes the tile again from
there; with panels it may keep the costs too. A tile that no path reaches is skipped.
"""

import math
from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.emit import only_with
from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import spans, unpack
from trajops._runtime.cpu.loops import ceil_div, fill_vectors
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.powers import exponent_unit
from trajops._runtime.cpu.span import (
    Span,
    keep_alive,
    lanes_of,
    load,
    load_beside,
    load_first,
    reinterpret,
    span,
    splat,
    store,
)
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import any_lane, full_like
from trajops._runtime.memory import CACHE_LINE
from trajops._runtime.threads import Threads
from trajops.align.cpu.cells import (
    TERMS_PER_ROW,
    Border,
    backward_pass,
    forbidden_exponent,
    hard_pass,
    hard_sums_of,
    offsets_of,
    soft_pass,
    state_size,
)
from trajops.align.cpu.groups import layout
from trajops.align.cpu.groups.channels import clear_gradients, pack_panels, pack_series, unpack_gradients
from trajops.align.cpu.groups.costs import costs_of, fill_from_panels, screen_costs, use_weights, weights_of
from trajops.align.cpu.groups.layout import (
    Geometry,
    GroupMemory,
    GroupOperands,
    GroupShape,
    GroupTables,
    GroupTile,
    bytes_of,
    column_at,
    column_shift,
    front_size,
    largest_of,
    memory_in,
    places_of,
    shape_of,
)
from trajops.align.cpu.job import GRADIENT, VALUE, band_of_row

_NEVER = 2**31 - 1


@inline
def locate_pairs(problem: GroupOperands, shape: GroupShape, tables: GroupTables, members: Span) -> None:
    for level in range(shape.depth):
        for member in range(shape.pairs):
            lane, pair = level * shape.pairs + member, members[min(member, shape.members - 1)]
            tables.pair[lane] = pair
            tables.row[lane] = level * shape.rows
            tables.column[lane] = -2 * level - column_shift(problem.y_lengths[pair])
    for member in range(shape.members):
        end, last_row = (
            tables.ends + member * layout.END_FIELDS,
            problem.x_lengths[members[member]] - 1,
        )
        level = last_row // shape.rows % shape.depth
        end[layout.END_STRIP] = last_row // (shape.rows * shape.depth)
        end[layout.END_PASS] = (problem.y_lengths[members[member]] >> 1) + level
        end[layout.END_ROW] = last_row % shape.rows
        end[layout.END_LANE] = level * shape.pairs + member


@inline
def locate_strips(problem: GroupOperands, shape: GroupShape, tables: GroupTables) -> int:
    """Fill in the limits and the strips' records, and return the number of tiles."""
    lanes, tiles, last_column = lanes_of(problem.x), 0, 0
    for strip in range(shape.strips):
        limits = tables.limits + 2 * strip * shape.rows * lanes
        for row in range(shape.rows):
            store(limits, 2 * row * lanes, full_like(load_beside(limits, 0, problem.x), _NEVER))
            store(limits, (2 * row + 1) * lanes, full_like(load_beside(limits, 0, problem.x), -1))
        first_column, inner_first, inner_last = _NEVER, 0, _NEVER
        for level in range(shape.depth):
            first_row = (strip * shape.depth + level) * shape.rows
            for member in range(shape.pairs):
                lane = level * shape.pairs + member
                rows, columns = problem.x_lengths[tables.pair[lane]], problem.y_lengths[tables.pair[lane]]
                lag = -tables.column[lane]
                height = min(shape.rows, rows - first_row) if member < shape.members else 0
                first, last = band_of_row(first_row, rows, columns, problem.band)
                if height > 0:
                    first_column = min(first_column, first + lag - 2 * level)
                    inner_last = min(inner_last, last + lag)
                for row in range(height):
                    if problem.band < max(rows, columns):
                        first, last = band_of_row(first_row + row, rows, columns, problem.band)
                    limits[2 * row * lanes + lane] = first + lag
                    limits[(2 * row + 1) * lanes + lane] = last + lag
                if height > 0:
                    last_column = max(last_column, last + lag - 2 * level)
                    inner_first = max(inner_first, first + lag)
                # A lane's missing rows must be forbidden, unless `pack_series` puts them far away.
                if height < shape.rows and problem.packed is None:
                    inner_first = _NEVER
        record = tables.strips + strip * layout.STRIP_FIELDS
        # A strip begins a column early, for the diagonal. It never ends before the strip above, whose
        # values would stay in the edge.
        start, stop = (first_column - 1) >> 1, (last_column >> 1) + shape.depth
        record[layout.START], record[layout.STOP] = start, stop
        record[layout.INNER_START], record[layout.INNER_STOP] = (
            (inner_first + 1) >> 1,
            (inner_last + 1) >> 1,
        )
        record[layout.CHECKPOINT] = tiles
        tiles += ceil_div(stop, shape.tile_passes) - start // shape.tile_passes
    return tiles


@inline
def start_borders(
    problem: GroupOperands, shape: GroupShape, tables: GroupTables, memory: GroupMemory
) -> None:
    """Z is 0 all round, and 1 diagonally before each pair's first cell."""
    lanes = lanes_of(memory.x)
    for strip in range(shape.strips):
        state = memory.states + strip * state_size(shape.rows, lanes)
        offsets = offsets_of(state, shape.rows)
        zero = full_like(load_beside(offsets, 0, state), 0.0)
        store(offsets, 0, zero)
        for row in range(shape.rows + 1):
            if problem.gamma == 0:
                store(hard_sums_of(state, row), 0, zero - math.inf)
            else:
                store(state, 2 * row * lanes, splat(state, 1.0))
                store(state, (2 * row + 1) * lanes, splat(state, -math.inf))
        store(state, (2 * shape.rows + 2) * lanes, splat(state, -math.inf))
    fill_vectors(memory.edge_mantissas, 2 * shape.odd_at, 1.0)
    fill_vectors(memory.edge_exponents, 2 * shape.odd_at, -math.inf)
    for member in range(shape.members):
        before_first = column_shift(problem.y_lengths[tables.pair[member]]) - 1
        memory.edge_exponents[column_at(shape, before_first) + member] = 0.0


_LN2 = math.log(2)


class Wave(NamedTuple):
    """Tiles that share no column, and so can run at once. Tile k of strip s is in wave 2s + k."""

    number: int
    first_strip: int
    backward: bool


@inline
def _tile_at(
    shape: GroupShape, tables: GroupTables, memory: GroupMemory, strip: int, number: int, worker: int
) -> GroupTile:
    record = tables.strips + strip * layout.STRIP_FIELDS
    start = max(number * shape.tile_passes, record[layout.START])
    stop = min((number + 1) * shape.tile_passes, record[layout.STOP])
    workspace = costs = memory.workspaces + worker * memory.workspace_size
    stored = record[layout.CHECKPOINT] + number - record[layout.START] // shape.tile_passes
    checkpoint = memory.checkpoints + stored * memory.checkpoint_size
    if shape.keeps_costs:
        costs = checkpoint + (memory.checkpoint_size - memory.costs_size)
    elif shape.in_panels:
        costs = workspace + (memory.workspace_size - memory.costs_size)
    terms = checkpoint if shape.keeps_terms else workspace + front_size(shape, lanes_of(workspace))
    holds_an_end = _holds_an_end(shape, tables, strip, start, stop)
    return GroupTile(strip, start, stop, workspace, checkpoint, costs, terms, holds_an_end)


@only_with("panels")
@inline
def keep_all_costs(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    memory: GroupMemory,
    tiles: int,
    threads: Threads,
) -> None:
    """No tile's costs wait for another's, so any number of threads can share them."""
    parallel_for(threads, _keep_costs, tiles, (problem, shape, tables, memory))


@routine
def _keep_costs(
    index: int,
    worker: int,
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    memory: GroupMemory,
) -> None:
    """Compute the costs of the tile whose checkpoint has this index."""
    strip, record = 0, tables.strips
    while strip + 1 < shape.strips and record[layout.STRIP_FIELDS + layout.CHECKPOINT] <= index:
        strip, record = strip + 1, record + layout.STRIP_FIELDS
    number = index - record[layout.CHECKPOINT] + record[layout.START] // shape.tile_passes
    float_mode = flush_denormals()
    fill_from_panels(problem, shape, tables, memory, _tile_at(shape, tables, memory, strip, number, worker))
    restore_denormals(float_mode)


@routine
def sweep_tile(
    index: int,
    worker: int,
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    memory: GroupMemory,
    wave: Wave,
) -> None:
    lanes, rows, strip = lanes_of(memory.x), shape.rows, wave.first_strip + index
    tile = _tile_at(shape, tables, memory, strip, wave.number - 2 * strip, worker)

    # The tile's piece of the edge begins at its last pass. The backward sweep keeps its adjoints there.
    edge_at = column_at(shape, 2 * tile.stop - 2)
    edge_size = (tile.stop - tile.start + shape.depth - 1) * shape.pairs
    state = memory.states + strip * state_size(rows, lanes)
    live = border = Border(
        state, memory.edge_mantissas + edge_at, memory.edge_exponents + edge_at, shape.odd_at
    )
    if wave.backward and not (tile.holds_an_end or _any_adjoint(live, rows, edge_size)):
        return
    if problem.mode != VALUE and not shape.keeps_terms:
        mantissas = tile.checkpoint + state_size(rows, lanes)
        exponents = reinterpret(mantissas + 2 * shape.window, np.float64)
        saved = Border(tile.checkpoint, mantissas, exponents, shape.window)
        if wave.backward:
            border = saved
        else:
            _copy_border(saved, live, rows, edge_size)

    float_mode = flush_denormals()
    if not shape.keeps_costs:
        fill_from_panels(problem, shape, tables, memory, tile)
    if not (wave.backward and shape.keeps_terms):
        _sweep_forward(problem, shape, tables, memory, tile, border, wave.backward)
    if wave.backward:
        _sweep_backward(problem, shape, tables, memory, tile, live)
    restore_denormals(float_mode)


@inline
def _sweep_forward(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    memory: GroupMemory,
    tile: GroupTile,
    border: Border,
    recomputing: bool,
) -> None:
    rows, terms, scale = shape.rows, tile.terms, -1 / (_LN2 * problem.gamma)
    record = recomputing or shape.keeps_terms
    for current in range(tile.start, tile.stop):
        even_costs = costs_of(problem, shape, tables, memory, tile, current)
        costs = even_costs, even_costs + shape.column_size
        at = (tile.stop - 1 - current) * shape.pairs
        entering = Border(border.state, border.mantissas + at, border.exponents + at, border.odd_at)
        if problem.gamma == 0:
            hard_pass(entering, rows, costs)
        else:
            soft_pass(entering, rows, costs, scale, terms, record)
        terms += rows * TERMS_PER_ROW * lanes_of(terms)
        if tile.holds_an_end and not recomputing:
            _read_values(border.state, problem, shape, tables, tile.strip, current)


@inline
def _sweep_backward(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    memory: GroupMemory,
    tile: GroupTile,
    border: Border,
) -> None:
    adjoints, rows, lanes = border.state, shape.rows, lanes_of(border.state)
    for at in range(rows * lanes, shape.stored_rows * lanes, lanes):  # The last row block's spare rows.
        store(tile.workspace, at, splat(adjoints, 0.0))
        store(tile.workspace, at + shape.column_size, splat(adjoints, 0.0))
    for current in range(tile.stop - 1, tile.start - 1, -1):
        if tile.holds_an_end:
            _start_adjoints(adjoints, problem, shape, tables, tile.strip, current)
        edge = border.mantissas + (tile.stop - 1 - current) * shape.pairs
        terms = tile.terms + (current - tile.start) * rows * TERMS_PER_ROW * lanes
        weights = weights_of(problem, shape, tile, current)
        backward_pass(adjoints, rows, edge, border.odd_at, terms, (weights, weights + shape.column_size))
        use_weights(problem, shape, tables, memory, tile, current)


@inline
def _copy_border(target: Border, source: Border, rows: int, edge_size: int) -> None:
    lanes = lanes_of(source.state)
    for at in range(0, state_size(rows, lanes), lanes):
        store(target.state, at, load(source.state, at))
    for odd in range(2):
        for at in range(0, edge_size, lanes):
            to, origin = odd * target.odd_at + at, odd * source.odd_at + at
            store(target.mantissas, to, load(source.mantissas, origin))
            store(target.exponents, to, load_beside(source.exponents, origin, source.state))


@inline
def _holds_an_end(shape: GroupShape, tables: GroupTables, strip: int, start: int, stop: int) -> bool:
    for member in range(shape.members):
        end = tables.ends + member * layout.END_FIELDS
        if end[layout.END_STRIP] == strip and start <= end[layout.END_PASS] < stop:
            return True
    return False


@inline
def _any_adjoint(border: Border, rows: int, edge_size: int) -> bool:
    adjoints, edge, lanes = border.state, border.mantissas, lanes_of(border.state)
    total = splat(adjoints, 0.0)
    for row in range(rows + 1):
        total += load(adjoints, row * lanes)
    for at in range(0, edge_size, lanes):
        total += load_first(edge, at, edge_size - at) + load_first(edge, border.odd_at + at, edge_size - at)
    return any_lane(total > 0.0)


@inline
def _read_values(
    state: Span, problem: GroupOperands, shape: GroupShape, tables: GroupTables, strip: int, current: int
) -> None:
    """Write the values of the pairs that end in this pass, unless `screen_costs` has set them."""
    for member in range(shape.members):
        end, pair = tables.ends + member * layout.END_FIELDS, tables.pair[member]
        if end[layout.END_STRIP] != strip or end[layout.END_PASS] != current or problem.values[pair] != 0:
            continue
        row, lane = end[layout.END_ROW] + 1, end[layout.END_LANE]
        at = 2 * row * lanes_of(state) + lane
        exponent = offsets_of(state, shape.rows)[lane] + state[at + lanes_of(state)]
        if problem.gamma == 0:
            total = 0 - hard_sums_of(state, row)[lane]
            problem.values[pair] = total if math.isfinite(total) else math.inf
        elif forbidden_exponent(state) / 2 < exponent < math.inf:
            log_z = exponent / exponent_unit(state) * _LN2 + math.log(np.float64(state[at]))
            problem.values[pair] = 0 - problem.gamma * log_z
        else:
            problem.values[pair] = math.inf


@inline
def _start_adjoints(
    adjoints: Span, problem: GroupOperands, shape: GroupShape, tables: GroupTables, strip: int, current: int
) -> None:
    """Give an adjoint of 1 to the last cell of each pair that ends in this pass: all its paths end there."""
    for member in range(shape.members):
        end = tables.ends + member * layout.END_FIELDS
        has_paths = math.isfinite(problem.values[tables.pair[member]])
        if end[layout.END_STRIP] == strip and end[layout.END_PASS] == current and has_paths:
            adjoints[(end[layout.END_ROW] + 1) * lanes_of(adjoints) + end[layout.END_LANE]] = 1.0


class Groups(NamedTuple):
    """How a batch divides into groups, and the groups among threads."""

    geometry: Geometry
    order: Span  # The pairs' indices. Neighbours in it form a group.
    batch: int
    shares_tiles: bool  # Whether all threads work on one group at a time.
    group_bytes: int  # The scratch memory of each thread that takes groups.


@kernel
def align_groups(given: tuple, arrays: Groups, scratch: np.ndarray) -> None:
    threads, problem = unpack(given, GroupOperands)
    groups = spans(arrays)
    alone = Threads(size=1, launcher=0, cancelled=threads.cancelled)
    group_threads, tile_threads = (alone, threads) if groups.shares_tiles else (threads, alone)
    count = ceil_div(groups.batch * groups.geometry.depth, lanes_of(problem.x))
    parallel_for(group_threads, _align_group, count, (problem, groups, span(scratch), tile_threads))


@routine
def _align_group(
    index: int, worker: int, problem: GroupOperands, groups: Groups, scratch: Span, threads: Threads
) -> None:
    lanes = lanes_of(problem.x)
    pairs = lanes // groups.geometry.depth
    members = groups.order + index * pairs
    count = min(pairs, groups.batch - index * pairs)
    rows, columns = largest_of(problem.x_lengths, problem.y_lengths, members, count)
    shape = shape_of(groups.geometry, lanes, problem.mode, count, rows, columns)

    ends_at = shape.strips * layout.STRIP_FIELDS
    lanes_at = ends_at + lanes * layout.END_FIELDS
    integers = np.empty(lanes_at + (5 + shape.strips * shape.rows) * lanes, np.int64)
    strips = span(integers)
    lane = strips + lanes_at
    tables = GroupTables(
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
    places = places_of(shape, lanes, problem.channels, problem.mode, threads.size)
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
        keep_all_costs(problem, shape, tables, memory, tiles, threads)
    start_borders(problem, shape, tables, memory)
    for sweep in range(1 if problem.mode == VALUE else 2):
        backward = sweep == 1
        if backward:  # The states, and the edge's mantissas that lie after them, now hold adjoints.
            fill_vectors(memory.states, shape.strips * state_size(shape.rows, lanes) + 2 * shape.odd_at, 0.0)
        if backward and problem.mode == GRADIENT:
            clear_gradients(problem, shape, tables)
        _sweep_waves(problem, shape, tables, memory, threads, backward)
    if problem.mode == GRADIENT:
        unpack_gradients(problem, shape, tables, memory)
    keep_alive(integers)
    keep_alive(own)


@inline
def _wave_of(shape: GroupShape, tables: GroupTables, strip: int, last: bool) -> int:
    """The wave of a strip's first tile, or its last. Both grow from strip to strip."""
    record = tables.strips + strip * layout.STRIP_FIELDS
    return 2 * strip + (record[layout.STOP] - 1 if last else record[layout.START]) // shape.tile_passes


@inline
def _sweep_waves(
    problem: GroupOperands,
    shape: GroupShape,
    tables: GroupTables,
    memory: GroupMemory,
    threads: Threads,
    backward: bool,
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
            threads, sweep_tile, stop - first, (problem, shape, tables, memory, Wave(wave, first, backward))
        )
