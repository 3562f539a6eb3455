"""The CPU kernels of the tree of priorities and of `ReplaySampler`. `op.py` describes the tree.

A batch crosses the tree one level at a time, and asks for each node before it needs it. So in a ring that
outgrows the cache, the waits for memory overlap. Kernels take plain tuples, which Numba types much faster
than named ones.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.moves import bytes_at, prefetch
from trajops._runtime.cpu.span import Span, keep_alive, reinterpret, span, span_at
from trajops._runtime.dtypes import as_dtype
from trajops.rollout.replay.op import (
    FAN_OUT,
    LEAST_PRIORITY,
    AddJob,
    NothingToDrawError,
    PriorityJob,
    SampleJob,
    Slices,
    bad_priority,
    empty_slices,
    leaf_limits,
)

_SMALLEST, _LARGEST = leaf_limits(torch.float64)
_AHEAD = 16  # Nodes that are on their way from memory at one time.


class Tree(NamedTuple):
    nodes: Span
    depth: int  # The levels below the root.
    to_maxima: int  # From a sum to the maximum of the same node.
    capacity: int
    num_envs: int
    history: int
    wait: int


@routine
def tree_at(address: int, layout: tuple) -> Tree:
    capacity, num_envs, history, wait = layout
    count = ceil_div(capacity * num_envs, FAN_OUT)
    depth, leaves, inner = 1, count * FAN_OUT, FAN_OUT
    while count > 1:
        count = ceil_div(count, FAN_OUT)
        depth, inner = depth + 1, inner + count * FAN_OUT
    return Tree(
        span_at(address, leaves + 2 * inner, np.float64), depth, inner, capacity, num_envs, history, wait
    )


@inline
def _level(tree: Tree, level: int) -> Span:
    start, count = 0, tree.capacity * tree.num_envs
    for _ in range(level):
        count = ceil_div(count, FAN_OUT)
        start += count * FAN_OUT
    return tree.nodes + start


@inline
def _oldest(tree: Tree, added: int) -> int:
    return 0 if added <= tree.capacity else added - tree.capacity + tree.history


@inline
def _fetch(children: Span) -> None:
    prefetch(children)
    prefetch(children + FAN_OUT // 2)


@inline
def _compute(tree: Tree, level: int, children: Span, parent: Span) -> None:
    """A node's sum and maximum. The sum is in the portable body's order, so both build the same tree."""
    parent[0] = (_sum_of(children) + _sum_of(children + 2)) + (_sum_of(children + 1) + _sum_of(children + 3))
    below = children + (tree.to_maxima if level else 0)
    parent[tree.to_maxima] = max(
        max(_max_of(below), _max_of(below + 2)), max(_max_of(below + 1), _max_of(below + 3))
    )


@inline
def _sum_of(children: Span) -> float:
    return (children[0] + children[8]) + (children[4] + children[12])


@inline
def _max_of(children: Span) -> float:
    return max(max(children[0], children[8]), max(children[4], children[12]))


@routine
def _refresh(tree: Tree, first_level: int, begin: int, end: int) -> None:
    """Compute all nodes above those from `begin` to `end` of a level."""
    for level in range(first_level, tree.depth if begin < end else 0):
        children, parents = _level(tree, level), _level(tree, level + 1)
        begin, end = begin // FAN_OUT, ceil_div(end, FAN_OUT)
        for node in range(begin, end):
            _compute(tree, level, children + node * FAN_OUT, parents + node)


@routine
def _set_steps(tree: Tree, begin: int, end: int, drawable: Span, leaf: float) -> None:
    """Set these steps' leaves to `leaf` where `drawable` is set, and else to 0. With 0 it is not read."""
    while begin < end:
        slot = begin % tree.capacity
        steps = min(end - begin, tree.capacity - slot)
        leaves, count = tree.nodes + slot * tree.num_envs, steps * tree.num_envs
        for i in range(count):
            leaves[i] = leaf if leaf > 0 and drawable[i] else 0.0
        _refresh(tree, 0, slot * tree.num_envs, slot * tree.num_envs + count)
        begin, drawable = begin + steps, drawable + count


@routine
def admit(tree: Tree, added: int, count: int, drawable: Span) -> None:
    """Move the tree on by `count` steps, as the portable `admit` does."""
    num_envs, origin = tree.num_envs, added - tree.wait  # Row 0 of `drawable` is of step `origin`.
    begin, end, oldest = max(origin, 0), origin + count, _oldest(tree, added + count)
    # The first step with a new entry, and the first whose entries find that all others have expired.
    first, alone, latest = end, end, -1
    for step in range(begin, end):
        admits = False
        for env in range(num_envs):
            admits |= drawable[(step - origin) * num_envs + env] != 0
        if admits:
            if 0 <= latest < _oldest(tree, step + tree.wait + 1):
                alone = step
                break
            first, latest = min(first, step), step

    expired = min(_oldest(tree, first + tree.wait + 1), oldest, begin)
    _set_steps(tree, _oldest(tree, added), expired, drawable, 0.0)
    largest = _level(tree, tree.depth)[tree.to_maxima]
    _set_steps(tree, expired, min(oldest, begin), drawable, 0.0)
    begin, alone = max(begin, oldest), max(alone, oldest)
    _set_steps(tree, begin, alone, drawable + (begin - origin) * num_envs, largest if largest > 0 else 1.0)
    _set_steps(tree, alone, end, drawable + (alone - origin) * num_envs, 1.0)


@routine
def draw(
    tree: Tree, added: int, beta: float, uniforms: Span, count: int, places: Span, weights: Span
) -> bool:
    """Fill `places` and `weights`. Returns whether any entry can be drawn."""
    total, nodes = _level(tree, tree.depth)[0], places
    if total == 0:
        return False
    targets = np.empty(count)
    for i in range(count):
        nodes[i], targets[i] = 0, uniforms[i] * total
    for level in range(tree.depth - 1, -1, -1):
        children = _level(tree, level)
        for i in range(-_AHEAD, count):
            if i + _AHEAD < count:
                _fetch(children + nodes[i + _AHEAD] * FAN_OUT)
            if i >= 0:
                child, before = _choose(children + nodes[i] * FAN_OUT, targets[i])
                nodes[i], targets[i] = nodes[i] * FAN_OUT + child, targets[i] - before

    smallest, size = math.inf, tree.capacity * tree.num_envs
    laps, written = divmod(added * tree.num_envs, size)
    for i in range(count):
        targets[i] = tree.nodes[nodes[i]]
        smallest = min(smallest, targets[i])
        places[i] = nodes[i] + (laps - (nodes[i] >= written)) * size
    for i in range(count):
        weights[i] = 1.0 if targets[i] == smallest else (smallest / targets[i]) ** beta
    return True


@inline
def _choose(sums: Span, target: float) -> tuple[int, float]:
    """The last child with a chance that begins at or before the target, and where it begins."""
    child, begins, total = 0, 0.0, 0.0
    for place in range(FAN_OUT - 1):
        total += sums[place]
        child += total <= target
        begins = max(begins, total if total <= target else 0.0)
    while child > 0 and sums[child] == 0:  # Only rounding leads past the last chance.
        child -= 1
        begins -= sums[child]
    return child, begins


def update(job: PriorityJob) -> None:
    is_narrow = job.priorities.dtype == torch.float32
    places = job.places.contiguous()
    priorities = (job.priorities if is_narrow else as_dtype(torch.float64, job.priorities)).contiguous()
    addresses = job.tree.data_ptr(), places.data_ptr(), priorities.data_ptr(), int(is_narrow)
    wrong = _update(addresses, tuple(job.layout), job.added, places.numel(), job.alpha, job.signed)
    if wrong >= 0:
        raise bad_priority(job, wrong)


@kernel
def _update(addresses: tuple, layout: tuple, added: int, size: int, alpha: float, signed: bool) -> int:
    """The last of `addresses` says whether the priorities are float32, and not float64.

    Returns the index of a bad priority, with nothing changed, or else -1.
    """
    tree, places = tree_at(addresses[0], layout), span_at(addresses[1], size, np.int64)
    priorities, width = span_at(addresses[2], size, np.float64), tree.capacity * tree.num_envs
    nodes, leaves, count = np.empty(size, np.int64), np.empty(size), 0
    for i in range(size):
        priority = np.float64(reinterpret(priorities, np.float32)[i]) if addresses[3] else priorities[i]
        priority = abs(priority) if signed else priority
        if not 0 <= priority < math.inf:
            return i
        if _oldest(tree, added) * tree.num_envs <= places[i] < (added - tree.wait) * tree.num_envs:
            nodes[count] = places[i] % width
            _fetch(tree.nodes + nodes[count] // FAN_OUT * FAN_OUT)
            leaves[count] = min(max(max(priority, LEAST_PRIORITY) ** alpha, _SMALLEST), _LARGEST)
            count += 1
    # A leaf that can be drawn is first made as small as can be, so that of several priorities the largest
    # stays.
    for i in range(count):
        tree.nodes[nodes[i]] = min(tree.nodes[nodes[i]], _SMALLEST)
    for i in range(count):
        if tree.nodes[nodes[i]] > 0:
            tree.nodes[nodes[i]] = max(tree.nodes[nodes[i]], leaves[i])
    level = 0
    while (
        level < tree.depth and width > count * FAN_OUT
    ):  # Above this, a level has fewer nodes than the batch.
        children, parents = _level(tree, level), _level(tree, level + 1)
        for i in range(count):
            nodes[i] //= FAN_OUT
            _fetch(parents + nodes[i] // FAN_OUT * FAN_OUT)
            _fetch(parents + (tree.to_maxima + nodes[i] // FAN_OUT * FAN_OUT))
        for i in range(count):
            _compute(tree, level, children + nodes[i] * FAN_OUT, parents + nodes[i])
        level, width = level + 1, ceil_div(width, FAN_OUT)
    _refresh(tree, level, 0, width)
    return -1


def add(job: AddJob) -> None:
    dones = job.dones.contiguous()
    _add(
        tuple(part.data_ptr() for part in (*job.ring, dones)),
        tuple(job.layout),
        job.added,
        job.cross_episodes,
    )


@kernel
def _add(addresses: tuple, layout: tuple, step: int, cross_episodes: bool) -> None:
    tree = tree_at(addresses[0], layout)
    capacity, num_envs = tree.capacity, tree.num_envs
    dones, starts = (
        bytes_at(addresses[1], (capacity + 1) * num_envs),
        bytes_at(addresses[2], capacity * num_envs),
    )
    runs, given = span_at(addresses[3], num_envs, np.int64), bytes_at(addresses[4], num_envs)
    before, now = dones + (step - 1) % (capacity + 1) * num_envs, dones + step % (capacity + 1) * num_envs
    newest, oldest = starts + step % capacity * num_envs, starts + (step + 1) % capacity * num_envs
    drawable = np.empty(num_envs, np.uint8)
    for env in range(num_envs):
        runs[env] = 1 if before[env] else runs[env] + 1
        drawable[env] = cross_episodes | (runs[env] > tree.wait)
    for env in range(num_envs):
        newest[env] = before[env]
        oldest[env] = 1
        now[env] = given[env] != 0
    admit(tree, step, 1, span(drawable))
    keep_alive(drawable)


def sample(job: SampleJob) -> Slices:
    slices = empty_slices(job)
    addresses = tuple(map(Tensor.data_ptr, (job.ring.tree, job.ring.dones, job.uniforms, *slices)))
    if not _sample(addresses, tuple(job.layout), job.added, job.uniforms.shape[0], job.beta):
        raise NothingToDrawError
    return slices


@kernel
def _sample(addresses: tuple, layout: tuple, added: int, count: int, beta: float) -> bool:
    tree, uniforms = tree_at(addresses[0], layout), span_at(addresses[2], count, np.float64)
    capacity, num_envs, size = tree.capacity, tree.num_envs, (tree.wait + 1) * count
    held = bytes_at(addresses[1], (capacity + 1) * num_envs)
    slots, envs = span_at(addresses[3], size, np.int64), span_at(addresses[4], size, np.int64)
    dones, first = bytes_at(addresses[5], size), bytes_at(addresses[6], count)
    weights, places = span_at(addresses[7], count, np.float32), span_at(addresses[8], count, np.int64)
    if not draw(tree, added, beta, uniforms, count, places, weights):
        return False

    rows = np.empty(count, np.int64)  # Of the held dones, before each slice's first step.
    for i in range(count):
        step, envs[i] = divmod(places[i], num_envs)
        slots[i], rows[i] = step % capacity, (step - 1) % (capacity + 1)
        prefetch(held + (rows[i] * num_envs + envs[i]))
    for i in range(count):
        first[i] = held[rows[i] * num_envs + envs[i]]
    for t in range(tree.wait + 1):
        for i in range(count):
            slot = slots[i] + t
            slots[t * count + i], envs[t * count + i] = slot - capacity if slot >= capacity else slot, envs[i]
        for i in range(count):
            row = rows[i] + t + 1
            dones[t * count + i] = held[(row - capacity - 1 if row > capacity else row) * num_envs + envs[i]]
    return True
