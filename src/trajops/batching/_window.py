"""The first few waiting items, and the loop that chooses among them."""

import numpy as np

from trajops._runtime.ops import host_loop
from trajops.batching._growing import Growing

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
