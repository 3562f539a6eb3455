import io
import json
import os
import re
import zipfile

import numpy as np
import pytest
import torch

from trajops import MotionLibrary


def tracking(frames, joints=3, dtype=np.float32, **changes):
    random = np.random.default_rng(frames)
    quaternions = random.normal(size=(frames, 2, 4))
    arrays = {"body_quat_w": quaternions / np.linalg.norm(quaternions, axis=-1, keepdims=True)}
    arrays |= {name: random.normal(size=(frames, joints)) for name in ("joint_pos", "joint_vel")}
    arrays |= {f"body_{name}_w": random.normal(size=(frames, 2, 3)) for name in ("pos", "lin_vel", "ang_vel")}
    arrays = {name: values.astype(dtype) for name, values in arrays.items()}
    arrays |= {"fps": 50, "joint_names": [f"j{i}" for i in range(joints)], "body_names": ["hip", "foot"]}
    return {name: values for name, values in (arrays | changes).items() if values is not None}


def write(file, arrays):
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as stream:
        np.savez(stream, **arrays)
    return file


def assert_same(a, b):
    assert (a.fps, a.names, a.kinds, a.up, list(a.fields)) == (b.fps, b.names, b.kinds, b.up, list(b.fields))
    torch.testing.assert_close(
        (a.lengths, dict(a.fields)), (b.lengths, dict(b.fields)), rtol=0, atol=0, equal_nan=True
    )
    assert repr([*map(dict, [a.metadata, *a.clip_metadata])]) == repr(
        [*map(dict, [b.metadata, *b.clip_metadata])]
    )


def test_reads_the_tracking_format_in_all_its_forms(tmp_path):
    clips = [tracking(5), tracking(3, dtype=np.float64, fps=np.array([50.0])), tracking(2, dtype=">f4")]
    clips[0]["joint_pos"] = np.asfortranarray(clips[0]["joint_pos"])
    clips[2]["joint_names"] = np.array(clips[2]["joint_names"], "S")
    write(tmp_path / "b.NPZ", clips[1])
    write(tmp_path / "c.npz", clips[2])
    np.savez_compressed(tmp_path / "a.npz", **clips[0])
    for ignored in "._a.npz", "notes.txt":
        (tmp_path / ignored).write_text("not a clip")
    library = MotionLibrary.load(tmp_path)
    assert (library.names, library.lengths.tolist(), library.fps) == (["a", "b", "c"], [5, 3, 2], 50)
    assert library.quaternions == {"body_quat_w": "wxyz"}
    assert library.metadata == {"joint_names": ["j0", "j1", "j2"], "body_names": ["hip", "foot"]}
    assert len(library.fields) == 6
    for name, values in library.fields.items():
        expected = np.concatenate([clip[name] for clip in clips]).astype(np.float32)
        np.testing.assert_array_equal(values.numpy(), expected, strict=True)


def test_paths(tmp_path):
    a, b, c = (write(tmp_path / name, tracking(4)) for name in ("x/walk.npz", "y/walk.npz", "y/run [1].npz"))
    assert MotionLibrary.load(str(c)).names == ["run [1]"]
    assert MotionLibrary.load([b, c]).names == ["walk", "run [1]"]
    assert MotionLibrary.load(tmp_path / "**/*.npz").names == ["x/walk", "run [1]", "y/walk"]
    assert len(MotionLibrary.load(iter([a.parent, b.parent]))) == 3
    for path, message in (tmp_path, "holds no"), (tmp_path / "*.csv", "matches"), (tmp_path / "z", "no such"):
        with pytest.raises(FileNotFoundError, match=f"{re.escape(str(path))}.*{message}"):
            MotionLibrary.load(path)


def test_rates_are_brought_to_one(tmp_path):
    write(tmp_path / "a.npz", {"x": np.arange(4.0), "fps": np.float32(29.97)})
    write(tmp_path / "b.npz", {"x": np.arange(3.0)})
    library = MotionLibrary.load(tmp_path, source_fps=14.985)
    assert (library.fps, library.fields["x"].tolist()) == (29.97, [0, 1, 2, 3, 0, 0.5, 1, 1.5, 2])
    assert MotionLibrary.load(tmp_path, source_fps=14.985, fps=14.985).fields["x"].tolist() == [0, 2, 0, 1, 2]
    with pytest.raises(ValueError, match=r"b\.npz.*source_fps"):
        MotionLibrary.load(tmp_path, fps=30)


def test_the_order_of_quaternions_is_never_guessed(tmp_path):
    file = write(
        tmp_path / "a.npz", {"fps": 30, "root_rot": np.eye(4), "rot_xyzw": np.eye(4), "feet": np.ones((4, 4))}
    )
    assert MotionLibrary.load(file, quat_order="wxyz").quaternions == {"root_rot": "wxyz", "rot_xyzw": "xyzw"}
    with pytest.raises(ValueError, match=r"a\.npz.*'root_rot'.*quat_order"):
        MotionLibrary.load(file)


def test_metadata_as_long_as_a_clip_stays_metadata(tmp_path):
    for frames in 3, 6:
        write(tmp_path / f"{frames}.npz", tracking(frames, parents=[-1, 0, 1], masses=[1.0, 2.0, 3.0]))
    assert MotionLibrary.load(tmp_path / "3.npz").metadata["parents"].tolist() == [-1, 0, 1]
    assert MotionLibrary.load(tmp_path).metadata["masses"].tolist() == [1, 2, 3]


def test_captured_clips(data):
    library = MotionLibrary.load(data / "motion/cmu")
    assert library.names == ["backflip", "cartwheel", "dance", "hop", "run", "walk"]
    assert (library.fps, library.lengths.tolist()) == (60, [106, 287, 902, 297, 82, 154])
    assert set(library.metadata) == {"joint_names", "parents"}
    stored = np.load(data / "motion/cmu/walk.npz")
    for name, values in library.frames(5, range(154)).items():
        np.testing.assert_array_equal(values, stored[name])


def spoiled(name, index, value, dtype=np.float32):
    arrays = tracking(6, dtype=dtype)
    arrays[name][index] = value
    return arrays


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (spoiled("joint_vel", (4, 1), np.nan), r"frame 4: joint_vel\[1\] is nan"),
        (spoiled("joint_vel", (0, 2), 1e300, np.float64), r"frame 0: joint_vel\[2\] is inf.*float32"),
        (spoiled("body_quat_w", (5, 1), 0), r"frame 5: the quaternion body_quat_w\[1\] has length 0"),
        (tracking(6, joint_vel=np.zeros((5, 3))), "'joint_vel' has 5 frames"),
        (tracking(6, joint_vel=None), r"has the fields.*a\.npz has"),
        (tracking(6, joints=4), r"a frame of 'joint_pos' has shape \[4\]"),
        (
            tracking(6, joint_names=["j0", "j2", "j1"]),
            r"joint_names\[1\] is 'j2', but in .*a\.npz it is 'j1'",
        ),
        (tracking(6, body_names=None), "body_names is missing"),
        (tracking(6, fps=0), "'fps' must be positive"),
        (tracking(6, fps=[30, 30]), "'fps' must be one number"),
        (tracking(0), "no frames"),
        ({"fps": 30}, "no array of frames"),
        (tracking(6, spectrum=np.zeros(6, complex)), "'spectrum' has dtype complex"),
    ],
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=rf"b\.npz.*{message}"):
        MotionLibrary.load([write(tmp_path / "a.npz", tracking(5)), write(tmp_path / "b.npz", arrays)])


class Tripwire:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_nothing_is_unpickled(tmp_path):
    file = write(tmp_path / "a.npz", tracking(5, extra=np.array([Tripwire(tmp_path / "tripped")])))
    with pytest.raises(ValueError, match=r"a\.npz: 'extra' holds pickled.*skip=\['extra'\]"):
        MotionLibrary.load(file)
    assert len(MotionLibrary.load(file, skip=["extra", "joint_vel"]).fields) == 5
    assert not (tmp_path / "tripped").exists()


def test_an_archive_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(100_000, np.float32), fps=30)
    assert MotionLibrary.load(tmp_path, max_bytes=500_000).lengths == 100_000
    with pytest.raises(ValueError, match="max_bytes"):
        MotionLibrary.load([tmp_path, tmp_path], max_bytes=500_000)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = 65 << 30
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(ValueError, match=r"huge\.npz.*past max_bytes"):
        MotionLibrary.load(tmp_path / "huge.npz")


def test_a_shape_is_not_believed_beyond_its_bytes(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(8))
    with pytest.raises(ValueError, match=r"a\.npz: the array 'x'.*it has 8"):
        MotionLibrary.load(tmp_path)


def test_progress_is_shown_on_request(tmp_path, capsys):
    write(tmp_path / "a.npz", tracking(5))
    MotionLibrary.load(tmp_path)
    assert not capsys.readouterr().err
    MotionLibrary.load(tmp_path, progress=True)
    assert "1/1" in capsys.readouterr().err


@pytest.fixture
def library():
    dtypes = {
        "file": torch.float64,
        "a/b.npy": torch.bfloat16,
        "allow_pickle": torch.bool,
        "rot": torch.int16,
    }
    clips = [
        {name: torch.randn(n, 4).to(dtype) for name, dtype in dtypes.items()} | {"q": torch.eye(4)[:n]}
        for n in (3, 1)
    ]
    metadata = {"joint_names": ["épaule", "$x$"], "parents": [-1, 0], "robot": "g1", "scale": 0.5}
    return MotionLibrary(
        clips, fps=29.97, names=["歩く", "007"], quaternions={"q": "xyzw"}, metadata=metadata
    )


@pytest.mark.parametrize("name", ["library.npz", "library"])
def test_a_saved_library_is_restored_whole(tmp_path, library, name):
    library.save(tmp_path / name)
    assert os.listdir(tmp_path) == [name]
    assert_same(MotionLibrary.load(tmp_path / name), library)
    assert MotionLibrary.load([tmp_path / name] * 2, fps=2 * 29.97).lengths.tolist() == [5, 1, 5, 1]


def test_an_interrupted_save_leaves_the_old_file(tmp_path, library, monkeypatch):
    library.save(tmp_path / "library.npz")

    def interrupt(stream, *args, **kwargs):
        stream.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", interrupt)
    with pytest.raises(KeyboardInterrupt):
        library.resample(60).save(tmp_path / "library.npz")
    assert os.listdir(tmp_path) == ["library.npz"]
    assert_same(MotionLibrary.load(tmp_path), library)


@pytest.mark.unix
def test_save_keeps_a_link_and_the_permissions(tmp_path, library):
    (tmp_path / "real").touch(0o640)
    (tmp_path / "link").symlink_to("real")
    library.save(tmp_path / "link")
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o640
    assert_same(MotionLibrary.load(tmp_path / "real"), library)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "needs a newer trajops"),
        ({"lengths": [3, 2]}, "damaged"),
        ({"lengths": [5, -1]}, "damaged"),
        ({"kinds": {"rot": "wxyz"}}, "damaged"),
        ({"kinds": {"q": "spherical"}}, "damaged"),
        ({"up": "w"}, "damaged"),
        ({"cycles": [7]}, "damaged"),
        ({"clip_metadata": [{}]}, "damaged"),
        ({"names": ["one"]}, "damaged"),
        ({"fields": {"x": {"text": "abcd"}}}, "damaged"),
    ],
)
def test_a_wrong_header_is_refused(tmp_path, library, change, message):
    library.save(file := tmp_path / "library.npz")
    arrays = dict(np.load(file))
    header = json.loads(arrays["trajops_motion_library"].tobytes()) | change
    write(file, arrays | {"trajops_motion_library": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(ValueError, match=rf"library\.npz.*{message}"):
        MotionLibrary.load(file)


@pytest.mark.parametrize(
    "name", ["joints", "joint_name", "JOINT_NAMES", "jointNames", "body_ids", "joint_axis", "units"]
)
def test_files_whose_layouts_differ_under_other_names(tmp_path, name):
    for stem, order in ("a", ["hip", "knee"]), ("b", ["knee", "hip"]):
        np.savez(tmp_path / stem, fps=30, joint_pos=np.zeros((5, 2)), **{name: order})
    with pytest.raises(ValueError, match=rf"b.npz: {name}\[0\] is 'knee'"):
        MotionLibrary.load(tmp_path)


def test_poses_with_one_translation(tmp_path):
    np.savez(tmp_path / "a", fps=30, poses=np.zeros((10, 72)), trans=np.ones((1, 3)))
    assert MotionLibrary.load(tmp_path).metadata["trans"].tolist() == [[1, 1, 1]]
