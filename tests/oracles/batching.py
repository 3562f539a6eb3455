"""The rules of batching, checked with plain Python integers."""


def rows(sizes):
    return [list(size) if isinstance(size, list | tuple) else [size] for size in sizes]


def load_of(sizes, ids, resources):
    return [sum(sizes[item][resource] for item in ids) for resource in range(resources)]


def within(load, budget):
    return all(used <= whole for used, whole in zip(load, budget, strict=True))


class Ledger:
    """Follows an in-flight scheduler from outside, and fails at the first rule that it breaks."""

    def __init__(self, sizes, budget, max_items=None, oversize="error"):
        self.sizes, self.budget = rows(sizes), rows([budget])[0]
        self.max_items = max_items or len(self.sizes)
        self.waiting = [
            item for item, size in enumerate(self.sizes) if oversize != "drop" or within(size, self.budget)
        ]
        self.active, self.finished = [], []

    def load(self, ids):
        return load_of(self.sizes, ids, len(self.budget))

    def allows(self, ids):
        return len(ids) == 1 or (len(ids) <= self.max_items and within(self.load(ids), self.budget))

    def admit(self, ids, limit=None, max_items=None):
        for item in ids:
            assert item in self.waiting, f"item {item} is not waiting"
            self.waiting.remove(item)
        self.active += ids
        assert self.allows(self.active), "the batch is over its budget"
        assert limit is None or within(self.load(ids), limit), "the newcomers are over the limit"
        assert max_items is None or len(ids) <= max_items, "too many newcomers"

    def could_admit(self):
        return [item for item in self.waiting if self.allows([*self.active, item])]

    def release(self, ids):
        for item in ids:
            self.active.remove(item)
        self.finished += ids

    def restart(self):
        self.waiting, self.active = self.active + self.waiting, []

    def occupancy(self):
        return [min(1, used / whole) for used, whole in zip(self.load(self.active), self.budget, strict=True)]

    def done(self):
        return not self.waiting and not self.active


def check_batches(batches, sizes, budget, max_items=None, oversize="error"):
    """Fails unless the batches hold each item that is not dropped once, and each keeps the rules."""
    ledger = Ledger(sizes, budget, max_items, oversize)
    assert sorted(item for batch in batches for item in batch) == ledger.waiting
    for batch in batches:
        assert batch, "a batch is empty"
        assert ledger.allows(batch), f"batch {batch} is over its budget"


def lower_bound(sizes, budget, max_items=None):
    """No packing has fewer batches."""
    sizes, budget = rows(sizes), rows([budget])[0]
    totals = load_of(sizes, range(len(sizes)), len(budget))
    amounts = [*zip(totals, budget, strict=True), (len(sizes), max_items or len(sizes))]
    return max(-(-total // whole) for total, whole in amounts)


def first_fit_decreasing(sizes, budget):
    """Its number of batches, for one budget."""
    rooms = []
    for size in sorted(sizes, reverse=True):
        batch = next((batch for batch, room in enumerate(rooms) if size <= room), len(rooms))
        if batch == len(rooms):
            rooms.append(budget)
        rooms[batch] -= size
    return len(rooms)


def next_fit(sizes, budget, max_items=None):
    """Its number of batches: a new one begins whenever the next item does not fit."""
    sizes, budget = rows(sizes), rows([budget])[0]
    batches, count, load = 0, 0, None
    for size in sizes:
        if load is not None:
            load, count = [used + more for used, more in zip(load, size, strict=True)], count + 1
        if load is None or not within(load, budget) or count > (max_items or count):
            batches, count, load = batches + 1, 1, size
    return batches


def padded_load(sizes, ids, multiple_of=1):
    columns = zip(*(rows(sizes)[item] for item in ids), strict=True)
    return [len(ids) * -(-max(column) // multiple_of) * multiple_of for column in columns]


def fewest_padded_batches(sizes, budget, max_items=None, multiple_of=1):
    """By trying every partition."""

    def allows(ids):
        fits = within(padded_load(sizes, ids, multiple_of), rows([budget])[0])
        return len(ids) == 1 or (fits and len(ids) <= (max_items or len(ids)))

    def fewest(item, batches):
        if item == len(sizes):
            return len(batches)
        joined = (
            [*batches[:place], [*batch, item], *batches[place + 1 :]]
            for place, batch in enumerate(batches)
            if allows([*batch, item])
        )
        return min(fewest(item + 1, choice) for choice in [*joined, [*batches, [item]]])

    return fewest(0, [])
