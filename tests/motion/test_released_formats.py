"""Files of released formats, which every later version must load. Never write them again."""

from pathlib import Path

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
