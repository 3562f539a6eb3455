"""Packs a whole dataset into as few batches as it can."""

import operator
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import overload

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike
from trajops._runtime.memory import as_array
from trajops.batching._items import check_items, check_options
from trajops.batching._packer import pack


class Batches(Sequence[Tensor]):
    """What `pack_batches` returns: a sequence of int64 tensors of ids.

    Attributes:
        indices: all ids, batch after batch.
        offsets: int64 `[batches + 1]`; batch b is `indices[offsets[b]:offsets[b + 1]]`.
        efficiency: how full the batches are on average, from 0 to 1, in the resource that is fullest.
            Padding counts as empty.
        dropped: the ids that `oversize="drop"` left out.
    """

    def __init__(self, indices: Tensor, offsets: Tensor, efficiency: float, dropped: Tensor) -> None:
        self.indices, self.offsets, self.efficiency, self.dropped = indices, offsets, efficiency, dropped
        self._bounds = as_array(offsets).copy()  # The tensor's memory moves if it is resized or shared.

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        if isinstance(index, slice):
            return [self[batch] for batch in range(len(self))[index]]
        batch = operator.index(index)
        if not -len(self) <= batch < len(self):
            raise IndexError(f"batch {batch} is out of range for {len(self)} batches")
        batch %= len(self)
        return self.indices[self._bounds.item(batch) : self._bounds.item(batch + 1)]

    def __iter__(self) -> Iterator[Tensor]:
        return (self.indices[start:end] for start, end in pairwise(self._bounds.tolist()))

    def __repr__(self) -> str:
        return f"<Batches: {len(self.indices):,} items in {len(self):,}, {self.efficiency:.2%} full>"


def pack_batches(
    sizes: TensorLike,
    budget: TensorLike,
    *,
    max_items: int | None = None,
    oversize: str = "error",
    padded: bool = False,
    multiple_of: int = 1,
) -> Batches:
    """Split the items into as few batches as it can, none of which exceeds a budget.

    Args:
        sizes: `[N]`, or `[N, R]` for R resources, such as tokens, seconds, or atoms and edges. A tensor, an
            array or a list of numbers, none negative.
        budget: the most that a batch may hold: one number, or `[R]`.
        max_items: the most items in a batch.
        oversize: what becomes of an item over the budget: `"error"`, `"alone"` (a batch of its own), or
            `"drop"` (warned of, and listed in `.dropped`).
        padded: a batch's load is its count times its largest size, and not the sum of its sizes.
        multiple_of: with `padded`, the largest size is first rounded up to a multiple of this. The default,
            1, does not round floats.

    >>> batches = pack_batches([6, 5, 4, 3, 2], budget=10)
    >>> list(batches), batches.efficiency
    ([tensor([0, 2]), tensor([1, 3, 4])], 1.0)
    """
    items = check_items(sizes, budget, check_options(max_items, oversize, padded, multiple_of), kept=False)
    layout = pack(items)
    served = items.real_sizes[layout.ids] if len(items.dropped) else items.real_sizes
    efficiency = min(1.0, float((items.totals(served) / items.budget).max()) / max(len(layout), 1))
    with torch.inference_mode(False):  # Autograd saves indices, and refuses those made in inference mode.
        indices, offsets, dropped = map(items.tensor, (layout.ids, layout.offsets, items.dropped))
    return Batches(indices, offsets, efficiency, dropped)
