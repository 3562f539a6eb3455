import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.motion.test_npz import assert_same, tracking, write
from trajops import MotionLibrary

pytestmark = pytest.mark.filterwarnings("error")


def amass(frames, markers=4, **changes):
    random = np.random.default_rng(frames)
    widths = {"trans": 3, "poses": 165, "root_orient": 3, "pose_body": 63}
    arrays = {name: random.normal(size=(frames, width)) for name, width in widths.items()}
    arrays["markers"] = random.normal(size=(frames, markers, 3))
    arrays["markers"][1, 2] = np.nan
    arrays |= {"betas": random.normal(size=16), "markers_latent": random.normal(size=(markers, 3))}
    arrays |= {"gender": "neutral", "mocap_frame_rate": 120.0, "mocap_time_length": frames / 120}
    return arrays | changes


def test_a_subjects_folder_loads_with_no_option(tmp_path):
    objects = np.array({"C7": 2877})
    clips = [
        amass(16, marker_meta=objects),
        amass(4, marker_meta=objects, gender="male", mocap_frame_rate=119.9999),
    ]
    write(tmp_path / "a.npz", clips[0])
    write(tmp_path / "b.npz", clips[1])
    write(tmp_path / "shape.npz", {"betas": np.zeros(16), "gender": "male"})
    with pytest.warns(UserWarning, match="left out") as caught:
        library = MotionLibrary.load(tmp_path)
    assert [str(warning.message).removeprefix(str(tmp_path))[1:] for warning in caught] == [
        "a.npz and 1 more: left out 'marker_meta', which holds pickled Python objects",
        "shape.npz: left out the file, which holds a body's shape, and no array of frames",
    ]
    assert caught[0].filename == __file__
    assert (library.names, library.lengths.tolist(), library.fps) == (["a", "b"], [16, 4], 120)
    vectors = dict.fromkeys(("poses", "root_orient", "pose_body"), "rotation vectors")
    assert library.kinds == vectors | {"markers": "markers"}
    for index, clip in enumerate(clips):
        assert library.clip_metadata[index]["gender"] == clip["gender"]
        np.testing.assert_array_equal(library.clip_metadata[index]["betas"], clip["betas"].astype(np.float32))
        assert list(library[index]) == ["trans", "poses", "root_orient", "pose_body", "markers"]
        for name, values in library[index].items():
            np.testing.assert_array_equal(values, clip[name].astype(np.float32))
    library.save(tmp_path / "saved")
    assert_same(MotionLibrary.load(tmp_path / "saved"), library)


def test_markers_that_differ_in_shape_are_left_out(tmp_path):
    write(tmp_path / "a.npz", amass(5, markers=4))
    write(tmp_path / "b.npz", amass(6, markers=7))
    with pytest.warns(UserWarning, match="left out 'markers', which differs in shape"):
        assert list(MotionLibrary.load(tmp_path).fields) == ["trans", "poses", "root_orient", "pose_body"]
    assert len(MotionLibrary.load(tmp_path, skip=["markers"])) == 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"betas": np.zeros(16), "gender": "male"}, "a body's shape, and no array of frames"),
        (amass(5, trans=np.zeros((4, 3))), "'trans' has 4 frames"),
        (amass(5, poses=np.full((5, 165), np.nan)), r"frame 0: poses\[0\] is nan"),
        (amass(5, poses=np.array([None])), "'poses' holds pickled"),
        (amass(5) | {"markers": np.full((5, 1, 3), np.inf)}, r"markers\[0, 0\] is inf"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=rf"a\.npz.*{message}"):
        MotionLibrary.load(write(tmp_path / "a.npz", arrays))


def test_a_root_that_turns_past_180_degrees_is_blended_as_a_rotation(tmp_path):
    turn = np.deg2rad([[0, 0, 179], [0, 0, -179]])
    file = write(tmp_path / "a.npz", {"root_orient": turn, "spin": turn, "fps": 30})

    def degrees_between(**options):
        clip = MotionLibrary.load(file, fps=60, **options)[0]
        return [round(np.rad2deg(Rotation.from_rotvec(x[1].numpy()).magnitude()), 3) for x in clip.values()]

    assert degrees_between() == [180, 0]
    assert degrees_between(rotation_vectors=()) == [0, 0]
    assert degrees_between(rotation_vectors="spin") == [0, 180]
    assert degrees_between(angles=["spin"]) == [180, 180]


def test_matrices_under_smpls_names_are_no_rotation_vectors(tmp_path):
    matrices = Rotation.random(10, rng=0).as_matrix()
    arrays = {"global_orient": matrices[:5], "body_pose": matrices.reshape(5, 2, 3, 3), "fps": 30}
    arrays |= {"poses": np.ones((5, 2, 6)), "pose_aa": np.ones((5, 3, 3))}
    assert MotionLibrary.load(write(tmp_path / "a.npz", arrays)).kinds == {"pose_aa": "rotation vectors"}


def test_qpos_keeps_a_unit_root_quaternion(tmp_path):
    qpos = np.array([[0, 0, 1, 0.0087, 0, 0, 1, 0.5], [0, 0, 1, 0.0087, 0, 0, -1, 1.5]])
    file = write(tmp_path / "a.npz", {"joint_pos": qpos, "joint_names": ["knee"], "fps": 30})
    between = MotionLibrary.load(file, fps=60).fields["joint_pos"][1]
    torch.testing.assert_close(between.abs(), torch.tensor([0, 0, 1, 0, 0, 0, 1, 1.0]), atol=1e-4, rtol=0)


def test_metadata_that_differs_is_each_clips_own(tmp_path):
    write(tmp_path / "a.npz", tracking(4, subject="ann", robot="g1"))
    write(tmp_path / "b.npz", tracking(5, take=2, robot="g1"))
    MotionLibrary.load(tmp_path).save(saved := tmp_path / "saved")
    library = MotionLibrary.load([saved, write(tmp_path / "c.npz", tracking(6, robot="h1"))])
    assert list(library.metadata) == ["joint_names", "body_names"]
    assert [dict(own) for own in library.clip_metadata] == [
        {"robot": "g1", "subject": "ann"},
        {"robot": "g1", "take": 2},
        {"robot": "h1"},
    ]
