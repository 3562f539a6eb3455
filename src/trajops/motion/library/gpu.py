"""The GPU body of a lookup: one launch for all fields.

A program is one warp. It finds the rows of a few places once, and then walks through their fields.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.gpu.jit import kernel, launch
from trajops.motion import clips as motion_clips
from trajops.motion.library.op import CODES, NEAR_A_FRAME, SMALLEST_SQUARE, LookupJob
from trajops.motion.rotations_gpu import (
    dot,
    from_rotation_vectors,
    load_vectors,
    nearest,
    slerp,
    store_vectors,
    to_rotation_vectors,
    widened,
    wrap,
)

# A program takes enough places for this many elements, unless they make more than this many pairs of a place
# and a field: each field keeps the places' rows in registers of its own.
_ELEMENTS, _PAIRS = 512, 16
_TILE = tl.constexpr(256)  # The elements that a warp loads at a time.
_WXYZ, _XYZW, _ROTATION_VECTORS, _ANGLES, _QPOS, _MARKERS = (
    tl.constexpr(CODES.index(kind))
    for kind in (
        *motion_clips.ORDERS,
        motion_clips.ROTATION_VECTORS,
        motion_clips.ANGLES,
        motion_clips.QPOS,
        motion_clips.MARKERS,
    )
)
_NEAR_A_FRAME, _SMALLEST_SQUARE = tl.constexpr(NEAR_A_FRAME), tl.constexpr(SMALLEST_SQUARE)
_TAU = tl.constexpr(math.tau)


def read(job: LookupJob) -> list[Tensor]:
    count, widths = job.clip.numel(), tuple(values.shape[1:].numel() for values in job.fields)
    results = [values.new_empty((*job.clip.shape, *values.shape[1:])) for values in job.fields]
    if count * sum(widths) == 0:
        return results
    # With two axes, a window of frames for each clip is still a view of its broadcast arguments.
    columns = job.clip.shape[-1] if job.clip.ndim else 1
    clip, position = job.clip.reshape(-1, columns), job.position.reshape(-1, columns)
    places = triton.next_power_of_2(
        min(triton.cdiv(_ELEMENTS, sum(widths)), triton.cdiv(_PAIRS, len(widths)))
    )
    launch(
        _read,
        triton.cdiv(count, places),
        clip=clip,
        position=position,
        fps=job.fps,
        first=job.first,
        last=job.last,
        root=None if job.root is None else job.root.contiguous(),
        fields=tuple(values.contiguous() for values in job.fields),
        results=tuple(results),
        count=count,
        columns=columns,
        clip0=clip.stride(0),
        clip1=clip.stride(1),
        position0=position.stride(0),
        position1=position.stride(1),
        clips=len(job.first),
        root_width=0 if job.root is None else job.root.shape[1:].numel(),
        root_column=job.column,
        up=job.up,
        WIDTHS=widths,
        KINDS=tuple(job.kinds),
        POINTS=tuple(job.points),
        LOOP=job.loop,
        PLACES=places,
        num_warps=1,
    )
    return results


@kernel
def _read(
    clip: tl.tensor,
    position: tl.tensor,
    fps: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    root: tl.tensor,
    fields: tl.tuple,
    results: tl.tuple,
    count: tl.int64,
    columns: tl.int64,
    clip0: tl.int64,
    clip1: tl.int64,
    position0: tl.int64,
    position1: tl.int64,
    clips: tl.int64,
    root_width: tl.int64,
    root_column: tl.int64,
    up: tl.int32,
    WIDTHS: tl.constexpr,
    KINDS: tl.constexpr,
    POINTS: tl.constexpr,
    LOOP: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    place = (tl.program_id(0).to(tl.int64) * PLACES + tl.arange(0, PLACES))[:, None]
    used, row = place < count, place // columns
    column = place - row * columns
    chosen = tl.minimum(tl.maximum(tl.load(clip + row * clip0 + column * clip1, used, 0), 0), clips - 1)
    start, end = tl.load(first + chosen), tl.load(last + chosen)
    given = tl.load(position + row * position0 + column * position1, used, 0)
    if fps is None:
        lower, periods = _locate_frame(given, end, LOOP)
        closest, closest_periods = lower, periods
    else:
        frames = given.to(tl.float64) * tl.load(fps)
        lower, upper, fraction, periods, wraps = _locate_time(frames, end, LOOP)
        closest = tl.where(fraction >= 0.5, upper, lower)
        closest_periods = tl.where(fraction == fraction, periods + (wraps & (fraction >= 0.5)), 0)
        periods += fraction * wraps
    travel = None if root is None else _travel(root + root_column, root_width, start, end, up)

    for i in tl.static_range(len(WIDTHS)):
        values, target = fields[i] + start * WIDTHS[i], results[i] + place * WIDTHS[i]
        if fps is None or not fields[i].dtype.element_ty.is_floating():
            _copy(target, values + closest * WIDTHS[i], used, closest_periods, travel, WIDTHS[i], POINTS[i])
        else:
            before, after = values + lower * WIDTHS[i], values + upper * WIDTHS[i]
            _blend(target, before, after, used, fraction, periods, travel, WIDTHS[i], KINDS[i], POINTS[i])


@triton.jit
def _locate_frame(frame: tl.tensor, end: tl.tensor, LOOP: tl.constexpr) -> tl.tuple:
    """The frame within the clip, and how many periods lie before it."""
    if LOOP:
        period = tl.maximum(end, 1)
        rest = frame % period  # Triton rounds a quotient toward zero.
        return tl.where(rest < 0, rest + period, rest), frame // period - (rest < 0).to(tl.int64)
    else:
        return tl.minimum(tl.maximum(frame, 0), end), tl.zeros_like(frame)


@triton.jit
def _locate_time(position: tl.tensor, end: tl.tensor, LOOP: tl.constexpr) -> tl.tuple:
    """The frames before and after, the way between them, the whole periods, and whether the second wraps."""
    span, periods = tl.maximum(end, 1) if LOOP else end, tl.zeros_like(position)
    length = span.to(tl.float64)
    if LOOP:
        periods = tl.floor(position / length)
        # Spelled out, or the compiler may fuse in the product that made the position, and miss a whole frame.
        position = tl.fma(-periods, length, position)
    position = tl.where(position < 0, 0, tl.where(position > length, length, position))  # A NaN stays.
    lower = tl.minimum(tl.where(position == position, position, 0).to(tl.int64), span - LOOP)
    # A period's last interval ends at frame 0 moved on, so that the motion has no jump.
    wraps = (lower == span - 1) & LOOP
    return lower, tl.where(wraps, 0, tl.minimum(lower + 1, end)), position - lower, periods, wraps


@triton.jit
def _travel(root: tl.tensor, width: tl.tensor, start: tl.tensor, end: tl.tensor, up: tl.tensor) -> tl.tuple:
    """How far the root moves in a period, along each axis but the vertical."""
    before, after = root + start * width, root + (start + end) * width
    return (
        (widened(tl.load(after)) - widened(tl.load(before))) * (up != 0),
        (widened(tl.load(after + 1)) - widened(tl.load(before + 1))) * (up != 1),
        (widened(tl.load(after + 2)) - widened(tl.load(before + 2))) * (up != 2),
    )


@triton.jit
def _shift(column: tl.tensor, periods: tl.tensor, travel: tl.tuple, POINTS: tl.constexpr) -> tl.tensor:
    along = tl.where(column % 3 == 0, travel[0], tl.where(column % 3 == 1, travel[1], travel[2]))
    return tl.where(column < 3 * POINTS, periods.to(along.dtype) * along, 0)


@triton.constexpr_function
def _tile_width(items: int, places: int, elements: int) -> int:
    """How many of a frame's items, each of so many elements, a warp takes at a time."""
    return max(min(triton.next_power_of_2(items), _TILE.value // (places * elements)), 1)


@triton.jit
def _copy(
    target: tl.tensor,
    source: tl.tensor,
    used: tl.tensor,
    periods: tl.tensor,
    travel: tl.tuple,
    WIDTH: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    STEP: tl.constexpr = _tile_width(WIDTH, used.shape[0], 1)
    for begin in range(0, WIDTH, STEP):
        column = begin + tl.arange(0, STEP)[None, :]
        mask = used & (column < WIDTH)
        values = tl.load(source + column, mask)
        if POINTS > 0:
            shift = _shift(column, periods, travel, POINTS)
            moved = widened(values) + shift
            tl.store(target + column, moved if values.dtype.is_floating() else nearest(moved), mask)
        else:
            tl.store(target + column, values, mask)


@triton.jit
def _blend(
    target: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    used: tl.tensor,
    fraction: tl.tensor,
    periods: tl.tensor,
    travel: tl.tuple,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    t = fraction.to(tl.float64 if target.dtype.element_ty == tl.float64 else tl.float32)
    if KIND >= _WXYZ and KIND <= _XYZW:
        _blend_rotations(target, before, after, used, t, WIDTH // 4, 4)
    elif KIND == _ROTATION_VECTORS:
        _blend_rotations(target, before, after, used, t, WIDTH // 3, 3)
    else:
        STEP: tl.constexpr = _tile_width(WIDTH, used.shape[0], 1)
        for begin in range(0, WIDTH, STEP):
            column = begin + tl.arange(0, STEP)[None, :]
            mask = used & (column < WIDTH)
            if KIND == _QPOS:
                mask &= (column < 3) | (column >= 7)
            a, b = widened(tl.load(before + column, mask)), widened(tl.load(after + column, mask))
            blended = _between_numbers(a, b, t, KIND)
            if POINTS > 0:
                tl.store(target + column, blended + _shift(column, periods, travel, POINTS), mask)
            else:
                tl.store(target + column, blended, mask)
        if KIND == _QPOS:
            _blend_rotations(target + 3, before + 3, after + 3, used, t, 1, 4)


@triton.jit
def _like(tile: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """In the tile's dtype. A comparison would round a plain float to float32."""
    return tl.full((), NUMBER, tile.dtype)


@triton.jit
def _between_numbers(a: tl.tensor, b: tl.tensor, t: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == _MARKERS:
        a, b = (
            tl.where((a != a) & (t >= _like(t, 1 - _NEAR_A_FRAME)), b, a),
            tl.where((b != b) & (t <= _like(t, _NEAR_A_FRAME)), a, b),
        )
    return a + t * (wrap(b - a) if KIND == _ANGLES else b - a)


@triton.jit
def _blend_rotations(
    target: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    used: tl.tensor,
    t: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """A frame's `COUNT` quaternions or rotation vectors, of `SIZE` numbers each."""
    STEP: tl.constexpr = _tile_width(COUNT, used.shape[0], 4)
    for begin in range(0, COUNT, STEP):
        item = begin + tl.arange(0, STEP)[None, :]
        mask = used & (item < COUNT)
        a, b = load_vectors(before + SIZE * item, mask, SIZE), load_vectors(after + SIZE * item, mask, SIZE)
        blended = slerp(a, b, t) if SIZE == 4 else _between_vectors(a, b, t)
        store_vectors(target + SIZE * item, blended, mask, SIZE)


@triton.jit
def _between_vectors(a: tl.tuple, b: tl.tuple, t: tl.tensor) -> tl.tuple:
    """The angle is at most π, unless that of `a` is not: then whole turns are added, to stay near `a`."""
    v = to_rotation_vectors(slerp(from_rotation_vectors(a), from_rotation_vectors(b), t))
    square = dot(v, v, 3)
    inverse = 1 / tl.sqrt(square)
    turns = nearest((dot(a, v, 3) - square) * inverse * (1 / _TAU))
    follows = (dot(a, a, 3) > _like(t, _TAU * _TAU / 4)) & (square > _like(t, _SMALLEST_SQUARE))
    scale = tl.where(follows, 1 + turns * _TAU * inverse, 1)
    return (
        tl.where(t == 0, a[0], v[0] * scale),
        tl.where(t == 0, a[1], v[1] * scale),
        tl.where(t == 0, a[2], v[2] * scale),
    )
