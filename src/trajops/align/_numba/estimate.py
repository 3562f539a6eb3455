"""A model of the time and the memory that a group takes in a layout. The time is linear in the `Timings`."""

import math
from typing import NamedTuple

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops.align._numba.cells import TERMS_PER_ROW, state_size
from trajops.align._numba.layout import ROW_BLOCK
from trajops.align._numba.timings import Timings
from trajops.align._numba.working import strips_of

_MOST_CHECKPOINT_BYTES = 192 << 20  # Unless every layout needs more.
_LONGEST_TILE = 1024  # Passes.
_FIRST_CACHE_BYTES, _SECOND_CACHE_BYTES = 32 << 10, 1 << 20
_FARTHEST = 4.0  # Input of more second caches than this is no slower to read.
_SHORTEST_SHARED_TILE = 3000  # Nanoseconds. Shorter tiles are not worth a barrier.
_PATH_SPREAD = 3  # The width that paths reach, over the root of their length: they spread as a random walk.


class Work(NamedTuple):
    channels: int  # 0 for given costs.
    lanes: int
    band: int
    backward: bool


class Choice(NamedTuple):
    """A `Geometry` but for its tiles, which follow from the rest."""

    depth: int
    most_rows: int
    in_panels: bool
    keep: bool


class Estimate(NamedTuple):
    total_ns: float
    parallel_ns: float  # The part of the time that splits over any number of threads.
    wave_threads: float  # How many threads the rest can keep busy.
    tile_passes: int
    strip_passes: float
    kept_bytes: float  # Checkpoints, and kept costs or terms.


@routine
def estimate(ns: Timings, work: Work, all_rows: int, columns: int, choice: Choice) -> Estimate:
    depth, most_rows, in_panels, keep = choice
    channels, pairs, sweeps = work.channels, work.lanes // depth, 1 + work.backward
    strips, rows = strips_of(all_rows, depth, most_rows, in_panels)
    slope = columns / all_rows
    reach = work.band * min(slope, 1.0)  # In columns: a band counts steps along the longer side.
    on_diagonal = depth * (rows * slope / 2 + 1)
    passes = min(columns / 2 + depth, on_diagonal + reach + 1)
    tile_passes, size = _tiles(work, strips, rows, passes, depth)
    spill = 0.0
    if keep:
        kept = strips * (passes + tile_passes) * rows * (2 if in_panels else TERMS_PER_ROW) * VECTOR_BYTES
        size, spill = size * in_panels + kept, math.sqrt(max(kept / _SECOND_CACHE_BYTES - 1, 0.0))

    # The passes of all strips: forward, backward where paths reach, and those whose costs are computed.
    forward = strips * passes
    spread = _PATH_SPREAD * math.sqrt(min(all_rows, columns)) * max(slope, 1.0)
    spread_of_group = spread * (1 + math.log2(pairs) / 4)
    backward = work.backward * strips * min(passes, on_diagonal + spread_of_group / 2 + tile_passes)
    costed = forward + backward * (1 - keep)
    time = ns.group + ns.tile * sweeps * (forward / tile_passes + strips)
    time += ns.band_row * strips * rows * (work.band < max(all_rows, columns))
    time += (ns.forward_pass + ns.forward_row * rows) * (forward + backward if in_panels else costed)
    time += (ns.backward_row * backward + ns.spilled_row * forward * spill) * rows

    elements = sweeps * (all_rows + columns) * channels if channels else all_rows * columns
    far, parallel = min(elements * VECTOR_BYTES / depth / _SECOND_CACHE_BYTES, _FARTHEST), 0.0
    vectors = ceil_div(channels, work.lanes)
    if in_panels:
        width = min(columns, 2 * reach + rows * slope + ROW_BLOCK) + ROW_BLOCK
        channel = (
            ns.panel_channel + ns.short_panel_channel * (rows <= work.lanes) + ns.far_panel_channel * far
        )
        cells = pairs * ceil_div(all_rows, work.lanes) * width * costed / forward
        sums = (ns.panel_cell + channel * channels) * cells
        blocks = all_rows * min(columns, 2 * reach + 2, spread) / (2 * ROW_BLOCK)
        gradients = ns.frame_vector_clearing * (all_rows + columns) * vectors
        gradients += (ns.block_gradient + ns.block_vector_gradient * vectors) * blocks
        time += sums + pairs * (ns.frame_vector_packing * all_rows * vectors + work.backward * gradients)
        parallel = keep * sums
    elif channels:
        x_vectors = ceil_div(rows, ROW_BLOCK) * ROW_BLOCK * channels
        crowded = x_vectors * VECTOR_BYTES > _FIRST_CACHE_BYTES
        time += (ns.x_vector + ns.crowded_x_vector * crowded) * costed * x_vectors
        time += ns.y_vector * costed * max(far, 1.0) * channels + ns.x_vector_gradient * backward * x_vectors
        time += ns.x_vector_packing * sweeps * strips * x_vectors
        time += ns.y_square_packing * sweeps * (columns / depth + 3) * vectors
    else:
        time += (ns.given_pass + (ns.given_row + ns.given_far_row * far) * rows) * costed
        time += ns.alignment_row * backward * rows

    time *= max(size / _MOST_CHECKPOINT_BYTES, 1.0)  # Past the limit, memory counts as much as time.

    # A wave holds every other tile of an anti-diagonal, and on average half of the longest one's.
    long_tiles = tile_passes * (time - parallel) / (forward + backward) > _SHORTEST_SHARED_TILE
    longest_wave = min(strips, (passes - on_diagonal) / tile_passes / 2) * long_tiles
    return Estimate(time, parallel, max(1.0, longest_wave / 2), tile_passes, passes, size)


@inline
def _tiles(work: Work, strips: int, rows: int, passes: float, depth: int) -> tuple[int, float]:
    """A tile's passes, and the bytes of all checkpoints."""
    # Short tiles let the backward sweep of a short strip skip more.
    tile_passes = max(depth, 32 if passes > 512 or not work.backward else 16 if passes > 128 else 8)
    while True:
        edge_bytes = 2 * (tile_passes / depth + 1) * (VECTOR_BYTES + 8 * work.lanes)
        checkpoint_bytes = state_size(rows, VECTOR_BYTES) + edge_bytes
        size = work.backward * strips * (passes / tile_passes + 1) * checkpoint_bytes
        # A checkpoint holds its tile's edge, so tiles near the length of a band's strips save nothing.
        if size <= _MOST_CHECKPOINT_BYTES or tile_passes >= min(_LONGEST_TILE, passes / 8):
            return tile_passes, size
        tile_passes *= 2
