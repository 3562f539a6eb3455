"""Batches as two flat arrays."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    ids: np.ndarray  # int64, batch after batch
    offsets: np.ndarray  # int64 [batches + 1]

    @staticmethod
    def of_counts(ids: np.ndarray, counts: np.ndarray) -> "Layout":
        return Layout(ids, np.append(0, np.cumsum(counts)))

    @staticmethod
    def of_singles(ids: np.ndarray) -> "Layout":
        return Layout(ids, np.arange(len(ids) + 1))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def batch(self, index: int) -> np.ndarray:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    def loads(self, weights: np.ndarray) -> np.ndarray:
        """Each batch's sum of `weights`, which has one value for each id."""
        return np.add.reduceat(weights[self.ids], self.offsets[:-1])

    def select(self, batches: np.ndarray) -> "Layout":
        starts = self.offsets[batches]
        counts = self.offsets[batches + 1] - starts
        offsets = np.append(0, np.cumsum(counts))
        return Layout(self.ids[np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])], offsets)

    def split(self, more: int) -> "Layout":
        """With `more` extra batches, from halving those with most items. A half keeps within any budget."""
        layout = self
        while more:
            counts = layout.counts()
            halved = np.argsort(-counts, kind="stable")[: min(more, np.count_nonzero(counts > 1))]
            assert len(halved), "there are fewer items than batches"
            cuts = layout.offsets[halved] + counts[halved] // 2
            layout, more = Layout(self.ids, np.sort(np.append(layout.offsets, cuts))), more - len(halved)
        return layout

    def join(self, other: "Layout") -> "Layout":
        return Layout(
            np.append(self.ids, other.ids), np.append(self.offsets, other.offsets[1:] + len(self.ids))
        )
