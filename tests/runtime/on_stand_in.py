"""A device with no kernels uses the CPU's. `test_host.py` runs these in a process of their own."""

import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import trajops
from tests.runtime.stand_in import DEVICE, launches
from trajops import check
from trajops._runtime import backend, ops
from trajops._runtime.backend import BackendError
from trajops.check.compare import Target


# The stand-in has no generator of random numbers, which replay needs.
@pytest.mark.parametrize("name", [name for name in check.CASES if not name.startswith("Replay")])
def test_every_op_passes_its_check(name):
    (verdict,) = check.verdicts(check.CASES[name], [Target("auto", DEVICE, "interpreter")], "float32", 1)
    assert not verdict.fault


def gradient(function, x, y, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, y, **options).square().sum(), x)


def second_derivative(x, y):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(trajops.soft_dtw(x, y).sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x, create_graph=True)


def search(x, y, as_array=False, **options):
    stream = y.flatten(0, 1)
    return trajops.dtw_search(x[:2], stream.cpu().numpy() if as_array else stream, k=2, **options)


CALLS = {
    "soft_dtw": partial(gradient, trajops.soft_dtw),
    "soft_alignment": partial(gradient, trajops.soft_alignment),
    "second derivative": second_derivative,
    "vmap": lambda x, y: torch.vmap(trajops.soft_dtw)(x[None], y[None]),
    "an empty batch": lambda x, y: trajops.soft_dtw(x[:0], y[:0]),
    "dtw_path": trajops.dtw_path,
    "monotonic_alignment": lambda x, y: trajops.monotonic_alignment((x @ y.mT).half()),
    "pairwise_dtw": partial(gradient, trajops.pairwise_dtw),
    "nearest_dtw": partial(trajops.nearest_dtw, k=2),
    "barycenter": lambda x, y: trajops.barycenter(x, max_iter=1, init=y[0]),
    "dtw_search": search,
    "dtw_search of an array": partial(search, as_array=True),
    "dtw_search of an array's windows": partial(search, as_array=True, fixed_length=True),
}


def series(length, device=DEVICE):
    return torch.randn(2, 9, length, 2, generator=torch.Generator().manual_seed(0)).to(device)


def launches_of(call, length):
    given = series(length)
    launches.clear()
    call(*given)
    return launches.total()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_results_are_the_cpu_s_and_longer_series_take_no_more_launches(call):
    found, expected = (tree_leaves(call(*series(12, device))) for device in (DEVICE, "cpu"))
    assert {result.device for result in found} == {DEVICE}
    assert_close([result.cpu() for result in found], expected, rtol=1e-4, atol=1e-4)
    assert launches_of(call, 40) == launches_of(call, 12)


def stays_on_the_device(call=CALLS["soft_dtw"]):
    return launches_of(call, 12) > 100 and not launches["read"]


def test_the_portable_backend_stays_on_the_device():
    assert not stays_on_the_device()
    with trajops.use_backend("torch"):
        assert stays_on_the_device()


def test_without_numba_the_work_stays_on_the_device(monkeypatch):
    monkeypatch.setattr(backend, "_failed", {("numba", "cpu", None)})
    assert stays_on_the_device()


def test_other_ops_stay_on_the_device():
    x, y = series(12)
    launches.clear()
    trajops.gae(x, y, trajops.Episodes.from_dones(x[..., 0] > 1, time_dim=0), last_value=x[0])
    assert launches.total()
    assert not launches["read"]


def test_a_compiled_call_and_its_gradient():
    compiled = torch.compile(trajops.soft_dtw, fullgraph=True, backend="eager")
    assert_close(gradient(compiled, *series(12))[0].cpu(), CALLS["soft_dtw"](*series(12, "cpu"))[0])


@pytest.mark.parametrize("length", [0, 13, -(2**40)])
@pytest.mark.parametrize(
    "call",
    [
        trajops.soft_dtw,
        trajops.dtw_path,
        trajops.pairwise_dtw,
        trajops.nearest_dtw,
        lambda x, y, **lengths: trajops.monotonic_alignment(x @ y.mT, **lengths),
        lambda x, y, x_lengths: trajops.barycenter(x, lengths=x_lengths),
    ],
)
def test_a_length_out_of_range_raises_as_on_the_cpu(call, length):
    with pytest.raises(ValueError, match=f"lengths must be from 1 to 12, got {length} at index 8"):
        call(*series(12), x_lengths=torch.tensor([5] * 8 + [length]).to(DEVICE))


@pytest.fixture
def as_cuda(monkeypatch):
    monkeypatch.setattr(backend, "_device_of", lambda tensor: "cpu" if tensor.is_cpu else "cuda:0")
    monkeypatch.setattr(backend, "_failed", set())
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.fixture
def triton_body(as_cuda, monkeypatch):
    """A function that puts its argument in the place of alignment's GPU body."""
    pytest.importorskip("triton")
    load = ops._load
    return lambda body: monkeypatch.setattr(ops, "_load", lambda path: body if ".gpu" in path else load(path))


@pytest.mark.parametrize("name", ["soft_dtw", "pairwise_dtw", "nearest_dtw", "dtw_search"])
def test_cuda_without_triton_warns_once_and_uses_the_cpu_from_the_first_call(as_cuda, monkeypatch, name):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(backend, "_device_of", lambda tensor: str(tensor.device))
        expected = launches_of(CALLS[name], 12)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match="not installed. Alignment and search then copy") as caught:
        assert [launches_of(CALLS[name], 12) for _ in range(2)] == [expected] * 2
    assert len(caught) == 1


def test_cuda_uses_the_cpu_once_triton_has_failed_but_not_in_a_graph(triton_body, monkeypatch):
    def failing(job):
        raise BackendError("no compiler")

    triton_body(failing)
    with pytest.warns(RuntimeWarning, match="no compiler"):
        assert launches_of(trajops.soft_dtw, 12) < 100
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert stays_on_the_device()


@pytest.mark.parametrize("name", ["soft_dtw", "soft_alignment", "pairwise_dtw", "nearest_dtw"])
def test_cuda_with_triton_does_not_wait_for_the_host(triton_body, name):
    triton_body(ops._load("trajops.align.portable:align"))
    assert stays_on_the_device(CALLS[name])


def test_a_sampler_takes_and_gives_the_device_s_tensors():
    lengths, failures = torch.tensor([30, 7, 12]), torch.rand(9, 5) < 0.3
    seen = {}
    for device in DEVICE, torch.device("cpu"):
        sampler = trajops.MotionSampler(lengths.to(device), 5, bin_frames=4, refresh_every=2, seed=1)
        live, results = (sampler.clip, sampler.frame, sampler.global_frame), []
        for failed in failures.to(device):
            results += [sampler.step(failed), *(part.clone() for part in live)]
        sampler.record(failed, ~failed)
        sampler.reset(sampler.advance(failed))
        sampler.place(*torch.tensor([[0, 3], [2, 1], [11, 6]]).to(device))
        sampler.clip_weights = torch.tensor([1.0, 2, 0]).to(device)
        results += [part.clone() for part in live]
        state = sampler.state_dict()
        sampler.reset()
        sampler.load_state_dict(state)
        results += [*live, *sampler.sample(4), *sampler.metrics().values()]
        results += [sampler.clip_lengths, sampler.bin_clip, sampler.bin_start]
        assert {result.device for result in results} == {sampler.device} == {device}
        seen[device] = [*(result.cpu() for result in results), sampler.probabilities(), sampler.counts()]
    assert_close(*seen.values(), rtol=0, atol=0)
