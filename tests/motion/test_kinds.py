"""Fields that are not plain numbers: how they blend, and their velocities."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.oracles import motion as oracle
from trajops import MotionLibrary

LENGTHS, FPS = [9, 1, 40, 2, 3], 30
PRECISIONS = [(torch.float32, 2e-6), (torch.float64, 1e-13)]
KINDS = {"x": None, "q_wxyz": "wxyz", "q_xyzw": "xyzw", "poses": "rotation vectors", "yaw": "angles"}


def make_library(dtype, joints):
    def clip_of(frames):
        # Each joint turns at its own pace, from not at all to at random, and signs flip at will.
        pace = torch.tensor([0.3, 0, 1e-4, 1e-2, 50])[torch.arange(joints) % 5, None]
        path = torch.randn(joints, 4) + (torch.randn(frames, joints, 4) * pace).cumsum(0)
        q = normalize(path.double(), dim=-1) * torch.randn(frames, joints, 1).sign()
        poses = torch.from_numpy(oracle.rotations_of(q.numpy(), "wxyz").as_rotvec()).reshape(frames, -1)
        fields = torch.randn(frames, joints, 3), q, q, poses, 4 * torch.randn(frames)
        return {name: values.to(dtype) for name, values in zip(KINDS, fields, strict=True)}

    orders = {"q_wxyz": "wxyz", "q_xyzw": "xyzw"}
    clips = [clip_of(frames) for frames in LENGTHS]
    return MotionLibrary(clips, fps=FPS, quaternions=orders, rotation_vectors=["poses"], angles=["yaw"])


@pytest.mark.contract
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("joints", [1, 21])
def test_rotation_vectors_and_angles_blend_along_the_shorter_arc(backend, dtype, tolerance, joints):
    library = make_library(dtype, joints)
    assert (library.rotation_vectors, library.angles) == (("poses",), ("yaw",))
    poses, yaw = (library[2][name].double().numpy() for name in ("poses", "yaw"))
    for frame, t in zip(range(0, 39, 2), np.linspace(0.02, 0.98, 20), strict=True):
        found = library.at(2, float((frame + t) / FPS))
        expected = oracle.between_rotation_vectors(poses[frame], poses[frame + 1], t)
        np.testing.assert_allclose(found["poses"], expected, atol=2 * tolerance)
        turn = np.angle(np.exp(1j * (yaw[frame + 1] - yaw[frame])))
        np.testing.assert_allclose(found["yaw"], yaw[frame] + t * turn, atol=tolerance)


def test_from_179_to_minus_179_degrees_passes_180(backend):
    clip = {"root_orient": np.radians([[0, 0, 179], [0, 0, -179]]), "yaw": np.radians([179, -179])}
    library = MotionLibrary([clip], fps=30, rotation_vectors=["root_orient"], angles=["yaw"]).resample(60)
    assert library.fields["root_orient"][1].abs().tolist() == pytest.approx([0, 0, math.pi])
    assert library.fields["yaw"][1].abs().item() == pytest.approx(math.pi)


def test_rotation_vectors_keep_their_stored_frames_and_their_whole_turns(backend):
    angles = torch.tensor([0, 0, 1e-9, 3.3, 3.6, 7, 7.5, 13, 13.5], dtype=torch.float64)
    axis = torch.tensor([0.6, 0, -0.8], dtype=torch.float64)
    library = MotionLibrary([{"poses": angles[:, None] * axis}], fps=1, rotation_vectors="poses")
    assert torch.equal(library.at(0, torch.arange(9))["poses"], library.fields["poses"])
    between = library.at(0, [0.5, 1.5, 3.5, 5.5, 7.5])["poses"]
    torch.testing.assert_close(
        between, torch.tensor([0, 5e-10, 3.45, 7.25, 13.25], dtype=axis.dtype)[:, None] * axis
    )


def test_qpos_keeps_a_unit_root_quaternion(backend):
    rows = [[0, 0, 1, 0.0087, 0, 0, 1, 0.5], [2, 0, 1, 0.0087, 0, 0, -1, 1.5]]
    library = MotionLibrary([{"joint_pos": rows}], fps=1, metadata={"joint_names": ["knee"]})
    assert (library.kinds, library.quaternions) == ({"joint_pos": "qpos"}, {})
    assert library.at(0, 0.5)["joint_pos"].tolist() == pytest.approx([1, 0, 1, 0, 0, 0, 1, 1], abs=1e-4)
    with pytest.raises(ValueError, match="'joint_pos' is MuJoCo's qpos"):
        library.with_velocities({"joint_vel": "joint_pos"})
    joints = library.map(lambda clip: {"joint_pos": clip["joint_pos"][:, 7:]})
    assert joints.with_velocities({"joint_vel": "joint_pos"}).fields["joint_vel"].tolist() == [[1], [1]]


def test_qpos_is_not_taken_for_plain_numbers(backend):
    rows = torch.tensor([[0, 0, 0, 0.0, 0, 0, sign, 0, 0] for sign in (1, -0.95, 1)])
    options = {"fps": 1, "metadata": {"joint_names": ["a", "b"]}}
    library = MotionLibrary([{"joint_pos": rows}], **options)
    for each in library, library.map(lambda clip: {"joint_pos": clip["joint_pos"][:, :8]}):
        assert each.at(0, 0.5)["joint_pos"][6].item() == pytest.approx(0.975)
    with pytest.raises(ValueError, match="'joint_pos' is MuJoCo's qpos, so not all angles"):
        MotionLibrary([{"joint_pos": rows}], angles=["joint_pos"], **options)
    rows[1, 6] = 0
    with pytest.raises(ValueError, match=r"frame 1: the quaternion joint_pos\[3:7\] has length 0,"):
        MotionLibrary([{"joint_pos": rows}], **options)


def test_an_arms_qpos_is_plain_numbers():
    joints = 0.5 + 0.05 * torch.randn(50, 14)  # Any four of them are about as long as a quaternion.
    assert MotionLibrary([{"qpos": joints}], fps=1).kinds == {}


def test_a_huge_rotation_vector_is_refused_and_cannot_stall_a_kernel(backend):
    with pytest.raises(ValueError, match=r"frame 1: poses\[2\] is 1e\+18, which is too large"):
        MotionLibrary([{"poses": [[0, 0, 0], [0, 0, 1e18]]}], fps=1, rotation_vectors=["poses"])
    library = MotionLibrary([{"poses": torch.zeros(4, 3)}], fps=1, rotation_vectors=["poses"])
    library.fields["poses"][3, 2] = 1e18
    assert library.with_velocities({"spin": "poses"}).fields["spin"][:2].tolist() == [[0, 0, 0]] * 2
    assert library.at(0, [0.5, 2.5])["poses"][0].tolist() == [0, 0, 0]


def test_a_gap_in_markers_does_not_spread_to_the_frames_beside_it(backend):
    library = MotionLibrary([{"markers": [[1.0], [2], [math.nan], [4], [5]]}], fps=30)
    found = library.at(0, torch.arange(9) / 60)["markers"][:, 0]
    assert found.tolist() == pytest.approx([1, 1.5, 2, *[math.nan] * 3, 4, 4.5, 5], nan_ok=True)
    moving = library.with_velocities({"speed": "markers"}).map(lambda clip: clip)
    assert moving.fields["speed"][:, 0].tolist() == pytest.approx(
        [30, math.nan, 30, math.nan, 30], nan_ok=True
    )


@pytest.mark.contract
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("joints", [1, 21])
def test_velocities_follow_scipy_clip_by_clip(backend, dtype, tolerance, joints):
    library = make_library(dtype, joints)
    moving = library.with_velocities({f"{name}_vel": name for name in KINDS})
    assert (moving.kinds, len(library.fields)) == (library.kinds, len(KINDS))
    for clip in moving:
        for name, kind in KINDS.items():
            expected = oracle.velocities(clip[name].numpy(), FPS, kind)
            assert (clip[f"{name}_vel"].shape, clip[f"{name}_vel"].dtype) == (expected.shape, dtype)
            np.testing.assert_allclose(clip[f"{name}_vel"], expected, atol=FPS * tolerance)


def test_angular_velocity_is_in_the_world_frame(backend):
    tilted = oracle.Rotation.from_euler("x", 1.0)
    spinning = oracle.Rotation.from_rotvec(np.arange(50)[:, None] * [0, 0, 0.2]) * tilted
    library = MotionLibrary([{"rot_xyzw": spinning.as_quat()}], fps=10).with_velocities(
        {"rot_xyzw": "rot_xyzw"}
    )
    np.testing.assert_allclose(library.fields["rot_xyzw"], [[0, 0, 2]] * 50, atol=1e-12)
    assert library.kinds == {}


def test_velocities_of_integers_and_of_half_types(backend):
    clip = {"steps": [0, 1, 4], "half": torch.tensor([0, 1, 4]).bfloat16()}
    fields = MotionLibrary([clip], fps=0.5).with_velocities({"a": "steps", "b": "half"}).fields
    assert fields["a"].tolist() == fields["b"].tolist() == [0.5, 1, 1.5]
    assert (fields["a"].dtype, fields["b"].dtype) == (torch.float32, torch.bfloat16)


def test_the_real_roots_speed(data):
    library = MotionLibrary.load(data / "motion/g1", source_fps=30, quat_order="wxyz")
    assert 1 < library.with_velocities({"v": "root_pos"}).fields["v"].norm(dim=1).max() < 1.5


def test_derivatives_in_the_fields_and_the_time():
    def read(poses, yaw, seconds):
        library = MotionLibrary(
            [{"poses": poses, "yaw": yaw}], fps=1, rotation_vectors=["poses"], angles=["yaw"]
        )
        moving = library.with_velocities({"spin": "poses", "rate": "yaw"})
        return tuple(moving.at(0, seconds).values())

    poses = torch.tensor([[0.0, 0, 0], [0, 0, 0], [1, 2, -1], [0, 3.5, 0], [1, 3, 0]])
    given = [x.double().requires_grad_() for x in (poses, 4 * torch.randn(5), torch.arange(4) + 0.3)]
    assert torch.autograd.gradcheck(read, given)
    at_frames = torch.arange(5.0, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda poses: read(poses, given[1], at_frames), given[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotation_vectors": ["pose"]}, "rotation_vectors must be one of"),
        ({"rotation_vectors": ["two"]}, "a multiple of 3"),
        ({"rotation_vectors": ["three"], "angles": ["three"]}, "is in angles, but is also given as rotation"),
        ({"angles": ["count"]}, "'count' must be floats"),
        ({"up": "w"}, "up must be one of"),
        ({"clip_metadata": [{}, {}]}, "clip_metadata must be 1 dicts"),
    ],
)
def test_wrong_kinds(options, message):
    with pytest.raises(ValueError, match=message):
        MotionLibrary(
            [{"two": torch.ones(4, 2), "three": torch.ones(4, 3), "count": range(4)}], fps=1, **options
        )


def test_wrong_velocities():
    library = MotionLibrary([{"x": [0.0]}], fps=1)
    with pytest.raises(TypeError, match="a dict from new names to fields"):
        library.with_velocities(["x"])
    with pytest.raises(ValueError, match=r"fields\['x'\] must be one of 'x', got 'v'"):
        library.with_velocities({"x": "v"})
