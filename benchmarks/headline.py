"""A result for the manual's summaries, with the share of the machine's limit that trajops reaches."""

import json
import os
import timeit
from functools import cache

import torch

from benchmarks.harness import duration, race


def headline(work, peer, theirs, ours, *, moved=0, flops=0, dtype=torch.float32):
    """Hand a result to `python -m benchmarks`, and return its ratio as text for a table.

    Args:
        theirs, ours: seconds.
        moved: the bytes that the work must read and write, if it has a limit.
        flops: its arithmetic, by its definition and in `dtype`.
    """
    if path := os.environ.get("TRAJOPS_HEADLINES"):
        row = {"work": work, "peer": peer, "theirs": duration(theirs), "ours": duration(ours)}
        row["ratio"] = theirs / ours
        if moved:
            peak = peak_flops(torch.get_num_threads()) * 4 / dtype.itemsize
            floors = {"arithmetic": flops / peak, "a copy": copy_seconds(moved // 2)}
            row |= {"limit": max(floors, key=floors.get), "share": max(floors.values()) / ours}
        with open(path, "a") as file:
            print(json.dumps(row), file=file)
    return f"{theirs / ours:.1f} x"


def bytes_of(*tensors):
    return sum(tensor.nbytes for tensor in tensors)


@cache
@torch.no_grad()
def peak_flops(threads, size=1024):
    """The best rate that either of torch's two float32 matrix products reaches, on its present `threads`."""
    a = torch.ones(size, size)
    products = [lambda: a @ a]
    if torch.backends.mkldnn.is_available():
        blocked = a.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(blocked, blocked))
    return 2 * size**3 / min(min(timeit.repeat(product, number=1, repeat=100)) for product in products)


def copy_seconds(size):
    source, target = torch.ones(2, size // 8, dtype=torch.int64)
    return race({"copy": lambda: target.copy_(source)}, seconds=0.15)["copy"]
