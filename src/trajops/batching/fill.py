"""The packer's loop, and the sorted stock of items that it takes from.

Items of equal size form a *kind*, whose *dominant* resource is the one that it uses most. Kinds are grouped
by their dominant resource, and each group is sorted by that resource, largest first.

1. Open with the largest item left, since large items are the hardest to place.
2. While there is ample room, add the largest item, or a random one, whose dominant resource is least used.
3. Close with the item, or the pair of items, that leaves the least room.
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


_PAIRS_TRIED = 8
_NEGLIGIBLE = 1e-4


class Rules(NamedTuple):
    budget: np.ndarray  # [R]
    max_items: int
    scale: np.ndarray  # [R]: makes the loads of different resources comparable
    worth: np.ndarray  # [R]: what filling one unit is worth; a full batch is worth 1
    paced: bool  # Whether each batch keeps room for its share of the item count.
    tolerance: float  # The share of a batch that may stay empty before a pair is sought.


class Shuffle(NamedTuple):
    kinds: np.ndarray  # Every item's kind, in random order within each dominant resource; or empty.
    drawn: np.ndarray  # [R]: each resource's next position in `kinds`
    skips: np.ndarray  # Random numbers of kinds that a best fit passes over, used in a cycle.


@host_loop
def fill(
    stock: Stock, rules: Rules, shuffle: Shuffle, unpacked: np.ndarray, ids: np.ndarray, offsets: np.ndarray
) -> int:
    """Write the batches to `ids` and `offsets`, and return their number.

    `unpacked` holds the total size of each resource, and is counted down.
    """
    work, kinds = np.empty((3, len(unpacked)), np.int64), np.empty(rules.max_items, np.int64)
    room, usable, rest = work[0], work[1], work[2]
    packed = batches = offsets[0] = 0
    while packed < len(ids):
        for resource in range(len(room)):
            room[resource] = rules.budget[resource]
        quota = _quota(rules, unpacked, len(ids) - packed) if rules.paced else 0
        kind, count = _largest(stock, rules), 0
        while kind >= 0:
            ids[packed], kinds[count] = take(stock, kind), kind
            packed += 1
            count += 1
            _subtract(stock, room, kind, room)
            if count == rules.max_items or packed == len(ids):
                break
            needed = _least_used(stock, rules, room)
            _reserve(stock, room, stock.last[needed], quota - count - 1, usable)
            kind = _ample_choice(stock, shuffle, needed, usable, rest)
            if kind < 0:
                skip = shuffle.skips[packed % len(shuffle.skips)]
                kind = _closing_choice(stock, rules, needed, usable, rest, skip, count + 2 <= rules.max_items)
            if kind < 0 and quota > count + 1:
                # The quota cannot be met any more: come as near as the smallest items allow.
                smallest = stock.last[needed]
                kind = smallest if fits(stock, smallest, room) else _best_fit(stock, rules, room, 0)
        batches += 1
        offsets[batches] = packed
        # Where many items are alike, one search serves many batches.
        copies = 0 if len(shuffle.kinds) else _copies_left(stock, kinds, count)
        for _ in range(copies):
            for place in range(count):
                ids[packed] = take(stock, kinds[place])
                packed += 1
            batches += 1
            offsets[batches] = packed
        for resource in range(len(room)):
            unpacked[resource] -= (copies + 1.0) * (rules.budget[resource] - room[resource])
    return batches


def _quota(rules: Rules, unpacked: np.ndarray, items: int) -> int:
    """How many items each batch must take if the rest is to fill as few as it could."""
    batches = items / rules.max_items
    for resource in range(len(unpacked)):
        batches = max(batches, unpacked[resource] / rules.budget[resource])
    return min(rules.max_items, int(items / batches + 0.75))  # Rounded up, unless just above a whole number.


def _largest(stock: Stock, rules: Rules) -> int:
    best, largest = -1, -1.0
    for dominant in range(len(rules.budget)):
        kind = next_kind(stock, stock.first[dominant])
        if kind <= stock.last[dominant]:
            for resource in range(len(rules.budget)):
                share = stock.sizes[kind, resource] / rules.budget[resource]
                if share > largest:
                    best, largest = kind, share
    return best


def _least_used(stock: Stock, rules: Rules, room: np.ndarray) -> int:
    best, least = -1, np.inf
    for resource in range(len(room)):
        load = (rules.budget[resource] - room[resource]) * rules.scale[resource]
        if stock.last[resource] >= stock.first[resource] and load < least:
            best, least = resource, load
    return best


def _subtract(stock: Stock, room: np.ndarray, kind: int, rest: np.ndarray) -> None:
    for resource in range(len(room)):
        rest[resource] = room[resource] - stock.sizes[kind, resource]


def _reserve(stock: Stock, room: np.ndarray, kind: int, count: int, rest: np.ndarray) -> None:
    """`room` less `count` items of this kind, or -1 where they do not fit."""
    for resource in range(len(room)):
        size = stock.sizes[kind, resource]
        if count <= 0:
            rest[resource] = room[resource]
        else:
            rest[resource] = room[resource] - count * size if size <= room[resource] // count else -1


def _ample_choice(stock: Stock, shuffle: Shuffle, resource: int, room: np.ndarray, rest: np.ndarray) -> int:
    """The resource's next kind, if its largest kind would still fit after that one; or -1."""
    kind = largest = next_kind(stock, stock.first[resource])
    if len(shuffle.kinds):
        while stock.left[shuffle.kinds[shuffle.drawn[resource]]] == 0:
            shuffle.drawn[resource] += 1
        kind = shuffle.kinds[shuffle.drawn[resource]]
    _subtract(stock, room, kind, rest)
    if not fits(stock, largest, rest):
        return -1
    shuffle.drawn[resource] += 1
    return kind


def _closing_choice(
    stock: Stock, rules: Rules, needed: int, room: np.ndarray, rest: np.ndarray, skip: int, two_places: bool
) -> int:
    """The best fit, unless it leaves a useless gap that the first of a pair would not; or -1."""
    best = _best_fit(stock, rules, room, skip)
    if best < 0 or not two_places:
        return best
    _subtract(stock, room, best, rest)
    gap = 0.0
    for resource in range(len(room)):
        gap += rest[resource] * rules.worth[resource]
    if gap <= rules.tolerance or _best_fit(stock, rules, rest, 0) >= 0:
        return best
    filled = _worth(stock, rules, best)
    enough = filled + gap - _NEGLIGIBLE
    _subtract(stock, room, stock.last[needed], rest)
    kind = _best_fit(stock, rules, rest, skip)
    for _ in range(_PAIRS_TRIED):
        if kind < 0 or kind == len(stock.left) or filled >= enough:
            break
        _subtract(stock, room, kind, rest)
        mate = _best_fit(stock, rules, rest, 0) if fits(stock, kind, room) else -1
        if mate >= 0 and (mate != kind or stock.left[kind] > 1):
            both = _worth(stock, rules, kind) + _worth(stock, rules, mate)
            if both > filled + _NEGLIGIBLE:
                best, filled = kind, both
        kind = next_kind(stock, kind + 1)
    return best


def _best_fit(stock: Stock, rules: Rules, room: np.ndarray, skip: int) -> int:
    best, most = -1, -1.0
    for resource in range(len(room)):
        kind = largest_fit(stock, resource, room, skip)
        if kind >= 0 and _worth(stock, rules, kind) > most:
            best, most = kind, _worth(stock, rules, kind)
    return best


def _worth(stock: Stock, rules: Rules, kind: int) -> float:
    worth = 0.0
    for resource in range(len(rules.worth)):
        worth += stock.sizes[kind, resource] * rules.worth[resource]
    return worth


def _copies_left(stock: Stock, kinds: np.ndarray, count: int) -> int:
    """How many more batches of the first `count` of `kinds` the stock holds."""
    copies = len(stock.ids)
    for place in range(count):
        stock.uses[kinds[place]] += 1
    for place in range(count):
        kind = kinds[place]
        if stock.uses[kind]:
            copies = min(copies, stock.left[kind] // stock.uses[kind])
            stock.uses[kind] = 0
    return copies
