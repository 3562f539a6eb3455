"""`ReplaySampler`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import (
    TensorLike,
    as_flags,
    as_tensor,
    check_bool,
    check_float,
    check_int,
    check_seed,
    describe,
)
from trajops._runtime.distributed import key_for
from trajops._runtime.modes import check_not_replayed
from trajops._runtime.state import check_state, seal_state
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.episodes._episodes import Episodes, Marks
from trajops.rollout.replay._op import add_op, sample_op, update_op
from trajops.rollout.replay._ring import Add, Ring, Sample, Update, new_ring
from trajops.rollout.replay._torch import refresh

_VERSION = 1
_STRIDE = 0x9E3779B97F4A7C15  # Odd, so that seeds do not repeat, even in the 32 bits that the CPU reads.


@dataclass(slots=True, eq=False)
class ReplayBatch:
    """Slices from `ReplaySampler.sample`.

    Attributes:
        at: slots and environments, both int64 `[length, count]`. `data[batch.at]` is `[length, count, ...]`.
        episodes: the boundaries in the slices, `[length, count]`, with both `first` and `last` known.
        weights: float32 `[count]`: the importance weights, scaled so that the largest is 1.
    """

    at: tuple[Tensor, Tensor]
    episodes: Episodes
    weights: Tensor
    _places: Tensor = field(repr=False)  # Which slices these are, among all that the ring has ever held.
    _settings: Mapping[str, Any] = field(repr=False)


class ReplaySampler:
    """Draws slices of consecutive steps from a ring, uniformly or by priority (Schaul et al. 2016).

    You keep the data yourself, in `[capacity, num_envs, ...]` tensors, and the sampler only gives indices. A
    slice lies in one environment, and never crosses the write position.

    Args:
        capacity: the number of steps kept for each environment.
        num_envs: the number of environments, which step together.
        length: the number of steps in a slice.
        history: how many steps before a slice must not have been overwritten. With n - 1, stacks of n frames
            equal those that the policy saw.
        cross_episodes: if False, a slice has no done before its last step.
        alpha: a slice's probability is proportional to its priority to this power, so 0 is uniform. A new
            slice gets the largest priority applied so far, and at least 1.
        seed: the random seed. It is mixed with the rank of the process, so ranks draw different slices.
        device: where the sampler keeps its state and puts its batches.

    >>> sampler, data = ReplaySampler(4, 1, length=3), torch.zeros(4, 1)
    >>> for step in range(3):
    ...     data[sampler.add([False])] = step
    >>> data[sampler.sample(2).at]
    tensor([[0., 0.],
            [1., 1.],
            [2., 2.]])
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        *,
        length: int = 1,
        history: int = 0,
        cross_episodes: bool = True,
        alpha: float = 0.0,
        seed: int = 0,
        device: torch.device | str | None = None,
    ) -> None:
        self._capacity = capacity = check_int("capacity", capacity, minimum=1)
        self._num_envs = num_envs = check_int("num_envs", num_envs, minimum=1)
        self._length = length = check_int("length", length, minimum=1)
        self._history = history = check_int("history", history, minimum=0)
        if length + history > capacity:
            raise ValueError(
                f"capacity must be at least length + history = {length + history}, got {capacity}"
            )
        self._cross_episodes = check_bool("cross_episodes", cross_episodes)
        self._alpha, self._seed = check_float("alpha", alpha, minimum=0), check_seed(seed)
        self._settings = {
            "capacity": capacity,
            "num_envs": num_envs,
            "length": length,
            "history": history,
            "cross_episodes": self._cross_episodes,
            "alpha": self._alpha,
        }
        self._ring = new_ring(capacity, num_envs, torch.empty(0, device=device).device)
        self._key, self._added, self._draws = key_for(self._seed), 0, 0

    def __repr__(self) -> str:
        return f"ReplaySampler({', '.join(f'{name}={value}' for name, value in self._settings.items())})"

    def __len__(self) -> int:
        """The number of steps now stored for each environment."""
        return min(self._added, self._capacity)

    @property
    def episodes(self) -> Episodes:
        """The boundaries in the whole ring, `[capacity, num_envs]`, valid until the next `add`.

        Pass them to `stack_frames(..., at=batch.at, circular=True)`. The oldest step counts as a start, and
        each unwritten slot as an episode of its own.
        """
        return Episodes(Marks(self._ring.starts, False, self._ring.starts[0]), 0)

    @hidden_from_dynamo
    def add(self, dones: TensorLike) -> int:
        """Record one step of all environments, from `dones` `[num_envs]`. Returns the slot to write it to."""
        check_not_replayed("ReplaySampler.add")
        flags = as_flags("dones", dones, self._ring.tree.device)
        if flags.shape != (self._num_envs,):
            raise ValueError(f"dones must have shape [num_envs] = [{self._num_envs}], got {describe(flags)}")
        step = self._added
        job = Add(
            ring=self._ring,
            dones=flags,
            step=step,
            expired_from=self._lowest(step),
            expired_to=self._lowest(step + 1),
            length=self._length,
            cross_episodes=self._cross_episodes,
        )
        add_op(job)
        self._added += 1
        return step % self._capacity

    @hidden_from_dynamo
    def sample(self, count: int, *, beta: float = 0.4) -> ReplayBatch:
        """Draw `count` slices independently.

        A slice's weight is (1 / probability) ** `beta`, divided by the largest in the batch. If there is no
        valid slice, it raises an error. On a GPU with `cross_episodes=False`, that check would synchronise,
        so the weights are NaN instead.
        """
        check_not_replayed("ReplaySampler.sample")
        count, beta = check_int("count", count, minimum=0), check_float("beta", beta, minimum=0)
        if self._added < self._length:
            raise ValueError(f"no slice of length {self._length} lies in the {len(self)} steps held")
        tree = self._ring.tree
        # A generator for each draw, so that the state is a count, which loads on any device.
        generator = torch.Generator(tree.device).manual_seed((self._key + self._draws * _STRIDE) % 2**64)
        uniforms = torch.rand(count, generator=generator, dtype=tree.dtype, device=tree.device)
        drawn = sample_op(Sample(self._ring, uniforms, self._added, self._length, beta))
        self._draws += 1
        episodes = Episodes(Marks(drawn.dones, True, drawn.first), 0)
        return ReplayBatch((drawn.slots, drawn.envs), episodes, drawn.weights, drawn.places, self._settings)

    @hidden_from_dynamo
    def update(self, batch: ReplayBatch, priorities: TensorLike) -> None:
        """Give the batch's slices these `[count]` priorities, all positive and finite.

        A slice that has been overwritten since it was drawn is skipped. One that was drawn twice gets the
        larger of its two priorities.
        """
        check_not_replayed("ReplaySampler.update")
        if not isinstance(batch, ReplayBatch):
            raise TypeError(f"batch must come from ReplaySampler.sample, got {describe(batch)}")
        device = self._ring.tree.device
        if batch._settings != self._settings or batch._places.device != device:
            raise ValueError(
                f"batch must come from this sampler, got one from a sampler with {dict(batch._settings)}"
            )
        values = as_tensor("priorities", priorities, device).detach()
        if values.shape != batch._places.shape or values.is_complex():
            raise ValueError(
                f"priorities must be real, of shape {list(batch._places.shape)}, got {describe(values)}"
            )
        job = Update(
            ring=self._ring,
            places=batch._places,
            priorities=values,
            lowest=self._lowest(self._added) * self._num_envs,
            end=(self._added - self._length + 1) * self._num_envs,
            alpha=self._alpha,
        )
        update_op(job)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the sampler's state. It does not hold your data, so save that with it."""
        tensors = {name: tensor.clone() for name, tensor in self._stored(self._ring).items()}
        counts = {"seed": self._seed, "added": self._added, "draws": self._draws}
        return seal_state("ReplaySampler", _VERSION, self._settings, **counts, **tensors)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the `state` of a sampler with the same settings. Its seed is mixed with this rank."""
        own = self._stored(self._ring)
        state = check_state(
            state, "ReplaySampler", _VERSION, self._settings, ("seed", "added", "draws", *own)
        )
        seed, added, draws = (
            check_int(f"state[{name!r}]", state[name], minimum=0) for name in ("seed", "added", "draws")
        )
        for name, tensor in own.items():
            saved = state[name]
            if not isinstance(saved, Tensor) or saved.shape != tensor.shape:
                raise ValueError(
                    f"state[{name!r}] must have shape {list(tensor.shape)}, got {describe(saved)}"
                )
            if tensor.is_floating_point() and not ((saved >= 0) & (saved < math.inf)).all():
                raise ValueError(f"state[{name!r}] must be finite and at least 0")
        for name, tensor in own.items():
            tensor.copy_(state[name].detach())
        refresh(self._ring, 0, self._ring.starts.numel())
        self._seed, self._key, self._added, self._draws = seed, key_for(seed), added, draws

    @staticmethod
    def _stored(ring: Ring) -> dict[str, Tensor]:
        """The tree's leaves stand for all of it, so that a saved state does not depend on its shape."""
        tensors = ring._asdict()
        return {"leaves": tensors.pop("tree")[: ring.starts.numel()].view(ring.starts.shape), **tensors}

    def _lowest(self, added: int) -> int:
        """The first step at which a slice may begin, once that many have been added."""
        return 0 if added <= self._capacity else added - self._capacity + self._history
