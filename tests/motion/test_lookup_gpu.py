"""The GPU kernel of `frames` and `at`."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from tests.gpu_build import build
from tests.gpu_ops import DeviceOps
from tests.gpu_watch import watched
from tests.motion import test_kinds, test_loops
from tests.oracles import motion as oracle
from trajops import MotionLibrary, use_backend
from trajops.motion.library.op import LookupJob, lookup_op

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def by_kernel(library, method, *arguments, **options):
    with use_backend("triton"), watched():
        found = getattr(library.to(DEVICE), method)(*arguments, **options)
    return {name: values.cpu() for name, values in found.items()}


def assert_as_portable(library, method, *arguments, **options):
    with use_backend("torch"):
        expected = getattr(library, method)(*arguments, **options)
    assert_close(by_kernel(library, method, *arguments, **options), expected, equal_nan=True)


@pytest.mark.parametrize(("dtype", "tolerance"), test_kinds.PRECISIONS)
@pytest.mark.parametrize(("joints", "places"), [(5, 19), (91, 2)])
def test_each_kind_follows_scipy(dtype, tolerance, joints, places):
    library, fps = test_kinds.make_library(dtype, joints), test_kinds.FPS
    clip = {name: values.double().numpy() for name, values in library[2].items()}
    frames, fractions = np.random.default_rng(0).integers(39, size=places), np.linspace(0.02, 0.98, places)
    found = by_kernel(library, "at", 2, (frames + fractions) / fps)
    for place, (frame, t) in enumerate(zip(frames, fractions, strict=True)):
        expected = {
            name: oracle.value_at(clip[name], fps, (frame + t) / fps, quaternions=name != "x")
            for name in ("x", "q_wxyz", "q_xyzw")
        }
        expected["poses"] = oracle.between_rotation_vectors(*clip["poses"][frame : frame + 2], t)
        before, after = clip["yaw"][frame : frame + 2]
        expected["yaw"] = before + t * np.angle(np.exp(1j * (after - before)))
        for name, values in expected.items():
            np.testing.assert_allclose(found[name][place], values, rtol=0, atol=tolerance, err_msg=name)


def test_stored_frames_come_back_exactly():
    stored = test_kinds.make_library(torch.float32, 5)
    library = MotionLibrary(list(stored), fps=32, rotation_vectors=["poses"], angles=["yaw"])
    frames = torch.tensor([-(2**63), -1, 0, 1, 2, 8, 2**63 - 1])
    clip = torch.arange(len(library))[:, None]
    rows = (library.lengths.cumsum(0) - library.lengths)[clip] + frames.clamp(0).minimum(
        library.lengths[clip] - 1
    )
    expected = {name: values[rows] for name, values in library.fields.items()}
    assert_close(by_kernel(library, "frames", clip, frames), expected, rtol=0, atol=0)
    assert_close(by_kernel(library, "at", clip, frames / 32), expected, rtol=0, atol=0)


@pytest.mark.parametrize("up", "xz")
def test_loops_follow_the_clip_written_out(up):
    library, clips = test_loops.make_library(up), torch.arange(4)[:, None]
    frames, seconds = (
        torch.tensor([-21, -10, -1, 0, 4, 5, 23]),
        torch.tensor([-69, -1, 0, 18, 19, 20, 70]) / 32,
    )
    whole = by_kernel(library, "frames", clips, frames, loop=True)
    between = by_kernel(library, "at", clips, seconds, loop=True)
    for index, clip in enumerate(library):
        for name, values in test_loops.unrolled(clip, up, range(-24, 25)).items():
            assert_close(whole[name][index], values[frames + 24])
            expected = [
                oracle.value_at(values.numpy(), test_loops.FPS, time + 3, quaternions="quat" in name)
                for time in seconds.tolist()
            ]
            np.testing.assert_allclose(between[name][index], expected, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("loop", [False, True])
def test_odd_fields_and_times(loop):
    qpos = torch.cat([torch.randn(5, 3), normalize(torch.randn(5, 4)), torch.randn(5, 2)], 1)
    markers = torch.randn(5, 2, 3)
    markers[2, 0] = math.nan
    clip = {
        "qpos": qpos.double(),
        "markers": markers,
        "smpl_joints": torch.randint(100, (5, 2, 3), dtype=torch.int16),
        "local_pos": torch.randn(5, 2, 3).half(),
        "poses": torch.tensor([0, 3.3, 3.6, 7, 7.5], dtype=torch.float64)[:, None]
        * torch.tensor([0.6, 0, -0.8]),
        "yaw": torch.tensor([0, math.pi, 0, -3, 3], dtype=torch.float64),
        "contact": torch.rand(5, 3) < 0.5,
        "count": 2**60 + torch.arange(5),
        "nothing": torch.zeros(5, 0),
    }
    library = MotionLibrary([clip], fps=1, rotation_vectors=["poses"], angles=["yaw"])
    seconds = [
        math.nan,
        math.inf,
        -math.inf,
        -1e-30,
        0.5,
        0.9999,
        1.0001,
        1.5,
        2.9999,
        3.4,
        3.6,
        4,
        11.7,
        -6.5,
    ]
    assert_as_portable(library, "at", 0, seconds, loop=loop)
    assert_as_portable(library, "at", 0, torch.tensor([[1], [9]], dtype=torch.int32), loop=loop)
    assert_as_portable(library, "frames", 0, [-7, 3, 4, 9], loop=loop)
    assert_as_portable(library, "frames", 0, [-(2**63), 2**63 - 1], "count", loop=loop)
    for arguments in ([], []), (0, 0.5, "nothing"), (0, 0.5, []), (0, 0.5):
        assert_as_portable(library, "at", *arguments, loop=loop)


def test_float64_fields_meet_their_thresholds_unrounded():
    clip = {
        "poses": np.array([[0, 0, math.pi], [0, 0, math.pi + 0.2]]),
        "markers": np.array([[math.nan], [2]]),
    }
    library = MotionLibrary([clip], fps=1, rotation_vectors=["poses"])
    found = by_kernel(library, "at", 0, [0.5, 0.999])
    assert found["poses"][0].tolist() == pytest.approx([0, 0, 0.1 - math.pi])
    assert found["markers"][1].item() == 2


def test_a_clip_out_of_range_is_clamped():
    """On a GPU, raising would make the host wait."""
    numbers = [torch.tensor(x, device=DEVICE) for x in ([-1, 2, 2**40], [0] * 3, [0, 2], [1, 0], [5, 6, 7])]
    clip, frame, first, last, values = numbers
    with watched():
        assert lookup_op(LookupJob(clip, frame, None, first, last, [values], (0,), (0,)), "triton")[
            0
        ].tolist() == [5, 7, 7]


class Elsewhere(torch.Tensor):
    """Stands for a GPU's tensor, where there is no GPU."""

    is_cpu, device = False, torch.device("cuda", 0)

    def to(self, *_):
        return self.as_subclass(torch.Tensor)

    def new_empty(self, *arguments):
        return self.to().new_empty(*arguments)


def test_a_library_on_the_cpu_clamps_clips_from_a_gpu():
    library, clips = MotionLibrary([{"x": [5.0]}, {"x": [7.0]}], fps=1), torch.tensor([-1, 2**40])
    clips = clips.cuda() if DEVICE == "cuda" else clips.as_subclass(Elsewhere)
    with use_backend("torch"):
        assert library.frames(clips, 0)["x"].tolist() == [5, 7]


def tracking_library(device):
    shapes = {"joint_pos": (29,), "body_pos_w": (30, 3), "body_lin_vel_w": (30, 3)}
    clip = {name: torch.randn(3, *shape) for name, shape in shapes.items()}
    return MotionLibrary([clip | {"body_quat_w": normalize(torch.randn(3, 30, 4), dim=-1)}], fps=50).to(
        device
    )


@pytest.mark.parametrize("loop", [False, True])
def test_a_call_takes_no_torch_op_but_to_place_a_number_and_copies_nothing(loop, bodies_on_meta):
    library, clip = tracking_library("meta"), torch.empty(64, dtype=torch.int64, device="meta")
    seconds = torch.empty(64, 5, device="meta")
    for method, arguments, ops in [
        (library.at, (clip, seconds[:, 0]), []),
        (library.at, (clip[:, None], seconds), []),
        (library.frames, (clip[:, None], clip[:5]), []),
        (library.at, (clip, 0.05), ["add"]),
        (library.at, (clip, 1), ["add"]),
        (library.at, (clip, np.float32(0.05)), ["add"]),
        (library.frames, (0, clip), ["add"]),
    ]:
        with use_backend("triton"), DeviceOps() as seen:
            method(*arguments, loop=loop)
        assert seen.names == ops


def launches():
    library = tracking_library("meta")
    clip = {"qpos": torch.eye(9)[3:4].double(), "poses": torch.zeros(1, 72).bfloat16(), "yaw": torch.zeros(1)}
    clip |= {"markers": torch.zeros(1, 5, 3), "contact": torch.ones(1, 2).bool(), "trans": [[0, 0, 0]]}
    odd = MotionLibrary([clip], fps=1, rotation_vectors=["poses"], angles=["yaw"]).to("meta")
    with use_backend("triton"):
        for count in 1, 4096, 2**33 + 1:
            clips, seconds = (
                torch.empty(count, dtype=torch.int64, device="meta"),
                torch.empty(count, device="meta"),
            )
            library.at(clips, seconds)
            library.frames(clips, clips, loop=True)
            odd.at(clips, seconds, loop=True)


@pytest.mark.slow
def test_a_call_is_one_launch_that_coalesces_and_that_no_size_recompiles():
    variants = build(launches)
    assert [(v.name, v.launches, v.spilled_bytes) for v in variants] == [("_read", 3, 0)] * 3
    for variant in variants[:2]:
        frames = [access for access in variant.accesses if math.prod(access.shape[1:]) > 1]
        assert len(frames) >= 8
        assert all(access.axis == len(access.shape) - 1 for access in frames)
