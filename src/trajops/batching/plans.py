"""Every epoch's batches for all ranks, arranged in steps of similar load."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from trajops._runtime.checks import check_bool, check_seed
from trajops._runtime.ops import host_loop
from trajops._runtime.state import fingerprint
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching.pack import Layout, generator_for, pack, permutation
from trajops.batching.sizes import Items


def can_share(layout: Layout, ranks: int) -> bool:
    """Whether there are items enough to split the batches into a multiple of `ranks`."""
    return -(-len(layout) // ranks) * ranks <= len(layout.ids)


def arrange(
    layout: Layout, items: Items, ranks: int, drop_last: bool, generator: torch.Generator | None
) -> tuple[Layout, np.ndarray]:
    """The batches, some split or dropped, and a table `[steps, ranks]` of their numbers."""
    order = np.arange(len(layout)) if generator is None else permutation(len(layout), generator)
    if ranks == 1:
        return layout, order[:, None]
    if drop_last:
        order = order[: len(order) // ranks * ranks]
    if not len(order):
        return layout, order.reshape(0, ranks)
    fullest = (items.totals(items.sizes[layout.ids]) / items.budget).argmax()
    weights = items.sizes[:, fullest]
    layout = layout.select(order)
    if items.options.padded:  # Its batches already make whole steps.
        loads = np.maximum.reduceat(weights[layout.ids], layout.offsets[:-1]) * layout.counts()
    else:
        layout = _level_lightest_step(layout, items, weights, ranks)
        loads = layout.loads(weights)
    table = np.argsort(-loads, kind="stable").reshape(-1, ranks)
    # Rotate each step's batches, so that no rank always gets the heaviest.
    table = np.take_along_axis(table, (np.arange(len(table))[:, None] + np.arange(ranks)) % ranks, 1)
    return layout, table if generator is None else table[permutation(len(table), generator)]


def _level_lightest_step(layout: Layout, items: Items, weights: np.ndarray, ranks: int) -> Layout:
    """Spread the lightest batches, which are too few for a step or uneven, over all ranks."""
    missing, counts = -len(layout) % ranks, layout.counts()
    lightest = np.argsort(layout.loads(weights), kind="stable")
    chosen, others = np.split(lightest, [ranks - missing])
    spare = counts[chosen].sum() - len(chosen)
    if spare < missing:  # Too few items to go round: add whole steps of the batches that have most.
        others = others[np.argsort(-counts[others], kind="stable")]
        needed = np.searchsorted(spare + np.cumsum(counts[others] - 1), missing) + 1
        added, others = np.split(others, [-(-needed // ranks) * ranks])
        chosen = np.append(chosen, added)
    part = layout.select(chosen)
    levelled = _spread(part.ids, items, weights, len(part) + missing) or _split(part, items, weights, missing)
    return layout.select(np.sort(others)).join(levelled)


def _spread(ids: np.ndarray, items: Items, weights: np.ndarray, batches: int) -> Layout | None:
    """That many batches of similar load, if they keep within the budgets."""
    ids = ids[np.argsort(-weights[ids], kind="stable")]
    rooms, counts = np.tile(items.budget, (batches, 1)), np.zeros(batches, np.int64)
    loads, homes = np.zeros_like(counts), np.empty_like(ids)
    max_items = items.max_items or len(ids)
    if not _add_to_lightest(items.sizes[ids], weights[ids], max_items, rooms, counts, loads, homes):
        return None
    return Layout.of_counts(ids[np.argsort(homes, kind="stable")], counts)


@host_loop
def _add_to_lightest(
    sizes: np.ndarray,
    weights: np.ndarray,
    max_items: int,
    rooms: np.ndarray,
    counts: np.ndarray,
    loads: np.ndarray,
    homes: np.ndarray,
) -> bool:
    """Graham's rule: each item, heaviest first, joins the lightest batch that can take it."""
    for item in range(len(sizes)):
        home = -1
        for batch in range(len(rooms)):
            if home >= 0 and (loads[batch], counts[batch]) >= (loads[home], counts[home]):
                continue
            fits = counts[batch] < max_items
            for resource in range(sizes.shape[1]):
                fits &= sizes[item, resource] <= rooms[batch, resource]
            if fits or counts[batch] == 0:
                home = batch
        if home < 0:
            return False
        homes[item] = home
        loads[home] += weights[item]
        counts[home] += 1
        for resource in range(sizes.shape[1]):
            rooms[home, resource] -= sizes[item, resource]
    return True


def _split(layout: Layout, items: Items, weights: np.ndarray, more: int) -> Layout:
    """Split batches until there are `more` extra. Parts of one batch always keep within the budgets."""
    parts, counts, loads = np.ones(len(layout), np.int64), layout.counts(), layout.loads(weights)
    for _ in range(more):
        parts[np.where(parts < counts, loads / parts, -1).argmax()] += 1
    result = layout.select(np.flatnonzero(parts == 1))
    for batch in np.flatnonzero(parts > 1).tolist():
        pieces = _spread(layout.batch(batch), items, weights, parts[batch])
        assert pieces is not None
        result = result.join(pieces)
    return result


# A shuffled packing's number of batches varies a little. A small set takes the most of a few epochs, and a
# large one adds a spare batch for every so many.
_SMALL_SET, _TRIES, _BATCHES_PER_SPARE = 20_000, 4, 500


@dataclass(frozen=True)
class Plan:
    epoch: int
    batches: Layout
    table: np.ndarray  # [steps, ranks]: the batches' numbers.
    # In a plan for the rest of an epoch: the steps taken before it, and a flag for each item served in them.
    steps_before: int = 0
    served_before: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def digest(self) -> str:
        parts = self.batches.ids, self.batches.offsets, self.table
        return fingerprint(np.array([fingerprint(part) for part in parts]))

    def served(self, steps: int, items: int) -> np.ndarray:
        """A flag for each of the `items`: whether any rank has served it after so many `steps`."""
        served = np.zeros(items, bool) if self.served_before is None else self.served_before.copy()
        done = np.zeros(len(self.batches), bool)
        done[self.table[:steps]] = True
        served[self.batches.ids[np.repeat(done, self.batches.counts())]] = True
        return served


@dataclass(frozen=True)
class Order:
    shuffle: bool
    drop_last: bool
    seed: int

    def generator(self, epoch: int) -> torch.Generator | None:
        return generator_for(self.seed, epoch) if self.shuffle else None


def check_order(shuffle: bool, drop_last: bool, seed: int) -> Order:
    return Order(check_bool("shuffle", shuffle), check_bool("drop_last", drop_last), check_seed(seed))


class Planner:
    """Fixes `steps` at once. An epoch that needs fewer splits batches; one that needs more packs again."""

    def __init__(self, items: Items, order: Order, ranks: int) -> None:
        self._items, self._order, self.ranks = items, order, ranks
        served = len(items.sizes) - len(items.dropped)
        probes = _TRIES if order.shuffle and served <= _SMALL_SET else 1
        counts = [len(pack(items, order.generator(epoch))) for epoch in range(probes)]
        most = max(counts) + order.shuffle * (max(counts) // _BATCHES_PER_SPARE)
        self.steps = min(most // ranks if order.drop_last else -(-most // ranks), served // ranks)
        # The epoch whose packing serves if all tries fail, or None for the unshuffled one.
        self._fallback = counts.index(min(counts)) if self._fits(min(counts)) else None
        if self._fallback is None and not self._fits(fewest := len(pack(items))):
            raise ValueError(
                f"{served:,} items in {min(fewest, *counts):,} batches cannot give each of world_size = "
                f"{ranks} ranks equally many batches; pass drop_last=True, or raise the budget"
            )

    @hidden_from_dynamo
    def plan(self, epoch: int) -> Plan:
        items, ranks, generator = self._items, self.ranks, self._order.generator(epoch)
        tries = (pack(items, generator) for _ in range(_TRIES))
        layout = next((layout for layout in tries if self._fits(len(layout))), None)
        if layout is None:
            layout = pack(items, None if self._fallback is None else self._order.generator(self._fallback))
        missing = max(self.steps * ranks - len(layout), 0)
        if not (self._order.drop_last or items.options.padded):
            missing -= missing % ranks  # `arrange` completes the last step more evenly.
        return self._arranged(epoch, layout.split(missing), generator)

    def plan_of_rest(self, epoch: int, served: np.ndarray, steps_before: int, steps: int = 0) -> Plan:
        """The plan for the items that are not `served`. It is spread over `steps` steps, if it can be."""
        items = self._items
        ids = items.ids_without(np.flatnonzero(served), items.dropped)
        rest = Planner(items.subset(ids), self._order, self.ranks)
        if rest.steps < steps <= len(ids) // self.ranks:
            rest.steps = steps
        plan = rest.plan(epoch)
        batches = Layout(ids[plan.batches.ids], plan.batches.offsets)
        return replace(plan, batches=batches, steps_before=steps_before, served_before=served)

    def plan_of_any_length(self, epoch: int) -> Plan:
        """The plan in as many steps as the epoch's first packing takes. Saved states may refer to it."""
        items, generator = self._items, self._order.generator(epoch)
        layout = pack(items, generator)
        if not (self._order.drop_last or can_share(layout, self.ranks)):
            layout = pack(items)
            layout = layout if can_share(layout, self.ranks) else pack(items, self._order.generator(0))
        if items.options.padded or not (self._order.drop_last or can_share(layout, self.ranks)):
            return self.plan(epoch)
        return self._arranged(epoch, layout, generator)

    def _fits(self, batches: int) -> bool:
        return batches <= self.steps * self.ranks + self._order.drop_last * (self.ranks - 1)

    def _arranged(self, epoch: int, layout: Layout, generator: torch.Generator | None) -> Plan:
        layout, table = arrange(layout, self._items, self.ranks, self._order.drop_last, generator)
        return Plan(epoch, layout, table)
