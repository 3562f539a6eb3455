"""`ReplayBuffer`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_tensor, check_float, check_int, describe
from trajops._runtime.modes import check_not_replayed
from trajops._runtime.state import check_state, seal_state
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops._runtime.values import as_flags
from trajops.episodes.episodes import Episodes
from trajops.episodes.flags import Endings, Marks, check_autoreset
from trajops.rollout.replay.base import Replay, saved_counts, saved_tensor
from trajops.rollout.replay.buffer_op import (
    DONE,
    EXTRA,
    START,
    TERMINATED,
    TRUNCATED,
    BufferRing,
    DrawJob,
    Drawn,
    StoreJob,
    draw_op,
    store_op,
)
from trajops.rollout.replay.columns import Columns, Finals, Kind, appended, conformed
from trajops.rollout.replay.op import (
    NothingToDrawError,
    RingLayout,
    allocate,
    leaf_limits,
    leaves_of,
    new_tree,
)
from trajops.rollout.stack.api import check_stacking, stack_frames
from trajops.rollout.stack.op import stack_shape

_VERSION = 1
_REWARD = Kind("reward", (), torch.float32)


@dataclass(slots=True, eq=False)
class Transitions:
    """A batch from `ReplayBuffer.sample`, which describes its attributes."""

    obs: Any
    next_obs: Any
    reward: Tensor
    discount: Tensor
    steps: Tensor
    weights: Tensor
    fields: dict[str, Tensor]
    episodes: Episodes | None
    _places: Tensor = field(repr=False)
    _source: str = field(repr=False)


class _Contents(NamedTuple):
    tree: Tensor
    steps: BufferRing
    columns: Columns | None = None  # This and the next are None until the first add.
    finals: Finals | None = None


class ReplayBuffer(Replay):
    """A replay buffer that stores each frame once, and draws n-step transitions with their stacks.

    Nothing that it draws mixes two episodes. The target of a transition is
    `batch.reward + batch.discount * value(batch.next_obs)`, at time limits too. One thread may add while
    others sample.

    A `DataLoader` worker has a copy from when it started. The parent may `update` with that worker's batches.

    Args:
        capacity: the number of steps kept for each environment.
        num_envs: the number of environments, which step together.
        autoreset: `"next_step"`, `"same_step"` or Gymnasium's `AutoresetMode`, whose `DISABLED` counts as
            same-step. Recorded episodes that lie end to end are `"same_step"`.
        frames, dim: the `n` and `dim` of `stack_frames`. With `frames=1` there is no new axis.
        n_step: the most steps that a transition takes.
        gamma: the discount of each step, from 0 to 1.
        length: draw slices of so many consecutive transitions, which may cross episodes. It needs `n_step=1`.
        alpha: a transition's probability is proportional to its priority to this power, so 0 is uniform. A
            new one gets the largest priority among those that can be drawn, or 1 if there is none.
        seed: by default `torch.initial_seed()`. It is mixed with the rank that the process has when it draws,
            and in a `DataLoader` worker with that worker's seed.
        device: where the data and the batches lie: torch's default device, unless given. Inputs are moved
            there.

    >>> buffer = ReplayBuffer(100, 1, autoreset="same_step", frames=2, n_step=2, gamma=0.5)
    >>> for t in range(3):
    ...     buffer.add([t], [1.0], [False], [False], action=[7 + t])
    >>> batch = buffer.sample(1)
    >>> batch.obs, batch.fields["action"], batch.reward, batch.discount, batch.next_obs
    (tensor([[0, 0]]), tensor([7]), tensor([1.5000]), tensor([0.2500]), tensor([[1, 2]]))
    """

    _ring: _Contents

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        *,
        autoreset: Any,
        frames: int = 1,
        dim: int | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        length: int | None = None,
        alpha: float = 0.0,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        capacity, num_envs = (
            check_int("capacity", capacity, minimum=1),
            check_int("num_envs", num_envs, minimum=1),
        )
        frames, self._dim = check_stacking(check_int("frames", frames, minimum=1), dim, "same")
        self._n_step = check_int("n_step", n_step, minimum=1)
        self._gamma = check_float("gamma", gamma, minimum=0, maximum=1)
        self._length = None if length is None else check_int("length", length, minimum=1)
        if length is not None and n_step != 1:
            raise ValueError(
                f"n_step must be 1 with a length, got {n_step}: use n_step_returns on the slices"
            )
        wait = self._length or self._n_step
        if capacity < frames + wait:
            raise ValueError(
                f"capacity must be at least frames + {'length' if length else 'n_step'} = {frames + wait}, "
                f"got {capacity}"
            )
        autoreset = check_autoreset(autoreset)
        self._next_step = autoreset == "next_step"
        self._settings = {
            "capacity": capacity,
            "num_envs": num_envs,
            "autoreset": autoreset,
            "frames": frames,
            "dim": self._dim,
            "length": self._length,
        }
        super().__init__(RingLayout(capacity, num_envs, frames - 1, wait), alpha, seed, device)
        self._ring = self._new_ring()

    def __repr__(self) -> str:
        settings = self._settings | {"n_step": self._n_step, "gamma": self._gamma, "alpha": self._alpha}
        return f"ReplayBuffer({', '.join(f'{name}={value!r}' for name, value in settings.items())})"

    @hidden_from_dynamo
    def add(
        self,
        obs: Any,
        reward: TensorLike,
        terminated: TensorLike,
        truncated: TensorLike,
        *,
        final_obs: Any = None,
        **fields: TensorLike,
    ) -> None:
        """Store a copy of one step of all environments. The first call fixes the keys, shapes and dtypes.

        Args:
            obs: what the agent saw before it acted, `[num_envs, ...]`: a tensor, an array, or a flat dict of
                them.
            reward, terminated, truncated: `[num_envs]`, as the step returned them.
            final_obs: in same-step mode, the last observations: shaped as `obs`, or Gymnasium's
                `info.get("final_obs")`. It is read only at time limits. Where it is missing, the episode's
                last step is not drawn, and only lends its observation to the steps before it.
            fields: anything else to store, such as `action=`, each `[num_envs, ...]`.
        """
        self._store((self._layout.num_envs,), obs, reward, (terminated, truncated), final_obs, fields)

    @hidden_from_dynamo
    def extend(
        self,
        obs: Any,
        reward: TensorLike,
        terminated: TensorLike,
        truncated: TensorLike,
        *,
        final_obs: Any = None,
        **fields: TensorLike,
    ) -> None:
        """T calls of `add` in one: every argument is `[T, num_envs, ...]`.

        `final_obs` may also be a list of each step's `info.get("final_obs")`.
        """
        reward = as_tensor("reward", reward, share=True)
        if reward.shape[1:] != (self._layout.num_envs,):
            raise ValueError(
                f"reward must be [T, num_envs = {self._layout.num_envs}], got {describe(reward)}"
            )
        self._store(tuple(reward.shape), obs, reward, (terminated, truncated), final_obs, fields)

    def _store(
        self,
        lead: tuple[int, ...],
        obs: Any,
        reward: Any,
        flags: Any,
        final_obs: Any,
        fields: Mapping[str, Any],
    ) -> None:
        check_not_replayed("ReplayBuffer")
        if final_obs is not None and self._next_step:
            raise ValueError(
                "final_obs must be None with autoreset='next_step', where the next step holds it"
            )
        layout, device, steps = self._layout, self._device, lead[0] if len(lead) == 2 else 1
        terminated = as_flags("terminated", flags[0], device, lead)
        truncated = as_flags("truncated", flags[1], device, lead)
        with self._lock:
            tree, ring, columns, finals = held = self._ring
            if columns is None or finals is None:
                columns = Columns(obs, fields, lead, layout, self._dim, device)
                finals = columns.no_finals()
            values = [conformed(_REWARD, reward, lead, device), *columns.checked(obs, fields, lead)]
            if not steps:
                return
            has_final = None
            if final_obs is not None:
                index, frames = columns.read_finals(final_obs, truncated & ~terminated)
                if len(index):
                    has_final = truncated.new_zeros(truncated.numel()).index_fill_(0, index, 1)
                    oldest = (self._added + steps - layout.capacity) * layout.num_envs
                    finals = appended(finals, self._added * layout.num_envs + index, frames, oldest)
            is_slices = self._length is not None
            store_op(
                StoreJob(
                    ring,
                    columns.tensors,
                    values,
                    terminated,
                    truncated,
                    has_final,
                    layout,
                    self._added,
                    self._next_step,
                    is_slices,
                )
            )
            self._added += steps
            if finals is not held.finals:
                self._ring = _Contents(tree, ring, columns, finals)

    @hidden_from_dynamo
    def restart(self, envs: TensorLike | None = None) -> None:
        """Note that `envs` were reset by hand since the last step: ids, a bool mask, or None for all.

        Call it after `envs.reset()`, as when a run resumes from a checkpoint. The last step of an episode
        that is cut this way only lends its observation to the steps before it.
        """
        check_not_replayed("ReplayBuffer")
        mask = self._mask_of(envs)
        with self._lock:
            newest = self._ring.steps.marks[(self._added - 1) % self._layout.capacity]
            ended = torch.where(newest & (DONE | TERMINATED) != 0, newest, newest & START | EXTRA) | DONE
            newest.copy_(torch.where(mask, ended, newest))

    @hidden_from_dynamo
    def sample(self, count: int, *, beta: float = 0.4) -> Transitions:
        """Draw `count` transitions independently, or slices of them if the buffer has a `length`.

        The newest `n_step` steps, or `length`, wait for those that follow them. Once the buffer has wrapped
        round, the oldest `frames - 1` are left out. Extra steps are drawn only as part of a slice.

        The batch has these attributes, each `[count, ...]`. For slices, all but `weights` are
        `[length, count, ...]`.

        - `obs`: the stack that the policy saw, in the form of `add`'s.
        - `fields`: a dict of the fields of the transition's first step.
        - `steps`: int64, `n_step`, or fewer at the end of an episode.
        - `reward`: float32, the discounted sum over those steps.
        - `next_obs`: the stack after them. After a terminal step it means nothing.
        - `discount`: float32, `gamma ** steps`, or 0 after a terminal step.
        - `weights`: float32, `(1 / probability) ** beta`, divided by the largest in the batch.
        - `episodes`: the boundaries in the slices, with `terminated` and `valid`. None for transitions.
        """
        check_not_replayed("ReplayBuffer")
        count, beta = check_int("count", count, minimum=0), check_float("beta", beta, minimum=0)
        with self._lock:
            _, ring, columns, finals = self._ring
            try:
                if columns is None or finals is None or self._added <= self._layout.wait:
                    raise NothingToDrawError
                uniforms, source = self._uniforms(count)
                results = draw_op(
                    DrawJob(
                        ring,
                        uniforms,
                        columns.tensors,
                        finals.frames,
                        finals.places,
                        finals.size,
                        self._layout,
                        self._added,
                        self._n_step,
                        self._length or 0,
                        beta,
                        self._gamma,
                    )
                )
            except NothingToDrawError:
                raise ValueError(
                    f"no {'slice' if self._length else 'transition'} is complete in the {len(self)} "
                    "steps held: add more first"
                ) from None
            self._draws += 1
        drawn, parts = Drawn(*results[:6]), columns.parts
        stacks = [self._joined(frames, drawn.reward.shape) for frames in results[6 : 6 + 2 * parts]]
        return Transitions(
            columns.as_obs(stacks[:parts]),
            columns.as_obs(stacks[parts:]),
            drawn.reward,
            drawn.discount,
            drawn.steps,
            drawn.weights,
            dict(zip(columns.fields, results[6 + 2 * parts :], strict=True)),
            self._episodes_of(drawn.marks) if self._length else None,
            drawn.places,
            source,
        )

    def _joined(self, frames: Tensor, lead: torch.Size) -> Tensor:
        """Frames `[*lead, n, ...]` as stacks."""
        (n, *frame), dim = frames.shape[len(lead) :], self._dim
        if n == 1:
            return frames.squeeze(len(lead))
        if dim is None:
            return frames
        if math.prod(frame[:dim]) == 1:
            return frames.view(*lead, *stack_shape(tuple(frame), n, dim))
        # The kernel of `stack_frames` interleaves many times as fast as a permuted copy.
        rows = frames.flatten(0, len(lead) - 1)
        whole = Episodes.from_starts(rows.new_zeros(rows.shape[:2], dtype=torch.bool), time_dim=1)
        newest = (
            torch.arange(len(rows), device=rows.device).view(lead),
            rows.new_full((), n - 1, dtype=torch.int64),
        )
        return stack_frames(rows, whole, n, dim=dim, at=newest)

    def _episodes_of(self, marks: Tensor) -> Episodes:
        extra, own = marks & EXTRA != 0, marks[:-1]
        endings = Endings(own & TERMINATED != 0, extra[:-1], extra[-1], self._next_step)
        return Episodes(Marks(own & DONE != 0, True, marks[0] & START != 0), 0, endings=endings)

    @hidden_from_dynamo
    def update(self, batch: Transitions, errors: TensorLike) -> None:
        """Set the batch's priorities to the absolute values of `errors`, `[count]` or `[count, 1]`.

        A priority below 1e-12 counts as that. A transition that has been overwritten since it was drawn is
        skipped, and one that was drawn twice gets the larger of its priorities.
        """
        check_not_replayed("ReplayBuffer")
        if not isinstance(batch, Transitions):
            raise TypeError(f"batch must come from ReplayBuffer.sample, got {describe(batch)}")
        self._update(batch._places, batch._source, "errors", errors)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the data that is held, its priorities and the random state."""
        with self._lock:
            (tree, ring, columns, finals), held = self._ring, len(self)
            tensors = {"leaves": leaves_of(tree, self._layout), "marks": ring.marks, "rewards": ring.rewards}
            state: dict[str, Any] = {name: tensor[:held].clone() for name, tensor in tensors.items()}
            state |= {"obs": None, "fields": {}, "final_obs": None}
            if columns is not None and finals is not None:
                data = [column[:held].clone() for column in columns.tensors]
                dropped = finals.before((self._added - held) * self._layout.num_envs)
                state |= {
                    "obs": columns.as_obs(data[: columns.parts]),
                    "fields": dict(zip(columns.fields, data[columns.parts :], strict=True)),
                    "final_obs": columns.as_obs(
                        [part[dropped : finals.size].clone() for part in finals.frames]
                    ),
                }
            return seal_state(
                "ReplayBuffer", _VERSION, self._settings, alpha=self._alpha, **self._counts(), **state
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, which may be of a buffer with another `alpha`, `n_step` or `gamma`.

        If the environments are then reset, call `restart`. A buffer with `alpha=0` keeps no priorities, so
        its transitions all load with the same.
        """
        names = "seed", "added", "draws", "alpha", "leaves", "marks", "rewards", "obs", "fields", "final_obs"
        state = check_state(state, "ReplayBuffer", _VERSION, self._settings, names)
        (seed, added, draws), layout, device = saved_counts(state), self._layout, self._device
        lead = min(added, layout.capacity), layout.num_envs
        leaves, marks, rewards = (saved_tensor(name, state[name], lead) for name in names[4:7])
        marks = conformed(Kind("state['marks']", (), torch.uint8), marks, lead, device)
        # The step in each slot.
        steps = added - 1 - (added - 1 - torch.arange(lead[0], device=device)[:, None]) % layout.capacity
        leaves = self._own_leaves(
            leaves, check_float("state['alpha']", state["alpha"], minimum=0), marks, steps, added
        )
        with self._lock:
            tree, ring, columns, finals = self._ring
            values = []
            if added:
                if not isinstance(state["fields"], Mapping):
                    raise ValueError(f"state['fields'] must be a dict, got {describe(state['fields'])}")
                columns = columns or Columns(state["obs"], state["fields"], lead, layout, self._dim, device)
                values = columns.checked(state["obs"], state["fields"], lead, cast=False)
                places = steps * layout.num_envs + torch.arange(layout.num_envs, device=device)
                places = places[marks & (DONE | TRUNCATED) == DONE | TRUNCATED].sort().values
                _, frames = columns.read_finals(state["final_obs"], torch.ones_like(places, dtype=torch.bool))
                finals = appended(columns.no_finals(), places, frames, 0)
            elif columns is not None:
                finals = columns.no_finals()
            ring.marks.fill_(DONE)
            targets = ring.marks, ring.rewards, *(columns.tensors if columns else ())
            for target, saved in zip(targets, (marks, rewards, *values), strict=False):
                target[: lead[0]] = saved
            self._ring, self._seed, self._added, self._draws = (
                _Contents(tree, ring, columns, finals),
                seed,
                added,
                draws,
            )
            self._set_leaves(leaves)

    def _own_leaves(self, saved: Tensor, alpha: float, marks: Tensor, steps: Tensor, added: int) -> Tensor:
        """The saved leaves for this buffer's `alpha` and `n_step`, `[capacity, num_envs]`."""
        layout, dtype = self._layout, self._ring.tree.dtype
        saved = saved.to(self._device, dtype)
        drawable = (steps >= layout.oldest(added)) & (steps < added - layout.wait)
        drawable = drawable & (marks & (0 if self._length else EXTRA) == 0)
        known = drawable & (saved > 0)
        scaled = saved if alpha == self._alpha else saved.pow(self._alpha / alpha if alpha else 0)
        scaled = scaled.clamp(*leaf_limits(dtype))
        largest = scaled[known].max() if known.any() else 1
        leaves = torch.where(known, scaled, largest) * drawable
        return torch.nn.functional.pad(leaves, (0, 0, 0, layout.capacity - len(leaves)))

    def _new_ring(self) -> _Contents:
        tree, shape = new_tree(self._layout, self._device), self._layout[:2]
        marks = allocate(shape, torch.uint8, self._device).fill_(DONE)
        return _Contents(tree, BufferRing(tree, marks, allocate(shape, torch.float32, self._device)))
