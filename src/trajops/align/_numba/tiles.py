"""One tile, on the way out and on the way back.

The way back needs each cell's three terms. A small group keeps them all. A large one keeps only a checkpoint
for each tile, the state and the piece of the edge that enter it, and computes the tile again from there; with
panels it may keep the costs too. A tile that no path reaches is skipped.
"""

import math
from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.powers import exponent_unit
from trajops._runtime.cpu.span import Span, lanes_of, load, load_beside, load_first, reinterpret, splat, store
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import any_lane
from trajops.align._numba import layout
from trajops.align._numba.cells import (
    TERMS_PER_ROW,
    backward_pass,
    forbidden_exponent,
    hard_pass,
    offsets_of,
    soft_pass,
    state_size,
)
from trajops.align._numba.costs import costs_of, fill_from_panels, use_weights, weights_of
from trajops.align._numba.layout import Memory, Problem, Shape, Tables, Tile, column_at
from trajops.align._numba.working import front_size

_LN2 = math.log(2)


class _Border(NamedTuple):
    """What enters a tile from the left and from above."""

    state: Span
    mantissas: Span
    exponents: Span
    odd_at: int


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
    return Tile(strip, start, stop, workspace, checkpoint, costs)


@routine
def keep_costs(
    index: int, worker: int, problem: Problem, shape: Shape, tables: Tables, memory: Memory
) -> None:
    """Those of the tile with this checkpoint. No tile's costs wait for another's."""
    strip, record = 0, tables.strips
    while strip + 1 < shape.strips and record[layout.STRIP_FIELDS + layout.CHECKPOINT] <= index:
        strip, record = strip + 1, record + layout.STRIP_FIELDS
    number = index - record[layout.CHECKPOINT] + record[layout.START] // shape.tile_passes
    mode = flush_denormals()
    fill_from_panels(problem, shape, tables, memory, _tile_at(shape, tables, memory, strip, number, worker))
    restore_denormals(mode)


@routine
def sweep_tile(
    index: int,
    worker: int,
    problem: Problem,
    shape: Shape,
    tables: Tables,
    memory: Memory,
    first_strip: int,
    wave: int,
    back: bool,
) -> None:
    """Tile k of strip s is in wave 2s + k. The tiles of a wave share no column."""
    lanes, rows = lanes_of(memory.x), shape.rows
    tile = _tile_at(shape, tables, memory, first_strip + index, wave - 2 * (first_strip + index), worker)
    strip, start, stop, workspace, checkpoint, _ = tile
    ending = _holds_an_end(shape, tables, strip, start, stop)

    # The tile's piece of the edge begins at its last pass. The way back keeps its flows in this memory.
    edge_at, edge_size = column_at(shape, 2 * stop - 2), (stop - start + shape.depth - 1) * shape.pairs
    state = memory.states + strip * state_size(rows, lanes)
    live = border = _Border(
        state, memory.edge_mantissas + edge_at, memory.edge_exponents + edge_at, shape.odd_at
    )
    if back and not (ending or _any_flow(live, rows, edge_size)):
        return
    terms = checkpoint if shape.keeps_terms else workspace + front_size(shape, lanes)
    if problem.want != layout.VALUE and not shape.keeps_terms:
        mantissas = checkpoint + state_size(rows, lanes)
        saved = _Border(
            checkpoint, mantissas, reinterpret(mantissas + 2 * shape.window, np.float64), shape.window
        )
        if back:
            border = saved
        else:
            _copy_border(saved, live, rows, edge_size)

    mode = flush_denormals()
    if shape.in_panels and not shape.keeps_costs:
        fill_from_panels(problem, shape, tables, memory, tile)
    if not (back and shape.keeps_terms):
        _sweep_out(problem, shape, tables, memory, tile, border, terms, back, ending)
    if back:
        _sweep_back(problem, shape, tables, memory, tile, live, terms, ending)
    restore_denormals(mode)


@inline
def _sweep_out(
    problem: Problem,
    shape: Shape,
    tables: Tables,
    memory: Memory,
    tile: Tile,
    border: _Border,
    terms: Span,
    again: bool,
    ending: bool,
) -> None:
    state, mantissas, exponents, odd_at = border
    rows, scale = shape.rows, -1 / (_LN2 * problem.gamma)
    for current in range(tile.start, tile.stop):
        even_costs = costs_of(problem, shape, tables, memory, tile, current)
        costs = even_costs, even_costs + shape.column_size
        at = (tile.stop - 1 - current) * shape.pairs
        record = again or shape.keeps_terms
        if problem.gamma == 0 and record:
            hard_pass(state, rows, exponents + at, odd_at, costs, terms, True)
        elif problem.gamma == 0:
            hard_pass(state, rows, exponents + at, odd_at, costs, terms, False)
        else:
            soft_pass(state, rows, mantissas + at, exponents + at, odd_at, costs, scale, terms, record)
        terms += rows * TERMS_PER_ROW * lanes_of(state)
        if ending and not again:
            _read_values(state, problem, shape, tables, tile.strip, current)


@inline
def _sweep_back(
    problem: Problem,
    shape: Shape,
    tables: Tables,
    memory: Memory,
    tile: Tile,
    border: _Border,
    terms: Span,
    ending: bool,
) -> None:
    flows, rows, lanes = border.state, shape.rows, lanes_of(terms)
    for at in range(rows * lanes, shape.stored_rows * lanes, lanes):  # The last row block's spare rows.
        store(tile.workspace, at, splat(flows, 0.0))
        store(tile.workspace, at + shape.column_size, splat(flows, 0.0))
    for current in range(tile.stop - 1, tile.start - 1, -1):
        if ending:
            _start_flows(flows, problem, shape, tables, tile.strip, current)
        edge = border.mantissas + (tile.stop - 1 - current) * shape.pairs
        own_terms = terms + (current - tile.start) * rows * TERMS_PER_ROW * lanes
        weights = weights_of(problem, shape, tile, current)
        backward_pass(flows, rows, edge, border.odd_at, own_terms, (weights, weights + shape.column_size))
        use_weights(problem, shape, tables, memory, tile, current)


@inline
def _copy_border(target: _Border, source: _Border, rows: int, edge_size: int) -> None:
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
def _any_flow(border: _Border, rows: int, edge_size: int) -> bool:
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
    """The values of the pairs that end in this pass, but for those that are NaN already."""
    for member in range(shape.members):
        end, pair = tables.ends + member * layout.END_FIELDS, tables.pair[member]
        if end[layout.END_STRIP] != strip or end[layout.END_PASS] != current or problem.values[pair] != 0:
            continue
        at = 2 * (end[layout.END_ROW] + 1) * lanes_of(state) + end[layout.END_LANE]
        exponent = offsets_of(state, shape.rows)[end[layout.END_LANE]] + state[at + lanes_of(state)]
        if problem.gamma == 0:
            problem.values[pair] = 0 - exponent if math.isfinite(exponent) else math.inf
        elif forbidden_exponent(state) / 2 < exponent < math.inf:
            log_z = exponent / exponent_unit(state) * _LN2 + math.log(np.float64(state[at]))
            problem.values[pair] = 0 - problem.gamma * log_z
        else:
            problem.values[pair] = math.inf


@inline
def _start_flows(
    flows: Span, problem: Problem, shape: Shape, tables: Tables, strip: int, current: int
) -> None:
    """All paths pass a pair's last cell."""
    for member in range(shape.members):
        end = tables.ends + member * layout.END_FIELDS
        has_paths = math.isfinite(problem.values[tables.pair[member]])
        if end[layout.END_STRIP] == strip and end[layout.END_PASS] == current and has_paths:
            flows[(end[layout.END_ROW] + 1) * lanes_of(flows) + end[layout.END_LANE]] = 1.0
