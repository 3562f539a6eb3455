"""The smallest few of each row, by a heap whose top is the worst that is kept."""

import math
from typing import NamedTuple

import torch

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import Indices, Values, launch, unpack
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span
from trajops._runtime.memory import empty
from trajops.align._nearest import Merge, Nearest


class _Problem(NamedTuple):
    block: Values
    width: int
    offset: int
    values: Values
    indices: Indices
    k: int


def merge(job: Merge) -> Nearest:
    (rows, width) = job.block.shape
    if job.values.shape[1]:  # Worst first, they are a heap.
        values, indices = job.values.flip(1), job.indices.flip(1)
    else:
        values = empty((rows, job.k), job.block.dtype).fill_(math.nan)
        indices = empty((rows, job.k), torch.int64).fill_(2**62)
    problem = _Problem(job.block, width, job.offset, values, indices, job.k)
    launch(_merge_all, problem, job.block.dtype, rows * width * 1e-3, rest=(rows,))
    return Nearest(values, indices)


@kernel
def _merge_all(given: tuple, rows: int) -> None:
    team, problem = unpack(given, _Problem)
    parallel_for(team, _merge_row, rows, (problem,))


@routine
def _merge_row(row: int, worker: int, problem: _Problem) -> None:
    block, k = problem.block + row * problem.width, problem.k
    values, indices = problem.values + row * k, problem.indices + row * k
    for column in range(problem.width):
        value, index = block[column], problem.offset + column
        if not value > values[0] and _is_before(value, index, values[0], indices[0]):
            _replace_top(values, indices, k, value, index)
    for size in range(k - 1, 0, -1):
        worst = values[0], indices[0]
        _replace_top(values, indices, size, values[size], indices[size])
        values[size], indices[size] = worst


@inline
def _is_before(value: float, index: int, other: float, other_index: int) -> bool:
    if value == other or (math.isnan(value) and math.isnan(other)):
        return index < other_index
    return value < other or math.isnan(other)


@inline
def _replace_top(values: Span, indices: Span, size: int, value: float, index: int) -> None:
    at, child = 0, 1
    while child < size:
        if child + 1 < size and _is_before(
            values[child], indices[child], values[child + 1], indices[child + 1]
        ):
            child += 1
        if not _is_before(value, index, values[child], indices[child]):
            break
        values[at], indices[at] = values[child], indices[child]
        at, child = child, 2 * child + 1
    values[at], indices[at] = value, index
