"""Search, neighbours, clusters, paths and step patterns, beside their specialists. Arguments pick `JOBS`."""

import sys
import tempfile
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np
import torch
from threadpoolctl import threadpool_limits

import trajops
from benchmarks.harness import duration, peak_megabytes, print_machine, print_table, race
from benchmarks.headline import headline

RANDOM = np.random.default_rng(0)
ALL_THREADS = torch.get_num_threads()
TORCHDTW = ["torchdtw"] if find_spec("torchdtw") else []  # It needs Python 3.12.


def wildboar():
    """It passes a keyword that scikit-learn has since renamed."""
    from wildboar import distance
    from wildboar.utils import validation

    if not isinstance(check := validation.sklearn_check_array, partial):

        def renamed(*arguments, force_all_finite, **keywords):
            return check(*arguments, ensure_all_finite=force_all_finite, **keywords)

        validation.sklearn_check_array = partial(renamed)
    return distance


def walks(*shape):
    return RANDOM.standard_normal(shape).cumsum(-1)


def normal(series):
    return (series - series.mean(-1, keepdims=True)) / series.std(-1, keepdims=True)


def all_pairs():
    import tsdistances
    from aeon.distances import dtw_pairwise_distance
    from dtaidistance import dtw

    x = RANDOM.standard_normal((100, 256))
    ours = partial(trajops.pairwise_dtw, x[..., None])
    peers = {
        "aeon": lambda: dtw_pairwise_distance(x),
        "dtaidistance": lambda: dtw.distance_matrix_fast(x, use_pruning=True, parallel=False) ** 2,
        "tsdistances": lambda: tsdistances.dtw_distance(x, par=False),
        "wildboar": lambda: wildboar().pairwise_distance(x, metric="dtw") ** 2,
    }
    for theirs in peers.values():
        np.testing.assert_allclose(ours(), theirs())
    times = race(peers, seconds=0.1, rounds=2)
    fastest = min(times, key=times.get)
    return "`pairwise_dtw`, 100 x 256", ours, fastest, peers[fastest]


def any_length():
    from dtaidistance.subsequence.dtw import subsequence_alignment

    query, stream = RANDOM.standard_normal(128), RANDOM.standard_normal(10**6)
    ours = partial(trajops.dtw_search, query[None, :, None], stream[:, None])

    def theirs():
        return subsequence_alignment(query, stream, penalty=0, use_c=True).best_match()

    (value, _, end), match = ours(), theirs()
    assert end == match.idx + 1
    np.testing.assert_allclose(value.sqrt() / 128, match.value)
    return "`dtw_search`, 128 frames in 10^6, any length", ours, "dtaidistance", theirs


def windows():
    query, stream = walks(128), walks(10**6)
    options = {"fixed_length": True, "normalize": True, "band": 6}
    ours = partial(trajops.dtw_search, query[None, :, None], stream[:, None], **options)
    theirs = partial(
        wildboar().pairwise_subsequence_distance,
        query,
        stream,
        metric="scaled_dtw",
        metric_params={"r": 6 / 128},
        return_index=True,
    )
    (value, start, _), (distance, index) = ours(), theirs()
    assert start == index
    np.testing.assert_allclose(value.sqrt(), distance, rtol=1e-6)
    return "the same, normalised windows, band 6, a random walk", ours, "wildboar", theirs


def neighbours(kind="random walks"):
    x, y = (
        normal(walks(count, 128)) if kind == "random walks" else RANDOM.standard_normal((count, 128))
        for count in (16, 10**5)
    )
    ours = partial(trajops.nearest_dtw, x[..., None], y[..., None], band=6)
    # Its width counts the diagonal here.
    theirs = partial(
        wildboar().argmin_distance, x, y, metric="dtw", metric_params={"r": 7 / 128}, return_distance=True
    )
    (values, indices), (their_indices, distances) = ours(), theirs()
    np.testing.assert_array_equal(indices, their_indices)
    np.testing.assert_allclose(values.sqrt(), distances)
    return f"`nearest_dtw`, 16 in 100,000 x 128, band 6, {kind}", ours, "wildboar", theirs


@numba.njit
def loop_with_a_trace(costs):
    n, m = costs.shape
    above, row, trace = np.full(m + 1, np.inf), np.full(m + 1, np.inf), np.empty((n, m), np.int8)
    above[0] = 0
    for i in range(n):
        left = row[0] = np.inf
        for j in range(m):
            best, move = (above[j], 0) if above[j] <= above[j + 1] else (above[j + 1], 1)
            trace[i, j] = 2 if left < best else move
            left = row[j + 1] = min(best, left) + costs[i, j]
        above, row = row, above
    path, i, j, at = np.empty((n + m, 2), np.int64), n - 1, m - 1, n + m
    while i >= 0:
        at -= 1
        path[at, 0], path[at, 1], move = i, j, trace[i, j]
        i, j = i - (move != 2), j - (move != 1)
    return path[at:]


def path():
    costs = torch.randn(1, 448, 1500)
    ours, theirs = partial(trajops.dtw_path_from_cost, costs), partial(loop_with_a_trace, costs[0].numpy())
    np.testing.assert_array_equal(ours()[0], theirs())
    return "`dtw_path_from_cost`, 448 x 1500", ours, "a Numba loop", theirs


def path_beside_torchdtw(*shape):
    import torchdtw

    costs = torch.rand(1, *shape)
    ours, theirs = partial(trajops.dtw_path_from_cost, costs), partial(torchdtw.dtw_path, costs[0])
    torch.testing.assert_close(*(costs[0][tuple(cells.T)].sum() for cells in (ours()[0], theirs())))
    return "`dtw_path_from_cost`, {} x {}".format(*shape), ours, "torchdtw", theirs


def monotonic():
    from monotonic_alignment_search import maximum_path

    scores, n, m = torch.randn(32, 150, 800), torch.randint(75, 151, (32,)), torch.randint(400, 801, (32,))
    mask = ((torch.arange(150) < n[:, None])[..., None] & (torch.arange(800) < m[:, None])[:, None]).float()
    ours = partial(trajops.monotonic_alignment, scores, x_lengths=n, y_lengths=m)
    theirs = partial(maximum_path, scores, mask)
    torch.testing.assert_close((ours() * scores).sum((1, 2)), (theirs() * scores).sum((1, 2)))
    return "`monotonic_alignment`, ragged 32 x 150 x 800", ours, "monotonic-alignment-search", theirs


def kmeans(rounds):
    from tslearn.clustering import TimeSeriesKMeans

    # Six shapes, each on many clocks.
    clocks = RANDOM.gamma(1, size=(200, 150)).cumsum(1)
    shapes = normal(walks(6, 30))[np.arange(200) % 6]
    x = np.stack([np.interp(t, np.linspace(t[0], t[-1], 30), s) for t, s in zip(clocks, shapes, strict=True)])
    x = (x + 0.1 * RANDOM.standard_normal(x.shape))[..., None]
    theirs = partial(TimeSeriesKMeans(6, metric="dtw", max_iter=rounds, random_state=0).fit, x)
    their_inertia = trajops.pairwise_dtw(x, theirs().cluster_centers_).amin(1).sum()
    # A round of theirs holds up to 100 steps of DBA, so ours takes as many as it needs to come as close.
    for max_iter in range(rounds, 51):
        ours = partial(trajops.dtw_kmeans, x, 6, max_iter=max_iter)
        if (share := trajops.pairwise_dtw(x, ours()[0]).amin(1).sum() / their_inertia) <= 1.1:
            break
    assert share <= 1.1
    limit = "the defaults" if rounds == 50 else f"{max_iter} iterations against {rounds}"
    return f"`dtw_kmeans`, 200 x 150, k 6, {limit}: {share:.2f} of its inertia", ours, "tslearn", theirs


def hard_steps():
    import dtw

    x, y = RANDOM.standard_normal((1000, 12)), RANDOM.standard_normal((1200, 12))
    ours = partial(trajops.dtw_path, x[None], y[None], steps="symmetric2", cost="euclidean")
    theirs = partial(dtw.dtw, x, y)
    np.testing.assert_array_equal(ours()[0].T, [theirs().index1, theirs().index2])
    return '"symmetric2" with its path, 1000 x 1200 x 12', ours, "dtw-python", theirs


def soft_steps():
    from ddtw import SDTW

    x, y = torch.randn(16, 200, 12, requires_grad=True), torch.randn(16, 250, 12)
    loss = SDTW(global_step_weights=[1.0, 1.0, 2.0], normalization="none", backend="cpu_numba")

    def with_gradient(function):
        return (value := function()), torch.autograd.grad(value, x)[0]

    ours = partial(with_gradient, lambda: trajops.soft_dtw(x, y, steps="symmetric2").mean())
    theirs = partial(with_gradient, lambda: loss(x, y))
    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=5e-3)
    return 'soft "symmetric2" with its gradient, 16 x 200 x 250 x 12', ours, "ddtw", theirs


JOBS = {
    "all_pairs": all_pairs,
    "any_length": any_length,
    "windows": windows,
    "neighbours": neighbours,
    "noise": partial(neighbours, "white noise"),
    "path": path,
    **{
        f"path_{rows}": partial(path_beside_torchdtw, rows, columns)
        for rows, columns in ((448, 1500), (100, 1500), (4000, 4000))
        if TORCHDTW
    },
    "monotonic": monotonic,
    "kmeans": partial(kmeans, 3),
    "whole_kmeans": partial(kmeans, 50),
    "hard_steps": hard_steps,
    "soft_steps": soft_steps,
}
# A label, the numbers read, and the cells that must be computed. Lower bounds can skip nearly all.
LIMITS = {
    "all_pairs": ("DTW, all pairs of 100", 100 * 256, 4950 * 256**2),
    "any_length": ("search in 10^6 frames", 10**6, 128 * 10**6),
    "neighbours": ("nearest of 100,000 series", 128 * 10**5, 0),
}
CELL_FLOPS = 5  # A difference, a product, a sum and two minima.


def row(name):
    RANDOM.bit_generator.state = np.random.PCG64(0).state
    numba.set_num_threads(1)  # First, as starting Numba's pool resets the count of torch's.
    torch.set_num_threads(1)
    with threadpool_limits(1, "blas"):
        work, ours, peer, theirs = JOBS[name]()
        alone, their_time = race({"trajops": ours, peer: theirs}).values()
    assert torch.get_num_threads() == 1
    if name in LIMITS:
        label, numbers, cells = LIMITS[name]
        headline(
            label, peer, their_time, alone, moved=8 * numbers, flops=CELL_FLOPS * cells, dtype=torch.float64
        )
    else:
        headline(work, peer, their_time, alone)
    torch.set_num_threads(ALL_THREADS)
    numba.set_num_threads(ALL_THREADS)
    together, shown = race({"trajops": ours})["trajops"], f"{their_time / alone:.1f} x"
    return work, duration(alone), f"{duration(their_time)} ({peer})", shown, duration(together)


def against_ourselves():
    torch.set_num_threads(1)
    x, y, lengths = torch.randn(16, 128, 1), torch.randn(20_000, 128, 1), torch.randint(64, 257, (200,))
    every, banded = torch.randn(200, 256, 1), partial(trajops.pairwise_dtw, band=10)
    pairs = {
        "`nearest_dtw` of white noise, over `pairwise_dtw`": (
            partial(trajops.nearest_dtw, x, y, band=6),
            partial(trajops.pairwise_dtw, x, y, band=6),
        ),
        "`pairwise_dtw`, band 10: a list, over a tensor": (
            partial(banded, list(every)),
            partial(banded, every),
        ),
        "`pairwise_dtw`, lengths 64 to 256: band 10, over none": (
            partial(banded, every, x_lengths=lengths),
            partial(trajops.pairwise_dtw, every, x_lengths=lengths),
        ),
    }
    for work, (first, second) in pairs.items():
        time, other = race({1: first, 2: second}, rounds=6).values()
        yield work, duration(time), duration(other), f"{time / other:.2f}"
    torch.set_num_threads(ALL_THREADS)


def long_stream():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "stream.npy")
        np.save(file, RANDOM.standard_normal((10**8, 1), np.float32).cumsum(0))
        stream = np.load(file, mmap_mode="r")
        for work, options in (
            ("any length", {}),
            ("normalised, band 6", {"fixed_length": True, "normalize": True, "band": 6}),
        ):
            search = partial(trajops.dtw_search, stream[None, 70_000_000:70_000_128], k=10, **options)
            assert search(stream)[0][0, 0] < 1e-20
            # The file's own pages would count as resident, so this stream is one number, repeated.
            # Every match then ties, and none can be skipped.
            setup = f"""
import numpy as np, trajops
query = np.arange(128, dtype=np.float32)[None, :, None]
stream = np.broadcast_to(np.float32(0.5), (10**8, 1))
trajops.dtw_search(query, stream[:9000], k=10, **{options})
"""
            memory = peak_megabytes(setup, f"trajops.dtw_search(query, stream, k=10, **{options})")
            yield work, duration(race({1: partial(search, stream)}, rounds=1)[1]), f"{memory:.0f} MB"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="tslearn|numba|sklearn|aeon")
    torch.manual_seed(0)
    peers = "aeon", "dtaidistance", "wildboar", "monotonic-alignment-search", "tslearn", "dtw-python", "ddtw"
    print_machine(*peers, "tsdistances", *TORCHDTW)
    header = ["work", "trajops", "peer", "ratio", f"trajops on {ALL_THREADS} threads"]
    print_table("One thread on each side", header, map(row, sys.argv[1:] or JOBS))
    if len(sys.argv) == 1:
        print_table("Against our own", ["work", "time", "the other's", "share"], against_ourselves())
        print_table(
            "The 10 best matches of 128 frames in a memory map of 10^8",
            ["matches", "time", "memory"],
            long_stream(),
        )
