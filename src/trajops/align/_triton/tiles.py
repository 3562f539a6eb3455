"""The kernel: every pair's tiles on one diagonal of tiles.

No program reads what another writes in the same launch. A tile reads the borders or the flows of two
diagonals beside its own, and writes those of its own. The tiles of a diagonal share no row and no column,
so each is alone with its frames' gradients. Scratch memory belongs to one program.

A tile is swept by `diagonals` or by `lines`, as `PATTERN` says. "plain" is "symmetric1" with no other option.
"""

import triton.language as tl

from trajops._runtime.gpu.jit import kernel
from trajops.align._triton import diagonals, lines
from trajops.align._triton.band import band_of, tiles_on
from trajops.align._triton.layout import PLANES, Memory, Sizes, Tile
from trajops.align._triton.sweeps import Rule


@kernel
def diagonal_of_tiles(
    x: tl.tensor,
    y: tl.tensor,
    x_lengths: tl.tensor,
    y_lengths: tl.tensor,
    borders: tl.tensor,  # [kept, width, batch] of R where a tile meets the next ones.
    scratch: tl.tensor,
    values: tl.tensor,
    ends: tl.tensor,  # With an open end, [B, M]: R in the last row; backward, the chance to end there.
    flows: tl.tensor,  # [LIVE_DIAGONALS, width, batch] of what a tile hands to those before it.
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
    penalty: tl.float64,
    beginning: tl.float64,
    COST: tl.constexpr,
    SOFT: tl.constexpr,
    PATTERN: tl.constexpr,
    WANT: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
    maxnreg: tl.constexpr,  # An option of NVIDIA's compiler. As a parameter, AMD's takes it too.
) -> None:
    sizes = Sizes(batch, rows, columns, channels, kept, width)
    smoothing = tl.full((), per_bit, tl.float64), tl.full((), bits_per_unit, tl.float64)
    rule = Rule(tl.full((), penalty, tl.float64), tl.full((), beginning, tl.float64))
    BY_LINES: tl.constexpr = PATTERN == "asymmetric" or PATTERN == "monotonic"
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
                (lines.forward if BY_LINES else diagonals.forward)(
                    tile, sizes, memory, smoothing, rule, ends, None, COST, SOFT, PATTERN, TILE
                )
            else:
                (lines.backward if BY_LINES else diagonals.backward)(
                    tile,
                    sizes,
                    memory,
                    smoothing,
                    rule=rule,
                    ends=ends,
                    flows=flows,
                    x_result=x_result,
                    y_result=y_result,
                    COST=COST,
                    SOFT=SOFT,
                    PATTERN=PATTERN,
                    WANT=WANT,
                    TILE=TILE,
                    CHANNELS=CHANNELS,
                )
            tl.debug_barrier()  # The next tile overwrites the scratch, which other threads may still read.
        item += tl.num_programs(0)
