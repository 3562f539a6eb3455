"""The best match that ends at each frame of a stream, in two launches.

The first gives a program to each *segment* of the stream. A segment depends on the column before it, which
its program guesses by beginning early: the guess is exact unless a best path is longer than that lead. The
second launch has a program for each query. It checks the guesses in order, and sweeps a segment again where
one was wrong. So the results are always those of one sweep over the whole stream.

A *match* is a tuple of a sum and the frame at which its path starts. In memory, a column or a row of matches
is all the sums, then all the starts.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from trajops._runtime.gpu.jit import kernel, launch
from trajops.align.gpu.sweeps import INF, Edge, fill_costs
from trajops.align.search_op import Ends, Stretch

TILE = 64
LEAD = 4  # In lengths of the query.
MAX_PROGRAMS = 1024  # About what an H100 runs at once. Each program has scratch memory of its own.


def match_ends(job: Stretch) -> Ends:
    queries, stream = job.queries.contiguous(), job.stream.contiguous()
    (count, length, channels), frames = queries.shape, len(stream)
    lead = triton.cdiv(LEAD * length, TILE) * TILE
    segment = max(lead, triton.cdiv(count * frames, MAX_PROGRAMS * TILE) * TILE)
    segments = triton.cdiv(frames, segment)
    columns = stream.new_full((count, segments, 2, 2, length), math.inf)
    columns[:, 0, 0] = job.column
    values, starts = stream.new_empty(count, frames), stream.new_empty(count, frames)
    scratch = stream.new_empty(count * segments, TILE + 4, TILE)
    for checks in (False, True) if segments > 1 else (False,):
        launch(
            sweep_segments,
            count if checks else count * segments,
            queries=queries,
            recording=stream,
            columns=columns,
            scratch=scratch,
            values=values,
            starts=starts,
            length=length,
            frames=frames,
            channels=channels,
            offset=job.offset,
            penalty=job.penalty,
            lead=lead,
            segment=segment,
            COST=job.cost,
            CHECKS=checks,
            TILE=TILE,
            num_warps=2,
            maxnreg=255,  # Or the compiler spills a few registers to fit more programs.
        )
    return Ends(values, starts, columns[:, -1, 1].contiguous())


class Search(NamedTuple):
    """What a program works on."""

    query: tl.tensor
    stream: tl.tensor
    scratch: tl.tensor
    sums: tl.tensor  # These two get the query's last row.
    starts: tl.tensor
    length: tl.tensor
    frames: tl.tensor
    channels: tl.tensor
    offset: tl.tensor
    penalty: tl.tensor


@kernel(aligned=["columns"])
def sweep_segments(
    queries: tl.tensor,
    recording: tl.tensor,  # The stream. Triton refuses an argument of that name.
    columns: tl.tensor,  # [Q, segments] of the column before a segment, then its last one.
    scratch: tl.tensor,  # For each program, a tile of costs, and two rows at which tiles take turns.
    values: tl.tensor,
    starts: tl.tensor,
    length: tl.int64,
    frames: tl.int64,
    channels: tl.int64,
    offset: tl.int64,
    penalty: tl.float64,
    lead: tl.int64,
    segment: tl.int64,
    COST: tl.constexpr,
    CHECKS: tl.constexpr,
    TILE: tl.constexpr,
    maxnreg: tl.constexpr,  # An option of NVIDIA's compiler. As a parameter, AMD's takes it too.
) -> None:
    program, segments = tl.program_id(0).to(tl.int64), tl.cdiv(frames, segment)
    query, size = program if CHECKS else program // segments, 2 * length
    search = Search(
        queries + query * length * channels,
        recording,
        scratch + program * (TILE + 4) * TILE,
        values + query * frames,
        starts + query * frames,
        length,
        frames,
        channels,
        offset,
        tl.full((), penalty, tl.float64),
    )
    if CHECKS:
        index = tl.full((), 1, tl.int64)
        while index < segments:
            guess, first = columns + (query * segments + index) * 2 * size, index * segment
            if _differ(guess - size, guess, size, TILE):
                _sweep(search, guess - size, 2 * size, (first, first, first + segment), COST, TILE)
            index += 1
    else:
        guess, first = columns + program * 2 * size, program % segments * segment
        _sweep(search, guess, size, (tl.maximum(first - lead, 0), first, first + segment), COST, TILE)


@triton.jit
def _differ(first: tl.tensor, second: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    done, differ = 0, tl.full((4 * TILE,), 0, tl.int32)
    while done < count:
        at = done + tl.arange(0, 4 * TILE)
        differ |= (tl.load(first + at, at < count, 0) != tl.load(second + at, at < count, 0)).to(tl.int32)
        done += 4 * TILE
    return tl.max(differ) > 0


@triton.jit
def _sweep(
    search: Search, column: tl.tensor, gap: tl.tensor, span: tl.tuple, COST: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Carry `column` over the frames that lead up to a segment in place, and over the segment `gap` on."""
    length, channels, lane = search.length, search.channels, tl.arange(0, TILE)
    left, first, stop = span
    stop = tl.minimum(stop, search.frames)
    while left < stop:
        source, target = column + tl.where(left > first, gap, 0), column + tl.where(left >= first, gap, 0)
        frames, frame = tl.minimum(stop - left, TILE).to(tl.int32), (search.offset + left).to(tl.float64)
        top, corner = tl.full((), 0, tl.int64), (tl.full((), 0, tl.float64), frame)
        while top < length:
            rows, row = tl.minimum(length - top, TILE).to(tl.int32), top + lane
            entering = _load(source + row, length, row < length, (INF, 0))
            next_corner = _load(source + top + rows - 1, length, top + rows < length, (INF, 0))
            xs, ys = (search.query + top * channels, rows), (search.stream + left * channels, frames)
            fill_costs(search.scratch, xs, ys, channels, COST, TILE)
            tl.debug_barrier()  # A lane reads costs that all threads wrote.

            turn = top // TILE % 2
            bottom = search.scratch + (TILE + 2 * turn) * TILE
            sums, starts = _sweep_tile(
                costs=search.scratch + lane * TILE,
                extent=(rows, frames),
                frame=frame,
                penalty=search.penalty,
                corner=corner,
                left=entering,
                top=Edge(search.scratch + (TILE + 2 - 2 * turn) * TILE, top > 0),
                bottom=bottom,
                TILE=TILE,
            )
            # With no path, a start means nothing, and must not make a guess look wrong.
            _store(target + row, length, (sums, tl.where(sums < INF, starts, 0)), row < length)
            tl.debug_barrier()  # Other threads read the tile's last row, and overwrite its costs.

            is_result = (top + rows == length) & (left >= first) & (lane < frames)
            sums, starts = _load(bottom + lane, TILE, is_result, (INF, 0))
            tl.store(search.sums + left + lane, sums, is_result)
            tl.store(search.starts + left + lane, starts, is_result)
            top, corner = top + TILE, next_corner
        left += TILE


@triton.jit
def _sweep_tile(
    costs: tl.tensor,
    extent: tl.tuple,
    frame: tl.tensor,
    penalty: tl.tensor,
    corner: tl.tuple,
    left: tl.tuple,
    top: Edge,
    bottom: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The tile's last column, from the matches just outside it. At step s, lane i is in column s - i.

    `frame` is the tile's first. Above the query all sums are 0, and a path starts at the next frame.
    """
    rows, columns = extent
    lane = tl.arange(0, TILE)
    above, is_first, end = tl.maximum(lane - 1, 0), lane == 0, tl.where(lane < rows, columns, 0)
    diagonal = tl.full((TILE,), corner[0], tl.float64), tl.full((TILE,), corner[1], tl.float64)
    column, step = -lane, 0
    next_cost, next_top = (
        tl.load(costs + column, is_first, INF),
        _load(top.pointer, TILE, top.exists, (0, frame + 1)),
    )
    while step < rows + columns - 1:
        cost, inside = next_cost, (column >= 0) & (column < end)
        up = _where(is_first, next_top, (tl.gather(left[0], above, 0), tl.gather(left[1], above, 0)))
        step += 1
        next_cost = tl.load(costs + column + 1, (column >= -1) & (column < end - 1), INF)
        next_top = _load(top.pointer + step, TILE, top.exists & (step < columns), (0, frame + (step + 1)))

        best = _where(up[0] + penalty < diagonal[0], (up[0] + penalty, up[1]), diagonal)
        lowest, start = _where(left[0] + penalty < best[0], (left[0] + penalty, left[1]), best)
        match = lowest + tl.where(cost < INF, cost, INF), start  # No match covers a NaN.
        _store(bottom + column, TILE, match, inside & (lane == rows - 1))
        diagonal, left, column = up, _where(inside, match, left), column + 1
    return left


@triton.jit
def _where(condition: tl.tensor, first: tl.tuple, second: tl.tuple) -> tl.tuple:
    return tl.where(condition, first[0], second[0]), tl.where(condition, first[1], second[1])


@triton.jit
def _load(sums: tl.tensor, count: tl.tensor, mask: tl.tensor, other: tl.tuple) -> tl.tuple:
    """Matches from a row or a column of `count`."""
    return tl.load(sums, mask, other[0]), tl.load(sums + count, mask, other[1])


@triton.jit
def _store(sums: tl.tensor, count: tl.tensor, match: tl.tuple, mask: tl.tensor) -> None:
    tl.store(sums, match[0], mask)
    tl.store(sums + count, match[1], mask)
