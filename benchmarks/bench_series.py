"""Many matches, very unequal lengths, and the default barycenter and k-means, which need `TRAJOPS_DATA`."""

import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import trajops
from benchmarks.harness import duration, peak_megabytes, print_machine, print_table, race

RANDOM = np.random.default_rng(0)
# Every best path in the tail starts before it, at the best match.
FLAT_TAIL = """
import numpy as np, trajops
random = np.random.default_rng(0)
query = np.append(random.standard_normal(127), 0).astype(np.float32)
stream = np.concatenate([random.standard_normal(10**6), query, np.zeros(4 * 10**7)], dtype=np.float32)
trajops.dtw_search(query, stream[:9000], k=2)
"""
ONE_LONG = """
import numpy as np, trajops
from trajops.interop.sklearn import KNeighborsClassifier
random = np.random.default_rng(0)
x = [random.standard_normal(length, np.float32) for length in [20] * 5000 + [20_000]]
def run(x):
    return {}
run(x[:300] + [x[-1][:5000]])
"""


def search_rows():
    query, stream = RANDOM.standard_normal(128), RANDOM.standard_normal(10**7)
    values, starts, ends = (part[0] for part in trajops.dtw_search(query, stream, k=1000))
    matches = [stream[start:end] for start, end in zip(starts, ends, strict=True)]
    torch.testing.assert_close(values, trajops.pairwise_dtw([query], matches)[0])
    assert (starts.sort().values[1:] >= ends.sort().values[:-1]).all()
    times = race({k: partial(trajops.dtw_search, query, stream, k=k) for k in (1, 20, 1000)})
    for k, time in times.items():
        yield f"10^7 frames of noise, k {k:,}", duration(time), f"{time / times[1]:.2f}", ""

    exec(FLAT_TAIL, names := {})
    search = partial(trajops.dtw_search, names["query"], names["stream"])
    assert search()[1] == 10**6
    one, two = race({k: partial(search, k=k) for k in (1, 2)}, rounds=1).values()
    memory = peak_megabytes(FLAT_TAIL, "trajops.dtw_search(query, stream, k=2)")
    yield "a flat tail of 4 x 10^7, k 2", duration(two), f"{two / one:.2f}", f"{memory:.0f} MB"


def memory_rows():
    for call in (
        "trajops.nearest_dtw(x[:100], x)",
        "trajops.pairwise_dtw(x[:100], x)",
        "KNeighborsClassifier().fit(x, np.arange(len(x)) % 2).predict(x[:100])",
    ):
        yield f"`{call}`", f"{peak_megabytes(ONE_LONG.format(call), 'run(x)'):.0f} MB"


def classes(folder, name):
    """The training series of each class, as lists."""
    with np.load(Path(folder, "series", f"{name}.npz")) as data:
        frames, lengths, labels = (data[f"train_{key}"] for key in ("x", "lengths", "labels"))
    every = [series[:length] for series, length in zip(np.atleast_3d(frames), lengths, strict=True)]
    return {label: [every[at] for at in np.flatnonzero(labels == label)] for label in np.unique(labels)}


def quality_rows(folder):
    """Both sides get the same float64 array, padded with NaN."""
    from tslearn.barycenters import dtw_barycenter_averaging
    from tslearn.clustering import TimeSeriesKMeans
    from tslearn.utils import to_time_series_dataset

    from trajops.interop.sklearn import KMeans

    def row(work, members, ours, theirs, **turns):
        distances = (trajops.pairwise_dtw(members, centres()).amin(1).mean() for centres in (ours, theirs))
        time, their_time = race({"trajops": ours, "tslearn": theirs}, **turns).values()
        return work, *(f"{value:.4f}" for value in distances), duration(time), f"{their_time / time:.1f} x"

    for name in "gunpoint", "japanese_vowels":
        for label, members in classes(folder, name).items():
            x = to_time_series_dataset(members)
            averages = (lambda f=f, x=x: f(x)[None] for f in (trajops.barycenter, dtw_barycenter_averaging))
            yield row(f"`barycenter`, {name}, class {label}", members, *averages)

    members = [series for some in classes(folder, "japanese_vowels").values() for series in some]
    x, models = to_time_series_dataset(members), (KMeans(9, n_init=10), TimeSeriesKMeans(9, metric="dtw"))
    fits = (lambda m=m: m.set_params(random_state=0).fit(x).cluster_centers_ for m in models)
    yield row("`KMeans(9, n_init=10)`, japanese_vowels", members, *fits, rounds=1)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="tslearn|numba|sklearn")
    torch.set_num_threads(1)
    print_machine("tslearn")
    print_table("A search for 128 frames", ["stream", "time", "over k 1", "memory"], search_rows())
    print_table("5,000 series of 20 frames and one of 20,000", ["call", "memory"], memory_rows())
    if data := os.environ.get("TRAJOPS_DATA"):
        header = ["work", "mean DTW to the centre", "tslearn's", "time", "speed over tslearn"]
        with threadpool_limits(1):
            print_table("The defaults, beside tslearn's", header, quality_rows(data))
