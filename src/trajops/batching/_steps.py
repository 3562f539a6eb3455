"""Arranges batches into steps: one batch for each rank, of similar load."""

import numpy as np
import torch

from trajops._runtime.ops import host_loop
from trajops.batching._items import Items
from trajops.batching._layout import Layout
from trajops.batching._shuffle import permutation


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
