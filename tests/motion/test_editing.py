"""`cat`, `select`, `with_up`, and the metadata that `map` keeps."""

import numpy as np
import pytest
import torch

from tests.motion.writers import assert_same_rotations, bvh, channels, quaternions
from tests.oracles import motion as oracle
from trajops import MotionLibrary

JOINTS, BODIES = ["hip", "knee", "ankle", "toe"], ["pelvis", "thigh", "foot"]
QUARTER = oracle.Rotation.from_euler("x", 90, degrees=True)


def robot(name="walk", frames=5, **options):
    turns = torch.tensor(quaternions(frames, 3)).float()
    clip = {
        "root_pos": torch.randn(frames, 3),
        "root_rot_xyzw": turns[:, 0],
        "qpos": torch.cat([torch.randn(frames, 3), turns[:, 1], torch.randn(frames, 4)], 1),
        "qvel": torch.randn(frames, 10),
        "joint_pos": torch.randn(frames, 4),
        "torque": 9 * torch.randn(frames, 4),
        "body_pos_w": torch.randn(frames, 3, 3),
        "body_quat_w": turns,
        "body_ang_vel_w": torch.randn(frames, 3, 3),
        "body_contact": torch.randn(frames, 3) > 0,
    }
    metadata = {"joint_names": JOINTS, "body_names": BODIES, "joint_limits": torch.arange(8).view(4, 2)}
    defaults = {"fps": 30, "names": [name], "angles": ["joint_pos"], "metadata": metadata | {"take": name}}
    return MotionLibrary([clip], **defaults | options)


@pytest.fixture
def skeleton(tmp_path):
    joints = [
        ("Hips", -1, [0, 0, 0], channels("ZXY", "XYZ")),
        ("Spine", 0, [0, 2, 0], channels("ZXY", "XYZ")),
        ("Head", 1, [0, 3, 1], channels("ZXY")),
        ("Foot", 0, [1, -4, 0], channels("ZXY")),
    ]
    (tmp_path / "a.bvh").write_text(bvh(joints, np.random.default_rng(0).uniform(-9, 9, (6, 18))))
    return MotionLibrary.load(tmp_path, up="y")


def test_cat_keeps_kinds_up_and_metadata():
    a, b = robot("a", up="y", clip_metadata=[{"who": "me"}]), robot("b", 2, up="y")
    both = MotionLibrary.cat(iter([a, b]))
    assert (both.names, both.lengths.tolist(), both.kinds, both.up) == (["a", "b"], [5, 2], a.kinds, "y")
    assert (both.metadata["body_names"], both.clip_metadata) == (
        BODIES,
        [{"take": "a", "who": "me"}, {"take": "b"}],
    )
    torch.testing.assert_close(list(both), [a[0], b[0]], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: robot(), "both have 'walk'"),
        (lambda: robot("b", fps=50), "rate .* is 50"),
        (lambda: robot("b", up="y"), "up is 'y'"),
        (lambda: robot("b", angles=[]), "kind of 'joint_pos' is 'plain', but .* 'angles'"),
        (lambda: robot("b").select(joints=JOINTS[::-1]), r"joint_names\[0\] is 'toe'"),
        (lambda: robot("b").select(bodies=["foot"]), "has shape"),
        (lambda: robot("b").with_velocities({"v": "root_pos"}), "has the fields"),
        (lambda: robot("b")[0], "libraries must be"),
    ],
)
def test_cat_refuses_a_clash(other, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MotionLibrary.cat([robot(), other()])


def test_select_reaches_every_field_and_entry_with_the_axis():
    whole = robot()
    part, fields = whole.select(joints=["toe", "hip"], bodies=["foot", "pelvis"]), whole.fields
    expected = dict(fields) | {name: fields[name][:, [3, 0]] for name in ("joint_pos", "torque")}
    expected |= {name: x[:, [2, 0]] for name, x in fields.items() if name.startswith("body")}
    expected |= {"qpos": fields["qpos"][:, [*range(7), 10, 7]], "qvel": fields["qvel"][:, [*range(6), 9, 6]]}
    torch.testing.assert_close(dict(part.fields), expected, rtol=0, atol=0)
    assert (part.metadata["joint_names"], part.metadata["body_names"]) == (["toe", "hip"], ["foot", "pelvis"])
    assert (part.metadata["joint_limits"].tolist(), part.kinds) == ([[6, 7], [0, 1]], whole.kinds)


@pytest.mark.parametrize("joints", [["elbow"], ["hip", "hip"], [], [0]])
def test_select_takes_each_known_name_once(joints):
    with pytest.raises(ValueError, match="joints"):
        robot().select(joints=joints)


def test_select_does_not_guess_an_axis():
    metadata = {"joint_names": ["a", "b"], "body_names": ["c", "d"]}
    with pytest.raises(ValueError, match="'load' may have an entry for each joint or for each body"):
        MotionLibrary([{"load": torch.zeros(1, 2)}], fps=1, metadata=metadata).select(joints=["b"])
    three = MotionLibrary(
        [{"base_vel": torch.eye(3), "gravity": torch.eye(3)}], fps=1, metadata={"joint_names": BODIES}
    )
    with pytest.raises(ValueError, match=r"'gravity' may .* be a vector"):
        three.select(joints=["foot"])
    with pytest.raises(ValueError, match="does not fit the names of 2 joints"):
        MotionLibrary([{"joint_pos": torch.zeros(1, 5)}], fps=1, metadata=metadata).select(joints=["b"])


def test_select_takes_a_csvs_names_from_its_header(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,qw,qx,qy,qz,a,b,c\n0,0,1,1,0,0,0,1,2,3\n")
    part = MotionLibrary.load(tmp_path, source_fps=1).select(joints=["c", "a"])
    assert [x.tolist() for x in part[0].values()] == [[[0, 0, 1]], [[1, 0, 0, 0]], [[3, 1]]]
    assert part.clip_metadata == [{"joint_columns": ["c", "a"]}]


def test_a_part_of_a_skeleton_has_the_same_bodies_or_no_parents(skeleton):
    part = skeleton.select(joints=["Hips", "Foot", "Spine"])
    assert (part.metadata["parents"].tolist(), part.metadata["end_parents"].tolist()) == ([-1, 0, 0], [1])
    whole = skeleton.with_bodies().fields["body_pos_w"]
    assert torch.equal(part.with_bodies().fields["body_pos_w"], whole[:, [0, 3, 1]])
    with pytest.raises(ValueError, match="needs a skeleton, with the metadata parents"):
        skeleton.select(joints=["Hips", "Head"]).with_bodies()
    with pytest.raises(ValueError, match="cannot tell whether 'local_quat_wxyz'"):
        skeleton.select(joints=["Head"]).with_up("z")


def test_map_drops_the_names_that_no_longer_fit(skeleton):
    fewer = robot().map(lambda clip: clip | {"body_pos_w": clip["body_pos_w"][:, :2]})
    assert list(fewer.metadata) == ["joint_names", "joint_limits", "take"]
    renamed = robot().map(lambda clip: {"legs": clip["joint_pos"][:, :2], "body_pos_w": clip["body_pos_w"]})
    assert list(renamed.metadata) == ["body_names", "take"]
    keys = skeleton.with_bodies().map(
        lambda clip: {"local_pos": clip["local_pos"], "key": clip["body_pos_w"][:, :2]}
    )
    assert ("joint_names" in keys.metadata, "body_names" in keys.metadata) == (True, False)
    assert not skeleton.map(lambda clip: {"local_quat_wxyz": clip["local_quat_wxyz"][:, :2]}).metadata
    assert (
        skeleton.map(lambda clip: {x: y[1:] for x, y in clip.items()}).metadata.keys()
        == skeleton.metadata.keys()
    )


def test_with_up_turns_what_is_in_the_world():
    before = robot(up="y").with_velocities({"speed": "root_pos", "rate": "joint_pos"})
    old, new = before.fields, (after := before.with_up("z")).fields
    assert (after.up, after.kinds) == ("z", before.kinds)
    for name in "root_pos", "body_pos_w", "body_ang_vel_w", "speed", "qpos", "qvel":
        vectors = [x[name][:, :3].reshape(-1, 3).double().numpy() for x in (new, old)]
        np.testing.assert_allclose(vectors[0], QUARTER.apply(vectors[1]), atol=1e-6)
    for name, order in before.quaternions.items():
        assert_same_rotations(new[name], QUARTER * oracle.rotations_of(old[name].numpy(), order), order)
    assert_same_rotations(
        new["qpos"][:, 3:7], QUARTER * oracle.rotations_of(old["qpos"][:, 3:7].numpy(), "wxyz"), "wxyz"
    )
    for name, start in ("qpos", 7), ("qvel", 3), ("joint_pos", 0), ("rate", 0), ("body_contact", 0):
        assert torch.equal(new[name][:, start:], old[name][:, start:])
    torch.testing.assert_close(dict(after.with_up("y").fields), dict(old))


def test_turning_a_skeleton_turns_its_bodies(skeleton):
    first, second = skeleton.with_up("z").with_bodies(), skeleton.with_bodies().with_up("z")
    torch.testing.assert_close(dict(first.fields), dict(second.fields))


def test_with_up_turns_only_the_first_of_smpls_rotations():
    poses = torch.rand(4, 9).double()
    turned = MotionLibrary([{"poses": poses}], fps=1, rotation_vectors=["poses"], up="y").with_up("z")[0][
        "poses"
    ]
    np.testing.assert_allclose(
        turned[:, :3], (QUARTER * oracle.Rotation.from_rotvec(poses[:, :3].numpy())).as_rotvec()
    )
    assert torch.equal(turned[:, 3:], poses[:, 3:])


@pytest.mark.parametrize(
    ("name", "message"), [("root_ang_vel", "cannot tell"), ("foot", "cannot tell"), ("trans", "SMPL")]
)
def test_with_up_refuses_what_it_cannot_place(name, message):
    with pytest.raises(ValueError, match=message):
        MotionLibrary([{name: torch.ones(2, 3)}], fps=1).with_up("y")
    with pytest.raises(ValueError, match="cannot tell whether 'joint_pos'"):
        MotionLibrary([{"joint_pos": torch.ones(2, 5, 3)}], fps=1).with_up("y")
    colours = MotionLibrary([{"rgb": torch.ones(2, 3)}], fps=1, plain=["rgb"])
    assert colours.with_up("y").fields["rgb"].min() == 1
    with pytest.raises(ValueError, match="between y and z"):
        colours.with_up("x")


@pytest.mark.contract
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("shape", [(), (3,), (2, 17), (0,)])
def test_select_copies_any_dtype_and_shape(backend, threads, dtype, shape):
    threads(2)
    for frames in 1, 7, 700:
        values = torch.randint(-3, 4, (frames, 5, *shape)).to(dtype)
        library = MotionLibrary([{"body_x": values}], fps=1, metadata={"body_names": [*"abcde"]})
        for names, places in ("e", [4]), ("ebadc", [4, 1, 0, 3, 2]):
            assert torch.equal(library.select(bodies=[*names]).fields["body_x"], values[:, places])


def test_edits_pass_gradients_on():
    def edit(positions):
        library = MotionLibrary([{"body_pos_w": positions}], fps=1, metadata={"body_names": BODIES})
        both = MotionLibrary.cat([library, library.map(dict, names=["again"])])
        return both.select(bodies=["foot", "pelvis"]).with_up("y").fields["body_pos_w"]

    assert torch.autograd.gradcheck(edit, torch.randn(2, 3, 3).double().requires_grad_())
