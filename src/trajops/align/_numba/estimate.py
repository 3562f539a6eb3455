"""A model of the time and the memory that a group takes in a layout.

The nanoseconds are a least-squares fit to 19,000 runs of random sizes and layouts on Zen 5, good to 16%. Only
their proportions matter: for nine sizes in ten there, the layout that it preferred was within 7% of the best.
"""

import math
from typing import NamedTuple

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops.align._numba.cells import TERMS_PER_ROW
from trajops.align._numba.layout import ROW_BLOCK
from trajops.align._numba.working import strips_of

_MOST_CHECKPOINT_BYTES = 192 << 20  # Unless every layout needs more.
_LONGEST_TILE = 1024
_CACHE_BYTES = 1 << 20  # What outgrows the second cache is slower to reach.


class Work(NamedTuple):
    channels: int  # 0 for given costs.
    lanes: int
    band: int
    back: bool


class Choice(NamedTuple):
    """See `layout.Geometry`."""

    depth: int
    most_rows: int
    in_panels: int
    keep: int


class Estimate(NamedTuple):
    nanoseconds: float
    unordered: float  # Those of them in which any number of threads can share.
    side_by_side: float  # The threads that the rest keeps busy.
    tile_passes: int
    passes: float  # Of a strip.
    size: float  # The bytes of checkpoints and of kept costs or terms, but not of the series.


@routine
def estimate(work: Work, all_rows: int, columns: int, choice: Choice) -> Estimate:
    depth, most_rows, in_panels, keep = choice
    strips, rows = strips_of(all_rows, depth, most_rows, in_panels)
    slope = columns / all_rows
    steep = max(slope, 1.0)
    on_diagonal = (depth * rows * slope + 2 * depth) / 2
    passes = min(columns / 2 + depth, on_diagonal + work.band * steep + 1)
    tile_passes, size = _tiles(work, strips, rows, passes, depth)
    spill = 0.0
    if keep:
        kept = strips * (passes + tile_passes) * rows * (2 if in_panels else TERMS_PER_ROW) * VECTOR_BYTES
        size, spill = size * in_panels + kept, math.sqrt(max(kept / _CACHE_BYTES - 1, 0.0))

    # The passes of all strips: on the way out, on the way back, and those whose costs are computed.
    out = strips * passes
    # Paths spread as a random walk does, and those of several pairs further.
    spread = 3 * math.sqrt(min(all_rows, columns)) * steep
    together = spread * (1 + math.log2(work.lanes / depth) / 4)
    back = work.back * strips * min(passes, on_diagonal + together / 2 + tile_passes)
    costed = out + back * (1 - keep)
    time = 3000 + (out + back if in_panels else costed) * (7.5 + 7.7 * rows)
    time += (4.2 * back + 1.4 * out * spill) * rows
    time += (1 + work.back) * 140 * (out / tile_passes + strips)
    time += 53 * strips * rows * (work.band < max(all_rows, columns))

    elements = (1 + work.back) * (all_rows + columns) * work.channels if work.channels else all_rows * columns
    far, unordered = min(elements * VECTOR_BYTES / depth / _CACHE_BYTES, 4.0), 0.0
    if in_panels:
        width = min(columns, 2 * work.band * steep + rows * slope + 4) + 4
        sums = _panel_sums(work, all_rows, rows, depth, far) * width * costed / out
        reached = min(columns, 2 * work.band * steep + 2, spread)
        time += sums + _panel_moves(work, all_rows, columns, reached) * (work.lanes // depth)
        unordered = keep * sums
    elif work.channels:
        x_vectors = ceil_div(rows, ROW_BLOCK) * ROW_BLOCK * work.channels
        time += costed * (0.43 if x_vectors > 512 else 0.33) * x_vectors
        time += costed * 0.28 * max(far, 1.0) * work.channels
        packing = 2.3 * strips * x_vectors + 50 * (columns / depth + 3) * ceil_div(work.channels, work.lanes)
        time += 0.72 * back * x_vectors + (1 + work.back) * packing
    else:
        time += costed * (12 + (2.8 + 2 * far) * rows) + 3.8 * back * rows

    time *= max(size / _MOST_CHECKPOINT_BYTES, 1.0)  # Past the limit, memory counts as much as time.

    # A wave holds every other tile of the diagonal, and is not worth a barrier if its tiles are short.
    long_tiles = tile_passes * (time - unordered) / (out + back) > 3000
    wave = min(strips, (passes - on_diagonal) / tile_passes / 2) * long_tiles
    return Estimate(time, unordered, max(1.0, wave / 2), tile_passes, passes, size)


@inline
def _tiles(work: Work, strips: int, rows: int, passes: float, depth: int) -> tuple[int, float]:
    """A tile's passes, and the bytes of all checkpoints."""
    tile_passes = max(depth, 32 if passes > 512 or not work.back else 16 if passes > 128 else 8)
    while True:
        border = 2 * rows + 5 + 2 * (tile_passes / depth + 1) * (1 + 8 * work.lanes / VECTOR_BYTES)
        size = work.back * strips * (passes / tile_passes + 1) * border * VECTOR_BYTES
        # A checkpoint holds its tile's edge, so tiles near the length of a band's strips save nothing.
        if size <= _MOST_CHECKPOINT_BYTES or tile_passes >= min(_LONGEST_TILE, passes / 8):
            return tile_passes, size
        tile_passes *= 2


@inline
def _panel_sums(work: Work, all_rows: int, rows: int, depth: int, far: float) -> float:
    """The time of a column's costs."""
    vectors = work.lanes // depth * ceil_div(all_rows, work.lanes)
    return vectors * (2.4 + (0.1 + 0.025 * (rows <= work.lanes) + 0.017 * far) * work.channels)


@inline
def _panel_moves(work: Work, all_rows: int, columns: int, reached: float) -> float:
    """The time to fill a pair's panels, and to clear and sum its gradients."""
    vectors = ceil_div(work.channels, work.lanes)
    gradients = 1.7 * (all_rows + columns) * vectors + all_rows * reached / 8 * (10.6 + 0.27 * vectors)
    return 2.8 * all_rows * vectors + work.back * gradients
