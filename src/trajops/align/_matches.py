"""Choosing the k best matches that do not overlap: take the best, forbid its frames, and search again.

Matches are held as the columns of a float64 array, whose first rows are the value, the start and the end. One
match is *better* than another if its value is lower, or equal with an earlier end.
"""

import math
from collections.abc import Callable

import numpy as np

BLOCK = 512
_MOST_AT_ONCE = 4096  # Testing so many matches against each other can take the square of it.


class BestWindows:
    """Windows of one length, which come in order. Forbidding frames changes no other window's value.

    A window overlaps at most two that are apart. So once 2k - 1 are apart, nothing worse than all of them can
    be among the k chosen, and it is dropped.
    """

    def __init__(self, k: int, length: int) -> None:
        self.limit = math.inf  # What a later window must be below.
        self._k, self._length, self._settled = k, length, 0
        self._pool = np.empty((3, 0))

    def add(self, values: np.ndarray, first_start: int) -> None:
        kept = np.flatnonzero(values < self.limit)
        if not len(kept):
            return
        added = [values[kept], kept + first_start, kept + first_start + self._length]
        self._pool = pool = np.concatenate([self._pool, added], 1)
        if 4 * pool.shape[1] < 5 * self._settled:  # Choosing takes as long as the pool is.
            return
        if len(apart := self._choose(2 * self._k - 1)) == 2 * self._k - 1:
            self.limit = pool[0, apart[-1]]
            self._pool = pool[:, ~_is_better(pool[:, apart[-1]], pool)]
        self._settled = self._pool.shape[1]

    def best(self) -> np.ndarray:
        return self._pool[:, self._choose(self._k)]

    def _choose(self, count: int) -> list[int]:
        values, starts, ends = self._pool
        left = np.full((len(values) // BLOCK + 1, BLOCK), math.inf)
        left.flat[: len(values)] = values
        least, chosen = left.min(1), list[int]()
        while len(chosen) < count and least[block := int(least.argmin())] < math.inf:
            chosen.append(best := block * BLOCK + int(left[block].argmin()))
            first, stop = ends.searchsorted(starts[best], "right"), starts.searchsorted(ends[best])
            left.reshape(-1)[first:stop] = math.inf
            blocks = slice(first // BLOCK, stop // BLOCK + 1)
            least[blocks] = left[blocks].min(1)
        return chosen


def summarise(values: np.ndarray, starts: np.ndarray, offset: int) -> np.ndarray:
    """`[blocks, Q, 4]`, from the best match that ends at each frame from `offset` on, `[Q, M]`.

    For each `BLOCK` of frames: the best match that ends in it, and the earliest start of any that does.
    """
    if spare := -values.shape[1] % BLOCK:
        filler = np.full((len(values), spare), math.inf)
        values, starts = np.hstack([values, filler]), np.hstack([starts, filler])
    values, starts = (part.reshape(len(part), -1, BLOCK) for part in (values, starts))
    best = values.argmin(2, keepdims=True)
    ends = best[..., 0] + offset + 1 + BLOCK * np.arange(values.shape[1])
    earliest = starts.min(2, initial=math.inf, where=values < math.inf)
    value, start = (np.take_along_axis(part, best, 2)[..., 0] for part in (values, starts))
    return np.stack([value, start, ends, earliest], dtype=np.float64).T


def best_of_any_length(
    blocks: np.ndarray, k: int, sweep: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """The best k matches of one query, from the summaries `[4, blocks]` of the whole stream.

    Forbidding frames changes only the paths that cross them, and makes those shorter and no cheaper. So a
    match that no better block reaches will be chosen in its turn, whatever is chosen before it. A round takes
    many such matches, and sweeps again only the blocks that reach one of them.

    `sweep(numbers, forbidden)` summarises the blocks with these ascending numbers, in one pass. No path may
    cross a frame of the `forbidden` matches, or the first frame after a gap in the numbers.
    """
    found, blocks = np.empty((3, 0)), blocks[:, blocks[0] < math.inf]
    while blocks.shape[1]:
        taken = _unrivalled(blocks, min(2 * k, _MOST_AT_ONCE))
        found = np.hstack([found, taken])
        found = found[:, np.lexsort((found[2], found[0]))[:k]]
        if found.shape[1] == k:
            blocks = blocks[:, _is_better(blocks, found[:, -1])]
        # The first match that ends after a block's earliest start is the one that it may reach.
        numbers = _numbers(blocks)
        reached = np.append(taken[1], math.inf)[taken[2].searchsorted(blocks[3], "right")]
        if len(stale := np.flatnonzero(reached < (numbers + 1) * BLOCK)):
            # The sweep must begin before a block's earliest start.
            swept = _covered(np.maximum(blocks[3, stale].astype(np.int64) - 1, 0) // BLOCK, numbers[stale])
            blocks[:, stale] = sweep(swept, found)[:, swept.searchsorted(numbers[stale])]
            kept = _is_better(blocks, found[:, -1]) if found.shape[1] == k else blocks[0] < math.inf
            blocks = blocks if kept.all() else blocks[:, kept]
    return found


def _is_better(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[0] < second[0]) | ((first[0] == second[0]) & (first[2] < second[2]))


def _numbers(blocks: np.ndarray) -> np.ndarray:
    return (blocks[2].astype(np.int64) - 1) // BLOCK


def _unrivalled(blocks: np.ndarray, count: int) -> np.ndarray:
    """Of the best `count` blocks' matches, those that no better block reaches, in the stream's order."""
    best = blocks[0].argsort(kind="stable")[:count]
    ranks = best.argsort()
    blocks = blocks[:, best[ranks]]
    earliest = np.minimum.accumulate(blocks[3, ::-1])[::-1]
    first, stop = _numbers(blocks).searchsorted(blocks[1] // BLOCK), earliest.searchsorted(blocks[2])
    least = np.minimum.reduceat(np.append(ranks, 0), np.stack([first, stop], 1).ravel())[::2]
    return blocks[:3, least == ranks]


def _covered(firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """The integers that lie in any of these closed ranges, whose `lasts` ascend."""
    firsts = np.minimum.accumulate(firsts[::-1])[::-1]
    counts = lasts + 1 - np.maximum(firsts, np.append(0, lasts[:-1] + 1))
    return np.repeat(lasts + 1 - counts.cumsum(), counts) + np.arange(counts.sum())
