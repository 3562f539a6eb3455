"""Every stored format has a file in `tests/fixtures`, which later versions must load. Never write one again.

A class's plain state is loaded beside its other tests. Here are those whose options change what is stored.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import trajops

TESTS = Path(__file__).parents[1]
FIXTURES = TESTS / "fixtures"
SIZES = [1 + item * 7 % 13 for item in range(3000)]
SECONDS = [size / 10 for size in SIZES[:40]]
SAMPLERS = {
    "padded": {"sizes": SIZES[:40], "budget": 48, "padded": True, "multiple_of": 4},
    "floats": {"sizes": SECONDS, "budget": 2.7},
    "spare batches": {"sizes": SIZES, "budget": 20},
}
# For each class with a state: its fixture's name, and arguments that build one.
STATEFUL = {
    trajops.BudgetBatchSampler: ("budget_batch_sampler", [1], 1),
    trajops.BudgetLoader: ("budget_loader", "a", [1], 1),
    trajops.EpisodeStats: ("episode_stats",),
    trajops.FrameStack: ("frame_stack", 2),
    trajops.InflightScheduler: ("inflight_scheduler", [1], 1),
    trajops.MotionSampler: ("motion_sampler", [2], 1),
    partial(trajops.ReplayBuffer, autoreset="next_step"): ("replay_buffer", 2, 1),
    trajops.ReplaySampler: ("replay_sampler", 2, 1),
}


def stored(name):
    return torch.load(FIXTURES / name, weights_only=True)


def library_version(file):
    with np.load(file) as arrays:
        return json.loads(arrays["trajops_motion_library"].tobytes())["version"]


def test_every_version_of_every_state_has_a_fixture():
    public = (getattr(trajops, name) for name in trajops.__all__)
    built = {name: make(*arguments) for make, (name, *arguments) in STATEFUL.items()}
    assert {kind for kind in public if "state_dict" in getattr(kind, "__dict__", ())} == set(
        map(type, built.values())
    )
    for name, instance in built.items():
        for version in range(1, instance.state_dict()["version"] + 1):
            saved = stored(f"{name}_v{version}.pt")
            state = saved.get("state", saved)
            assert (state["kind"], state["version"]) == (type(instance).__name__, version)


def test_every_version_of_a_saved_library_has_a_fixture(tmp_path):
    trajops.MotionLibrary([{"x": torch.zeros(2, 1)}], fps=1).save(tmp_path / "now.npz")
    for version in range(1, library_version(tmp_path / "now.npz") + 1):
        assert library_version(FIXTURES / f"motion_library_v{version}.npz") == version


def test_a_test_names_every_fixture():
    source = "".join(path.read_text("utf-8") for path in TESTS.rglob("test_*.py"))
    assert [path.name for path in FIXTURES.glob("[!.]*") if path.name not in source] == []


@pytest.mark.parametrize("case", SAMPLERS)
def test_a_batch_sampler_continues_its_epoch(case):
    saved = stored("budget_batch_sampler_v1_options.pt")[case]
    sampler = trajops.BudgetBatchSampler(**SAMPLERS[case], seed=5, rank=1, world_size=2)
    sampler.load_state_dict(saved["state"])
    assert (sampler.epoch, list(sampler)) == (3, saved["rest"])


def test_a_scheduler_of_floats_continues_with_the_items_that_were_added():
    saved, scheduler = stored("inflight_scheduler_v1_added.pt"), trajops.InflightScheduler(SECONDS, 2.7)
    scheduler.load_state_dict(saved["state"])
    assert scheduler.finished.tolist() == saved["finished"]
    assert scheduler.admit().tolist() == saved["in_flight"]


def test_a_motion_sampler_with_min_remaining_continues(backend, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    saved = stored("motion_sampler_v1_min_remaining.pt")
    sampler = trajops.MotionSampler([30, 11, 50], 16, bin_frames=8, min_remaining=12, refresh_every=8)
    sampler.load_state_dict(saved["state"])
    for failed, frames in zip(saved["failed"], saved["global_frame"], strict=True):
        sampler.step(failed)
        assert torch.equal(sampler.global_frame, frames)


def test_a_model_saved_whole_with_a_loss_in_it():
    loss = torch.load(FIXTURES / "model_with_soft_dtw_loss.pt", weights_only=False)["loss"]
    x, y = torch.randn(2, 3, 9, 2)
    expected = trajops.soft_dtw_divergence(x, y, gamma=0.5, band=3, steps="symmetric2").mean()
    torch.testing.assert_close(loss(x, y), expected)
    assert [name for name, _ in loss.named_parameters()] == ["gamma"]
