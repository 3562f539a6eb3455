"""The tree of priorities, and the ops of `ReplaySampler`: their jobs and portable bodies.

Steps are numbered from the first ever added, and step s lies in slot s % capacity. An *entry* is the slice or
transition that begins at a step of an environment, and its *place* is step * num_envs + environment. Each
slot and environment has a leaf: its entry's priority to the power alpha, or 0 if that entry cannot be drawn.

One tensor holds the leaves, then each level of their sums up to the root, then each level of their maxima.
A node is always computed afresh from its children, so no error builds up. The portable bodies read no value
on the host, and all their shapes are fixed.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits, empty
from trajops._runtime.ops import define_op

FAN_OUT = 16
LEAST_PRIORITY = 1e-12


class RingLayout(NamedTuple):
    capacity: int
    num_envs: int
    history: int  # The steps before an entry that must still be held.
    wait: int  # The steps after an entry that must have been added.

    def oldest(self, added: int) -> int:
        """The first step at which an entry may begin, once that many have been added."""
        return 0 if added <= self.capacity else added - self.capacity + self.history


class SamplerRing(NamedTuple):
    tree: Tensor
    dones: Tensor  # [capacity + 1, num_envs], at s % (capacity + 1): the oldest step's predecessor is kept.
    starts: Tensor  # [capacity, num_envs], and true at the oldest step and in unwritten slots.
    runs: Tensor  # [num_envs]: the steps of the newest step's episode so far.


class AddJob(NamedTuple):
    ring: SamplerRing
    dones: Tensor
    layout: tuple[int, ...]
    added: int
    cross_episodes: bool


class SampleJob(NamedTuple):
    ring: SamplerRing
    uniforms: Tensor
    layout: tuple[int, ...]
    added: int
    beta: float


class Slices(NamedTuple):
    slots: Tensor  # [length, count]
    envs: Tensor  # [length, count]
    dones: Tensor  # [length, count]
    first: Tensor
    weights: Tensor  # On a GPU, NaN if no entry can be drawn.
    places: Tensor


class PriorityJob(NamedTuple):
    tree: Tensor
    places: Tensor
    priorities: Tensor
    layout: tuple[int, ...]
    added: int
    alpha: float
    signed: bool  # Whether the priorities are errors, whose absolute values count.


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised. On the CPU in huge pages, as each draw lands on another page."""
    with torch.inference_mode(False):  # Later calls write to it, in any mode.
        return empty(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)


def new_tree(layout: RingLayout, device: torch.device) -> Tensor:
    starts, dtype = _level_starts(layout), wide_dtype(device)
    size = 2 * (starts[-1] + FAN_OUT) - starts[1]
    check_fits(f"a ring of {layout.capacity} x {layout.num_envs} steps", size * dtype.itemsize, device)
    return allocate((size,), dtype, device).zero_()


def leaves_of(tree: Tensor, layout: RingLayout) -> Tensor:
    """A view, `[capacity, num_envs]`."""
    return tree[: layout.capacity * layout.num_envs].view(layout.capacity, layout.num_envs)


def leaf_limits(dtype: torch.dtype) -> tuple[float, float]:
    """Leaves stay within these, so that none reads as 0 and no sum overflows."""
    return torch.finfo(dtype).tiny, torch.finfo(dtype).max / 2**40


def _level_starts(layout: RingLayout) -> list[int]:
    """Where each level of sums begins. Each is padded to whole nodes, and the last holds only the root."""
    starts, nodes = [0], layout.capacity * layout.num_envs
    while len(starts) == 1 or nodes > 1:
        nodes = -(-nodes // FAN_OUT)
        starts.append(starts[-1] + nodes * FAN_OUT)
    return starts


def _levels(tree: Tensor, layout: RingLayout) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """From the leaves up: a level's sums as `[nodes, FAN_OUT]` and their parents, then its maxima too."""
    starts = _level_starts(layout)
    maxima = tree[starts[-1] + FAN_OUT - starts[1] :]  # Indexed as the sums are, above the leaves.
    for low, high in itertools.pairwise(starts):
        below = maxima if low else tree
        yield tree[low:high].view(-1, FAN_OUT), tree[high:], below[low:high].view(-1, FAN_OUT), maxima[high:]


def _sums(children: Tensor) -> Tensor:
    """By halves, as the CPU kernel sums: a tree is then the same however and whenever it was summed."""
    while (half := children.shape[1] // 2) > 0:
        children = children[:, :half] + children[:, half:]
    return children[:, 0]


def refresh(tree: Tensor, layout: RingLayout, steps: range) -> None:
    """Compute the nodes above the leaves of these steps, of which there are at most `capacity`."""
    capacity, num_envs = layout[:2]
    slot = steps.start % capacity
    for first, last in (slot, min(slot + len(steps), capacity)), (0, slot + len(steps) - capacity):
        begin, end = first * num_envs, last * num_envs
        for sums, parent_sums, maxima, parent_maxima in _levels(tree, layout) if begin < end else ():
            begin, end = begin // FAN_OUT, -(-end // FAN_OUT)
            parent_sums[begin:end], parent_maxima[begin:end] = (
                _sums(sums[begin:end]),
                maxima[begin:end].amax(1),
            )


def admit(tree: Tensor, layout: RingLayout, added: int, drawable: Tensor) -> None:
    """Move the tree on by T steps, as if one at a time. `drawable`, `[T, num_envs]`, flags the new entries.

    A new entry gets the largest leaf, so all get that which the first finds. Only if every entry has expired
    in between do the later ones get 1.
    """
    capacity, _, history, wait = layout
    leaves, device, total = leaves_of(tree, layout), tree.device, added + len(drawable)
    expiring = range(layout.oldest(added), min(layout.oldest(total), max(added - wait, 0)))
    expired = torch.arange(len(expiring), device=device) + expiring.start
    expired_leaves = leaves[expired % capacity].amax(1)
    leaves.index_fill_(0, expired % capacity, 0)
    refresh(tree, layout, expiring)
    if total <= wait:
        return

    begin = max(added - wait, 0)
    steps, drawable = torch.arange(begin, total - wait, device=device), drawable[begin - (added - wait) :]
    overwritten, admits = steps + wait + 1 - capacity, drawable.any(1)
    oldest = torch.where(overwritten > 0, overwritten + history, 0)  # When each step is admitted.
    were_alive = expired >= torch.where(admits, oldest, total).amin()
    largest = torch.cat([tree[-FAN_OUT:], expired_leaves * were_alive]).amax()
    before = torch.where(admits, steps, -1).cummax(0).values[:-1]
    is_alone = admits[1:] & (before >= 0) & (before < oldest[1:])
    gets_one = torch.cat([(largest == 0)[None], is_alone]).cumsum(0) > 0
    kept = max(layout.oldest(total) - begin, 0)
    leaves[steps[kept:] % capacity] = (torch.where(gets_one, 1, largest)[:, None] * drawable)[kept:]
    refresh(tree, layout, range(begin + kept, total - wait))


def draw(
    tree: Tensor, layout: RingLayout, added: int, uniforms: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """The places and the weights of entries drawn in proportion to their leaves."""
    capacity, num_envs = layout[:2]
    total = tree[_level_starts(layout)[-1]]
    if tree.is_cpu and total == 0:
        raise NothingToDrawError
    targets = uniforms * total
    nodes, order = torch.zeros_like(targets, dtype=torch.int64), torch.arange(FAN_OUT, device=targets.device)
    for children, *_ in reversed(list(_levels(tree, layout))):
        sums = children[nodes]
        before = sums.cumsum(1).roll(1, 1) * (order > 0)
        # The last child with a chance that begins at or before the target, so never an empty one.
        child = (order * ((before <= targets.unsqueeze(1)) & (sums > 0))).amax(1)
        targets = targets - before.gather(1, child.unsqueeze(1))[:, 0]
        nodes = nodes * FAN_OUT + child
    leaves = tree[nodes]
    weights = (leaves.min() / leaves).pow(beta).masked_fill(leaves == 0, math.nan) if len(leaves) else leaves
    newest = added - 1
    return (newest - (newest - nodes // num_envs) % capacity) * num_envs + nodes % num_envs, weights.float()


class NothingToDrawError(Exception):
    """Every leaf is 0. The caller says what that means for its entries."""


def bad_priority(job: PriorityJob, index: int) -> ValueError:
    rule = "errors must be finite" if job.signed else "priorities must be finite and at least 0"
    return ValueError(f"{rule}, got {float(job.priorities.flatten()[index])}")


def _update(job: PriorityJob) -> None:
    tree, layout = job.tree, RingLayout(*job.layout)
    priorities = job.priorities.flatten().to(tree.dtype)
    priorities = priorities.abs() if job.signed else priorities
    is_good = (priorities >= 0) & (priorities < math.inf)
    if is_good.is_cpu and not is_good.all():
        raise bad_priority(job, int((~is_good).nonzero()[0]))
    steps, nodes = job.places // layout.num_envs, job.places % (layout.capacity * layout.num_envs)
    old = tree[nodes]
    applies = is_good & (steps >= layout.oldest(job.added)) & (steps < job.added - layout.wait) & (old > 0)
    new = priorities.clamp(min=LEAST_PRIORITY).pow(job.alpha).clamp(*leaf_limits(tree.dtype))
    # A leaf is first cleared, so that of several priorities the largest stays.
    tree.scatter_reduce_(0, nodes, old.masked_fill(applies, 0), "amin")
    tree.scatter_reduce_(0, nodes, new.masked_fill(~applies, 0), "amax")
    for sums, parent_sums, maxima, parent_maxima in _levels(tree, layout):
        nodes = nodes // FAN_OUT
        parent_sums[nodes], parent_maxima[nodes] = _sums(sums[nodes]), maxima[nodes].amax(1)


def _add(job: AddJob) -> None:
    ring, step, layout = job.ring, job.added, RingLayout(*job.layout)
    before = ring.dones[(step - 1) % (layout.capacity + 1)]
    ring.runs.masked_fill_(before, 0).add_(1)
    ring.starts[step % layout.capacity] = before
    ring.starts[(step + 1) % layout.capacity].fill_(1)
    ring.dones[step % (layout.capacity + 1)] = job.dones
    admit(ring.tree, layout, step, ring.runs[None] > (0 if job.cross_episodes else layout.wait))


def _sample(job: SampleJob) -> Slices:
    capacity, num_envs, _, wait = layout = RingLayout(*job.layout)
    places, weights = draw(job.ring.tree, layout, job.added, job.uniforms, job.beta)
    steps, envs = (
        places // num_envs + torch.arange(-1, wait + 1, device=places.device)[:, None],
        places % num_envs,
    )
    flags = job.ring.dones[steps % (capacity + 1), envs]
    return Slices(
        steps[1:] % capacity, envs.repeat(wait + 1, 1), flags[1:].clone(), flags[0].clone(), weights, places
    )


def empty_slices(job: SampleJob) -> Slices:
    device, count, length = job.uniforms.device, job.uniforms.shape[0], job.layout[3] + 1
    return Slices(
        slots=torch.empty(size=(length, count), dtype=torch.int64, device=device),
        envs=torch.empty(size=(length, count), dtype=torch.int64, device=device),
        dones=torch.empty(size=(length, count), dtype=torch.bool, device=device),
        first=torch.empty(size=(count,), dtype=torch.bool, device=device),
        weights=torch.empty(size=(count,), dtype=torch.float32, device=device),
        places=torch.empty(size=(count,), dtype=torch.int64, device=device),
    )


add_op = define_op(
    "replay_add",
    AddJob,
    results=None,
    bodies={"torch": _add, "numba": "trajops.rollout.replay.cpu:add"},
    fake=lambda job: None,
    mutates=["ring"],
)
sample_op = define_op(
    "replay_sample",
    SampleJob,
    results=Slices,
    bodies={"torch": _sample, "numba": "trajops.rollout.replay.cpu:sample"},
    fake=empty_slices,
)
update_op = define_op(
    "replay_update",
    PriorityJob,
    results=None,
    bodies={"torch": _update, "numba": "trajops.rollout.replay.cpu:update"},
    fake=lambda job: None,
    mutates=["tree"],
)
