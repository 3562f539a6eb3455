"""The items that wait: a window to choose from, and behind it a queue on one machine or for all ranks.

Every rank knows the order of the items, so the queue is one counter, and a claim one atomic `add`.
Before the first claim, each rank hands in what its saved state has as finished, and all agree on the union.
They do the same for the items whose work a state holds, which stay with that rank.
"""

import os
import uuid
import zlib
from functools import reduce
from typing import Any

import numpy as np
import torch.distributed as dist

from trajops._runtime.checks import check_int, describe
from trajops._runtime.distributed import process_group_place
from trajops._runtime.ops import host_loop
from trajops._runtime.state import fingerprint
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching.sizes import Items


class Growing:
    def __init__(self, values: np.ndarray) -> None:
        self._buffer, self._count = values, len(values)

    @property
    def values(self) -> np.ndarray:
        """A view, valid until the next `extend`."""
        return self._buffer[: self._count]

    def __len__(self) -> int:
        return self._count

    def extend(self, more: np.ndarray) -> None:
        count = self._count + len(more)
        if count > len(self._buffer):
            buffer = np.empty((2 * count, *self._buffer.shape[1:]), self._buffer.dtype)
            buffer[: self._count] = self.values
            self._buffer = buffer
        self._buffer[self._count : count] = more
        self._count = count


LOOKAHEAD = 256
# How many later items may pass one before the batch is drained to make room for it.
PATIENCE = 1024

# The table's rows. Each resource's sizes follow.
_ID, _ARRIVAL, _SIZES = 0, 1, 2
# The rows of the amounts.
_BUDGET, _FREE, _LIMIT, _ROOM = range(4)
_NO_LIMIT = np.iinfo(np.int64).max


class Window:
    """The oldest waiting items, and the budget that is free for them."""

    def __init__(self, sizes: Growing, budget: np.ndarray) -> None:
        self._sizes = sizes
        self._table = np.empty((_SIZES + len(budget), LOOKAHEAD), np.int64)  # A column an item, in no order.
        self._amounts = np.tile(budget, (4, 1))
        self._arrivals = 0
        self.count = 0

    def extend(self, ids: np.ndarray, ages: np.ndarray | None = None) -> None:
        """Add `ids`, oldest first. An item's age counts itself and all that arrived after it."""
        if ages is None:
            ages = np.arange(len(ids), 0, -1)
        self._arrivals += int(ages.max(initial=0))
        columns = self._table[:, self.count : self.count + len(ids)]
        columns[_ID] = ids
        columns[_ARRIVAL] = self._arrivals - ages
        columns[_SIZES:] = self._sizes.values[ids].T
        self.count += len(ids)

    def contents(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids and ages that `extend` takes."""
        order = np.argsort(self._table[_ARRIVAL, : self.count])
        return self._table[_ID, order], self._arrivals - self._table[_ARRIVAL, order]

    def free(self) -> list[int]:
        return self._amounts[_FREE].tolist()

    def give_back(self, item: int) -> None:
        free = self._amounts[_FREE]
        free += self._sizes.values[item]

    def set_limit(self, limit: list[int] | None) -> None:
        """Cap the total size of what is taken from now on."""
        self._amounts[_LIMIT] = _NO_LIMIT if limit is None else limit

    def take(self, places: int, running: int, max_items: int) -> list[int]:
        """Up to `places` ids, to join `running` others."""
        held = self.count
        self.count = _take(self._table, held, self._arrivals, self._amounts, places, running, max_items)
        return self._table[_ID, self.count : held].tolist()[::-1]


@host_loop
def _take(
    table: np.ndarray,
    count: int,
    arrivals: int,
    amounts: np.ndarray,
    places: int,
    running: int,
    max_items: int,
) -> int:
    """Move each chosen item behind those that still wait, and return how many still wait."""
    scores = np.empty(count)
    for _ in range(min(places, count)):
        slot = _choose(table, count, arrivals, amounts, scores, running, max_items)
        if slot < 0:
            break
        count -= 1
        running += 1
        for row in range(len(table)):
            table[row, slot], table[row, count] = table[row, count], table[row, slot]
        for resource in range(amounts.shape[1]):
            amounts[_FREE, resource] -= table[_SIZES + resource, count]
            if amounts[_LIMIT, resource] != _NO_LIMIT:
                amounts[_LIMIT, resource] -= table[_SIZES + resource, count]
    return count


def _choose(
    table: np.ndarray,
    count: int,
    arrivals: int,
    amounts: np.ndarray,
    scores: np.ndarray,
    running: int,
    max_items: int,
) -> int:
    """The slot of the next item to admit, or -1."""
    oldest, earliest = 0, arrivals
    for slot in range(count):
        if table[_ARRIVAL, slot] < earliest:
            oldest, earliest = slot, table[_ARRIVAL, slot]
    passed_by = arrivals - earliest - count
    overdue = running > 0 and passed_by >= PATIENCE
    fits = half_empty = True
    for resource in range(amounts.shape[1]):
        size = table[_SIZES + resource, oldest]
        free = amounts[_FREE, resource]
        limit = amounts[_LIMIT, resource]
        # An empty batch takes any item, which is how one over the budget gets to run alone.
        fits &= size <= limit and (size <= free or running == 0)
        half_empty &= min(free, limit) > amounts[_BUDGET, resource] // 2
        amounts[_ROOM, resource] = min(free - size if overdue else free, limit)
    # Several budgets stay full together only if the last items are chosen for their mix of sizes.
    if fits and (amounts.shape[1] == 1 or half_empty or passed_by >= PATIENCE // 2):
        return oldest
    if overdue and running + 1 == max_items:
        return -1
    return _best_fit(table, count, amounts, scores)


def _best_fit(table: np.ndarray, count: int, amounts: np.ndarray, scores: np.ndarray) -> int:
    """The item that leaves the least sum of squared shares of the budgets; of equals, the oldest."""
    for slot in range(count):
        scores[slot] = 0.0
    for resource in range(amounts.shape[1]):
        room, budget = amounts[_ROOM, resource], float(amounts[_BUDGET, resource])
        worth = 1 / (budget * budget)
        for slot in range(count):
            size = table[_SIZES + resource, slot]
            scores[slot] += size * (2.0 * room - size) * worth if size <= room else -np.inf
    best, most = -1, -1.0
    for slot in range(count):
        if scores[slot] > most or (scores[slot] == most and table[_ARRIVAL, slot] < table[_ARRIVAL, best]):
            best, most = slot, scores[slot]
    return best


_LAST_STRETCH = 4096
_BATCHES_DEFERRED = 3


class LocalQueue:
    ranks = 1

    def __init__(self, order: np.ndarray) -> None:
        self.order = Growing(order)
        self._next = 0

    def draw(self, held: int) -> np.ndarray | None:
        """The next items for a window that holds `held`, if it is time for more."""
        if held > LOOKAHEAD * 3 // 4 or self._next == len(self.order):
            return None
        ids = self.order.values[self._next : self._next + LOOKAHEAD - held]
        self._next += len(ids)
        return ids

    def rest(self) -> np.ndarray:
        return self.order.values[self._next :]


@hidden_from_dynamo
def end_on_large_items(order: np.ndarray, items: Items) -> None:
    """Move the largest items of the queue's last stretch to its very end.

    The last batch drains until its slowest member finishes, and the slowest of a few large items
    finishes sooner than the slowest of many small ones.
    """
    stretch = order[len(order) - min(len(order) // 4, _LAST_STRETCH) :]
    shares = (items.sizes[stretch] / items.budget).max(1)
    largest = np.argsort(-shares, kind="stable")[: len(stretch) // 16]
    deferred = largest[np.cumsum(shares[largest]) <= _BATCHES_DEFERRED]
    stretch[:] = np.append(np.delete(stretch, deferred), stretch[deferred[::-1]])


# A rank holds at most this part of its even share of what is left, so that a slow one holds up no other.
_HOARD = 8


class SharedQueue:
    def __init__(self, store: Any, world_size: int | None, order: np.ndarray, sizes_digest: str) -> None:
        if not dist.is_available() or not isinstance(store, dist.Store):
            raise TypeError(f"store must be a torch.distributed.Store, got {describe(store)}")
        self.stated_ranks = _stated_ranks(world_size)
        self._store: Any = store  # Its stubs do not know that values may be bytes.
        self._order = order
        self._handed_in = self._begun = False
        self._held = np.empty(0, np.int64)  # Served here before any that are claimed.
        self._next = 0  # The counter, as last seen.
        self.ranks = self.stated_ranks or 1

        if store.check(["finished"]):
            raise ValueError(_used("ranks already draw from it"))
        job = f"{sizes_digest} {fingerprint(order)}"
        if store.compare_set("job", "", job).decode() != job:
            raise ValueError(
                "store holds the queue of other items: all ranks must have the same sizes, shuffle and seed "
                "and drop the same items, and each job needs a fresh PrefixStore"
            )
        joined = store.add("joined", 1)
        if self.stated_ranks is not None and joined > self.stated_ranks:
            raise ValueError(_used(f"all {self.stated_ranks} ranks have joined it"))

    def __reduce__(self) -> Any:
        raise TypeError(
            "an InflightScheduler with a store cannot be copied or pickled; save its state_dict()"
        )

    def resume(self, finished: np.ndarray, held: list[int], saved_ranks: int) -> None:
        """Hand in what a saved state of a job of `saved_ranks` has as finished, and what it holds."""
        if self._handed_in:
            raise ValueError(
                "with a store, load_state_dict must be called once, before admit or done; "
                "to load several ranks' states, pass them as one list"
            )
        # An old state may hold an item that another rank has taken over since. The first to ask keeps it.
        own = uuid.uuid4().hex
        won = [item for item in held if self._store.compare_set(f"held/{item}", "", own).decode() == own]
        self._held = np.array(won, np.int64)
        self._hand_in(finished)
        self.ranks = self.stated_ranks or saved_ranks

    def begin(self, finished: np.ndarray) -> None:
        """Wait for all ranks, and add to `finished` what they have."""
        if self._begun:
            return
        store = self._store
        if not self._handed_in:
            self._hand_in(finished)
        try:
            store.wait(["finished"] if self.stated_ranks else _handed_in_keys(self.ranks))
        except RuntimeError as error:
            error.add_note(
                f"InflightScheduler waited for {self.ranks} ranks to load a state or call admit; "
                "if fewer share this store, pass their number as world_size"
            )
            raise
        self.ranks = max(self.ranks, store.add("joined", 0))
        if not store.check(["finished"]):
            self._unite(store.add("handed in", 0))
        bits = np.unpackbits(_decode(store.get("finished")), count=2 * len(finished))
        agreed, held = bits.view(bool).reshape(2, -1)
        finished |= agreed
        self._held = self._held[(held & ~finished)[self._held]]
        self._order, self._finished, self._begun = self._order[~(agreed | held)[self._order]], finished, True

    def draw(self, held: int) -> np.ndarray | None:
        """The next items for a window that holds `held`, if it is time for more."""
        if len(self._held):
            ids, self._held = np.split(self._held, [LOOKAHEAD - held])
            return ids if len(ids) else None
        while self._next < len(self._order):
            wanted = max(1, min(LOOKAHEAD, (len(self._order) - self._next) // (_HOARD * self.ranks)))
            if held > wanted // 2:
                break
            self._next = self._store.add("next", wanted - held)
            ids = self._order[self._next - (wanted - held) : self._next]
            ids = ids[~self._finished[ids]]  # A state that came too late for the union still counts here.
            if len(ids):
                return ids
        return None

    def _hand_in(self, finished: np.ndarray) -> None:
        held = np.zeros_like(finished)
        held[self._held] = True
        value = zlib.compress(np.packbits([finished, held]).tobytes())
        ticket = self._store.add("handed in", 1)
        self._store.set(_handed_in_keys(ticket)[-1], value)
        self._handed_in = True
        if ticket == self.stated_ranks:  # The last to arrive reads for all.
            self._unite(ticket)

    def _unite(self, ranks: int) -> None:
        """Publish the union of what was handed in, unless another rank already has."""
        union = reduce(np.bitwise_or, map(_decode, self._store.multi_get(_handed_in_keys(ranks))))
        self._store.compare_set("finished", "", zlib.compress(union.tobytes()))


def _handed_in_keys(ranks: int) -> list[str]:
    return [f"finished/{ticket}" for ticket in range(1, ranks + 1)]


def _decode(value: bytes) -> np.ndarray:
    return np.frombuffer(zlib.decompress(value), np.uint8)


def _stated_ranks(world_size: int | None) -> int | None:
    if world_size is not None:
        return check_int("world_size", world_size, minimum=1)
    if (group := process_group_place()) is not None:
        return group[1]
    launched = os.environ.get("WORLD_SIZE", "")  # Set by torchrun.
    return int(launched) if launched.isdecimal() else None


def _used(how: str) -> str:
    return (
        f"store must be fresh, but {how}; give each job its own PrefixStore. Ranks of one job wait for "
        "each other only if they know their number, from world_size, torch.distributed or torchrun"
    )
