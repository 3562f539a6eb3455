"""A call's arguments and working memory, and how candidates get into the lanes."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.cpu.emit import transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.lanes import lanes_below
from trajops._runtime.cpu.launch import Typed, Values
from trajops._runtime.cpu.loops import ceil_div, load_upto
from trajops._runtime.cpu.span import Span, lanes_of, load, reinterpret, splat, store
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.cpu.vector import fma, select, sqrt
from trajops._runtime.memory import as_array

ROWS = 4  # Of a pass.
TILE_ROWS, TILE_COLUMNS = 32, 64
SIDE_VECTORS = TILE_ROWS // ROWS * (ROWS + 1)
RUN = 16  # The queries of one task, which share the packing of its candidates.
MOST_GROUPS = 1024  # The vectors of candidates in one task.


class Problem(NamedTuple):
    x: Values
    y: Values
    x_lengths: Span
    y_lengths: Span
    x_order: Span
    y_order: Span  # Shortest first, so that the lanes' bands are alike.
    x_count: int
    y_count: int
    padded_rows: int
    padded_columns: int
    y_stride: int  # From one candidate to the next.
    channels: int
    cost: int
    band: int
    mirrored: bool  # Whether x is y, so that each pair is computed once.
    normalize: bool
    limits: Span  # float64, for each query: a value above it may be left as inf.
    values: Typed
    groups: int  # The vectors of candidates in one task.
    memory: Span
    memory_size: int  # Each thread's.


class Memory(NamedTuple):
    y: Span  # [column, channel, lane], padded with inf.
    square: Span
    lengths: Span  # Each lane's.
    edge: Span  # The last row computed in each column, less its tile's offset.
    side: Span  # For each pass of a tile, its last column and the cell above that.
    offsets: Span  # float64: the side's, and then that of each tile of the edge.
    members: Span  # int64: the candidates in the lanes.
    survivors: Span  # uint16 [query, group]: the lanes that are left to compare.
    envelopes: Span  # [query, column, channel, least and greatest]
    suffixes: Span  # [row, least and greatest]


def memory_size(rows: int, columns: int, channels: int, dtype: torch.dtype, *, bounded: bool) -> int:
    """In bytes. It mirrors `memory_in`."""
    lanes = VECTOR_BYTES // dtype.itemsize
    vectors = columns * (channels + 1) + 2 * lanes + SIDE_VECTORS + 2 * (columns // TILE_COLUMNS + 2) + 3
    envelopes = bounded * 2 * (RUN * columns * channels + rows) // lanes + 1
    return (vectors + envelopes) * VECTOR_BYTES + 2 * RUN * MOST_GROUPS


def slack(limits: Tensor, terms: int, dtype: torch.dtype) -> np.ndarray:
    """The limits, raised past what rounding can add to a lower bound of so many terms."""
    return as_array(limits.double()) * (1 + 2 * (terms + 100) * torch.finfo(dtype).eps)


@inline
def memory_in(problem: Problem, worker: int) -> Memory:
    lanes, columns = lanes_of(problem.x), problem.padded_columns
    y = reinterpret(problem.memory + worker * problem.memory_size, problem.x)
    square = y + (columns * problem.channels + lanes) * lanes
    edge = square + (lanes + 1) * lanes
    side = edge + columns * lanes
    members = side + (SIDE_VECTORS + 2 * (columns // TILE_COLUMNS + 2)) * lanes
    survivors = reinterpret(members + 2 * lanes, np.uint16)
    envelopes = reinterpret(survivors + RUN * MOST_GROUPS, y)
    return Memory(
        y=y,
        square=square,
        lengths=square + lanes * lanes,
        edge=edge,
        side=side,
        offsets=reinterpret(side + SIDE_VECTORS * lanes, np.float64),
        members=reinterpret(members, np.int64),
        survivors=survivors,
        envelopes=envelopes,
        suffixes=envelopes + 2 * RUN * columns * problem.channels,
    )


@inline
def task_of(problem: Problem, index: int) -> tuple[int, int, int, int]:
    """Where a task's queries and its candidates begin and stop, in their orders."""
    runs, width = ceil_div(problem.x_count, RUN), problem.groups * lanes_of(problem.x)
    x_start, y_start = index % runs * RUN, index // runs * width
    return x_start, min(x_start + RUN, problem.x_count), y_start, min(y_start + width, problem.y_count)


@inline
def count_tasks(problem: Problem) -> int:
    return ceil_div(problem.x_count, RUN) * ceil_div(problem.y_count, problem.groups * lanes_of(problem.x))


@routine
def pack(problem: Problem, memory: Memory, members: Span, count: int) -> None:
    """Spare lanes repeat the last candidate."""
    lanes, channels, square = lanes_of(problem.x), problem.channels, memory.square
    for lane in range(lanes):
        memory.lengths[lane] = problem.y_lengths[members[min(lane, count - 1)]]
    shortest, longest = problem.y_lengths[members[0]], problem.y_lengths[members[count - 1]]
    for at in range(0, longest * channels, lanes):
        for lane in range(lanes):
            member = members[min(lane, count - 1)]
            source = problem.y + member * problem.y_stride
            if at + lanes <= shortest * channels:
                store(square, lane * lanes, load(source, at))
            else:
                size = problem.y_lengths[member] * channels
                run = load_upto(source, min(at, size), size)
                store(square, lane * lanes, select(lanes_below(run, size - at), run, math.inf))
        transpose_square(memory.y + at * lanes, lanes, square, lanes)
    for channel in range(channels if problem.normalize else 0):
        _normalize(memory.y + channel * lanes, channels * lanes, longest)


@inline
def _normalize(y: Span, stride: int, length: int) -> None:
    """In two passes about the first frame, so that equal windows give equal bits."""
    origin, total, squares = load(y, 0), splat(y, 0.0), splat(y, 0.0)
    for at in range(0, length * stride, stride):
        total += load(y, at) - origin
    mean = total / length
    for at in range(0, length * stride, stride):
        centred = load(y, at) - origin - mean
        squares = fma(centred, centred, squares)
    scale = select(squares > 0.0, 1.0 / sqrt(squares / length), 0.0)
    for at in range(0, length * stride, stride):
        store(y, at, (load(y, at) - origin - mean) * scale)
