"""Hard DTW in float32 is as exact as in float64, beside an outlier, along a long path and at any scale."""

import pytest
import torch
from torch.testing import assert_close

import trajops
from tests.align.batches import assert_near
from tests.oracles import align as oracle


def sines(length, count=1):
    steps, phases = torch.linspace(0, 12, length), torch.rand(2, count, 1)
    return (steps + phases[0]).sin()[..., None], (steps * 1.1 + phases[1]).sin()[..., None]


@pytest.mark.slow
@pytest.mark.parametrize("function", [trajops.dtw, trajops.pairwise_dtw])
def test_an_outlier_does_not_move_the_gradient_off_the_best_path(function, backend):
    x, y = sines(200)
    x[0, 0] = 1000
    value, _, x_gradient, _ = oracle.from_series(x[0].numpy(), y[0].numpy(), 0, None, "sqeuclidean")
    found = function(x.requires_grad_(), y).sum()
    assert_near(found, value, 1e-6)
    assert_near(torch.autograd.grad(found, x)[0][0], x_gradient, 1e-6)


def test_the_sum_of_a_long_path_does_not_drift():
    pytest.importorskip("numba")  # The portable path takes minutes.
    x = torch.zeros(1, 3_000_000, 1)
    assert trajops.dtw(x, x + 0.3, band=2).item() == pytest.approx(270_000, rel=2e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "band"), [(256, None), (4000, 2), (200_000, 2)])
def test_all_pairs_do_not_drift(length, band):
    pytest.importorskip("numba")
    levels = torch.linspace(0.1, 1, 9)
    found = trajops.pairwise_dtw(
        torch.zeros(9, length, 1), levels.view(9, 1, 1).repeat(1, length, 1), band=band
    )
    assert_close(found.double(), (length * levels.double() ** 2).expand(9, 9), rtol=1e-6, atol=0)


def test_all_pairs_with_outliers_match_float64(backend):
    x, y = sines(150, count=10)
    x[::2, 0], y[::3, 70] = 1000, -300
    expected = trajops.dtw(x.repeat_interleave(10, 0).double(), y.repeat(10, 1, 1).double()).view(10, 10)
    assert_close(trajops.pairwise_dtw(x, y).double(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale", [1e-15, 1e20, 1e30])
@pytest.mark.parametrize("function", [trajops.dtw, trajops.pairwise_dtw])
def test_euclidean_distances_at_extreme_scales(function, scale, backend):
    x, y = torch.randn(2, 9, 12, 3)
    found = function(x * scale, y * scale, cost="euclidean")
    assert_close(found.double() / scale, function(x, y, cost="euclidean").double(), rtol=1e-5, atol=0)
