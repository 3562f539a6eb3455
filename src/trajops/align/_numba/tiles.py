"""One tile of the forward sweep or of the backward sweep.

The backward sweep needs each cell's three terms. A small group keeps them all. A large one keeps only a
checkpoint for each tile, the state and the piece of the edge that enter it, and computes the tile again from
there; with panels it may keep the costs too. A tile that no path reaches is skipped.
"""

import math
from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.emit import only_with
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.powers import exponent_unit
from trajops._runtime.cpu.span import Span, lanes_of, load, load_beside, load_first, reinterpret, splat, store
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import any_lane
from trajops._runtime.threads import Team
from trajops.align._numba import layout
from trajops.align._numba.cells import (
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
from trajops.align._numba.costs import costs_of, fill_from_panels, use_weights, weights_of
from trajops.align._numba.job import VALUE
from trajops.align._numba.layout import Memory, Problem, Shape, Tables, Tile, column_at
from trajops.align._numba.working import front_size

_LN2 = math.log(2)


class Wave(NamedTuple):
    """Tiles that share no column, and so can run at once. Tile k of strip s is in wave 2s + k."""

    number: int
    first_strip: int
    backward: bool


@inline
def _tile_at(shape: Shape, tables: Tables, memory: Memory, strip: int, number: int, worker: int) -> Tile:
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
    return Tile(strip, start, stop, workspace, checkpoint, costs, terms, holds_an_end)


@only_with("panels")
@inline
def keep_all_costs(
    problem: Problem, shape: Shape, tables: Tables, memory: Memory, tiles: int, team: Team
) -> None:
    """No tile's costs wait for another's, so any number of threads can share them."""
    parallel_for(team, _keep_costs, tiles, (problem, shape, tables, memory))


@routine
def _keep_costs(
    index: int, worker: int, problem: Problem, shape: Shape, tables: Tables, memory: Memory
) -> None:
    """Compute the costs of the tile whose checkpoint has this index."""
    strip, record = 0, tables.strips
    while strip + 1 < shape.strips and record[layout.STRIP_FIELDS + layout.CHECKPOINT] <= index:
        strip, record = strip + 1, record + layout.STRIP_FIELDS
    number = index - record[layout.CHECKPOINT] + record[layout.START] // shape.tile_passes
    mode = flush_denormals()
    fill_from_panels(problem, shape, tables, memory, _tile_at(shape, tables, memory, strip, number, worker))
    restore_denormals(mode)


@routine
def sweep_tile(
    index: int, worker: int, problem: Problem, shape: Shape, tables: Tables, memory: Memory, wave: Wave
) -> None:
    lanes, rows, strip = lanes_of(memory.x), shape.rows, wave.first_strip + index
    tile = _tile_at(shape, tables, memory, strip, wave.number - 2 * strip, worker)

    # The tile's piece of the edge begins at its last pass. The backward sweep keeps its flows there.
    edge_at = column_at(shape, 2 * tile.stop - 2)
    edge_size = (tile.stop - tile.start + shape.depth - 1) * shape.pairs
    state = memory.states + strip * state_size(rows, lanes)
    live = border = Border(
        state, memory.edge_mantissas + edge_at, memory.edge_exponents + edge_at, shape.odd_at
    )
    if wave.backward and not (tile.holds_an_end or _any_flow(live, rows, edge_size)):
        return
    if problem.want != VALUE and not shape.keeps_terms:
        mantissas = tile.checkpoint + state_size(rows, lanes)
        exponents = reinterpret(mantissas + 2 * shape.window, np.float64)
        saved = Border(tile.checkpoint, mantissas, exponents, shape.window)
        if wave.backward:
            border = saved
        else:
            _copy_border(saved, live, rows, edge_size)

    mode = flush_denormals()
    if not shape.keeps_costs:
        fill_from_panels(problem, shape, tables, memory, tile)
    if not (wave.backward and shape.keeps_terms):
        _sweep_forward(problem, shape, tables, memory, tile, border, wave.backward)
    if wave.backward:
        _sweep_backward(problem, shape, tables, memory, tile, live)
    restore_denormals(mode)


@inline
def _sweep_forward(
    problem: Problem,
    shape: Shape,
    tables: Tables,
    memory: Memory,
    tile: Tile,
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
    problem: Problem, shape: Shape, tables: Tables, memory: Memory, tile: Tile, border: Border
) -> None:
    flows, rows, lanes = border.state, shape.rows, lanes_of(border.state)
    for at in range(rows * lanes, shape.stored_rows * lanes, lanes):  # The last row block's spare rows.
        store(tile.workspace, at, splat(flows, 0.0))
        store(tile.workspace, at + shape.column_size, splat(flows, 0.0))
    for current in range(tile.stop - 1, tile.start - 1, -1):
        if tile.holds_an_end:
            _start_flows(flows, problem, shape, tables, tile.strip, current)
        edge = border.mantissas + (tile.stop - 1 - current) * shape.pairs
        terms = tile.terms + (current - tile.start) * rows * TERMS_PER_ROW * lanes
        weights = weights_of(problem, shape, tile, current)
        backward_pass(flows, rows, edge, border.odd_at, terms, (weights, weights + shape.column_size))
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
def _holds_an_end(shape: Shape, tables: Tables, strip: int, start: int, stop: int) -> bool:
    for member in range(shape.members):
        end = tables.ends + member * layout.END_FIELDS
        if end[layout.END_STRIP] == strip and start <= end[layout.END_PASS] < stop:
            return True
    return False


@inline
def _any_flow(border: Border, rows: int, edge_size: int) -> bool:
    flows, edge, lanes = border.state, border.mantissas, lanes_of(border.state)
    total = splat(flows, 0.0)
    for row in range(rows + 1):
        total += load(flows, row * lanes)
    for at in range(0, edge_size, lanes):
        total += load_first(edge, at, edge_size - at) + load_first(edge, border.odd_at + at, edge_size - at)
    return any_lane(total > 0.0)


@inline
def _read_values(
    state: Span, problem: Problem, shape: Shape, tables: Tables, strip: int, current: int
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
def _start_flows(
    flows: Span, problem: Problem, shape: Shape, tables: Tables, strip: int, current: int
) -> None:
    """Give a flow of 1 to the last cell of each pair that ends in this pass: all its paths end there."""
    for member in range(shape.members):
        end = tables.ends + member * layout.END_FIELDS
        has_paths = math.isfinite(problem.values[tables.pair[member]])
        if end[layout.END_STRIP] == strip and end[layout.END_PASS] == current and has_paths:
            flows[(end[layout.END_ROW] + 1) * lanes_of(flows) + end[layout.END_LANE]] = 1.0
