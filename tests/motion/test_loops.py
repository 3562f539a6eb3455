import math

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.motion.writers import bvh, channels
from tests.oracles import motion as oracle
from trajops import MotionLibrary

LENGTHS, FPS = [6, 1, 2, 11], 8
MOVING = "root_pos", "body_pos_w"


def make_library(up="z", dtype=torch.float64):
    clips = [
        {
            "root_pos": torch.randn(n, 3, dtype=dtype),
            "body_pos_w": torch.randn(n, 19, 3, dtype=dtype),
            "body_quat_w": normalize(torch.randn(n, 2, 4, dtype=dtype), dim=-1),
            "body_lin_vel_w": torch.randn(n, 19, 3, dtype=dtype),
            "contact": torch.arange(n),
        }
        for n in LENGTHS
    ]
    return MotionLibrary(clips, fps=FPS, up=up)


def unrolled(clip, up, frames):
    """The clip, written out over these frames."""
    travel = (clip["root_pos"][-1] - clip["root_pos"][0]) * torch.tensor([axis != up for axis in "xyz"])
    return {
        name: torch.stack([oracle.looped(values, frame, travel if name in MOVING else 0) for frame in frames])
        for name, values in clip.items()
    }


@pytest.mark.contract
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("up", "xyz")
def test_frames_repeat_and_move_on(backend, up, dtype):
    library, frames = make_library(up, dtype), range(-23, 24)
    found = library.frames(torch.arange(4)[:, None], torch.tensor(frames), loop=True)
    for index, clip in enumerate(library):
        torch.testing.assert_close({name: x[index] for name, x in found.items()}, unrolled(clip, up, frames))
    alone = library.frames(3, 23, "body_pos_w", loop=True)
    assert torch.equal(alone["body_pos_w"], found["body_pos_w"][3, -1])


def test_at_blends_the_repeated_frames(backend):
    library, seconds = make_library(), torch.arange(-70, 71, dtype=torch.float64) / 32
    for index, clip in enumerate(library):
        found = library.at(index, seconds, loop=True)
        for name, values in unrolled(clip, "z", range(-24, 25)).items():
            expected = [
                oracle.value_at(values.numpy(), FPS, time + 3, quaternions="quat" in name)
                for time in seconds.tolist()
            ]
            if "quat" in name:  # A period's first quaternion may have either sign.
                expected *= np.sign((found[name].numpy() * expected).sum(-1, keepdims=True))
            np.testing.assert_allclose(found[name], expected, atol=1e-12)


def test_times_at_the_edges(backend):
    library = make_library()
    found = library.at(0, [-1e-30, 0, math.nan, math.inf, 1e300], loop=True)
    torch.testing.assert_close(found["root_pos"][0], found["root_pos"][1])
    assert found["root_pos"][2:4].isnan().all()
    assert found["contact"][:4].tolist() == [0] * 4
    ends = library.frames(3, [-(2**63), 2**63 - 1], "contact", loop=True)["contact"]
    assert ends.tolist() == [-(2**63) % 10, (2**63 - 1) % 10]
    assert library.at([], 0.5, loop=True)["body_pos_w"].shape == (0, 19, 3)


def test_the_first_body_that_is_not_the_world_gives_the_travel(backend):
    bodies = torch.tensor([[[0.0, 0, 0], [0, 0, 1], [5, 5, 5]], [[0, 0, 0], [2, 1, 3], [9, 9, 9]]])
    qpos = torch.tensor([[0.0, 0, 1, 1, 0, 0, 0, 7], [2, 1, 3, 1, 0, 0, 0, 8]])
    metadata = {"body_names": ["world", "pelvis", "head"], "joint_names": ["neck"]}
    library = MotionLibrary([{"body_pos_w": bodies, "joint_pos": qpos}], fps=1, metadata=metadata)
    for found in library.frames(0, 3, loop=True), library.at(0, 3, loop=True):
        assert found["body_pos_w"][1:].tolist() == [[6, 3, 1], [11, 8, 5]]
        assert found["joint_pos"].tolist() == [6, 3, 1, 1, 0, 0, 0, 7]
    alone = library.map(lambda clip: {"joint_pos": clip["joint_pos"]})
    assert alone.frames(0, -1, loop=True)["joint_pos"][:3].tolist() == [-2, -1, 1]


@pytest.mark.parametrize(
    ("root", "bodies"),
    [
        ("trans", "markers"),
        ("root_trans_offset", "smpl_joints"),
        ("trans_orig", "marker_data"),
        ("body_positions", "rigid_body_pos"),
    ],
)
def test_other_formats_positions_move_too(backend, root, bodies):
    way, still = torch.tensor([[0.0, 0, 0], [1, 2, 3]]), torch.zeros(2, 2, 3)
    clip = {root: way, bodies: still, "local_pos": still, "local_body_pos": still}
    found = MotionLibrary([clip], fps=1).frames(0, 2, loop=True)
    assert [found[name].tolist() for name in clip] == [
        [2, 4, 0], [[2, 4, 0]] * 2, [[2, 4, 0], [0, 0, 0]], [[0, 0, 0]] * 2,
    ]  # fmt: skip


def test_integer_positions_and_clips_without_a_root(backend):
    library = MotionLibrary([{"root_pos": [[0, 0, 0], [1, 0, 0], [4, 0, 1]]}], fps=1)
    assert library.frames(0, 5, loop=True)["root_pos"].tolist() == [9, 0, 0]
    assert library.at(0, [3.4, 3.6], loop=True)["root_pos"].tolist() == [[5, 0, 0], [8, 0, 0]]
    assert MotionLibrary([{"x": [0.0, 2, 9]}], fps=1).at(0, [2.5, 3.5], loop=True)["x"].tolist() == [1, 1]


def test_derivatives():
    def read(root, seconds):
        library = MotionLibrary([{"root_pos": root}], fps=1)
        return library.at(0, seconds, loop=True)["root_pos"], library.frames(0, [-4, 7], loop=True)[
            "root_pos"
        ]

    given = [x.double().requires_grad_() for x in (torch.randn(4, 3), torch.arange(-4, 8) + 0.3)]
    assert torch.autograd.gradcheck(read, given)


WAY = torch.arange(11.0)[:, None] * torch.tensor([0.5, 0, 0]) + torch.tensor([0, 0, 1])


@pytest.mark.parametrize("name", ["root_pos_w", "base_pos", "Pelvis_Position"])
def test_points_that_travel_with_the_root_move_on_under_any_name(backend, name):
    clip = {name: WAY, "feet": torch.stack([WAY + 1, 0 * WAY], 1), "box_pos_w": 0 * WAY}
    library = MotionLibrary([clip], fps=2)
    for found in library.at(0, [4.75, 11.25, -0.25], loop=True), library.frames(0, [9, 22, -1], loop=True):
        root = found[name]
        assert root[:, 0].tolist() in ([4.75, 11.25, -0.25], [4.5, 11, -0.5])
        torch.testing.assert_close(found["feet"], torch.stack([root + 1, 0 * root], 1))
        assert not found["box_pos_w"].any()


def test_travel_under_an_unknown_name_is_refused():
    library = MotionLibrary([{"where": WAY}], fps=1)
    with pytest.raises(ValueError, match="cannot loop: 'where' ends far from where it begins"):
        library.frames(0, 12, loop=True)
    assert library.map(dict, plain=["where"]).frames(0, 12, loop=True)["where"].tolist() == [1, 0, 1]


def test_a_fixed_first_body_is_no_root():
    library = MotionLibrary([{"body_pos_w": torch.stack([0 * WAY, WAY, WAY + 1], 1)}], fps=1)
    assert library.frames(0, 12, loop=True)["body_pos_w"][1:, 0].tolist() == [6, 7]


@pytest.mark.parametrize("tilt", [0, 90])
def test_hips_travel_below_a_fixed_root(backend, tmp_path, tilt):
    joints = [
        ("Origin", -1, [0, 0, 0], channels("X")),
        ("Hips", 0, [0, 0, 0], channels("Z", "XYZ")),
        ("Head", 1, [0, 5, 0], channels("Z")),
    ]
    for name, frames in ("short", 5), ("whole", 13):
        rows = [[tilt, t, *((9, 2 * t), (2 * t, -9))[tilt > 0], 10 * (t % 4), 0] for t in range(frames)]
        (tmp_path / f"{name}.bvh").write_text(bvh(joints, rows, "1"))
    library, seconds = MotionLibrary.load(tmp_path, up="y").with_bodies(), torch.arange(48) / 4
    torch.testing.assert_close(library.at(0, seconds, loop=True), library.at(1, seconds), atol=1e-4, rtol=0)
    torch.testing.assert_close(library.frames(0, 11, loop=True), library.frames(1, 11), atol=1e-4, rtol=0)


def test_a_cycle_that_resampling_cuts_short_does_not_loop(tmp_path):
    phase = torch.arange(12)[:, None] / 11
    clips = [{"joint_pos": (math.tau * turns * phase + torch.arange(3)).sin()} for turns in (0.6, 1)]
    library = MotionLibrary(clips, fps=30, names=["open", "cycle"])
    cut = library.resample(50)
    cut.save(tmp_path / "cut.npz")
    for each in cut, cut[1:], MotionLibrary.cat([cut[:1], cut[1:]]), MotionLibrary.load(tmp_path / "cut.npz"):
        with pytest.raises(ValueError, match="'cycle' was a closed cycle"):
            each.frames(0, 30, loop=True)
    closed = cut.map(lambda clip: {"joint_pos": torch.cat([clip["joint_pos"][:-1], clip["joint_pos"][:1]])})
    for each, period in (cut[:1], 18), (closed, 18), (library.resample(60), 22):
        assert torch.equal(each.frames(0, period + 1, loop=True)["joint_pos"], each[0]["joint_pos"][1])


def test_only_what_travels_moves_on():
    turning = normalize(torch.stack([WAY[:, 0], WAY[:, 2], WAY[:, 2], WAY[:, 0]], 1))
    reaching = torch.stack([WAY, WAY * torch.tensor([3, 1, 1])], 1)
    poses = {"hand_pose_b": torch.cat([0 * WAY + 1, turning], 1), "box_pose": torch.cat([WAY, turning], 1)}
    library = MotionLibrary([{"root_pos": WAY, "root_vel": WAY, "joint_pos": reaching} | poses], fps=1)
    found = {name: values[..., 0].tolist() for name, values in library.frames(0, 32, loop=True).items()}
    assert found == {"root_pos": 16, "root_vel": 1, "joint_pos": [16, 18], "hand_pose_b": 1, "box_pose": 16}
