"""Both passes over a tile for the symmetric patterns, which are swept by anti-diagonals.

A tile's border is R in its last row, then in its last column. Its adjoints are those that leave by its
corner, its top and its left side.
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
from trajops.align.gpu.sweeps import (
    INF,
    Cells,
    Edge,
    Entering,
    Rule,
    columns_in,
    sweep_backward,
    sweep_forward,
)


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
    """R in the tile's last column. It writes the tile's borders, or else its `transitions`."""
    borders, lane = memory.borders, tl.arange(0, TILE)
    if COST == "given":
        costs = memory.x + cells_at(tile, sizes, lane)
    else:
        compute_costs(tile, sizes, memory, COST, TILE)
        costs = memory.scratch + lane * TILE

    before, has_before = neighbour(tile, -1, -1, sizes, sizes.kept, TILE)
    above, has_above = neighbour(tile, -1, 0, sizes, sizes.kept, TILE)
    beside, has_beside = neighbour(tile, 0, -1, sizes, sizes.kept, TILE)
    origin = tl.where(tile.top + tile.left > 0, INF, tl.where(tile.valid, 0, float("nan"))).to(tl.float64)
    if PATTERN != "plain":
        origin = tl.where((tile.top == 0) & (tile.left > 0), rule.beginning, origin)
    corner = tl.load(borders + before * 2 * TILE + (TILE - 1), has_before, origin)
    left = tl.load(borders + (beside * 2 + 1) * TILE + lane, has_beside, INF)
    own = borders + neighbour(tile, 0, 0, sizes, sizes.kept, TILE)[0] * 2 * TILE
    first, end = columns_in(tile.band, tile.top + lane, tile.left, tile.columns)
    right = sweep_forward(
        entering=Entering(corner, Edge(borders + above * 2 * TILE, has_above), left),
        cells=Cells(costs, first, end, tile.rows, tile.columns),
        bottom=Edge(own, ~tile.is_last),
        ends=None if ends is None else last_row_in(ends, tile, sizes),
        transitions=transitions,
        smoothing=smoothing,
        rule=rule,
        begins=tile.top + lane == 0,
        SOFT=SOFT,
        PATTERN=PATTERN,
        TILE=TILE,
    )
    if transitions is None:
        tl.store(own + TILE + lane, right, ~tile.is_last)
    at_end = tile.is_last & (lane == tile.rows - 1)
    tl.store(memory.totals + tl.broadcast_to(tile.pair, (TILE,)), right, at_end)
    return right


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
    STRIDE: tl.constexpr = 2 * TILE + 1
    lane = tl.arange(0, TILE)
    after, has_after = neighbour(tile, 1, 1, sizes, LIVE_DIAGONALS, TILE)
    below, has_below = neighbour(tile, 1, 0, sizes, LIVE_DIAGONALS, TILE)
    beside, has_beside = neighbour(tile, 0, 1, sizes, LIVE_DIAGONALS, TILE)
    own = adjoints + neighbour(tile, 0, 0, sizes, LIVE_DIAGONALS, TILE)[0] * STRIDE + 1
    hands_on = tile.top + tile.left > 0
    bottom = adjoints + below * STRIDE + 1
    right = tl.load(adjoints + beside * STRIDE + (1 + TILE) + lane, has_beside, 0)
    right += tl.where(lane == TILE - 1, tl.load(adjoints + after * STRIDE, has_after, 0), 0)
    entering = right + tl.load(bottom + lane, has_below & (lane < tile.columns), 0)
    reached = is_reached(tile, sizes, entering, ends, TILE)

    transitions = memory.scratch + 2 * TILE * TILE
    if reached:
        totals = forward(tile, sizes, memory, smoothing, rule, None, transitions, COST, SOFT, PATTERN, TILE)
        if ends is None and tile.is_last:  # All paths end here, if there are any.
            whole = tl.where(totals == INF, 0, tl.where(totals < INF, 1, float("nan")))
            right = tl.where(lane == tile.rows - 1, whole, 0).to(FLOAT)
            reached = ~(tl.sum(right) == 0)

    left = tl.full((TILE,), 0, FLOAT)
    if reached:
        tl.debug_barrier()  # Nothing promises that the thread that wrote a value is the one that reads it.
        row_numbers, doubles = None, None
        if MODE == "path":
            targets, row_numbers = x_result + path_at(tile, sizes, lane), tile.top + lane
        elif MODE == "gradient":
            targets = memory.scratch + TILE * TILE + lane * TILE
        else:
            targets = x_result + cells_at(tile, sizes, lane)
        if PATTERN == "symmetric2" and MODE != "alignment":
            doubles = tile.top + lane > 0
        left = sweep_backward(
            bottom=Edge(bottom, has_below),
            ends=None if ends is None else last_row_in(ends, tile, sizes),
            right=right,
            top=Edge(own, hands_on),
            transitions=transitions,
            extent=(tile.rows, tile.columns),
            weights=targets,
            doubles=doubles,
            row_numbers=row_numbers,
            TILE=TILE,
        )
        if MODE == "gradient":
            add_gradients(tile, sizes, memory, x_result, y_result, COST, PATTERN != "plain", TILE, CHANNELS)
    else:
        tl.store(own - 1, 0, hands_on)
        tl.store(own + lane, left, hands_on)
    tl.store(own + TILE + lane, left, hands_on)
