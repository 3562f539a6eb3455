"""A learned initial state, and cells of any kind."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.episodes.strategies import boundaries
from tests.oracles import recurrent as oracle
from tests.oracles.episodes import rows_of
from tests.rollout.recurrent.helpers import (
    assert_matches_oracle,
    gated,
    parts_of,
    random_episodes,
    random_state,
    results_and_gradients,
)
from trajops import Episodes, unroll, unroll_cell

MODULES = {
    "gru": lambda: nn.GRU(3, 5, 2),
    "lstm": lambda: nn.LSTM(3, 5, 2),
    "projected": lambda: nn.LSTM(3, 5, proj_size=2),
    "tanh": lambda: nn.RNN(3, 5),
    "cell": lambda: nn.LSTMCell(3, 5),
}


@settings(max_examples=4)
@pytest.mark.parametrize("name", MODULES)
@given(boundaries(max_steps=5, max_rows=2), st.booleans())
def test_initial_against_the_oracle(watch, device, name, truth, with_state):
    assert_matches_oracle(MODULES[name](), truth.episodes, device, with_state=with_state, with_initial=True)


def through_cells(rnn, x, episodes, state, initial):
    def cell(x, state):
        state = rnn(x, state)
        return parts_of(state)[0], state

    return unroll_cell(cell, x, episodes, state, initial=initial)


def fused(rnn, x, episodes, state, initial):
    return unroll(rnn, x, episodes, state, initial=initial)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("run", [fused, through_cells])
@settings(max_examples=20)
@given(boundaries(), st.sampled_from([(True, False), (False, True), (True, True)]), st.data())
def test_windows_cut_anywhere_match_the_oracle(kind, run, truth, gives, data):
    rnn, axis, cut = kind(3, 4).double(), truth.time_dim, data.draw(st.integers(0, truth.steps))
    x = torch.randn(*truth.dones.shape, 3, dtype=torch.float64)
    rows = truth.dones.numel() // truth.steps
    states = [
        random_state(rnn, count) if wanted else None for count, wanted in zip((rows, 1), gives, strict=True)
    ]

    def in_windows(rnn, x, state, initial):
        outputs = []
        for window in slice(cut), slice(cut, None):
            index = (slice(None),) * axis + (window,)
            output, state = run(rnn, x[index], truth.episodes[index], state, initial)
            outputs.append(output)
        return torch.cat(outputs, axis), state

    def reference(rnn, x, state, initial):
        return oracle.unroll(rnn, x, truth.starts, truth.dones, axis, state, initial)

    assert_close(*(results_and_gradients(function, rnn, x, *states) for function in (in_windows, reference)))


@gated
def test_second_derivatives_in_initial(backend, kind):
    rnn, x, episodes = kind(2, 3).double(), torch.randn(4, 2, 2).double(), random_episodes(4, 2, chance=0.5)
    parts = [part.requires_grad_() for part in parts_of(random_state(rnn, 1))]
    assert torch.autograd.gradgradcheck(
        lambda *parts: unroll(rnn, x, episodes, initial=parts if len(parts) == 2 else parts[0])[0], parts
    )


@gated
def test_a_returned_state_is_its_own_and_may_change_in_place(backend, kind):
    rnn = kind(2, 3)
    given_state = random_state(rnn, 2)
    before = [part.clone() for part in parts_of(given_state)]
    for steps in 0, 2:
        episodes = Episodes.from_starts(torch.zeros(steps, 2), time_dim=0)
        output, state = unroll(rnn, torch.randn(steps, 2, 2), episodes, given_state)
        sum(part.mul_(2).sum() for part in (output, *parts_of(state))).requires_grad_().backward()
        assert_close(parts_of(given_state), before)


def test_wrong_initial_states():
    x, episodes = torch.randn(4, 2, 3), random_episodes(4, 2)
    with pytest.raises(ValueError, match=r"initial must be \[layers, rows, hidden\] = \[1, 1, 5\]"):
        unroll(nn.GRU(3, 5), x, episodes, initial=torch.zeros(1, 2, 5))
    with pytest.raises(ValueError, match="initial must be None for a bidirectional"):
        unroll(nn.GRU(3, 5, bidirectional=True), x, episodes, initial=torch.zeros(2, 1, 5))


class NormalisedGRU(nn.Module):
    def __init__(self, features, hidden):
        super().__init__()
        self.linear, self.norm = nn.Linear(features + hidden, 3 * hidden), nn.LayerNorm(3 * hidden)

    def forward(self, x, h):
        reset, update, candidate = self.norm(self.linear(torch.cat([x, h], -1))).chunk(3, -1)
        h = torch.lerp(h, (reset.sigmoid() * candidate).tanh(), update.sigmoid())
        return h, h


@pytest.mark.parametrize(("initial", "state"), [(1j, 0.0), (0.5, 0)])
def test_an_initial_state_is_not_truncated_to_the_dtype_of_the_state(initial, state):
    states = {"initial": torch.tensor([initial]), "state": torch.tensor([state, state])}
    with pytest.raises(TypeError, match="initial must fit the dtype of state"):
        unroll_cell(lambda x, held: (held, held), torch.ones(4, 2), random_episodes(4, 2), **states)


def test_unroll_sends_other_modules_to_unroll_cell():
    with pytest.raises(TypeError, match="unroll_cell"):
        unroll(NormalisedGRU(3, 5), torch.randn(4, 2, 3), random_episodes(4, 2))


@given(boundaries())
def test_a_cell_with_trees_for_inputs_state_and_outputs(truth):
    gru, initial = NormalisedGRU(2, 3), {"h": torch.randn(1, 3), "count": (torch.tensor([5]), None)}

    def cell(x, state):
        h, _ = gru(x["seen"] + x["done"], state["h"])
        return [h, state["count"][0]], {"count": (state["count"][0] + 1, None), "h": h}

    x = dict(zip(("seen", "done"), torch.randn(2, *truth.dones.shape, 2), strict=True))
    (hs, counts), final = unroll_cell(cell, x, truth.episodes, initial=initial)
    for row, (_, steps) in enumerate(rows_of(truth.dones.shape, truth.time_dim)):
        state = initial
        for step in steps:
            output, state = cell({key: value[step][None] for key, value in x.items()}, state)
            assert_close([hs[step][None], counts[step][None]], output)
            state = initial if truth.dones[step] else state
        assert_close((final["h"][row], final["count"][0][row]), (state["h"][0], state["count"][0][0]))


def test_a_nan_stays_in_its_episode():
    x = torch.randn(5, 2)
    x[2] = math.nan
    output, _ = unroll_cell(
        NormalisedGRU(2, 3), x.requires_grad_(), Episodes.from_lengths([2, 1, 2]), torch.zeros(1, 3)
    )
    (gradient,) = torch.autograd.grad(output.square().sum(), x)
    assert (
        output.isnan().any(1).tolist()
        == gradient.isnan().any(1).tolist()
        == [False, False, True, False, False]
    )


@pytest.mark.slow
def test_the_backward_pass_makes_no_whole_tensor_for_each_step():
    x = torch.randn(50, 2, 3, requires_grad=True)
    output, _ = unroll_cell(NormalisedGRU(3, 4), x, random_episodes(50, 2), torch.zeros(2, 4))
    with torch.profiler.profile(record_shapes=True) as profile:
        output.sum().backward()
    assert 0 < sum(any(shape[:1] == [50] for shape in event.input_shapes) for event in profile.events()) < 200
    assert not any(
        "select_backward" in event.name or "slice_backward" in event.name for event in profile.events()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": None}, "needs state or initial"),
        ({"state": torch.zeros(1, 2, 5)}, "state must have 2 on axis 0"),
        ({"initial": torch.zeros(2, 5)}, "initial must have 1 on axis 0"),
        ({"initial": torch.zeros(1, 1)}, "initial must have the structure"),
        ({"state": (torch.zeros(2, 5), 3)}, "only tensors"),
        ({"cell": nn.GRUCell(3, 5)}, "must return a pair"),
        (
            {"cell": nn.LSTMCell(3, 5), "state": (torch.zeros(2, 5),) * 2},
            "state from cell must have the structure",
        ),
        ({"cell": lambda x, h: (x.sum(), h)}, "output of cell must have 2 on axis 0"),
        ({"cell": lambda x, h: (x, h[:, :1])}, "state from cell must have the structure"),
        ({"x": torch.ones(2, 4, 3)}, "x must have the episodes' shape"),
    ],
)
def test_wrong_cells_and_states(change, message):
    arguments = {"cell": NormalisedGRU(3, 5), "x": torch.ones(4, 2, 3), "state": torch.zeros(2, 5)}
    with pytest.raises((TypeError, ValueError), match=message):
        unroll_cell(episodes=random_episodes(4, 2), **arguments | change)
