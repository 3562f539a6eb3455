"""Monotonic alignment in one launch, with a program for each pair.

    Q[i, j] = score + max(Q[i, j-1], Q[i-1, j-1])

No cell depends on its own column. So a lane carries a row, and a step is a whole column of a strip of rows.
Each cell leaves one bit, which is set if its path came from the row above.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.gpu.jit import kernel, launch
from trajops.align.gpu.sweeps import INF
from trajops.align.op import check_dense_fits
from trajops.align.paths import Scores
from trajops.align.series import check_lengths

STRIP = 256
BITS = tl.constexpr(8)  # The columns that are loaded together, and whose choices share a byte.


def monotonic(job: Scores) -> Tensor:
    scores, x_lengths, y_lengths = job
    batch, rows, columns = scores.shape
    check_lengths("x_lengths", x_lengths, rows)
    check_lengths("y_lengths", y_lengths, columns)
    check_dense_fits("an alignment", scores.shape, scores.itemsize, scores.device)
    paths = scores.new_empty(scores.shape)
    launch(
        best_monotonic_paths,
        batch,
        scores=scores,
        x_lengths=None if x_lengths is None else x_lengths.contiguous(),
        y_lengths=None if y_lengths is None else y_lengths.contiguous(),
        edges=scores.new_empty(batch, 2, columns, dtype=torch.float64),
        choices=scores.new_empty(batch, triton.cdiv(columns, BITS.value), rows, dtype=torch.uint8),
        paths=paths,
        rows=rows,
        columns=columns,
        pair_stride=scores.stride(0),
        row_stride=scores.stride(1),
        column_stride=scores.stride(2),
        STRIP=STRIP,
        num_warps=8,
    )
    return paths


@kernel
def best_monotonic_paths(
    scores: tl.tensor,
    x_lengths: tl.tensor,
    y_lengths: tl.tensor,
    edges: tl.tensor,  # Q[i, j-1] in a strip's last row. Strips take turns at the two of a pair.
    choices: tl.tensor,
    paths: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    pair_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    STRIP: tl.constexpr,
) -> None:
    pair, lane = tl.program_id(0).to(tl.int64), tl.arange(0, STRIP)
    n = rows if x_lengths is None else tl.load(x_lengths + pair)
    m = columns if y_lengths is None else tl.load(y_lengths + pair)
    is_nan = tl.broadcast_to((n > rows) | (m > columns), (STRIP,))
    n, m = tl.minimum(n, rows), tl.minimum(m, columns)
    choices += pair * tl.cdiv(columns, BITS) * rows
    paths += pair * rows * columns

    best, top = tl.full((STRIP,), -INF, tl.float64), tl.full((), 0, tl.int64)
    while top < n:
        row, turn = top + lane, top // STRIP % 2
        own, above = edges + (2 * pair + turn) * columns, edges + (2 * pair + 1 - turn) * columns
        sources = scores + pair * pair_stride + row * row_stride, column_stride, row < n, above, top > 0
        best, left = tl.full((STRIP,), -INF, tl.float64), tl.full((), 0, tl.int64)
        next_scores, next_above = _load_columns(sources, left, m)
        while left < m:
            these_scores, these_above = next_scores, next_above
            next_scores, next_above = _load_columns(sources, left + BITS, m)
            byte = tl.full((STRIP,), 0, tl.int32)
            for bit in tl.static_range(BITS):
                score, inside = these_scores[bit].to(tl.float64), left + bit < m
                tl.store(own + tl.broadcast_to(left + bit, (STRIP,)), best, inside & (lane == STRIP - 1))
                diagonal = tl.where(lane == 0, these_above[bit], tl.gather(best, tl.maximum(lane - 1, 0), 0))
                descends = diagonal > best
                best = tl.where(inside, tl.where(descends, diagonal, best) + score, best)
                byte |= descends.to(tl.int32) << bit
                is_nan |= ~(score < INF)
            tl.store(choices + left // BITS * rows + row, byte.to(tl.uint8), row < n)
            left += BITS
        top += STRIP
        tl.debug_barrier()  # All threads read the edge and the choices.

    total = tl.sum(tl.where(is_nan, INF, tl.where(top - STRIP + lane == n - 1, best, 0)))
    _fill(paths, rows * columns, 0.0, STRIP)
    tl.debug_barrier()  # Another thread writes over a zero.
    i, j = n - 1, m - 1
    if (n > 0) & (tl.abs(total) < INF):
        while j >= 0:
            tl.store(paths + i * columns + j, 1.0)
            i -= (tl.load(choices + j // BITS * rows + i) >> (j % BITS)) & 1
            j -= 1
    else:
        while i >= 0:
            _fill(paths + i * columns, m, float("nan"), STRIP)
            i -= 1


@triton.jit
def _load_columns(sources: tl.tuple, left: tl.tensor, m: tl.tensor) -> tl.tuple:
    """For `BITS` columns, the strip's scores and Q[top-1, j-1]. Lanes lie rows apart, so these are slow."""
    row_starts, column_stride, has_row, edge, has_edge = sources
    scores: tl.tuple = ()
    above: tl.tuple = ()
    for bit in tl.static_range(BITS):
        column = left + bit
        scores += (tl.load(row_starts + column * column_stride, has_row & (column < m), 0.0),)
        origin = tl.where(column == 0, 0, -INF).to(tl.float64)
        above += (tl.load(edge + column, has_edge & (column < m), origin),)
    return scores, above


@triton.jit
def _fill(target: tl.tensor, count: tl.tensor, VALUE: tl.constexpr, STRIP: tl.constexpr) -> None:
    done = tl.full((), 0, tl.int64)
    while done < count:
        at = done + tl.arange(0, 4 * STRIP)
        tl.store(target + at, VALUE, at < count)
        done += 4 * STRIP
