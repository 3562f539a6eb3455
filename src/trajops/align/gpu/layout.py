"""What a program knows of its tile, and where the tile's data lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from trajops.align.gpu.sweeps import Band, Edge, add_gradient, fill_costs, has_tile

LIVE_DIAGONALS = tl.constexpr(3)
PLANES = tl.constexpr(5)  # Of scratch in the backward pass: costs, weights and three transitions.


class TileSizes(NamedTuple):
    batch: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    channels: tl.tensor
    kept: tl.tensor  # Diagonals of borders.
    width: tl.tensor  # The most tiles that a pair has on a diagonal.


class Tile(NamedTuple):
    pair: tl.tensor
    valid: tl.tensor  # A pair with a length out of range gets NaN.
    band: Band
    top: tl.tensor
    left: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    is_last: tl.tensor


class TileMemory(NamedTuple):
    """What both passes read and write."""

    x: tl.tensor
    y: tl.tensor
    borders: tl.tensor
    scratch: tl.tensor
    totals: tl.tensor  # The pairs' values. Triton's tuples have a `values` of their own.


@triton.jit
def neighbour(
    tile: Tile, down: tl.constexpr, right: tl.constexpr, sizes: TileSizes, kept: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """A tile's place among `kept` diagonals, and whether the pair has it."""
    top, left = tile.top + down * TILE, tile.left + right * TILE
    place = ((top + left) // TILE % kept * sizes.width + top // TILE % sizes.width) * sizes.batch + tile.pair
    return place, has_tile(tile.band, top, left, TILE)


@triton.jit
def cells_at(tile: Tile, sizes: TileSizes, row: tl.tensor) -> tl.tensor:
    """The offset of that row of the tile in a dense [B, N, M]."""
    return (tile.pair * sizes.rows + tile.top + row) * sizes.columns + tile.left


@triton.jit
def path_at(tile: Tile, sizes: TileSizes, row: tl.tensor) -> tl.tensor:
    """The offset in the paths of the anti-diagonal on which that row of the tile begins."""
    return tile.pair * (sizes.rows + sizes.columns - 1) + tile.left + (tile.top + row)


@triton.jit
def last_row_in(ends: tl.tensor, tile: Tile, sizes: TileSizes) -> Edge:
    """The tile's columns in a [B, M]. They exist if the tile holds its pair's last row."""
    return Edge(ends + tile.pair * sizes.columns + tile.left, tile.top + tile.rows > tile.band.last_row)


@triton.jit
def compute_costs(
    tile: Tile, sizes: TileSizes, memory: TileMemory, COST: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Write the tile's costs to the first plane of scratch."""
    x_at, y_at = _frames_at(tile, sizes)
    xs, ys = (memory.x + x_at, tile.rows), (memory.y + y_at, tile.columns)
    fill_costs(memory.scratch, xs, ys, sizes.channels, COST, TILE)
    tl.debug_barrier()  # A lane reads costs that all threads wrote.


@triton.jit
def add_gradients(
    tile: Tile,
    sizes: TileSizes,
    memory: TileMemory,
    x_gradient: tl.tensor,
    y_gradient: tl.tensor,
    COST: tl.constexpr,
    SKIPS: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """From the weights in the second plane of scratch. `SKIPS` is whether a path may leave out a frame."""
    tl.debug_barrier()  # A lane reads weights that all threads wrote.
    x_at, y_at = _frames_at(tile, sizes)
    sides = (memory.x + x_at, tile.rows), (memory.y + y_at, tile.columns)
    gradients = x_gradient + x_at, y_gradient + y_at
    for side in tl.static_range(2):
        add_gradient(
            gradients[side],
            sides[side],
            sides[1 - side],
            sizes.channels,
            weights=memory.scratch + TILE * TILE,
            costs=memory.scratch,
            OWN_STRIDE=1 if side else TILE,
            COST=COST,
            SKIPS=SKIPS,
            TILE=TILE,
            CHANNELS=CHANNELS,
        )


@triton.jit
def is_reached(
    tile: Tile, sizes: TileSizes, adjoints: tl.tensor, ends: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Whether the paths that enter the tile as `adjoints`, or end in it, are probable enough, or NaN."""
    NEGLIGIBLE: tl.constexpr = 2.0**-40 if adjoints.dtype.is_fp32() else 2.0**-80  # Far below rounding.
    if ends is None:
        return tile.is_last | ~(tl.sum(adjoints) <= NEGLIGIBLE)
    else:
        last_row, lane = last_row_in(ends, tile, sizes), tl.arange(0, TILE)
        adjoints += tl.load(last_row.pointer + lane, last_row.exists & (lane < tile.columns), 0)
        return ~(tl.sum(adjoints) <= NEGLIGIBLE)


@triton.jit
def _frames_at(tile: Tile, sizes: TileSizes) -> tl.tuple:
    """The offsets of the tile's first frames in x and in y."""
    return (
        (tile.pair * sizes.rows + tile.top) * sizes.channels,
        (tile.pair * sizes.columns + tile.left) * sizes.channels,
    )
