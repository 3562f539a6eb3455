"""One launch for each diagonal of tiles in the forward pass, and one in the backward pass.

Only the tiles' borders outlive a launch. For a value they are kept for three diagonals, so memory is linear
in the lengths. Otherwise all are kept, and the backward pass computes a tile again from them if any path
reaches it. Nothing is added atomically, so results repeat bit for bit.
"""

import math
import sys
from functools import partial

import torch
import triton
from torch import Tensor

from trajops._runtime.gpu.jit import launch
from trajops._runtime.memory import check_fits
from trajops.align._op import (
    Job,
    Results,
    band_width,
    check_job,
    new_results,
    padded_sizes,
    settle_non_finite,
    steps_of,
)
from trajops.align._torch import align as portable_align
from trajops.align._triton.tiles import LIVE_DIAGONALS, PLANES, diagonal_of_tiles

TILE = 64
MAX_PROGRAMS = 1024  # About what an H100 runs at once. Each program has scratch memory of its own.


def align(job: Job) -> Results:
    if not steps_of(job).is_plain():
        return portable_align(job)
    check_job(job)
    x, y, x_lengths, y_lengths, cost, gamma, _, want, *_ = job
    results = values, x_result, y_result = new_results(job)
    x_result.fill_(-1 if want == "path" else 0)
    y_result.zero_()
    batch, rows, columns = padded_sizes(x, y)
    if not batch:
        return results

    band = band_width(job.band, rows, columns)
    tile_rows, tile_columns = triton.cdiv(rows, TILE), triton.cdiv(columns, TILE)
    diagonals = tile_rows + tile_columns - 1
    width = min(tile_rows, tile_columns, triton.cdiv(max(band, 1), TILE) + 1)
    has_backward, live = want != "value", LIVE_DIAGONALS.value
    kept = diagonals - 1 if has_backward else min(live, diagonals - 1)
    check_fits("the borders of the alignment's tiles", batch * kept * width * 2 * TILE * 8, x.device)
    borders = values.new_empty(kept, width, batch, 2 * TILE)
    flows = x.new_empty(live if has_backward and diagonals > 1 else 0, width, batch, 2 * TILE + 1)
    planes = PLANES.value if has_backward else int(y is not None)
    scratch = x.new_empty(min(batch * width, MAX_PROGRAMS), planes, TILE, TILE)

    channels = x.shape[2]
    per_bit = gamma * math.log(2)
    launch_tiles = partial(
        launch,
        diagonal_of_tiles,
        x=x.contiguous(),
        y=None if y is None else y.contiguous(),
        x_lengths=_lengths(x_lengths, rows, values),
        y_lengths=_lengths(y_lengths, columns, values),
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
        COST=cost,
        SOFT=gamma > 0,
        TILE=TILE,
        num_warps=2,
        maxnreg=255,  # Or the compiler spills a few registers to fit more programs.
    )

    def run(diagonal: int, *, backward: bool) -> None:
        tiles = batch * min(width, diagonal + 1, diagonals - diagonal)
        many_channels = backward and want == "gradient" and channels > 4 and x.dtype == torch.float32
        launch_tiles(
            min(tiles, MAX_PROGRAMS),
            flows=flows if backward else None,
            x_result=x_result if backward else None,
            y_result=y_result if backward else None,
            diagonal=diagonal,
            tiles=tiles,
            WANT=want if backward else "value",
            CHANNELS=16 if many_channels else 4,
        )

    for diagonal in range(diagonals - has_backward):  # The backward pass begins by computing the last one.
        run(diagonal, backward=False)
    for diagonal in reversed(range(diagonals * has_backward)):
        run(diagonal, backward=True)
    if want == "alignment":  # A NaN spreads over the band by itself, but not beyond.
        settle_non_finite(job, results)
    return results


def _lengths(lengths: Tensor | None, padded: int, values: Tensor) -> Tensor:
    """The lengths, always as a tensor, so that ragged batches need no kernel of their own."""
    return torch.full_like(values, padded, dtype=torch.int64) if lengths is None else lengths.contiguous()
