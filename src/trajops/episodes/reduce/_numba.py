"""The reduction on the CPU, over data seen as `[outer, T, inner, features]`.

It reads x in memory's order, and each row keeps the number of its current segment. No branch depends on a
flag. Floats accumulate in float64, and all else in int64.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span
from trajops._runtime.dtypes import as_dtype, compute_dtype
from trajops._runtime.threads import Team, team_for
from trajops.episodes._layout import around_time
from trajops.episodes.reduce import _torch
from trajops.episodes.reduce._job import Reduction

_SUM, _MAX, _MIN, _FIRST, _LAST = range(5)
_CODES = {"sum": _SUM, "max": _MAX, "min": _MIN, "first": _FIRST, "last": _LAST}
_VALUES_PER_MICROSECOND = 2000
_STRIP = 512  # Rows that go through time together, so that their results stay in the first cache.


class _Rows(NamedTuple):
    flags: Span
    segments: Span  # For each row: the number of the segment before its first, and then of its current one.
    lag: int  # A segment begins at step t > 0 if the flag of step t - lag is set.
    outer: int
    steps: int
    inner: int


class _Values(NamedTuple):
    x: Span
    results: Span
    features: int
    how: int


def reduce(job: Reduction) -> Tensor:
    x, features = job.x, job.x.shape[job.flags.ndim :]
    if x.is_complex() or x.numel() == 0:
        return _torch.reduce(job)
    outer, steps, inner = around_time(job.flags.shape, job.time_dim)
    pointers, is_float = Pointers(), x.is_floating_point()
    rows = _Rows(
        flags=pointers.to(job.flags, torch.bool),
        segments=memory.scratch(8 * outer * inner).view(np.int64),
        lag=int(job.are_dones),
        outer=outer,
        steps=steps,
        inner=inner,
    )
    results = memory.empty((_number_segments(rows), *features), torch.float64 if is_float else torch.int64)
    read_as = compute_dtype(x.dtype) if is_float else torch.bool if x.dtype == torch.bool else torch.int64
    values = _Values(pointers.to(x, read_as), pointers.to(results), math.prod(features), _CODES[job.how])
    _reduce(team_for(x.numel() / _VALUES_PER_MICROSECOND), rows, values)
    return as_dtype(job.result_dtype(), results)


@kernel
def _number_segments(given: _Rows) -> int:
    """Fills `segments`, and returns how many there are."""
    flags, segments, lag, outer, steps, inner = spans(given)
    total = 0
    for block in range(outer):
        counts, cuts = segments + block * inner, flags + (block * steps + 1 - lag) * inner
        for row in range(inner):
            counts[row] = 1
        if inner == 1:
            counts[0] += _count(cuts, steps - 1)
        else:
            for t in range(steps - 1):
                for row in range(inner):
                    counts[row] += cuts[t * inner + row] != 0
        for row in range(inner):
            counts[row], total = total - 1, total + counts[row]
    return total


@inline
def _count(flags: Span, size: int) -> int:
    total = 0
    for i in range(size):
        total += flags[i] != 0
    return total


@kernel
def _reduce(team: Team, rows: _Rows, values: _Values) -> None:
    strips = rows.outer * ceil_div(rows.inner, _STRIP)
    tasks = min(strips, 4 * team.size)
    parallel_for(team, _reduce_strips, tasks, (tasks, strips, spans(rows), spans(values)))


@routine
def _reduce_strips(task: int, worker: int, tasks: int, strips: int, rows: _Rows, values: _Values) -> None:
    for strip in range(strips * task // tasks, strips * (task + 1) // tasks):
        # With constants for the commonest case, its loop has no test inside.
        if values.features == 1 and values.how == _SUM:
            _reduce_strip(rows, values, strip, 1, _SUM)
        else:
            _reduce_strip(rows, values, strip, values.features, values.how)


@inline
def _reduce_strip(rows: _Rows, values: _Values, strip: int, features: int, how: int) -> None:
    block, tile = divmod(strip, ceil_div(rows.inner, _STRIP))
    count, segments = (
        min(_STRIP, rows.inner - tile * _STRIP),
        rows.segments + block * rows.inner + tile * _STRIP,
    )
    for t in range(rows.steps):
        at = (block * rows.steps + t) * rows.inner + tile * _STRIP
        cuts, x = rows.flags + (at - min(t, rows.lag) * rows.inner), values.x + at * features
        for row in range(count):
            begins = (cuts[row] != 0) | (t == 0)
            segment = segments[row] + begins
            segments[row] = segment
            result = values.results + segment * features
            for i in range(features):
                value = x[row * features + i]
                combined = _combine(result[i], value, how)
                result[i] = value if begins else combined


@inline
def _combine(so_far: Any, value: Any, how: int) -> Any:
    if how == _SUM:
        return so_far + value
    replaces = (value > so_far if how == _MAX else value < so_far) | (value != value)
    return value if how == _LAST or (how != _FIRST and replaces) else so_far
