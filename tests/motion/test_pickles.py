import codecs
import enum
import io
import pickle
import sys
import tracemalloc
import types
import zipfile
import zlib
from functools import reduce

import joblib
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.motion.writers import PICKLERS, assert_same_rotations, gmr, mimickit, poselib, quaternions, written
from trajops import MotionLibrary

pytestmark = pytest.mark.filterwarnings("error")
every_writer = pytest.mark.parametrize("name", PICKLERS)


def load(folder, content, name="pickle4.pkl", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else written(PICKLERS[name], content))
    return MotionLibrary.load(folder / name, **{"quat_order": "xyzw"} | options)


@every_writer
def test_a_dict_of_arrays(tmp_path, name):
    clip = gmr()
    library = load(tmp_path, clip, name)
    assert (library.names, library.fps, library.up) == ([name.split(".")[0]], 30, "z")
    assert (library.kinds, library.metadata) == ({"root_rot": "xyzw"}, {"link_body_list": ["pelvis", "knee"]})
    expected = {name: torch.as_tensor(clip[name]).float() for name in ("root_pos", "root_rot", "dof_pos")}
    torch.testing.assert_close(dict(library.fields), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match=f"{name}.*'root_rot'.*pass quat_order"):
        load(tmp_path, clip, name, quat_order=None)


@every_writer
def test_arrays_and_tensors_in_all_their_forms(tmp_path, name):
    base = np.arange(60.0).reshape(5, 3, 4)
    tensor = torch.from_numpy(base)
    arrays = {
        "column_major": np.asfortranarray(base),
        "permuted": np.ascontiguousarray(base.transpose(1, 0, 2)).transpose(1, 0, 2),
        "strided": base[:, ::2],
        "big_endian": base.astype(">f4"),
        "empty": base[:, :0],
        **{code: base.astype(code) for code in ("f2", "i1", "u1", "u2", "i4", "u8", "?")},
        "lists": base.tolist(),
        "rows": list(base),
        "scalars": tuple(base[:, 0, 0]),
        "view": tensor[:, 1:, 2],
        "same_storage": tensor.mT,
        "expanded": tensor[0].expand(5, 3, 4),
        "parameter": torch.nn.Parameter(tensor.float()),
        **{str(dtype): tensor.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.bool, torch.long)},
    }
    arrays["again"] = arrays["strided"]
    text = {
        "array": np.array(["hip", "épaule"]),
        "objects": np.array([["a", "b"], ["c", "d"]], object),
        "bytes": b"male",
        "scalar": np.str_("g1"),
        "nothing": np.str_(""),
    }
    library = load(tmp_path, arrays | text | {"fps": np.float32(29.97), "scale": np.int16(3)}, name)
    assert (library.fps, list(library.fields)) == (29.97, list(arrays))
    for key, values in arrays.items():
        expected = values.detach().double() if torch.is_tensor(values) else np.array(values)
        np.testing.assert_array_equal(library.fields[key], expected, err_msg=key)
        assert library.fields[key].is_contiguous()
    assert {key: np.asarray(value).tolist() for key, value in library.metadata.items()} == {
        "array": ["hip", "épaule"],
        "objects": [["a", "b"], ["c", "d"]],
        "bytes": "male",
        "scalar": "g1",
        "nothing": "",
        "scale": 3,
    }


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".z", ".gz", ".bz2", ".xz", ".lzma"])
def test_compressed_files_of_many_pieces(tmp_path, suffix):
    values = np.zeros((700_000, 1), np.float32)
    values[-300_000:, 0] = np.random.default_rng(0).normal(size=300_000)
    joblib.dump({"fps": 30, "x": values}, file := tmp_path / f"clip.pkl{suffix}")
    np.testing.assert_array_equal(MotionLibrary.load(file).fields["x"], values)


@pytest.mark.parametrize("name", ["pickle4.pkl", "zlib.pkl", "torch.pt"])
def test_a_dict_of_clips(tmp_path, name):
    clips = {
        "0-walk": gmr(3, pose_aa=np.ones((3, 2, 3)), gender="male", fps=29.9999),
        7: gmr(4, pose_aa=np.ones((4, 2, 3)), gender="female", fps=15),
    }
    library = load(tmp_path, clips, name)
    assert (library.names, library.lengths.tolist(), library.fps) == (["0-walk", "7"], [3, 7], 30)
    assert library.kinds == {"root_rot": "xyzw", "pose_aa": "rotation vectors"}
    assert [own["gender"] for own in library.clip_metadata] == ["male", "female"]
    np.testing.assert_array_equal(library["7"]["root_pos"][::2], clips[7]["root_pos"].astype(np.float32))
    assert load(tmp_path, clips, name, skip=["0-walk"]).names == ["7"]
    clips[7]["root_pos"][2, 1] = np.nan
    with pytest.raises(ValueError, match=rf"{name}, clip '7', frame 2: root_pos\[1\] is nan"):
        load(tmp_path, clips, name)


def test_quaternions_near_unit_length_are_normalised(tmp_path):
    unit = quaternions(5)
    library = load(tmp_path, gmr(root_rot=unit * [[0.91], [0.95], [1], [1.001], [1.09]]))
    np.testing.assert_allclose(library.fields["root_rot"], unit, atol=1e-6)
    with pytest.raises(ValueError, match=r"frame 1: the quaternion root_rot has length 0\.85"):
        load(tmp_path, gmr(root_rot=unit * [[1], [0.85], [1], [1], [1]]))


@pytest.mark.parametrize("form", [list, np.array])
def test_mimickit(tmp_path, form):
    clip = mimickit()
    rows = np.array(clip["frames"], np.float32)
    library = load(tmp_path, clip | {"frames": form(clip["frames"])}, quat_order=None)
    assert list(library.fields) == ["root_pos", "root_quat_xyzw", "joint_pos"]
    assert (library.fps, library.metadata["loop_mode"]) == (30, 1)
    np.testing.assert_array_equal(library.fields["root_pos"], rows[:, :3])
    np.testing.assert_array_equal(library.fields["joint_pos"], rows[:, 6:])
    assert_same_rotations(library.fields["root_quat_xyzw"], Rotation.from_rotvec(rows[:, 3:6]), "xyzw")


@pytest.mark.parametrize("is_local", [True, False])
def test_poselib(tmp_path, is_local):
    local = quaternions(3, 4)
    hip, knee, foot, head = (Rotation.from_quat(local[:, joint]) for joint in range(4))
    world = np.stack([x.as_quat() for x in (hip, hip * knee, hip * knee * foot, hip * head)], 1)
    library = load(tmp_path, poselib(local if is_local else world, is_local=is_local), "numpy.npy")
    assert (list(library.fields), library.fps) == (["root_pos", "local_rot_xyzw"], 30)
    assert library.fields["root_pos"].flatten().tolist() == list(range(9))
    assert_same_rotations(library.fields["local_rot_xyzw"], Rotation.from_quat(local.reshape(-1, 4)), "xyzw")
    assert library.metadata["joint_names"] == ["hip", "knee", "foot", "head"]
    assert library.metadata["parents"].tolist() == [-1, 0, 1, 0]
    assert library.metadata["offsets"].flatten().tolist() == list(range(12))


def test_protomotions_state_conversion_is_left_out(tmp_path, monkeypatch):
    path = "protomotions.simulator.base_simulator.simulator_state"
    module = types.ModuleType(path)
    module.StateConversion = enum.Enum("StateConversion", {"COMMON": "common"}, module=path)
    with monkeypatch.context() as patch:
        patch.setattr(module.StateConversion, "__reduce_ex__", lambda self, _: (type(self), (self.value,)))
        for name in "protomotions", path:
            patch.setitem(sys.modules, name, module)
        clip = {"state_conversion": module.StateConversion.COMMON, "fps": 30, "dof_pos": torch.ones(3, 2)}
        content = written(torch.save, clip)
    library = load(tmp_path, content, "clip.motion")
    assert (list(library.fields), library.metadata) == (["dof_pos"], {})


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@every_writer
@pytest.mark.parametrize("hide", [lambda x: x, lambda x: np.array([x], object)], ids=["bare", "in an array"])
def test_nothing_that_a_file_names_is_called(tmp_path, name, hide):
    content = gmr(extra=hide(Call(open, (str(tmp_path / "tripped"), "w"))))
    with pytest.raises(ValueError, match=rf"{name}, byte [\d,]+: it names '_?io\.open', which is never"):
        load(tmp_path, content, name, skip=["extra"])
    assert not (tmp_path / "tripped").exists()


def test_nothing_that_a_file_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "tripwire.py").write_text("Thing = dict")
    monkeypatch.syspath_prepend(tmp_path)
    inner = b"\x80\x02ctripwire\nThing\n)R."
    for content in inner, {"x": Call(torch.storage._load_from_bytes, (inner,))}:
        with pytest.raises(ValueError, match=r"it names 'tripwire\.Thing'"):
            load(tmp_path, content)
    assert "tripwire" not in sys.modules


def peak_of_refusal(folder, content, message, name="pickle4.pkl", **options):
    content = content if isinstance(content, bytes) else written(PICKLERS[name], content)
    load(folder, gmr())  # So that imports do not count.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            load(folder, content, name, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@every_writer
def test_max_bytes_holds(tmp_path, name):
    clip = {"fps": 30, "x": torch.zeros(2_000_000)}
    assert (
        peak_of_refusal(tmp_path, clip, "past max_bytes", name, max_bytes=100_000)
        < 12e6 * ("z" in name) + 4e6
    )
    assert load(tmp_path, clip, name, max_bytes=30_000_000).lengths == 2_000_000


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


TEXT = "a" * 100_000
GROWING = {
    "shared lists": (gmr(x=reduce(lambda x, _: [x] * 10, range(12), 0.5)), "bytes stand for"),
    "shared arrays": (gmr(x=[np.zeros(10_000)] * 10_000), "bytes stand for"),
    "shared clips": (dict.fromkeys(range(10_000), gmr(1000)), "bytes stand for"),
    "an expanded tensor": (gmr(x=torch.zeros(1).expand(10**6, 10**6)), "bytes stand for"),
    "an empty array": (gmr(x=np.zeros((10**12, 0), "U1")), "bytes stand for"),
    "repeated calls": ([Call(codecs.encode, (TEXT, "latin1")) for _ in range(5000)], "stand for"),
    "padded text": (gmr(x=[TEXT, *[0] * 10_000]), "'x' is neither"),
    "a loop": (gmr(x=holding_itself()), "nested more than 32 deep"),
    "deep lists": (
        b"\x80\x04}\x8c\x01x" + b"]" * 100_000 + b"a" * 99_999 + b"s.",
        "nested more than 32 deep",
    ),
    "a deep key": (b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.", "a key that is neither"),
    "a long claim": (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), "cut short"),
    "a far memo": (b"\x80\x04Nr\xff\xff\xff\x7f.", "must hold a dict"),
    "compressed zeros": (zlib.compress(bytes(1 << 26)), "not a pickle"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", GROWING)
def test_a_small_file_cannot_take_much_memory(tmp_path, case):
    assert peak_of_refusal(tmp_path, *GROWING[case]) < 60e6


def test_pickles_within_pickles_have_a_limit(tmp_path):
    content = pickle.dumps(None)
    for _ in range(40):
        content = pickle.dumps(Call(torch.storage._load_from_bytes, (content,)))
    with pytest.raises(ValueError, match="nested more than 32 deep"):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("offset", "shape", "strides"), [(1, (4,), (1,)), (0, (3,), (2,)), (0, (2,), (-1,)), (-1, (2,), (1,))]
)
def test_a_tensor_cannot_reach_outside_its_storage(tmp_path, offset, shape, strides):
    rebuild, (storage, _, _, _, *rest) = torch.zeros(4).__reduce_ex__(2)
    with pytest.raises(ValueError, match=r"torch\.pt, byte.*damaged"):
        load(tmp_path, {"fps": 30, "x": Call(rebuild, (storage, offset, shape, strides, *rest))}, "torch.pt")


@pytest.mark.parametrize(
    ("record", "content", "message"),
    [("data/0", bytes(4), "needs 16 bytes, and has 4"), ("byteorder", b"big", "not little-endian")],
)
def test_a_wrong_record_is_refused(tmp_path, record, content, message):
    saved, changed = written(torch.save, {"fps": 30, "x": torch.zeros(4)}), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved)) as old, zipfile.ZipFile(changed, "w") as new:
        for name in old.namelist():
            new.writestr(name, content if name.endswith(record) else old.read(name))
    with pytest.raises(ValueError, match=rf"torch\.pt.*{message}"):
        load(tmp_path, changed.getvalue(), "torch.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a pickle of protocol 2 to 5"),
        (pickle.dumps(gmr(), 0), "not a pickle of protocol 2 to 5"),
        (pickle.dumps(gmr())[:-40], r"byte [\d,]+: the pickle is cut short"),
        (zlib.compress(pickle.dumps(gmr()))[:-2], "cut short"),
        (b"\x04\x22\x4d\x18", "lz4"),
        ([gmr()], "must hold a dict of arrays or of clips, got list"),
        ({}, "no array of frames"),
        (gmr(fps=None), "pass source_fps"),
        (gmr(fps="30"), "'fps' must be one number"),
        (gmr(dof_pos=np.zeros((4, 2))), "'dof_pos' has 4 frames"),
        (gmr(info={"a": 1}), r"'info' is neither.*skip=\['info'\]"),
        (gmr(ragged=[[1], [2, 3]]), "'ragged' is neither"),
        (gmr(ragged=[np.ones(1), np.ones(2)]), "'ragged' is neither"),
        (gmr(spectrum=np.ones(5, complex)), "'spectrum' is neither"),
        (gmr(tags={"a"}), "more than plain data"),
        (gmr(length_starts=[0, 2]), "packs many of ProtoMotions' clips"),
        (mimickit() | {"frames": [[0.0] * 5]}, "'frames' must be rows of a position"),
        (poselib(quaternions(3, 5)), "for 4 joints, .* must have shapes"),
        (poselib(parents=[-1, 2, 1, 0]), "a parent before its child"),
        (poselib(is_local="yes"), "'is_local' must be numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"pickle4\.pkl.*{message}"):
        load(tmp_path, content)


def test_a_bare_array_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"numpy\.npy: it holds one array of shape \[5, 3\]"):
        load(tmp_path, np.zeros((5, 3)), "numpy.npy")


def test_keys_that_are_numpy_scalars_or_repeat_between_files(tmp_path):
    clip = {"fps": 30, "dof": np.zeros((4, 2))}
    (tmp_path / "run.pkl").write_bytes(pickle.dumps({np.str_("motion"): clip, np.int64(7): clip, 8: clip}))
    (tmp_path / "walk.pkl").write_bytes(pickle.dumps({"motion": clip}))
    assert MotionLibrary.load(tmp_path, skip=["8"]).names == ["run/motion", "7", "walk/motion"]


def test_a_models_weights_are_named_for_what_they_are(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "policy.pt")
    with pytest.raises(ValueError, match=r"policy\.pt.*a model's state_dict"):
        MotionLibrary.load(tmp_path)
