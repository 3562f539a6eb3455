"""Which files `load` takes, what it says of the others, and its options."""

import pickle

import numpy as np
import pytest
import torch

from tests.motion.test_bvh import CLEAN
from tests.motion.test_csv import text
from tests.motion.test_npz import assert_same, tracking, write
from tests.motion.writers import PICKLERS, gmr, written
from trajops import MotionLibrary

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *(
            (f"a.{suffix}", POINTER, "a Git LFS pointer")
            for suffix in ("npz", "csv", "bvh", "pkl", "npy", "pt")
        ),
        ("a.txt", '{\n"Loop": "wrap",\n"Frames":\n[\n[0.06, 0.0],\n[0.06, 1.0]\n]\n}', "it is JSON"),
        ("a.json", "\ufeff [[0, 0, 1, 1, 0, 0, 0]]", "it is JSON"),
        ("a.npz", "\n<!DOCTYPE html>\n<html>", "a web page"),
        ("a.fbx", "Kaydara FBX Binary", "it is FBX"),
        ("a.c3d", "P", r"must be a file of \.npz, \.csv, .* \.bvh"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_is_no_clip_is_named_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, "utf-8")
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        MotionLibrary.load(tmp_path / name, source_fps=30)


def test_a_tables_title_may_look_like_json(tmp_path):
    (tmp_path / "a.csv").write_text('{"take": 2}\n' + text())
    assert MotionLibrary.load(tmp_path, source_fps=30, quat_order="wxyz").lengths == 3


@pytest.mark.parametrize("pattern", ["", "*", "**"])
def test_a_folder_leaves_out_sources_and_what_is_no_clip(tmp_path, pattern):
    expected = MotionLibrary.load(write(tmp_path / "walk.npz", tracking(4)))
    (tmp_path / "walk.bvh").write_text(CLEAN)
    (tmp_path / "README.txt").write_text("Version 1 2 3 of the clips.\n")
    assert_same(MotionLibrary.load(tmp_path / pattern), expected)
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "policy.pt")
    (tmp_path / "notes.pkl").write_bytes(pickle.dumps(None))
    torch.save(dict(torch.nn.Linear(2, 2).state_dict()), tmp_path / "plain.pt")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "whole.pt")
    (tmp_path / "index.tsv").write_text("clip\tlabel\nwalk\t1\n")
    np.save(tmp_path / "mean.npy", np.zeros(3))
    with pytest.warns(UserWarning, match=r"mean\.npy and 4 more: left out the file, which holds no clip"):
        assert_same(MotionLibrary.load(tmp_path / pattern), expected)
    for name in "walk.npz", "policy.pt", "plain.pt", "whole.pt", "notes.pkl", "mean.npy":
        (tmp_path / name).unlink()
    assert MotionLibrary.load(tmp_path / pattern).names == ["walk"]


def test_pickles_of_all_kinds_load_together(tmp_path):
    for name, pickler in PICKLERS.items():
        (tmp_path / name).write_bytes(written(pickler, gmr()))
    library = MotionLibrary.load(tmp_path, quat_order="xyzw")
    assert library.names == [name.split(".")[0] for name in sorted(PICKLERS)]


def test_a_library_saved_under_another_formats_name(tmp_path):
    library = MotionLibrary.load(write(tmp_path / "walk.npz", tracking(4)))
    library.save(tmp_path / "library.pt")
    assert_same(MotionLibrary.load(tmp_path / "library.pt"), library)


def test_the_default_device_does_not_reach_the_readers(tmp_path):
    (tmp_path / "a.bvh").write_text(CLEAN)
    (tmp_path / "b.pt").write_bytes(written(torch.save, gmr()))
    for name in "a.bvh", "b.pt":
        with torch.device("meta"):
            library = MotionLibrary.load(tmp_path / name, quat_order="xyzw")
        assert_same(library, MotionLibrary.load(tmp_path / name, quat_order="xyzw"))


def test_angles_named_like_quaternions(tmp_path):
    file = write(tmp_path / "a.npz", {"fps": 30, "rotors": np.full((3, 4), 2.0)})
    assert MotionLibrary.load(file, angles="rotors").kinds == {"rotors": "angles"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"up": "w"}, ValueError, "up"),
        ({"header": None}, (TypeError, ValueError), "header"),
        ({"degrees": "yes"}, TypeError, "degrees"),
        ({"degrees": True}, ValueError, "joints of a csv, and no file is one"),
        ({"angles": None}, TypeError, "angles must be a list of names"),
        ({"angles": ["knee"]}, ValueError, "angles.*'knee'"),
        ({"rotation_vectors": ["body_quat_w"]}, ValueError, "a multiple of 3"),
        ({"rotation_vectors": ["joint_pos"], "angles": ["joint_pos"]}, ValueError, "in both"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        MotionLibrary.load(write(tmp_path / "a.npz", tracking(4)), **options)
