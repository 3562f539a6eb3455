import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from tests.oracles import recurrent as oracle
from trajops import Episodes, unroll

gated = pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])


def parts_of(state):
    return [] if state is None else list(state) if isinstance(state, tuple) else [state]


def map_state(function, state):
    parts = tuple(map(function, parts_of(state)))
    return parts if len(parts) == 2 else parts[0] if parts else None


def random_state(rnn, rows):
    if getattr(rnn, "bidirectional", False):
        return None
    leading = (rows,) if isinstance(rnn, nn.RNNCellBase) else (rnn.num_layers, rows)
    like = next(rnn.parameters())
    h = like.new_empty(*leading, getattr(rnn, "proj_size", 0) or rnn.hidden_size).normal_()
    c = like.new_empty(*leading, rnn.hidden_size).normal_()
    return (h, c) if isinstance(rnn, nn.LSTM | nn.LSTMCell) else h


def random_episodes(*shape, time_dim=0, chance=0.25):
    return Episodes.from_dones(torch.rand(shape) < chance, time_dim=time_dim)


def results_and_gradients(function, rnn, x, *states):
    """What `function(rnn, x, *states)` returns, then the gradients of a fixed random projection of it."""
    x = x.detach().requires_grad_()
    states = [map_state(lambda part: part.detach().requires_grad_(), state) for state in states]
    output, final = function(rnn, x, *states)
    results = [output, *parts_of(final)]
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (result * torch.randn(result.shape, generator=generator).to(result)).sum() for result in results
    )
    inputs = [x, *(part for state in states for part in parts_of(state)), *rnn.parameters()]
    return [*results, *torch.autograd.grad(loss, inputs, materialize_grads=True)]


def assert_matches_oracle(rnn, episodes, device="cpu", **options):
    def reference(rnn, x, state, initial):
        return oracle.unroll(rnn, x, episodes.starts, episodes.dones, episodes.time_dim, state, initial)

    _assert_matches(reference, rnn, episodes, device, **options)


def assert_matches_portable(rnn, episodes, device="cpu", **options):
    """For sizes at which the oracle is too slow. Forward mode selects the plain torch ops, and autograd."""

    def reference(rnn, x, state, initial):
        with forward_ad.dual_level():
            return unroll(rnn, x, episodes, state, initial=initial)

    _assert_matches(reference, rnn, episodes, device, **options)


def _assert_matches(reference, rnn, episodes, device, *, with_state=True, with_initial=False, scale=1.0):
    dtype = next(rnn.parameters()).dtype
    x = scale * torch.randn(*episodes.shape, rnn.input_size, dtype=dtype)
    rows = episodes.shape.numel() // episodes.shape[episodes.time_dim]
    state = random_state(rnn, rows) if with_state else None
    initial = random_state(rnn, 1) if with_initial else None
    expected = results_and_gradients(
        reference,
        copy.deepcopy(rnn).double(),
        x.double(),
        *(map_state(torch.Tensor.double, given) for given in (state, initial)),
    )
    found = results_and_gradients(
        lambda rnn, x, state, initial: unroll(rnn, x, episodes, state, initial=initial),
        copy.deepcopy(rnn).to(device),
        x.to(device),
        *(map_state(lambda part: part.to(device), given) for given in (state, initial)),
    )
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype == dtype
        largest = max(1.0, float(wanted.detach().abs().max()))
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=0, atol=tolerance * largest)
