"""Fits the alignment planner's `Timings` to this processor: `python -m benchmarks.fit_planner [WORKLOADS]`.

It times every layout of random workloads on one thread. The planner's model is linear in its timings, so they
come from least squares on the relative error. Every third workload is held out, to show how much slower than
the best layout the planner's choice is. Put the printed table in `align/_numba/timings.py`.
"""

import math
import random
import sys
import time
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

from benchmarks.harness import print_machine, print_table
from trajops._runtime.cpu.jit import kernel
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops.align.cpu.body import run_kernel
from trajops.align.cpu.groups.layout import Geometry
from trajops.align.cpu.groups.plan import (
    MOST_KEPT,
    PANELS_FROM,
    TIMINGS,
    Call,
    Choice,
    Timings,
    Work,
    estimate,
    plan_full,
    strip_heights,
)
from trajops.align.cpu.job import MODE_CODES
from trajops.align.op import AlignJob, band_width, padded_sizes

LANES = VECTOR_BYTES // 4
SCRATCH_BYTES = 16 << 20
ROUNDS = 4
CALL_NS, MEAN_WEIGHT, RIDGE = 1e4, 0.3, 0.3
UNITS = [Timings._make(row) for row in np.eye(len(Timings._fields)).tolist()]


class Sample(NamedTuple):
    counts: np.ndarray  # [layouts, timings]: how often each layout does what each timing names.
    ns: np.ndarray  # [layouts], measured.


@kernel
def modelled(timings, work, rows, columns, choice):
    return estimate(timings, work, rows, columns, choice)


@kernel
def heights(work, in_panels):
    return list(strip_heights(work, in_panels))


def random_job(rng):
    def spread(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        batch, rows, channels = (
            spread(1, 128),
            spread(16, 3000),
            rng.choice([0, spread(1, 8), spread(8, 300)]),
        )
        columns = rng.choice([rows, spread(16, 3000)])
        if 1e5 < batch * rows * columns * (1 + channels / 16) < 6e6:
            break
    x = (
        torch.randn(batch, rows, channels).cumsum(1) / rows**0.5
        if channels
        else torch.rand(batch, rows, columns)
    )
    y = torch.randn(batch, columns, channels).cumsum(1) / columns**0.5 if channels else None
    mode = "value" if rng.random() < 0.25 else "gradient" if channels else "alignment"
    band = spread(5, 100) if rng.random() < 0.2 else None
    return AlignJob(
        x, y, None, None, cost="sqeuclidean" if channels else "given", gamma=1.0, band=band, mode=mode
    )


def choices(work):
    for depth in (2**power for power in range(LANES.bit_length())):
        for in_panels in (False, True)[: 1 + (work.channels >= PANELS_FROM)]:
            for rows in heights(work, in_panels):
                for keep in (False, True)[: 1 + (work.backward or in_panels)]:
                    yield Choice(depth, rows, in_panels, keep)


def measure(job):
    batch, rows, columns = padded_sizes(job.x, job.y)
    channels, band = 0 if job.y is None else job.x.shape[2], band_width(job.band, rows, columns)
    work = Work(channels, LANES, band, backward=job.mode != "value")
    chosen = plan_full(Call(channels, 4, band, MODE_CODES[job.mode], workers=1), batch, rows, columns)
    plans, counts = [], []
    for choice in choices(work):
        expected = modelled(TIMINGS, work, rows, columns, choice)
        if choice.keep and expected.kept_bytes > MOST_KEPT:
            continue
        geometry = Geometry(**choice._asdict(), tile_passes=expected.tile_passes)
        groups = chosen.groups._replace(geometry=geometry, shares_tiles=False, group_bytes=SCRATCH_BYTES)
        plans.append(chosen._replace(groups=groups, scratch_bytes=SCRATCH_BYTES))
        of_a_group = [modelled(unit, work, rows, columns, choice).total_ns for unit in UNITS]
        counts.append(np.multiply(of_a_group, math.ceil(batch * choice.depth / LANES)))
    ns = np.full(len(plans), math.inf)
    for _ in range(ROUNDS):
        for index, plan in enumerate(plans):
            start = time.perf_counter_ns()
            run_kernel(job, plan)
            ns[index] = min(ns[index], time.perf_counter_ns() - start)
    return Sample(np.array(counts), ns)


def fit(samples):
    """A factor for each timing in use, and a last one for a call's overhead, which no choice changes."""
    rows, targets = [], []
    for counts, ns in samples:
        weights = (ns.min() / ns) ** 4  # A layout far from the best is never in question.
        relative = np.column_stack([counts * TIMINGS, np.full(len(ns), CALL_NS)]) / ns[:, None]
        mean = np.average(relative, 0, weights)
        # Only differences within a workload decide a choice, so they weigh more than its mean error.
        rows += [(relative - mean) * np.sqrt(weights / weights.sum())[:, None], MEAN_WEIGHT * mean[None]]
        targets += [np.zeros(len(ns)), [MEAN_WEIGHT]]
    # Some timings nearly always come together. A ridge towards one common factor keeps them from 0.
    size = len(TIMINGS) + 1
    rows.append(RIDGE * (np.eye(size) - 1 / size))
    factors, _ = nnls(np.concatenate(rows), np.concatenate([*targets, np.zeros(size)]))
    return Timings._make(float(f"{value:.2g}") for value in factors[:-1] * TIMINGS)


def losses(timings, samples):
    loss = [ns[np.argmin(counts @ timings)] / ns.min() - 1 for counts, ns in samples]
    return [f"{value:.1%}" for value in (np.mean(loss), np.quantile(loss, 0.9), max(loss))]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_machine()
    rng, count = random.Random(0), int(sys.argv[1]) if len(sys.argv) > 1 else 240
    samples = [measure(random_job(rng)) for _ in range(count)]
    fitted, held_out = fit([sample for index, sample in enumerate(samples) if index % 3]), samples[::3]
    print_table(
        f"The chosen layout's time over the best, on {len(held_out)} held-out workloads",
        ["timings", "mean", "90th percentile", "worst"],
        [("in use", *losses(TIMINGS, held_out)), ("fitted", *losses(fitted, held_out))],
    )
    print(f"\n{fitted}")
