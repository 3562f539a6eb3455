import copy
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.batching import workloads
from trajops import InflightScheduler

SIZES = [1 + item % 5 for item in range(400)]


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)


def job(ranks, store=None, **options):
    store = store or dist.HashStore()
    return [InflightScheduler(SIZES, 10, store=store, **options) for _ in range(ranks)]


def turn(scheduler):
    ids = scheduler.admit().tolist()
    scheduler.release(ids)
    return ids


def finish(schedulers, speeds=None):
    served = [[] for _ in schedulers]
    while not all(scheduler.done for scheduler in schedulers):
        for rank, scheduler in enumerate(schedulers):
            for _ in range(speeds[rank] if speeds else 1):
                served[rank] += turn(scheduler)
    return served


def flat(shares):
    return sorted(item for share in shares for item in share)


def test_ranks_draw_from_one_queue_and_a_slow_one_takes_fewer():
    fast, slow = finish(job(2, shuffle=True), speeds=[9, 1])
    assert flat([fast, slow]) == list(range(400))
    assert 20 < len(slow) < 70


def test_ranks_may_have_different_budgets():
    store = dist.HashStore()
    assert flat(finish([InflightScheduler(SIZES, budget, store=store) for budget in (5, 50)])) == list(
        range(400)
    )


@given(
    st.lists(st.integers(0, 2), max_size=60),
    st.lists(st.integers(0, 60), min_size=3, max_size=3),
    st.integers(0, 4),
)
def test_a_restart_does_again_exactly_what_was_not_saved_as_finished(turns, save_after, new_ranks):
    schedulers = job(3)
    assert not any(scheduler.done for scheduler in schedulers)
    states, saved, served = [scheduler.state_dict() for scheduler in schedulers], [[], [], []], [[], [], []]
    for time, rank in enumerate(turns):
        served[rank] += turn(schedulers[rank])
        if time < save_after[rank]:
            served[rank] += (running := schedulers[rank].admit().tolist())[1:]
            schedulers[rank].release(running[1:])
            states[rank], saved[rank] = schedulers[rank].state_dict(), served[rank].copy()
            schedulers[rank].release(running[:1])
            served[rank] += running[:1]
    restarted = job(new_ranks) if new_ranks else [InflightScheduler(SIZES, 10)]
    for rank, scheduler in enumerate(restarted):
        scheduler.load_state_dict(states[rank] if new_ranks == 3 else states)
    assert flat(saved + finish(restarted)) == list(range(400))


def test_a_rank_with_no_state_waits_for_those_that_have_one():
    (earlier,) = job(1)
    saved = turn(earlier)
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        fresh = pool.submit(finish, job(1, store, world_size=2))
        store.wait(["finished/1"])
        (late,) = job(1, store, world_size=2)
        late.load_state_dict(earlier.state_dict())
        assert flat([saved, *finish([late]), *fresh.result()]) == list(range(400))


def test_waiting_for_a_missing_rank_says_so():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=5))
    store.set_timeout(timedelta(seconds=0.05))
    with pytest.raises(RuntimeError, match=r"waited for 2 ranks.*world_size"):
        job(1, store, world_size=2)[0].admit()


def test_a_used_store_is_refused_and_a_new_prefix_is_not():
    store = dist.HashStore()
    turn(*job(1, dist.PrefixStore("first", store)))
    with pytest.raises(ValueError, match="store must be fresh"):
        job(1, dist.PrefixStore("first", store))
    with pytest.raises(ValueError, match="all 2 ranks have joined"):
        job(3, dist.PrefixStore("second", store), world_size=2)
    assert flat(finish(job(1, dist.PrefixStore("third", store)))) == list(range(400))


def test_misuse_is_refused():
    store = dist.HashStore()
    (scheduler,) = job(1, store)
    with pytest.raises(ValueError, match="same sizes, shuffle and seed"):
        job(1, store, shuffle=True)
    with pytest.raises(TypeError, match=r"store must be a torch\.distributed\.Store"):
        job(1, "localhost:1234")
    with pytest.raises(ValueError, match="no store"):
        InflightScheduler(SIZES, 10, world_size=2)
    with pytest.raises(TypeError, match="save its state_dict"):
        copy.deepcopy(scheduler)
    state, running = scheduler.state_dict(), scheduler.admit()
    with pytest.raises(ValueError, match="once, before admit"):
        scheduler.load_state_dict(state)
    assert torch.equal(scheduler.active, running)


def test_a_lost_store_loses_no_item():
    store = workloads.CountingStore(dist.HashStore())
    (scheduler,) = job(1, store)
    served = turn(scheduler)
    store.add = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        served.extend(item for _ in range(400) for item in turn(scheduler))
    resumed = InflightScheduler(SIZES, 10)
    resumed.load_state_dict(scheduler.state_dict())
    assert flat([served, *finish([resumed])]) == list(range(400))


def test_a_round_trip_serves_many_items():
    store = workloads.CountingStore(dist.HashStore())
    served = finish([InflightScheduler([1] * 50_000, 100, store=store) for _ in range(2)])
    assert flat(served) == list(range(50_000))
    assert store.trips < 50_000 / 50


@pytest.mark.slow
@pytest.mark.linux
def test_under_torchrun_a_killed_job_restarts_from_its_saved_states(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [str(Path(__file__).with_name("rank.py")), str(tmp_path)]
    run = subprocess.run(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=100
    )
    assert run.returncode == 0, run.stderr
    fast, slow = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    saved, again = fast["saved"] + slow["saved"], fast["served"] + slow["served"]
    assert slow["saved"], "the killed rank had saved some work"
    assert sorted(saved + again) == list(range(3000))
    unsaved = set(json.loads((tmp_path / "at_kill.json").read_text())) - set(saved)
    assert unsaved
    assert unsaved <= set(again)
    assert len(slow["served"]) < len(fast["served"])
    assert sorted(fast["sampled"] + slow["sampled"]) == list(range(3000))


@pytest.mark.filterwarnings("error")
def test_a_missing_ranks_state_is_warned_of():
    schedulers = job(2)
    for scheduler in schedulers:
        turn(scheduler)
    states = [scheduler.state_dict() for scheduler in schedulers]
    for build in (lambda: InflightScheduler(SIZES, 10), lambda: job(1, world_size=1)[0]):
        build().load_state_dict(states)
        for given_states in (states[0], states[:1]):
            with pytest.warns(UserWarning, match="had 2 ranks, but the states of the others are missing"):
                build().load_state_dict(given_states)
