from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.episodes.strategies import boundaries
from tests.oracles import recurrent as oracle
from tests.rollout.recurrent.helpers import (
    assert_matches_oracle,
    gated,
    map_state,
    parts_of,
    random_episodes,
    random_state,
)
from trajops import Episodes, unroll

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

MODULES = {
    "gru": partial(nn.GRU, 3, 5),
    "lstm": partial(nn.LSTM, 3, 5),
    "tanh": partial(nn.RNN, 3, 5),
    "relu-deep": partial(nn.RNN, 3, 5, 2, nonlinearity="relu"),
    "gru-deep-no-bias": partial(nn.GRU, 3, 5, 3, bias=False, batch_first=True),
    "lstm-deep-no-bias": partial(nn.LSTM, 3, 5, 2, bias=False),
    "lstm-projected": partial(nn.LSTM, 3, 5, 2, proj_size=2),
    "gru-both-ways": partial(nn.GRU, 3, 5, 2, bidirectional=True),
    "lstm-both-ways": partial(nn.LSTM, 3, 5, bidirectional=True),
    "lstm-projected-both-ways": partial(nn.LSTM, 3, 5, 2, proj_size=4, bidirectional=True),
    "gru-cell": partial(nn.GRUCell, 3, 5),
    "lstm-cell": partial(nn.LSTMCell, 3, 5),
    "relu-cell": partial(nn.RNNCell, 3, 5, bias=False, nonlinearity="relu"),
}
every_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)


@every_module
def test_the_oracle_is_torchs_module_where_nothing_resets(make):
    rnn, x, never = make().double(), torch.randn(4, 2, 3).double(), torch.zeros(4, 2, dtype=torch.bool)
    state = random_state(rnn, 2)
    output, final = oracle.unroll(rnn, x, never, never, 0, state)
    if isinstance(rnn, nn.RNNCellBase):
        for step in x:
            state = rnn(step, state)
    else:
        rnn.batch_first = False
        expected, state = rnn(x, state)
        assert_close(output, expected)
    if final is not None:
        assert_close(final, state)


@every_module
def test_every_configuration(make, every_backend, device):
    assert_matches_oracle(make(), random_episodes(5, 3), device)


@gated
@settings(max_examples=25)
@given(cuts=boundaries(max_rows=3), with_state=st.booleans())
def test_any_layout_and_any_boundaries(kind, backend, cuts, with_state):
    assert_matches_oracle(kind(3, 5), cuts.episodes, with_state=with_state)


@gated
@settings(max_examples=25)
@given(cuts=boundaries(), data=st.data())
def test_windows_with_the_state_carried_equal_the_whole(kind, backend, cuts, data):
    rnn, x, axis = kind(3, 5, 2), torch.randn(*cuts.episodes.shape, 3), cuts.time_dim
    inner = sorted(data.draw(st.lists(st.integers(0, cuts.steps), max_size=3)))
    outputs, state = [], None
    for begin, end in zip([0, *inner], [*inner, cuts.steps], strict=True):
        output, state = unroll(
            rnn, x.narrow(axis, begin, end - begin), cuts.window(begin, end).episodes, state
        )
        outputs.append(output)
    assert_close((torch.cat(outputs, axis), state), unroll(rnn, x, cuts.episodes))


@pytest.mark.slow_in_triton
@gated
@pytest.mark.parametrize(
    "dones", [[0], [1], [0, 0], [0, 1], [[0], [0], [1], [0], [0]], [[0, 1], [1, 0], [0, 0]]]
)
def test_short_rows_and_resets_in_every_row(kind, dones, every_backend, device):
    assert_matches_oracle(kind(3, 5), Episodes.from_dones(dones, time_dim=0), device)


@gated
def test_a_flag_of_two_is_true(kind, backend):
    rnn, x, flags = kind(3, 5), torch.randn(3, 3), torch.tensor([0, 2, 2])
    found, expected = (unroll(rnn, x, Episodes.from_dones(f, time_dim=0)) for f in (flags, flags.bool()))
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow_in_triton
@gated
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("step", [0, 1, 2])
def test_a_nan_stays_in_its_episode(kind, poison, step, every_backend, device):
    rnn, x = kind(2, 5).to(device), torch.ones(3, 2, 2, device=device)
    x[step, 0] = poison
    state = random_state(rnn, 2)
    for part in parts_of(state):
        part[:, 1] = poison
    episodes = Episodes.from_dones(torch.ones(3, 2), time_dim=0, first=[0, 1])
    output, final = unroll(rnn, x.requires_grad_(), episodes, state)
    (gradient,) = torch.autograd.grad(output.square().sum(), x)
    clean = x.isfinite().all(-1)
    assert output[~clean].isnan().any()
    assert output[clean].isfinite().all()
    assert gradient[clean].isfinite().all()
    assert not any(part.any() for part in parts_of(final))


def test_whole_episodes_end_to_end_run_as_if_alone(backend):
    rnn, x, lengths = nn.GRU(3, 5, bidirectional=True), torch.randn(6, 3), [2, 0, 4]
    output, state = unroll(rnn, x, Episodes.from_lengths(lengths))
    assert_close(output, torch.cat([rnn(part)[0] for part in x.split(lengths) if len(part)]))
    assert state is None


@every_module
@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (0, 0)])
def test_no_steps_or_no_rows(make, shape, every_backend, device):
    rnn, x = make().to(device), torch.randn(*shape, 3, device=device, requires_grad=True)
    state = random_state(rnn, shape[1])
    output, final = unroll(rnn, x, random_episodes(*shape), state)
    width = unroll(rnn, x.new_zeros(1, 3), random_episodes(1))[0].shape[-1]
    assert output.shape == (*shape, width)
    assert_close(final, state)
    output.sum().backward()
    assert all(weight.grad is None or not weight.grad.any() for weight in rnn.parameters())


@gated
def test_dropout_falls_between_layers_in_training_only(kind, backend):
    rnn, x, episodes = kind(3, 5, 2, dropout=0.5), torch.randn(4, 3, 3), random_episodes(4, 3, chance=0)
    for training in (True, False):
        torch.manual_seed(1)
        expected = rnn.train(training)(x)
        torch.manual_seed(1)
        assert_close(unroll(rnn, x, episodes), expected)


@gated
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_compute_in_float32(kind, dtype, backend):
    rnn, x, episodes = kind(3, 5).to(dtype), torch.randn(9, 2, 3).to(dtype), random_episodes(9, 2)
    output, state = unroll(rnn, x, episodes)
    assert {part.dtype for part in parts_of(state)} == {dtype}
    assert torch.equal(output, unroll(rnn.float(), x.float(), episodes)[0].to(dtype))


@gated
@pytest.mark.parametrize("widened", ["rnn", "x", "state"])
@pytest.mark.parametrize(
    ("others", "own", "promoted"),
    [
        (torch.float32, torch.float64, torch.float64),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.bfloat16, torch.float16, torch.float32),
    ],
)
def test_mixed_dtypes_promote(kind, widened, others, own, promoted, backend):
    dtypes = dict.fromkeys(["rnn", "x", "state"], others) | {widened: own}
    rnn, x = kind(3, 5).to(dtypes["rnn"]), torch.randn(4, 2, 3).to(dtypes["x"]).requires_grad_()
    state, episodes = (
        map_state(lambda part: part.to(dtypes["state"]), random_state(rnn, 2)),
        random_episodes(4, 2),
    )
    found = unroll(rnn, x, episodes, state)
    gradient = torch.autograd.grad(found[0].sum(), x)
    expected = unroll(
        rnn.to(promoted), x.to(promoted), episodes, map_state(lambda part: part.to(promoted), state)
    )
    assert_close(found, expected, rtol=0, atol=0)
    assert_close(gradient, torch.autograd.grad(expected[0].sum(), x), rtol=0, atol=0)


def test_the_portable_backward_allocates_in_proportion_to_the_steps():
    def allocated(steps):
        x = torch.randn(steps, 4, 3, requires_grad=True)
        loss = unroll(nn.RNN(3, 5), x, random_episodes(steps, 4))[0].sum()
        with torch.profiler.profile(profile_memory=True) as profile:
            loss.backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert allocated(10) < allocated(80) < 9 * allocated(10)


def replaced(name, tensor):
    rnn = nn.GRU(3, 5)
    setattr(rnn, name, nn.Parameter(tensor))
    return rnn


class Doubled(nn.GRU):
    def forward(self, x, state=None):
        return super().forward(2 * x, state)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rnn": nn.Linear(3, 5)}, TypeError, "rnn must be an nn.RNN"),
        ({"rnn": Doubled(3, 5), "x": torch.zeros(4, 2)}, ValueError, "features"),
        ({"rnn": Doubled(3, 5), "state": torch.zeros(2, 5)}, ValueError, r"\[1, 2, 5\], got shape"),
        (
            {"rnn": replaced("weight_hh_l0", torch.zeros(15, 4))},
            ValueError,
            r"weight_hh_l0 must have shape .15, 5.",
        ),
        ({"rnn": replaced("bias_ih_l0", torch.zeros(3))}, ValueError, r"bias_ih_l0 must have shape \[15\]"),
        ({"rnn": replaced("bias_hh_l0", torch.zeros(15, device="meta"))}, ValueError, "on cpu and meta"),
        ({"episodes": torch.zeros(4, 2)}, TypeError, "episodes must be an Episodes"),
        ({"episodes": random_episodes(4, 2, 1)}, ValueError, r"squeeze\(-1\)"),
        ({"x": [[1.0]]}, TypeError, "x must be a tensor"),
        ({"x": torch.zeros(2, 4, 3)}, ValueError, r"\[4, 2\] in front, got shape \[2, 4, 3\]"),
        ({"x": torch.zeros(4, 2, 7)}, ValueError, r"\[4, 2, 3\], got shape \[4, 2, 7\]"),
        ({"x": torch.zeros(4, 2)}, ValueError, r"\[4, 2, 3\], got shape \[4, 2\]"),
        ({"x": torch.zeros(4, 2, 3).long()}, TypeError, "x must be float16"),
        ({"x": torch.zeros(4, 2, 3, device="meta")}, ValueError, "x must be on cpu"),
        ({"state": torch.zeros(2, 5)}, ValueError, r"\[1, 2, 5\], got shape \[2, 5\]"),
        ({"state": torch.zeros(1, 1, 5)}, ValueError, r"\[1, 2, 5\], got shape \[1, 1, 5\]"),
        ({"state": torch.zeros(1, 2, 5).long()}, TypeError, "state must be float16"),
        ({"state": (torch.zeros(1, 2, 5),) * 2}, TypeError, "state must be a tensor"),
        ({"rnn": nn.LSTM(3, 5), "state": torch.zeros(2, 1, 2, 5)}, TypeError, "a pair"),
        ({"rnn": nn.LSTM(3, 5), "state": (torch.zeros(1, 2, 5), None)}, TypeError, r"state\[1\]"),
        (
            {"rnn": nn.GRU(3, 5, bidirectional=True), "state": torch.zeros(2, 2, 5)},
            ValueError,
            "must be None",
        ),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"rnn": nn.GRU(3, 5), "x": torch.zeros(4, 2, 3), "episodes": random_episodes(4, 2)}
    with pytest.raises(error, match=message):
        unroll(**arguments | change)
