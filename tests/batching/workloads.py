"""Sizes for the tests and the benchmarks."""

import heapq
import json

import numpy as np
import torch.distributed as dist

ATOMS, EDGES, GRAPHS = 4096, 160_000, 96


def lognormal(count, seed=0):
    """Atoms and edges `[count, 2]`, and how many steps each item takes."""
    rng = np.random.default_rng(seed)
    atoms = rng.lognormal(np.log(40), 0.8, count).clip(2, 1000).astype(np.int64)
    edges = (atoms * rng.uniform(20, 60, count)).astype(np.int64)
    steps = rng.lognormal(np.log(60), 0.7, count).clip(1, 500).astype(np.int64)
    return np.stack([atoms, edges], 1), steps


def utterances(count):
    """Lognormal durations, in seconds."""
    return np.random.default_rng(0).lognormal(np.log(6), 0.6, count).clip(0.5, 40)


def lengths(data, name, count=None):
    """`count` draws from a histogram of sequence lengths, or all of it, in random order."""
    values, counts = np.loadtxt(data / "sizes" / f"{name}_hist.csv", np.int64, delimiter=",", skiprows=1).T
    rng = np.random.default_rng(0)
    if count is None:
        return rng.permutation(np.repeat(values, counts))
    return rng.choice(values, count, p=counts / counts.sum())


def openchat(data):
    return json.loads((data / "sizes" / "openchat_v1_lengths.json").read_text())


def ase_sizes(data):
    return np.loadtxt(
        data / "sizes" / "ase_collections.csv", np.int64, delimiter=",", skiprows=1, usecols=(-2, -1)
    )


def steps_taken(refill, durations):
    """How long a run takes, to its last item, if `refill(finished ids)` says which items join."""
    now, running, finished = 0, [], []
    while True:
        for item in refill(finished):
            heapq.heappush(running, (now + durations[item], item))
        if not running:
            return now
        now, finished = running[0][0], []
        while running and running[0][0] == now:
            finished.append(heapq.heappop(running)[1])


def refill_from(scheduler):
    def refill(finished):
        scheduler.release(finished)
        return scheduler.admit().tolist()

    return refill


class CountingStore(dist.Store):
    """Passes each call on, and counts it as one round trip."""

    def __init__(self, store):
        super().__init__()
        self.trips = 0
        for name in ("add", "check", "compare_set", "get", "multi_get", "set", "wait"):
            setattr(self, name, self._counted(getattr(store, name)))

    def _counted(self, method):
        def call(*arguments):
            self.trips += 1
            return method(*arguments)

        return call
