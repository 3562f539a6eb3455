"""Libraries made from a library: chosen clips, mapped ones, and a skeleton's bodies."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.oracles import motion as oracle
from trajops import MotionLibrary

NAMES = ["walk", "hop", "run"]


@pytest.fixture
def library():
    clips = [
        {"x": torch.arange(n) + 10.0 * n, "spin": normalize(torch.randn(n, 4)), "poses": torch.randn(n, 3)}
        for n in (3, 1, 2)
    ]
    return MotionLibrary(
        clips, fps=5, names=NAMES, quaternions={"spin": "xyzw"}, rotation_vectors=["poses"], up="y",
        metadata={"robot": "g1"}, clip_metadata=[{"take": name} for name in NAMES],
    )  # fmt: skip


def test_one_clip(library):
    assert [clip["x"].tolist() for clip in library] == [[30, 31, 32], [10], [20, 21]]
    for key in "run", 2, -1, np.int64(2), torch.tensor(2):
        assert library[key]["x"].tolist() == [20, 21]
    assert "hop" in library
    assert "skip" not in library


@pytest.mark.parametrize(
    ("key", "chosen"),
    [
        (["run", 0, "run"], [2, 0, 2]),
        (slice(None, None, -2), [2, 0]),
        (torch.tensor([1]), [1]),
        (np.array([True, False, True]), [0, 2]),
    ],
)
def test_several_clips(library, key, chosen):
    part = library[key]
    assert part.names == [NAMES[i] for i in chosen] == [entry["take"] for entry in part.clip_metadata]
    torch.testing.assert_close(list(part), [library[i] for i in chosen])
    assert (part.kinds, part.up, part.fps, part.metadata) == (library.kinds, "y", 5, {"robot": "g1"})


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ("skip", KeyError, "no clip is named 'skip'"),
        (3, IndexError, "has 3 clips, and no clip 3"),
        ([0, -4], IndexError, "no clip -4"),
        ([True, False], IndexError, "a mask must have 3 flags"),
        (slice(3, 9), ValueError, "chooses none"),
        ((0, 1), TypeError, "choose clips by"),
        (1.0, TypeError, "choose clips by"),
    ],
)
def test_wrong_choices(library, key, error, message):
    with pytest.raises(error, match=message):
        library[key]


def test_a_name_that_two_clips_share(library):
    with pytest.raises(KeyError, match="2 clips are named 'hop'"):
        library[[1, 1]]["hop"]


def test_map_may_add_drop_cut_and_write(library):
    def change(clip):
        clip["x"] += 1
        return {"x": clip["x"][:2], "spin": clip["spin"][:2], "head_quat_wxyz": clip["spin"][:2].numpy()}

    mapped = library.map(change)
    assert mapped.fields["x"].tolist() == [31, 32, 11, 21, 22]
    assert library.fields["x"].tolist() == [30, 31, 32, 10, 20, 21]
    assert mapped.kinds == {"spin": "xyzw", "head_quat_wxyz": "wxyz"}
    assert (mapped.names, mapped.up, mapped.clip_metadata) == (NAMES, "y", library.clip_metadata)


def test_map_asks_for_the_order_of_new_quaternions_only(library):
    def add(clip):
        return clip | {"rot": clip["spin"]}

    with pytest.raises(ValueError, match="'rot' has quaternions of unknown order"):
        library.map(add)
    assert library.map(add, quaternions={"rot": "wxyz"}).kinds == library.kinds | {"rot": "wxyz"}
    assert library.map(add, quaternions={}).kinds == library.kinds | {"rot": "quaternions"}
    assert library.map(add, plain=["rot"]).map(dict).kinds == library.kinds


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda clip: None, TypeError, r"function\(library\['walk'\]\) must be a dict"),
        (lambda clip: {"x": clip["x"][1:]}, ValueError, r"library\['hop'\]\)\['x'\] must be .* T > 0"),
        (
            lambda clip: {"spin": clip["spin"][:, :3]},
            ValueError,
            "'spin' must be floats .* to hold quaternions",
        ),
        (lambda clip: {"x": 1 / (clip["x"] - 21)}, ValueError, r"clips\[2\], frame 1: x is inf"),
    ],
)
def test_map_checks_its_results(library, function, error, message):
    with pytest.raises(error, match=message):
        library.map(function)


def test_a_pickled_library_keeps_its_kinds(library):
    restored = pickle.loads(pickle.dumps(library))
    assert (restored.kinds, restored.up, restored.clip_metadata) == (
        library.kinds,
        "y",
        library.clip_metadata,
    )
    assert restored["run"]["x"].tolist() == [20, 21]


PARENTS = [-1, 0, 1, 0, 3, 3]


def skeleton(name="local_quat_wxyz", parents=PARENTS, **more):
    clips = [
        {"root_pos": torch.randn(n, 3).double(), name: normalize(torch.randn(n, 6, 4).double(), dim=-1)}
        | {key: torch.randn(n, *shape).double() for key, shape in more.items()}
        for n in (4, 1, 3)
    ]
    own = [{"offsets": torch.randn(6, 3).double()} for _ in clips]
    return MotionLibrary(clips, fps=1, metadata={"parents": parents}, clip_metadata=own)


@pytest.mark.parametrize(
    ("name", "more"),
    [("local_quat_wxyz", {}), ("local_rot_xyzw", {}), ("local_quat_wxyz", {"local_pos": (6, 3)})],
)
def test_bodies_follow_scipy_with_each_clips_offsets(name, more):
    library = skeleton(name, **more).with_bodies()
    assert library.quaternions["body_quat_w"] == "wxyz"
    for clip, own in zip(library, library.clip_metadata, strict=True):
        turns, places = [], []
        for joint, parent in enumerate(PARENTS):
            local = oracle.rotations_of(clip[name][:, joint].numpy(), name[-4:])
            offset = (clip["local_pos"][:, joint] if more else own["offsets"][joint]).numpy()
            places.append(places[parent] + turns[parent].apply(offset) if joint else clip["root_pos"].numpy())
            turns.append(turns[parent] * local if joint else local)
            np.testing.assert_allclose(clip["body_pos_w"][:, joint], places[-1], atol=1e-12)
            found = oracle.rotations_of(clip["body_quat_w"][:, joint].numpy(), "wxyz")
            assert found.approx_equal(turns[-1], atol=1e-12).all()


def test_the_real_bvh_files_bodies(data):
    library = MotionLibrary.load(data / "motion/formats/cmu_example.bvh").with_bodies()
    bodies = dict(zip(library.metadata["body_names"], library[0]["body_pos_w"][100].tolist(), strict=True))
    assert bodies["Head"] == pytest.approx([7.9563, 22.8394, -12.8320], abs=1e-4)
    assert bodies["LeftHand"] == pytest.approx([11.0992, 13.2484, -15.3453], abs=1e-4)


def test_bodies_need_a_skeleton(library):
    with pytest.raises(ValueError, match=r"needs a skeleton, .* trajops.interop.mujoco.with_bodies"):
        library.with_bodies()
    with pytest.raises(ValueError, match="the metadata parents, 6 integers"):
        skeleton(parents=[-1, 0]).with_bodies()
    with pytest.raises(ValueError, match=r"parents\[1\] is 2, but a joint must come after its parent"):
        skeleton(parents=[-1, 2, 0, 0, 0, 0]).with_bodies()
