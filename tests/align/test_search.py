import math
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.align.batches import series
from tests.oracles import align as oracle
from trajops.align import _search

COSTS = st.sampled_from(["sqeuclidean", "euclidean", "manhattan", "cosine"])


def assert_as_oracle(queries, stream, k, piece=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        if piece:
            patch.setattr(_search, "_FIRST_PIECE", piece)
        values, starts, ends = trajops.dtw_search(queries, stream, k=k, **options)
    expected = np.array([oracle.search(query, stream, k, **options) for query in queries])
    np.testing.assert_allclose(values, expected[..., 0], rtol=1e-9, atol=1e-12)
    assert (starts.tolist(), ends.tolist()) == (expected[..., 1].tolist(), expected[..., 2].tolist())


def drawn(seed, length, frames, channels, whole):
    """Whole numbers tie often."""
    random = np.random.default_rng(seed)
    queries, stream = (
        random.normal(size=(2, length, channels)).cumsum(1),
        random.normal(size=(frames, channels)),
    )
    stream = stream.cumsum(0) / 2
    stream[random.random(frames) < 0.01, -1] = math.nan
    return (queries.round(), stream.round()) if whole else (queries, stream)


@pytest.mark.contract
@given(
    seed=st.integers(0, 999),
    length=st.integers(1, 6) | st.integers(15, 40),
    frames=st.integers(0, 40) | st.integers(250, 330),
    channels=st.integers(1, 3),
    whole=st.booleans(),
    k=st.integers(1, 6),
    piece=st.sampled_from([1, 7, None]),
    cost=COSTS,
)
def test_matches_of_any_length(seed, length, frames, channels, whole, k, piece, cost, backend):
    whole &= cost in ("sqeuclidean", "manhattan")
    queries, stream = drawn(seed, length, frames, channels + (cost == "cosine"), whole)
    if frames:
        assert_as_oracle(queries, stream, k, piece, cost=cost)


@pytest.mark.contract
@given(
    seed=st.integers(0, 999),
    length=st.integers(4, 13),
    frames=st.integers(0, 90),
    channels=st.integers(1, 2),
    whole=st.booleans(),
    k=st.integers(1, 3),
    band=st.none() | st.integers(0, 3),
    normalize=st.booleans(),
    cost=COSTS,
)
def test_windows(seed, length, frames, channels, whole, k, band, normalize, cost, backend):
    whole &= cost in ("sqeuclidean", "manhattan") and not normalize
    queries, stream = drawn(seed, length, frames, channels + (cost == "cosine"), whole)
    assert_as_oracle(queries, stream, k, 5, fixed_length=True, band=band, normalize=normalize, cost=cost)


def test_known_values(every_backend, device):
    stream = series(1, 2, math.nan, 1, 4, device=device)[0]
    found = trajops.dtw_search(series(1, 2, device=device), stream, k=3)
    assert [part.tolist() for part in found] == [[[0, 1, math.inf]], [[0, 3, -1]], [[2, 4, -1]]]
    assert not found[0].requires_grad


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("cost", ["sqeuclidean", "euclidean", "manhattan"])
def test_lower_bounds_change_nothing(normalize, cost):
    pytest.importorskip("numba")
    queries, stream = torch.randn(18, 40, 2).double().cumsum(1), torch.randn(20_000, 2).double().cumsum(0)
    windows = stream.unfold(0, 40, 1).mT
    if normalize:
        queries, windows = (
            (s - s.mean(1, True)) / s.std(1, correction=0, keepdim=True) for s in (queries, windows)
        )
    every = trajops.pairwise_dtw(queries, windows, band=3, cost=cost)
    values, starts, _ = trajops.dtw_search(
        queries, stream, k=4, fixed_length=True, band=3, normalize=normalize, cost=cost
    )
    for slot in range(4):
        assert_close((values[:, slot], starts[:, slot]), tuple(every.min(1)))
        every[(torch.arange(len(windows)) - starts[:, slot, None]).abs() < 40] = math.inf


def test_statistics_are_exact_far_from_the_origin_and_after_a_spike(backend):
    random = np.random.default_rng(0)
    stream = random.integers(-40, 40, (6000, 1)).astype(float) + 1e15
    stream[4990], stream[100:160] = 1e100, 1e15
    queries = np.stack([3 * (stream[5000:5024] - 1e15), np.full((24, 1), 0.1)])
    values, starts, _ = trajops.dtw_search(queries, stream, k=2, fixed_length=True, band=2, normalize=True)
    assert starts[0, 0] == 5000
    assert values[0, 0] < 1e-26
    assert (values[1].tolist(), starts[1].tolist()) == ([0, 0], [100, 124])


@pytest.mark.parametrize("kind", ["noise", "plateau"])
def test_threads_change_no_bit(threads, kind):
    """A path that runs along a plateau outlives the lead that a thread takes."""
    query, stream = torch.randn(1, 20, 1), torch.randn(60_000, 1)
    if kind == "plateau":
        stream[100:110], stream[110:59_000], stream[59_000:59_010] = query[0, :10], query[0, 9], query[0, 10:]
    threads(1)
    alone = trajops.dtw_search(query, stream, k=3)
    threads(3)
    assert_close(trajops.dtw_search(query, stream, k=3), alone, rtol=0, atol=0)
    if kind == "plateau":
        assert [part[0, 0] for part in alone] == [0, 100, 59_010]


@pytest.mark.parametrize("options", [{}, {"fixed_length": True, "normalize": True, "band": 2}])
def test_a_memory_map_with_a_progress_bar(tmp_path, capsys, options):
    stream = np.random.default_rng(0).normal(size=(30_000, 2)).astype(np.float32)
    np.save(tmp_path / "stream.npy", stream)
    mapped = np.load(tmp_path / "stream.npy", mmap_mode="r")
    values, starts, ends = trajops.dtw_search(mapped[None, 20_000:20_016], mapped, progress=True, **options)
    assert (values.dtype, starts.item(), ends.item()) == (torch.float32, 20_000, 20_016)
    assert "100%" in capsys.readouterr().err


@pytest.mark.unix
def test_ctrl_c_is_heard_in_a_stream_that_no_memory_holds(ctrl_c):
    endless = np.broadcast_to(np.float32(1), (10**12, 1))
    trajops.dtw_search(torch.zeros(1, 8, 1), endless[:10])
    threading.Timer(0.2, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        trajops.dtw_search(torch.zeros(1, 8, 1), endless)


@pytest.mark.parametrize("fixed_length", [False, True])
def test_queries_and_streams_with_no_match(fixed_length):
    queries = torch.tensor([[math.nan, 0], [math.inf, 0], [0, 0]])[..., None]
    values, starts, _ = trajops.dtw_search(queries, torch.zeros(3, 1), fixed_length=fixed_length)
    assert_close(values[:, 0], torch.tensor([math.nan, math.inf, 0]), equal_nan=True)
    assert starts[:, 0].tolist() == [-1, -1, 0]
    assert trajops.dtw_search(queries[2:], torch.zeros(0, 1), fixed_length=fixed_length)[0] == math.inf
    assert trajops.dtw_search(queries[:0], torch.zeros(3, 1), k=2)[0].shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"band": 2}, "fixed_length must be True with a band"),
        ({"normalize": True}, "fixed_length must be True with normalize"),
        ({"stream": np.zeros(9)}, r"stream must be \[time, 1\].*shape \[9\]: add a channel axis"),
        ({"stream": torch.zeros(9, 2)}, r"stream must be \[time, 1\]"),
        ({"query": [torch.zeros(3, 1), torch.zeros(2, 1)]}, "query must hold series of one length"),
        ({"cost": torch.cdist}, "cost must be one of"),
        ({"k": 0}, "k must be at least 1"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        trajops.dtw_search(**{"query": torch.zeros(1, 3, 1), "stream": torch.zeros(9, 1)} | arguments)


def test_a_recording_of_integers_is_named_as_it_was_given():
    with pytest.raises(TypeError, match=r"stream must be float.*int16 array of shape \[9, 1\]"):
        trajops.dtw_search(torch.zeros(1, 3, 1), np.zeros((9, 1), np.int16))
