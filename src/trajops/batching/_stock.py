"""The items that are not packed yet, sorted so that the largest that fits is found at once.

Items of equal size form a *kind*, whose *dominant* resource is the one that it uses most. Kinds are grouped
by their dominant resource, and each group is sorted by that resource, largest first.
"""

from typing import NamedTuple

import numpy as np

from trajops._runtime.ops import host_loop

_NEIGHBOURS = 16


class Stock(NamedTuple):
    ids: np.ndarray  # [N], kind after kind
    sizes: np.ndarray  # [kinds, R]
    ends: np.ndarray  # [kinds]: where each kind ends in `ids`
    left: np.ndarray  # [kinds]: how many are not packed yet
    uses: np.ndarray  # [kinds]: scratch counters, zero between uses
    onward: np.ndarray  # [kinds + 1]: the kind itself while it has items left, and then a later kind
    first: np.ndarray  # [R]: the first kind of each resource's group
    last: np.ndarray  # [R]: the group's last kind that has items left; below `first` if there is none


def build_stock(sizes: np.ndarray, scale: np.ndarray) -> Stock:
    """`scale` makes the resources comparable. Equal items keep their order."""
    count, resources = sizes.shape
    if resources == 1 and (largest := int(sizes.max())) <= count:
        ids, tally = np.empty(count, np.int64), np.zeros(largest + 1, np.int64)
        _sort_by_counting(sizes.reshape(-1), tally, ids)
        lengths = np.flatnonzero(np.diff(tally[::-1], prepend=0))
        kinds, ends = (largest - lengths)[:, None], tally[::-1][lengths]
        dominant = np.zeros(len(ends), np.int64)
    else:
        dominant = (sizes * scale).argmax(1)
        members = [np.flatnonzero(dominant == resource) for resource in range(resources)]
        ids = np.concatenate(
            [ids[largest_first(sizes[ids, resource])] for resource, ids in enumerate(members)]
        )
        rows = sizes.take(ids, 0)
        differs = np.logical_or.reduce([column[1:] != column[:-1] for column in rows.T])
        ends = np.append(np.flatnonzero(differs) + 1, count)
        kinds, dominant = rows.take(ends - 1, 0), dominant[ids[ends - 1]]
    bounds = np.searchsorted(dominant, np.arange(resources + 1))
    left, uses, onward = np.diff(ends, prepend=0), np.zeros(len(ends), np.int64), np.arange(len(ends) + 1)
    return Stock(ids, kinds, ends, left, uses, onward, bounds[:-1], bounds[1:] - 1)


def largest_first(values: np.ndarray) -> np.ndarray:
    """A stable descending argsort of non-negative integers."""
    largest, bits = int(values.max(initial=0)), len(values).bit_length()
    if largest.bit_length() + bits > 63:
        return np.argsort(-values, kind="stable")
    # Sorting values that carry their index is several times as fast as a stable argsort.
    tagged = (largest - values) << bits | np.arange(len(values))
    tagged.sort()
    return tagged & ((1 << bits) - 1)


@host_loop
def _sort_by_counting(sizes: np.ndarray, tally: np.ndarray, ids: np.ndarray) -> None:
    """Fill `ids`, largest first, and leave in `tally` where each size ends."""
    for size in sizes:
        tally[size] += 1
    start = 0
    for size in range(len(tally) - 1, -1, -1):
        start, tally[size] = start + tally[size], start
    for item in range(len(sizes)):
        ids[tally[sizes[item]]] = item
        tally[sizes[item]] += 1


def next_kind(stock: Stock, kind: int) -> int:
    """The first kind, from `kind` on, that has items left."""
    while stock.onward[kind] != kind:
        stock.onward[kind] = stock.onward[stock.onward[kind]]
        kind = stock.onward[kind]
    return kind


def take(stock: Stock, kind: int) -> int:
    """Remove one item of this kind, and return its id."""
    item = stock.ids[stock.ends[kind] - stock.left[kind]]
    stock.left[kind] -= 1
    if stock.left[kind] == 0:
        stock.onward[kind] = kind + 1
        for resource in range(len(stock.last)):
            while stock.last[resource] >= stock.first[resource] and stock.left[stock.last[resource]] == 0:
                stock.last[resource] -= 1
    return item


def fits(stock: Stock, kind: int, room: np.ndarray) -> bool:
    for resource in range(len(room)):  # noqa: SIM110 (Numba has no generator expressions)
        if stock.sizes[kind, resource] > room[resource]:
            return False
    return True


def largest_fit(stock: Stock, resource: int, room: np.ndarray, skip: int) -> int:
    """About the largest kind of the resource's group that fits in `room`, less `skip` places; or -1."""
    low, last = stock.first[resource], stock.last[resource]
    if last < low or stock.sizes[last, resource] > room[resource]:
        return -1
    span = last - low + 1
    while span > 1:
        half = span // 2
        low += half * (stock.sizes[low + half - 1, resource] > room[resource])
        span -= half
    # The other resources are in no order: try the neighbours, then ever longer strides.
    kind, stride, tries = next_kind(stock, min(low + skip, last)), 1, 0
    while not fits(stock, kind, room):
        if kind == last:
            return -1
        tries += 1
        if tries > _NEIGHBOURS:
            stride *= 2
        kind = next_kind(stock, min(kind + stride, last))
    return kind
