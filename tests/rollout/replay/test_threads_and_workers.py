"""Seeds, ranks, threads and `DataLoader` workers, for all that draws at random."""

import copy
import os
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from trajops import MotionSampler, ReplayBuffer, ReplaySampler


def add(replay, step=0):
    if isinstance(replay, ReplaySampler):
        replay.add([False] * 4)
    else:
        replay.add([step] * 4, [step] * 4, [False] * 4, [False] * 4)


def build(kind, **options):
    if kind is MotionSampler:
        return MotionSampler([1000], 20, **options)
    replay = kind(50, 4, alpha=1, **options, **({"autoreset": "next_step"} if kind is ReplayBuffer else {}))
    for step in range(40):
        add(replay, step)
    return replay


def drawn(batch):
    return tuple((batch.at[0] if hasattr(batch, "at") else batch.obs).flatten().tolist())


def draws(source):
    """Two in a row. A motion sampler has made its first when it was built."""
    if not isinstance(source, MotionSampler):
        return drawn(source.sample(20)), drawn(source.sample(20))
    first = tuple(source.frame.tolist())
    source.reset()
    return first, tuple(source.frame.tolist())


all_kinds = pytest.mark.parametrize("kind", [ReplaySampler, ReplayBuffer, MotionSampler])
both = pytest.mark.parametrize("kind", [ReplaySampler, ReplayBuffer])


@all_kinds
def test_the_default_seed_is_that_of_torch(kind):
    found = []
    for seed in 1, 2:
        torch.manual_seed(seed)
        found.append(draws(build(kind)))
    assert found == [draws(build(kind, seed=1)), draws(build(kind, seed=2))]
    assert len({*found[0], *found[1]}) == 4


@all_kinds
def test_the_rank_counts_when_it_draws(kind, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    of_rank_0, early, used = draws(build(kind)), build(kind), build(kind)
    assert draws(used) == of_rank_0
    twin = build(kind)
    twin.load_state_dict(used.state_dict())
    later_on_rank_0 = draws(twin)
    monkeypatch.setenv("RANK", "1")
    of_rank_1 = draws(build(kind))
    assert len({*of_rank_0, *of_rank_1}) == 4
    assert draws(early) == of_rank_1
    later = draws(used)
    assert later[1] != later_on_rank_0[1]
    if kind is MotionSampler:  # Frames that have been read stay where they are.
        assert later[0] == of_rank_0[1]


@pytest.mark.slow
def test_a_compiled_step_follows_the_rank(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    torch.compiler.reset()
    early = build(MotionSampler)
    monkeypatch.setenv("RANK", "3")
    late, step = build(MotionSampler), torch.compile(early.step, fullgraph=True, backend="aot_eager")
    for failed in torch.rand(3, 20) < 0.5:
        step(failed)
        late.step(failed)
    assert torch.equal(early.frame, late.frame)


def draw_in_a_group(rank, folder):
    os.environ.pop("RANK", None)
    sources = [build(kind, seed=0) for kind in (ReplaySampler, ReplayBuffer, MotionSampler)]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save([draws(source) for source in sources], f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.unix
def test_ranks_differ_if_built_before_their_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(draw_in_a_group, (tmp_path,), nprocs=2)
    for zero, one in zip(torch.load(tmp_path / "0"), torch.load(tmp_path / "1"), strict=True):
        assert len({*zero, *one}) == 4


@pytest.fixture
def adding():
    """Keeps a thread adding to a replay until the test ends."""
    stop, threads, interval = threading.Event(), [], sys.getswitchinterval()

    def run(replay):
        for step in range(40, 10**6):
            if stop.is_set():
                break
            add(replay, step)

    def begin(replay):
        threads.append(threading.Thread(target=run, args=(replay,)))
        threads[-1].start()
        return replay

    sys.setswitchinterval(1e-5)
    yield begin
    stop.set()
    sys.setswitchinterval(interval)
    for thread in threads:
        thread.join()


@both
def test_one_thread_adds_while_another_samples(backend, kind, adding):
    replay = adding(build(kind))
    for _ in range(2000 if backend == "numba" else 100):
        batch = replay.sample(64)
        replay.update(batch, torch.rand(64))
        assert batch.weights.isfinite().all()
        if kind is ReplayBuffer:
            assert torch.equal(batch.next_obs, batch.obs + 1)
            assert torch.equal(batch.reward, batch.obs.float())
    assert replay.state_dict()["added"] > 50


class Batches(IterableDataset):
    def __init__(self, *replays):
        self.replays = replays

    def __iter__(self):
        yield [replay.sample(20) for replay in self.replays]
        for replay in self.replays:
            add(replay, 99)


@pytest.mark.slow
@pytest.mark.parametrize("context", [pytest.param("fork", marks=pytest.mark.unix), "spawn"])
def test_workers_draw_their_own_batches_and_leave_the_parent_alone(context):
    replays = build(ReplaySampler), copy.deepcopy(build(ReplayBuffer))
    before = [replay.state_dict() for replay in replays]
    loader = DataLoader(Batches(*replays), None, num_workers=2, multiprocessing_context=context, timeout=120)
    by_replay = zip(*loader, *loader, strict=True)
    for replay, state, batches in zip(replays, before, by_replay, strict=True):
        assert len({drawn(batch) for batch in batches}) == 4
        assert torch.equal(replay.state_dict()["leaves"], state["leaves"])
        replay.update(batches[0], torch.full((20,), 7.0))
        assert replay.state_dict()["leaves"].max() == 7


@pytest.mark.slow
def test_a_motion_sampler_reaches_a_spawned_process():
    process = torch.multiprocessing.get_context("spawn").Process(target=draws, args=(build(MotionSampler),))
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.unix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_waits_for_the_thread_that_adds(adding):
    replay = build(ReplayBuffer)
    replay.sample(1)
    loader = DataLoader(
        Batches(adding(replay)), None, num_workers=1, multiprocessing_context="fork", timeout=30
    )
    for _ in range(5):
        [(batch,)] = loader
        assert torch.equal(batch.next_obs, batch.obs + 1)
