"""One queue for all ranks, in a `torch.distributed.Store`.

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
from trajops._runtime.state import fingerprint
from trajops.batching._window import LOOKAHEAD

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
