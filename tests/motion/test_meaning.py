"""Kinds that follow from content, and what files state of their rate, axes and units."""

import math
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch

from tests.motion.writers import bvh, channels, gmr, quaternions
from trajops import MotionLibrary

FLIP = torch.tensor([[0.6, 0, 0.8, 0], [-0.6, 0, -0.8, 0]])
SPIN = torch.tensor([2.9, 3.0, 3.1, -3.1, -3.0])


def npz(folder, name="clip", **arrays):
    np.savez(folder / name, **arrays)
    return folder / f"{name}.npz"


def csv(folder, top, rows=3, row="{x},0,1,1,0,0,0,0.5", name="clip.csv", rate=30):
    lines = (row.format(x=i, t=i / rate, ms=round(1000 * i / rate)) for i in range(rows))
    (folder / name).write_text("\n".join([top, *lines]))
    return folder / name


@pytest.mark.parametrize(("name", "kind"), [("orientations", "quaternions"), ("body_ori_xyzw", "xyzw")])
def test_unit_4_vectors_are_slerped_under_any_name(backend, tmp_path, name, kind):
    built = MotionLibrary([{name: FLIP[:, None]}], fps=1)
    built.save(tmp_path / "saved")
    for library in (
        built,
        *map(MotionLibrary.load, (npz(tmp_path, fps=1, **{name: FLIP}), tmp_path / "saved")),
    ):
        assert library.kinds == {name: kind}
        torch.testing.assert_close(library.resample(2).fields[name][1].flatten(), FLIP[0])


def test_what_needs_their_order_asks_for_it(tmp_path):
    library = MotionLibrary([{"root_ori": FLIP}], fps=1)
    for needs_order in lambda: library.with_velocities({"w": "root_ori"}), lambda: library.with_up("y"):
        with pytest.raises(ValueError, match="pass quaternions="):
            needs_order()
    library.save(tmp_path / "saved")
    for told in (
        library.map(dict, quaternions={"root_ori": "xyzw"}),
        MotionLibrary.load(tmp_path / "saved", quat_order="xyzw"),
        MotionLibrary.load(npz(tmp_path, fps=1, root_ori=FLIP * 1.05), quat_order="xyzw"),
    ):
        assert told.quaternions == {"root_ori": "xyzw"}


def test_what_only_resembles_quaternions_is_plain(tmp_path):
    clip = {
        "rotor_speed": 400 * FLIP,
        "rot_gain": 3 * FLIP,
        "gait": torch.eye(4)[:2],
        "joint_pos": FLIP,
        "told": FLIP,
    }
    built = MotionLibrary([clip], fps=1, plain=["told"])
    built.save(tmp_path / "saved")
    loaded = MotionLibrary.load(npz(tmp_path, fps=1, **clip), plain=["told"])
    for library in built, built.map(dict), loaded, MotionLibrary.load(tmp_path / "saved"):
        assert library.kinds == {}
        assert not library.at(0, 0.5)["told"].any()


@pytest.mark.parametrize("name", ["qpos", "root_state", "motion"])
@pytest.mark.parametrize("rounded", [lambda x: x.round(decimals=3), torch.Tensor.half, torch.Tensor.bfloat16])
def test_a_rounded_qpos_with_a_sign_flip_keeps_unit_quaternions(name, rounded):
    turn = torch.tensor(quaternions(1)).float() * torch.tensor([1, 1, -1, -1])[:, None]
    library = MotionLibrary(
        [{name: rounded(torch.cat([torch.ones(4, 3), turn, torch.ones(4, 2)], 1))}], fps=1
    )
    lengths = library.resample(2).fields[name][:, 3:7].float().norm(dim=1)
    assert lengths.tolist() == pytest.approx([1] * 7, abs=0.01)


@pytest.mark.parametrize(
    "values",
    [
        SPIN,
        torch.stack([SPIN, 100 * SPIN], 1),
        SPIN[:, None] * torch.ones(3) / math.sqrt(3),  # No single column jumps by much.
        torch.stack([SPIN, 100 * SPIN, 0 * SPIN], 1).half(),
        torch.cat([torch.zeros(5, 42), SPIN[:, None] * torch.tensor([0, 0.6, 0.8])], 1),
    ],
)
def test_numbers_that_wrap_are_not_blended_until_they_have_a_kind(tmp_path, values):
    clips = [{"x": 9 + values, "y": SPIN.abs()}, {"x": values, "y": SPIN.abs()}]
    library = MotionLibrary(clips, fps=1, names=["far", "wraps"])
    library.save(tmp_path / "saved")
    assert library.kinds == {}
    assert torch.equal(library.frames(1, range(5))["x"], values)
    assert library.at(1, 0.5, "y")["y"].item() == pytest.approx(2.95)
    assert library[:1].at(0, 0.5)["x"].shape == values.shape[1:]
    for blend in (
        lambda: library.at(1, 2.5),
        lambda: library.resample(2),
        lambda: library.with_velocities({"v": "x"}),
        lambda: MotionLibrary.cat([library[1:], library[:1]]).at(0, 0),
        lambda: MotionLibrary.load(tmp_path / "saved", fps=2),
    ):
        with pytest.raises(ValueError, match=r"'x' jumps.*angles=.*rotation_vectors=.*plain="):
            blend()
    assert MotionLibrary(clips, fps=1, plain=["x"]).at(1, 2.5)["x"].abs().max() < 1e-6
    assert MotionLibrary.load(tmp_path / "saved", fps=2, angles=["x"]).angles == ("x",)


def wraps_by_the_rule(clip):
    groups = [clip[:, i : i + 1] for i in range(clip.shape[1])] + np.split(clip, clip.shape[1] // 3, 1)
    for group in groups if len(clip) > 1 else ():
        steps = np.sort(np.linalg.norm(np.diff(group, axis=0), axis=1))
        smooth = steps[(len(steps) - 1) // 2] < 0.5
        if smooth and np.linalg.norm(group, axis=1).max() <= math.pi + 0.02 and steps[-1] > math.tau - 1:
            return True
    return False


def test_the_search_for_wraps_follows_the_rule(monkeypatch):
    monkeypatch.setattr("trajops.motion.meaning._CHECKED_AT_ONCE", 24)
    random, outcomes = np.random.default_rng(0), []
    for _ in range(300):
        clips = []
        for frames in random.integers(1, 9, 3):
            way = random.normal(size=(2, 3)) ** 3
            way *= random.uniform(2.3, 3.4, (2, 1)) / np.linalg.norm(way, axis=1, keepdims=True)
            signs = np.where(random.random((frames, 2, 1)) < 0.06, -1, 1).cumprod(0)
            clips.append((way * signs + random.normal(0, 0.05, (frames, 2, 3))).reshape(frames, 6))
        outcomes.append(any(map(wraps_by_the_rule, clips)))
        library = MotionLibrary([{"x": clip} for clip in clips], fps=1)
        if outcomes[-1]:
            with pytest.raises(ValueError, match="jumps"):
                library.at(0, 0)
        else:
            library.at(0, 0)
    assert 50 < sum(outcomes) < 250


def test_smpl_x_hands_are_rotation_vectors(tmp_path):
    hand = np.pad([[3.1], [-3.1]], [(0, 0), (0, 44)])
    library = MotionLibrary.load(npz(tmp_path, fps=1, left_hand_pose=hand))
    assert library.at(0, 0.5)["left_hand_pose"][0].abs().item() == pytest.approx(math.pi)


def test_floats_and_integers_keep_the_digits_that_their_steps_need(tmp_path):
    stamps, steps = 1.7e9 + np.arange(150) / 30, 10**8 + 10 * np.arange(150)
    library = MotionLibrary.load(
        npz(tmp_path, timestamp=stamps, x=stamps - 1.7e9, still=0 * stamps + 0.1, n=steps)
    )
    assert [x.dtype for x in library.fields.values()] == [
        torch.float64,
        torch.float32,
        torch.float32,
        torch.int64,
    ]
    assert (library.fields["timestamp"].tolist(), library.fps) == (stamps.tolist(), 30)
    assert library.with_velocities({"v": "n"}).fields["v"].tolist() == [300] * 150
    far = MotionLibrary.load(csv(tmp_path, "# fps: 30", row="5400000.0{x},0,1,1,0,0,0,0"), quat_order="wxyz")
    assert far.fields["root_pos"][:, 0].tolist() == [5400000.0, 5400000.01, 5400000.02]


@pytest.mark.parametrize(
    ("stated", "fps"),
    [
        ({"dt": 0.02}, 50),
        ({"dt": np.float32(1 / 30)}, 30),
        ({"FPS": 24}, 24),
        ({"frequency": 40}, 40),
        ({"Frame_Time": 0.01667}, 60),
        ({"dt": 0.0075}, 1 / 0.0075),
        ({"dt": 0.002, "mocap_framerate": 120, "fps": 30}, 30),
        ({"time": np.arange(4) / 25}, 25),
    ],
)
def test_an_npz_states_its_rate(tmp_path, stated, fps):
    file = npz(tmp_path, x=np.zeros((4, 2)), **stated)
    assert MotionLibrary.load(file).fps == MotionLibrary.load(file, source_fps=fps).fps == fps
    with pytest.raises(ValueError, match=r"clip\.npz: it states .* source_fps is 7.*skip=\['fps'\]"):
        MotionLibrary.load(file, source_fps=7)
    assert MotionLibrary.load(file, source_fps=7, skip=["fps"]).fps == 7


@pytest.mark.parametrize(
    "arrays", [{"frequency": [1.0, 1, 2, 2]}, {"time": [0.0, 1, 2, 3]}, {"time": [0, 0.1, 0.3, 0.4]}]
)
def test_arrays_that_state_no_rate(tmp_path, arrays):
    with pytest.raises(ValueError, match="states no frame rate"):
        MotionLibrary.load(npz(tmp_path, x=np.zeros((4, 2)), **arrays))


@pytest.mark.parametrize(
    ("remark", "fps"),
    [
        ("# fps: 120", 120),
        ("#FPS=29.97", 29.97),
        ("fps,60,,,,,,", 60),
        ("Walk, take 2 (30 fps)", 30),
        ("# dt = 0.02 s", 50),
        ("# dt: 1/60", 60),
        ("# Frame Time: 8.33 ms", 120),
        ("# sampling frequency: 100 Hz", 100),
        ("# resampled from 120 fps to 30 fps", 30),
        ("# fps: 3.0e+01", 30),
        ("Take,3,30 fps", 30),
        ("# 30 fps, 120 frames", 30),
        ("# take 2 fps: 29,97", 29.97),
        ("# dt: 20000 us", 50),
        ("# frequency: 1 kHz", 1000),
        ("# frequency: 1,000 Hz", None),
        ("# dt: 4 substeps", None),
        ("# walk_30fps, 120 frames", None),
        ("# cutoff frequency: 6 Hz", None),
        ("# sim dt: 0.002", None),
        ("# 30 fps or 60 fps", None),
    ],
)
def test_a_remark_states_the_rate(tmp_path, remark, fps):
    file = csv(tmp_path, remark)
    assert MotionLibrary.load(file, quat_order="wxyz", source_fps=None if fps else 7).fps == (fps or 7)
    assert MotionLibrary.load(file, quat_order="wxyz", source_fps=7, skip=["fps"]).fps == 7


@pytest.mark.parametrize(
    ("top", "row"),
    [
        ("time,x,y,z,qw,qx,qy,qz,a", "{t},{x},0,1,1,0,0,0,0.5"),
        ("t,x,y,z,qw,qx,qy,qz,a", "{t:.3f},{x},0,1,1,0,0,0,0.5"),
        ("frame,Time (ms),x,y,z,qw,qx,qy,qz,a", "{x},{ms},{x},0,1,1,0,0,0,0.5"),
        ("time,x,y,z,qw,qx,qy,qz,a\nms,m,m,m,-,-,-,-,rad", "{ms},{x},0,1,1,0,0,0,0.5"),
        ("# x,y,z,qw,qx,qy,qz,a,timestamp", "{x},0,1,1,0,0,0,0.5,{t:.6f}"),
    ],
)
def test_an_even_time_column_states_the_rate(tmp_path, top, row):
    library = MotionLibrary.load(file := csv(tmp_path, top, 20, row, rate=120))
    assert (library.fps, library.fields["joint_pos"].tolist()) == (120, [[0.5]] * 20)
    assert library.fields["root_pos"][:, 0].tolist() == list(range(20))
    if not top.startswith("frame"):
        lines = file.read_text().split("\n")
        file.write_text("\n".join(lines[:-5] + lines[-4:]))
        with pytest.raises(ValueError, match=rf"line {len(lines) - 4}: the times are not evenly spaced"):
            MotionLibrary.load(file, source_fps=120)
        assert MotionLibrary.load(file, source_fps=120, skip=["fps"]).lengths.tolist() == [19]


def test_source_fps_serves_the_files_that_need_it(tmp_path):
    csv(tmp_path, "# fps: 60"), csv(tmp_path, "", name="other.csv")
    assert MotionLibrary.load(tmp_path, source_fps=30, quat_order="wxyz").lengths.tolist() == [3, 5]


def test_every_format_lets_its_rate_be_set_aside(tmp_path):
    (tmp_path / "a.bvh").write_text(bvh([("Hips", -1, [0, 0, 0], channels("Z"))], [[0]] * 121, "0.0416667"))
    (tmp_path / "b.pkl").write_bytes(pickle.dumps({"fps": 24, "x": np.zeros(121)}))
    MotionLibrary([{"x": torch.zeros(121)}], fps=24).save(tmp_path / "c.npz")
    for file in tmp_path.iterdir():
        with pytest.raises(ValueError, match="it states 24 fps, but source_fps is 120"):
            MotionLibrary.load(file, source_fps=120)
        assert MotionLibrary.load(file, source_fps=120, skip=["fps"]).durations.tolist() == [1]


@pytest.mark.parametrize(
    ("top", "metres", "radians"),
    [
        ("x (mm),y (mm),z (mm),qw,qx,qy,qz,a,b", 1e-3, [1, 1]),
        ("x_cm,y_cm,z_cm,qw,qx,qy,qz,a [deg],b [mm]", 1e-2, [math.pi / 180, 1e-3]),
        ("x,y,z,qw,qx,qy,qz,a,b\nmm,mm,mm,-,-,-,-,rad,°", 1e-3, [1, math.pi / 180]),
        ("# Positions in centimetres, angles in degrees", 1e-2, [math.pi / 180] * 2),
        ("# units: deg, mm", 1e-3, [math.pi / 180] * 2),
        ("# units: metres and degrees", 1, [math.pi / 180] * 2),
        ("# length_unit: mm", 1e-3, [1, 1]),
        ("# root_pos in mm; angles are degrees", 1e-3, [math.pi / 180] * 2),
        (
            "x\N{FULLWIDTH LEFT PARENTHESIS}mm\N{FULLWIDTH RIGHT PARENTHESIS},y,z,qw,qx,qy,qz,a,b",
            1e-3,
            [1, 1],
        ),
        ("# step length (cm): 60", 1, [1, 1]),
        ("# Step onto a box (30 cm), converted from mm", 1, [1, 1]),
        ("x,y,z,qw,qx,qy,qz,finger_m,sensor_ft", 1, [1, 1]),
    ],
)
def test_a_csv_states_its_units(tmp_path, top, metres, radians):
    fields = MotionLibrary.load(csv(tmp_path, top, 1, "0,0,1,1,0,0,0,1,1"), source_fps=1, quat_order="wxyz")[
        0
    ]
    assert fields["root_pos"][0].tolist() == pytest.approx([0, 0, metres])
    assert fields["joint_pos"][0].tolist() == pytest.approx(radians)


def test_an_npz_states_its_axis_its_order_and_its_units(tmp_path):
    clip = {"fps": 1, "root_pos": np.ones((2, 3)), "body_quat_w": FLIP, "dof_pos": np.full((2, 3), 180)}
    file = npz(tmp_path, **clip, up_axis="Y", quat_convention="scalar-last", units="mm, degrees")
    library = MotionLibrary.load(file)
    assert (library.up, library.quaternions, dict(library.metadata)) == ("y", {"body_quat_w": "xyzw"}, {})
    np.testing.assert_allclose(library.fields["root_pos"], 1e-3)
    np.testing.assert_allclose(library.fields["dof_pos"], math.pi)
    assert MotionLibrary.load(file, degrees=False).fields["dof_pos"].max() == 180
    with pytest.raises(ValueError, match="states the order xyzw, but quat_order is 'wxyz'"):
        MotionLibrary.load(file, quat_order="wxyz")
    with pytest.raises(ValueError, match=r"not whether 'foot' is in it.*skip=\['units'\]"):
        MotionLibrary.load(npz(tmp_path, **clip, foot=np.full((2, 3), 5.0), units="mm"))
    with pytest.raises(ValueError, match=r"'up_axis' must be 'x', 'y' or 'z'.*pass up"):
        MotionLibrary.load(npz(tmp_path, **clip, up_axis=1))
    assert MotionLibrary.load(csv(tmp_path, "# Y-up, 30 fps"), quat_order="wxyz").up == "y"


@pytest.mark.parametrize(
    ("seconds", "fps"),
    [
        ("0.03333", 30),
        ("0.01667", 60),
        ("0.01666", 60),
        ("0.00833", 120),
        ("0.008", 125),
        ("0.03337", 1 / 0.03337),
    ],
)
def test_a_bvhs_frame_time_may_be_rounded(tmp_path, seconds, fps):
    (tmp_path / "a.bvh").write_text(bvh([("Hips", -1, [0, 0, 0], channels("Z"))], [[0]], seconds))
    assert MotionLibrary.load(tmp_path).fps == fps


@pytest.mark.parametrize(
    ("pitch", "roll", "up"), [(0, 90, "y"), (90, 90, "z"), (-70, 90, "z"), (50, 90, "y")]
)
def test_a_bvhs_poses_show_its_vertical_axis(tmp_path, pitch, roll, up):
    """At rest it lies along x, far along z from a root that marks the origin."""
    joints = [
        ("Origin", -1, [0, 0, 0], channels("XZ")),
        ("Hips", 0, [0, 0, 0], channels("XZ", "XYZ")),
        ("Head", 1, [60, 0, 0], channels("Z")),
        ("Foot", 1, [-90, 0, 0], channels("Z")),
    ]
    rows = [[0, 0, 0, 0, 900 + frame, pitch, roll, 0, 0] for frame in range(3)]
    (tmp_path / "a.bvh").write_text(bvh(joints, rows).replace("Frames: 3", "Frames: 2"))
    library = MotionLibrary.load(tmp_path)
    assert (library.up, library.lengths.tolist()) == (up, [3])
    assert library.metadata["end_parents"].tolist() == [2, 3]
    assert library.metadata["end_offsets"].tolist() == [[0, 9, 0]] * 2


def test_a_folder_gives_its_clips_of_every_format(tmp_path):
    for name in "a.csv", "a.tsv", "b.tsv", "c.txt":
        csv(tmp_path, "# fps: 30", name=name)
    (tmp_path / "LICENSE.txt").write_text("Copyright 2024\n")
    assert MotionLibrary.load(tmp_path, quat_order="wxyz").names == ["a", "b", "c"]
    (tmp_path / "d.bvh").write_text(bvh([("Hips", -1, [0, 0, 0], channels("Z"))], [[0]]))
    with pytest.raises(ValueError, match=r"d\.bvh has the fields"):
        MotionLibrary.load(tmp_path, quat_order="wxyz")


def test_a_library_that_is_saved_among_its_clips_is_not_loaded_with_them(tmp_path):
    MotionLibrary.load(clip := npz(tmp_path, fps=1, x=[0.0])).save(tmp_path / "all.npz")
    for paths in tmp_path, tmp_path / "*.npz":
        with pytest.raises(ValueError, match=r"all\.npz: it is a saved library among loose clips"):
            MotionLibrary.load(paths)
    assert len(MotionLibrary.load([clip, tmp_path / "all.npz"])) == 2


@pytest.mark.parametrize("key", ["/home/someone/out/walk.npz", "D:\\clips\\walk"])
def test_a_pickles_only_clip_is_not_named_by_a_path(tmp_path, key):
    (tmp_path / "kick.pkl").write_bytes(pickle.dumps({key: gmr()}))
    assert MotionLibrary.load(tmp_path, quat_order="xyzw").names == ["kick"]


def test_save_spares_a_read_only_file_and_writes_none_that_cannot_load(tmp_path):
    library = MotionLibrary([{"x": torch.tensor([0, 6e4]).half()}], fps=10)
    library.save(file := tmp_path / "library.npz")
    before = file.read_bytes()
    with pytest.raises(ValueError, match="cannot save 'clip_0', frame 0: v is inf"):
        library.with_velocities({"v": "x"}).save(file)
    file.chmod(0o444)
    (tmp_path / "link").symlink_to(file)
    for path in file, tmp_path / "link", tmp_path / "none/../library.npz":
        with pytest.raises(PermissionError, match="read-only"):
            library.resample(5).save(path)
    assert file.read_bytes() == before


def test_max_bytes_counts_resampling_and_parsing(tmp_path):
    for name, fps in ("fast", 50), ("slow", 0.001):
        npz(tmp_path, name, fps=fps, x=np.zeros((100, 30), np.float32))
    with pytest.raises(ValueError, match=r"slow\.npz: resampling it from 0\.001 to 50 fps.*max_bytes"):
        MotionLibrary.load(tmp_path, max_bytes=10**6)
    with pytest.raises(ValueError, match=r"clip\.csv: parsing it.*max_bytes"):
        MotionLibrary.load(csv(tmp_path, "", 10_000), max_bytes=10**6)
    (tmp_path / "lists.pkl").write_bytes(zlib.compress(b"\x80\x02(" + b"]" * 10**7 + b"t."))
    with pytest.raises(ValueError, match=r"lists\.pkl: it unpacks to far more Python objects"):
        MotionLibrary.load(tmp_path / "lists.pkl")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_running_out_of_memory_names_the_file(tmp_path):
    np.savez_compressed(tmp_path / "big.npz", fps=1, x=np.zeros((10**6, 50), np.float32))
    npz(tmp_path, "fast", fps=50, x=np.zeros((100, 30), np.float32))
    npz(tmp_path, "slow", fps=0.001, x=np.zeros((100, 30), np.float32))
    csv(tmp_path, "", 10**6)
    script = """import resource, torch, chardet
from trajops.cli import main
torch.set_num_threads(1)
main(["info", "fast.npz"])
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 10**8,) * 2)
assert [main(["info", *x.split()]) for x in ("big.npz", "slow.npz fast.npz", "clip.csv")] == [1] * 3"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    lines = done.stderr.splitlines()
    assert [line.split()[1].strip(":") for line in lines] == ["big.npz", "slow.npz", "clip.csv"]
    assert all(line.endswith("ran out of memory") for line in lines)


def test_a_remark_about_something_else_changes_nothing(tmp_path):
    for remark in "# source is Y-up; retargeted to G1", "# not y-up", "# converted y-up to z-up":
        assert MotionLibrary.load(csv(tmp_path, remark), source_fps=1, quat_order="wxyz").up == "z"
    for remark in "# slope (deg): 10", "# heading change in degrees: 90":
        with pytest.raises(ValueError, match="not whether all joints are; pass degrees=True"):
            MotionLibrary.load(csv(tmp_path, remark), source_fps=1, quat_order="wxyz")
    assert MotionLibrary.load(npz(tmp_path, x=[0.0], frequency="high"), source_fps=9).fps == 9


def test_an_npzs_unit_reaches_every_field_that_is_in_it(tmp_path):
    qpos = np.array([[1000, 0, 0, 1, 0, 0, 0, 180.0]] * 2)
    arrays = {"qpos": qpos, "qvel": np.full((2, 7), 180.0), "root_height": qpos[:, 0], "root_yaw": qpos[:, 7]}
    clip = MotionLibrary.load(npz(tmp_path, fps=1, units="mm deg", **arrays))[0]
    expected = [1, 0, 0, 1, 0, 0, 0, math.pi, *[0.18] * 3, *[math.pi] * 4, 1, math.pi]
    assert torch.cat([x[0].flatten() for x in clip.values()]).tolist() == pytest.approx(expected)
    with pytest.raises(ValueError, match="not whether 'q' is in it"):
        MotionLibrary.load(npz(tmp_path, fps=1, angle_unit="deg", q=qpos[:, 6:]))
    with pytest.raises(ValueError, match="'qpos' is a qpos, whose quaternion is wxyz"):
        MotionLibrary.load(npz(tmp_path, fps=1, quat_order="xyzw", qpos=qpos))


@pytest.mark.parametrize("pack", [lambda q: q.repeat(1, 3), lambda q: torch.cat([q[:, :3], q], 1)[:, None]])
def test_quaternions_among_other_numbers_are_not_blended_across_a_flip(pack):
    with pytest.raises(ValueError, match="split off any quaternions"):
        MotionLibrary([{"x": pack(FLIP)}], fps=1).at(0, 0.5)
    assert MotionLibrary([{"x": pack(q[None])} for q in FLIP], fps=1).at(0, 0.5)["x"].max() == FLIP.max()
