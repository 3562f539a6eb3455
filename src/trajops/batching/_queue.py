"""The items that wait behind the window, on one machine."""

import numpy as np

from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching._growing import Growing
from trajops.batching._items import Items
from trajops.batching._window import LOOKAHEAD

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
