"""The CPU kernels of the stacks in `op.py`, and of their gradient. They take strides, so copy no view."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.launch import (
    Bytes,
    Indices,
    Scratch,
    Values,
    launch,
    unpack,
)
from trajops._runtime.cpu.moves import (
    INTERLEAVE_WIDTH,
    bytes_at,
    copy,
    finish_streams,
    interleave,
    prefetch,
    stream,
)
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, lanes_of, load_first, store_first
from trajops._runtime.memory import CACHE_LINE
from trajops._runtime.threads import threads_for
from trajops.episodes.layout import wrapped_indices
from trajops.rollout.stack import op
from trajops.rollout.stack.op import StackJob, UnstackJob

# The rows of the plan's table. Each has a column for every leading axis, with its size or its stride in
# elements, and a last one for the operand's address, 0 if it is absent.
SHAPE, X, FLAGS, NEXT, HISTORY, EDGE = range(6)


class StackPlan(NamedTuple):
    """What all steps share. Sizes are in bytes, and a stack is `[chunks, n, chunk]`."""

    table: Span
    axes: int
    time_dim: int
    stacks: int
    n: int
    chunks: int
    chunk: int
    itemsize: int
    are_dones: bool
    circular: bool
    streamed: bool
    at: Indices
    has_at: bool
    constant: Bytes
    has_constant: bool
    out: Bytes
    scratch: Scratch
    interleave: Any  # An `Interleaving`, or None.


class StackRow(NamedTuple):
    """What is the same in every row: its steps, the bytes between them, and which operands it has."""

    steps: int
    x_stride: int
    flag_stride: int
    next_stride: int
    has_next: bool
    has_history: bool
    has_edge: bool


class Step(NamedTuple):
    """One step `t`, and each operand at step 0 of its row."""

    t: int
    x: Span
    flags: Span
    next_frames: Span
    history: Span
    edge: Span


@inline
def entry(plan: StackPlan, operand: int, column: int) -> int:
    return plan.table[operand * (plan.axes + 1) + column]


@inline
def row_of(plan: StackPlan) -> StackRow:
    return StackRow(
        entry(plan, SHAPE, plan.time_dim),
        entry(plan, X, plan.time_dim) * plan.itemsize,
        entry(plan, FLAGS, plan.time_dim),
        entry(plan, NEXT, plan.time_dim) * plan.itemsize,
        entry(plan, NEXT, plan.axes) != 0,
        entry(plan, HISTORY, plan.axes) != 0,
        entry(plan, EDGE, plan.axes) != 0,
    )


@inline
def origin_of(plan: StackPlan) -> Step:
    """Step 0 of the first row."""
    frame = plan.chunks * plan.chunk
    return Step(
        0,
        _operand(plan, X, plan.itemsize, frame),
        _operand(plan, FLAGS, 1, 1),
        _operand(plan, NEXT, plan.itemsize, frame),
        _operand(plan, HISTORY, plan.itemsize, plan.n * frame),
        _operand(plan, EDGE, 1, 1),
    )


@routine
def _operand(plan: StackPlan, operand: int, itemsize: int, step_bytes: int) -> Span:
    size = step_bytes
    for axis in range(plan.axes):
        size += (entry(plan, SHAPE, axis) - 1) * entry(plan, operand, axis) * itemsize
    return bytes_at(entry(plan, operand, plan.axes), size)


@inline
def moved(plan: StackPlan, step: Step, axis: int, by: int) -> Step:
    """The step that lies `by` places further along a leading axis."""
    if axis == plan.time_dim:
        return Step(step.t + by, step.x, step.flags, step.next_frames, step.history, step.edge)
    return Step(
        step.t,
        step.x + by * entry(plan, X, axis) * plan.itemsize,
        step.flags + by * entry(plan, FLAGS, axis),
        step.next_frames + by * entry(plan, NEXT, axis) * plan.itemsize,
        step.history + by * entry(plan, HISTORY, axis) * plan.itemsize,
        step.edge + by * entry(plan, EDGE, axis),
    )


@inline
def locate(plan: StackPlan, origin: Step, index: int) -> Step:
    """The step whose stack the result holds at `index`."""
    step = origin
    for axis in range(plan.axes - 1, -1, -1):
        size = entry(plan, SHAPE, axis)
        if plan.has_at:
            place = plan.at[axis * plan.stacks + index]
            place += size if place < 0 else 0
        else:
            index, place = index // size, index % size
        step = moved(plan, step, axis, place)
    return step


@inline
def reach_of(plan: StackPlan, row: StackRow, step: Step) -> int:
    """How many steps back the episode goes, up to n - 1."""
    t, reach = step.t, 0
    while reach < plan.n - 1:
        marked = t - plan.are_dones  # The flag that says whether step t starts an episode.
        if t == 0:
            if not (plan.circular or row.has_history):
                break
            if (plan.circular or plan.are_dones) and row.has_edge and step.edge[0]:
                break
            if not plan.circular:
                return reach if marked == 0 and step.flags[0] else plan.n - 1
            t, marked = row.steps, marked + row.steps * plan.are_dones
        if step.flags[marked * row.flag_stride]:
            break
        t, reach = t - 1, reach + 1
    return reach


@inline
def source_of(plan: StackPlan, row: StackRow, step: Step, reach: int, slot: int) -> tuple[Span, int]:
    """The frame for a slot, and the bytes between its chunks."""
    back = plan.n - 1 - slot - row.has_next
    if back < 0:
        return step.next_frames + step.t * row.next_stride, plan.chunk
    if back > reach and plan.has_constant:
        return plan.constant, plan.chunk
    t = step.t - min(back, reach)
    if t < 0:
        if not plan.circular:
            return step.history + (plan.n + t) * plan.chunk, plan.n * plan.chunk
        t %= row.steps
    return step.x + t * row.x_stride, plan.chunk


MOST_INTERLEAVED = 16  # Frames in a stack.
_TILE = 2048  # The bytes of each frame that are interleaved at a time.
SCRATCH = MOST_INTERLEAVED * _TILE + CACHE_LINE  # For each thread.
_FETCHED_TOGETHER = 8
_TASKS_PER_THREAD = 8


class Interleaving(NamedTuple):
    """For chunks of a few bytes. The tuples' lengths are part of their type, and so constants."""

    slots: tuple[int, ...]
    chunk_bytes: tuple[int, ...]


@kernel
def _stack(given: tuple) -> bool:
    """Write every stack. Returns false, and writes nothing, if `at` is out of range."""
    threads, plan = unpack(given, StackPlan)
    for axis in range(plan.axes if plan.has_at else 0):
        size = entry(plan, SHAPE, axis)
        for index in range(axis * plan.stacks, (axis + 1) * plan.stacks):
            if not -size <= plan.at[index] < size:
                return False
    total = plan.stacks * plan.n * plan.chunks * plan.chunk
    tasks = min(plan.stacks, threads.size * _TASKS_PER_THREAD) if total else 0
    parallel_for(threads, _stack_share, tasks, (tasks, plan, plan.out, plan.scratch, plan.interleave))
    return True


@routine
def _stack_share(
    task: int, worker: int, tasks: int, plan: StackPlan, out: Span, scratch: Span, sizes: Interleaving | None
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
                _interleave_stack(plan, row, step, reach, target, scratch + worker * SCRATCH, sizes)
            elif plan.chunks == 1 and min(reach, step.t) == plan.n - 1 and not plan.streamed:
                _copy_unbroken(plan, row, step, target)
            else:
                _copy_stack(plan, row, step, reach, target)
            step = moved(plan, step, last_axis, 1)
            index += 1
    finish_streams()


@routine
def _fetch_early(plan: StackPlan, row: StackRow, origin: Step, begin: int, end: int) -> None:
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
def _copy_unbroken(plan: StackPlan, row: StackRow, step: Step, target: Span) -> None:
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
def _copy_stack(plan: StackPlan, row: StackRow, step: Step, reach: int, target: Span) -> None:
    for slot in range(plan.n):
        source, stride = source_of(plan, row, step, reach, slot)
        for chunk in range(plan.chunks):
            place = target + (chunk * plan.n + slot) * plan.chunk
            if plan.streamed:
                stream(place, source + chunk * stride, plan.chunk)
            else:
                copy(place, source + chunk * stride, plan.chunk)


@inline
def _interleave_stack(
    plan: StackPlan, row: StackRow, step: Step, reach: int, target: Span, tiles: Span, sizes: Interleaving
) -> None:
    """Channels-last images: a tile of every frame goes to scratch memory, and is interleaved in registers.

    The last tile and the last group overlap those before them, so that none is partial.
    """
    n, size = len(sizes.slots), len(sizes.chunk_bytes)
    for begin in range(0, plan.chunks, _TILE // size):
        first = min(begin, plan.chunks - INTERLEAVE_WIDTH)
        count = min(_TILE // size, plan.chunks - first)
        for slot in range(n):
            source, stride = source_of(plan, row, step, reach, slot)
            if stride == size:
                copy(tiles + slot * _TILE, source + first * size, count * size)
            else:
                for chunk in range(count):
                    copy(tiles + (slot * _TILE + chunk * size), source + (first + chunk) * stride, size)
        for group in range(0, count, INTERLEAVE_WIDTH):
            chunk = min(group, count - INTERLEAVE_WIDTH)
            place = target + (first + chunk) * n * size
            interleave(place, tiles + chunk * size, _TILE, sizes.slots, sizes.chunk_bytes)


_BYTES_PER_MICROSECOND = 20_000
_STEP_BYTES = 200  # What a copy moves in the time that it takes to find a step's frames.
_STREAM_FROM = 24 << 20  # A larger result would leave the cache before anything reads it.
_SHORTEST_STREAM = 2048  # Streaming shorter chunks would write too many partial cache lines.


def stack(job: StackJob) -> Tensor:
    return op.run_kernel(_run, job)


def stack_into(job: StackJob) -> None:
    op.run_kernel_into(_run, job)


def _run(job: StackJob, out: Tensor) -> None:
    n, flags, itemsize = job.n, job.flags, out.itemsize
    chunks, elements = job.chunks()
    chunk, stacks = elements * itemsize, math.prod(job.steps_shape())
    constant = None if job.fill is None else out.new_full((chunks * elements,), job.fill)
    threads = threads_for(stacks * (_STEP_BYTES + chunks * n * chunk) / _BYTES_PER_MICROSECOND)
    interleaved = (
        1 < n <= MOST_INTERLEAVED and 0 < chunk < 16 and n * chunk <= 64 and chunks >= INTERLEAVE_WIDTH
    )
    plan = StackPlan(
        table=_table(job),
        axes=flags.ndim,
        time_dim=job.time_dim,
        stacks=stacks,
        n=n,
        chunks=chunks,
        chunk=chunk,
        itemsize=itemsize,
        are_dones=job.are_dones,
        circular=job.circular,
        streamed=out.nbytes >= _STREAM_FROM and chunk >= _SHORTEST_STREAM,
        at=job.at,
        has_at=job.at is not None,
        constant=constant,
        has_constant=constant is not None,
        out=out,
        scratch=threads.size * SCRATCH,
        interleave=Interleaving(slots=(0,) * n, chunk_bytes=(0,) * chunk) if interleaved else None,
    )
    if not launch(_stack, plan, threads=threads) and job.at is not None:
        wrapped_indices(job.at, flags.shape)  # It raises, and names the index.


def _table(job: StackJob) -> np.ndarray:
    """The rows of `Plan.table`. History and edge have no time axis, so its stride is 0."""
    axes, time_dim = job.flags.ndim, job.time_dim
    table, absent = [*job.flags.shape, 0], (0,) * (axes + 1)
    for tensor in (job.x, job.flags, job.next_frames):
        table += absent if tensor is None else (*tensor.stride()[:axes], tensor.data_ptr())
    for tensor in (job.history, job.edge):
        if tensor is None:
            table += absent
        else:
            strides = tensor.stride()
            table += (*strides[:time_dim], 0, *strides[time_dim : axes - 1], tensor.data_ptr())
    return np.array(table, np.int64)


_ELEMENTS_PER_MICROSECOND = 3000


class _Sum(NamedTuple):
    gradient: Values  # [stacks, chunks, n, elements]
    sources: Indices  # [stacks, n]
    sums: Values  # [frames, chunks, elements]
    stacks: int
    chunks: int
    n: int
    elements: int
    frames: int


def add_to_frames(job: UnstackJob) -> Tensor:
    if job.gradient.dtype not in (torch.float32, torch.float64):
        return op.add_to_frames(job)
    stacks, chunks, n, elements = job.gradient.shape
    sums = memory.empty((job.frames, chunks, elements), job.gradient.dtype).zero_()
    operands = _Sum(
        gradient=job.gradient,
        sources=job.sources,
        sums=sums,
        stacks=stacks,
        chunks=chunks,
        n=n,
        elements=elements,
        frames=job.frames,
    )
    launch(_add_slots, operands, sums.dtype, job.gradient.numel() / _ELEMENTS_PER_MICROSECOND)
    return sums


@kernel
def _add_slots(given: tuple) -> None:
    threads, operands = unpack(given, _Sum)
    parallel_for(threads, _add_share, threads.size, (threads.size, operands))


@routine
def _add_share(task: int, worker: int, tasks: int, operands: _Sum) -> None:
    """Each task owns a range of the frames, so no two add to the same one, and sums have a fixed order."""
    chunks, n, elements = operands.chunks, operands.n, operands.elements
    begin, end = operands.frames * task // tasks, operands.frames * (task + 1) // tasks
    for stack in range(operands.stacks):
        for slot in range(n):
            frame = operands.sources[stack * n + slot]
            for chunk in range(chunks if begin <= frame < end else 0):
                part = operands.gradient + ((stack * chunks + chunk) * n + slot) * elements
                total = operands.sums + (frame * chunks + chunk) * elements
                for i in range(0, elements, lanes_of(total)):
                    rest = elements - i
                    store_first(total, i, load_first(total, i, rest) + load_first(part, i, rest), rest)
