import math
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.align.batches import assert_search_is_exact, series
from trajops.align import search

COSTS = st.sampled_from(["sqeuclidean", "euclidean", "manhattan", "cosine"])
PENALTIES = st.sampled_from([0, 0, 0.25, 3])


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
    frames=st.integers(1, 40) | st.integers(100, 300),
    channels=st.integers(1, 3),
    whole=st.booleans(),
    k=st.integers(1, 6) | st.just(40),
    sizes=st.sampled_from([(1, 1), (3, 50), (16, 1), (16, 999), (512, 999)]),
    cost=COSTS,
    penalty=PENALTIES,
)
def test_matches_of_any_length(
    seed, length, frames, channels, whole, k, sizes, cost, penalty, backend, small_blocks
):
    whole &= cost in ("sqeuclidean", "manhattan")
    queries, stream = drawn(seed, length, frames, channels + (cost == "cosine"), whole)
    small_blocks(*sizes)
    assert_search_is_exact(queries, stream, k, cost=cost, penalty=penalty)


STREAMS = {
    "periodic": np.tile([0.0, 1, 3, 1], 30),
    "flat": np.zeros(70),
    "tied": np.random.default_rng(0).integers(0, 2, 120).astype(float),
    "plateaus": np.repeat([0.0, 3, 0, 1, 3, 1, 0], [3, 40, 1, 25, 2, 9, 50]),
    "ever worse": np.arange(90.0),
    "ever better": np.arange(90.0)[::-1].copy(),
}


@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
@pytest.mark.parametrize("options", [{}, {"penalty": 0.5}, {"penalty": 0.5, "fixed_length": True}])
def test_streams_that_repeat_and_tie(stream, options, backend, small_blocks):
    small_blocks(8, 1)
    queries = np.array([[0.0, 1, 3, 1], [1, 3, 0, 0]])[..., None]
    for k in 3, 50:
        assert_search_is_exact(queries, stream[:, None], k, **options)


@pytest.mark.parametrize("seed", range(5))
def test_matches_that_lie_back_to_back_are_all_found(seed):
    cycle = np.cos(np.linspace(0, 2 * np.pi, 50, endpoint=False))
    stream = np.tile(cycle, 20) + 0.05 * np.random.default_rng(seed).normal(size=1000)
    values, starts, ends = trajops.dtw_search(cycle, stream, k=20)
    assert values.max() < 1
    assert sorted(((starts + ends) // 100)[0].tolist()) == list(range(20))


def test_a_penalty_prefers_a_pulse_to_a_glitch():
    query, stream = np.pad(np.ones(20), 5), np.zeros(400)
    stream[100], stream[250:280] = 1, 0.95
    assert 100 in range(*map(int, trajops.dtw_search(query, stream)[1:]))
    _, start, end = trajops.dtw_search(query, stream, penalty=0.1)
    assert 240 < start <= 250 < 280 <= end < 290


def test_a_flat_tail_is_swept_twice_at_most(monkeypatch):
    """Every best path in the tail starts before it, at the first match."""
    swept, match_ends = [], search.match_ends
    monkeypatch.setattr(search, "match_ends", lambda job: swept.append(len(job.stream)) or match_ends(job))
    query = np.array([3.0, 5, 0])
    values, starts, _ = trajops.dtw_search(query, np.concatenate([[3, 4, 0, 9], query, np.zeros(10**5)]), k=2)
    assert (values.tolist(), starts.tolist()) == ([[0, 1]], [[4, 0]])
    assert 10**5 < sum(swept) < 2.1e5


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
    penalty=PENALTIES,
)
def test_windows(
    seed, length, frames, channels, whole, k, band, normalize, cost, penalty, backend, small_blocks
):
    whole &= cost in ("sqeuclidean", "manhattan") and not normalize
    queries, stream = drawn(seed, length, frames, channels + (cost == "cosine"), whole)
    small_blocks(4, 999)
    options = {"band": band, "normalize": normalize, "cost": cost, "penalty": penalty}
    assert_search_is_exact(queries, stream, k, fixed_length=True, **options)


def test_known_values(every_backend, device):
    stream = series(1, 2, math.nan, 1, 4, device=device)[0]
    found = trajops.dtw_search(series(1, 2, device=device), stream, k=4)
    assert [part.tolist() for part in found] == [[[0, 1, 13, math.inf]], [[0, 3, 4, -1]], [[2, 4, 5, -1]]]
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
        ({"query": torch.zeros(1, 3, 2), "stream": np.zeros(9)}, r"stream must be \[time, 2\].*shape \[9\]"),
        ({"query": torch.zeros(3, 1)}, r"query must be \[batch, time, channels\]"),
        ({"penalty": -1}, "penalty must be at least 0"),
        ({"stream": torch.zeros(9, 2)}, r"stream must be \[time, 1\]"),
        ({"query": [torch.zeros(3, 1), torch.zeros(2, 1)]}, "query must hold series of one length"),
        ({"cost": torch.cdist}, "cost must be one of"),
        ({"k": 0}, "k must be at least 1"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        trajops.dtw_search(**{"query": torch.zeros(1, 3, 1), "stream": torch.zeros(9, 1)} | arguments)


@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<u2", "<i4"])
@pytest.mark.parametrize("fixed_length", [False, True])
def test_a_memory_map_of_integers_is_converted_a_piece_at_a_time(tmp_path, dtype, fixed_length, monkeypatch):
    stream = np.random.default_rng(0).integers(0, 999, 5000).astype(dtype)
    np.save(tmp_path / "stream.npy", stream)
    mapped, options = np.load(tmp_path / "stream.npy", mmap_mode="r"), {"k": 3, "fixed_length": fixed_length}
    floats = torch.tensor(stream.astype(np.float64 if dtype == "<i4" else np.float32))[:, None]
    expected = trajops.dtw_search(floats[None, 700:709], floats, **options)
    assert_close(trajops.dtw_search(mapped[700:709], floats[:, 0].to(torch.int16), **options), expected)

    sizes, as_frames = [], search.as_frames
    monkeypatch.setattr(search, "_PIECE_ELEMENTS", 1024)
    monkeypatch.setattr(search, "as_frames", lambda *given: sizes.append(len(given[1])) or as_frames(*given))
    assert_close(trajops.dtw_search(mapped[700:709], mapped, **options), expected)
    assert 1024 <= max(sizes) < 1100


def test_a_recording_of_flags_is_named_as_it_was_given():
    with pytest.raises(TypeError, match=r"stream must hold floats or integers.*bool array of shape \[9, 1\]"):
        trajops.dtw_search(torch.zeros(1, 3, 1), np.zeros((9, 1), bool))


def test_lists_of_numbers():
    assert [part.item() for part in trajops.dtw_search([1, 2], [5, 1, 2.5, 7])] == [0.25, 1, 3]
