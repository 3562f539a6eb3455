"""Keeps a batch full while its items finish at different times."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, check_bool, check_int, check_seed, describe
from trajops._runtime.modes import check_not_traced
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching.pack import generator_for, permutation
from trajops.batching.queues import LOOKAHEAD, Growing, LocalQueue, SharedQueue, Window, end_on_large_items
from trajops.batching.sizes import (
    LARGEST,
    Items,
    check_items,
    check_options,
    check_range,
    digest_of_sizes,
    precision_of,
    read_amounts,
    read_sizes,
    show,
)
from trajops.batching.state import Progress, read_progress, write_progress

if TYPE_CHECKING:
    from torch.distributed import Store

_SHRINK = 0.75  # The new budget, as a share of the load that did not fit in memory.


class InflightScheduler:
    """Decides which waiting items join a running batch, so that it stays full and within its budgets.

    It chooses among the 256 oldest waiting items, so the cost of a call does not depend on how many wait.
    Once 1,024 later items have overtaken an item, the batch drains until that item fits, so none starves.

    With a store, `done` says only that this rank has finished, and reusing a store is an error. If the number
    of ranks is not known, build all the schedulers and load their states before the first `admit`. A list of
    states that lacks a rank's loads with a warning.

    Args:
        sizes, budget, max_items, oversize: as in `pack_batches`.
        shuffle, seed: whether items queue in a random order, and its seed. Both must match on all ranks.
        store: a fresh `torch.distributed.Store`, from which the schedulers of all ranks draw.
        world_size: how many ranks share the store; by default from `torch.distributed` or `torchrun`.

    >>> scheduler = InflightScheduler([6, 5, 4, 3], budget=10)
    >>> scheduler.admit()
    tensor([0, 2])
    >>> scheduler.release([0])
    >>> scheduler.admit()
    tensor([1])
    """

    def __init__(
        self,
        sizes: TensorLike,
        budget: TensorLike,
        *,
        max_items: int | None = None,
        oversize: str = "error",
        shuffle: bool = False,
        seed: int = 0,
        store: "Store | None" = None,
        world_size: int | None = None,
    ) -> None:
        shuffle, seed = check_bool("shuffle", shuffle), check_seed(seed)
        if store is None and world_size is not None:
            raise ValueError(
                f"world_size counts the ranks that share a store, got {world_size!r} and no store"
            )
        self._items = items = check_items(sizes, budget, check_options(max_items, oversize))
        self._budget: list[int] = items.budget.tolist()
        self._max_items = items.max_items or LARGEST
        self._digest: str | None = digest_of_sizes(items.given)
        order = items.ids_without(items.dropped)
        if shuffle:
            order = order[permutation(len(order), generator_for(seed))]
        self._queue: LocalQueue | SharedQueue
        if store is None:
            end_on_large_items(order, items)
            self._queue = LocalQueue(order)
        else:
            self._queue = SharedQueue(store, world_size, order, self._digest)
        self._given, self._sizes, self._order = Growing(items.given), Growing(items.sizes), Growing(order)
        self._finished, self._dropped = Growing(np.zeros(len(items.sizes), bool)), Growing(items.dropped)
        self._restart(order[:0])

    def _restart(self, returned: np.ndarray) -> None:
        """Empty the batch and the window. `returned` waits ahead of the queue."""
        self._returned, self._window = LocalQueue(returned), Window(self._sizes, np.array(self._budget))
        self._active: dict[int, None] = {}  # An ordered set.

    def add(self, sizes: TensorLike) -> Tensor:
        """Queue more items, with these `[N]` or `[N, R]` sizes, and return their int64 ids `[N]`.

        The ids continue from the last one. A saved state loads into any scheduler that has the same items,
        whether they came from its constructor or from `add`.
        """
        if isinstance(self._queue, SharedQueue):
            raise ValueError(
                "add needs a scheduler without a store, as the ranks that share one must all know the same "
                "items; give the new items a scheduler and a PrefixStore of their own"
            )
        first, own = len(self._sizes), self._items
        given, _ = read_sizes("sizes", sizes)
        check_range("sizes", given, first_id=first)
        if len(given) and given.shape[1] != len(self._budget):
            raise ValueError(
                f"sizes must be [N, {len(self._budget)}], like the scheduler's, got {describe(sizes)}"
            )
        if given.dtype == np.float64 and own.units.exponents is None:
            raise TypeError(
                "sizes must hold integers, like the scheduler's; for floats, give it a float budget"
            )
        more = Items(
            given.reshape(-1, len(self._budget)),
            own.given_budget,
            own.options,
            own.device,
            precision_of(sizes),
        )
        more.report_oversize(range(first, first + len(given)), "sizes", stacklevel=2)
        queued = first + more.ids_without(more.dropped)
        self._given.extend(more.given)
        self._sizes.extend(more.sizes)
        self._finished.extend(np.zeros(len(given), bool))
        self._dropped.extend(first + more.dropped)
        self._order.extend(queued)
        self._queue.order.extend(queued)
        self._digest = None
        return own.tensor(np.arange(first, first + len(given)))

    @hidden_from_dynamo
    def admit(self, limit: TensorLike | None = None, max_items: int | None = None) -> Tensor:
        """Choose the items that now join the batch, and return their int64 ids `[n]`. There may be none.

        Only the 256 oldest items are considered, even if a later one is within `limit`.

        Args:
            limit: caps their total size: one number, or one for each resource.
            max_items: caps their number.
        """
        check_not_traced("InflightScheduler")
        if limit is not None:
            limit = self._items.units.rounded_down(
                read_amounts("limit", limit, len(self._budget), positive=False)
            )
        places = self._max_items - len(self._active)
        if max_items is not None:
            places = min(places, check_int("max_items", max_items, minimum=0))
        return self._items.tensor(np.array(self._admit(limit, places), np.int64))

    def _admit(self, limit: list[int] | None = None, places: int | None = None) -> list[int]:
        window, places = self._window, self._max_items - len(self._active) if places is None else places
        window.set_limit(limit)
        admitted: list[int] = []
        self._top_up()
        while len(admitted) < places:
            taken = window.take(places - len(admitted), len(self._active), self._max_items)
            self._active.update(dict.fromkeys(taken))
            admitted += taken
            if not taken or not self._top_up():
                break
        return admitted

    def _top_up(self) -> bool:
        """Whether items arrived in the window."""
        if isinstance(self._queue, SharedQueue):
            self._queue.begin(self._finished.values)
        arrivals = self._returned.draw(self._window.count)
        if arrivals is None:
            arrivals = self._queue.draw(self._window.count)
        if arrivals is not None:
            self._window.extend(arrivals)
        return arrivals is not None

    def release(self, ids: TensorLike) -> None:
        """Mark these items as finished, and free their share of the budget."""
        released = _id_list(ids)
        for item in released:
            if item not in self._active:
                raise ValueError(f"ids must be in flight, got item {item}, which is not")
        if len(set(released)) < len(released):
            ((twice, _),) = Counter(released).most_common(1)
            raise ValueError(f"ids must differ from each other, got item {twice} more than once")
        for item in released:
            self._release(item)

    def _release(self, item: int) -> None:
        del self._active[item]
        self._window.give_back(item)
        self._finished.values[item] = True

    def _shrink(self) -> str:
        """Rule out a batch like the one in flight, and queue its items again. Returns the new limits."""
        loads = [whole - free for whole, free in zip(self._budget, self._window.free(), strict=True)]
        share = _SHRINK * max(load / whole for load, whole in zip(loads, self._budget, strict=True))
        if share:
            self._budget = [max(1, int(whole * share)) for whole in self._budget]
        limits = f"a budget of {show(self._items.units.restored(self._budget))}"
        if all(load <= whole for load, whole in zip(loads, self._budget, strict=True)):  # Sizes of about 0.
            self._max_items = max(1, int(len(self._active) * _SHRINK))
            limits += f" and max_items = {self._max_items}"
        waiting, _ = self._window.contents()
        self._restart(np.concatenate([list(self._active), waiting, self._returned.rest()]))
        return limits

    @property
    def active(self) -> Tensor:
        """The int64 ids in flight, in order of admission."""
        return self._items.tensor(np.array(list(self._active), np.int64))

    @property
    def occupancy(self) -> Tensor:
        """The share of each budget in use, `[R]`. An item that runs alone counts as at most the budget."""
        amounts = zip(self._window.free(), self._budget, strict=True)
        return self._items.tensor(
            np.array([min(1, (whole - free) / whole) for free, whole in amounts], np.float32)
        )

    @property
    def done(self) -> bool:
        """Whether nothing waits or is in flight. With a store, other ranks may still be at work."""
        return not self._active and not self._window.count and not self._top_up()

    @property
    def finished(self) -> Tensor:
        """The int64 ids known to be finished, ascending: released here, or in a state that was loaded."""
        return self._items.tensor(np.flatnonzero(self._finished.values))

    @property
    def dropped(self) -> Tensor:
        """The int64 ids that `oversize="drop"` left out."""
        return self._items.tensor(self._dropped.values.copy())

    def _is_finished(self, item: int) -> bool:
        return item >= len(self._sizes) or bool(self._finished.values[item])

    def _unfinished(self) -> int:
        """How many items this scheduler has yet to see finish; 0, for unknown, if other ranks take some."""
        if isinstance(self._queue, SharedQueue):
            return 0
        return int((~self._finished.values[self._order.values]).sum())

    def state_dict(self) -> dict[str, Any]:
        """Which items are finished, in one bit for each, and which come next."""
        waiting, ages = self._window.contents()
        # What is in flight will start again, ahead of all that waits.
        ages = np.append(ages.max(initial=0) + np.arange(len(self._active), 0, -1), ages)
        upcoming = np.append(np.array(list(self._active), np.int64), waiting)
        progress = Progress(self._finished.values, upcoming, ages, self._queue.ranks)
        return write_progress(progress, self._built_for())

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Continue from a state, or from a list of all ranks' states. What was in flight starts again.

        The budgets may differ from those of the saved run.
        """
        self._load(state, [])

    def _load(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], held: list[int]) -> None:
        """`held` are the items whose work this rank has saved. With a store, no other rank draws them."""
        progress = read_progress(state, self._built_for(), len(self._sizes))
        if max(held, default=-1) >= len(self._sizes):
            raise ValueError(f"state must hold ids below {len(self._sizes)}, got {max(held)}")
        states = len(state) if isinstance(state, list | tuple) else 1
        # With a store, every rank loads states of its own.
        loaders = (self._queue.stated_ranks or progress.ranks) if isinstance(self._queue, SharedQueue) else 1
        if states * loaders < progress.ranks:
            warnings.warn(
                f"the saved job had {progress.ranks} ranks, but the states of the others are missing, so "
                "what they finished will run again; pass load_state_dict the list of all ranks' states",
                stacklevel=3,
            )
        if isinstance(self._queue, SharedQueue):
            self._queue.resume(
                progress.finished, held, 1 if isinstance(state, list | tuple) else progress.ranks
            )
        else:
            # What the window cannot hold goes back to its place in the order, ahead of all not yet drawn.
            kept = np.flatnonzero(~np.isin(progress.upcoming, self._dropped.values))
            kept, surplus = kept[:LOOKAHEAD], len(kept[LOOKAHEAD:])
            order, queued = self._order.values, ~progress.finished
            self._restart(order[:0])
            self._window.extend(progress.upcoming[kept], progress.ages[kept] - surplus)
            queued[progress.upcoming[kept]] = False
            self._queue = LocalQueue(order[queued[order]])
        self._finished = Growing(progress.finished)

    def _built_for(self) -> dict[str, Any]:
        self._digest = self._digest or digest_of_sizes(self._given.values)
        return {"sizes": self._digest}


def _id_list(ids: TensorLike) -> list[int]:
    if type(ids) is int:
        return [ids]
    if type(ids) is list and all(type(item) is int for item in ids):
        return ids
    given = as_integers("ids", ids)
    if given.ndim > 1:
        raise ValueError(f"ids must be one id or a list of them, got {describe(given)}")
    return given.tolist() if given.ndim else [int(given)]
