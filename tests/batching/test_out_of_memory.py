import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from trajops import InflightScheduler, find_budget, run_inflight

pytestmark = pytest.mark.filterwarnings("ignore:out of memory with")


def holding(limit, error=torch.OutOfMemoryError, tried=None):
    def run(budget):
        (tried if tried is not None else []).append(budget)
        if budget > limit:
            raise error

    return run


@given(st.integers(1, 10**6), st.integers(1, 5000), st.integers(0, 10**5), st.sampled_from([int, float]))
def test_the_budget_is_within_five_per_cent_of_the_limit(limit, start, more, kind):
    tried, maximum = [], start + more
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: None)  # It would take most of the time.
        found = find_budget(holding(limit, tried=tried), start=kind(start), maximum=maximum, margin=1)
    assert min(limit, maximum) / 1.05 <= found <= min(limit, maximum)
    assert {type(budget) for budget in [found, *tried]} == {kind}
    assert len(set(tried)) == len(tried) <= 25
    assert max(tried) <= maximum


def test_the_margin_applies_to_the_maximum_too():
    assert find_budget(holding(5000), start=100, maximum=1000) == 900
    assert find_budget(holding(1), start=1, maximum=9) == 1


def test_a_failed_run_is_freed_before_the_next():
    alive = weakref.WeakSet()

    def run(budget):
        assert not alive
        cycle = [torch.ones(1)]
        cycle.append(cycle)
        alive.add(cycle[0])
        holding(5, MemoryError)(budget)

    assert find_budget(run, start=4, maximum=16, margin=1) == 5


@pytest.mark.parametrize("start", [8, 0.5])
def test_no_budget_is_an_error(start):
    with pytest.raises(torch.OutOfMemoryError, match="even at a budget of"):
        find_budget(holding(0), start=start, maximum=100)


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="shapes differ"):
        find_budget(holding(10, RuntimeError("shapes differ")), start=8, maximum=100)


@pytest.mark.parametrize("wrong", [{"run": 1}, {"start": 0}, {"maximum": 1}, {"margin": 1.5}, {"start": [1]}])
def test_bad_arguments_are_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(wrong))} must"):
        find_budget(**{"run": holding(9), "start": 2, "maximum": 5} | wrong)


def halving(sizes, memory, failing="step"):
    """Item i takes 1 + i % 4 steps. A batch of more than `memory` rows fails, with its state half changed."""
    schedulers = []

    def load(item):
        if failing == "load" and sum(sizes[other] for other in schedulers[0].active) > memory:
            raise MemoryError
        return {"x": torch.ones(max(sizes[item], 1)), "left": torch.tensor([1 + item % 4])}

    def step(batch):
        batch["x"] /= 2
        if len(batch["x"]) > memory:
            raise torch.OutOfMemoryError
        return batch["left"].sub_(1) == 0

    def run(scheduler):
        schedulers.append(scheduler)
        return run_inflight(scheduler, load, step, on_out_of_memory="shrink")

    return run


def check_results(results, sizes):
    assert sorted(item for item, _ in results) == list(range(len(sizes)))
    for item, state in results:
        assert state["x"].tolist() == [0.5 ** (1 + item % 4)] * max(sizes[item], 1)


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(9, 40), st.sampled_from(["load", "step"]))
def test_shrinking_loses_and_repeats_nothing(sizes, memory, failing):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: None)
        check_results(list(halving(sizes, memory, failing)(InflightScheduler(sizes, 100))), sizes)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("budget", [2000, 2000.0])
def test_more_in_flight_than_the_window_holds(shared, budget):
    sizes = [1, 2] * 600
    store = {"store": dist.HashStore(), "world_size": 1} if shared else {}
    with pytest.warns(UserWarning, match="out of memory with .* going on with a budget of") as caught:
        check_results(list(halving(sizes, 700)(InflightScheduler(sizes, budget, **store))), sizes)
    assert 525 <= float(str(caught[-1].message).split()[-1]) <= 700
    assert caught[0].filename == __file__


def test_a_state_saved_after_shrinking_resumes():
    sizes = [1, 2] * 400
    scheduler, resumed = InflightScheduler(sizes, 2000), InflightScheduler(sizes, 2000)
    results = [next(halving(sizes, 700)(scheduler))]
    resumed.load_state_dict(scheduler.state_dict())
    check_results(results + list(halving(sizes, 700)(resumed)), sizes)


def test_an_item_that_fails_alone_raises_and_stays_in_flight():
    sizes = [2, 3, 30, 1]
    scheduler = InflightScheduler(sizes, 100)
    with pytest.raises(torch.OutOfMemoryError, match="in step of item 2;"):
        list(halving(sizes, 10)(scheduler))
    assert scheduler.active.tolist() == [2]


@pytest.mark.parametrize(("error", "mode"), [(torch.OutOfMemoryError, "raise"), (RuntimeError, "shrink")])
def test_only_memory_errors_shrink_and_only_when_asked(error, mode):
    def step(batch):
        raise error

    scheduler = InflightScheduler([1, 1], 2)
    with pytest.raises(error):
        list(run_inflight(scheduler, lambda _: {"x": torch.ones(1)}, step, on_out_of_memory=mode))
    assert len(scheduler.active) == 2


@pytest.mark.slow
@pytest.mark.linux  # It limits the address space.
@pytest.mark.parametrize(
    "allocate", ["torch.empty(rows << 20, dtype=torch.uint8)", "np.empty(rows << 20, 'B')"]
)
def test_real_allocation_failures_under_a_memory_limit(allocate):
    script = f"""
import resource, numpy as np, torch, trajops
torch.set_num_threads(1)
def run(rows):
    {allocate}
def step(batch):
    run(len(batch["x"]))
    return batch["left"].sub_(1) == 0
def load(item):
    return {{"x": torch.ones(50), "left": torch.tensor([1 + item % 3])}}
scheduler = trajops.InflightScheduler([50] * 100, 4000)
scheduler.admit()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20),) * 2)
print(trajops.find_budget(run, start=16, maximum=10**5, margin=1))
print(*sorted(item for item, _ in trajops.run_inflight(scheduler, load, step, on_out_of_memory="shrink")))
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    budget, *items = map(int, child.stdout.split())
    assert 430 <= budget <= 520
    assert items == list(range(100))
    assert "out of memory with 80 items in flight" in child.stderr


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to allocate 1024 bytes on device 'cuda:0'"),
        RuntimeError("Invalid buffer size: 14.40 GB"),
        RuntimeError(
            "run_func_( container_handle_, ...) API call failed at model_container_runner.cpp, line 145"
        ),
        RuntimeError("aoti_torch_empty_strided(3, &buf80_handle) API call failed at main.cpp, line 3311"),
        KeyError("my own allocator"),
    ],
    ids=["warp", "mps", "aoti runner", "aoti wrapper", "own"],
)
def test_other_allocators_failures(error):
    def run(budget):
        if budget > 1000:
            raise error

    own = {"is_out_of_memory": lambda error: isinstance(error, KeyError)}
    assert find_budget(run, start=100, maximum=10_000, **own) == 893
    results = run_inflight(
        InflightScheduler([600] * 3, 2000),
        lambda _: {"x": 0},
        lambda batch: run(600 * len(batch.ids)) or [True],
        on_out_of_memory="shrink",
        **own,
    )
    with pytest.warns(UserWarning, match="out of memory"):
        assert len(list(results)) == 3
