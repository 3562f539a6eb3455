"""`BudgetLoader` beside a plain `DataLoader`, and `run_inflight`: `python -m benchmarks loader`."""

import io
import itertools
import time
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import duration, peak_megabytes, print_machine, print_table, race
from tests.batching import workloads
from trajops import BudgetBatchSampler, BudgetLoader, InflightScheduler, run_inflight


def lengths(count):
    return np.random.default_rng(0).integers(1, 513, count)


def epoch_row(budget):
    sizes = lengths(10**5)
    dataset = list(torch.zeros(int(sizes.sum()), dtype=torch.int32).split(sizes.tolist()))
    batches = list(BudgetBatchSampler(sizes, budget))
    plain = DataLoader(dataset, batch_sampler=batches, collate_fn=torch.cat)
    ours = BudgetLoader(dataset, sizes, budget, collate_fn=torch.cat)
    assert list(map(len, ours)) == list(map(len, plain))
    times = race({"ours": lambda: sum(map(len, ours)), "plain": lambda: sum(map(len, plain))}, rounds=9)
    ratio = times["ours"] / times["plain"]
    return (
        f"{budget:,}",
        f"{len(ours):,}",
        duration(times["plain"]),
        f"{duration(times['ours'])} ({ratio:.2f})",
    )


def state_rows(count=10**7):
    sizes = lengths(count)

    def build(ranks):
        return BudgetLoader(range(count), sizes, 4096, rank=0, world_size=ranks, collate_fn=list)

    first, sampler, epochs = (
        build(8),
        BudgetBatchSampler(sizes, 4096, rank=0, world_size=8),
        itertools.count(1),
    )
    batches = iter(first)
    for _ in range(len(first) // 2):
        next(batches)
    state = first.state_dict()

    def packing():
        sampler.set_epoch(next(epochs))
        next(iter(sampler))

    def load(loader):
        loader.set_epoch(next(epochs))
        next(iter(loader))  # So that it holds another epoch's batches, and must pack again.
        began = time.perf_counter()
        loader.load_state_dict(state)
        batch = next(iter(loader))
        return time.perf_counter() - began, batch

    one = race({"packing": packing})["packing"]
    for ranks in 8, 6:
        loader = build(ranks)
        seconds, batch = sorted(load(loader) for _ in range(3))[1]
        assert batch == next(batches) if ranks == 8 else not np.unpackbits(state["served"])[batch].any()
        torch.save(loader.state_dict(), file := io.BytesIO())
        yield ranks, duration(seconds), f"{seconds / one:.2f}", f"{file.tell() / 1e6:.2f}"


def driver_row(count=5000):
    sizes, durations = workloads.lognormal(count)

    def load(item):
        return {"positions": torch.zeros(sizes[item, 0], 3), "left": torch.tensor([durations[item]])}

    def run(**options):
        scheduler = InflightScheduler(sizes[:, :1], 4096)
        results = run_inflight(scheduler, load, lambda batch: batch["left"].sub_(1) == 0, **options)
        assert sum(1 for _ in results) == count

    times = race({"plain": run, "guarded": partial(run, on_failure=print)}, rounds=5)
    setup = """
import numpy as np, torch, trajops
sizes, durations = np.random.default_rng(0).integers(10, 60, (2, 30_000)).tolist()
def run(count):
    load = lambda item: {"x": torch.zeros(sizes[item], 256), "left": durations[item]}
    scheduler = trajops.InflightScheduler(sizes[:count], 2000)
    results = trajops.run_inflight(scheduler, load, lambda batch: batch["left"].sub_(1) == 0)
    return [state["left"] for _, state in results]
run(1)
"""
    yield (
        *(duration(seconds / count) for seconds in times.values()),
        f"{peak_megabytes(setup, 'run(30_000)'):.0f}",
    )


def main():
    torch.set_num_threads(1)
    print_machine()
    header = ["tokens a batch", "batches", "`DataLoader`", "`BudgetLoader` (times as long)"]
    print_table(
        "An epoch of 10^5 sequences, joined by `torch.cat`", header, map(epoch_row, (512, 4096, 32_768))
    )
    header = ["ranks now", "time to the first batch", "in packings", "MB of the next state"]
    print_table("Loading a state of 10^7 items", header, state_rows())
    header = ["time an item", "with `on_failure`", "MB for 30,000 results of 8 bytes, from batches of 2 MB"]
    print_table("`run_inflight` with a trivial `load` and `step`", header, driver_row())


if __name__ == "__main__":
    main()
