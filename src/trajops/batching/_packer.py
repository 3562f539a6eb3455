"""Packs checked items: runs the loop with each tactic that could help, and keeps the fewest batches."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching._fill import Rules, Shuffle, fill
from trajops.batching._items import Items
from trajops.batching._layout import Layout
from trajops.batching._padded import pack_padded
from trajops.batching._shuffle import generator_for, permutation
from trajops.batching._stock import Stock, build_stock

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
