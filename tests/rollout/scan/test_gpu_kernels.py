import math

import pytest
import torch
from torch.testing import assert_close

from tests.gpu_build import build
from tests.gpu_ops import DeviceOps
from tests.gpu_watch import watched
from tests.oracles import scan as oracle
from tests.rollout.scan.test_scan import both_ways, with_gradients
from trajops import Episodes, linear_scan, use_backend
from trajops.rollout.scan.op import ScanBackwardJob, ScanJob

pytest.importorskip("triton")
from trajops.rollout.scan import gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _watched_triton():
    with use_backend("triton"), watched():
        yield


def assert_matches_oracle(gates, x, episodes, state, reverse):
    edges = episodes.starts, episodes.dones, episodes.time_dim
    expected = with_gradients(lambda g, x, s: oracle.linear_scan(g, x, *edges, s, reverse), gates, x, state)
    inputs = (tensor.to(DEVICE) for tensor in (gates, x, state))
    found = with_gradients(lambda g, x, s: linear_scan(g, x, episodes, s, reverse=reverse), *inputs)
    assert_close(found, expected)


@both_ways
@pytest.mark.parametrize(
    ("shape", "time_dim", "features", "dtype", "shared"),
    [
        ((19, 1), 0, (3,), torch.float32, False),
        ((2, 35), 1, (), torch.float32, False),
        ((2, 9, 1), 1, (2,), torch.complex64, True),
        ((9,), 0, (), torch.complex128, False),
        ((3, 5), 0, (), torch.float64, True),
    ],
)
def test_several_programs_tiles_and_runs(small_scan_tiles, reverse, shape, time_dim, features, dtype, shared):
    episodes = Episodes.from_dones(torch.rand(shape) < 0.1, time_dim=time_dim)
    gates, x = torch.randn(2, *shape, *features, dtype=dtype)
    gates = 0.7 * torch.randn(features, dtype=dtype) if shared else gates
    assert_matches_oracle(gates.conj(), x, episodes, torch.randn_like(x.select(time_dim, 0)), reverse)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "time_dim"), [((270, 1, 9), 0), ((1, 2100), 1)])
def test_tiles_of_the_real_size(shape, time_dim):
    episodes = Episodes.from_dones(torch.rand(shape[:2]) < 0.004, time_dim=time_dim)
    gates, x = 1 - torch.rand(shape) / 100, torch.randn(shape) / 10

    def results(device, dtype):
        inputs = (tensor.to(device, dtype) for tensor in (gates, x))
        return with_gradients(lambda g, x: [linear_scan(g, x, episodes)[0].float()], *inputs)

    with use_backend("torch"):
        expected = results("cpu", torch.float64)
    assert_close(results(DEVICE, torch.float32), expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@both_ways
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_cut_stops_a_nan_between_runs_and_tiles(small_scan_tiles, reverse, poison):
    inputs = torch.rand(2, 70, device=DEVICE)
    inputs[:, 6:38] = poison
    gates, x = inputs.requires_grad_()
    h, _ = linear_scan(gates, x, Episodes.from_lengths([6, 32, 32]), reverse=reverse)
    (gradient,) = torch.autograd.grad(h.square().sum(), inputs)
    spoiled = [6 <= step < 38 for step in range(70)]
    assert (~h.isfinite()).tolist() == (~gradient.isfinite()).any(0).tolist() == spoiled


def test_a_product_of_gates_may_leave_float32():
    gates, x = torch.full((2, 16), 1e15, device=DEVICE)
    x[:] = torch.arange(16) == 15
    assert_close(linear_scan(gates, x, Episodes.from_lengths([16]))[0], x)


def both_passes(shape, time_dim, dtype=torch.float32, learned=True, shared=False):
    x, cuts = (
        torch.empty(shape, dtype=dtype, device="meta"),
        torch.empty(shape[:2], dtype=bool, device="meta"),
    )
    gates, state = x.new_empty(shape[2:] if shared else shape), x.new_empty(x.select(time_dim, 0).shape)
    job = ScanJob(x, gates, cuts, state if learned else None, time_dim, shared)
    h = gpu.forward(job)
    gpu.backward(ScanBackwardJob(x, gates, cuts, job.state, h if learned else None, time_dim, shared))


@pytest.mark.parametrize("shared", [False, True])
def test_the_bodies_need_no_op_of_torch(shared):
    with DeviceOps() as ops:
        both_passes((5, 3, 2), 0, torch.complex64, shared=shared)
    assert ops.names == []


def launches():
    for shape in (256, 512, 256), (256, 32, 256), (4096, 8, 256):
        both_passes(shape, 0)
    both_passes((1, 1), 1, shared=True)
    both_passes((3, 2**33), 1)
    both_passes((5, 3), 0, torch.complex64)
    both_passes((5, 3), 0, torch.float64, learned=False)


@pytest.mark.slow
def test_each_pass_is_one_launch_that_fills_a_device_and_does_not_spill():
    variants = build(launches)
    assert [variant.name for variant in variants] == ["scan_forward", "scan_backward"] * 3
    assert [variant.launches for variant in variants] == [5, 5, 1, 1, 1, 1]
    assert [variant.spilled_bytes for variant in variants] == [0] * 6
    for variant in variants[:2]:
        assert min(variant.programs[:3]) >= 256
        assert {(access.per_thread, access.run) for access in variant.accesses} == {(1, 32)}
