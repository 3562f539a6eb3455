"""Lambda-returns, n-step returns, masks, and factors that differ from step to step."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.episodes.strategies import boundaries
from tests.oracles import returns as oracle
from tests.rollout.scan.test_scan import with_gradients
from trajops import Episodes, gae, lambda_returns, n_step_returns, vtrace

FEATURES = st.sampled_from([(), (1,), (2,)])
FORMS = st.sampled_from(["number", "0-d", "flags", "rewards"])


def factor(form, flags, rewards):
    shape = {"flags": flags.shape, "rewards": rewards.shape}.get(form, ())
    return 0.7 if form == "number" else torch.rand(shape, dtype=torch.float64)


def on(device, **arguments):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}


def rollout(truth, features, count):
    return torch.randn(*truth.dones.shape, *features, count, dtype=torch.float64).unbind(-1)


def some_dones(truth):
    return truth.dones & (torch.rand(truth.dones.shape) < 0.5)


@pytest.mark.contract
@settings(max_examples=40)
@given(boundaries(max_steps=6, max_rows=3), FEATURES, FORMS, FORMS, st.booleans(), st.booleans())
def test_lambda_returns_and_their_gradients(watch, device, truth, features, gamma, lam, limits, learned):
    rewards, next_values = rollout(truth, features, 2)
    options = {"gamma": factor(gamma, truth.dones, rewards), "lam": factor(lam, truth.dones, rewards)}
    leaves = {name: value for name, value in options.items() if learned and torch.is_tensor(value)}
    options["terminated"] = some_dones(truth) if limits else None

    def reference(rewards, next_values, *factors):
        given = options | dict(zip(leaves, factors, strict=True))
        return (oracle.lambda_returns(rewards, next_values, truth.dones, truth.time_dim, **given),)

    def ours(rewards, next_values, *factors):
        given = on(device, **options | dict(zip(leaves, factors, strict=True)))
        return (lambda_returns(rewards.to(device), next_values.to(device), truth.episodes, **given),)

    inputs = rewards, next_values, *leaves.values()
    assert_close(with_gradients(ours, *inputs), with_gradients(reference, *inputs))


@pytest.mark.contract
@pytest.mark.parametrize(("shape", "time_dim"), [((40, 3001), 0), ((3001, 40), 1), ((30, 2, 2001), 0)])
def test_lambda_returns_over_threads(threads, shape, time_dim):
    threads(3)
    episodes = Episodes.from_dones(torch.rand(shape[:2]) < 0.1, time_dim=time_dim)
    rewards, next_values, gamma = torch.rand(3, *shape)
    results = []
    for backend in "numba", "torch":
        with trajops.use_backend(backend):
            function = lambda r, v: (lambda_returns(r, v, episodes, gamma=gamma),)  # noqa: E731
            results.append(with_gradients(function, rewards, next_values))
    assert_close(*results)


@pytest.mark.parametrize("count", [2, 4])
def test_higher_derivatives_of_lambda_returns(backend, count):
    episodes = Episodes.from_dones([0, 1, 0, 1, 0], time_dim=0)
    inputs = [(torch.rand(5, dtype=torch.float64) * 0.8 + 0.1).requires_grad_() for _ in range(count)]

    def function(rewards, next_values, gamma=0.9, lam=0.8):
        options = {"terminated": [0, 1, 0, 0, 0], "gamma": gamma, "lam": lam}
        return lambda_returns(rewards, next_values, episodes, **options).square()

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


@given(boundaries(min_steps=2), st.data())
def test_lambda_returns_in_windows_and_beside_gae(backend, truth, data):
    axis, cut = truth.time_dim, data.draw(st.integers(1, truth.steps - 1))
    rewards, values = rollout(truth, (), 2)
    next_values = values.roll(-1, axis)
    whole = lambda_returns(rewards, next_values, truth.episodes, lam=0.5)
    assert_close(whole, gae(rewards, values, truth.episodes, last_value=values.select(axis, 0), lam=0.5)[1])
    next_values.select(axis, cut - 1).lerp_(whole.select(axis, cut), 0.5)
    early = (slice(None),) * axis + (slice(cut),)
    assert_close(
        lambda_returns(rewards[early], next_values[early], truth.episodes[early], lam=0.5), whole[early]
    )


@pytest.mark.parametrize("learned", [False, True])
def test_a_nan_stays_in_its_episode(every_backend, device, learned):
    inputs = torch.rand(3, 7, device=device)
    inputs[0, 2:5] = inputs[1, 1:5] = math.nan  # The value after a terminal step is never read.
    rewards, next_values, gamma = inputs.requires_grad_()
    episodes, others = Episodes.from_lengths([2, 3, 2]), [0, 1, 5, 6]
    returns = lambda_returns(rewards, next_values, episodes, gamma=gamma if learned else gamma.detach())
    assert returns.isnan().tolist() == [False] * 2 + [True] * 3 + [False] * 2
    assert torch.autograd.grad(returns.square().sum(), inputs)[0][:, others].isfinite().all()
    assert n_step_returns(rewards, episodes, 4)[0].isnan().tolist() == returns.isnan().tolist()


@given(boundaries(), FEATURES, FORMS, st.sampled_from([1, 2, 3, 5, 7, 10**12]), st.booleans())
def test_n_step_returns(truth, features, gamma, n, limits):
    (rewards,) = rollout(truth, features, 1)
    options = {
        "gamma": factor(gamma, truth.dones, rewards),
        "terminated": some_dones(truth) if limits else None,
    }
    found = n_step_returns(rewards.requires_grad_(), truth.episodes, n, **options)
    assert_close(found, oracle.n_step_returns(rewards.detach(), truth.dones, truth.time_dim, n, **options))
    assert all(part.is_contiguous() and not part.requires_grad for part in found)


@pytest.mark.slow_in_triton
@pytest.mark.contract
@settings(max_examples=40)
@given(boundaries(max_rows=3), FEATURES, FORMS, FORMS, st.sampled_from([None, 0.0, 0.3, 0.7]))
def test_gae_with_factors_and_a_mask(watch, device, truth, features, gamma, lam, kept):
    rewards, values, final_values = rollout(truth, features, 3)
    mask = torch.rand(truth.dones.shape) < (1 if kept is None else kept)
    rewards[~mask] = values[~mask] = math.nan
    options = {
        "last_value": torch.randn_like(values.select(truth.time_dim, 0)),
        "terminated": some_dones(truth),
        "final_values": final_values,
        "gamma": factor(gamma, mask, rewards),
        "lam": factor(lam, mask, rewards),
    }
    expected = oracle.masked_gae(rewards, values, truth.dones, truth.time_dim, mask, **options)
    data = rewards.to(device), values.to(device)
    found = gae(*data, truth.episodes, mask=None if kept is None else mask, **on(device, **options))
    assert_close(found, expected, check_device=False)
    if kept is None:
        found = vtrace(*data, torch.zeros_like(data[0]), truth.episodes, **on(device, **options))
        assert_close(found, expected, check_device=False)


@pytest.mark.contract
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("time_dim", [0, 1])
def test_a_mask_hands_values_on_over_long_gaps(watch, device, dtype, time_dim):
    """Gaps that span whole registers and tiles, with a time limit in one, and one at the window's end."""
    mask, dones = torch.zeros(2, 3, 53, dtype=torch.bool)
    mask[0, [0, 1, 40, 52]] = mask[1, [2, 50]] = mask[2, 3] = dones[1, [30, 35]] = True
    mask, dones = mask.movedim(1, time_dim), dones.movedim(1, time_dim)
    rewards, values, final_values = torch.randn(3, *mask.shape, dtype=dtype)
    rewards[~mask] = values[~mask] = math.nan
    options = {"last_value": torch.randn(3, dtype=dtype), "gamma": 0.9, "lam": 0.8}
    options |= {"terminated": torch.zeros_like(dones), "final_values": final_values}
    expected = oracle.masked_gae(rewards, values, dones, time_dim, mask, **options)
    episodes = Episodes.from_dones(dones, time_dim=time_dim)
    found = gae(rewards.to(device), values.to(device), episodes, mask=mask, **on(device, **options))
    assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("time_dim", [0, 1])
def test_an_infinite_value_crosses_a_masked_step_as_it_is(every_backend, device, time_dim):
    values = torch.tensor([[1.0, 0, 0]] * 2, device=device).movedim(1, time_dim)
    episodes = Episodes.from_dones(torch.zeros(values.shape), time_dim=time_dim)
    _, targets = gae(values, values, episodes, last_value=math.inf, mask=values)
    assert targets.select(time_dim, 0).tolist() == [math.inf] * 2


@pytest.mark.parametrize("factor", ["gamma", "lam"])
@pytest.mark.parametrize("time_dim", [0, 1])
def test_a_factor_of_zero_keeps_a_later_nan_out(every_backend, device, time_dim, factor):
    rewards = torch.tensor([[1, 2, math.nan]] * 2, device=device).movedim(1, time_dim)
    zeros, episodes = torch.zeros_like(rewards), Episodes.from_dones(rewards.isnan(), time_dim=time_dim)
    for estimator, data in (gae, [zeros]), (vtrace, [zeros, zeros]):
        _, targets = estimator(rewards, *data, episodes, **{factor: 0})
        assert_close(targets, rewards, equal_nan=True)


def test_vtrace_with_lam_off_policy(every_backend, device):
    rewards, values, ratios = torch.tensor([[1, 2], [3, 5], [0.5, 0.25]], device=device)
    found = vtrace(rewards, values, ratios.log(), Episodes.from_lengths([2]), gamma=0.5, lam=0.5)
    # The errors are 0.5 and -3, so step 1 has the gain -0.75.
    expected = [[0.5 * (0.5 - 0.25 * 0.75), -0.75], [3 + 0.25 - 0.125 * 0.75, 4.25]]
    assert_close(torch.stack(found).cpu(), torch.tensor(expected))


def test_known_values(every_backend, device):
    def tensor(*values):
        return torch.tensor(values, dtype=torch.float32, device=device)

    def dones(*flags):
        return Episodes.from_dones(flags, time_dim=0)

    found = lambda_returns(tensor(1, 1), tensor(10, 20), dones(1, 0), terminated=[0, 0], gamma=0.5, lam=1)
    assert found.tolist() == [6, 11]
    found = n_step_returns(tensor(1, 2, 4, 8), dones(0, 1, 0, 0), 3, gamma=0.5)
    assert [part.tolist() for part in found] == [[2, 2, 8, 8], [0, 0, 0.25, 0.5], [2, 1, 2, 1]]
    found = gae(tensor(1, 9, 2), tensor(0, 9, 0), dones(0, 0, 1), mask=[1, 0, 1], gamma=0.5, lam=1)
    assert found[0].tolist() == [2, 0, 2]


def test_last_value_may_be_left_out_only_where_no_row_needs_it(backend):
    ones, episodes = torch.ones(2, 3), Episodes.from_dones([[0, 0, 1], [0, 1, 0]], time_dim=1)
    assert gae(ones, ones, episodes, mask=[[1, 1, 1], [1, 0, 0]], gamma=1)[1][1].tolist() == [1, 0, 0]
    for mask in None, [[1, 1, 1], [0, 0, 1]]:
        with pytest.raises(ValueError, match=r"last_value must be given, as row \[1\]"):
            gae(ones, ones, episodes, mask=mask)


@pytest.mark.parametrize(
    ("gamma", "message"),
    [
        (torch.ones(2), "shaped as the flags"),
        (torch.tensor(1.5), "from 0 to 1, got 1.5"),
        ([0.5], "a number"),
    ],
)
def test_a_wrong_factor(gamma, message):
    ones, episodes = torch.ones(3, 2), Episodes.from_dones(torch.ones(3, 2), time_dim=0)
    for function, arguments in (
        (gae, (ones, ones, episodes)),
        (lambda_returns, (ones, ones, episodes)),
        (n_step_returns, (ones, episodes, 2)),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            function(*arguments, gamma=gamma)


@pytest.mark.parametrize("shape", [(0, 2), (2, 0)])
def test_empty_rollouts(backend, shape):
    x, episodes = torch.ones(shape, requires_grad=True), Episodes.from_dones(torch.ones(shape), time_dim=0)
    returns = lambda_returns(x, x, episodes)
    results = returns, *torch.autograd.grad(returns.sum(), x), *n_step_returns(x, episodes, 3)
    assert all(part.shape == shape for part in (*results, *gae(x, x, episodes, mask=x)))
