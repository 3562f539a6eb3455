"""The best matches that do not overlap, from candidates that come in the order of their ends.

Best paths never cross, so no candidate lies strictly inside another, and each overlaps at most two that are
apart. So once 2k - 1 are apart, nothing worse than all of them can be among the k chosen, and it is dropped.
"""

import math

import numpy as np

_BLOCK = 512


class Matches:
    def __init__(self, k: int) -> None:
        self.limit = math.inf  # What a later candidate must be below.
        self._k, self._settled = k, 0
        self._pool = np.empty((3, 0))  # Values, starts and ends.

    def add(self, values: np.ndarray, starts: np.ndarray | int, first_end: int) -> None:
        """Candidates that end at successive frames. `starts` may be their common length."""
        kept = np.flatnonzero(values < self.limit)
        if not len(kept):
            return
        ends = kept + first_end
        added = [values[kept], starts[kept] if isinstance(starts, np.ndarray) else ends - starts, ends]
        self._pool = pool = np.concatenate([self._pool, added], 1)
        if 4 * pool.shape[1] < 5 * self._settled:  # Choosing takes as long as the pool is.
            return
        if len(apart := self._choose(2 * self._k - 1)) == 2 * self._k - 1:
            self.limit, _, end = pool[:, apart[-1]]
            self._pool = pool[:, (pool[0] < self.limit) | ((pool[0] == self.limit) & (pool[2] <= end))]
        self._settled = self._pool.shape[1]

    def best(self) -> np.ndarray:
        """[3, at most k]: values, starts and ends."""
        return self._pool[:, self._choose(self._k)]

    def _choose(self, count: int) -> list[int]:
        values, starts, ends = self._pool
        left = np.full((len(values) // _BLOCK + 1, _BLOCK), math.inf)
        left.flat[: len(values)] = values
        least, chosen = left.min(1), list[int]()
        earliest = np.minimum.accumulate(starts[::-1])[::-1].copy()  # They are sorted, but for rounding.
        while len(chosen) < count and least[block := int(least.argmin())] < math.inf:
            chosen.append(best := block * _BLOCK + int(left[block].argmin()))
            first, stop = ends.searchsorted(starts[best], "right"), earliest.searchsorted(ends[best])
            left.reshape(-1)[first:stop][starts[first:stop] < ends[best]] = math.inf
            blocks = slice(first // _BLOCK, stop // _BLOCK + 1)
            least[blocks] = left[blocks].min(1)
        return chosen
