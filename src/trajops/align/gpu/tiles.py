"""The GPU kernel. A launch takes every pair's tiles on one diagonal, forward or backward.

No program reads what another writes in the same launch. A tile reads the borders or the adjoints of two
diagonals beside its own, and writes those of its own. The tiles of a diagonal share no row and no column,
so each is alone with its frames' gradients. Scratch memory belongs to one program.

A tile is swept by `diagonals` or by `lines`, as `PATTERN` says. "plain" is "symmetric1" alone.

Only the tiles' borders outlive a launch. For a value they are kept for three diagonals, so memory is linear
in the lengths. Otherwise all are kept, and the backward pass computes a tile again from them if any path
reaches it. Nothing is added atomically, so results repeat bit for bit.

With an open end, the forward pass leaves R in each pair's last row, and torch takes its soft minimum.
"""

import math
import sys
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.gpu.jit import kernel, launch
from trajops._runtime.memory import check_fits
from trajops.align.gpu import diagonals, lines
from trajops.align.gpu.layout import LIVE_DIAGONALS, PLANES, Tile, TileMemory, TileSizes
from trajops.align.gpu.sweeps import Rule, band_of, tiles_on
from trajops.align.op import (
    AlignJob,
    AlignResults,
    band_width,
    check_job,
    is_plain,
    new_results,
    padded_sizes,
    settle_non_finite,
)
from trajops.align.series import within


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
    adjoints: tl.tensor,  # [LIVE_DIAGONALS, width, batch] of what a tile hands to those before it.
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
    MODE: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
    maxnreg: tl.constexpr,  # An option of NVIDIA's compiler. As a parameter, AMD's takes it too.
) -> None:
    sizes = TileSizes(batch, rows, columns, channels, kept, width)
    smoothing = tl.full((), per_bit, tl.float64), tl.full((), bits_per_unit, tl.float64)
    rule = Rule(tl.full((), penalty, tl.float64), tl.full((), beginning, tl.float64))
    BY_LINES: tl.constexpr = PATTERN == "asymmetric" or PATTERN == "monotonic"
    item = tl.program_id(0).to(tl.int64)
    scratch += item * ((1 if MODE == "value" else PLANES) * TILE * TILE)
    memory = TileMemory(x, x if y is None else y, borders, scratch, values)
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
            if MODE == "value":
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
                    adjoints=adjoints,
                    x_result=x_result,
                    y_result=y_result,
                    COST=COST,
                    SOFT=SOFT,
                    PATTERN=PATTERN,
                    MODE=MODE,
                    TILE=TILE,
                    CHANNELS=CHANNELS,
                )
            tl.debug_barrier()  # The next tile overwrites the scratch, which other threads may still read.
        item += tl.num_programs(0)


TILE = 64
MAX_PROGRAMS = 1024  # About what an H100 runs at once. Each program has scratch memory of its own.


def align(job: AlignJob) -> AlignResults:
    check_job(job)
    x, y, x_lengths, y_lengths, cost, gamma, _, mode, *_ = job
    results = values, x_result, y_result = new_results(job)
    x_result.fill_(-1 if mode == "path" else 0)
    y_result.zero_()
    batch, rows, columns = padded_sizes(x, y)
    if not batch:
        return results

    band = band_width(job.band, rows, columns)
    tile_rows, tile_columns = triton.cdiv(rows, TILE), triton.cdiv(columns, TILE)
    count = tile_rows + tile_columns - 1
    width = min(tile_rows, tile_columns, triton.cdiv(max(band, 1), TILE) + 1)
    has_backward, live = mode != "value", LIVE_DIAGONALS.value
    kept = count - 1 if has_backward else min(live, count - 1)
    pattern = "plain" if is_plain(job) else job.pattern
    border = (3 if pattern == "asymmetric" else 2) * TILE
    check_fits("the borders of the alignment's tiles", batch * kept * width * border * 8, x.device)
    borders = values.new_empty(kept, width, batch, border)
    adjoints = x.new_empty(live if has_backward and count > 1 else 0, width, batch, border + 1)
    planes = PLANES.value if has_backward else int(y is not None)
    scratch = x.new_empty(min(batch * width, MAX_PROGRAMS), planes, TILE, TILE)

    channels = x.shape[2]
    per_bit = gamma * math.log(2)
    y_lengths = _lengths(y_lengths, columns, values)
    launch_tiles = partial(
        launch,
        diagonal_of_tiles,
        x=x.contiguous(),
        y=None if y is None else y.contiguous(),
        x_lengths=_lengths(x_lengths, rows, values),
        y_lengths=y_lengths,
        borders=borders,
        scratch=scratch,
        values=values,
        batch=batch,
        rows=rows,
        columns=columns,
        channels=channels,
        kept=max(kept, 1),
        width=width,
        band_width=band,
        per_bit=per_bit,
        bits_per_unit=min(1 / per_bit, sys.float_info.max) if gamma else 0.0,
        penalty=job.penalty,
        beginning=0.0 if job.open_begin else math.inf,
        COST=cost,
        SOFT=gamma > 0,
        PATTERN=pattern,
        TILE=TILE,
        num_warps=2,
        maxnreg=255,  # Or the compiler spills a few registers to fit more programs.
    )

    def run(diagonal: int, ends: Tensor | None, *, backward: bool) -> None:
        tiles = batch * min(width, diagonal + 1, count - diagonal)
        many_channels = backward and mode == "gradient" and channels > 4 and x.dtype == torch.float32
        launch_tiles(
            min(tiles, MAX_PROGRAMS),
            ends=ends,
            adjoints=adjoints if backward else None,
            x_result=x_result if backward else None,
            y_result=y_result if backward else None,
            diagonal=diagonal,
            tiles=tiles,
            MODE=mode if backward else "value",
            CHANNELS=16 if many_channels else 4,
        )

    # With a pinned end, the backward pass begins by computing the last diagonal.
    ends = values.new_empty(batch, columns) if job.open_end else None
    for diagonal in range(count - (has_backward and ends is None)):
        run(diagonal, ends, backward=False)
    if ends is not None:
        totals, ends = _over_ends(job, ends.masked_fill_(~within(y_lengths, columns), math.inf), values)
    for diagonal in reversed(range(count * has_backward)):
        run(diagonal, ends, backward=True)
    if job.open_end:
        values.copy_(totals)
    if mode == "alignment" or pattern != "plain":  # With plain steps, a NaN spreads over the band by itself.
        settle_non_finite(job, results)
    return results


def _over_ends(job: AlignJob, ends: Tensor, at_last_cell: Tensor) -> tuple[Tensor, Tensor]:
    """From R in the last row: the values, and the chance that a path ends in each column.

    A NaN anywhere in a pair shows in its last cell.
    """
    lowest, best = ends.min(1, keepdim=True)
    lowest = lowest.masked_fill(at_last_cell.isnan()[:, None], math.nan)
    if job.gamma:
        # A GPU divides by multiplying with the reciprocal, which must be finite.
        parts = ((lowest - ends) / max(job.gamma, sys.float_info.min)).exp()
        total = parts.sum(1, keepdim=True)
        values, transitions = lowest - job.gamma * total.log(), parts / total
    else:
        values, transitions = lowest, torch.arange(ends.shape[1], device=ends.device) == best
    has_path = lowest < math.inf
    return torch.where(has_path, values, lowest)[:, 0], torch.where(has_path, transitions, 0).to(job.x.dtype)


def _lengths(lengths: Tensor | None, padded: int, values: Tensor) -> Tensor:
    """The lengths, always as a tensor, so that ragged batches need no kernel of their own."""
    return torch.full_like(values, padded, dtype=torch.int64) if lengths is None else lengths.contiguous()
