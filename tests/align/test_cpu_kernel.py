"""The CPU kernel in every layout, and at lengths where rounding could pile up."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trajops
from tests.align.batches import TOLERANCE, assert_matches_oracle, assert_near, ragged
from tests.oracles import align as oracle

pytest.importorskip("numba")
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.threads import threads_for
from trajops.align.cpu import body as cpu_body
from trajops.align.cpu.groups import plan as groups_plan
from trajops.align.cpu.groups.layout import Geometry
from trajops.align.cpu.job import GRADIENT


def force_layout(patch, depth, rows, tile_passes, in_panels, keep, shared):
    """Small groups fit the scratch, and the others allocate their own."""
    geometry = Geometry(depth, rows, tile_passes, in_panels, keep)
    patch.setattr(groups_plan, "_choose_layout", lambda *_: (geometry, shared, 1e5, 1 << 16))
    patch.setattr(cpu_body, "plan_full", groups_plan.plan_full.__wrapped__)


LENGTHS = st.lists(st.tuples(st.integers(1, 45), st.integers(1, 45)), min_size=1, max_size=4)
BANDS = st.none() | st.integers(0, 9)


@st.composite
def layouts(draw):
    """`force_layout`'s depth, rows and passes."""
    depth = draw(st.sampled_from([depth for depth in (1, 2, 4, 8) if depth <= VECTOR_BYTES // 8]))
    rows, longer = draw(st.integers(1, 6) | st.integers(7, 32)), draw(st.integers(0, 3) | st.integers(4, 20))
    return depth, rows, max(depth - 1, 1) + longer


@pytest.mark.contract
@pytest.mark.parametrize("in_panels", [False, True])
@given(
    lengths=LENGTHS,
    layout=layouts(),
    channels=st.integers(1, 35),
    keep=st.booleans(),
    shared=st.booleans(),
    gamma=st.sampled_from([0, 0.02, 3]),
    band=BANDS,
    cost=st.sampled_from(["sqeuclidean", "euclidean", "manhattan"]),
)
def test_any_layout_matches_the_oracle(lengths, layout, channels, in_panels, keep, shared, gamma, band, cost):
    torch.manual_seed(0)
    n, m = map(list, zip(*lengths, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        force_layout(patch, *layout, in_panels, keep, shared)
        assert_matches_oracle(n, m, channels, gamma * channels, band, cost)


@pytest.mark.contract
@given(
    lengths=LENGTHS,
    layout=layouts(),
    keep=st.booleans(),
    shared=st.booleans(),
    band=BANDS,
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_given_costs_in_any_layout(lengths, layout, keep, shared, band, dtype):
    torch.manual_seed(0)
    n, m = map(list, zip(*lengths, strict=True))
    costs = torch.full((len(n), max(n), max(m)), -math.inf, dtype=dtype)
    for matrix, (rows, columns) in zip(costs, lengths, strict=True):
        matrix[:rows, :columns].normal_()
    with pytest.MonkeyPatch.context() as patch:
        force_layout(patch, *layout, False, keep, shared)
        values = trajops.soft_dtw_from_cost(costs.requires_grad_(), band=band, x_lengths=n, y_lengths=m)
    (gradients,) = torch.autograd.grad(values.sum(), costs)
    for b, (rows, columns) in enumerate(lengths):
        value, alignment = oracle.from_costs(costs[b, :rows, :columns].double().numpy(force=True), 1, band)
        assert_near(values[b], value, TOLERANCE[dtype] / 10)
        padding = [(0, max(n) - rows), (0, max(m) - columns)]
        assert_near(gradients[b], np.pad(alignment, padding), TOLERANCE[dtype] / 10)


@pytest.mark.parametrize("in_panels", [False, True])
@pytest.mark.parametrize("cost", ["sqeuclidean", "euclidean", "manhattan"])
@pytest.mark.parametrize("function", [trajops.soft_dtw, trajops.dtw])
def test_a_nan_in_any_frame_spoils_its_pair_alone(monkeypatch, function, cost, in_panels):
    force_layout(monkeypatch, 2, 3, 2, in_panels, False, False)
    x, y = torch.randn(17, 7, 18), torch.randn(17, 9, 18)
    clean = function(x, y, band=1, cost=cost)
    x[range(7), range(7), 17] = y[range(7, 16), range(9), 0] = math.nan
    values = function(x, y, band=1, cost=cost)
    assert values[:16].isnan().all()
    assert values[16] == clean[16]


def results(x, y, **options):
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    values = trajops.soft_dtw(x, y, **options)
    return values, *torch.autograd.grad(values.sum(), (x, y))


@pytest.mark.slow
@pytest.mark.parametrize("in_panels", [False, True])
@pytest.mark.parametrize("band", [None, 40])
@pytest.mark.parametrize(("depth", "rows"), [(1, 32), (4, 7), (VECTOR_BYTES // 4, 3)])
def test_threads_and_checkpoints_change_no_bit(monkeypatch, threads, depth, rows, band, in_panels):
    n, m = [400, 333, 17, 260, 399], [380, 500, 500, 31, 1]
    x, y, options = ragged(n, 3), ragged(m, 3), {"x_lengths": n, "y_lengths": m, "band": band, "gamma": 2}
    threads(3)
    assert threads_for(1e6).size == 3
    force_layout(monkeypatch, depth, rows, 16, in_panels, True, False)
    alone = results(x, y, **options)
    force_layout(monkeypatch, depth, rows, 16, in_panels, False, True)
    torch.testing.assert_close(results(x, y, **options), alone, rtol=0, atol=0)
    with trajops.use_backend("torch"):
        torch.testing.assert_close(results(x, y, **options), alone, rtol=1e-4, atol=1e-4)


def test_a_pair_does_not_depend_on_its_batch():
    n, m = torch.randint(1, 90, (2, 70)).tolist()
    x, y = ragged(n, 2), ragged(m, 2)
    together = results(x, y, x_lengths=n, y_lengths=m)
    for b in range(0, 70, 7):
        alone = results(x[b, None, : n[b]], y[b, None, : m[b]])
        torch.testing.assert_close(together[0][b], alone[0][0])
        torch.testing.assert_close(together[1][b, : n[b]], alone[1][0])


@pytest.mark.parametrize("band", [10, 50, 200])
@pytest.mark.parametrize(("batch", "length"), [(32, 20_000), (16, 100_000), (64, 100_000), (16, 400_000)])
def test_no_plan_asks_for_gigabytes(threads, batch, length, band):
    """In a band, longer tiles make larger checkpoints and no fewer."""
    for count in (1, 2, 8):
        threads(count)
        call = groups_plan.Call(channels=1, itemsize=4, band=band, mode=GRADIENT, workers=count)
        assert groups_plan.plan_full(call, batch, length, length).scratch_bytes < count * 400e6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "length", "band"), [(32, 20_000, 200), (16, 100_000, 50), (16, 400_000, 10)]
)
def test_no_layout_buys_speed_with_gigabytes(threads, batch, length, band):
    """What is really allocated: a kernel adds its own memory where the plan's falls short."""
    threads(2)
    x, y = torch.randn(2, batch, length, 1)
    results(x[:, :99], y[:, :99], band=band)  # Compiling allocates too.
    tracemalloc.start()  # It sees the arrays of NumPy and of Numba.
    try:
        results(x, y, band=band)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * 400e6


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("origin", [0, 1e4])
@pytest.mark.parametrize("gamma", [1e-8, 0.01, 0.1, 1, 100])
@pytest.mark.parametrize("in_panels", [False, True])
def test_float32_gradients_at_length_2000(monkeypatch, gamma, origin, in_panels):
    x, y = torch.randn(2, 2, 2000, 16) + origin
    if in_panels:
        force_layout(monkeypatch, VECTOR_BYTES // 8, 32, 32, True, False, False)
    narrow, wide = results(x, y, gamma=gamma), results(x.double(), y.double(), gamma=gamma)
    assert relative_error(narrow[0], wide[0]) < 1e-6
    assert max(relative_error(narrow[1], wide[1]), relative_error(narrow[2], wide[2])) < 1e-4


@pytest.mark.slow
def test_float64_at_length_2000_against_log_space():
    x, y = torch.randn(2, 1, 2000, 2, dtype=torch.float64)
    fast = results(x, y, gamma=0.01)
    with trajops.use_backend("torch"):
        torch.testing.assert_close(fast, results(x, y, gamma=0.01))


def test_exponents_past_what_float32_counts():
    x, y = torch.randn(2, 1, 30_000, 16)
    options = {"gamma": 0.01, "band": 20}
    narrow, wide = results(x, y, **options), results(x.double(), y.double(), **options)
    assert narrow[0] / 0.01 > 2**26
    assert relative_error(narrow[1], wide[1]) < 1e-4


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("power", range(18, 39, 2))
def test_costs_past_the_range_of_the_exponents(power, sign):
    costs = (torch.rand(9, 3, 700) + 1) * (sign * 10.0**power / 3000)
    costs[1:, 1, 1] *= 1000
    expected = [oracle.from_costs(matrix.double().numpy(), 1, None)[0] for matrix in costs[:2]]
    np.testing.assert_allclose(trajops.soft_dtw_from_cost(costs)[:2], expected, rtol=1e-4)
