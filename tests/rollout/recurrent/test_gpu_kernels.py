import copy
from contextlib import ExitStack
from operator import attrgetter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.gpu_build import build
from tests.gpu_watch import watched
from tests.rollout.recurrent.helpers import (
    assert_matches_oracle,
    assert_matches_portable,
    gated,
    random_episodes,
    results_and_gradients,
)
from trajops import Episodes, unroll, use_backend
from trajops.rollout.recurrent.op import LayerBackwardJob, LayerJob

pytest.importorskip("triton")
from trajops.rollout.recurrent import gpu as bodies

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Forces Triton, under the watcher. Lists the kernels that ran."""
    names, launch = [], bodies.launch
    monkeypatch.setattr(
        bodies, "launch", lambda *args, **kw: (names.append(args[0].__name__), launch(*args, **kw))
    )
    with use_backend("triton"), watched():
        yield names


@pytest.fixture
def small_tiles(monkeypatch):
    for name in "_LOOP_TILE", "_SMALL_TILE":
        monkeypatch.setattr(bodies, name, bodies._Tile(16, 16, (16, 16), 4))
    monkeypatch.setattr(bodies, "_SHORTEST_CHUNK", 2)


@pytest.mark.slow
@gated
@pytest.mark.parametrize(("shape", "time_dim"), [((3, 18), 0), ((17, 2), 1), ((2, 3, 3), 1)])
@pytest.mark.parametrize("stepwise", [False, True])
def test_several_tiles_of_rows_units_and_depth(
    kind, shape, time_dim, stepwise, small_tiles, launched, monkeypatch
):
    monkeypatch.setattr(bodies, "_STEPWISE_FROM", 20 if stepwise else 21)
    assert_matches_oracle(
        kind(3, 20), random_episodes(*shape, time_dim=time_dim), DEVICE, with_initial=len(shape) == 2
    )
    forward, backward = (shape[time_dim], shape[time_dim] + 1) if stepwise else (1, 1)
    assert launched == ["forward_steps"] * forward + ["backward_steps"] * backward


@gated
def test_every_way_for_episodes_to_lie_over_chunks(kind, small_tiles):
    starts = torch.cartesian_prod(*[torch.arange(2)] * 5)
    episodes = Episodes.from_starts(starts, time_dim=1, last=False)
    assert_matches_oracle(kind(2, 3), episodes, DEVICE, with_initial=True)


@pytest.mark.skipif(DEVICE != "cpu", reason="it counts in the interpreter")
def test_short_episodes_run_side_by_side(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    steps_of_programs, enter = [], InterpreterBuilder.set_grid_idx

    def count(_):  # A step ends in one barrier.
        steps_of_programs[-1] += 1

    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda *a: (steps_of_programs.append(0), enter(*a))
    )
    barrier = InterpreterBuilder.create_barrier
    monkeypatch.setattr(InterpreterBuilder, "create_barrier", lambda self: (count(self), barrier(self)))
    with torch.no_grad():
        unroll(nn.GRU(1, 1), torch.ones(24, 1), Episodes.from_lengths([3] * 8))
    assert steps_of_programs == [10, 11, 8]


@gated
def test_tensor_cores_get_the_weights_in_their_layout(kind, small_tiles, monkeypatch):
    """Without the rounding, the interpreter computes TF32 in full precision. A GPU keeps 11 bits."""
    if DEVICE == "cpu":
        for name in "_to_tf32", "_rounded":
            monkeypatch.setattr(bodies, name, lambda x: x.clone() if torch.is_tensor(x) else x)
    rnn, x, episodes = kind(3, 20).to(DEVICE), torch.randn(2, 3, 3, device=DEVICE), random_episodes(2, 3)
    results = []
    for allowed in False, True:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        results.append(results_and_gradients(lambda rnn, x: unroll(rnn, x, episodes), rnn, x))
    tolerance = 1e-6 if DEVICE == "cpu" else 1e-2
    assert_close(*results, rtol=tolerance, atol=tolerance)


def to_11_bits(x):
    """A tie goes away from zero, as in PTX's `cvt.rna.tf32`."""
    fraction, exponent = x.double().frexp()
    return (fraction * 2**11 + fraction.sign() / 2).trunc().ldexp(exponent - 11).float()


@pytest.mark.skipif(torch.version.hip is not None, reason="AMD's cards do not use TF32")
def test_both_factors_are_rounded_to_tf32_and_a_nan_stays(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    rnn, x, (h, c) = nn.LSTM(3, 20), torch.randn(1, 4, 3), torch.randn(2, 1, 4, 20)
    h.view(torch.int32)[0, :2, 0] = torch.tensor([2**31 - 1, -1])  # The NaNs that a carry would reach.
    rounded = copy.deepcopy(rnn)
    episodes = Episodes.from_starts(torch.zeros(1, 4, dtype=torch.bool, device=DEVICE), time_dim=0)
    with torch.no_grad():
        rounded.weight_hh_l0.copy_(to_11_bits(rnn.weight_hh_l0))
        expected = rounded(x, (to_11_bits(h), c))[0]
        found = unroll(rnn.to(DEVICE), x.to(DEVICE), episodes, (h.to(DEVICE), c.to(DEVICE)))[0]
    assert found[0, :2].isnan().all()
    assert_close(found[0, 2:].cpu(), expected[0, 2:], rtol=0, atol=1e-6)
    assert bodies._rounded(h)[0, :2, 0].isnan().all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"cudnn.allow_tf32": False, "cuda.matmul.fp32_precision": "tf32"}, False),
        ({"cudnn.rnn.fp32_precision": "ieee"}, False),
        ({"cudnn.allow_tf32": False, "cudnn.rnn.fp32_precision": "tf32"}, True),
        ({"cudnn.conv.fp32_precision": "ieee"}, True),
        ({"cudnn.enabled": False, "cuda.matmul.fp32_precision": "ieee"}, False),
        ({"cudnn.enabled": False, "cuda.matmul.fp32_precision": "tf32"}, True),
    ],
)
def test_tf32_follows_the_setting_of_torchs_own_rnns(settings, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # Undoing it resets all of cuDNN's.
    with ExitStack() as undo:
        for path, value in settings.items():
            owner, _, name = path.rpartition(".")
            owner = attrgetter(owner)(torch.backends)
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        assert bodies._allows_tf32() == (expected and not torch.version.hip)


@gated
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_saturated_gates_and_small_signals(kind):
    episodes = random_episodes(3, 2, chance=0)
    assert_matches_oracle(kind(1, 5), episodes, DEVICE, scale=1e8)
    rnn, x = kind(3, 5, bias=False), 1e-12 * torch.randn(3, 2, 3)
    expected = rnn(x)[0]
    with torch.no_grad():
        assert_close(1e12 * unroll(rnn.to(DEVICE), x.to(DEVICE), episodes)[0].cpu(), 1e12 * expected)


def test_what_does_not_fit_takes_the_portable_path(launched, monkeypatch):
    monkeypatch.setattr(bodies, "_WIDEST", 32)
    assert_matches_portable(nn.GRU(2, 33), random_episodes(3, 1), DEVICE)
    assert_matches_oracle(nn.GRU(2, 3).double(), random_episodes(2, 1), DEVICE)
    assert not launched


@gated
@pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter cannot show a race")
@pytest.mark.parametrize("hidden", [20, 128, 256])
@pytest.mark.parametrize("rows", [40, 2100])
def test_many_programs_and_steps(kind, hidden, rows):
    assert_matches_portable(kind(48, hidden), random_episodes(24, rows, chance=0.02), DEVICE)


@gated
@pytest.mark.parametrize("both_ways", [False, True])
def test_no_value_is_read_on_the_host(kind, both_ways, bodies_on_meta):
    with torch.device("meta"):
        rnn, x = kind(3, 5, 2, bidirectional=both_ways), torch.empty(4, 2, 3, requires_grad=True)
        unroll(rnn, x, random_episodes(4, 2))[0].sum().backward()
    assert x.grad.shape == x.shape


def both_passes(kind, hidden, outer, steps, inner, taped=True):
    with torch.device("meta"):
        weights = [weight.detach() for weight in kind(7, hidden).parameters()]
        state = torch.empty(1 + (kind is nn.LSTM), outer * inner, hidden)
        x, starts = torch.empty(outer, steps, inner, 7), torch.empty(outer, steps, inner).bool()
    output, last, tape = bodies.forward(LayerJob(x, starts, state, None, *weights, taped))
    bodies.backward(LayerBackwardJob(x, starts, state, None, *weights[:2], tape, output, last, True, True))


def with_tf32():
    both_passes(nn.GRU, 128, 1, 97, 64)
    both_passes(nn.GRU, 128, 3, 1, 1, taped=False)
    both_passes(nn.GRU, 512, 1, 2, 16)
    both_passes(nn.LSTM, 256, 1, 2, 4096)


def without_tf32():
    torch.backends.cudnn.allow_tf32 = False
    with_tf32()


@pytest.mark.slow
@pytest.mark.parametrize(("launches", "target"), [(with_tf32, "sm_80"), (without_tf32, "gfx942")])
def test_the_kernels_spread_out_follow_tf32_and_do_not_spill(launches, target):
    variants = build(launches, ["sm_90", target])
    assert [variant.name for variant in variants] == ["forward_steps", "backward_steps"] * 3
    programs = [[32, 1], [32, 1], [32] * 2, [32] * 3, [256] * 2, [256] * 3]
    assert [variant.programs for variant in variants] == programs
    assert {variant.mma > 0 for variant in variants} == {launches is with_tf32}
    assert [variant.spilled_bytes for variant in variants] == [0] * 6
    assert max(variant.shared_bytes for variant in variants) <= 99 * 1024  # What a GeForce card allows.
