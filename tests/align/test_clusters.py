"""`warp`, DBA and k-means."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.align.batches import assert_near, ragged, series
from tests.oracles import align as oracle
from trajops.align.cluster import Averaging, averaged
from trajops.align.sets import as_set


def test_known_values(every_backend, device):
    warped = trajops.warp(series(0, 1, 2, 3, device=device), onto=series(0, 3, device=device))
    assert warped.flatten().tolist() == [0.5, 2.5]
    both, init = (
        [series(0, 2, 10, device=device)[0], series(4, 8, device=device)[0]],
        series(1, 9, device=device),
    )
    assert trajops.barycenter(both, gamma=0, init=init[0], max_iter=1).flatten().tolist() == [2, 9]


@pytest.mark.parametrize("gamma", [0, 0.5])
@pytest.mark.parametrize("band", [None, 1])
def test_warp(gamma, band, backend):
    n, m = [7, 1, 4], [3, 5, 9]
    x, onto = ragged(n, 2, torch.float64), ragged(m, 2, torch.float64)

    def warp(x, onto):
        return trajops.warp(x, onto, gamma=gamma, band=band, x_lengths=n, onto_lengths=m)

    for found, a, b, rows, columns in zip(warp(x, onto), x.detach(), onto.detach(), n, m, strict=True):
        weights = oracle.from_series(a[:rows].numpy(), b[:columns].numpy(), gamma, band)[1]
        assert_near(found[:columns], weights.T @ a[:rows].numpy() / weights.sum(0)[:, None], 1e-10)
        assert not found[columns:].any()
    assert torch.autograd.gradcheck(warp, (x, onto), fast_mode=True)


@pytest.mark.parametrize("gamma", [0, 0.5])
def test_a_nan_stays_in_its_warp(gamma, backend):
    x, onto = torch.randn(2, 2, 4, 1)
    onto[1, 2] = math.nan
    warped = trajops.warp(x := x.clone().requires_grad_(), onto, gamma=gamma, x_lengths=[4, 3])
    assert warped.isnan().sum((1, 2)).tolist() == [0, 4]
    assert torch.autograd.grad(warped.sum(), x)[0].isnan().sum((1, 2)).tolist() == [0, 3]


@pytest.mark.parametrize(("channels", "lengths"), [(1, [1]), (1, [1, 5]), (2, None)])
def test_warp_names_its_own_arguments(channels, lengths):
    with pytest.raises(ValueError, match=r"^onto(_lengths)? must"):
        trajops.warp(torch.ones(2, 4, 1), torch.ones(2, 4, channels), onto_lengths=lengths)


def test_dba_follows_its_definition(backend):
    every, weights = [np.random.default_rng(n).normal(size=(n, 2)) for n in (5, 9, 7)], [1, 2, 0.5]
    centre = init = every[2]
    for _ in range(3):
        paths = [
            weight * oracle.from_series(x, centre, 0, 2)[1] for x, weight in zip(every, weights, strict=True)
        ]
        centre = (
            sum(path.T @ x for path, x in zip(paths, every, strict=True))
            / sum(path.sum(0) for path in paths)[:, None]
        )
    assert_near(
        trajops.barycenter(every, gamma=0, weights=weights, band=2, init=init, max_iter=3), centre, 1e-12
    )


@pytest.mark.contract
@given(
    seed=st.integers(0, 999),
    count=st.integers(1, 40),
    longest=st.integers(1, 30),
    rows=st.integers(1, 30),
    channels=st.integers(1, 3),
    band=st.none() | st.integers(0, 5),
    guess=st.sampled_from([0, 0.5, 1, math.inf]),
    whole=st.booleans(),
)
def test_a_step_of_the_kernel_of_dba_whatever_its_limits(
    seed, count, longest, rows, channels, band, guess, whole
):
    """Whole numbers tie often."""
    pytest.importorskip("numba")
    torch.manual_seed(seed)
    lengths, weights = torch.randint(1, longest + 1, (count,)), torch.randint(3, (2, count)).double()
    x, centres = ragged(lengths.tolist(), channels).detach().double(), torch.randn(2, rows, channels).double()
    x, centres = (part.cumsum(1).round() if whole else part.cumsum(1) for part in (x, centres))
    values, moved = torch.zeros_like(weights), centres.clone()
    for centre, shares, value, target in zip(centres, weights, values, moved, strict=True):
        sums, counts = np.zeros((rows, channels)), np.zeros((rows, 1))
        for index in shares.nonzero()[:, 0]:
            own = x[index, : lengths[index]].numpy()
            value[index], path = oracle.from_costs(np.square(own[:, None] - centre.numpy()).sum(2), 0, band)
            sums += float(shares[index]) * path.T @ own
            counts += float(shares[index]) * path.sum(0)[:, None]
        if shares.any():
            target.copy_(torch.tensor(sums / counts))
    before = guess * (values + (guess == math.inf))
    with trajops.use_backend("numba"):
        found = averaged(
            as_set("x", x, "lengths", lengths), Averaging(centres, weights, before, band, 1, 0.0)
        )
    assert_close((found.centres, found.values), (moved, torch.where(weights > 0, values, before)))


def test_dba_stops_alike_on_every_backend_with_any_threads_and_with_a_bar(threads):
    pytest.importorskip("numba")
    x = [series.double() for series in three_shapes()]
    with trajops.use_backend("torch"):
        expected = trajops.barycenter(x, tol=0.3)
    threads(1)
    alone = trajops.barycenter(x, tol=0.3)
    assert_close(alone, expected)
    assert not alone.allclose(trajops.barycenter(x, tol=1e-9))
    assert trajops.barycenter(x, tol=0.3, progress=True).equal(alone)
    many = torch.randn(100, 50, 2)
    alone = trajops.barycenter(many, max_iter=3)
    threads(3)
    assert trajops.barycenter(many, max_iter=3).equal(alone)


def three_shapes():
    shapes = torch.sin, torch.cos, lambda t: t - 3
    times = [torch.linspace(0, 6, 12 + n % 7)[:, None] for n in range(18)]
    return [shapes[n % 3](t) + 0.05 * torch.randn_like(t) for n, t in enumerate(times)]


@pytest.mark.parametrize("gamma", [0, 0.1])
def test_kmeans_finds_the_shapes_and_its_labels_are_the_nearest(gamma):
    x, state = three_shapes(), torch.get_rng_state()
    centres, labels = trajops.dtw_kmeans(x, 3, gamma=gamma, band=4)
    assert (centres.shape, sorted(labels[:3].tolist())) == ((3, 18, 1), [0, 1, 2])
    assert labels.equal(labels[:3].repeat(6))
    assert_close(trajops.dtw_kmeans(x, 3, gamma=gamma, band=4), (centres, labels), rtol=0, atol=0)
    assert torch.get_rng_state().equal(state)
    for max_iter in (0, 1, 9):
        centres, labels = trajops.dtw_kmeans(x, 7, gamma=gamma, max_iter=max_iter, seed=1)
        assert labels.equal(trajops.pairwise_dtw(x, centres, gamma=gamma, divergence=True).argmin(1))


@pytest.mark.parametrize("gamma", [0, 1, 10])
@pytest.mark.parametrize("k", [3, 18])
def test_no_iteration_raises_the_summed_distance(gamma, k):
    x = [one.double() for one in three_shapes()]
    every = (trajops.dtw_kmeans(x, k, gamma=gamma, max_iter=max_iter)[0] for max_iter in range(4))
    sums = torch.stack(
        [trajops.pairwise_dtw(x, c, gamma=gamma, divergence=True).amin(1).sum() for c in every]
    )
    assert (sums.diff() < 1e-9).all()
    assert sums[-1] < sums[0]


def test_the_centre_of_equal_series_is_that_series():
    x = torch.linspace(0, 6, 40).sin()[None, :, None].repeat(5, 1, 1)
    assert_close(trajops.dtw_kmeans(x, 1, gamma=1.0)[0], x[:1])


def test_an_iteration_is_a_step_of_dba_and_an_empty_cluster_restarts(backend):
    x, init = torch.randn(6, 5, 2), torch.stack([torch.zeros(5, 2), torch.full((5, 2), 99.0)])
    x[4] += 5
    before = init.clone()
    centres, labels = trajops.dtw_kmeans(x, 2, init=init, max_iter=1)
    assert_close(centres, torch.stack([trajops.barycenter(x, gamma=0, init=init[0], max_iter=1), x[4]]))
    assert labels.tolist() == [0, 0, 0, 0, 1, 0]
    assert init.equal(before)


def test_kmeans_of_equal_series_and_its_refusals(capsys):
    x = torch.ones(4, 3, 1)
    assert trajops.dtw_kmeans(x, 3, progress=True)[0].equal(x[:3])
    assert "100%" in capsys.readouterr().err
    with pytest.raises(ValueError, match="k must be at most the number of series in x, 4"):
        trajops.dtw_kmeans(x, 5)
    with pytest.raises(ValueError, match=r"init must be \[2, time, 1\]"):
        trajops.dtw_kmeans(x, 2, init=x)
    with pytest.raises(ValueError, match="x must be finite"):
        trajops.dtw_kmeans(x * math.inf, 2)
