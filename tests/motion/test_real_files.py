"""A file of each kind from a public project, against values that were found without these readers."""

import json

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.motion.test_npz import assert_same
from tests.motion.writers import assert_same_rotations
from trajops import MotionLibrary

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def load(data, tmp_path):
    """Whatever loads must also be saved whole."""

    def load(name, **options):
        library = MotionLibrary.load(data / "motion/formats" / name, **options)
        library.save(tmp_path / "saved.npz")
        assert_same(MotionLibrary.load(tmp_path / "saved.npz"), library)
        return library

    return load


def test_cmu_bvh(load):
    library = load("cmu_example.bvh")
    names, parents, offsets = (library.metadata[key] for key in ("joint_names", "parents", "offsets"))
    assert (len(names), library.lengths, library.fps, library.up) == (31, 278, 120, "y")
    frame = library.frames(0, 100)
    local = Rotation.from_quat(frame["local_quat_wxyz"].roll(-1, -1).numpy())
    positions, rotations = [frame["root_pos"].numpy()], [local[0]]
    for joint, parent in enumerate(parents[1:].tolist(), 1):
        positions.append(positions[parent] + rotations[parent].apply(offsets[joint].tolist()))
        rotations.append(rotations[parent] * local[joint])
    np.testing.assert_allclose(positions[names.index("Head")], [7.9563, 22.8394, -12.8320], atol=1e-4)
    np.testing.assert_allclose(positions[names.index("LeftHand")], [11.0992, 13.2484, -15.3453], atol=1e-4)


def test_poselib_equals_its_npz(load, data):
    library, expected = load("poselib_backflip.npy"), np.load(data / "motion/cmu/backflip.npz")
    assert (library.fps, library.metadata["joint_names"]) == (16, expected["joint_names"].tolist())
    np.testing.assert_array_equal(library.metadata["parents"], expected["parents"])
    for name in "root_pos", "local_rot_xyzw":
        np.testing.assert_array_equal(library.fields[name], expected[name])


def test_protomotions_equals_its_csv(load, data):
    library = load("jumpjack.motion", quat_order="xyzw")
    rows = np.loadtxt(data / "motion/g1/jumpjack.csv", delimiter=",")
    assert (library.fps, library.metadata, library.fields["rigid_body_contacts"].dtype) == (
        30,
        {},
        torch.bool,
    )
    np.testing.assert_allclose(library.fields["dof_pos"], rows[:, 7:], atol=1e-6)
    assert_same_rotations(
        library.fields["rigid_body_rot"][:, 0], Rotation.from_quat(rows[:, [4, 5, 6, 3]]), "xyzw"
    )


def test_gmt_has_its_quaternions_normalised(load):
    library = load("gmt_airkick.pkl", quat_order="xyzw")
    assert (library.lengths, library.fps) == (200, pytest.approx(29.8873592))
    assert library.fields["local_body_pos"].shape[1] == len(library.metadata["link_body_list"]) == 38
    torch.testing.assert_close(library.fields["root_rot"].norm(dim=1), torch.ones(200))


def test_mimickit_equals_deepmimics_text(load, data):
    library = load("mimickit_backflip.pkl")
    assert (library.fps, library.fields["joint_pos"].shape) == (16, (29, 28))
    rows = np.array(json.loads((data / "motion/formats/deepmimic_backflip.txt").read_text())["Frames"])
    np.testing.assert_allclose(library.fields["root_pos"][:, 2], rows[:, 2], atol=1e-5)  # There, y is up.
    tilt = Rotation.from_quat(library.fields["root_quat_xyzw"].numpy()).apply([0, 0, 1])[:, 2]
    np.testing.assert_allclose(
        tilt, Rotation.from_quat(rows[:, [5, 6, 7, 4]]).apply([0, 1, 0])[:, 1], atol=1e-3
    )
    with pytest.raises(ValueError, match=r"backflip\.txt: it is JSON"):
        load("deepmimic_backflip.txt")


def test_a_csv_whose_header_gives_the_order(load, data):
    library = load("pi_plus_goal.csv", source_fps=30)
    rows = np.loadtxt(data / "motion/formats/pi_plus_goal.csv", delimiter=",", skiprows=1, dtype=np.float32)
    assert library.quaternions == {"root_quat": "xyzw"}
    np.testing.assert_array_equal(torch.cat(list(library.fields.values()), 1), rows)
    with pytest.raises(ValueError, match="order xyzw, but quat_order is 'wxyz'"):
        load("pi_plus_goal.csv", source_fps=30, quat_order="wxyz")


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("holosoma_walking.npz", {"body_quat_w": "wxyz", "joint_pos": "qpos"}),
        ("isaaclab_run.npz", {"body_rotations": "wxyz"}),
        ("pi_plus_goal.npz", {"body_quat_w": "wxyz"}),
    ],
)
def test_trainers_npz(load, data, name, kinds):
    library, stored = load(name, quat_order="wxyz"), np.load(data / "motion/formats" / name)
    assert library.kinds == kinds
    assert {*library.fields, *library.metadata, "fps"} == set(stored)
    for field, values in library.fields.items():
        np.testing.assert_array_equal(values, stored[field].astype(np.float32))
