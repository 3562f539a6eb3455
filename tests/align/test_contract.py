"""Every body against the oracle."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trajops
from tests.align.batches import TOLERANCE, assert_matches_oracle, assert_near
from tests.oracles import align as oracle

COSTS = ["sqeuclidean", "euclidean", "manhattan", "cosine"]


@pytest.mark.contract
@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize(("gamma", "band"), [(0.7, None), (0.05, 2), (0, 3)])
def test_a_ragged_batch(every_backend, device, cost, gamma, band):
    assert_matches_oracle([9, 1, 14, 5], [12, 6, 3, 1], 3, gamma, band, cost, device=device)


@pytest.mark.parametrize("gamma", [0, 0.3])
def test_float64(every_backend, device, gamma):
    assert_matches_oracle([11, 4], [7, 10], 2, gamma, None, "sqeuclidean", torch.float64, device)


@pytest.mark.contract
@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hundreds_of_channels(backend, cost, dtype):
    assert_matches_oracle([40, 17, 33], [35, 50, 1], 203, 1 if cost == "cosine" else 40, None, cost, dtype)


@pytest.mark.contract
@given(
    lengths=st.lists(st.tuples(st.integers(1, 24), st.integers(1, 24)), min_size=1, max_size=5),
    channels=st.integers(2, 5),
    gamma=st.sampled_from([0, 0.01, 1, 100]),
    band=st.none() | st.integers(0, 6),
    cost=st.sampled_from(COSTS),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_any_batch(backend, lengths, channels, gamma, band, cost, dtype):
    torch.manual_seed(0)
    n, m = map(list, zip(*lengths, strict=True))
    assert_matches_oracle(n, m, channels, gamma, band, cost, dtype)


@pytest.mark.contract
@pytest.mark.parametrize("band", [None, 0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_given_costs_that_are_negative_or_forbidden(every_backend, device, band, dtype):
    n, m = [8, 5, 8, 1], [11, 11, 2, 4]
    costs = torch.randn(4, 8, 11, dtype=dtype).masked_fill(torch.rand(4, 8, 11) < 0.08, math.inf)
    costs[1, 5:], costs[2, :, 2:], costs[2, 3] = math.nan, math.nan, math.inf
    costs = costs.to(device).requires_grad_()
    values = trajops.soft_dtw_from_cost(costs, gamma=0.5, band=band, x_lengths=n, y_lengths=m)
    (gradients,) = torch.autograd.grad(values.sum(), costs)
    assert values[2] == math.inf
    for b in range(4):
        value, alignment = oracle.from_costs(costs[b, : n[b], : m[b]].double().numpy(force=True), 0.5, band)
        assert_near(values[b], value, TOLERANCE[dtype] / 10)
        assert_near(gradients[b], np.pad(alignment, [(0, 8 - n[b]), (0, 11 - m[b])]), TOLERANCE[dtype] / 10)


@settings(max_examples=25)
@given(
    n=st.integers(1, 5), m=st.integers(1, 5), gamma=st.floats(0.05, 20), band=st.none() | st.integers(0, 3)
)
def test_the_value_is_a_sum_over_all_paths(backend, n, m, gamma, band):
    torch.manual_seed(0)
    x, y = torch.randn(1, n, 2, dtype=torch.float64), torch.randn(1, m, 2, dtype=torch.float64)
    paths = [path for path in oracle.all_paths(n, m) if all(oracle.kept(*cell, n, m, band) for cell in path)]
    totals = torch.stack([sum((x[0, i] - y[0, j]).square().sum() for i, j in path) for path in paths])
    visits = torch.zeros(len(paths), n, m, dtype=torch.float64)
    for visited, path in zip(visits, paths, strict=True):
        visited[tuple(zip(*path, strict=True))] = 1
    options = {"gamma": gamma, "band": band}
    torch.testing.assert_close(trajops.soft_dtw(x, y, **options)[0], -gamma * (-totals / gamma).logsumexp(0))
    torch.testing.assert_close(trajops.dtw(x, y, band=band)[0], totals.min())
    expected = torch.einsum("p,pij->ij", (-totals / gamma).softmax(0), visits)
    torch.testing.assert_close(trajops.soft_alignment(x, y, **options)[0], expected)


def test_ties_go_diagonal_up_left(every_backend, device):
    x, y = (
        torch.randint(2, (3, 12, 1), device=device).float(),
        torch.randint(2, (3, 9, 1), device=device).float(),
    )
    for a, b, path in zip(x.cpu(), y.cpu(), trajops.dtw_path(x, y), strict=True):
        assert path.dtype == torch.int64
        assert path.tolist() == np.argwhere(oracle.from_series(a.numpy(), b.numpy(), 0)[1]).tolist()


@pytest.mark.parametrize("cost", ["euclidean", "cosine"])
def test_equal_frames_and_zero_vectors(every_backend, device, cost):
    x = torch.tensor([[[0.0, 0.0], [1.0, 2.0], [3.0, -1.0]]], device=device, requires_grad=True)
    y = torch.tensor([[[0.0, 0.0], [0.0, 0.0], [1.0, 2.0], [1.0, 1.0]]], device=device, requires_grad=True)
    value, _, *expected = oracle.from_series(x[0].numpy(force=True), y[0].numpy(force=True), 1, cost=cost)
    result = trajops.soft_dtw(x, y, cost=cost)
    assert_near(result, [value], 1e-6)
    for gradient, wanted in zip(torch.autograd.grad(result, (x, y)), expected, strict=True):
        assert_near(gradient[0], wanted, 1e-6)


@pytest.mark.slow_in_triton
@pytest.mark.parametrize("function", [trajops.soft_dtw, trajops.soft_dtw_divergence, trajops.dtw])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_and_inf_stay_in_their_pair(every_backend, device, function, poison):
    def run(x):
        values = function(x.requires_grad_(), y, x_lengths=[6, 4, 6])
        return values, *torch.autograd.grad(values.square().sum(), (x, y))

    x, y = torch.randn(3, 6, 2, device=device), torch.randn(3, 5, 2, device=device, requires_grad=True)
    is_nan = x.clone()
    is_nan[1, 2, 0] = poison
    results = values, x_gradient, y_gradient = run(is_nan)
    for result, clean in zip(results, run(x), strict=True):
        assert torch.equal(result[::2], clean[::2])
    assert_near(values[1], poison, 0)
    assert not x_gradient[1, 4:].any()
    for gradient in (x_gradient[1, :4], y_gradient[1]):
        assert gradient.isnan().all() if math.isnan(poison) else not gradient.any()


@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_a_given_nan_counts_only_inside_the_band(every_backend, device, poison):
    costs = torch.ones(2, 5, 5, device=device)
    costs[0, 0, 4] = costs[1, 2, 3] = poison
    values = trajops.soft_dtw_from_cost(costs.requires_grad_(), band=1)
    (gradients,) = torch.autograd.grad(values.sum(), costs)
    assert values.isnan().tolist() == gradients.isnan().any((1, 2)).tolist() == [False, True]


@pytest.mark.slow_in_triton
@pytest.mark.parametrize("gamma", [1e-4, 1e-8, 1e-30, 1e-300])
def test_a_tiny_gamma_gives_dtw(every_backend, device, gamma):
    x, y = torch.randn(2, 12, 3, device=device, requires_grad=True), torch.randn(2, 15, 3, device=device)
    soft, hard = trajops.soft_dtw(x, y, gamma=gamma), trajops.dtw(x, y)
    torch.testing.assert_close(soft, hard)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), x) for value in (soft, hard)))


def test_costs_far_beyond_gamma_stay_finite(backend):
    x, y = torch.full((1, 3, 1), 1e15), torch.zeros(1, 3, 1)
    assert trajops.soft_dtw(x, y, gamma=1e-8).item() == pytest.approx(3e30)
    assert trajops.soft_dtw_from_cost(torch.full((1, 1, 2), 1e37)).item() == pytest.approx(2e37)


def test_empty_and_strided_batches(every_backend, device):
    none = torch.empty(0, 4, 2, device=device, requires_grad=True)
    assert torch.autograd.grad(trajops.soft_dtw_divergence(none, none).sum(), none)[0].shape == (0, 4, 2)
    assert trajops.soft_alignment(none, none).shape == (0, 4, 4)
    assert trajops.dtw_path(none, none) == []
    x, y = (
        torch.randn(2, 12, 3, device=device).permute(2, 1, 0)[:, ::2],
        torch.randn(5, 2, device=device).expand(3, 5, 2),
    )
    lengths = torch.tensor([6, 0, 2, 0, 4], device=device)[::2]
    expected = trajops.soft_dtw(x.contiguous(), y.contiguous(), x_lengths=lengths.contiguous())
    assert torch.equal(trajops.soft_dtw(x, y, x_lengths=lengths), expected)
