"""What a `ReplaySampler` stores, and the jobs of its ops.

Steps are numbered from the first ever added, and step s lies in slot s % capacity. Each slot and environment
has a leaf in a tree of sums: the priority to the power alpha of the slice that begins there, or 0 if that
slice is not valid. A node is always summed afresh from its children, so no error builds up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits, empty

FAN_OUT = 16


class Ring(NamedTuple):
    tree: Tensor  # Its levels end to end, from the leaves to the root, each padded to whole nodes.
    dones: Tensor  # [capacity + 1, num_envs], at s % (capacity + 1): the oldest step's predecessor is kept.
    starts: Tensor  # [capacity, num_envs], and true at the oldest step and in unwritten slots.
    runs: Tensor  # [num_envs]: the steps of the newest step's episode so far.
    largest: Tensor  # [1]: the leaf of a new slice.


class Add(NamedTuple):
    ring: Ring
    dones: Tensor
    step: int
    expired_from: int  # The slices that begin at these steps are no longer valid.
    expired_to: int
    length: int
    cross_episodes: bool


class Sample(NamedTuple):
    ring: Ring
    uniforms: Tensor
    added: int
    length: int
    beta: float


class Drawn(NamedTuple):
    slots: Tensor  # [length, count]
    envs: Tensor  # [length, count]
    dones: Tensor  # [length, count]
    first: Tensor
    weights: Tensor  # On a GPU, NaN if no slice is valid.
    places: Tensor  # Each slice's first step times num_envs, plus its environment.


class Update(NamedTuple):
    ring: Ring
    places: Tensor
    priorities: Tensor
    lowest: int  # A valid slice's place is now at least this, and less than `end`.
    end: int
    alpha: float


def level_starts(leaves: int) -> list[int]:
    """Where each level begins in the tree. The last is the root, alone."""
    starts = [0]
    while len(starts) == 1 or leaves > 1:
        leaves = -(-leaves // FAN_OUT)
        starts.append(starts[-1] + leaves * FAN_OUT)
    return starts


def leaf_limits(dtype: torch.dtype) -> tuple[float, float]:
    """Leaves stay within these, so that none reads as invalid and no sum overflows."""
    return torch.finfo(dtype).tiny, torch.finfo(dtype).max / 2**40


def new_ring(capacity: int, num_envs: int, device: torch.device) -> Ring:
    size, dtype = level_starts(capacity * num_envs)[-1] + 1, wide_dtype(device)
    check_fits(
        f"a sampler of {capacity} x {num_envs} steps", size * dtype.itemsize + 2 * capacity * num_envs, device
    )
    with torch.inference_mode(False):  # Later calls write to these, in any mode.
        # On the CPU in huge pages, as each draw lands on another page.
        tree = (
            empty((size,), dtype) if device.type == "cpu" else torch.empty(size, dtype=dtype, device=device)
        )
        return Ring(
            tree=tree.zero_(),
            dones=tree.new_ones((capacity + 1, num_envs), dtype=torch.bool),
            starts=tree.new_ones((capacity, num_envs), dtype=torch.bool),
            runs=tree.new_zeros(num_envs, dtype=torch.int64),
            largest=tree.new_ones(1),
        )


def no_slice(length: int) -> ValueError:
    return ValueError(f"no slice of length {length} lies within an episode of the steps held: add more first")


def empty_drawn(job: Sample) -> Drawn:
    like, count = job.ring.runs, job.uniforms.shape[0]
    return Drawn(
        slots=like.new_empty((job.length, count)),
        envs=like.new_empty((job.length, count)),
        dones=job.ring.dones.new_empty((job.length, count)),
        first=job.ring.dones.new_empty(count),
        weights=like.new_empty(count, dtype=torch.float32),
        places=like.new_empty(count),
    )
