"""Files of released formats, which every later version must load. Never write them again."""

from pathlib import Path

import pytest
import torch

from trajops import MotionLibrary, MotionSampler

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_sampler_state_of_version_1_continues_as_it_did(backend, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    saved = torch.load(FIXTURES / "motion_sampler_v1.pt", weights_only=True)
    sampler = MotionSampler([30, 11, 50], 16, bin_frames=8, half_life=5, kernel_size=2, refresh_every=4)
    sampler.load_state_dict(saved["state"])
    for failed, frames in zip(saved["failed"], saved["global_frame"], strict=True):
        sampler.step(failed)
        assert torch.equal(sampler.global_frame, frames)
    torch.testing.assert_close(sampler.probabilities(), saved["probabilities"], rtol=1e-12, atol=0)


def test_a_library_of_version_1_loads_whole():
    library = MotionLibrary.load(FIXTURES / "motion_library_v1.npz")
    assert (library.names, library.lengths.tolist(), library.fps) == (["turn", "歩く"], [3, 1], 29.97)
    assert library.quaternions == {"heading": "xyzw"}
    assert library.metadata["joint_names"] == ["hip", "knee"]
    assert library.metadata["parents"].tolist() == [-1, 0]
    expected = {
        "heading": torch.eye(4, dtype=torch.float64),
        "joint_pos": torch.arange(8.0).reshape(4, 2),
        "phase": torch.arange(4, dtype=torch.bfloat16),
        "contact": torch.tensor([True, False, True, False]),
    }
    torch.testing.assert_close(dict(library.fields), expected, rtol=0, atol=0)
    assert (library.up, [dict(own) for own in library.clip_metadata]) == ("z", [{}, {}])


def fields_of_version_2():
    markers = torch.arange(12.0).reshape(4, 1, 3)
    markers[1] = torch.nan
    return {
        "heading": torch.eye(4, dtype=torch.float64),
        "turn": torch.arange(12.0).reshape(4, 3) / 8,
        "phase": torch.arange(4, dtype=torch.bfloat16),
        "qpos": torch.cat([torch.ones(4, 3), torch.eye(4), torch.arange(8.0).reshape(4, 2)], 1),
        "markers": markers,
        "poses": torch.ones(4, 3),  # Plain numbers, in spite of its name.
    }


def test_a_library_of_version_2_loads_whole():
    library = MotionLibrary.load(FIXTURES / "motion_library_v2.npz")
    assert (library.names, library.lengths.tolist(), library.fps) == (["turn", "歩く"], [3, 1], 29.97)
    assert (library.up, library.metadata) == ("y", {"joint_names": ["hip", "knee"]})
    assert library.kinds == {
        "heading": "xyzw",
        "turn": "rotation vectors",
        "phase": "angles",
        "qpos": "qpos",
        "markers": "markers",
    }
    first, second = library.clip_metadata
    assert (first["gender"], first["betas"].tolist(), dict(second)) == (
        "female",
        [0.5, -1],
        {"gender": "male"},
    )
    torch.testing.assert_close(dict(library.fields), fields_of_version_2(), rtol=0, atol=0, equal_nan=True)


def library_of_version_3():
    turn, phase = torch.tensor([0.6, 0, 0.8, 0]).repeat(12, 1), torch.arange(12) / 11
    clip = {
        "facing": turn,
        "blend": turn,
        "root_pos": phase[:, None].repeat(1, 3),
        "x": (6.283 * phase).sin(),
    }
    library = MotionLibrary([clip], fps=30, plain=["blend"])
    return library.with_velocities({"speed": "root_pos"}).resample(50)


def test_a_library_of_version_3_loads_whole():
    library = MotionLibrary.load(FIXTURES / "motion_library_v3.npz")
    torch.testing.assert_close(dict(library.fields), dict(library_of_version_3().fields))
    assert library.kinds == {"facing": "quaternions"}
    with pytest.raises(ValueError, match="was a closed cycle"):
        library.frames(0, 0, loop=True)
    turned = library.map(lambda clip: {"speed": clip["speed"]}).with_up("y")
    assert turned.fields["speed"][0].sign().tolist() == [1, 1, -1]


def test_a_sampler_state_of_version_2_continues_as_it_did(backend, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    saved = torch.load(FIXTURES / "motion_sampler_v2.pt", weights_only=True)
    sampler = MotionSampler([30, 11, 50], 16, bin_frames=8, max_ratio=1.5, refresh_every=4)
    sampler.load_state_dict(saved["state"])
    assert sampler.clip_weights.tolist() == [1, 4, 2]
    for failed, frames in zip(saved["failed"], saved["global_frame"], strict=True):
        sampler.step(failed)
        assert torch.equal(sampler.global_frame, frames)
    assert torch.equal(torch.stack(sampler.sample(9)), saved["sample"])


def test_a_sampler_state_of_version_1_loads_with_weights_and_another_number_of_environments():
    saved = torch.load(FIXTURES / "motion_sampler_v1.pt", weights_only=True)["state"]
    sampler = MotionSampler([30, 11, 50], 99, bin_frames=8, clip_weights=[0, 1, 0])
    sampler.load_state_dict(saved)
    assert sampler.clip.tolist() == [1] * 99
    assert torch.equal(sampler.counts()["failures"], saved["counts"][1, :-1] / saved["weight"])
