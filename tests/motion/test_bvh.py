import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.motion.test_npz import assert_same
from tests.motion.writers import assert_same_rotations, bvh, channels
from trajops import MotionLibrary

JOINTS = [
    ("Hips", -1, [7.0, 8.0, 9.0], channels("ZXY", "XYZ")),
    ("Bip01 L Thigh", 0, [1.5, -2.0, 0.0], channels("XYZ")),
    ("mixamorig:Head", 0, [0.0, 3.25, 0.0], channels("ZYX")),
]
ROWS = np.random.default_rng(0).uniform(-180, 180, (3, 12)).round(3).tolist()
CLEAN = bvh(JOINTS, ROWS)
SKELETON = ["joint_names", "parents", "end_parents", "end_offsets"]


def load(folder, content, name="clip.bvh", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return MotionLibrary.load(folder, **options)


def test_fields_and_skeleton(tmp_path):
    library = load(tmp_path, CLEAN)
    assert (library.names, library.fps, library.up) == (["clip"], 30, "y")
    assert (list(library.fields), library.kinds) == (
        ["root_pos", "local_quat_wxyz"],
        {"local_quat_wxyz": "wxyz"},
    )
    assert torch.equal(library.fields["root_pos"], torch.tensor(ROWS)[:, :3])
    assert library.metadata["joint_names"] == [joint[0] for joint in JOINTS]
    assert library.metadata["parents"].tolist() == [-1, 0, 0]
    assert library.metadata["offsets"].tolist() == [joint[2] for joint in JOINTS]
    assert MotionLibrary.load(tmp_path, up="z").up == "z"
    bare = MotionLibrary.load(tmp_path, skip=["root_pos", "offsets"])
    assert (list(bare.fields), list(bare.metadata)) == (["local_quat_wxyz"], SKELETON)


def test_rotations_are_intrinsic_in_channel_order(tmp_path):
    orders = [*map("".join, itertools.permutations("XYZ")), "ZXZ", "YX", "Y", "XYZ"]
    joints = [("root", -1, [1, 2, 3], [])] + [
        (f"j{i}", i, [0, 1, 0], channels(x)) for i, x in enumerate(orders)
    ]
    rows = np.random.default_rng(0).uniform(-400, 400, (6, len("".join(orders))))
    fields = load(tmp_path, bvh(joints, rows.tolist())).fields
    assert fields["root_pos"].tolist() == [[1, 2, 3]] * 6
    assert fields["local_quat_wxyz"][:, 0].tolist() == [[1, 0, 0, 0]] * 6
    angles = np.split(rows, np.cumsum([len(order) for order in orders]), axis=1)
    for joint, order in enumerate(orders):
        expected = Rotation.from_euler(order, angles[joint], degrees=True)
        assert_same_rotations(fields["local_quat_wxyz"][:, joint + 1], expected, "wxyz", atol=2e-6)


def test_position_channels_replace_the_offset(tmp_path):
    joints = [
        ("root", -1, [7, 8, 9], ["Zrotation", "Zposition", "Xposition", "Yposition"]),
        ("fixed", 0, [1, 2, 3], channels("X")),
        ("slides", 1, [4, 5, 6], channels("", "Y")),
    ]
    fields = load(tmp_path, bvh(joints, [[90, 30, 10, 20, 0, -1]])).fields
    assert fields["local_pos"].tolist() == [[[10, 20, 30], [1, 2, 3], [4, -1, 6]]]
    assert fields["root_pos"].tolist() == [[10, 20, 30]]


@pytest.mark.parametrize(
    ("frame_time", "fps"), [(".0083333", 120), ("0.008333", 120), ("0.0333667", 1 / 0.0333667), ("4", 0.25)]
)
def test_a_rate_near_an_integer_is_that_integer(tmp_path, frame_time, fps):
    assert load(tmp_path, bvh(JOINTS, ROWS, frame_time)).fps == fps


FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty lines": "\n" + CLEAN.replace("\n", " \n\t\n"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(" ", "\t"),
    "braces on the joint's line": CLEAN.replace("\t", "").replace("\n{", "{"),
    "other cases": CLEAN.replace("End Site", "End site")
    .replace("rotation", "ROTATION")
    .replace("OFFSET", "Offset"),
    "colons": CLEAN.replace("Frames: ", "Frames:").replace("Time: ", "Time : "),
    "decimal commas": CLEAN.replace(".", ","),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(tmp_path, form):
    assert_same(load(tmp_path, FORMS[form]), load(tmp_path, CLEAN))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_names_beyond_ascii(tmp_path, encoding):
    content = CLEAN.replace("Hips", "Hüfte").encode(encoding)
    assert load(tmp_path, content).metadata["joint_names"][0] == "Hüfte"


def with_row(row):
    return bvh(JOINTS, [ROWS[0], row, ROWS[2]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: expected HIERARCHY, got the end of the file"),
        (CLEAN[: CLEAN.index("MOTION")], "line 24: expected MOTION"),
        (CLEAN.replace("}\nMOTION", "MOTION"), "line 24: expected JOINT, End Site or }, got 'MOTION'"),
        (CLEAN.replace("MOTION", "ROOT other"), "line 25: it has a second ROOT"),
        (CLEAN.replace("7.0 8.0 9.0", "7.0 8.0"), "line 5: expected a number, got 'CHANNELS'"),
        (CLEAN.replace("7.0 8.0 9.0", "7.0 nan 9.0"), "line 4: nan must be a finite"),
        (CLEAN.replace("Yposition", "Yscale"), "line 5: expected a channel .* got 'Yscale'"),
        (CLEAN.replace("Yposition", "Xposition"), "line 5: .*'Hips' has a position channel twice"),
        (CLEAN.replace("CHANNELS 6", "CHANNELS 5"), "line 5: expected JOINT.* got 'Yrotation'"),
        (CLEAN.replace("Frames: 3", "Frames: 1"), "line 29: it has 3 rows of frames, but says Frames: 1"),
        (CLEAN.replace("Frames: 3", f"Frames: {10**15}"), "line 30: it has 3 rows"),
        (bvh(JOINTS, []), "line 26: the clip has no frames"),
        (bvh(JOINTS, ROWS, "0"), "line 27: the frame time must be positive"),
        (bvh(JOINTS, [row[1:] for row in ROWS]), "line 28: the row has 11 values, for 12 channels"),
        (with_row([*ROWS[1], 0]), "line 29: the row has 13 values"),
        (with_row([0, "1.#QNAN", *ROWS[1][2:]]), "line 29, column 2: '1.#QNAN' is not a number"),
        (with_row([*ROWS[1][:-1], "inf"]), r"line 29: local_quat_wxyz\[2, 0\] is nan"),
        (with_row([1e300, *ROWS[1][1:]]), r"line 29: root_pos\[0\] is inf"),
        (
            "HIERARCHY\nROOT a\n" + "{ OFFSET 0 0 0\nJOINT a\n" * 5000,
            "line 2003: .*nested more than 1000 deep",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"clip\.bvh, {message}"):
        load(tmp_path, content)


def test_joints_without_channels_count_against_the_limits(tmp_path):
    def many(count):
        still = "JOINT a\n{ OFFSET 0 0 0 }\n" * count
        return bvh([("root", -1, [0, 0, 0], channels("X"))], [[0]] * count).replace(
            "End Site", still + "End Site"
        )

    assert load(tmp_path, many(100)).fields["local_quat_wxyz"].shape == (100, 101, 4)
    with pytest.raises(ValueError, match=r"clip\.bvh.*past max_bytes"):
        load(tmp_path, many(100), max_bytes=100_000)
    with pytest.raises(ValueError, match=r"clip\.bvh.*bytes stand for"):
        load(tmp_path, many(3000))


def test_each_clip_keeps_its_offsets_but_the_joints_must_agree(tmp_path):
    load(tmp_path, CLEAN, "a.bvh")
    library = load(tmp_path, CLEAN.replace("3.25", "4.25"), "b.bvh", up="y")
    assert list(library.metadata) == SKELETON
    assert [own["offsets"][2, 1] for own in library.clip_metadata] == [3.25, 4.25]
    with pytest.raises(
        ValueError, match=r"c\.bvh: joint_names\[0\] is 'Pelvis', but in .*a\.bvh it is 'Hips'"
    ):
        load(tmp_path, CLEAN.replace("Hips", "Pelvis"), "c.bvh", up="y")
    with pytest.raises(ValueError, match=r"c\.bvh: parents\[2\] is 1"):
        load(tmp_path, bvh([*JOINTS[:2], (JOINTS[2][0], 1, *JOINTS[2][2:])], ROWS), "c.bvh", up="y")


def test_the_vertical_axis_is_saved_and_must_agree(tmp_path):
    load(tmp_path, CLEAN, up="z").save(tmp_path / "z.npz")
    assert MotionLibrary.load(tmp_path / "z.npz").up == "z"
    with pytest.raises(ValueError, match=r"z\.npz: the vertical axis is 'z', but .* it is 'y'; pass up"):
        MotionLibrary.load([tmp_path / "clip.bvh", tmp_path / "z.npz"])
    assert MotionLibrary.load([tmp_path / "clip.bvh", tmp_path / "z.npz"], up="x").up == "x"
