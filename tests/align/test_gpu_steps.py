"""Step patterns, penalties and open ends in the GPU kernel, across tiles of 4 x 4, and its builds."""

import math

import numpy as np
import pytest
import torch

import trajops
from tests.align.batches import TOLERANCE, assert_near, ragged
from tests.gpu_build import build
from tests.gpu_ops import DeviceOps
from tests.gpu_watch import watched
from tests.oracles import align as oracle

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BEGIN, END = {"open_begin": True}, {"open_end": True}


def each(*cases):
    """Options, and the lengths of x and of y."""
    names = ["-".join(f"{name}={value}" for name, value in options.items()) for options, *_ in cases]
    return pytest.mark.parametrize(("options", "n", "m"), cases, ids=names)


@pytest.fixture
def kernel(tiles):
    with trajops.use_backend("triton"), watched():
        yield


def padded(matrix, like):
    return np.pad(matrix, [(0, whole - part) for whole, part in zip(like.shape, matrix.shape, strict=True)])


def whole_costs(n, m):
    """They tie often."""
    costs = torch.full((len(n), max(n), max(m)), math.nan)
    for matrix, rows, columns in zip(costs, n, m, strict=True):
        matrix[:rows, :columns] = torch.randint(-1, 2, (rows, columns))
    return costs.to(DEVICE)


def expected_of(costs, n, m, gamma, options):
    for matrix, rows, columns in zip(costs.double().numpy(force=True), n, m, strict=True):
        value, alignment, gradient = oracle.with_steps(matrix[:rows, :columns], gamma, **options)
        yield value, padded(alignment, matrix), padded(gradient, matrix)


@pytest.mark.slow
@each(
    ({"penalty": 1, **BEGIN, **END}, [6, 1], [10, 5]),
    ({"steps": "symmetric2", "penalty": 1, "band": 1}, [9], [11]),
    ({"steps": "symmetric2", **BEGIN}, [5, 2], [9, 4]),
    ({"steps": "asymmetric", "band": 1}, [10, 5], [14, 9]),
    ({"steps": "asymmetric", "penalty": 1, **BEGIN, **END}, [9, 4, 1], [10, 5, 6]),
    ({"steps": "monotonic", "penalty": 1, "band": 2}, [9, 5], [14, 5]),
    ({"steps": "monotonic", **BEGIN, **END}, [5, 4, 1], [13, 8, 6]),
)
def test_best_paths_and_their_ties(kernel, options, n, m):
    costs = whole_costs(n, m)
    paths = trajops.dtw_path_from_cost(costs, x_lengths=n, y_lengths=m, **options)
    for path, (_, alignment, _) in zip(paths, expected_of(costs, n, m, 0, options), strict=True):
        assert path.tolist() == np.argwhere(alignment).tolist()


@pytest.mark.parametrize("gamma", [0, 2])
@each(
    ({"steps": "symmetric2", "penalty": 0.5, **END}, [6, 4], [9, 3]),
    ({"steps": "asymmetric", "penalty": 0.5}, [9, 2], [13, 6]),  # The second pair has no path.
    ({"steps": "monotonic", "penalty": 0.5, **END}, [6, 5], [10, 3]),  # Nor here.
)
def test_values_and_gradients_of_given_costs(kernel, options, n, m, gamma):
    costs = whole_costs(n, m)
    costs[0, 2, 3] = math.inf
    function, soft = (trajops.soft_dtw_from_cost, {"gamma": gamma}) if gamma else (trajops.dtw_from_cost, {})
    values = function(costs.requires_grad_(), x_lengths=n, y_lengths=m, **options, **soft)
    expected, _, gradients = zip(*expected_of(costs, n, m, gamma, options), strict=True)
    assert_near(values, expected, 1e-5)
    assert_near(torch.autograd.grad(values.sum(), costs)[0], gradients, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cost", "dtype"),
    [
        ({"penalty": 0.5, "band": 2}, "manhattan", torch.float64),
        ({"steps": "symmetric2", **BEGIN, **END}, "sqeuclidean", torch.float32),
        ({"steps": "asymmetric", "penalty": 0.5, **BEGIN}, "euclidean", torch.float64),
        ({"steps": "monotonic", "band": 1}, "sqeuclidean", torch.float32),
    ],
)
def test_values_gradients_and_alignments_of_series(kernel, options, cost, dtype):
    n, m, tolerance = [5, 2], [7, 3], TOLERANCE[dtype]
    x, y = ragged(n, 2, dtype, DEVICE), ragged(m, 2, dtype, DEVICE)
    arguments = {"gamma": 2, "cost": cost, "x_lengths": n, "y_lengths": m, **options}
    values, alignments = trajops.soft_dtw(x, y, **arguments), trajops.soft_alignment(x, y, **arguments)
    x_gradients, y_gradients = torch.autograd.grad(values.sum(), (x, y))
    for b, (rows, columns) in enumerate(zip(n, m, strict=True)):
        first, second = x[b, :rows].double().numpy(force=True), y[b, :columns].double().numpy(force=True)
        value, alignment, weights = oracle.with_steps(oracle.cost_matrix(first, second, cost), 2, **options)
        slopes = np.array([[oracle.cost_and_slopes(u, v, cost)[1] for v in second] for u in first])
        terms = weights[..., None] * slopes
        assert_near(values[b], value, tolerance / 10)
        assert_near(alignments[b], padded(alignment, alignments[b]), tolerance)
        assert_near(x_gradients[b], padded(terms.sum(1), x[b]), tolerance)
        assert_near(y_gradients[b], padded(-terms.sum(0), y[b]), tolerance)


@each(
    ({"penalty": 0.5, **BEGIN, **END}, [5], [17]),
    ({"steps": "asymmetric", **END}, [14, 3], [15, 9]),
    ({"steps": "monotonic", "band": 0}, [13], [22]),
)
def test_values_alone_with_more_diagonals_of_tiles_than_are_kept(kernel, options, n, m):
    costs = whole_costs(n, m)
    values = trajops.soft_dtw_from_cost(costs, x_lengths=n, y_lengths=m, **options)
    assert_near(values, [value for value, *_ in expected_of(costs, n, m, 1, options)], 1e-5)


@pytest.mark.parametrize("ends", [{}, BEGIN | END], ids=["pinned", "open"])
@pytest.mark.parametrize("steps", list(oracle.MOVES))
def test_no_wait_for_the_host_and_no_more_torch_ops_for_longer_series(bodies_on_meta, steps, ends):
    def ops(length):
        x = torch.empty(3, length, 2, device="meta", requires_grad=True)
        options = {"steps": steps, "penalty": 1, "y_lengths": x.new_empty(3, dtype=torch.int64), **ends}
        with trajops.use_backend("triton"), DeviceOps() as seen:
            for function in trajops.soft_dtw, trajops.dtw:
                function(x, x, **options).sum().backward()
            trajops.soft_alignment(x, x, **options)
        return seen.names

    assert ops(2) == ops(200)


def launches():
    for batch, rows, columns, number in (32, 128, 128, 0.5), (1, 1, 65, 1):
        x, y = (
            torch.empty(batch, length, 64, device="meta", requires_grad=True) for length in (rows, columns)
        )
        with trajops.use_backend("triton"):
            trajops.soft_dtw(x, y, steps="symmetric2", penalty=number, open_begin=batch > 1, **END)
            trajops.soft_dtw(x, y, steps="asymmetric", gamma=number, cost="euclidean", **END)
            trajops.dtw_from_cost(x @ y.mT, steps="monotonic", penalty=number, band=batch)


@pytest.mark.slow
def test_a_launch_for_each_diagonal_of_tiles_that_no_number_recompiles_and_none_spills():
    forward_and_backward = [(variant.launches, variant.spilled_bytes) for variant in build(launches)]
    assert forward_and_backward == [(3 + 2, 0)] * 4 + [(2 + 1, 0), (3 + 2, 0)]
