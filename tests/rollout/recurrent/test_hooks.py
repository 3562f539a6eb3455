"""`unroll` calls a module whose hooks or `forward` may change what it computes."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from trajops import Episodes, unroll

KINDS = [
    nn.GRU,
    nn.GRUCell,
    nn.LSTMCell,
    partial(nn.RNN, batch_first=True),
    partial(nn.LSTM, num_layers=2, proj_size=2),
    partial(nn.GRU, bidirectional=True),
    partial(nn.LSTM, bidirectional=True, batch_first=True),
]


def doubled(_, arguments):
    return 2 * arguments[0], *arguments[1:]


def by_hook(rnn):
    rnn.register_forward_pre_hook(doubled)


def by_short_hook(rnn):
    rnn.register_forward_pre_hook(lambda _, arguments: 2 * arguments[0])


def by_class(rnn):
    base = type(rnn)
    rnn.__class__ = type("Own", (base,), {"forward": lambda self, x, *rest: base.forward(self, 2 * x, *rest)})


def by_attribute(rnn):
    rnn.forward = lambda x, *rest: type(rnn).forward(rnn, 2 * x, *rest)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("double_input", [by_hook, by_short_hook, by_class, by_attribute])
@pytest.mark.parametrize(("shape", "time_dim"), [((7, 3), 0), ((2, 5, 2), 1), ((0, 2), 0)])
def test_a_module_that_doubles_its_input(kind, double_input, shape, time_dim):
    plain = kind(3, 4)
    double_input(changed := copy.deepcopy(plain))
    x, episodes = torch.randn(*shape, 3), Episodes.from_dones(torch.rand(shape) < 0.3, time_dim=time_dim)
    _, state = unroll(plain, x, episodes)
    _, initial = unroll(plain, torch.randn(1, 3), Episodes.from_dones([0], time_dim=0))
    for options in {}, {"state": state}, {"initial": initial}, {"state": state, "initial": initial}:
        found, expected = unroll(changed, x, episodes, **options), unroll(plain, 2 * x, episodes, **options)
        assert_close(found, expected)
    if shape[0]:
        found, expected = (unroll(*pair, episodes)[0].sum() for pair in ((changed, x), (plain, 2 * x)))
        assert_close(
            torch.autograd.grad(found, changed.parameters()),
            torch.autograd.grad(expected, plain.parameters()),
        )


@pytest.mark.parametrize(
    "hook", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
@pytest.mark.parametrize("is_global", [False, True])
def test_every_kind_of_hook_runs_at_each_step(hook, is_global, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    rnn, calls = nn.GRUCell(2, 3), []
    register = (
        getattr(nn.modules.module, f"register_module_{hook}")
        if is_global
        else getattr(rnn, f"register_{hook}")
    )
    with register(lambda *_: calls.append(hook)):
        unroll(rnn, torch.ones(5, 2, requires_grad=True), Episodes.from_lengths([2, 3]))[0].sum().backward()
    assert len(calls) == 5
