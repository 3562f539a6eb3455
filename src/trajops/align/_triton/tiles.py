"""The kernel: every pair's tiles on one diagonal of tiles.

No program reads what another writes in the same launch. A tile reads the borders or the flows of two
diagonals beside its own, and writes those of its own. The tiles of a diagonal share no row and no column,
so each is alone with its frames' gradients. Scratch memory belongs to one program.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trajops._runtime.gpu.jit import kernel
from trajops.align._triton.band import Band, band_of, columns_in, has_tile, tiles_on
from trajops.align._triton.costs import add_gradient, fill_costs
from trajops.align._triton.sweeps import INF, Cells, Edge, Entering, sweep_backward, sweep_forward

LIVE_DIAGONALS = tl.constexpr(3)
PLANES = tl.constexpr(5)  # Of scratch in the backward pass: costs, weights and three shares.


class Sizes(NamedTuple):
    batch: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    channels: tl.tensor
    kept: tl.tensor  # Diagonals of borders.
    width: tl.tensor  # The most tiles that a pair has on a diagonal.


class Tile(NamedTuple):
    pair: tl.tensor
    valid: tl.tensor  # A pair with a length out of range starts from NaN.
    band: Band
    top: tl.tensor
    left: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    is_last: tl.tensor


class Memory(NamedTuple):
    """What both passes read and write."""

    x: tl.tensor
    y: tl.tensor
    borders: tl.tensor
    scratch: tl.tensor
    totals: tl.tensor  # The pairs' values. Triton's tuples have a `values` of their own.


@kernel
def diagonal_of_tiles(
    x: tl.tensor,
    y: tl.tensor,
    x_lengths: tl.tensor,
    y_lengths: tl.tensor,
    borders: tl.tensor,  # [kept, width, batch] of R in a tile's last row, then in its last column.
    scratch: tl.tensor,
    values: tl.tensor,
    flows: tl.tensor,  # [LIVE_DIAGONALS, width, batch] of what leaves by a tile's corner, top and left side.
    x_result: tl.tensor,
    y_result: tl.tensor,
    batch: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    channels: tl.int64,
    kept: tl.int64,
    width: tl.int64,
    band_width: tl.int64,
    diagonal: tl.int64,
    tiles: tl.int64,
    per_bit: tl.float64,
    bits_per_unit: tl.float64,
    COST: tl.constexpr,
    SOFT: tl.constexpr,
    WANT: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
    maxnreg: tl.constexpr,  # An option of NVIDIA's compiler. As a parameter, AMD's takes it too.
) -> None:
    sizes = Sizes(batch, rows, columns, channels, kept, width)
    smoothing = tl.full((), per_bit, tl.float64), tl.full((), bits_per_unit, tl.float64)
    item = tl.program_id(0).to(tl.int64)
    scratch += item * ((1 if WANT == "value" else PLANES) * TILE * TILE)
    memory = Memory(x, x if y is None else y, borders, scratch, values)
    while item < tiles:
        pair = item % batch
        n, m = tl.load(x_lengths + pair), tl.load(y_lengths + pair)
        valid = (n >= 1) & (n <= rows) & (m >= 1) & (m <= columns)
        n, m = tl.minimum(tl.maximum(n, 1), rows), tl.minimum(tl.maximum(m, 1), columns)
        band = band_of(n, m, band_width)
        first_row, last_row = tiles_on(band, diagonal, TILE)
        tile_row = first_row + item // batch
        if tile_row <= last_row:
            top, left = tile_row * TILE, (diagonal - tile_row) * TILE
            extent = tl.minimum(n - top, TILE).to(tl.int32), tl.minimum(m - left, TILE).to(tl.int32)
            is_last = (n - top <= TILE) & (m - left <= TILE)
            tile = Tile(pair, valid, band, top, left, extent[0], extent[1], is_last)
            if WANT == "value":
                _forward(tile, sizes, memory, smoothing, shares=None, COST=COST, SOFT=SOFT, TILE=TILE)
            else:
                _backward(
                    tile,
                    sizes,
                    memory,
                    smoothing,
                    flows=flows,
                    x_result=x_result,
                    y_result=y_result,
                    COST=COST,
                    SOFT=SOFT,
                    WANT=WANT,
                    TILE=TILE,
                    CHANNELS=CHANNELS,
                )
            tl.debug_barrier()  # The next tile overwrites the scratch, which other threads may still read.
        item += tl.num_programs(0)


@triton.jit
def _neighbour(
    tile: Tile, down: tl.constexpr, right: tl.constexpr, sizes: Sizes, kept: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """A tile's place among `kept` diagonals, and whether the pair has it."""
    top, left = tile.top + down * TILE, tile.left + right * TILE
    place = ((top + left) // TILE % kept * sizes.width + top // TILE % sizes.width) * sizes.batch + tile.pair
    return place, has_tile(tile.band, top, left, TILE)


@triton.jit
def _frames_at(tile: Tile, sizes: Sizes) -> tl.tuple:
    """The offsets of the tile's first frames in x and in y."""
    return (
        (tile.pair * sizes.rows + tile.top) * sizes.channels,
        (tile.pair * sizes.columns + tile.left) * sizes.channels,
    )


@triton.jit
def _rows_at(tile: Tile, sizes: Sizes, TILE: tl.constexpr) -> tl.tensor:
    """The offsets of the tile's rows in a dense [B, N, M]."""
    return (tile.pair * sizes.rows + tile.top + tl.arange(0, TILE)) * sizes.columns + tile.left


@triton.jit
def _forward(
    tile: Tile,
    sizes: Sizes,
    memory: Memory,
    smoothing: tl.tuple,
    shares: tl.tensor,
    COST: tl.constexpr,
    SOFT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """R in the tile's last column. It writes the tile's borders, or else its `shares`."""
    x, y, borders, scratch, values = memory.x, memory.y, memory.borders, memory.scratch, memory.totals
    lane = tl.arange(0, TILE)
    if COST == "given":
        costs = x + _rows_at(tile, sizes, TILE)
    else:
        x_at, y_at = _frames_at(tile, sizes)
        fill_costs(scratch, (x + x_at, tile.rows), (y + y_at, tile.columns), sizes.channels, COST, TILE)
        tl.debug_barrier()  # A lane reads a row of costs, which all threads wrote.
        costs = scratch + lane * TILE

    before, has_before = _neighbour(tile, -1, -1, sizes, sizes.kept, TILE)
    above, has_above = _neighbour(tile, -1, 0, sizes, sizes.kept, TILE)
    beside, has_beside = _neighbour(tile, 0, -1, sizes, sizes.kept, TILE)
    origin = tl.where(tile.top + tile.left > 0, INF, tl.where(tile.valid, 0, float("nan"))).to(tl.float64)
    corner = tl.load(borders + before * 2 * TILE + (TILE - 1), has_before, origin)
    left = tl.load(borders + (beside * 2 + 1) * TILE + lane, has_beside, INF)
    own = borders + _neighbour(tile, 0, 0, sizes, sizes.kept, TILE)[0] * 2 * TILE
    first, end = columns_in(tile.band, tile.top + lane, tile.left, tile.columns)
    entering = Entering(corner, Edge(borders + above * 2 * TILE, has_above), left)
    cells = Cells(costs, first, end, tile.rows, tile.columns)
    right = sweep_forward(entering, cells, Edge(own, ~tile.is_last), shares, smoothing, SOFT=SOFT, TILE=TILE)
    if shares is None:
        tl.store(own + TILE + lane, right, ~tile.is_last)
    tl.store(values + tl.broadcast_to(tile.pair, (TILE,)), right, tile.is_last & (lane == tile.rows - 1))
    return right


@triton.jit
def _backward(
    tile: Tile,
    sizes: Sizes,
    memory: Memory,
    smoothing: tl.tuple,
    flows: tl.tensor,
    x_result: tl.tensor,
    y_result: tl.tensor,
    COST: tl.constexpr,
    SOFT: tl.constexpr,
    WANT: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    x, y, scratch = memory.x, memory.y, memory.scratch
    FLOAT: tl.constexpr = x.dtype.element_ty
    NEGLIGIBLE: tl.constexpr = 2.0**-40 if FLOAT.is_fp32() else 2.0**-80  # A share far below rounding.
    STRIDE: tl.constexpr = 2 * TILE + 1
    lane = tl.arange(0, TILE)
    after, has_after = _neighbour(tile, 1, 1, sizes, LIVE_DIAGONALS, TILE)
    below, has_below = _neighbour(tile, 1, 0, sizes, LIVE_DIAGONALS, TILE)
    beside, has_beside = _neighbour(tile, 0, 1, sizes, LIVE_DIAGONALS, TILE)
    own = flows + _neighbour(tile, 0, 0, sizes, LIVE_DIAGONALS, TILE)[0] * STRIDE + 1
    hands_on = tile.top + tile.left > 0
    bottom = flows + below * STRIDE + 1
    right = tl.load(flows + beside * STRIDE + (1 + TILE) + lane, has_beside, 0)
    right += tl.where(lane == TILE - 1, tl.load(flows + after * STRIDE, has_after, 0), 0)
    entering = right + tl.load(bottom + lane, has_below & (lane < tile.columns), 0)

    weights, shares = scratch + TILE * TILE, scratch + 2 * TILE * TILE
    reached = tile.is_last | ~(tl.sum(entering) <= NEGLIGIBLE)
    if reached:
        totals = _forward(tile, sizes, memory, smoothing, shares=shares, COST=COST, SOFT=SOFT, TILE=TILE)
        if tile.is_last:  # All paths end here, if there are any.
            whole = tl.where(totals == INF, 0, tl.where(totals < INF, 1, float("nan")))
            right = tl.where(lane == tile.rows - 1, whole, 0).to(FLOAT)
            reached = ~(tl.sum(right) == 0)

    left = tl.full((TILE,), 0, FLOAT)
    if reached:
        tl.debug_barrier()  # Nothing promises that the thread that wrote a share is the one that reads it.
        row_numbers = None
        if WANT == "path":
            row_numbers = tile.top + lane
            targets = x_result + tile.pair * (sizes.rows + sizes.columns - 1) + tile.left + row_numbers
        elif WANT == "alignment":
            targets = x_result + _rows_at(tile, sizes, TILE)
        else:
            targets = weights + lane * TILE
        left = sweep_backward(
            bottom=Edge(bottom, has_below),
            right=right,
            top=Edge(own, hands_on),
            shares=shares,
            extent=(tile.rows, tile.columns),
            weights=targets,
            row_numbers=row_numbers,
            TILE=TILE,
        )
        if WANT == "gradient":
            tl.debug_barrier()  # y's gradient reads the weights by columns, which all lanes wrote.
            x_at, y_at = _frames_at(tile, sizes)
            xs, ys = (x + x_at, tile.rows), (y + y_at, tile.columns)
            add_gradient(
                x_result + x_at,
                xs,
                ys,
                sizes.channels,
                weights=weights,
                costs=scratch,
                OWN_STRIDE=TILE,
                COST=COST,
                TILE=TILE,
                CHANNELS=CHANNELS,
            )
            add_gradient(
                y_result + y_at,
                ys,
                xs,
                sizes.channels,
                weights=weights,
                costs=scratch,
                OWN_STRIDE=1,
                COST=COST,
                TILE=TILE,
                CHANNELS=CHANNELS,
            )
    else:
        tl.store(own - 1, 0, hands_on)
        tl.store(own + lane, left, hands_on)
    tl.store(own + TILE + lane, left, hands_on)
