"""The portable bodies. They read no value on the host, and all their shapes are fixed."""

import itertools
import math

import torch
from torch import Tensor

from trajops.rollout.replay._ring import (
    FAN_OUT,
    Add,
    Drawn,
    Ring,
    Sample,
    Update,
    leaf_limits,
    level_starts,
    no_slice,
)


def add(job: Add) -> None:
    ring, step = job.ring, job.step
    capacity, num_envs = ring.starts.shape
    before = ring.dones[(step - 1) % (capacity + 1)]
    ring.runs.masked_fill_(before, 0).add_(1)
    ring.starts[step % capacity] = before
    ring.starts[(step + 1) % capacity].fill_(1)
    ring.dones[step % (capacity + 1)] = job.dones

    leaves = ring.tree[: capacity * num_envs].view(capacity, num_envs)
    slot, count = job.expired_from % capacity, job.expired_to - job.expired_from
    if count:  # Several expire together only at the first wrap, from slot 0 on.
        leaves[slot : slot + count].zero_()
        refresh(ring, slot * num_envs, (slot + count) * num_envs)
    if step + 1 >= job.length:
        slot = (step + 1 - job.length) % capacity
        leaves[slot] = ring.largest if job.cross_episodes else ring.largest * (ring.runs >= job.length)
        refresh(ring, slot * num_envs, (slot + 1) * num_envs)


def refresh(ring: Ring, begin: int, end: int) -> None:
    """Sum the nodes above those leaves."""
    for children, parents in _levels(ring):
        begin, end = begin // FAN_OUT, -(-end // FAN_OUT)
        parents[begin:end] = _sums(children[begin:end])


def _levels(ring: Ring) -> list[tuple[Tensor, Tensor]]:
    """From the leaves up: each level as `[nodes, FAN_OUT]`, and the level above it."""
    starts = level_starts(ring.starts.numel())
    return [
        (ring.tree[low:high].view(-1, FAN_OUT), ring.tree[high:]) for low, high in itertools.pairwise(starts)
    ]


def _sums(children: Tensor) -> Tensor:
    """By halves, as the CPU kernel sums: a tree is then the same however and whenever it was summed."""
    while (half := children.shape[1] // 2) > 0:
        children = children[:, :half] + children[:, half:]
    return children[:, 0]


def sample(job: Sample) -> Drawn:
    ring, (capacity, num_envs) = job.ring, job.ring.starts.shape
    if ring.tree.is_cpu and ring.tree[-1] == 0:
        raise no_slice(job.length)
    targets = job.uniforms * ring.tree[-1]
    nodes, places = torch.zeros_like(targets, dtype=torch.int64), torch.arange(FAN_OUT, device=targets.device)
    for children, _ in reversed(_levels(ring)):
        sums = children[nodes]
        before = sums.cumsum(1).roll(1, 1) * (places > 0)
        # The last child with a chance that begins at or before the target, so never an empty one.
        child = (places * ((before <= targets.unsqueeze(1)) & (sums > 0))).amax(1)
        targets = targets - before.gather(1, child.unsqueeze(1))[:, 0]
        nodes = nodes * FAN_OUT + child
    leaves = ring.tree[nodes]
    weights = (
        (leaves.min() / leaves).pow(job.beta).masked_fill(leaves == 0, math.nan) if len(leaves) else leaves
    )

    newest = job.added - 1
    steps, envs = newest - (newest - nodes // num_envs) % capacity, nodes % num_envs
    spanned = steps + torch.arange(-1, job.length, device=steps.device).unsqueeze(1)
    flags = ring.dones[spanned % (capacity + 1), envs]
    return Drawn(
        slots=spanned[1:] % capacity,
        envs=envs.repeat(job.length, 1),
        dones=flags[1:].clone(),
        first=flags[0].clone(),
        weights=weights.float(),
        places=steps * num_envs + envs,
    )


def update(job: Update) -> None:
    ring = job.ring
    is_good = (job.priorities > 0) & (job.priorities < math.inf)
    if is_good.is_cpu and not is_good.all():
        raise ValueError(f"priorities must be positive and finite, got {float(job.priorities[~is_good][0])}")
    nodes = job.places % ring.starts.numel()
    old = ring.tree[nodes]
    applies = is_good & (job.places >= job.lowest) & (job.places < job.end) & (old > 0)
    new = job.priorities.to(old.dtype).pow(job.alpha).clamp(*leaf_limits(old.dtype)).masked_fill(~applies, 0)
    ring.largest.copy_(torch.cat([ring.largest, new]).max())
    # A leaf is first cleared, so that of several priorities the largest stays.
    ring.tree.scatter_reduce_(0, nodes, old.masked_fill(applies, 0), "amin").scatter_reduce_(
        0, nodes, new, "amax"
    )
    for children, parents in _levels(ring):
        nodes = nodes // FAN_OUT
        parents[nodes] = _sums(children[nodes])
