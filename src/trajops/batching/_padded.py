"""Packing where a batch takes its count times its largest size.

An item then allows its batch only so many members. Next fit on the sorted items gives the fewest batches.
"""

import numpy as np
import torch

from trajops._runtime.ops import host_loop
from trajops.batching._items import Items
from trajops.batching._layout import Layout
from trajops.batching._shuffle import permutation
from trajops.batching._stock import largest_first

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
