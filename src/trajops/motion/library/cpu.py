"""The CPU kernels that read a field: at rows, between rows, at columns, and its velocity."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.moves import copy, prefetch
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span, lanes_of, load, load_first, splat, store, store_first
from trajops._runtime.cpu.vector import Vector, fma, select, sqrt
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.memory import empty
from trajops._runtime.threads import Team, team_for
from trajops.motion.library import op
from trajops.motion.library.op import (
    CODES,
    NEAR_A_FRAME,
    SMALLEST_SQUARE,
    Locate,
    LookupJob,
    Places,
    Steps,
    read_in_steps,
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


class _Arguments(NamedTuple):
    """A `Locate` and its `Places`, as the kernel takes them."""

    first: Span
    last: Span
    clip: Span
    frame: Span  # The positions, if they are integers.
    position: Span  # The positions, if they are not.
    root: Span
    lower: Span
    upper: Span
    fraction: Span  # Float64, as the positions are on a CPU: a converted copy would lose what is written.
    shift: Span
    places: int
    between: bool  # Whether the positions are floats.
    loop: bool
    root_width: int  # 0 without a root.
    column: int
    up: int


def locate(job: Locate) -> Places:
    root, between, pointers = job.root, job.position.is_floating_point(), Pointers()
    if root is not None and root.dtype not in (torch.float32, torch.float64):
        return op.locate(job)
    count = len(job.clip)
    places = Places(
        lower=empty((count,), torch.int64),
        upper=empty((count * between,), torch.int64),
        fraction=empty((count * between,), job.position.dtype),
        shift=empty((0, 3), torch.float32) if root is None else empty((count, 3), compute_dtype(root.dtype)),
    )
    arguments = _Arguments(
        first=pointers.to(job.first),
        last=pointers.to(job.last),
        clip=pointers.to(job.clip),
        frame=pointers.to(None if between else job.position, torch.int64),
        position=pointers.to(job.position if between else None, torch.float64),
        root=pointers.to(root, places.shift.dtype),
        lower=pointers.to(places.lower),
        upper=pointers.to(places.upper),
        fraction=pointers.to(places.fraction if between else None, torch.float64),
        shift=pointers.to(places.shift),
        places=count,
        between=between,
        loop=job.loop,
        root_width=0 if root is None else root.shape[1:].numel(),
        column=job.column,
        up=job.up,
    )
    _locate(arguments)
    return places


@kernel
def _locate(arguments: _Arguments) -> None:
    job = spans(arguments)
    for i in range(job.places):
        first, last = job.first[job.clip[i]], job.last[job.clip[i]]
        period, periods = max(last, 1), 0.0
        if job.between:
            position = job.position[i]
            if job.loop and not 0 <= position < period:
                periods, position = divmod(position, float(period))
            whole, fraction = _split(position, period if job.loop else last, period - 1 if job.loop else last)
            wraps = job.loop and whole == period - 1
            job.lower[i], job.upper[i] = first + whole, first if wraps else first + min(whole + 1, last)
            job.fraction[i] = fraction
            periods += fraction * wraps
        elif job.loop:
            frame = job.frame[i]
            cycles, frame = (0, frame) if 0 <= frame < period else divmod(frame, period)  # Dividing is slow.
            job.lower[i], periods = first + frame, float(cycles)
        else:
            job.lower[i] = first + min(max(job.frame[i], 0), last)
        if job.root_width:
            start = job.root + (first * job.root_width + job.column)
            for axis in range(3):
                travel = start[last * job.root_width + axis] - start[axis]
                job.shift[3 * i + axis] = periods * travel * (axis != job.up)


@inline
def _split(position: float, end: int, last_whole: int) -> tuple[int, float]:
    """The whole frames and the rest, of a position that is first cut to [0, end]. A NaN stays in the rest."""
    if position != position:
        return 0, position
    position = min(max(position, 0.0), float(end))
    whole = min(int(position), last_whole)
    return whole, position - whole


_PLAIN, _WXYZ, _XYZW, _ROTATION_VECTORS, _ANGLES, _QPOS, _MARKERS = range(len(CODES))
_ROWS_PER_TASK = 256
_ROWS_AHEAD, _PREFETCHED_REGISTERS = 4, 32


class _Blend(NamedTuple):
    """A `Blend` as its kernel takes it."""

    values: Span
    lower: Span
    upper: Span
    fraction: Span
    result: Span
    rows: int  # Of the result.
    width: int  # The elements of a row.
    kind: int
    tolerance: float


class _Move(NamedTuple):
    values: Span
    shift: Span  # Three numbers a row.
    rows: int
    width: int
    points: int  # The triples at a row's start that move.


class _Columns(NamedTuple):
    values: Span
    columns: Span
    result: Span
    rows: int
    width: int  # Of the values.
    taken: int  # The number of columns.
    size: int  # The bytes of a column in one row.


class _Velocity(NamedTuple):
    """A `Velocity` as its kernel takes it."""

    values: Span
    first: Span  # Each clip's first row.
    last: Span  # The number of each clip's last frame, counted from that row.
    result: Span
    clips: int
    width: int  # The elements of a row of the values.
    result_width: int
    fps: float
    kind: int
    tolerance: float


def read(job: LookupJob) -> list[Tensor]:
    return read_in_steps(job, Steps(locate, gather, blend))


def gather(job: op.Gather) -> Tensor:
    """Torch's kernel, writing to huge pages: faulting small pages in would take longer than the copy."""
    if job.shift is not None and not fit_lanes(job.values):
        return op.gather(job)
    result = empty((len(job.rows), *job.values.shape[1:]), job.values.dtype)
    return _moved(torch.index_select(job.values.detach(), 0, job.rows, out=result), job.shift, job.points)


def _moved(rows: Tensor, shift: Tensor | None, points: int) -> Tensor:
    if shift is not None:
        pointers = Pointers()
        arguments = _Move(
            pointers.to(rows), pointers.to(shift, rows.dtype), len(rows), rows.shape[1:].numel(), points
        )
        _move(team_for(len(rows) * points * 2e-3), arguments)
    return rows


@kernel
def _move(team: Team, arguments: _Move) -> None:
    parallel_for(team, _move_rows, ceil_div(arguments.rows, _ROWS_PER_TASK), (spans(arguments),))


@routine
def _move_rows(task: int, worker: int, job: _Move) -> None:
    for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, job.rows)):
        target, shift = job.values + row * job.width, job.shift + 3 * row
        x, y, z = shift[0], shift[1], shift[2]
        for i in range(0, 3 * job.points, 3):
            target[i], target[i + 1], target[i + 2] = target[i] + x, target[i + 1] + y, target[i + 2] + z


def take_columns(job: op.ColumnsJob) -> Tensor:
    values, pointers = job.values.detach().contiguous(), Pointers()
    result = empty(job.shape, values.dtype)
    source, target = (pointers.to(x.view(-1).view(torch.uint8)) for x in (values, result))
    size = values.shape[2:].numel() * values.itemsize
    arguments = _Columns(source, pointers.to(job.columns), target, *values.shape[:2], len(job.columns), size)
    _columns(team_for(result.numel() * 5e-4), arguments)
    return result


@kernel
def _columns(team: Team, arguments: _Columns) -> None:
    parallel_for(team, _columns_of_rows, ceil_div(arguments.rows, _ROWS_PER_TASK), (spans(arguments),))


@routine
def _columns_of_rows(task: int, worker: int, job: _Columns) -> None:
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


def blend(job: op.Blend) -> Tensor:
    values, pointers = job.values, Pointers()
    if not fit_lanes(values):
        return op.blend(job)
    result = empty((len(job.lower), *values.shape[1:]), values.dtype)
    arguments = _Blend(
        values=pointers.to(values),
        lower=pointers.to(job.lower),
        upper=pointers.to(job.upper),
        fraction=pointers.to(job.fraction, torch.float64),
        result=pointers.to(result),
        rows=len(result),
        width=values.shape[1:].numel(),
        kind=CODES.index(job.kind),
        tolerance=tolerance_of(values),
    )
    _blend(team_for(result.numel() * 5e-4), arguments)
    return _moved(result, job.shift, job.points)


@kernel
def _blend(team: Team, arguments: _Blend) -> None:
    parallel_for(team, _blend_rows, ceil_div(arguments.rows, _ROWS_PER_TASK), (spans(arguments),))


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
    values, pointers = job.values, Pointers()
    if not fit_lanes(values):
        return op.velocity(job)
    result = empty(job.shape, values.dtype)
    arguments = _Velocity(
        values=pointers.to(values),
        first=pointers.to(job.first),
        last=pointers.to(job.last),
        result=pointers.to(result),
        clips=len(job.first),
        width=values.shape[1:].numel(),
        result_width=result.shape[1:].numel(),
        fps=job.fps,
        kind=CODES.index(job.kind),
        tolerance=tolerance_of(values),
    )
    _velocity(team_for(result.numel() * 5e-4), arguments)
    return result


@kernel
def _velocity(team: Team, arguments: _Velocity) -> None:
    parallel_for(team, _clip_velocity, arguments.clips, (spans(arguments),))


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
