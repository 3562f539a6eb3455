import math
import os
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.oracles.motion import Distribution
from trajops import MotionSampler

LENGTHS, ENVS, ROUNDS, STEPS = [30, 11, 50], 40, 3, 5
OPTIONS = {"bin_frames": 8, "half_life": 4, "kernel_size": 2}


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    sampler = MotionSampler(LENGTHS, ENVS, **OPTIONS)
    log = {"steps": [], "once": [], "twice": []}
    for _ in range(ROUNDS):
        for step in range(STEPS):
            failed = torch.rand(ENVS) < 0.4 * (sampler.clip == rank)
            log["steps"].append((sampler.clip.tolist(), sampler.frame.tolist(), failed.tolist()))
            sampler.step(failed)
            if step == 2:
                state, sampler = sampler.state_dict(), MotionSampler(LENGTHS, ENVS, **OPTIONS)
                sampler.load_state_dict(state)
        for name in "once", "twice":
            sampler.sync()
            log[name].append((sampler.probabilities(), sampler.counts()["exposure"]))

    shared = [sampler.state_dict()]
    dist.broadcast_object_list(shared)
    sampler.load_state_dict(shared[0])
    sampler.reset()
    log["drawn"] = sampler.global_frame

    # One rank's failure, which no sync has seen, in a state that all load.
    alone = MotionSampler(LENGTHS, ENVS, half_life=math.inf)
    alone.record(torch.arange(ENVS) == 0)
    shared = [alone.state_dict()]
    dist.broadcast_object_list(shared)
    log["failures"] = []
    for state in shared[0], alone.state_dict():
        alone.load_state_dict(state)
        alone.record(torch.arange(ENVS) < 10)
        alone.sync()
        log["failures"].append(alone.counts()["failures"].sum().item())

    with pytest.raises(ValueError, match=r"same clip_lengths.*on every rank"):
        MotionSampler([100 + 100 * rank], ENVS).sync()
    torch.save(log, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.slow
@pytest.mark.unix
@pytest.mark.parametrize("syncs", ["once", "twice"])
def test_ranks_get_the_distribution_of_all_the_data(logs, syncs):
    oracle = Distribution(LENGTHS, **OPTIONS)
    for step, (first, second) in enumerate(zip(logs[0]["steps"], logs[1]["steps"], strict=True), 1):
        oracle.record(*(a + b for a, b in zip(first, second, strict=True)))
        if step % STEPS == 0:
            (chances, exposure), (other_chances, _) = (log[syncs][step // STEPS - 1] for log in logs)
            assert torch.equal(chances, other_chances)
            np.testing.assert_allclose(chances, oracle.probabilities(), rtol=1e-10)
            np.testing.assert_allclose(exposure, oracle.exposure, rtol=1e-10)


@pytest.mark.slow
@pytest.mark.unix
def test_ranks_draw_different_frames_even_from_one_checkpoint(logs):
    assert logs[0]["steps"][0][1] != logs[1]["steps"][0][1]
    assert (logs[0]["drawn"] != logs[1]["drawn"]).sum() > 30


@pytest.mark.slow
@pytest.mark.unix
def test_a_state_that_all_ranks_load_counts_once_and_their_own_states_each(logs):
    assert logs[0]["failures"] == logs[1]["failures"] == pytest.approx([21, 22])


def test_without_a_process_group_sync_only_refreshes():
    synced, refreshed = (MotionSampler(LENGTHS, ENVS, **OPTIONS) for _ in range(2))
    for sampler in synced, refreshed:
        sampler.record(sampler.clip == 0)
    synced.sync()
    refreshed.refresh()
    assert torch.equal(synced.probabilities(), refreshed.probabilities())
