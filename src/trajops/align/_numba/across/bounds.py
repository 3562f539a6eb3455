"""Keogh's lower bound, which spares most candidates the recurrence (Keogh and Ratanamahatana 2005).

A path has a cell in each column, and that cell costs at least the distance from the candidate's frame to the
query's *envelope*: the box around the frames that the band allows there.
"""

import math

from numba.cpython.unsafe.numbers import trailing_zeros

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.lanes import mask_bits
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.span import Span, lanes_of, load, splat
from trajops._runtime.cpu.vector import fma, maximum, minimum, sqrt
from trajops.align._numba.across.compare import compare
from trajops.align._numba.across.layout import MOST_GROUPS, Memory, Problem, pack
from trajops.align._numba.job import EUCLIDEAN, SQEUCLIDEAN, add_difference, band_of_row

_COMB = 8  # The columns between checks. They lie far apart, so that the first few already tell much.


@inline
def envelope_of(problem: Problem, memory: Memory, place: int) -> Span:
    return memory.envelopes + 2 * place * problem.padded_columns * problem.channels


@routine
def fill_envelope(
    problem: Problem, memory: Memory, query: int, place: int, shortest: int, longest: int
) -> None:
    """For the columns that candidates of all these lengths have, and the rows in any of their bands."""
    rows, channels, suffixes = problem.x_lengths[query], problem.channels, memory.suffixes
    for channel in range(channels):
        x = problem.x + (query * problem.padded_rows * channels + channel)
        envelope = envelope_of(problem, memory, place) + 2 * channel
        # The rows up to the pivot have their extremes in `suffixes`, and those after it in these two.
        pivot, taken, least, greatest = -1, -1, math.inf, -math.inf
        for column in range(shortest):
            first = band_of_row(column, longest, rows, problem.band)[0]
            last = band_of_row(column, shortest, rows, problem.band)[1]
            if first > pivot:
                least, greatest = math.inf, -math.inf
                for row in range(last, first - 1, -1):
                    least, greatest = min(least, x[row * channels]), max(greatest, x[row * channels])
                    suffixes[2 * row], suffixes[2 * row + 1] = least, greatest
                pivot, taken, least, greatest = last, last, math.inf, -math.inf
            for row in range(taken + 1, last + 1):
                least, greatest = min(least, x[row * channels]), max(greatest, x[row * channels])
            taken = last
            envelope[2 * column * channels] = min(least, suffixes[2 * first])
            envelope[2 * column * channels + 1] = max(greatest, suffixes[2 * first + 1])


@inline
def lanes_within(problem: Problem, envelope: Span, frames: tuple, columns: int, limit: float) -> int:
    """The bits of the lanes whose bound is at most `limit`.

    `frames` holds a span of the candidates' vectors, its strides for a column and for a channel, a span of
    origins and a distance. Unless that is 0, each frame becomes (y - origin) * scale + shift. The scales lie
    that far after the origins, the shifts as far again, and all three have the channels' stride.
    """
    if problem.cost == SQEUCLIDEAN and problem.channels == 1:
        return _lanes_within(envelope, frames, columns, limit, 1, SQEUCLIDEAN)
    return _lanes_within(envelope, frames, columns, limit, problem.channels, problem.cost)


@inline
def _lanes_within(envelope: Span, frames: tuple, columns: int, limit: float, channels: int, cost: int) -> int:
    y, column_stride, channel_stride, statistics, distance = frames
    bound, spacing, within = splat(y, 0.0), ceil_div(columns, _COMB), 0
    for first in range(spacing):
        for column in range(first, columns, spacing):
            total = splat(y, 0.0)
            for channel in range(channels):
                at, box = channel * channel_stride, envelope + 2 * (column * channels + channel)
                value = load(y, column * column_stride + at)
                if distance:
                    origin, scale = load(statistics, at), load(statistics, at + distance)
                    value = fma(value - origin, scale, load(statistics, at + 2 * distance))
                total = add_difference(total, value - minimum(maximum(value, box[0]), box[1]), cost)
            bound += sqrt(total) if cost == EUCLIDEAN else total
        within = mask_bits(bound <= limit)
        if not within:
            break
    return within


@routine
def compare_survivors(
    problem: Problem, memory: Memory, query: int, place: int, start: int, stop: int
) -> None:
    """Fill the lanes with the candidates that `memory.survivors` marks, a vector at a time."""
    lanes, count = lanes_of(problem.x), 0
    groups = ceil_div(stop - start, lanes)
    for group in range(groups):
        left = 0 + memory.survivors[place * MOST_GROUPS + group]  # The sum widens it to int64.
        while left or (count and group == groups - 1):
            if left:
                memory.members[count] = problem.y_order[start + group * lanes + trailing_zeros(left)]
                left, count = left & (left - 1), count + 1
            if count == lanes or (not left and group == groups - 1):
                pack(problem, memory, memory.members, count)
                compare(problem, memory, query, memory.members, count)
                count = 0
