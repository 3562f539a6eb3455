import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.episodes.strategies import boundaries
from tests.oracles import scan as oracle
from trajops import Episodes, linear_scan

both_ways = pytest.mark.parametrize("reverse", [False, True])


def with_gradients(function, *inputs):
    inputs = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
    results, generator = function(*inputs), torch.Generator().manual_seed(0)
    weights = [torch.randn(r.shape, dtype=r.dtype, generator=generator).to(r.device) for r in results]
    leaves = [tensor for tensor in inputs if tensor is not None]
    loss = sum((result * weight).real.sum() for result, weight in zip(results, weights, strict=True))
    return [part.cpu() for part in (*results, *torch.autograd.grad(loss, leaves, materialize_grads=True))]


@pytest.mark.contract
@pytest.mark.slow_in_triton
@settings(max_examples=25)
@both_ways
@given(
    boundaries(max_steps=7, max_rows=3),
    st.sampled_from([(), (1,), (3,), (2, 2)]),
    st.sampled_from([torch.float64, torch.complex128, torch.float32]),
    st.booleans(),
    st.booleans(),
)
def test_against_the_oracle(watch, device, reverse, truth, features, dtype, shared, with_state):
    gates, x = torch.randn(*truth.dones.shape, *features, 2, dtype=dtype).unbind(-1)
    gates = torch.randn(features, dtype=dtype) if shared else gates
    state = torch.randn_like(x.select(truth.time_dim, 0)) if with_state else None
    expected = with_gradients(
        lambda g, x, s: oracle.linear_scan(g, x, truth.starts, truth.dones, truth.time_dim, s, reverse),
        gates,
        x,
        state,
    )
    inputs = [None if tensor is None else tensor.to(device) for tensor in (gates, x, state)]
    found = with_gradients(lambda g, x, s: linear_scan(g, x, truth.episodes, s, reverse=reverse), *inputs)
    assert_close(found, expected, **({"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}))


@both_ways
@given(boundaries(), st.data())
def test_windows_cut_anywhere(backend, reverse, truth, data):
    axis, cut = truth.time_dim, data.draw(st.integers(0, truth.steps))
    gates, x = torch.randn(2, *truth.dones.shape, 2, dtype=torch.float64)

    def in_windows(gates, x, state):
        parts = {}
        for window in (slice(cut), slice(cut, None))[:: -1 if reverse else 1]:
            index = (slice(None),) * axis + (window,)
            parts[window.start], state = linear_scan(
                gates[index], x[index], truth.episodes[index], state, reverse=reverse
            )
        return torch.cat([parts[None], parts[cut]], axis), state

    inputs = gates, x, torch.randn_like(x.select(axis, 0))
    whole = with_gradients(lambda g, x, s: linear_scan(g, x, truth.episodes, s, reverse=reverse), *inputs)
    assert_close(with_gradients(in_windows, *inputs), whole)


@pytest.mark.contract
@both_ways
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize(
    ("shape", "time_dim", "axes"),
    [
        ((40, 3000), 0, 2),
        ((3000, 40), 1, 2),
        ((30, 1, 4099), 0, 2),
        ((2, 9, 77, 67), 1, 3),
        ((2, 70_001), 0, 1),
    ],
)
def test_sizes_that_split_over_threads(threads, reverse, dtype, shape, time_dim, axes):
    threads(3)
    episodes = Episodes.from_dones(torch.rand(shape[:axes]) < 0.1, time_dim=time_dim)
    gates, x = torch.rand(2, *shape, dtype=dtype) * 0.7
    for given_gates in gates, torch.rand(shape[axes:], dtype=dtype) * 0.7:
        results = []
        for backend in "numba", "torch":
            with trajops.use_backend(backend):
                inputs = given_gates, x, x.select(time_dim, 0) + 1
                results.append(
                    with_gradients(lambda g, x, s: linear_scan(g, x, episodes, s, reverse=reverse), *inputs)
                )
        assert_close(*results, rtol=1e-4, atol=1e-3 if dtype.is_complex else 1e-9)


@pytest.mark.parametrize(
    ("gates", "x", "dones", "state", "expected"),
    [
        ([2, math.inf, 0], [1, 3, 5], [1, 0, 0], 10, [21, 3, 5]),
        ([-1, -1, -1], [1, 1, 1], [0, 0, 0], 0, [1, 0, 1]),
        ([1e30] * 4, [0, 0, 0, 1], [0] * 4, 0, [0, 0, 0, 1]),
    ],
)
def test_known_values(every_backend, device, gates, x, dones, state, expected):
    gates, x, state = (torch.tensor(value, dtype=torch.float32, device=device) for value in (gates, x, state))
    assert linear_scan(gates, x, Episodes.from_dones(dones, time_dim=0), state)[0].tolist() == expected


@both_ways
@pytest.mark.parametrize("spoiled", [0, 1])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_nan_stays_in_its_episode(every_backend, device, reverse, spoiled, create_graph):
    inputs = torch.rand(2, 11, device=device)
    inputs[spoiled, 3:8] = math.nan
    gates, x = inputs.requires_grad_()
    h, _ = linear_scan(gates, x, Episodes.from_lengths([3, 5, 3]), reverse=reverse)
    (gradient,) = torch.autograd.grad(h.square().sum(), inputs, create_graph=create_graph)
    others = [0, 1, 2, 8, 9, 10]
    assert h.isnan().any()
    assert h[others].isfinite().all()
    assert gradient[:, others].isfinite().all()


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_higher_and_forward_derivatives(backend, reverse, dtype, shared):
    episodes = Episodes.from_dones([[0, 0], [1, 0], [0, 0], [0, 1]], time_dim=0, first=[True, False])
    shapes = (2,) if shared else (4, 2, 2), (4, 2, 2), (2, 2)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    def function(gates, x, state):
        return linear_scan(gates, x, episodes, state, reverse=reverse)

    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_dtypes_promote(backend):
    episodes, x = Episodes.from_lengths([300]), torch.ones(300, dtype=torch.bfloat16)
    h, _ = linear_scan(x, x, episodes)
    assert (h.dtype, float(h[-1])) == (torch.bfloat16, 300)  # In bfloat16, 256 + 1 is 256.
    assert linear_scan(torch.tensor(1j), x.double(), episodes)[0][:3].tolist() == [1, 1 + 1j, 1j]
    assert linear_scan(torch.tensor(1j).conj(), x.float(), episodes)[0][1] == 1 - 1j


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_nothing_to_scan(every_backend, device, shape):
    x, episodes = torch.ones(shape, device=device), Episodes.from_dones(torch.zeros(shape[:2]), time_dim=0)
    state = torch.randn(shape[1:], device=device)
    h, final, *gradients = with_gradients(lambda g, x, s: linear_scan(g, x, episodes, s), x, x, state)
    assert [part.shape for part in (h, *gradients)] == [shape, shape, shape, shape[1:]]
    assert_close(final, state.cpu())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gates": torch.ones(3, 2, 1)}, "gates must have x's shape"),
        ({"gates": 0.5}, "gates must be a tensor"),
        ({"state": torch.ones(4)}, "state must have"),
        ({"x": torch.ones(3, 2, 4, dtype=torch.int64)}, "x must be float"),
    ],
)
def test_wrong_arguments(change, message):
    arguments = {"gates": torch.ones(4), "x": torch.ones(3, 2, 4)}
    with pytest.raises((TypeError, ValueError), match=message):
        linear_scan(episodes=Episodes.from_dones(torch.zeros(3, 2), time_dim=0), **arguments | change)
