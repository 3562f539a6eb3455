"""Step patterns, penalties and open ends."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.align.batches import TOLERANCE, assert_near, ragged, series
from tests.oracles import align as oracle

ENDS = [{}, {"open_begin": True}, {"open_end": True}, {"open_begin": True, "open_end": True}, {"band": 1}]
TINY = [(1, 1), (1, 4), (3, 1), (3, 4), (4, 3), (2, 5), (4, 4)]
combinations = pytest.mark.parametrize(
    ("steps", "penalty", "ends"), list(itertools.product(oracle.MOVES, [0, 0.5], ENDS))
)


def over_all_paths(costs, gamma, steps, penalty, ends):
    """The value, the alignment and the best path, in ops that autograd follows."""
    paths = oracle.paths_under(*costs.shape, steps, **ends)
    if not paths:
        return math.inf + 0 * costs.sum(), 0 * costs, None
    counts, others = zip(*(oracle.counts_of(path, costs.shape, steps) for path in paths), strict=True)
    counts = torch.tensor(np.array(counts))
    totals = (counts * costs).sum((1, 2)) + penalty * torch.tensor(others)
    best = int(totals.argmin())
    if not gamma:
        return totals[best], None, paths[best]
    chances = torch.softmax(-totals / gamma, 0)
    return -gamma * torch.logsumexp(-totals / gamma, 0), (chances[:, None, None] * (counts > 0)).sum(0), None


@combinations
def test_soft_values_and_derivatives_are_those_of_a_sum_over_all_paths(steps, penalty, ends, backend):
    n, m = map(list, zip(*TINY, strict=True))
    x, y = ragged(n, 2, torch.float64), ragged(m, 2, torch.float64)
    options = {"steps": steps, "penalty": penalty, "x_lengths": n, "y_lengths": m, **ends}
    weights, tensor_gamma = torch.randn(len(n), 4, 5).double(), torch.tensor(0.7).double().requires_grad_()

    def expected(gamma):
        values, alignments = [], torch.zeros_like(weights)
        for b, (rows, columns) in enumerate(TINY):
            costs = (x[b, :rows, None] - y[b, :columns]).square().sum(2)
            value, alignments[b, :rows, :columns], _ = over_all_paths(costs, gamma, steps, penalty, ends)
            values.append(value)
        return torch.stack(values), alignments

    def with_derivatives(inputs, values, alignments):
        first = torch.autograd.grad(values, inputs, torch.ones_like(values), create_graph=True)
        second = torch.autograd.grad(sum(part.square().sum() for part in first), inputs, retain_graph=True)
        return values, alignments, first, second, torch.autograd.grad(alignments, inputs, weights)

    for gamma, inputs in ((0.7, (x, y)), (tensor_gamma, (x, y, tensor_gamma))):
        found = (f(x, y, gamma=gamma, **options) for f in (trajops.soft_dtw, trajops.soft_alignment))
        assert_close(with_derivatives(inputs, *found), with_derivatives(inputs, *expected(gamma)))


@combinations
def test_the_best_of_all_paths_and_its_ties(steps, penalty, ends, backend):
    for shape in TINY:
        costs = torch.randint(-1, 2, (12, *shape)).double().requires_grad_()
        options = {"steps": steps, "penalty": penalty, **ends}
        values, _, paths = zip(*(over_all_paths(c, 0, steps, penalty, ends) for c in costs), strict=True)
        found, values = trajops.dtw_from_cost(costs, **options), torch.stack(values)
        assert_close(found, values)
        assert_close(*(torch.autograd.grad(v, costs, torch.ones_like(v)) for v in (found, values)))
        if paths[0] is None:
            with pytest.raises(ValueError, match="pair 0 has no path"):
                trajops.dtw_path_from_cost(costs, **options)
        else:
            best = trajops.dtw_path_from_cost(costs, **options)
            assert [list(map(tuple, path.tolist())) for path in best] == list(paths)


OPTIONS = st.builds(
    lambda steps, penalty, ends: {"steps": steps, "penalty": penalty, **ends},
    st.sampled_from(list(oracle.MOVES)),
    st.sampled_from([0, 0.25, 3]),
    st.sampled_from([*ENDS, {"band": 0}, {"band": 5}, {"band": 20}]),
)
LENGTHS = st.lists(
    st.tuples(st.integers(1, 50), st.integers(1, 40) | st.integers(110, 280)), min_size=1, max_size=3
)
DTYPES = st.sampled_from([torch.float32, torch.float64])


@pytest.mark.contract
@given(lengths=LENGTHS, options=OPTIONS, gamma=st.sampled_from([0, 0.02, 3]), dtype=DTYPES)
def test_given_costs_of_many_strips_and_chunks(lengths, options, gamma, dtype):
    torch.manual_seed(0)
    n, m = map(list, zip(*lengths, strict=True))
    costs = torch.full((len(n), max(n), max(m)), math.nan, dtype=dtype)
    for matrix, (rows, columns) in zip(costs, lengths, strict=True):
        matrix[:rows, :columns].normal_().masked_fill_(torch.rand(rows, columns) < 0.01, math.inf)
    function, soft = (trajops.soft_dtw_from_cost, {"gamma": gamma}) if gamma else (trajops.dtw_from_cost, {})
    values = function(costs.requires_grad_(), x_lengths=n, y_lengths=m, **options, **soft)
    assert_close(function(costs.detach(), x_lengths=n, y_lengths=m, **options, **soft), values)
    (gradients,) = torch.autograd.grad(values.sum(), costs)
    for b, (rows, columns) in enumerate(lengths):
        matrix = costs[b, :rows, :columns].double().numpy(force=True)
        value, _, gradient = oracle.with_steps(matrix, gamma, **options)
        assert_near(values[b], value, TOLERANCE[dtype] / 10)
        assert_near(
            gradients[b], np.pad(gradient, [(0, max(n) - rows), (0, max(m) - columns)]), TOLERANCE[dtype]
        )


@pytest.mark.slow
@pytest.mark.contract
@given(
    lengths=LENGTHS,
    options=OPTIONS,
    gamma=st.sampled_from([0, 0.1, 3]),
    cost=st.sampled_from(["sqeuclidean", "euclidean", "manhattan", "cosine"]),
    channels=st.integers(2, 5),
    dtype=DTYPES,
)
def test_the_kernels_agree_with_the_portable_path_on_series(lengths, options, gamma, cost, channels, dtype):
    pytest.importorskip("numba")
    torch.manual_seed(0)
    n, m = map(list, zip(*lengths, strict=True))
    x, y = ragged(n, channels, dtype), ragged(m, channels, dtype)
    options = options | {"x_lengths": n, "y_lengths": m, "cost": cost} | ({"gamma": gamma} if gamma else {})

    def results(backend):
        with trajops.use_backend(backend):
            values = (trajops.soft_dtw if gamma else trajops.dtw)(x, y, **options)
            alignment = trajops.soft_alignment(x, y, **options) if gamma else None
        return values, alignment, torch.autograd.grad(values.sum(), (x, y))

    assert_close(results("numba"), results("torch"), rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.parametrize("options", [{}, {"steps": "asymmetric", "open_begin": True}, {"band": 400}])
def test_threads_that_share_a_pair_change_no_bit(threads, options):
    x, y = torch.randn(1, 900, 2), torch.randn(1, 1500, 2)
    threads(1)
    alone = trajops.dtw_path(x, y, **options)
    threads(3)
    for _ in range(20):
        assert_close(trajops.dtw_path(x, y, **options), alone, rtol=0, atol=0)


def test_known_values(every_backend, device):
    costs = torch.tensor([[[1.0, 5], [5, 2]]], device=device, requires_grad=True)
    value = trajops.dtw_from_cost(costs, steps="symmetric2")
    assert value.tolist() == [5]
    assert torch.autograd.grad(value, costs)[0].tolist() == [[[1, 0], [0, 2]]]

    both = [series(0, 3, device=device)[0], series(0, 1, 2, 4, device=device)[0]]
    assert trajops.pairwise_dtw(both, steps="asymmetric").tolist() == [[0, math.inf], [3, 0]]
    assert trajops.dtw(series(0, 2, device=device), series(0, 1, 1, 2, device=device), penalty=0.5) == 3

    gamma = torch.ones((), device=device, requires_grad=True)
    value = trajops.soft_dtw_from_cost(costs.new_zeros(1, 1, 3), gamma=gamma, open_begin=True, open_end=True)
    assert value.item() == pytest.approx(-math.log(6))
    assert torch.autograd.grad(value, gamma)[0].item() == pytest.approx(-math.log(6))


@pytest.mark.slow
def test_the_values_of_dtw_python_and_ddtw(backend):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((1, 1000, 12)), random.standard_normal((1, 1200, 12))
    for options, expected in (
        ({}, 5121.555698),
        ({"steps": "symmetric2"}, 8123.638425),
        ({"steps": "asymmetric"}, 3846.724676),
        ({"steps": "asymmetric", "open_begin": True, "open_end": True}, 3649.866117),
    ):
        assert trajops.dtw(a, b, cost="euclidean", **options).item() == pytest.approx(expected, abs=1e-6)
    value = trajops.soft_dtw(a[:, :40], b[:, :50], cost="manhattan", gamma=0.05, penalty=3)
    assert value.item() == pytest.approx(637.4278, abs=1e-4)


@pytest.mark.parametrize("gamma", [0, 0.5, torch.tensor(0.5)])
@pytest.mark.parametrize("options", [{"steps": "symmetric2", "penalty": 1}, {"steps": "monotonic"}, ENDS[3]])
def test_all_pairs(options, gamma, backend):
    n = [3, 9, 5, 7, 9, 1, 4, 8, 6]
    x = ragged(n, 2, torch.float64)
    i, j = torch.cartesian_prod(torch.arange(9), torch.arange(9)).T
    lengths = {"x_lengths": torch.tensor(n)[i], "y_lengths": torch.tensor(n)[j]}
    function, soft = (trajops.soft_dtw, {"gamma": gamma}) if gamma else (trajops.dtw, {})
    expected = function(x[i], x[j], **lengths, **options, **soft).view(9, 9)
    found, upstream = trajops.pairwise_dtw(x, x_lengths=n, gamma=gamma, **options), torch.rand_like(expected)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(values, x, upstream) for values in (found, expected)))


@pytest.mark.parametrize("function", [trajops.soft_dtw, trajops.dtw])
@pytest.mark.parametrize("steps", list(oracle.MOVES))
def test_a_nan_spoils_its_own_pair_even_where_no_path_goes(function, steps, backend):
    x, y = torch.randn(3, 20, 2), torch.randn(3, 30, 2)
    options = {"steps": steps, "open_begin": True, "open_end": True}
    clean = function(x.requires_grad_(), y, **options)
    y[1, 29, 1] = math.nan
    values = function(x, y, **options)
    (gradient,) = torch.autograd.grad(values.sum(), x)
    assert values.isnan().tolist() == gradient.isnan().all((1, 2)).tolist() == [False, True, False]
    assert_close(values[::2], clean[::2], rtol=0, atol=0)


@pytest.mark.parametrize("function", [trajops.soft_dtw, trajops.dtw])
@pytest.mark.parametrize("cost", ["sqeuclidean", "euclidean", "manhattan"])
def test_a_path_passes_over_an_infinite_frame(function, cost, backend):
    x, y = series(0, 1), series(0, math.inf, 3)
    value = function(x, y, steps="asymmetric", cost=cost)
    slope = 4 if cost == "sqeuclidean" else 1
    assert [part.flatten().tolist() for part in torch.autograd.grad(value, (x, y))] == [
        [0, -slope],
        [0, 0, slope],
    ]


def test_the_loss_takes_them():
    x, y, options = torch.randn(2, 5, 2), torch.randn(2, 7, 2), {"steps": "symmetric2", "penalty": 0.5}
    loss = trajops.SoftDTWLoss(divergence=True, reduction="none", **options)
    own = trajops.soft_dtw(x, x, **options) + trajops.soft_dtw(y, y, **options)
    assert_close(loss(x, y), trajops.soft_dtw(x, y, **options) - own / 2)
    assert repr(loss).endswith("steps='symmetric2', penalty=0.5)")


def test_a_loss_pickled_without_them():
    loss, x = trajops.SoftDTWLoss(), torch.randn(2, 5, 2)
    del loss.steps, loss.penalty, loss.open_begin, loss.open_end
    assert_close(pickle.loads(pickle.dumps(loss))(x, -x), trajops.soft_dtw(x, -x).mean())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: trajops.dtw(x, x, steps="symmetricP1"), "steps must be one of 'symmetric1'"),
        (lambda x: trajops.dtw(x, x, penalty=-1), "penalty must be at least 0"),
        (lambda x: trajops.dtw(x, x, penalty=math.inf), "penalty must be finite"),
        (lambda x: trajops.dtw_path(x, x, band=2, open_end=True), "band must be None with open"),
        (lambda x: trajops.soft_dtw_divergence(x, x, open_begin=True), "must be False for a divergence"),
        (lambda x: trajops.pairwise_dtw(x, divergence=True, open_end=True), "must be False for a divergence"),
        (lambda x: trajops.SoftDTWLoss(divergence=True, open_end=True), "must be False for a divergence"),
        (
            lambda x: trajops.soft_dtw(x, x, gamma=x.sum(), penalty=1, x_lengths=[4]),
            "x_lengths must be from 1",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(1, 3, 1))
