"""One launch for each diagonal of tiles in the forward pass, and one in the backward pass.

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
from trajops.align._series import within
from trajops.align._triton.layout import LIVE_DIAGONALS, PLANES
from trajops.align._triton.tiles import diagonal_of_tiles

TILE = 64
MAX_PROGRAMS = 1024  # About what an H100 runs at once. Each program has scratch memory of its own.


def align(job: Job) -> Results:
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
    pattern = "plain" if steps_of(job).is_plain() else job.pattern
    border = (3 if pattern == "asymmetric" else 2) * TILE
    check_fits("the borders of the alignment's tiles", batch * kept * width * border * 8, x.device)
    borders = values.new_empty(kept, width, batch, border)
    flows = x.new_empty(live if has_backward and diagonals > 1 else 0, width, batch, border + 1)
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
        tiles = batch * min(width, diagonal + 1, diagonals - diagonal)
        many_channels = backward and want == "gradient" and channels > 4 and x.dtype == torch.float32
        launch_tiles(
            min(tiles, MAX_PROGRAMS),
            ends=ends,
            flows=flows if backward else None,
            x_result=x_result if backward else None,
            y_result=y_result if backward else None,
            diagonal=diagonal,
            tiles=tiles,
            WANT=want if backward else "value",
            CHANNELS=16 if many_channels else 4,
        )

    # With a pinned end, the backward pass begins by computing the last diagonal.
    ends = values.new_empty(batch, columns) if job.open_end else None
    for diagonal in range(diagonals - (has_backward and ends is None)):
        run(diagonal, ends, backward=False)
    if ends is not None:
        totals, ends = _over_ends(job, ends.masked_fill_(~within(y_lengths, columns), math.inf), values)
    for diagonal in reversed(range(diagonals * has_backward)):
        run(diagonal, ends, backward=True)
    if job.open_end:
        values.copy_(totals)
    if want == "alignment" or pattern != "plain":  # With plain steps, a NaN spreads over the band by itself.
        settle_non_finite(job, results)
    return results


def _over_ends(job: Job, ends: Tensor, at_last_cell: Tensor) -> tuple[Tensor, Tensor]:
    """From R in the last row: the values, and the chance that a path ends in each column.

    A NaN anywhere in a pair shows in its last cell.
    """
    lowest, best = ends.min(1, keepdim=True)
    lowest = lowest.masked_fill(at_last_cell.isnan()[:, None], math.nan)
    if job.gamma:
        # A GPU divides by multiplying with the reciprocal, which must be finite.
        parts = ((lowest - ends) / max(job.gamma, sys.float_info.min)).exp()
        total = parts.sum(1, keepdim=True)
        values, shares = lowest - job.gamma * total.log(), parts / total
    else:
        values, shares = lowest, torch.arange(ends.shape[1], device=ends.device) == best
    has_path = lowest < math.inf
    return torch.where(has_path, values, lowest)[:, 0], torch.where(has_path, shares, 0).to(job.x.dtype)


def _lengths(lengths: Tensor | None, padded: int, values: Tensor) -> Tensor:
    """The lengths, always as a tensor, so that ragged batches need no kernel of their own."""
    return torch.full_like(values, padded, dtype=torch.int64) if lengths is None else lengths.contiguous()
