"""The packer's loop. It fills one batch after another:

1. Open with the largest item left, since large items are the hardest to place.
2. While there is ample room, add the largest item, or a random one, whose dominant resource is least used.
3. Close with the item, or the pair of items, that leaves the least room.
"""

from typing import NamedTuple

import numpy as np

from trajops._runtime.ops import host_loop
from trajops.batching._stock import Stock, fits, largest_fit, next_kind, take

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
