"""`pack_batches`: it tries each tactic that could help, and keeps the fewest batches.

An item then allows its batch only so many members. Next fit on the sorted items gives the fewest batches.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import overload

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike
from trajops._runtime.memory import as_array
from trajops._runtime.ops import host_loop
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching.fill import Rules, Shuffle, Stock, build_stock, fill, largest_first
from trajops.batching.sizes import Items, check_items, check_options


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


def generator_for(seed: int, epoch: int = 0) -> torch.Generator:
    # Mixed, so that the next seed's epochs are not this seed's later ones.
    return torch.Generator("cpu").manual_seed(
        int(np.random.SeedSequence(seed, spawn_key=[epoch]).generate_state(1)[0])
    )


def permutation(count: int, generator: torch.Generator) -> np.ndarray:
    return torch.randperm(count, generator=generator, device="cpu").numpy()


_MIXED_WITHIN = 0.015  # The relative difference in size across which items are shuffled.


def pack_padded(items: Items, generator: torch.Generator | None) -> Layout:
    """The items within the budget, largest first. With a generator, those of about one size are mixed."""
    ids = items.ids_without(items.over)
    if generator is not None:
        ids = ids[permutation(len(ids), generator)]
    sizes = items.sizes.take(ids, 0)
    shares = (sizes / items.budget).max(1)
    most = min(items.max_items or len(ids), len(ids))
    allowed = np.minimum(np.where(sizes > 0, items.budget // np.maximum(sizes, 1), most).min(1), most)
    # Smallest first, so that the one batch that is left unfilled pads few items.
    order = largest_first((shares * 2**32).astype(np.int64))[::-1]
    if generator is not None:
        order = order[_nearby_shuffle(shares[order], allowed[order], generator)]
    counts = np.empty(len(ids), np.int64)
    batches = _cut(allowed[order], counts)
    return Layout.of_counts(ids[order[::-1]], counts[:batches][::-1])


def _nearby_shuffle(shares: np.ndarray, allowed: np.ndarray, generator: torch.Generator) -> np.ndarray:
    """Each item moves up by a random part of its reach: past those of about its size, or else by a batch."""
    places = np.arange(len(shares))
    reach = np.maximum(np.searchsorted(shares, shares * (1 + _MIXED_WITHIN)) - places, allowed)
    draws = torch.rand(len(shares), generator=generator, dtype=torch.float64, device="cpu").numpy()
    return largest_first(((places + reach * draws) * 16).astype(np.int64))[::-1]


@host_loop
def _cut(allowed: np.ndarray, counts: np.ndarray) -> int:
    """Next fit: write each batch's count, and return the number of batches."""
    batches = room = 0
    for most in allowed:
        room = min(room, most)
        if batches == 0 or counts[batches - 1] >= room:
            counts[batches], room = 0, most
            batches += 1
        counts[batches - 1] += 1
    return batches


_SKIPS = 4093


@hidden_from_dynamo
def pack(items: Items, generator: torch.Generator | None = None) -> Layout:
    """Every item that is not dropped. With a generator, batch-mates are as random as full batches allow."""
    if items.options.padded:
        layout = pack_padded(items, generator)
    elif generator is not None or len(items.budget) == 1:
        layout, _ = _pack_once(items, generator)
    else:
        # A random order mixes several resources faster than sorting does, and usually as well.
        layout, close_enough = _pack_once(items, generator_for(0))
        if not close_enough:
            layout = min(layout, _pack_once(items, None)[0], key=len)
    return Layout.of_singles(items.alone).join(layout) if len(items.alone) else layout


def _pack_once(items: Items, generator: torch.Generator | None) -> tuple[Layout, bool]:
    """Batches of the items within the budget, and whether their number is close to its lower bound."""
    sizes, ids = items.sizes, None
    if generator is not None or len(items.alone) or len(items.dropped):
        ids = items.ids_without(items.alone, items.dropped)
        if generator is not None:
            ids = ids[permutation(len(ids), generator)]
        sizes = sizes.take(ids, 0)
    count, totals = len(sizes), items.totals(sizes)
    if not count:
        return Layout.of_singles(np.arange(0)), True
    max_items = min(items.max_items or count, count)
    bound = math.ceil(max(count / max_items, (totals / items.budget).max()))
    enough = bound * (1.001 if len(totals) == 1 else 1.005)
    layouts = []
    for rules in _tactics(totals, items.budget, max_items, capped=max_items < count):
        layouts.append(_fill(sizes, totals, rules, generator))
        if len(layouts[-1]) <= enough:
            break
    best = min(layouts, key=len)
    return best if ids is None else Layout(ids[best.ids], best.offsets), len(best) <= enough


def _fill(sizes: np.ndarray, totals: np.ndarray, rules: Rules, generator: torch.Generator | None) -> Layout:
    stock = build_stock(sizes, rules.scale)
    ids, offsets = np.empty(len(sizes), np.int64), np.empty(len(sizes) + 1, np.int64)
    batches = fill(stock, rules, _shuffle(stock, generator), totals.copy(), ids, offsets)
    offsets.resize(batches + 1, refcheck=False)
    return Layout(ids, offsets)


def _tactics(totals: np.ndarray, budget: np.ndarray, max_items: int, capped: bool) -> Iterator[Rules]:
    totals = np.maximum(totals, 1)
    demand = totals / budget
    worth = demand * demand / math.fsum(demand * demand) / budget
    # Each batch uses the resources in the same proportions as the whole dataset.
    rules = Rules(budget, max_items, 1 / totals, worth, paced=capped, tolerance=1e-4)
    yield rules
    if len(budget) > 1:
        yield rules._replace(scale=1 / budget)  # Each batch fills its budgets evenly.
    else:
        yield rules._replace(tolerance=0.1)  # Fewer pairs, which use up the small items.
        yield rules._replace(paced=False, tolerance=math.inf)  # First fit decreasing.


def _shuffle(stock: Stock, generator: torch.Generator | None) -> Shuffle:
    if generator is None:
        return Shuffle(np.empty(0, np.int64), np.zeros_like(stock.first), np.zeros(1, np.int64))
    count = len(stock.ids)
    # The items came shuffled, so their own order is a random one.
    kinds = np.empty(count, np.int64)
    kinds[stock.ids] = np.repeat(np.arange(len(stock.left)), stock.left)
    if len(stock.first) > 1:
        ranges = zip(stock.first, stock.last, strict=True)
        kinds = np.concatenate([kinds[(kinds >= first) & (kinds <= last)] for first, last in ranges])
    # Where sizes all differ, the very best fit would be the same mate in every epoch.
    choices = math.ceil(max(4, count / 1000) * len(stock.left) / count)
    skips = torch.randint(choices, (_SKIPS,), generator=generator, device="cpu").numpy()
    return Shuffle(kinds, np.append(0, stock.ends)[stock.first], skips)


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

    No batch is empty, and the same input gives the same batches. Floats are read as float64, and rounded up
    to the budget's precision, so that a batch fits in whatever order it is summed. A float32 size that is the
    budget in its own dtype counts as the budget.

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
