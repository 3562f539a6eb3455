"""Packing, the batch sampler and the in-flight scheduler. Rows on real data need `TRAJOPS_DATA`."""

import gc
import os
import time
from collections import deque
from pathlib import Path

import lightbinpack
import numpy as np
import torch.distributed as dist

from benchmarks.harness import duration, peak_megabytes, print_machine, print_table, race
from benchmarks.headline import bytes_of, headline
from tests.batching import workloads
from tests.batching.workloads import ATOMS, EDGES, GRAPHS
from tests.oracles.batching import lower_bound, next_fit
from trajops import BudgetBatchSampler, InflightScheduler, pack_batches
from trajops._runtime.threads import one_thread

DATA = Path(os.environ["TRAJOPS_DATA"]) if os.environ.get("TRAJOPS_DATA") else None
BUDGETS = {"one": ([ATOMS], None), "three": ([ATOMS, EDGES], GRAPHS)}


def checked_pack(sizes, budget, max_items=None):
    batches = pack_batches(sizes, budget, max_items=max_items)
    ids, offsets = batches.indices.numpy(), batches.offsets.numpy()
    assert np.array_equal(np.sort(ids), np.arange(len(sizes)))
    assert (np.add.reduceat(sizes[ids], offsets[:-1]) <= budget).all()
    assert 1 <= np.diff(offsets).min() <= np.diff(offsets).max() <= (max_items or len(sizes))
    return batches


def seconds(function):
    return race({"it": function}, seconds=0.3, rounds=1)["it"]


def peer_rows():
    cases = [("Wikipedia", 10**6, 512), ("SQuAD", None, 384)]
    for name, count, budget in cases if DATA else []:
        yield peer_row(name, workloads.lengths(DATA, f"{name.lower()}_{budget}", count), budget)
    yield peer_row("lognormal", workloads.lognormal(10**6)[0][:, 0].copy(), ATOMS)


@one_thread()  # Both sides take only one, so the limit must too.
def peer_row(name, sizes, budget):
    listed = sizes.tolist()
    ours, theirs = checked_pack(sizes, budget), lightbinpack.obfd(listed, budget)
    assert sum(map(len, theirs)) == len(sizes)
    full = [f"{share:.3%}" for share in (sizes.sum() / budget / len(theirs), ours.efficiency)]
    gc.disable()  # The peer's many lists would set it off, and more than double the peer's time.
    times = race(
        {
            "obfd": lambda: lightbinpack.obfd(listed, budget),
            "list": lambda: pack_batches(listed, budget),
            "array": lambda: pack_batches(sizes, budget),
        }
    )
    gc.enable()
    peer = times.pop("obfd")
    moved = bytes_of(sizes, ours.indices, ours.offsets)
    headline(f"packing {len(sizes):,} sizes, {name}", "lightbinpack", peer, times["list"], moved=moved)
    ours = [f"{duration(taken)}, {peer / taken:.1f} x" for taken in times.values()]
    return name, f"{len(sizes):,}", *full, duration(peer), *ours


def growth_rows():
    cases = []
    if DATA:
        whole = workloads.lengths(DATA, "wikipedia_512")
        cases += [("Wikipedia", whole[:count], 512) for count in (10**5, 10**6, len(whole))]
        cases += [("Wikipedia x 1,953,125", whole[: 10**6] * 1_953_125, 10**9)]
    distinct = np.random.default_rng(0).integers(1, 10**9, 10**6)
    cases += [("uniform", distinct[:count], 10**9) for count in (10**5, 10**6)]
    for name, sizes, budget in cases:
        full = checked_pack(sizes, budget).efficiency
        taken = seconds(lambda sizes=sizes, budget=budget: pack_batches(sizes, budget))
        yield (
            name,
            f"{len(sizes):,}",
            f"{budget:,}",
            f"{full:.3%}",
            duration(taken),
            f"{taken / len(sizes) * 1e9:.0f}",
        )


def several_budget_rows():
    cases = [
        ("lognormal", workloads.lognormal(count)[0], *BUDGETS["three"]) for count in (10**4, 10**5, 10**6)
    ]
    if DATA:
        cases += [
            ("ASE", workloads.ase_sizes(DATA), *limits) for limits in (([64, 2000], None), ([128, 2000], 16))
        ]
    for name, sizes, budget, max_items in cases:
        problem = (sizes.tolist(), budget, max_items)
        counts = lower_bound(*problem), len(checked_pack(sizes, budget, max_items)), next_fit(*problem)
        taken = seconds(lambda s=sizes, b=budget, m=max_items: pack_batches(s, b, max_items=m))
        yield (
            name,
            f"{len(sizes):,}",
            " / ".join(f"{cap:,}" for cap in [*budget, max_items] if cap),
            *(f"{n:,}" for n in counts),
            duration(taken),
        )


def sampler_rows():
    cases = [("Wikipedia", workloads.lengths(DATA, "wikipedia_512", n), 512, 1) for n in (10**5, 10**6)]
    for name, sizes, budget, ranks in [
        *cases,
        ("OpenChat", np.array(workloads.openchat(DATA)), 16 * 2048, 8),
    ]:
        sampler, steps, times = BudgetBatchSampler(sizes, budget, rank=0, world_size=ranks), [], []
        for epoch in range(1, 6):
            start = time.perf_counter()
            sampler.set_epoch(epoch)
            times.append(time.perf_counter() - start)
            steps.append(len(sampler))
        full = sizes.sum() / (max(steps) * ranks * budget)
        yield name, f"{len(sizes):,}", ranks, f"{max(steps):,}", f"{full:.2%}", duration(np.median(times))


def scheduler_for(sizes, budgets, **options):
    budget, max_items = BUDGETS[budgets]
    return InflightScheduler(sizes[:, : len(budget)], budget, max_items=max_items, **options)


def refill_rows():
    for count in (10**4, 10**6, 10**7):
        sizes, times = workloads.lognormal(count)[0], []
        for budgets in BUDGETS:
            scheduler = scheduler_for(sizes, budgets)
            running = deque(scheduler.admit().tolist())
            start = time.perf_counter()
            for _ in range(8000):
                scheduler.release([running.popleft()])
                running.extend(scheduler.admit().tolist())
            times.append((time.perf_counter() - start) / 8000)
            assert len(scheduler.finished) == 8000
        yield f"{count:,}", *map(duration, times)


def occupancy_rows():
    for budgets, (budget, _) in BUDGETS.items():
        atoms, fullest = [], []
        for seed in range(10):
            sizes, durations = workloads.lognormal(10_000, seed)
            steps = workloads.steps_taken(workloads.refill_from(scheduler_for(sizes, budgets)), durations)
            shares = (durations @ sizes)[: len(budget)] / budget / steps
            atoms.append(shares[0])
            fullest.append(shares.max())
        yield (
            budgets,
            *(f"{np.mean(runs):.1%} ({min(runs):.1%} to {max(runs):.1%})" for runs in (atoms, fullest)),
        )


def store_rows():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    client = dist.TCPStore("127.0.0.1", server.port)
    trip = seconds(lambda: client.add("probe", 1))
    for count, ranks in ((10**4, 2), (10**6, 2), (10**6, 64)):
        store = workloads.CountingStore(dist.PrefixStore(f"{count} {ranks}", client))
        sizes = workloads.lognormal(count)[0]
        schedulers = [scheduler_for(sizes, "one", store=store) for _ in range(ranks)]
        served = []
        while schedulers := [scheduler for scheduler in schedulers if not scheduler.done]:
            for scheduler in schedulers:
                served += (ids := scheduler.admit().tolist())
                scheduler.release(ids)
        assert sorted(served) == list(range(count))
        yield f"{count:,}", ranks, f"{store.trips / count:.4f}", duration(trip)


def memory_rows():
    setup = """
import numpy as np, trajops
sizes = np.random.default_rng(0).integers(1, 512, {})
trajops.pack_batches(sizes[:999], 512), trajops.InflightScheduler(sizes[:999], 512).admit()
"""
    for count in (10**6, 10**7):
        yield (
            f"pack_batches, {count:,} items",
            f"{peak_megabytes(setup.format(count), 'trajops.pack_batches(sizes, 512)'):.0f}",
        )
    setup = setup.format(10**6) + "scheduler = trajops.InflightScheduler(sizes, 512)"
    work = "for _ in range(100_000): scheduler.release(scheduler.admit())"
    yield "100,000 admits and releases", f"{peak_megabytes(setup, work):.1f}"


def main():
    print_machine("lightbinpack")
    header = ["sizes", "items", "obfd: full", "trajops: full", "obfd", "trajops", "from an array"]
    print_table("pack_batches, one budget", header, peer_rows())
    print_table(
        "pack_batches, growth", ["sizes", "items", "budget", "full", "time", "ns an item"], growth_rows()
    )
    header = ["sizes", "items", "atoms / edges / items", "lower bound", "trajops", "next fit", "time"]
    print_table("pack_batches, several budgets: batches", header, several_budget_rows())
    if DATA:
        header = ["sizes", "items", "ranks", "steps", "full", "set_epoch"]
        print_table("BudgetBatchSampler, worst of 5 epochs", header, sampler_rows())
    print_table(
        "InflightScheduler: a release and an admit", ["waiting", "one budget", "three"], refill_rows()
    )
    print_table(
        "Occupancy, 10 seeds, drain included", ["budgets", "of atoms", "of the fullest"], occupancy_rows()
    )
    print_table("A TCPStore on loopback", ["items", "ranks", "round trips an item", "one trip"], store_rows())
    print_table("Peak memory", ["work", "MB"], memory_rows())


if __name__ == "__main__":
    main()
