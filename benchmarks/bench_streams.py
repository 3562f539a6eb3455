"""`stream_batches`: how full, how fast, and in how much memory. Wikipedia's rows need `TRAJOPS_DATA`."""

import os
from collections import deque
from pathlib import Path

from benchmarks.harness import peak_megabytes, print_machine, print_table, race
from tests.batching import workloads
from tests.oracles.batching import next_fit
from trajops import stream_batches


def fullness_rows():
    cases = [("lognormal", workloads.lognormal(200_000)[0][:, 0], workloads.ATOMS)]
    if folder := os.environ.get("TRAJOPS_DATA"):
        cases.insert(0, ("Wikipedia", workloads.lengths(Path(folder), "wikipedia_512", 200_000), 512))
    for name, sizes, budget in cases:
        sizes = sizes.tolist()
        plain = sum(sizes) / budget / next_fit(sizes, budget)
        for buffer in (1000, 10_000):

            def stream(sizes=sizes, budget=budget, buffer=buffer):
                return stream_batches(range(len(sizes)), sizes.__getitem__, budget, buffer=buffer)

            batches = list(stream())
            assert sorted(item for batch in batches for item in batch) == list(range(len(sizes)))
            assert max(sum(sizes[item] for item in batch) for batch in batches) <= budget
            taken = race({"it": lambda stream=stream: deque(stream(), 0)})["it"]
            full = sum(sizes) / budget / len(batches)
            yield name, f"{buffer:,}", f"{full:.2%}", f"{plain:.1%}", f"{taken / len(sizes) * 1e6:.1f}"


def memory_rows():
    setup = """
import trajops
def stream(count):
    batches = trajops.stream_batches(range(count), lambda item: 1 + item * 7919 % 512, 512, buffer=1000)
    assert sum(map(len, batches)) == count
stream(5000)
"""
    for count in (10**5, 10**7):
        yield f"{count:,}", f"{peak_megabytes(setup, f'stream({count})'):.1f}"


def main():
    print_machine()
    header = ["sizes", "buffer", "full", "next fit", "µs an item"]
    print_table("A stream of 200,000 items", header, fullness_rows())
    print_table("Peak memory gained, with a buffer of 1,000", ["items", "MB"], memory_rows())


if __name__ == "__main__":
    main()
