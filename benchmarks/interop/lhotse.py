"""Padded batches beside lhotse's `DynamicBucketingSampler`."""

import warnings

import numpy as np
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler

from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import headline
from tests.batching import workloads
from trajops import BudgetBatchSampler

BUDGET = 200.0
warnings.filterwarnings("ignore", ".*eagerly read CutSet")  # Reading lazily would only add to its time.


def quality(batches, seconds):
    assert sorted(item for batch in batches for item in batch) == list(range(len(seconds)))
    loads = np.array([len(batch) * seconds[batch].max() for batch in batches])
    return f"{len(batches):,}", f"{seconds.sum() / loads.sum():.1%}", f"{(loads > BUDGET).sum():,}"


def tables():
    seconds = workloads.utterances(100_000)
    listed = seconds.tolist()
    cuts = CutSet.from_cuts(MonoCut(str(item), 0, length, 0) for item, length in enumerate(listed))

    def theirs(buckets):
        return list(DynamicBucketingSampler(cuts, max_duration=BUDGET, num_buckets=buckets, shuffle=True))

    contenders = {f"lhotse, {count} buckets": lambda count=count: theirs(count) for count in (10, 30)}
    found = {
        name: quality([[int(cut.id) for cut in batch] for batch in run()], seconds)
        for name, run in contenders.items()
    }
    contenders["trajops"] = lambda: list(BudgetBatchSampler(listed, BUDGET, padded=True))
    found["trajops"] = quality(contenders["trajops"](), seconds)
    assert found["trajops"][-1] == "0"
    times = race(contenders, rounds=2)
    headline(
        "padded batches", "lhotse", min(times[name] for name in times if name != "trajops"), times["trajops"]
    )
    return [(name, *cells) for name, cells in found.items()], [
        (name, duration(times[name])) for name in times
    ]


def main():
    print_machine("lhotse")
    fullness, times = tables()
    header = ["sampler", "batches", "not padding", "over the budget"]
    print_table("Padded batches of 100,000 durations", header, fullness)
    print_table("Their time", ["sampler", "time"], times)


if __name__ == "__main__":
    main()
