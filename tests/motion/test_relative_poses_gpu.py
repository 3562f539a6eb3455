"""The GPU kernel of `relative_poses`."""

import math

import pytest
import torch
from torch.testing import assert_close

from tests.gpu_build import build
from tests.gpu_ops import DeviceOps
from tests.gpu_watch import watched
from tests.motion.test_relative_poses import assert_follows_oracle, poses
from tests.oracles import motion as oracle
from trajops import relative_poses, use_backend

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def by_kernel(*tensors, **options):
    with use_backend("triton"), watched():
        found = relative_poses(*(x if x is None else x.to(DEVICE) for x in tensors), **options)
    return tuple(x if x is None else x.cpu() for x in found)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize(
    ("order", "heading_only", "up"), [("wxyz", True, "z"), ("xyzw", True, "y"), ("xyzw", False, "x")]
)
def test_follows_scipy(dtype, tolerance, order, heading_only, up):
    bodies, origins = poses(17, 3, 11, dtype=dtype), poses(17, dtype=dtype)
    options = {"order": order, "heading_only": heading_only, "up": up}
    assert_follows_oracle(bodies, origins, tolerance, function=by_kernel, **options)


def test_vertical_backward_and_broken_origins():
    turns = [[yaw, pitch] for yaw in (-180, -45, 0, 179.9999999, 180) for pitch in (90, -90, 0)]
    upright = torch.tensor(oracle.Rotation.from_euler("ZY", turns, degrees=True).as_quat())
    origin_quat = torch.cat([upright, -2 * upright, torch.tensor([[0, 0, 0, 0], [1, math.nan, 0, 0]])])
    given = *poses(len(origin_quat), 2), poses(len(origin_quat))[0], origin_quat
    with use_backend("torch"):
        expected = relative_poses(*given, order="xyzw")
    assert_close(by_kernel(*given, order="xyzw"), expected, equal_nan=True)


def test_slices_half_types_and_nothing():
    state = torch.randn(5, 4, 13, device=DEVICE).half()
    pos, quat = state[..., :3], state[..., 3:7]
    for given in [
        (pos, quat, pos[:, 0], quat[:, 0]),
        (state[..., :6:2], None, pos[:1, 0], quat[:1, 0]),
        (pos[:, :0], quat[:, :0], pos[:, 0], quat[:, 0]),
    ]:
        with use_backend("torch"):
            expected = relative_poses(*given, order="wxyz")
        assert_close(by_kernel(*given, order="wxyz"), expected, check_device=False)


def call(origins, bodies, dtype=torch.float32, **options):
    state = torch.empty(origins, bodies, 13, dtype=dtype, device="meta")
    with use_backend("triton"):
        relative_poses(state[..., :3], state[..., 3:7], state[:, 0, :3], state[:, 0, 3:7], **options)


def test_a_call_on_slices_takes_no_torch_op(bodies_on_meta):
    with DeviceOps() as seen:
        call(64, 30, order="wxyz")
    assert seen.names == []


def launches():
    for sizes in (1, 1), (4096, 30), (2**30, 17):
        call(*sizes, order="wxyz")
        call(*sizes, torch.float64, order="xyzw", heading_only=False)


@pytest.mark.slow
def test_a_call_is_one_launch_that_coalesces_and_that_no_size_recompiles():
    variants = build(launches)
    assert [(v.name, v.launches, v.spilled_bytes) for v in variants] == [("_relative", 3, 0)] * 2
    assert {access.axis for variant in variants for access in variant.accesses} == {1}
