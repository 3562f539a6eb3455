"""The CPU kernel of frame stacks. It moves bytes, so one compilation serves every dtype and layout."""

from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.moves import WEAVE_WIDTH, bytes_at, copy, finish_streams, prefetch, stream, weave
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.pointers import spans
from trajops._runtime.cpu.span import Span, span
from trajops._runtime.memory import CACHE_LINE
from trajops._runtime.threads import Team
from trajops.rollout.stack._numba.steps import (
    SHAPE,
    Plan,
    Row,
    Step,
    entry,
    locate,
    moved,
    origin_of,
    reach_of,
    row_of,
    source_of,
)

MOST_WOVEN = 16  # Frames in a stack.
_TILE = 2048  # The bytes of each frame that are woven at a time.
SCRATCH = MOST_WOVEN * _TILE + CACHE_LINE  # For each thread.
_FETCHED_TOGETHER = 8
_TASKS_PER_THREAD = 8


class Weave(NamedTuple):
    """For chunks of a few bytes. The tuples' lengths are part of their type, and so constants."""

    slots: tuple[int, ...]
    chunk_bytes: tuple[int, ...]


@kernel
def stack_steps(team: Team, pointers: Plan, out: int, scratch: np.ndarray, sizes: Weave | None) -> bool:
    """Write every stack to the address `out`. Returns false, and writes nothing, if `at` is out of range."""
    plan = spans(pointers)
    for axis in range(plan.axes if plan.has_at else 0):
        size = entry(plan, SHAPE, axis)
        for index in range(axis * plan.stacks, (axis + 1) * plan.stacks):
            if not -size <= plan.at[index] < size:
                return False
    total = plan.stacks * plan.n * plan.chunks * plan.chunk
    tasks = min(plan.stacks, team.size * _TASKS_PER_THREAD) if total else 0
    parallel_for(team, _stack_share, tasks, (tasks, plan, bytes_at(out, total), span(scratch), sizes))
    return True


@routine
def _stack_share(
    task: int, worker: int, tasks: int, plan: Plan, out: Span, scratch: Span, sizes: Weave | None
) -> None:
    origin, row, last_axis = origin_of(plan), row_of(plan), plan.axes - 1
    size, width = plan.n * plan.chunks * plan.chunk, entry(plan, SHAPE, last_axis)
    begin, end = plan.stacks * task // tasks, plan.stacks * (task + 1) // tasks
    index = begin
    while index < end:
        if plan.has_at and (index - begin) % _FETCHED_TOGETHER == 0:
            _fetch_early(plan, row, origin, index, min(index + _FETCHED_TOGETHER, end))
        step = locate(plan, origin, index)
        for _ in range(1 if plan.has_at else min(width - index % width, end - index)):
            reach, target = reach_of(plan, row, step), out + index * size
            if sizes is not None:
                _weave_stack(plan, row, step, reach, target, scratch + worker * SCRATCH, sizes)
            elif plan.chunks == 1 and min(reach, step.t) == plan.n - 1 and not plan.streamed:
                _copy_unbroken(plan, row, step, target)
            else:
                _copy_stack(plan, row, step, reach, target)
            step = moved(plan, step, last_axis, 1)
            index += 1
    finish_streams()


@routine
def _fetch_early(plan: Plan, row: Row, origin: Step, begin: int, end: int) -> None:
    """Steps drawn from a large ring miss the cache and the page table. Prefetching overlaps the misses."""
    for index in range(begin, end):
        step = locate(plan, origin, index)
        prefetch(step.flags + step.t * row.flag_stride)
        prefetch(step.x + step.t * row.x_stride)
        if row.has_next:
            prefetch(step.next_frames + step.t * row.next_stride)
    size = min(plan.chunks * plan.chunk, 4 * CACHE_LINE)  # The hardware prefetches the rest of a long frame.
    for index in range(begin, end):
        step = locate(plan, origin, index)
        for t in range(max(step.t - plan.n + 1, 0), step.t + 1):
            for offset in range(0, size, CACHE_LINE):
                prefetch(step.x + (t * row.x_stride + offset))


@inline
def _copy_unbroken(plan: Plan, row: Row, step: Step, target: Span) -> None:
    """The usual stack: whole frames from consecutive steps."""
    frames = plan.n - row.has_next
    source = step.x + (step.t + 1 - frames) * row.x_stride
    if row.x_stride == plan.chunk:
        copy(target, source, frames * plan.chunk)
    else:
        for slot in range(frames):
            copy(target + slot * plan.chunk, source + slot * row.x_stride, plan.chunk)
    if row.has_next:
        copy(target + frames * plan.chunk, step.next_frames + step.t * row.next_stride, plan.chunk)


@inline
def _copy_stack(plan: Plan, row: Row, step: Step, reach: int, target: Span) -> None:
    for slot in range(plan.n):
        source, stride = source_of(plan, row, step, reach, slot)
        for chunk in range(plan.chunks):
            place = target + (chunk * plan.n + slot) * plan.chunk
            if plan.streamed:
                stream(place, source + chunk * stride, plan.chunk)
            else:
                copy(place, source + chunk * stride, plan.chunk)


@inline
def _weave_stack(
    plan: Plan, row: Row, step: Step, reach: int, target: Span, tiles: Span, sizes: Weave
) -> None:
    """Channels-last images: a tile of every frame goes to scratch memory, and is interleaved in registers.

    The last tile and the last group overlap those before them, so that none is partial.
    """
    n, size = len(sizes.slots), len(sizes.chunk_bytes)
    for begin in range(0, plan.chunks, _TILE // size):
        first = min(begin, plan.chunks - WEAVE_WIDTH)
        count = min(_TILE // size, plan.chunks - first)
        for slot in range(n):
            source, stride = source_of(plan, row, step, reach, slot)
            if stride == size:
                copy(tiles + slot * _TILE, source + first * size, count * size)
            else:
                for chunk in range(count):
                    copy(tiles + (slot * _TILE + chunk * size), source + (first + chunk) * stride, size)
        for group in range(0, count, WEAVE_WIDTH):
            chunk = min(group, count - WEAVE_WIDTH)
            place = target + (first + chunk) * n * size
            weave(place, tiles + chunk * size, _TILE, sizes.slots, sizes.chunk_bytes)
