import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.gpu_build import build
from tests.rollout.recurrent.helpers import (
    assert_matches_oracle,
    assert_matches_portable,
    gated,
    random_episodes,
)
from trajops import unroll, use_backend
from trajops.rollout.recurrent._op import BackwardJob, ForwardJob

pytest.importorskip("triton")
from trajops.rollout.recurrent._triton import body as bodies

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Forces Triton, with small tiles and results that start as NaN. Lists the kernels that ran."""
    names, launch, new_empty = [], bodies.launch, torch.Tensor.new_empty
    monkeypatch.setattr(bodies, "_UNITS", 16)
    monkeypatch.setattr(
        bodies, "launch", lambda *args, **kw: (names.append(args[0].__name__), launch(*args, **kw))
    )

    def poisoned(*args, **options):
        tensor = new_empty(*args, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    with use_backend("triton"):
        yield names


@gated
@pytest.mark.parametrize(("shape", "time_dim"), [((3, 18), 0), ((17, 2), 1), ((2, 3, 3), 1)])
def test_several_tiles_of_rows_units_and_depth(kind, shape, time_dim, launched):
    assert_matches_oracle(
        kind(3, 20), random_episodes(*shape, time_dim=time_dim), DEVICE, with_initial=len(shape) == 2
    )
    assert launched == ["forward_steps", "backward_steps"]


@gated
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_saturated_gates_and_small_signals(kind):
    episodes = random_episodes(3, 2, chance=0)
    assert_matches_oracle(kind(1, 5), episodes, DEVICE, scale=1e8)
    rnn, x = kind(3, 5, bias=False), 1e-12 * torch.randn(3, 2, 3)
    expected = rnn(x)[0]
    with torch.no_grad():
        assert_close(1e12 * unroll(rnn.to(DEVICE), x.to(DEVICE), episodes)[0].cpu(), 1e12 * expected)


def test_what_does_not_fit_takes_the_portable_path(launched):
    assert_matches_portable(nn.GRU(2, 513), random_episodes(3, 1), DEVICE)
    assert_matches_oracle(nn.GRU(2, 3).double(), random_episodes(2, 1), DEVICE)
    assert not launched


@gated
@pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter cannot show a race")
@pytest.mark.parametrize("hidden", [20, 256])
def test_many_programs_and_steps(kind, hidden, monkeypatch):
    monkeypatch.setattr(bodies, "_UNITS", 64)
    assert_matches_portable(kind(48, hidden), random_episodes(24, 2100, chance=0.02), DEVICE)


@gated
@pytest.mark.parametrize("both_ways", [False, True])
def test_no_value_is_read_on_the_host(kind, both_ways, bodies_on_meta):
    with torch.device("meta"):
        rnn, x = kind(3, 5, 2, bidirectional=both_ways), torch.empty(4, 2, 3, requires_grad=True)
        unroll(rnn, x, random_episodes(4, 2))[0].sum().backward()
    assert x.grad.shape == x.shape


def launches():
    for kind, hidden in ((nn.GRU, 128), (nn.LSTM, 256)):
        for outer, steps, inner, taped in ((1, 1, 1, False), (3, 16, 32, True)):
            with torch.device("meta"):
                weights = [weight.detach() for weight in kind(7, hidden).parameters()]
                state = torch.empty(1 + (kind is nn.LSTM), outer * inner, hidden)
                x, starts = torch.empty(outer, steps, inner, 7), torch.empty(outer, steps, inner).bool()
            output, last, tape = bodies.forward(ForwardJob(x, starts, state, None, *weights, taped))
            bodies.backward(BackwardJob(x, starts, state, None, *weights[:2], tape, output, last, True, True))


def test_the_kernels_compile_once_for_all_sizes_and_do_not_spill():
    found = [(variant.name, variant.launches, variant.spilled_bytes) for variant in build(launches)]
    assert found == [("forward_steps", 2, 0), ("backward_steps", 2, 0)] * 2
