"""A traced sampler or lookup gives the eager results, or is refused; the original is unharmed either way."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.motion.test_sampler import assert_same_state
from trajops import MotionLibrary, MotionSampler

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensor):
        return self.function(tensor)


TRACERS = {
    "export": lambda function, tensor: torch.export.export(Function(function), (tensor,)).module(),
    "make_fx": lambda function, tensor: make_fx(Function(function))(tensor),
    "jit.trace": lambda function, tensor: torch.jit.trace(Function(function), tensor),
}


def ramp():
    return MotionLibrary([{"x": torch.arange(9.0)}, {"x": torch.zeros(3)}], fps=1)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_lookup_reads_the_new_time(tracer, backend):
    library, clip = ramp(), torch.zeros(1, dtype=torch.int64)
    traced = TRACERS[tracer](lambda seconds: library.at(clip, seconds)["x"], torch.tensor([1.0]))
    assert traced(torch.tensor([5.5])).tolist() == [5.5]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["frames", "at"])
def test_a_compiled_lookup_checks_its_clips(method):
    torch.compiler.reset()
    lookup = getattr(ramp(), method)
    compiled = torch.compile(lambda clip: lookup(clip, 0)["x"], fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="clip must be from 0 to 1, got 7"):
        compiled(torch.tensor([7, -1]))


def test_an_exported_step_advances_the_sampler(backend):
    sampler, failed = MotionSampler([30, 11], 8, refresh_every=2), torch.arange(8) < 3
    twin = copy.deepcopy(sampler)
    exported = TRACERS["export"](sampler.step, failed)
    assert_same_state(sampler, twin)
    for step in (exported, exported, exported, sampler.step, sampler.step):
        assert torch.equal(step(failed), twin.step(failed))
        assert_same_state(sampler, twin)


@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
def test_any_other_trace_of_a_step_is_refused(tracer, backend):
    sampler, failed = MotionSampler([30, 11], 8, refresh_every=2), torch.arange(8) < 3
    twin = copy.deepcopy(sampler)
    with pytest.raises(RuntimeError, match="MotionSampler decides on the host"):
        TRACERS[tracer](sampler.step, failed)
    for _ in range(5):
        assert torch.equal(sampler.step(failed), twin.step(failed))
    assert_same_state(sampler, twin)


def test_flags_of_a_tensor_subclass_still_refresh_on_time():
    class Flags(torch.Tensor):
        pass

    sampler, twin = (MotionSampler([30, 70], 8, bin_frames=10, refresh_every=2) for _ in range(2))
    for _ in range(6):
        sampler.step((torch.arange(8) < 3).as_subclass(Flags))
        twin.step(torch.arange(8) < 3)
    assert torch.equal(sampler.probabilities(), twin.probabilities())
