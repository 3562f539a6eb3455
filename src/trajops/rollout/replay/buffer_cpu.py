"""The CPU kernels of `ReplayBuffer`. `buffer_op.py` describes its marks and transitions.

They move bytes, so one compilation serves every dtype and any number of columns. A *row* is a slot times
num_envs, plus an environment.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.moves import bytes_at, copy, finish_streams, prefetch, stream
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span, keep_alive, span, span_at
from trajops._runtime.memory import CACHE_LINE, recycled
from trajops._runtime.threads import Threads, threads_for
from trajops.rollout.replay.buffer_op import (
    DONE,
    EXTRA,
    START,
    TERMINATED,
    TRUNCATED,
    DrawJob,
    StoreJob,
    ends_at_extra_step,
    result_kinds,
)
from trajops.rollout.replay.cpu import admit, draw, tree_at
from trajops.rollout.replay.op import NothingToDrawError

_BYTES_PER_MICROSECOND = 5000
_TASKS_PER_THREAD = 4
# Long frames go past the cache if a column's stacks, and the frames that they are read from, would not fit
# it.
_STREAM_FROM, _SHORTEST_STREAM = 8 << 20, 2048
_AHEAD = 4  # Transitions whose frames are on their way from memory at one time.
_FETCHED = 4 * CACHE_LINE  # Of each frame. The hardware prefetches the rest of a long one.


def store(job: StoreJob) -> None:
    ring, terminated, truncated = job.ring, job.terminated.contiguous(), job.truncated.contiguous()
    size, given = terminated.numel(), list(map(Tensor.contiguous, job.values))
    table: list[int] = []
    for column, value in zip((ring.rewards, *job.columns), given, strict=True):
        table += column.data_ptr(), value.data_ptr(), value.nbytes // size
    has_final = 0 if job.has_final is None else job.has_final.data_ptr()
    addresses = (
        ring.tree.data_ptr(),
        ring.marks.data_ptr(),
        terminated.data_ptr(),
        truncated.data_ptr(),
        has_final,
    )
    wrong = _store(np.array(table), addresses, tuple(job.layout), job.added, size, job.next_step, job.slices)
    if wrong >= 0:
        raise ends_at_extra_step(job, wrong)


@kernel
def _store(
    table: np.ndarray, addresses: tuple, layout: tuple, added: int, size: int, next_step: bool, slices: bool
) -> int:
    """`table` has each column's address, its new values' address, and the bytes of a row.

    Returns the index of a flag that is set at an extra step, with nothing changed, or else -1.
    """
    tree = tree_at(addresses[0], layout)
    num_envs, rows = tree.num_envs, tree.capacity * tree.num_envs
    held, terminated, truncated = (
        bytes_at(addresses[1], rows),
        bytes_at(addresses[2], size),
        bytes_at(addresses[3], size),
    )
    has_final, memory = bytes_at(addresses[4], size), np.empty(2 * size, np.uint8)
    marks, drawable, newest = span(memory), span(memory) + size, held + (added - 1) % tree.capacity * num_envs
    for i in range(size):
        previous = newest[i] if i < num_envs else marks[i - num_envs]
        mark = TERMINATED if terminated[i] else TRUNCATED if truncated[i] else 0
        if next_step:
            if previous & (TERMINATED | TRUNCATED) and not previous & DONE:
                if mark:
                    return i
                mark = EXTRA | DONE
        elif mark:
            mark = (mark if mark == TERMINATED or (addresses[4] and has_final[i]) else EXTRA) | DONE
        marks[i] = mark | (START if previous & DONE else 0)

    waiting, row = tree.wait * num_envs, (added - tree.wait) % tree.capacity * num_envs
    for i in range(size):
        mark = held[row + i - (rows if row + i >= rows else 0)] if i < waiting else marks[i - waiting]
        drawable[i] = slices or not mark & EXTRA
    admit(tree, added, size // num_envs, drawable)

    skipped = max(size - rows, 0)
    row = (added * num_envs + skipped) % rows
    _copy_to_ring(held, rows, row, marks + skipped, size - skipped)
    for at in range(0, len(table), 3):
        width = table[at + 2]
        column, values = bytes_at(table[at], rows * width), bytes_at(table[at + 1], size * width)
        _copy_to_ring(column, rows * width, row * width, values + skipped * width, (size - skipped) * width)
    keep_alive(memory)
    return -1


@routine
def _copy_to_ring(ring: Span, size: int, begin: int, source: Span, count: int) -> None:
    before_end = min(count, size - begin)
    copy(ring + begin, source, before_end)
    copy(ring, source + before_end, count - before_end)


class _Held(NamedTuple):
    marks: Span
    rewards: Span
    final_places: Span
    finals: int
    rows: int
    num_envs: int
    frames: int


def gather(job: DrawJob) -> list[Tensor]:
    results = [recycled(shape, dtype) for shape, dtype in result_kinds(job)]
    out, parts, items = [result.data_ptr() for result in results], len(job.finals), results[2].numel()
    ring, rows = job.ring, job.layout[0] * job.layout[1]
    table: list[int] = []
    moved = 0
    for index, column in enumerate(job.columns):
        if index < parts:
            table += (
                column.data_ptr(),
                column.nbytes // rows,
                out[6 + index],
                out[6 + parts + index],
                job.finals[index].data_ptr(),
            )
        else:
            table += column.data_ptr(), column.nbytes // rows, out[6 + parts + index], 0, 0
        moved += results[6 + parts + index].nbytes
    addresses = (
        ring.tree.data_ptr(),
        ring.marks.data_ptr(),
        ring.rewards.data_ptr(),
        job.final_places.data_ptr(),
        job.uniforms.data_ptr(),
        *out[:6],
    )
    numbers = job.added, job.uniforms.shape[0], items, job.length, job.n_step, job.final_count
    threads = tuple(threads_for(moved / _BYTES_PER_MICROSECOND))
    if not _gather(threads, np.array(table), addresses, tuple(job.layout), numbers, job.beta, job.gamma):
        raise NothingToDrawError
    return results


@kernel
def _gather(
    threads: tuple,
    table: np.ndarray,
    addresses: tuple,
    layout: tuple,
    numbers: tuple,
    beta: float,
    gamma: float,
) -> bool:
    """Returns whether any entry can be drawn.

    For each column, `table` has its address, the bytes of a row, and the addresses of its results, of its
    next stacks and of its finals. A field has neither of the last two.
    """
    added, count, items, length, n_step, finals = numbers
    tree, places = tree_at(addresses[0], layout), span_at(addresses[5], count, np.int64)
    uniforms, weights = span_at(addresses[4], count, np.float64), span_at(addresses[6], count, np.float32)
    if not draw(tree, added, beta, uniforms, count, places, weights):
        return False
    rows, num_envs, frames = tree.capacity * tree.num_envs, tree.num_envs, tree.history + 1
    marks, rewards = bytes_at(addresses[1], rows), span_at(addresses[2], rows, np.float32)
    held = _Held(marks, rewards, span_at(addresses[3], finals, np.int64), finals, rows, num_envs, frames)
    reward, discount = span_at(addresses[7], items, np.float32), span_at(addresses[8], items, np.float32)
    steps, slice_marks = span_at(addresses[9], items, np.int64), bytes_at(addresses[10], (length + 1) * count)

    firsts = np.empty(count, np.int64)
    for i in range(count):
        firsts[i] = places[i] % rows
        for step in range(1 - frames, n_step + 1):
            prefetch(marks + (firsts[i] + step * num_envs))
        for step in range(n_step):
            prefetch(rewards + (firsts[i] + step * num_envs))
    # For each transition, slice by slice: the rows of its stack, then those of its next stack.
    sources, span_of = np.empty(2 * frames * items, np.int64), max(length, 1)
    for i in range(count):
        row = firsts[i]
        for t in range(length + 1):
            slice_marks[t * count + i] = marks[row]
            if t < span_of:
                own, item = span(sources) + 2 * frames * (i * span_of + t), t * count + i
                reward[item], discount[item], steps[item] = _plan(
                    held, row, places[i] + t * num_envs, n_step, gamma, own
                )
            row = _later(held, row)
    tasks = min(count, threads[0] * _TASKS_PER_THREAD if threads[0] > 1 else 1)
    parallel_for(
        Threads(*threads),
        _copy_slices,
        tasks,
        ((tasks, count, span_of, len(table)), held, span(table), span(sources)),
    )
    keep_alive(sources)
    return True


@inline
def _later(held: _Held, row: int) -> int:
    row += held.num_envs
    return row - held.rows if row >= held.rows else row


@inline
def _plan(
    held: _Held, row: int, place: int, n_step: int, gamma: float, sources: Span
) -> tuple[float, float, int]:
    """A transition's reward, discount and steps. Fills its `sources`, where -1 - k stands for final k."""
    frames, later = held.frames, sources + held.frames
    _walk_back(held, row, sources, frames)
    reward, discount, steps, mark = 0.0, 1.0, 0, held.marks[row]
    while steps < n_step and not mark & EXTRA:
        reward, discount, steps = reward + discount * held.rewards[row], discount * gamma, steps + 1
        if mark & TERMINATED:
            break
        if mark & DONE:
            _walk_back(held, row, later, frames - 1)
            later[frames - 1] = -1 - _final_at(held, place + (steps - 1) * held.num_envs)
            return reward, discount, steps
        row = _later(held, row)
        mark = held.marks[row] & EXTRA if steps == n_step else held.marks[row]
    if steps and not mark & TERMINATED:
        _walk_back(held, row, later, frames)
        return reward, discount, steps
    for slot in range(frames):
        later[slot] = sources[slot]
    return reward, 0.0, max(steps, 1)


@inline
def _walk_back(held: _Held, row: int, sources: Span, frames: int) -> None:
    """The rows of so many frames up to `row`, oldest first, with the episode's first frame as padding."""
    for slot in range(frames - 1, -1, -1):
        sources[slot] = row
        if not held.marks[row] & START:
            row += held.rows - held.num_envs if row < held.num_envs else -held.num_envs


@inline
def _final_at(held: _Held, place: int) -> int:
    low, high = 0, held.finals - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if held.final_places[middle] < place else (low, middle)
    return low


@routine
def _copy_slices(task: int, worker: int, sizes: tuple, held: _Held, table: Span, sources: Span) -> None:
    tasks, count, length, entries = sizes
    begin, end, frames = count * task // tasks, count * (task + 1) // tasks, held.frames
    for at in range(0, entries, 5):
        width, is_stacked = table[at + 1], table[at + 3] != 0
        # A field takes one row: the newest of the transition's own stack.
        first, last, kept = (0, 2 * frames, frames) if is_stacked else (frames - 1, frames, 1)
        column, finals = bytes_at(table[at], held.rows * width), bytes_at(table[at + 4], held.finals * width)
        out, next_out = (
            bytes_at(table[at + 2], count * length * kept * width),
            bytes_at(table[at + 3], count * length * kept * width),
        )
        streamed = width >= _SHORTEST_STREAM and count * length * (last - first) * width >= _STREAM_FROM
        ahead = _AHEAD * 2 * frames // (last - first)
        for i in range(begin, end):
            for t in range(length):
                index = i * length + t
                for slot in range(first, last if index + ahead < end * length else first):
                    coming = column + sources[2 * frames * (index + ahead) + slot] * width
                    for offset in range(0, min(width + CACHE_LINE - 1, _FETCHED), CACHE_LINE):
                        prefetch(coming + min(offset, width - 1))
                for slot in range(first, last):
                    row = sources[2 * frames * index + slot]
                    source = column + row * width if row >= 0 else finals + (-1 - row) * width
                    target = (
                        out + (slot - first) * width if slot < frames else next_out + (slot - frames) * width
                    )
                    target += (t * count + i) * kept * width
                    if streamed:
                        stream(target, source, width)
                    else:
                        copy(target, source, width)
    finish_streams()
