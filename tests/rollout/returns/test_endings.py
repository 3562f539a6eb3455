"""The returns with episodes that know how they end."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.episodes.strategies import next_step_rollouts
from tests.oracles import returns as oracle
from trajops import Episodes, gae, lambda_returns, n_step_returns, vtrace


def on_data(flags, x):
    return flags.view(*flags.shape, *[1] * (x.ndim - flags.ndim))


@pytest.mark.contract
@settings(max_examples=25)
@given(
    next_step_rollouts(max_rows=3, max_steps=19),
    st.sampled_from([(), (2,)]),
    st.sampled_from(["gae", "vtrace", "mask"]),
)
def test_advantages_in_next_step_mode(watch, device, truth, features, name):
    """The oracle takes the real ends, and the value of the step after each as its final value."""
    axis, ends = truth.time_dim, truth.terminated | truth.truncated
    rewards, values, log_ratios = torch.randn(3, *ends.shape, *features, dtype=torch.float64)
    last_value, extra = torch.randn_like(values.select(axis, 0)), on_data(truth.extra, values)
    following = torch.cat([values, last_value.unsqueeze(axis)], axis).narrow(axis, 1, ends.shape[axis])
    options = {"last_value": last_value, "terminated": truth.terminated, "final_values": following}
    unread, unread_ratios = (x.masked_fill(extra, math.nan).to(device) for x in (rewards, log_ratios))
    arguments, given_options = [unread, values.to(device)], {"last_value": last_value.to(device)}
    if name == "mask":
        mask = torch.rand(ends.shape) < 0.6
        expected = oracle.masked_gae(
            rewards, values, ends | truth.extra, axis, mask, gamma=0.99, lam=0.95, **options
        )
        at_extra = values * on_data(mask, values)
        given_options["mask"] = mask
    elif name == "gae":
        expected, at_extra = oracle.gae(rewards, values, ends, axis, **options), values
    else:
        expected, at_extra = oracle.vtrace(rewards, values, log_ratios, ends, axis, **options), values
        arguments.append(unread_ratios)
    found = (vtrace if name == "vtrace" else gae)(*arguments, truth.episodes, **given_options)
    assert_close(
        [part.cpu() for part in found], [expected[0].where(~extra, 0), expected[1].where(~extra, at_extra)]
    )


@given(next_step_rollouts(), st.sampled_from([(), (2,)]), st.integers(1, 4))
def test_targets_in_next_step_mode(backend, truth, features, n):
    axis, ends = truth.time_dim, truth.terminated | truth.truncated
    data = torch.randn(2, *ends.shape, *features, dtype=torch.float64, requires_grad=True)
    extra = on_data(truth.extra, data[0])
    spoiled = data + torch.where(extra, math.nan, 0)

    found = lambda_returns(*spoiled, truth.episodes)
    expected = oracle.lambda_returns(*data, ends, axis, terminated=truth.terminated).where(~extra, 0)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(result.square().sum(), data) for result in (found, expected)))

    returns, discounts, steps = oracle.n_step_returns(
        data[0].detach(), ends, axis, n, terminated=truth.terminated
    )
    expected = returns.where(~extra, 0), discounts.where(~extra, 0), steps.where(~truth.extra, 1)
    assert_close(n_step_returns(spoiled[0], truth.episodes, n), expected)


def late(terminated, truncated):
    return Episodes.from_gymnasium(terminated, truncated, time_dim=0, autoreset="next_step", previous=None)


def test_a_time_limit_whose_extra_step_is_cut_off_bootstraps_from_last_value(every_backend, device):
    episodes, x = late([0, 0, 0, 0], [0, 1, 0, 0])[:2], torch.ones(2, device=device)
    assert gae(x, 0 * x, episodes, last_value=8, gamma=0.5, lam=1)[1].tolist() == [3.5, 5]
    assert lambda_returns(x, 8 * x, episodes, gamma=0.5, lam=1).tolist() == [3.5, 5]
    assert n_step_returns(x, episodes, 5, gamma=0.5)[1].tolist() == [0.25, 0.5]
    assert gae(x, 0 * x, episodes, terminated=[0, 1], gamma=0.5, lam=1)[1].tolist() == [1.5, 1]


def test_all_four_take_terminated_from_the_episodes_unless_it_is_passed(backend):
    dones, x = torch.tensor([0, 1, 0, 1, 0]), torch.randn(5)
    terminated, options = dones * torch.tensor([0, 0, 0, 1, 0]), {"last_value": 1, "final_values": x}

    def results(episodes, **given):
        on_values = gae(x, x, episodes, **options, **given), vtrace(x, x, x, episodes, **options, **given)
        return *on_values, lambda_returns(x, x, episodes, **given), n_step_returns(x, episodes, 2, **given)

    expected = results(Episodes.from_dones(dones, time_dim=0), terminated=terminated)
    assert_close(results(Episodes.from_dones(dones, time_dim=0, terminated=terminated)), expected)
    assert_close(
        results(Episodes.from_dones(dones, time_dim=0, terminated=dones), terminated=terminated), expected
    )


def plain(dones, **options):
    return Episodes.from_dones(dones, time_dim=0, **options)


STRAY = r"terminated must be true only at an episode's last real step, got a flag at index \[1\]"
REFUSED = [
    (STRAY, lambda x: gae(x, x, plain([0, 0, 0, 1]), terminated=[0, 1, 0, 0], final_values=x)),
    (STRAY, lambda x: lambda_returns(x, x, plain([0, 0, 0, 1]), terminated=[0, 1, 0, 0])),
    (STRAY, lambda x: n_step_returns(x, late([1, 0, 0, 0], 0 * x), 2, terminated=[0, 1, 0, 0])),
    ("final_values must be given", lambda x: gae(x, x, plain(x, terminated=[1, 0, 1, 1]))),
    ("final_values must be given", lambda x: vtrace(x, x, x, plain(x), terminated=0 * x)),
    ("last_value must be given", lambda x: gae(x, x, plain(0 * x))),
    ("last_value must be given", lambda x: gae(x, x, late(0 * x, [0, 0, 0, 1]))),
    ("gamma must be from 0 to 1, got 99", lambda x: gae(x, x, plain(x), gamma=99 * x[0])),
    ("lam must be from 0 to 1, got -1", lambda x: lambda_returns(x, x, plain(x), lam=-x)),
    ("mask must be true or false", lambda x: gae(x, x, plain(x), mask=x / 2)),
]


@pytest.mark.parametrize(("message", "call"), REFUSED)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_mistakes_raise_on_the_cpu(backend, message, call, compiled):
    torch.compiler.reset()
    with pytest.raises(ValueError, match=message):
        (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(torch.ones(4))


def test_final_values_is_an_error_in_next_step_mode():
    with pytest.raises(ValueError, match="final_values must be None with autoreset='next_step'"):
        gae(torch.ones(2), torch.ones(2), late([1, 0], [0, 0]), final_values=torch.ones(2))
