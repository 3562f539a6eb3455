"""The CPU kernels that read a field: at rows, between rows, at columns, and its velocity."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import (
    Bytes,
    Doubles,
    Indices,
    Values,
    launch,
    unpack,
)
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.moves import bytes_at, copy, prefetch
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import (
    Span,
    keep_alive,
    lanes_of,
    load,
    load_first,
    span,
    splat,
    store,
    store_first,
)
from trajops._runtime.cpu.vector import Vector, fma, select, sqrt
from trajops._runtime.memory import CACHE_LINE, empty, recycled
from trajops._runtime.values import checked_indices
from trajops.motion.library import op
from trajops.motion.library.op import (
    CODES,
    NEAR_A_FRAME,
    SMALLEST_SQUARE,
    LookupJob,
)
from trajops.motion.rotations_cpu import (
    Quaternions,
    Triples,
    dot_triples,
    fit_lanes,
    from_rotation_vectors,
    load_quaternions,
    load_triples,
    multiply,
    nearest,
    scaled,
    slerp,
    store_quaternions,
    store_triples,
    to_rotation_vectors,
    to_wxyz,
    tolerance_of,
    wrap,
)

_ROWS_PER_TASK = 256
_ROWS_AHEAD, _PREFETCHED_REGISTERS = 4, 32


class _Lookup(NamedTuple):
    first: Indices
    last: Indices
    clip: Indices
    frame: Indices  # The positions, if they are frames.
    seconds: Doubles  # The positions, if they are times.
    root: Values
    lower: Indices
    upper: Indices
    fraction: Doubles
    shift: Values
    copies: Span  # For each field that is copied: its address, its result's, and the bytes of a frame.
    copied: int  # How many they are.
    clips: int
    places: int
    fps: float  # 0 for frames.
    keeps_places: bool  # Whether `lower`, `upper` and `fraction` are wanted.
    loop: bool
    root_width: int  # 0 without a root.
    column: int
    up: int


def read(job: LookupJob) -> list[Tensor]:
    """One launch finds the rows and copies what needs no blending. Each blended field takes another."""
    clip, root, between = job.clip, job.root, job.fps is not None
    if root is not None and not fit_lanes(root):
        return op.read(job)
    shape, count, results, copies, later = clip.shape, clip.numel(), [], list[int](), []
    for index, values in enumerate(job.fields):
        results.append(result := recycled(shape + values.shape[1:], values.dtype))
        is_copied = values.is_contiguous() and not (between and values.dtype.is_floating_point)
        if is_copied:
            copies += values.data_ptr(), result.data_ptr(), values.nbytes // values.shape[0]
        if job.points[index] or not is_copied:
            later.append(index)
    lower, upper = empty((2, count), torch.int64).unbind() if later and between else (None, None)
    fraction = None if lower is None else empty((count,), torch.float64)
    shift = None if root is None else empty((count, 3), root.dtype)
    operands = _Lookup(
        first=job.first,
        last=job.last,
        clip=clip,
        frame=None if between else job.position,
        seconds=job.position if between else None,
        root=root,
        lower=lower,
        upper=upper,
        fraction=fraction,
        shift=shift,
        copies=np.array(copies, np.int64),
        copied=len(copies) // 3,
        clips=job.first.shape[0],
        places=count,
        fps=0.0 if job.fps is None else job.fps.item(),
        keeps_places=lower is not None,
        loop=job.loop,
        root_width=0 if root is None else root.shape[1:].numel(),
        column=job.column,
        up=job.up,
    )
    dtype = torch.float32 if root is None else root.dtype
    if not launch(_look_up, operands, dtype, count * sum(copies[2::3]) / 5000):
        checked_indices("clip", clip, 0, len(job.first) - 1)  # It raises, and names the clip.
    for index in later:
        values, kind, points = job.fields[index], job.kinds[index], job.points[index]
        if not fit_lanes(values) or not (between or values.is_contiguous()):
            (results[index],) = op.read(job._replace(fields=[values], kinds=(kind,), points=(points,)))
            continue
        width = values.shape[1:].numel()
        if between:
            blend = _Blend(
                values, lower, upper, fraction, results[index], count, width, kind, tolerance_of(values)
            )
            launch(_blend, blend, values.dtype, count * width * 5e-4)
        if points:
            launch(
                _move, _Move(results[index], shift, count, width, points), values.dtype, count * points * 2e-3
            )
    return results


@kernel
def _look_up(given: tuple) -> bool:
    """Returns false, and writes nothing, if a clip is out of range."""
    threads, job = unpack(given, _Lookup)
    for i in range(job.places):
        if not 0 <= job.clip[i] < job.clips:
            return False
    nearest = np.empty(job.places, np.int64)
    parallel_for(threads, _look_up_rows, ceil_div(job.places, _ROWS_PER_TASK), (job, span(nearest)))
    keep_alive(nearest)
    return True


@routine
def _look_up_rows(task: int, worker: int, job: _Lookup, nearest: Span) -> None:
    begin, end = task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, job.places)
    for i in range(begin, end):
        nearest[i] = _locate(job, i)
    rows = job.first[job.clips - 1] + job.last[job.clips - 1] + 1
    for field in range(0, 3 * job.copied, 3):
        size = job.copies[field + 2]
        values, result = (
            bytes_at(job.copies[field], rows * size),
            bytes_at(job.copies[field + 1], job.places * size),
        )
        for i in range(begin, end):
            upcoming = values + nearest[min(i + 2 * _ROWS_AHEAD, end - 1)] * size
            for line in range(0, min(size, 1024), CACHE_LINE):
                prefetch(upcoming + line)
            copy(result + i * size, values + nearest[i] * size, size)


@inline
def _locate(job: _Lookup, i: int) -> int:
    """Writes where place i lies and how far it has moved on, and returns its nearest row."""
    first, last = job.first[job.clip[i]], job.last[job.clip[i]]
    period, periods = max(last, 1), 0.0
    if job.fps:
        position = job.seconds[i] * job.fps
        if job.loop and not 0 <= position < period:
            periods, position = divmod(position, float(period))
        whole, fraction = _split(position, period if job.loop else last, period - 1 if job.loop else last)
        wraps = job.loop and whole == period - 1
        lower, upper = first + whole, first if wraps else first + min(whole + 1, last)
        if job.keeps_places:
            job.lower[i], job.upper[i], job.fraction[i] = lower, upper, fraction
        row, periods = upper if fraction >= 0.5 else lower, periods + fraction * wraps
    elif job.loop:
        frame = job.frame[i]
        cycles, frame = (0, frame) if 0 <= frame < period else divmod(frame, period)  # Dividing is slow.
        row, periods = first + frame, float(cycles)
    else:
        row = first + min(max(job.frame[i], 0), last)
    if job.root_width:
        start = job.root + (first * job.root_width + job.column)
        for axis in range(3):
            travel = start[last * job.root_width + axis] - start[axis]
            job.shift[3 * i + axis] = periods * travel * (axis != job.up)
    return row


@inline
def _split(position: float, end: int, last_whole: int) -> tuple[int, float]:
    """The whole frames and the rest, of a position that is first cut to [0, end]. A NaN stays in the rest."""
    if position != position:
        return 0, position
    position = min(max(position, 0.0), float(end))
    whole = min(int(position), last_whole)
    return whole, position - whole


_PLAIN, _WXYZ, _XYZW, _ROTATION_VECTORS, _ANGLES, _QPOS, _MARKERS = range(len(CODES))


class _Blend(NamedTuple):
    """A `Blend` as its kernel takes it."""

    values: Values
    lower: Indices
    upper: Indices
    fraction: Doubles
    result: Values
    rows: int  # Of the result.
    width: int  # The elements of a row.
    kind: int
    tolerance: float


class _Move(NamedTuple):
    values: Values
    shift: Values  # Three numbers a row.
    rows: int
    width: int
    points: int  # The triples at a row's start that move.


class _ColumnOperands(NamedTuple):
    values: Bytes
    columns: Indices
    result: Bytes
    rows: int
    width: int  # Of the values.
    taken: int  # The number of columns.
    size: int  # The bytes of a column in one row.


class _Velocity(NamedTuple):
    """A `Velocity` as its kernel takes it."""

    values: Values
    first: Indices  # Each clip's first row.
    last: Indices  # The number of each clip's last frame, counted from that row.
    result: Values
    clips: int
    width: int  # The elements of a row of the values.
    result_width: int
    fps: float
    kind: int
    tolerance: float


@kernel
def _move(given: tuple) -> None:
    threads, arguments = unpack(given, _Move)
    parallel_for(threads, _move_rows, ceil_div(arguments.rows, _ROWS_PER_TASK), (arguments,))


@routine
def _move_rows(task: int, worker: int, job: _Move) -> None:
    for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, job.rows)):
        target, shift = job.values + row * job.width, job.shift + 3 * row
        x, y, z = shift[0], shift[1], shift[2]
        for i in range(0, 3 * job.points, 3):
            target[i], target[i + 1], target[i + 2] = target[i] + x, target[i + 1] + y, target[i + 2] + z


def take_columns(job: op.ColumnsJob) -> Tensor:
    values, result = job.values, empty(job.shape, job.values.dtype)
    size = values.shape[2:].numel() * values.itemsize
    operands = _ColumnOperands(
        values, job.columns, result, len(values), values.shape[1], len(job.columns), size
    )
    launch(_columns, operands, microseconds=result.numel() * 5e-4)
    return result


@kernel
def _columns(given: tuple) -> None:
    threads, arguments = unpack(given, _ColumnOperands)
    parallel_for(threads, _columns_of_rows, ceil_div(arguments.rows, _ROWS_PER_TASK), (arguments,))


@routine
def _columns_of_rows(task: int, worker: int, job: _ColumnOperands) -> None:
    first, end = task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, job.rows)
    size, lanes = job.size, lanes_of(job.values)
    for row in range(first, end):
        source, target = job.values + row * job.width * size, job.result + row * job.taken * size
        # A whole register is quicker than a few bytes. The columns that follow overwrite its excess.
        if size <= lanes <= (end - row - 1) * min(job.width, job.taken) * size:
            for i in range(job.taken):
                store(target, i * size, load(source, job.columns[i] * size))
        else:
            for i in range(job.taken):
                copy(target + i * size, source + job.columns[i] * size, size)


@kernel
def _blend(given: tuple) -> None:
    threads, arguments = unpack(given, _Blend)
    parallel_for(threads, _blend_rows, ceil_div(arguments.rows, _ROWS_PER_TASK), (arguments,))


@routine
def _blend_rows(task: int, worker: int, job: _Blend) -> None:
    values, lower, rows, width, lanes = job.values, job.lower, job.rows, job.width, lanes_of(job.values)
    kind, tolerance = job.kind, job.tolerance
    for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, rows)):
        before, after = values + lower[row] * width, values + job.upper[row] * width
        target, t = job.result + row * width, splat(values, job.fraction[row])
        upcoming = values + lower[min(row + _ROWS_AHEAD, rows - 1)] * width
        for i in range(0, min(2 * width, _PREFETCHED_REGISTERS * lanes), lanes):
            prefetch(upcoming + i)
        if _WXYZ <= kind <= _XYZW:
            _slerp_all(target, before, after, width, t, tolerance)
        elif kind == _ROTATION_VECTORS:
            for i in range(0, width, 3 * lanes):
                a, b = load_triples(before + i, width - i), load_triples(after + i, width - i)
                store_triples(target + i, _between_vectors(a, b, t, tolerance), width - i)
        else:
            for i in range(0, width, lanes):
                start, end = load_first(before, i, width - i), load_first(after, i, width - i)
                store_first(target, i, _between_numbers(start, end, t, kind), width - i)
            if kind == _QPOS:  # Its numbers 3 to 6 are the root's quaternion.
                _slerp_all(target + 3, before + 3, after + 3, 4, t, tolerance)


@inline
def _slerp_all(target: Span, before: Span, after: Span, width: int, t: Vector, tolerance: float) -> None:
    for i in range(0, width, 4 * lanes_of(target)):
        a, b = load_quaternions(before + i, width - i), load_quaternions(after + i, width - i)
        store_quaternions(target + i, slerp(a, b, t, tolerance), width - i)


@inline
def _between_numbers(a: Vector, b: Vector, t: Vector, kind: int) -> Vector:
    if kind == _MARKERS:  # A time at a frame keeps its markers, even if they are NaN in the other frame.
        a, b = select((a != a) & (t >= 1 - NEAR_A_FRAME), b, a), select((b != b) & (t <= NEAR_A_FRAME), a, b)
    return fma(t, wrap(b - a) if kind == _ANGLES else b - a, a)


@inline
def _between_vectors(a: Triples, b: Triples, t: Vector, tolerance: float) -> Triples:
    """The angle is at most π, unless that of `a` is not: then whole turns are added, to stay near `a`."""
    q = slerp(from_rotation_vectors(a, tolerance), from_rotation_vectors(b, tolerance), t, tolerance)
    v = to_rotation_vectors(q, tolerance)
    square = dot_triples(v, v)
    inverse = 1 / sqrt(square)
    turns = nearest((dot_triples(a, v) - square) * inverse * (1 / math.tau))
    follows = (dot_triples(a, a) > math.pi**2) & (square > SMALLEST_SQUARE)
    v = scaled(v, select(follows, fma(turns * math.tau, inverse, 1), 1))
    return select(t == 0, a[0], v[0]), select(t == 0, a[1], v[1]), select(t == 0, a[2], v[2])


def velocity(job: op.VelocityJob) -> Tensor:
    values = job.values
    if not fit_lanes(values):
        return op.velocity(job)
    result = empty(job.shape, values.dtype)
    arguments = _Velocity(
        values=values,
        first=job.first,
        last=job.last,
        result=result,
        clips=len(job.first),
        width=values.shape[1:].numel(),
        result_width=result.shape[1:].numel(),
        fps=job.fps,
        kind=CODES.index(job.kind),
        tolerance=tolerance_of(values),
    )
    launch(_velocity, arguments, values.dtype, result.numel() * 5e-4)
    return result


@kernel
def _velocity(given: tuple) -> None:
    threads, arguments = unpack(given, _Velocity)
    parallel_for(threads, _clip_velocity, arguments.clips, (arguments,))


@routine
def _clip_velocity(clip: int, worker: int, job: _Velocity) -> None:
    first, last = job.first[clip], job.last[clip]
    if last == 0:
        for i in range(job.result_width):
            job.result[first * job.result_width + i] = 0
    else:
        _differences(job, first, 1, 0, 1)
        _differences(job, first + 1, last - 1, 1, 1)
        _differences(job, first + last, 1, 1, 0)


@routine
def _differences(job: _Velocity, row: int, rows: int, back: int, ahead: int) -> None:
    """The velocities of `rows` rows from `row` on, each from the frames `back` before and `ahead` after it.

    The rows are one run of elements, so narrow ones still fill registers.
    """
    before, after = job.values + (row - back) * job.width, job.values + (row + ahead) * job.width
    target, count, lanes = job.result + row * job.result_width, rows * job.result_width, lanes_of(job.values)
    rate, kind, tolerance = splat(target, job.fps / (back + ahead)), job.kind, job.tolerance
    if _WXYZ <= kind <= _ROTATION_VECTORS:
        for i in range(0, count // 3, lanes):
            a, b = _rotations(before, i, count // 3, job), _rotations(after, i, count // 3, job)
            turn = to_rotation_vectors(multiply(b, (a[0], -a[1], -a[2], -a[3])), tolerance)
            store_triples(target + 3 * i, scaled(turn, rate), count - 3 * i)
    else:
        for i in range(0, count, lanes):
            step = load_first(after, i, count - i) - load_first(before, i, count - i)
            store_first(target, i, (wrap(step) if kind == _ANGLES else step) * rate, count - i)


@inline
def _rotations(source: Span, first: int, end: int, job: _Velocity) -> Quaternions:
    if job.kind == _ROTATION_VECTORS:
        return from_rotation_vectors(load_triples(source + 3 * first, 3 * (end - first)), job.tolerance)
    return to_wxyz(load_quaternions(source + 4 * first, 4 * (end - first)), job.kind == _XYZW)
