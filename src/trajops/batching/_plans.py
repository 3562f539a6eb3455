"""Every epoch's batches for all ranks, in the same number of steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from trajops._runtime.checks import check_bool, check_seed
from trajops._runtime.state import fingerprint
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching._items import Items
from trajops.batching._layout import Layout
from trajops.batching._packer import pack
from trajops.batching._shuffle import generator_for
from trajops.batching._steps import arrange, can_share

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
