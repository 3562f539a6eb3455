"""Where Triton cannot build a kernel, a call takes the portable path, and nothing is half changed."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from trajops import Episodes, FrameStack, MotionSampler, unroll, use_backend
from trajops._runtime import backend, ops
from trajops._runtime.backend import BackendError, KernelError

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CPU tensors stand in for a GPU's")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if shutil.which("gcc") is None:
        pytest.skip("the mock of libcuda needs gcc")
    command = [sys.executable, "-m", "tests.runtime.mock_gpu", tmp_path_factory.mktemp("gpu")]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_a_sound_machine_takes_the_kernels_in_silence(seen):
    assert seen["all is well"] == {"auto": ["kernel"] * 3, "forced": "kernel", "warnings": []}


@pytest.mark.slow
def test_the_alignment_of_a_slice_compiles_nothing(seen):
    aligned, others = seen["slices"]
    assert {"_scan", "scan_forward", "_relative", "diagonal_of_tiles", "backward_steps"} <= set(aligned)
    assert others == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("no libcuda", "libcuda.so"),
        ("no compiler", "C compiler"),
        ("a wrong CC", "/nonexistent"),
        ("no Python.h", "Python.h"),
        ("ptxas fails", "no such gpu-name"),
        ("an old driver", "kernel image is invalid"),
        ("an old card", "compute capability 8.0, and the card has 7.5"),
    ],
)
def test_a_device_that_triton_cannot_serve(seen, trouble, cause):
    auto, forced, (warning,) = (seen[trouble][key] for key in ("auto", "forced", "warnings"))
    assert auto == ["portable"] * 3
    assert forced.startswith("BackendError")
    assert cause in forced
    assert cause in warning


@pytest.mark.slow
def test_an_old_card_costs_a_new_one_nothing(seen):
    assert "on cuda:1" in seen["an old card"]["warnings"][0]
    assert seen["an old card"]["afterwards"] == "kernel"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "cause", "other_op"),
    [
        ("too much shared memory", "shared memory", "kernel"),
        ("does not compile", "power of 2", "kernel"),
        ("too many registers", "too many resources", "portable"),  # The other op has the same kernel.
    ],
)
def test_one_kernel_that_fails_costs_the_other_ops_nothing(seen, trouble, cause, other_op):
    auto, forced, (warning,) = (seen[trouble][key] for key in ("auto", "forced", "warnings"))
    assert auto == ["portable", "portable", other_op]
    assert forced.startswith("KernelError")
    assert cause in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("no memory to load", "out of memory"),
        ("an illegal address", "illegal memory access"),
        ("a CPU tensor", "cpu tensor"),
    ],
)
def test_a_real_fault_is_raised_and_gives_nothing_up(seen, trouble, cause):
    outcomes = [*seen[trouble]["auto"], seen[trouble]["forced"]]
    assert all(cause in outcome and not outcome.startswith("BackendError") for outcome in outcomes)
    assert (seen[trouble]["warnings"], seen[trouble]["afterwards"]) == ([], "kernel")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "error"),
    [
        ("an unknown argument", "KeyError"),
        ("an argument of no known type", "TypeError"),
        ("a wrong option", "AssertionError"),
        ("torch has no memory", "OutOfMemoryError"),
    ],
)
def test_a_fault_of_the_call_is_raised_as_it_is(seen, trouble, error):
    first, second, other_op = seen[trouble]["auto"]
    assert all(outcome.startswith(error) for outcome in (first, second, seen[trouble]["forced"]))
    assert (seen[trouble]["warnings"], other_op) == ([], "kernel")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Has "auto" send CPU tensors to Triton's interpreter."""
    monkeypatch.setattr(backend, "_device_of", lambda tensor: "cuda:0")
    monkeypatch.setattr(backend, "_failed", set())
    monkeypatch.setattr(backend, "_warned", set())


@pytest.fixture
def refuse(as_on_a_gpu, monkeypatch):
    """A function after which no kernel can be built that `refused(name, arguments)` picks."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def begin(refused, error=BackendError):
        def refusing(kernel, **arguments):
            if refused(kernel.__name__, arguments):
                raise error("refused")
            return run(kernel, **arguments)

        monkeypatch.setattr(InterpretedFunction, "run", refusing)

    return begin


@pytest.mark.parametrize(("platform", "package"), [("linux", "triton"), ("win32", "triton-windows")])
def test_a_gpu_without_triton(as_on_a_gpu, monkeypatch, platform, package):
    monkeypatch.setattr(backend, "sys", SimpleNamespace(platform=platform))
    for name in [name for name in sys.modules if name.startswith("trajops") and re.search(r"\.gpu\b", name)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(ops, "_load", ops._load.__wrapped__)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert FrameStack(2).push(torch.ones(1)).tolist() == [[1, 1]]
        assert MotionSampler([1], 1).step([False]).tolist() == [True]
    (warning,) = caught
    assert "ModuleNotFoundError" in str(warning.message)
    assert f"pip install {package}." in str(warning.message)


def tensors_of(state):
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor | float | int)}


@pytest.mark.parametrize("error", [BackendError, KernelError])
@pytest.mark.parametrize(
    ("refresh_every", "last"),
    [(9, "_close_step"), (1, "_close_step"), (1, "_sum_block"), (1, "_offset_block"), (1, "_update")],
)
def test_a_sampler_steps_once_whichever_kernel_fails(refuse, monkeypatch, refresh_every, last, error):
    monkeypatch.setattr("trajops.motion.sampler.gpu.BLOCK", 4)
    failed = torch.tensor([True, False, True])
    with use_backend("torch"):
        sampler = MotionSampler([9, 3], 3, bin_frames=2, refresh_every=refresh_every)
        portable = copy.deepcopy(sampler)
        ended = portable.step(failed)
    refuse(lambda name, arguments: name == last and not arguments.get("RECORD"), error)
    with pytest.warns(RuntimeWarning, match="refused"):
        assert torch.equal(sampler.step(failed), ended)
    assert_close(tensors_of(sampler.state_dict()), tensors_of(portable.state_dict()), rtol=1e-14, atol=0)


def test_a_frame_is_pushed_once(refuse):
    stack = FrameStack(2)
    for frame in 1, 2:
        stack.push(torch.tensor([frame]))
    refuse(lambda *_: True)
    with pytest.warns(RuntimeWarning, match="refused"):
        assert stack.push(torch.tensor([3])).tolist() == [[2, 3]]
    assert stack.push(torch.tensor([4])).tolist() == [[3, 4]]


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_backward_pass_follows_the_other_body_s_forward_pass(refuse, kind, failing):
    rnn, x = kind(2, 3), torch.randn(3, 2, 2, requires_grad=True)
    episodes = Episodes.from_starts([[1, 1], [0, 1], [0, 0]], time_dim=0)
    with use_backend("torch"):
        expected = torch.autograd.grad(unroll(rnn, x, episodes)[0].square().sum(), [x, *rnn.parameters()])
    with pytest.warns(RuntimeWarning, match=f"for recurrent_{failing}"):  # noqa: PT031
        refuse(lambda *_: failing == "forward", KernelError)
        loss = unroll(rnn, x, episodes)[0].square().sum()
        refuse(lambda *_: failing == "backward", KernelError)
        found = torch.autograd.grad(loss, [x, *rnn.parameters()])
    assert_close(found, expected)
