"""What `ReplaySampler` and `ReplayBuffer` share: priorities, random numbers, threads and workers."""

import io
import math
import os
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from trajops._runtime.checks import (
    TensorLike,
    as_integers,
    as_tensor,
    check_float,
    check_int,
    describe,
    seed_or_initial,
)
from trajops._runtime.distributed import key_for, present_rank
from trajops._runtime.values import check_envs, mask_of
from trajops.rollout.replay.op import PriorityJob, RingLayout, leaves_of, refresh, update_op

_STRIDE = 0x9E3779B97F4A7C15  # Odd, so that seeds do not repeat, even in the 32 bits that the CPU reads.


class Replay(ABC):
    """A subclass keeps its tensors in `_ring`, whose `tree` holds the priorities."""

    _ring: Any

    def __init__(
        self, layout: RingLayout, alpha: float, seed: int | None, device: torch.device | str | None
    ) -> None:
        self._layout, self._alpha = layout, check_float("alpha", alpha, minimum=0)
        self._seed, self._added, self._draws = seed_or_initial(seed), 0, 0
        self._device = torch.empty(0, device=device).device
        self._id = uuid.uuid4().hex  # A batch carries the id of its source.
        self._copied: tuple[int, str] | None = None  # The process that unpickled it, and the original's id.
        self._lock = _new_lock(self)

    def __len__(self) -> int:
        """The number of steps now held for each environment."""
        return min(self._added, self._layout.capacity)

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _new_ring(self) -> Any: ...

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        # As bytes, since multiprocessing would share a tensor's memory with the other process.
        torch.save(self.state_dict(), file := io.BytesIO())
        return {
            name: value for name, value in vars(self).items() if name not in ("_ring", "_lock")
        }, file.getvalue()

    def __setstate__(self, pickled: tuple[dict[str, Any], bytes]) -> None:
        vars(self).update(pickled[0])
        self._id, self._copied, self._lock = uuid.uuid4().hex, (os.getpid(), self._id), _new_lock(self)
        self._ring = self._new_ring()
        self.load_state_dict(torch.load(io.BytesIO(pickled[1]), weights_only=True))

    def _uniforms(self, count: int) -> tuple[Tensor, str]:
        """The random numbers of the next draw, and the id for its batch."""
        key, worker = key_for(self._seed, present_rank()), get_worker_info()
        if worker is not None:  # Its seed differs from its siblings', and from epoch to epoch.
            key = key_for(key, worker.seed)
        # A generator for each draw, so that the state is a count, which loads on any device.
        generator = torch.Generator(self._device).manual_seed((key + self._draws * _STRIDE) % 2**64)
        uniforms = torch.rand(count, generator=generator, dtype=self._ring.tree.dtype, device=self._device)
        return uniforms, self._id if worker is None else self._parents_id()

    def _parents_id(self) -> str:
        """A worker's batches count as its parent's. A forked worker has that id, and a spawned one a copy."""
        return self._copied[1] if self._copied and self._copied[0] == os.getpid() else self._id

    def _update(self, places: Tensor, source: str, name: str, given: TensorLike) -> None:
        if source != self._id and (get_worker_info() is None or source != self._parents_id()):
            raise ValueError(f"batch must come from this {type(self).__name__}, got one from another")
        values = as_tensor(name, given, self._device, share=True)
        count = places.shape[0]
        if values.shape not in ((count,), (count, 1)) or values.is_complex():
            raise ValueError(
                f"{name} must be real, of shape [{count}] or [{count}, 1], got {describe(values)}"
            )
        values = values.detach() if values.requires_grad else values
        places = as_tensor("batch", places, self._device)  # A trainer may have moved the batch.
        with self._lock:
            update_op(
                PriorityJob(
                    self._ring.tree, places, values, self._layout, self._added, self._alpha, name == "errors"
                )
            )

    def _mask_of(self, envs: TensorLike | None) -> Tensor:
        chosen = None if envs is None else as_tensor("envs", envs)
        if chosen is not None and chosen.dtype != torch.bool:
            chosen = as_integers("envs", chosen)
        return mask_of(check_envs(chosen, self._layout.num_envs, self._device), self._layout.num_envs)

    def _counts(self) -> dict[str, int]:
        return {"seed": self._seed, "added": self._added, "draws": self._draws}

    def _set_leaves(self, leaves: Tensor) -> None:
        """The leaves stand for the whole tree in a state, so that it does not depend on the tree's shape."""
        leaves_of(self._ring.tree, self._layout).copy_(leaves)
        refresh(self._ring.tree, self._layout, range(self._layout.capacity))


def saved_counts(state: Mapping[str, Any]) -> tuple[int, int, int]:
    """The seed, the steps added and the draws made."""
    limits = {"seed": 2**64 - 1, "added": 2**40, "draws": None}
    seed, added, draws = (
        check_int(f"state[{k!r}]", state[k], minimum=0, maximum=v) for k, v in limits.items()
    )
    return seed, added, draws


def saved_tensor(name: str, saved: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(saved, Tensor) or saved.shape != shape:
        raise ValueError(f"state[{name!r}] must have shape {list(shape)}, got {describe(saved)}")
    if name == "leaves" and not ((saved >= 0) & (saved < math.inf)).all():
        raise ValueError("state['leaves'] must be finite and at least 0")
    return saved.detach()


# A fork waits for the calls under way: a child would find their locks held for good, and their work half
# done.
_locks: weakref.WeakKeyDictionary[Replay, Any] = weakref.WeakKeyDictionary()
_registering, _held_for_fork = threading.Lock(), list[Any]()


def _new_lock(owner: Replay) -> Any:
    with _registering:
        return _locks.setdefault(owner, threading.RLock())


def _hold_locks() -> None:
    _registering.acquire()
    for lock in list(_locks.values()):
        lock.acquire()
        _held_for_fork.append(lock)


def _release_locks() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _registering.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
