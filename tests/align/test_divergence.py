"""When the divergence is negative, and when it must not be."""

import pytest
import torch
from torch.testing import assert_close

import trajops
from tests.align.batches import assert_near
from tests.oracles import align as oracle


@pytest.mark.parametrize(("dtype", "noise"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
@pytest.mark.parametrize("gamma", [0.01, 1, 100])
@pytest.mark.parametrize("cost", ["sqeuclidean", "cosine"])
def test_near_copies_are_not_negative(dtype, noise, gamma, cost, backend):
    x = torch.randn(40, 2, dtype=dtype).cumsum(0) + noise * torch.randn(12, 40, 2, dtype=dtype)
    options = {"gamma": gamma, "cost": cost}
    assert trajops.soft_dtw_divergence(x, x.roll(1, 0), **options).min() >= 0
    every = trajops.pairwise_dtw(x, divergence=True, **options)
    assert every.min() == every.diagonal().max() == 0
    assert trajops.pairwise_dtw(x, x[:5], divergence=True, **options).min() >= 0


def test_a_value_that_was_raised_to_0_keeps_its_gradient(backend):
    y = torch.randn(60, 30, 1)
    x = (y + 1e-8 * torch.randn_like(y)).double().requires_grad_()
    y = y.double() + 9e-9
    plain = (
        trajops.soft_dtw(x, y, gamma=9)
        - (trajops.soft_dtw(x, x, gamma=9) + trajops.soft_dtw(y, y, gamma=9)) / 2
    )
    found = trajops.soft_dtw_divergence(x, y, gamma=9)
    assert plain.min() < found.min() == 0
    gradient, expected = (torch.autograd.grad(values.sum(), x)[0] for values in (found, plain))
    assert_close(gradient, expected, rtol=1e-4, atol=1e-14)
    assert gradient.abs().amax((1, 2)).min() > 1e-10


def test_what_a_band_makes_negative_stays(backend):
    x, y = torch.zeros(1, 5, 1), torch.zeros(1, 9, 1)
    across, x_own, y_own = (oracle.from_series(a[0], b[0], 1, 0)[0] for a, b in ((x, y), (x, x), (y, y)))
    expected = across - (x_own + y_own) / 2
    assert expected < -1e-2
    assert_near(trajops.soft_dtw_divergence(x, y, band=0), expected, 1e-5)
    assert_near(trajops.pairwise_dtw(x, y, gamma=1, divergence=True, band=0), expected, 1e-5)


def test_asymmetric_steps_are_refused():
    x = torch.zeros(1, 2, 1)
    for call in (
        lambda **options: trajops.soft_dtw_divergence(x, x, **options),
        lambda **options: trajops.pairwise_dtw(x, gamma=1, divergence=True, **options),
        lambda **options: trajops.SoftDTWLoss(divergence=True, **options),
    ):
        with pytest.raises(ValueError, match="steps must not be 'asymmetric' for a divergence"):
            call(steps="asymmetric")
