"""Scans, returns and windows in graphs that meet other sizes, and with buffers that are reused."""

import pytest
import torch
from torch.testing import assert_close

from trajops import Episodes, gae, lambda_returns, linear_scan, n_step_returns


def episodes_of(x):
    return Episodes.from_dones(x > 0.8, time_dim=0)


CALLS = {
    "linear_scan": lambda x: linear_scan(x, x, episodes_of(x))[0],
    "lambda_returns": lambda x: lambda_returns(x, x, episodes_of(x)),
    "n_step_returns": lambda x: n_step_returns(x, episodes_of(x), 3)[0],
    "gae": lambda x: gae(x, x, episodes_of(x), last_value=0)[0],
    "window": lambda x: episodes_of(x)[1:].starts,
    "reduce": lambda x: episodes_of(x).reduce(x, "sum"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_one_compiled_graph_serves_many_lengths(name):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True)
    for steps in range(4, 16):
        x = torch.rand(steps, requires_grad=True)
        assert_close(compiled(x), CALLS[name](x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_trace_is_right_or_raises_at_another_length(backend, name):
    traced, x = torch.jit.trace(CALLS[name], torch.rand(2), check_trace=False), torch.rand(9) * 0.8
    assert_close(traced(x[:2]), CALLS[name](x[:2]))
    try:
        found = traced(x)
    except RuntimeError:
        return
    assert_close(found, CALLS[name](x))


def test_flags_and_states_may_be_overwritten_before_the_backward_pass(backend):
    x, gradients = torch.rand(6, 2, requires_grad=True), []
    for overwrite in False, True:
        dones, state = x > 0.7, torch.ones(2)
        episodes = Episodes.from_dones(dones, time_dim=0)
        loss = linear_scan(x, x, episodes, state)[0] + lambda_returns(x, x, episodes, terminated=dones)
        if overwrite:
            dones.logical_not_()
            state.zero_()
        gradients.append(torch.autograd.grad(loss.sum(), x))
    assert_close(*gradients)


def test_a_factor_for_each_step_promotes_and_is_checked_beside_a_nan():
    x, gamma = torch.rand(3), torch.tensor([torch.nan, 0.5, 1], dtype=torch.float64)
    for function in (
        lambda gamma: gae(x, x, episodes_of(x), last_value=0, gamma=gamma)[0],
        lambda gamma: lambda_returns(x, x, episodes_of(x), gamma=gamma),
        lambda gamma: n_step_returns(x, episodes_of(x), 2, gamma=gamma)[0],
    ):
        assert (function(gamma).dtype, function(gamma[1]).dtype) == (torch.float64, torch.float32)
        with pytest.raises(ValueError, match="from 0 to 1, got 2"):
            function(2 * gamma)
