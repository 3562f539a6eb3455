"""sdtw-cuda-torch is not on PyPI, so its drop-in is held to the oracle."""

import math

import numpy as np
import pytest
import torch

from tests.align.batches import TOLERANCE, assert_near, series
from tests.oracles import align as oracle
from trajops.interop.softdtw_cuda import SoftDTW, softdtw, softdtw_barycenter, softdtw_barycenter_cpu


def expected(x, y, gamma, bandwidth):
    """The value and its gradients, with every cell forbidden where |i - j| > bandwidth."""
    differences = x.double().numpy(force=True)[:, None] - y.double().numpy(force=True)
    costs = np.square(differences).sum(2)
    if bandwidth is not None and bandwidth > 0:
        costs[np.abs(np.subtract.outer(np.arange(len(x)), np.arange(len(y)))) > bandwidth] = math.inf
    value, alignment = oracle.from_costs(costs, gamma)
    pulls = 2 * alignment[..., None] * differences
    return value, pulls.sum(1), -pulls.sum(0)


def assert_as_defined(n, m, gamma, bandwidth, dtype=torch.float32, device="cpu"):
    x, y = (torch.randn(2, length, 3, dtype=dtype, device=device, requires_grad=True) for length in (n, m))
    values = SoftDTW(gamma=gamma, bandwidth=bandwidth)(x, y)
    assert values.shape == (2,)
    results = values, *torch.autograd.grad(values.sum(), (x, y))
    for b in range(2):
        for result, wanted in zip(results, expected(x[b], y[b], gamma, bandwidth), strict=True):
            assert_near(result[b], wanted, TOLERANCE[dtype])


@pytest.mark.parametrize("bandwidth", [None, -1, 0, 0.5, 2, 3.9, 4, 30, math.inf])
@pytest.mark.parametrize(("n", "m"), [(9, 9), (12, 8), (7, 9), (1, 3)])
def test_bandwidth_keeps_its_meaning(backend, n, m, bandwidth):
    assert_as_defined(n, m, 0.5, bandwidth)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gamma", [1e-6, 1000])
def test_unequal_lengths_in_a_band_at_any_gamma(backend, gamma, dtype):
    assert_as_defined(70, 83, gamma, 15, dtype)


def test_unequal_lengths_in_a_band_on_every_backend(every_backend, device):
    assert_as_defined(6, 4, 1, 2, device=device)


def test_second_derivatives_with_unequal_lengths_in_a_band(backend):
    x, y = (torch.randn(1, length, 2, dtype=torch.float64, requires_grad=True) for length in (5, 3))
    assert torch.autograd.gradgradcheck(SoftDTW(bandwidth=2), (x, y))


@pytest.mark.parametrize("bandwidth", [None, 1, 3])
@pytest.mark.parametrize("m", [8, 6])
def test_normalize_is_the_divergence(m, bandwidth):
    x, y = torch.randn(8, 2), torch.randn(m, 2)
    across, x_own, y_own = (expected(a, b, 2, bandwidth)[0] for a, b in ((x, y), (x, x), (y, y)))
    for fused in (None, False, True):
        value = softdtw(x, y, gamma=2, bandwidth=bandwidth, normalize=True, dist="SqEuclidean", fused=fused)
        assert value.shape == (1,)
        assert_near(value[0], across - (x_own + y_own) / 2, 1e-5)


def test_half_types_and_values_far_from_the_origin():
    assert softdtw(series(10000), series(10001)).item() == pytest.approx(1)
    x, y = series(0, 300, dtype=torch.float16), series(0, 0, 0, dtype=torch.float16)
    assert softdtw(x, y, bandwidth=1).item() == pytest.approx(90000)


@pytest.mark.parametrize(
    ("shapes", "options", "fault"),
    [
        (((4, 2), (4, 2)), {"gamma": 0}, "gamma must be positive"),
        (((4, 2), (4, 2)), {"bandwidth": math.nan}, "bandwidth must be a number"),
        (((4, 2), (4, 2)), {"dist": "cosine"}, "dist must be one of"),
        (((4,), (4, 2)), {"bandwidth": 2}, "x must be"),
        (((0, 2), (1, 2)), {"bandwidth": 2}, "x must"),
        (((4, 2), (5, 3)), {"bandwidth": 2}, "as many channels"),
        (((2, 4, 2), (4, 2)), {}, "as many series"),
    ],
)
def test_bad_input(shapes, options, fault):
    with pytest.raises(ValueError, match=fault):
        SoftDTW(**options)(*map(torch.zeros, shapes))


def bumps():
    return torch.exp(-(((torch.arange(30) - torch.tensor([8, 12, 17, 22])[:, None]) / 3) ** 2))[..., None]


def test_the_barycenter_is_a_minimum_of_the_weighted_sum():
    x, weights = bumps(), torch.tensor([1.0, 2, 3, 0])
    centre = softdtw_barycenter(x, gamma=0.1, weights=weights, lr=0.01, device="cpu", early_stopping=False)
    assert centre.shape == (30, 1)
    values, gradients, _ = zip(*(expected(centre, one, 0.1, None) for one in x), strict=True)
    mean = (weights[:, None, None] * x).sum(0) / weights.sum()
    assert np.dot(weights.tolist(), values) < np.dot(
        weights.tolist(), [expected(mean, one, 0.1, None)[0] for one in x]
    )
    assert_near(torch.zeros(30, 1), np.average(gradients, 0, weights.tolist()), 5e-3)


def test_the_barycenter_follows_the_scale_and_its_start():
    x = bumps().double()
    small, large = (softdtw_barycenter(x * c, gamma=0.1 * c * c, init=x[0, ::2] * c) for c in (1, 100))
    assert small.shape == (15, 1)
    torch.testing.assert_close(large / 100, small, rtol=0, atol=1e-3)


def test_the_barycenter_on_the_cpu_takes_the_same_options():
    options = {"gamma": 0.1, "max_iter": 5, "init": bumps()[0, ::3], "lr": 0.5}
    assert softdtw_barycenter_cpu(bumps(), **options).equal(softdtw_barycenter(bumps(), **options))
