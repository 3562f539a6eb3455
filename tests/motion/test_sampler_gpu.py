"""What makes the per-step calls fit for a CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu_build import build
from trajops import MotionSampler, use_backend


def per_step_calls(sampler, mask):
    sampler.step(mask)
    sampler.record(mask, mask)
    sampler.advance(mask)
    sampler.reset(mask)


class Transfers(TorchDispatchMode):
    """Notes the ops that touch a tensor on the host."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(isinstance(arg, torch.Tensor) and arg.is_cpu and arg.ndim for arg in args):
            self.seen.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_no_call_reads_a_value_or_copies_from_the_host(name, bodies_on_meta):
    pytest.importorskip(name)
    mask = torch.empty(64, dtype=torch.bool, device="meta")
    with use_backend(name):
        sampler = MotionSampler([300, 70], 64, kernel_size=3, refresh_every=2, max_ratio=3, device="meta")
        with Transfers() as transfers:
            per_step_calls(sampler, mask)
            sampler.place(mask, 1, sampler.frame)
            sampler.refresh()
            sampler.sample(5)
            metrics = sampler.metrics()
    assert not transfers.seen
    assert {value.shape for value in metrics.values()} == {()}


def launches():
    with use_backend("triton"):
        for envs, frames in (1, 60_000), (4096, 10**6), (77, 200_001):
            sampler = MotionSampler([frames, 3], envs, refresh_every=2, device="meta")
            for _ in range(2):
                sampler.step(torch.empty(envs, dtype=torch.bool, device="meta"))
        per_step_calls(sampler, torch.empty(envs, dtype=torch.bool, device="meta"))
        MotionSampler([5000], 4, max_ratio=3, device="meta").refresh()


@pytest.mark.slow
def test_kernels_compile_once_for_all_sizes_without_spills():
    pytest.importorskip("triton")
    variants = build(launches)
    # A reset, a step, its two halves around a refresh, and the masked record and advance.
    assert [variant.name for variant in variants].count("_update") == 6
    assert {variant.name for variant in variants} == {
        "_update",
        "_close_step",
        "_sum_block",
        "_find_cap",
        "_offset_block",
    }
    assert not any(variant.spilled_bytes for variant in variants)


def test_a_replayed_step_refreshes_on_time(device):
    """A replay runs the launches of one captured call, and no Python."""
    eager, replayed = (
        MotionSampler([30, 11], 20, bin_frames=4, refresh_every=3, device=device) for _ in range(2)
    )
    replayed._steps = None  # As after a capture: only the device counts the steps.
    for _ in range(4):
        failed = (torch.rand(20) < 0.3).to(device)
        eager.step(failed)
        replayed.step(failed)
        assert torch.equal(replayed.probabilities(), eager.probabilities())
        assert torch.equal(replayed.global_frame, eager.global_frame)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_equals_eager_steps():
    eager, captured = (MotionSampler([3000, 70], 4096, refresh_every=3, device="cuda") for _ in range(2))
    failed = torch.rand(4096, device="cuda") < 0.05
    for _ in range(3):
        eager.step(failed)
        captured.step(failed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ended = captured.step(failed)
    for _ in range(10):
        failed.copy_(torch.rand(4096) < 0.05)
        graph.replay()
        assert torch.equal(ended, eager.step(failed))
        assert torch.equal(captured.global_frame, eager.global_frame)
    assert torch.equal(captured.probabilities(), eager.probabilities())
