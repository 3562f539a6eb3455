"""The alignment's derivative along a direction of the costs (Mensch and Blondel 2018).

It is the tangent of both sweeps. With transitions s and a cell's rate r = direction + sum(s * r of
predecessors),

    ds[k] = s[k] * sum(s * (r - r[k])) / gamma,      dE[predecessor k] += dE * s[k] + E * ds[k].

A thread takes a pair, and the lanes lie along an anti-diagonal. All is float64, as the rates grow with the
length and only their differences matter.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import Doubles, Typed, launch, unpack
from trajops._runtime.cpu.loops import fill_vectors
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, gather, lanes_of, load, scatter, splat, store
from trajops._runtime.cpu.target import VECTOR_BYTES, flush_denormals, restore_denormals
from trajops._runtime.cpu.vector import Vector, any_lane, fma, maximum, select
from trajops._runtime.memory import empty, scratch
from trajops._runtime.threads import threads_for
from trajops.align.cpu.cells import SMALLEST_GAMMA, forbidden_exponent, normalised, soft_cell
from trajops.align.cpu.job import lengths_array
from trajops.align.op import TangentJob, band_width

_LANES = VECTOR_BYTES // 8
_DIAGONALS = 9  # Three fields for each of the last three diagonals.


class _Tangents(NamedTuple):
    costs: Typed
    direction: Typed
    result: Doubles
    x_lengths: Span
    y_lengths: Span
    padded_rows: int
    padded_columns: int
    gamma: float
    band: int
    lane_numbers: Span
    memory: Span
    memory_size: int  # Each thread's.


def tangent(job: TangentJob) -> Tensor:
    batch, rows, columns = job.costs.shape
    result = empty(job.costs.shape, torch.float64).zero_()
    microseconds = job.costs.numel() * 5e-3
    threads = threads_for(microseconds if batch > 1 else 0)
    size = _DIAGONALS * (rows + 2 * _LANES) + 6 * (rows * columns + (rows + columns) * _LANES)
    problem = _Tangents(
        costs=job.costs,
        direction=job.direction,
        result=result,
        x_lengths=lengths_array(job.x_lengths, batch, rows),
        y_lengths=lengths_array(job.y_lengths, batch, columns),
        padded_rows=rows,
        padded_columns=columns,
        gamma=max(job.gamma, SMALLEST_GAMMA),
        band=band_width(job.band, rows, columns),
        lane_numbers=np.arange(_LANES),
        memory=scratch(min(threads.size, batch) * size * 8).view(np.float64),
        memory_size=size,
    )
    launch(_differentiate, problem, microseconds=microseconds, threads=threads, rest=(batch,))
    return result


@kernel
def _differentiate(given: tuple, batch: int) -> None:
    threads, problem = unpack(given, _Tangents)
    parallel_for(threads, _differentiate_pair, batch, (problem,))


@routine
def _differentiate_pair(pair: int, worker: int, problem: _Tangents) -> None:
    # Row i of a diagonal lies at i + 1.
    diagonals = problem.memory + worker * problem.memory_size
    size = (problem.padded_rows // _LANES + 2) * _LANES
    float_mode = flush_denormals()
    transitions_end, has_paths = _sweep_forward(problem, pair, diagonals, size)
    if has_paths:
        _sweep_backward(problem, pair, diagonals, size, transitions_end)
    restore_denormals(float_mode)


@inline
def _cells(problem: _Tangents, pair: int, diagonal: int, top: int) -> tuple[Vector, Vector]:
    """The places in the batch of a diagonal's cells from row `top` on, and which lie in the band."""
    last_row, last_column = problem.x_lengths[pair] - 1, problem.y_lengths[pair] - 1
    reach = max(problem.band * min(last_row, last_column), max(last_row, last_column) // 2)
    i = load(problem.lane_numbers, 0) + top
    j = diagonal - i
    off_centre = j * last_row - i * last_column
    inside = (i <= last_row) & (j >= 0) & (off_centre <= reach) & (off_centre >= -reach)
    return (i + pair * problem.padded_rows) * problem.padded_columns + j, inside


@inline
def _generations(diagonals: Span, size: int, diagonal: int) -> tuple[Span, Span, Span]:
    """The memory of this diagonal, and of the two before it."""
    size *= 3
    return (
        diagonals + diagonal % 3 * size,
        diagonals + (diagonal + 2) % 3 * size,
        diagonals + (diagonal + 1) % 3 * size,
    )


@inline
def _sweep_forward(problem: _Tangents, pair: int, diagonals: Span, size: int) -> tuple[Span, bool]:
    """Returns the end of the transitions that it kept, and whether the pair has a path.

    A diagonal's fields are mantissas, exponents and rates.
    """
    rows, columns, lanes = problem.x_lengths[pair], problem.y_lengths[pair], lanes_of(diagonals)
    floor, scale = forbidden_exponent(diagonals), -1 / (math.log(2) * problem.gamma)
    for generation in range(0, _DIAGONALS * size, 3 * size):
        fill_vectors(diagonals + generation, size, 1.0)
        fill_vectors(diagonals + generation + size, size, floor)
        fill_vectors(diagonals + generation + 2 * size, size, 0.0)
    current, previous, before = _generations(diagonals, size, 0)
    before[size] = 0.0
    kept, is_nan = diagonals + _DIAGONALS * size, False
    for diagonal in range(rows + columns - 1):
        current, previous, before = _generations(diagonals, size, diagonal)
        current[size] = floor
        for top in range(max(0, diagonal - columns + 1), min(diagonal + 1, rows), lanes):
            places, inside = _cells(problem, pair, diagonal, top)
            costs = select(inside, gather(problem.costs, places, inside), math.inf)
            is_nan |= any_lane(~(costs > -math.inf))
            a, b, c = before + top, previous + top, previous + top + 1
            z, terms = soft_cell(
                (load(a, 0), load(a, size)), (load(b, 0), load(b, size)), (load(c, 0), load(c, size)),
                maximum(costs * scale, floor),
            )  # fmt: skip
            total = terms[0] + terms[1] + terms[2]
            s = terms[0] / total, terms[1] / total, terms[2] / total
            r = load(a, 2 * size), load(b, 2 * size), load(c, 2 * size)
            mantissa, exponent = normalised(z[0], z[1])
            rate = gather(problem.direction, places, inside) + (s[0] * r[0] + s[1] * r[1] + s[2] * r[2])
            store(current, top + 1, mantissa)
            store(current, size + top + 1, maximum(exponent, floor))
            store(current, 2 * size + top + 1, select(exponent > floor / 2, rate, 0.0))
            for k in range(3):
                gap = s[0] * (r[0] - r[k]) + s[1] * (r[1] - r[k]) + s[2] * (r[2] - r[k])
                store(kept, k * lanes, s[k])
                store(kept, (3 + k) * lanes, s[k] * gap * (1 / problem.gamma))
            kept += 6 * lanes
    if is_nan:
        for row in range(rows):
            for column in range(columns):
                problem.result[(pair * problem.padded_rows + row) * problem.padded_columns + column] = (
                    math.nan
                )
    return kept, not is_nan and current[size + rows] > floor / 2


@inline
def _sweep_backward(problem: _Tangents, pair: int, diagonals: Span, size: int, kept: Span) -> None:
    """A diagonal's fields are now the alignment E and its change dE."""
    rows, columns, lanes = problem.x_lengths[pair], problem.y_lengths[pair], lanes_of(diagonals)
    fill_vectors(diagonals, _DIAGONALS * size, 0.0)
    _generations(diagonals, size, rows + columns - 2)[0][rows] = 1.0
    for diagonal in range(rows + columns - 2, -1, -1):
        current, previous, before = _generations(diagonals, size, diagonal)
        first, last = max(0, diagonal - columns + 1), min(diagonal, rows - 1)
        for top in range(first + (last - first) // lanes * lanes, first - 1, -lanes):
            kept += -6 * lanes
            places, inside = _cells(problem, pair, diagonal, top)
            weight = select(inside, load(current, top + 1), 0.0)
            change = select(inside, load(current, size + top + 1), 0.0)
            store(current, top + 1, splat(current, 0.0))
            store(current, size + top + 1, splat(current, 0.0))
            scatter(problem.result, places, inside, change)
            _send(before + top, size, weight, change, kept)
            _send(previous + top, size, weight, change, kept + lanes)
            _send(previous + top + 1, size, weight, change, kept + 2 * lanes)


@inline
def _send(target: Span, size: int, weight: Vector, change: Vector, kept: Span) -> None:
    transition, transition_change = load(kept, 0), load(kept, 3 * lanes_of(kept))
    store(target, 0, fma(weight, transition, load(target, 0)))
    store(target, size, fma(change, transition, fma(weight, transition_change, load(target, size))))
