"""The CPU bodies.

A batch crosses the tree one level at a time, and asks for each node before it needs it. So in a ring that
outgrows the cache, the waits for memory overlap.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from trajops._runtime.cpu.jit import inline, kernel, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.moves import prefetch
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span
from trajops.rollout.replay._ring import (
    FAN_OUT,
    Add,
    Drawn,
    Ring,
    Sample,
    Update,
    empty_drawn,
    leaf_limits,
    no_slice,
)

_SMALLEST, _LARGEST = leaf_limits(torch.float64)
_AHEAD = 16  # Nodes that are on their way from memory at one time.


class _Ring(NamedTuple):
    tree: Span
    dones: Span
    capacity: int
    num_envs: int


class _Added(NamedTuple):
    starts: Span
    runs: Span
    largest: Span
    dones: Span
    step: int
    expired_from: int
    expired_to: int
    length: int
    cross_episodes: bool


class _Drawn(NamedTuple):
    uniforms: Span
    slots: Span
    envs: Span
    dones: Span
    first: Span
    weights: Span
    places: Span
    size: int
    added: int
    length: int
    beta: float


class _Updated(NamedTuple):
    largest: Span
    places: Span
    priorities: Span
    size: int
    lowest: int
    end: int
    alpha: float


def add(job: Add) -> None:
    ring, pointers = job.ring, Pointers()
    data = _Added(
        starts=pointers.to(ring.starts),
        runs=pointers.to(ring.runs),
        largest=pointers.to(ring.largest),
        dones=pointers.to(job.dones),
        step=job.step,
        expired_from=job.expired_from,
        expired_to=job.expired_to,
        length=job.length,
        cross_episodes=job.cross_episodes,
    )
    _add(_ring(ring, pointers), data)


def sample(job: Sample) -> Drawn:
    drawn, pointers = empty_drawn(job), Pointers()
    data = _Drawn(
        uniforms=pointers.to(job.uniforms),
        slots=pointers.to(drawn.slots),
        envs=pointers.to(drawn.envs),
        dones=pointers.to(drawn.dones),
        first=pointers.to(drawn.first),
        weights=pointers.to(drawn.weights),
        places=pointers.to(drawn.places),
        size=job.uniforms.shape[0],
        added=job.added,
        length=job.length,
        beta=job.beta,
    )
    if not _sample(_ring(job.ring, pointers), data):
        raise no_slice(job.length)
    return drawn


def update(job: Update) -> None:
    pointers = Pointers()
    data = _Updated(
        largest=pointers.to(job.ring.largest),
        places=pointers.to(job.places),
        priorities=pointers.to(job.priorities, torch.float64),
        size=job.places.shape[0],
        lowest=job.lowest,
        end=job.end,
        alpha=job.alpha,
    )
    if (wrong := _update(_ring(job.ring, pointers), data)) >= 0:
        raise ValueError(f"priorities must be positive and finite, got {float(job.priorities[wrong])}")


def _ring(ring: Ring, pointers: Pointers) -> _Ring:
    return _Ring(pointers.to(ring.tree), pointers.to(ring.dones), *ring.starts.shape)


@kernel
def _add(given_ring: _Ring, given: _Added) -> None:
    ring, job = spans(given_ring), spans(given)
    capacity, num_envs, step = ring.capacity, ring.num_envs, job.step
    before, now = (
        ring.dones + (step - 1) % (capacity + 1) * num_envs,
        ring.dones + step % (capacity + 1) * num_envs,
    )
    starts, oldest = job.starts + step % capacity * num_envs, job.starts + (step + 1) % capacity * num_envs
    for env in range(num_envs):
        job.runs[env] = 1 if before[env] else job.runs[env] + 1
    for env in range(num_envs):
        starts[env] = before[env]
        oldest[env] = 1
        now[env] = job.dones[env] != 0

    # Several expire together only at the first wrap, from slot 0 on.
    begin, count = job.expired_from % capacity * num_envs, (job.expired_to - job.expired_from) * num_envs
    for leaf in range(begin, begin + count):
        ring.tree[leaf] = 0.0
    _refresh(ring, begin, begin + count)
    if step + 1 >= job.length:
        begin, largest = (step + 1 - job.length) % capacity * num_envs, job.largest[0]
        for env in range(num_envs):
            ring.tree[begin + env] = largest if job.cross_episodes | (job.runs[env] >= job.length) else 0.0
        _refresh(ring, begin, begin + num_envs)


@routine
def _refresh(ring: _Ring, begin: int, end: int) -> None:
    """Sum the nodes above those leaves."""
    for level in range(_depth(ring)):
        children, parents = _level(ring, level), _level(ring, level + 1)
        begin, end = begin // FAN_OUT, ceil_div(end, FAN_OUT)
        for node in range(begin, end):
            parents[node] = _sum(children + node * FAN_OUT)


@inline
def _depth(ring: _Ring) -> int:
    """The levels below the root."""
    depth, nodes = 1, ceil_div(ring.capacity * ring.num_envs, FAN_OUT)
    while nodes > 1:
        depth, nodes = depth + 1, ceil_div(nodes, FAN_OUT)
    return depth


@inline
def _level(ring: _Ring, level: int) -> Span:
    start, nodes = 0, ring.capacity * ring.num_envs
    for _ in range(level):
        nodes = ceil_div(nodes, FAN_OUT)
        start += nodes * FAN_OUT
    return ring.tree + start


@inline
def _sum(children: Span) -> float:
    """Of 16 children, added in the portable body's order, so that both build the same tree to the bit."""
    return (_quarter(children) + _quarter(children + 2)) + (_quarter(children + 1) + _quarter(children + 3))


@inline
def _quarter(children: Span) -> float:
    return (children[0] + children[8]) + (children[4] + children[12])


@inline
def _fetch(children: Span) -> None:
    prefetch(children)
    prefetch(children + FAN_OUT // 2)


@kernel
def _sample(given_ring: _Ring, given: _Drawn) -> bool:
    """Returns whether any slice is valid."""
    ring, job = spans(given_ring), spans(given)
    count, nodes, depth = job.size, job.places, _depth(ring)
    if _level(ring, depth)[0] == 0:
        return False
    targets = np.empty(count)
    for i in range(count):
        nodes[i], targets[i] = 0, job.uniforms[i] * _level(ring, depth)[0]
    for level in range(depth - 1, -1, -1):
        children = _level(ring, level)
        for i in range(-_AHEAD, count):
            if i + _AHEAD < count:
                _fetch(children + nodes[i + _AHEAD] * FAN_OUT)
            if i >= 0:
                child, before = _choose(children + nodes[i] * FAN_OUT, targets[i])
                nodes[i], targets[i] = nodes[i] * FAN_OUT + child, targets[i] - before

    smallest, newest, rows = math.inf, job.added - 1, np.empty(count, np.int64)
    for i in range(count):
        targets[i] = ring.tree[nodes[i]]
        smallest = min(smallest, targets[i])
        slot, job.envs[i] = divmod(nodes[i], ring.num_envs)
        step = newest - (newest - slot) % ring.capacity
        job.slots[i], job.places[i] = slot, step * ring.num_envs + job.envs[i]
        rows[i] = (step - 1) % (ring.capacity + 1)
        prefetch(ring.dones + rows[i] * ring.num_envs + job.envs[i])
    for i in range(count):
        job.weights[i] = (smallest / targets[i]) ** job.beta
    _write_slices(ring, job, rows)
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


@inline
def _write_slices(ring: _Ring, job: _Drawn, rows: np.ndarray) -> None:
    """From their first slots, and the `rows` of `ring.dones` before their first steps."""
    count, capacity, num_envs = job.size, ring.capacity, ring.num_envs
    for i in range(count):
        job.first[i] = ring.dones[rows[i] * num_envs + job.envs[i]]
    for t in range(job.length):
        slots, envs, dones = job.slots + t * count, job.envs + t * count, job.dones + t * count
        for i in range(count):
            slot = job.slots[i] + t
            slots[i], envs[i] = slot - capacity if slot >= capacity else slot, job.envs[i]
        for i in range(count):
            row = rows[i] + t + 1
            dones[i] = ring.dones[(row - capacity - 1 if row > capacity else row) * num_envs + job.envs[i]]


@kernel
def _update(given_ring: _Ring, given: _Updated) -> int:
    """Returns the index of a priority that is not positive and finite, with nothing changed, or else -1."""
    ring, job = spans(given_ring), spans(given)
    nodes, leaves, count = np.empty(job.size, np.int64), np.empty(job.size), 0
    for i in range(job.size):
        if not 0 < job.priorities[i] < math.inf:
            return i
        if job.lowest <= job.places[i] < job.end:
            nodes[count] = job.places[i] % (ring.capacity * ring.num_envs)
            _fetch(ring.tree + nodes[count] // FAN_OUT * FAN_OUT)
            leaves[count] = min(max(job.priorities[i] ** job.alpha, _SMALLEST), _LARGEST)
            count += 1
    # A valid leaf is first made as small as can be, so that of several priorities the largest stays.
    for i in range(count):
        ring.tree[nodes[i]] = min(ring.tree[nodes[i]], _SMALLEST)
    for i in range(count):
        if ring.tree[nodes[i]] > 0:
            ring.tree[nodes[i]] = max(ring.tree[nodes[i]], leaves[i])
            job.largest[0] = max(job.largest[0], leaves[i])
    for level in range(_depth(ring)):
        children, parents = _level(ring, level), _level(ring, level + 1)
        for i in range(count):
            nodes[i] //= FAN_OUT
            _fetch(parents + nodes[i] // FAN_OUT * FAN_OUT)
        for i in range(count):
            parents[nodes[i]] = _sum(children + nodes[i] * FAN_OUT)
    return -1
