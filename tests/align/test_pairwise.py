import math
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import trajops
from tests.align.batches import assert_near, ragged
from tests.oracles import align as oracle
from trajops.align import pairwise


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(pairwise, "_CHUNK_ELEMENTS", 150)


@pytest.mark.parametrize("gamma", [0, 0.5])
@pytest.mark.parametrize("cost", ["sqeuclidean", "cosine"])
def test_against_the_oracle(every_backend, device, small_chunks, gamma, cost):
    n, m = [5, 2, 7], [1, 6, 6, 3]
    x, y = ragged(n, 2, device=device), ragged(m, 2, device=device)
    values = trajops.pairwise_dtw(x, y, gamma=gamma, band=1, cost=cost, x_lengths=n, y_lengths=m)
    xs, ys = ([s[:k].numpy(force=True) for s, k in zip(*side, strict=True)] for side in ((x, n), (y, m)))
    assert_near(values, [[oracle.from_series(a, b, gamma, 1, cost)[0] for b in ys] for a in xs], 1e-5)


@pytest.mark.contract
@given(
    counts=st.tuples(st.integers(1, 40), st.none() | st.integers(8, 40)),
    lengths=st.tuples(st.integers(1, 23), st.integers(1, 23)),
    channels=st.integers(1, 3),
    shape=st.sampled_from(["whole", "ragged"]) | st.integers(0, 8),
    cost=st.sampled_from(["sqeuclidean", "euclidean", "manhattan"]),
)
def test_the_all_pairs_kernel_matches_the_portable_path(counts, lengths, channels, shape, cost):
    torch.manual_seed(0)
    options = {"cost": cost, "band": shape if isinstance(shape, int) else None}
    for name, count, length in zip("xy", counts, lengths, strict=True):
        if count:
            own = torch.randint(1, length + 1, (count,)).tolist() if shape == "ragged" else [length] * count
            options |= {name: ragged(own, channels), f"{name}_lengths": own if shape == "ragged" else None}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairwise, "BLOCK_CELLS", 400 * max(lengths) ** 2)
        values = trajops.pairwise_dtw(**options)
    with trajops.use_backend("torch"):
        torch.testing.assert_close(values, trajops.pairwise_dtw(**options))


def lopsided(x, y):
    return (x[..., :1] - 2 * y[..., :1].mT).square()


@pytest.mark.parametrize("cost", ["sqeuclidean", "cosine", lopsided])
@pytest.mark.parametrize("divergence", [False, True])
def test_omitting_y_changes_no_result(backend, small_chunks, cost, divergence):
    n = [4, 6, 1, 5, 6]
    x, upstream = ragged(n, 2, torch.float64), torch.randn(5, 5, dtype=torch.float64)
    options = {"gamma": 0.4, "cost": cost, "x_lengths": n}
    function = trajops.soft_dtw_divergence if divergence else trajops.soft_dtw
    i, j = torch.cartesian_prod(torch.arange(5), torch.arange(5)).T
    lengths = torch.tensor(n)
    expected = function(x[i], x[j], gamma=0.4, cost=cost, x_lengths=lengths[i], y_lengths=lengths[j]).view(
        5, 5
    )
    for more in ({}, {"y": x, "y_lengths": n}):
        values = trajops.pairwise_dtw(x, divergence=divergence, **options, **more)
        torch.testing.assert_close(values, expected)
        gradients = (torch.autograd.grad(v, x, upstream, retain_graph=True) for v in (values, expected))
        torch.testing.assert_close(*gradients)


def test_derivatives_to_the_second_order(backend):
    x, y = (torch.randn(count, 3, 2, dtype=torch.float64, requires_grad=True) for count in (3, 2))
    for check in (gradcheck, gradgradcheck):
        assert check(lambda x, y: trajops.pairwise_dtw(x, y, gamma=1), (x, y), fast_mode=True)
        assert check(lambda x: trajops.pairwise_dtw(x, gamma=1), (x,), fast_mode=True)


def test_vmap_and_func_grad():
    x = torch.randn(2, 9, 4, 2, requires_grad=True)
    for gamma in (0, 1):
        actual = torch.vmap(
            torch.func.grad(lambda x, gamma=gamma: trajops.pairwise_dtw(x, gamma=gamma).sum())
        )(x)
        expected = torch.autograd.grad(sum(trajops.pairwise_dtw(part, gamma=gamma).sum() for part in x), x)[0]
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("gamma", [0, 1])
def test_nan_and_inf_stay_in_their_row_and_column(backend, gamma):
    x = torch.randn(20, 6, 1)
    x[3, 2], x[7, 0] = math.nan, math.inf
    values, is_nan = trajops.pairwise_dtw(x, gamma=gamma), torch.zeros(20, 20)
    is_nan[7] = is_nan[:, 7] = math.inf
    is_nan[3] = is_nan[:, 3] = math.nan
    torch.testing.assert_close(values.masked_fill(values.isfinite(), 0), is_nan, equal_nan=True)


@pytest.mark.parametrize("gamma", [0, 1])
def test_the_bar_counts_half_the_pairs(capsys, gamma):
    trajops.pairwise_dtw(torch.randn(20, 5, 1), gamma=gamma, progress=True)
    assert "210/210" in capsys.readouterr().err


@pytest.mark.unix
@pytest.mark.parametrize("gamma", [0, 1])
def test_a_signal_stops_a_call_that_would_take_hours(gamma):
    trajops.pairwise_dtw(torch.zeros(16, 4, 1), gamma=gamma)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        x = torch.randn(3000, 2500, 1)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            trajops.pairwise_dtw(x, gamma=gamma)
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_bad_input_is_named():
    x = torch.zeros(3, 4, 1)
    with pytest.raises(ValueError, match="y_lengths must be None"):
        trajops.pairwise_dtw(x, y_lengths=[1, 2, 3])
    with pytest.raises(ValueError, match="x_lengths must be from 1 to 4, got 5 at index 2"):
        trajops.pairwise_dtw(x, x_lengths=[1, 2, 5])
    with pytest.raises(ValueError, match="gamma must be at least 0"):
        trajops.pairwise_dtw(x, gamma=-1)
