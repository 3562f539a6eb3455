"""`ReplaySampler`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_bool, check_float, check_int, describe
from trajops._runtime.modes import check_not_replayed
from trajops._runtime.state import check_state, seal_state
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops._runtime.values import as_flags
from trajops.episodes.episodes import Episodes
from trajops.episodes.flags import Marks
from trajops.rollout.replay.base import Replay, saved_counts, saved_tensor
from trajops.rollout.replay.op import (
    AddJob,
    NothingToDrawError,
    RingLayout,
    SampleJob,
    SamplerRing,
    add_op,
    allocate,
    leaves_of,
    new_tree,
    sample_op,
)

_VERSION = 2  # Version 1 also held the largest priority ever applied, which is not read.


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
    _source: str = field(repr=False)


class ReplaySampler(Replay):
    """Draws slices of consecutive steps from a ring, uniformly or by priority (Schaul et al. 2016).

    You keep the data yourself, in `[capacity, num_envs, ...]` tensors, and the sampler only gives indices. A
    slice lies in one environment, and never crosses the write position. To have the data kept for you,
    use `ReplayBuffer`.

    Long slices are faster to gather from tensors that are allocated as `[num_envs, capacity, ...]` and
    transposed. With `cross_episodes=False`, an episode shorter than `length` is never drawn.

    Args:
        capacity: the number of steps kept for each environment.
        num_envs: the number of environments, which step together.
        length: the number of steps in a slice.
        history: how many steps before a slice must not have been overwritten. Stacks of n frames need n - 1.
        cross_episodes: if False, a slice has no done before its last step.
        alpha: a slice's probability is proportional to its priority to this power, so 0 is uniform. A new
            slice gets the largest priority among those that can be drawn, or 1 if there is none.
        seed: by default `torch.initial_seed()`. It is mixed with the rank that the process has when it draws,
            and in a `DataLoader` worker with that worker's seed.
        device: where the sampler keeps its state and puts its batches.

    >>> sampler, data = ReplaySampler(4, 1, length=3), torch.zeros(4, 1)
    >>> for step in range(3):
    ...     data[sampler.add([False])] = step
    >>> data[sampler.sample(2).at]
    tensor([[0., 0.],
            [1., 1.],
            [2., 2.]])
    """

    _ring: SamplerRing

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        *,
        length: int = 1,
        history: int = 0,
        cross_episodes: bool = True,
        alpha: float = 0.0,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        capacity = check_int("capacity", capacity, minimum=1)
        num_envs = check_int("num_envs", num_envs, minimum=1)
        length = check_int("length", length, minimum=1)
        history = check_int("history", history, minimum=0)
        if length + history > capacity:
            raise ValueError(
                f"capacity must be at least length + history = {length + history}, got {capacity}"
            )
        self._cross_episodes = check_bool("cross_episodes", cross_episodes)
        super().__init__(RingLayout(capacity, num_envs, history, length - 1), alpha, seed, device)
        self._settings = {
            "capacity": capacity,
            "num_envs": num_envs,
            "length": length,
            "history": history,
            "cross_episodes": self._cross_episodes,
            "alpha": self._alpha,
        }
        self._ring = self._new_ring()

    def __repr__(self) -> str:
        return f"ReplaySampler({', '.join(f'{name}={value}' for name, value in self._settings.items())})"

    @property
    def episodes(self) -> Episodes:
        """The boundaries in the whole ring, `[capacity, num_envs]`: a view, which the next `add` changes.

        `stack_frames` and `Episodes.window` read it as a ring. The oldest step counts as a start, and each
        unwritten slot as an episode of its own.
        """
        starts = self._ring.starts
        return Episodes(Marks(starts, False, starts[0]), 0, ring_history=self._layout.history)

    @hidden_from_dynamo
    def add(self, dones: TensorLike) -> int:
        """Record one step of all environments, from `dones` `[num_envs]`. Returns the slot to write it to."""
        check_not_replayed("ReplaySampler.add")
        flags = as_flags("dones", dones, self._device, (self._layout.num_envs,))
        with self._lock:
            add_op(AddJob(self._ring, flags, self._layout, self._added, self._cross_episodes))
            self._added += 1
            return (self._added - 1) % self._layout.capacity

    @hidden_from_dynamo
    def restart(self, envs: TensorLike | None = None) -> None:
        """Note that `envs` were reset by hand since the last step: ids, a bool mask, or None for all.

        Their last step becomes a done.
        """
        check_not_replayed("ReplaySampler.restart")
        mask = self._mask_of(envs)
        with self._lock:
            self._ring.dones[(self._added - 1) % (self._layout.capacity + 1)] |= mask

    @hidden_from_dynamo
    def sample(self, count: int, *, beta: float = 0.4) -> ReplayBatch:
        """Draw `count` slices independently.

        A slice's weight is (1 / probability) ** `beta`, divided by the largest in the batch. If there is no
        valid slice, it raises an error. On a GPU with `cross_episodes=False`, that check would synchronise,
        so the weights are NaN instead.
        """
        check_not_replayed("ReplaySampler.sample")
        count, beta = check_int("count", count, minimum=0), check_float("beta", beta, minimum=0)
        length = self._layout.wait + 1
        with self._lock:
            if self._added < length:
                raise ValueError(f"no slice of length {length} lies in the {len(self)} steps held")
            uniforms, source = self._uniforms(count)
            try:
                drawn = sample_op(SampleJob(self._ring, uniforms, self._layout, self._added, beta))
            except NothingToDrawError:
                raise ValueError(
                    f"no slice of length {length} lies within an episode of the steps held: add more first"
                ) from None
            self._draws += 1
        episodes = Episodes(Marks(drawn.dones, True, drawn.first), 0)
        return ReplayBatch((drawn.slots, drawn.envs), episodes, drawn.weights, drawn.places, source)

    @hidden_from_dynamo
    def update(self, batch: ReplayBatch, priorities: TensorLike) -> None:
        """Give the batch's slices these priorities, `[count]` or `[count, 1]`: finite, and at least 0.

        A priority below 1e-12 counts as that. A slice that has been overwritten since it was drawn is
        skipped, and one that was drawn twice gets the larger of its priorities.
        """
        check_not_replayed("ReplaySampler.update")
        if not isinstance(batch, ReplayBatch):
            raise TypeError(f"batch must come from ReplaySampler.sample, got {describe(batch)}")
        self._update(batch._places, batch._source, "priorities", priorities)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the sampler's state. It does not hold your data, so save that with it."""
        with self._lock:
            tensors = {name: tensor.clone() for name, tensor in self._stored().items()}
            return seal_state("ReplaySampler", _VERSION, self._settings, **self._counts(), **tensors)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the `state` of a sampler with the same settings.

        If the environments are then reset, call `restart`.
        """
        own = self._stored()
        state = check_state(
            state, "ReplaySampler", _VERSION, self._settings, ("seed", "added", "draws", *own)
        )
        counts = saved_counts(state)
        saved = {name: saved_tensor(name, state[name], tensor.shape) for name, tensor in own.items()}
        with self._lock:
            self._set_leaves(saved.pop("leaves"))
            for name, tensor in saved.items():
                own[name].copy_(tensor)
            self._seed, self._added, self._draws = counts

    def _stored(self) -> dict[str, Tensor]:
        tensors = self._ring._asdict()
        return {"leaves": leaves_of(tensors.pop("tree"), self._layout), **tensors}

    def _new_ring(self) -> SamplerRing:
        (capacity, num_envs, _, _), device = self._layout, self._device
        return SamplerRing(
            tree=new_tree(self._layout, device),
            dones=allocate((capacity + 1, num_envs), torch.bool, device).fill_(1),
            starts=allocate((capacity, num_envs), torch.bool, device).fill_(1),
            runs=allocate((num_envs,), torch.int64, device).zero_(),
        )
