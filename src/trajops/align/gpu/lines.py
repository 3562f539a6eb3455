"""Both passes over a tile for the patterns in which no cell depends on its own *line*.

A line is a row for "asymmetric" steps and a column for "monotonic" ones. Each step computes a whole line, and
a lane takes from the line before: one lane back (the diagonal), its own lane, or for "asymmetric" two back.

A tile's border is R in its last line, then for each line in its last lane, then in the lane before that. Its
adjoints go to the line before its first, then from each line to the lane before its first, then the one
before.

A NaN would not reach the last cell by these steps. So a tile that meets one, or whose neighbour did, gives
NaN for its whole last line.
"""

import triton
import triton.language as tl

from trajops.align.gpu.layout import (
    LIVE_DIAGONALS,
    Tile,
    TileMemory,
    TileSizes,
    add_gradients,
    cells_at,
    compute_costs,
    is_reached,
    last_row_in,
    neighbour,
    path_at,
)
from trajops.align.gpu.sweeps import INF, Band, Edge, Rule, cell_value, columns_in, transitions_of


@triton.jit
def forward(
    tile: Tile,
    sizes: TileSizes,
    memory: TileMemory,
    smoothing: tl.tuple,
    rule: Rule,
    ends: tl.tensor,
    transitions: tl.tensor,
    COST: tl.constexpr,
    SOFT: tl.constexpr,
    PATTERN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """R in the tile's last line. It writes the tile's border, or else its `transitions`."""
    BY_ROWS: tl.constexpr = PATTERN == "asymmetric"
    lane, band = tl.arange(0, TILE), tile.band
    lines, lanes = _oriented(tile.rows, tile.columns, BY_ROWS)
    first_line, first_lane = _oriented(tile.top, tile.left, BY_ROWS)
    last_line, last_lane = _oriented(band.last_row, band.last_column, BY_ROWS)
    first, end = columns_in(Band(last_lane, last_line, band.reach), first_lane + lane, first_line, lines)
    if COST == "given":
        costs, row_stride = memory.x + cells_at(tile, sizes, 0), sizes.columns
    else:
        compute_costs(tile, sizes, memory, COST, TILE)
        costs, row_stride = memory.scratch, TILE
    line_stride, lane_stride = _oriented(row_stride, 1, BY_ROWS)
    costs += lane * lane_stride

    own, before, beside, corner = _around(memory.borders, tile, sizes, sizes.kept, -1, BY_ROWS, TILE)
    line = tl.load(before.pointer + lane, before.exists, INF)
    near = tl.load(corner.pointer + (TILE - 1), corner.exists, INF)
    far = tl.load(corner.pointer + (TILE - 2), corner.exists, INF)
    together = line + near + tl.load(beside.pointer, beside.exists, INF)
    is_nan = ~tile.valid | (together != together)
    sides = own + TILE + (TILE - 1 - lane) * TILE
    is_side = (lane >= TILE - 1 - BY_ROWS) & ~tile.is_last

    step, next_cost = tl.full((), 0, tl.int32), tl.load(costs, (first <= 0) & (end > 0), INF)
    while step < lines:
        diagonal = _shifted(line, near, -1, TILE)
        skip = _shifted(diagonal, far, -1, TILE) + rule.penalty if BY_ROWS else None
        cost, next_step = next_cost, step + 1
        next_cost = tl.load(costs + next_step * line_stride, (next_step >= first) & (next_step < end), INF)
        near = tl.load(beside.pointer + TILE + step, beside.exists, INF)
        if BY_ROWS:
            far = tl.load(beside.pointer + 2 * TILE + step, beside.exists, INF)

        row, column = _oriented(step, lane, BY_ROWS)
        beginning = tl.where(tile.left + column == 0, 0, rule.beginning)
        diagonal = tl.where(tile.top + row == 0, beginning, diagonal)
        options = diagonal, line + rule.penalty
        line, parts = cell_value(
            cost, (options[0], options[1], skip) if BY_ROWS else options, smoothing, SOFT
        )
        is_nan |= ~(cost > -INF)
        if transitions is None:
            tl.store(sides + step, line, is_side)
        else:
            parts = transitions_of(parts, SOFT)
            for move in tl.static_range(len(parts)):
                tl.store(transitions + (move * TILE + step) * TILE + lane, parts[move])
        if ends is not None:
            last_row = last_row_in(ends, tile, sizes)
            at_end = last_row.exists & (row == tile.rows - 1) & (lane < lanes)
            tl.store(last_row.pointer + tl.broadcast_to(column, (TILE,)), line, at_end)
        step = next_step

    line = tl.where(tl.max(is_nan.to(tl.int32)) > 0, float("nan"), line)
    if transitions is None:
        tl.store(own + lane, line, ~tile.is_last)
    tl.store(memory.totals + tl.broadcast_to(tile.pair, (TILE,)), line, tile.is_last & (lane == lanes - 1))
    return line


@triton.jit
def backward(
    tile: Tile,
    sizes: TileSizes,
    memory: TileMemory,
    smoothing: tl.tuple,
    rule: Rule,
    ends: tl.tensor,
    adjoints: tl.tensor,
    x_result: tl.tensor,
    y_result: tl.tensor,
    COST: tl.constexpr,
    SOFT: tl.constexpr,
    PATTERN: tl.constexpr,
    MODE: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    FLOAT: tl.constexpr = memory.x.dtype.element_ty
    BY_ROWS: tl.constexpr = PATTERN == "asymmetric"
    lane, zeros = tl.arange(0, TILE), tl.full((TILE,), 0, FLOAT)
    lines, lanes = _oriented(tile.rows, tile.columns, BY_ROWS)
    own, after, beside, corner = _around(adjoints, tile, sizes, LIVE_DIAGONALS, 1, BY_ROWS, TILE)
    hands_on = tile.top + tile.left > 0

    # What a side's first line sends is for the tile at its corner.
    adjoint = tl.load(after.pointer + lane, after.exists, 0)
    from_corner = corner.exists & (lane >= TILE - 1 - BY_ROWS)
    adjoint += tl.load(corner.pointer + TILE + (TILE - 1 - lane) * TILE, from_corner, 0)
    entering = adjoint
    for side in tl.static_range(1, 2 + BY_ROWS):
        entering += tl.load(
            beside.pointer + side * TILE + lane, beside.exists & (lane > 0) & (lane < lines), 0
        )

    transitions = memory.scratch + 2 * TILE * TILE
    if is_reached(tile, sizes, entering, ends, TILE):
        totals = forward(tile, sizes, memory, smoothing, rule, None, transitions, COST, SOFT, PATTERN, TILE)
        if ends is None:  # All paths end in the last cell, if there are any.
            adjoint = tl.where(tile.is_last & (lane == lanes - 1) & (totals < INF), 1, adjoint)
        tl.debug_barrier()  # Nothing promises that the thread that wrote a value is the one that reads it.

        # A step loads what the next one needs, so the first only loads.
        step, by_diagonal, by_own, by_skip, ending = lines, zeros, zeros + 1, zeros, zeros
        near, far = tl.full((), 0, FLOAT), tl.full((), 0, FLOAT)
        while step >= 0:
            adjoint += ending
            inside = step < lines
            row, column = _oriented(step, lane, BY_ROWS)
            if MODE == "path":
                on_path = inside & (lane < lanes) & (adjoint > 0)
                tl.store(x_result + path_at(tile, sizes, row) + column, tile.top + row, on_path)
            elif MODE == "gradient":
                tl.store(memory.scratch + (TILE + row) * TILE + column, adjoint, inside)
            else:
                tl.store(x_result + cells_at(tile, sizes, row) + column, adjoint, inside & (lane < lanes))
            sides, is_side = own + step + tl.full((TILE,), TILE, tl.int32), inside & hands_on & (lane == 0)
            back = adjoint * by_diagonal
            if BY_ROWS:
                skipping = adjoint * by_skip
                tl.store(sides + TILE, skipping, is_side)
                back += _shifted(skipping, far, 1, TILE)
            tl.store(sides, back, is_side)
            adjoint = adjoint * by_own + _shifted(back, near, 1, TILE)

            step -= 1
            at, more = transitions + step * TILE + lane, step >= 0
            by_diagonal, by_own = tl.load(at, more, 0), tl.load(at + TILE * TILE, more, 0)
            near = tl.load(beside.pointer + TILE + step, beside.exists & (step > 0), 0)
            if BY_ROWS:
                by_skip = tl.load(at + 2 * TILE * TILE, more, 0)
                far = tl.load(beside.pointer + 2 * TILE + step, beside.exists & (step > 0), 0)
            if ends is not None:
                row, column = _oriented(step, lane, BY_ROWS)
                last_row = last_row_in(ends, tile, sizes)
                at_end = more & last_row.exists & (row == tile.rows - 1) & (lane < lanes)
                ending = tl.load(last_row.pointer + tl.broadcast_to(column, (TILE,)), at_end, 0)
        tl.store(own + lane, adjoint, hands_on)
        if MODE == "gradient":
            add_gradients(tile, sizes, memory, x_result, y_result, COST, True, TILE, CHANNELS)
    else:
        for part in tl.static_range(2 + BY_ROWS):
            tl.store(own + part * TILE + lane, zeros, hands_on)


@triton.jit
def _oriented(of_rows: tl.tensor, of_columns: tl.tensor, BY_ROWS: tl.constexpr) -> tl.tuple:
    """Turn a (row, column) pair into (line, lane), or back."""
    return (of_rows, of_columns) if BY_ROWS else (of_columns, of_rows)


@triton.jit
def _around(
    buffer: tl.tensor,
    tile: Tile,
    sizes: TileSizes,
    kept: tl.tensor,
    WAY: tl.constexpr,
    BY_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """In `buffer`: the tile, and those that lie `WAY` from it along the lines, along the lanes, and both."""
    STRIDE: tl.constexpr = (2 + BY_ROWS) * TILE
    own, _ = neighbour(tile, 0, 0, sizes, kept, TILE)
    vertical, has_vertical = neighbour(tile, WAY, 0, sizes, kept, TILE)
    level, has_level = neighbour(tile, 0, WAY, sizes, kept, TILE)
    corner, has_corner = neighbour(tile, WAY, WAY, sizes, kept, TILE)
    along_lines, along_lanes = _oriented(
        Edge(buffer + vertical * STRIDE, has_vertical), Edge(buffer + level * STRIDE, has_level), BY_ROWS
    )
    return buffer + own * STRIDE, along_lines, along_lanes, Edge(buffer + corner * STRIDE, has_corner)


@triton.jit
def _shifted(line: tl.tensor, outside: tl.tensor, WAY: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """For each lane, the value of the one that lies `WAY` from it."""
    source = tl.arange(0, TILE) + WAY
    return tl.where((source >= 0) & (source < TILE), tl.gather(line, source & (TILE - 1), 0), outside)
