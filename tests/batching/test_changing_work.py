"""Items that arrive while a job runs, and fields that change their size."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.batching.strategies import problems
from tests.oracles.batching import Ledger
from trajops import InflightScheduler, run_inflight

pytestmark = pytest.mark.filterwarnings("ignore:item .* left out")


@given(problems(), st.randoms(use_true_random=False))
def test_added_items_keep_every_rule(backend, problem, random):
    sizes, known, ledger = problem["sizes"], 0, Ledger(**problem)
    scheduler, expected = InflightScheduler(**problem | {"sizes": []}), list(ledger.waiting)
    while known < len(sizes) or not scheduler.done:
        more = sizes[known : known + random.randint(int(scheduler.done), 5)]
        assert scheduler.add(more).tolist() == list(range(known, known + len(more)))
        known += len(more)
        ledger.admit(scheduler.admit().tolist())
        assert [item for item in ledger.could_admit() if item < known] == []
        leaving = random.sample(ledger.active, min(2, len(ledger.active)))
        scheduler.release(leaving)
        ledger.release(leaving)
        scheduler = copy.deepcopy(scheduler) if random.random() < 0.1 else scheduler
    assert scheduler.finished.tolist() == expected
    assert sorted(scheduler.dropped.tolist() + expected) == list(range(len(sizes)))


def test_a_state_fits_the_same_items_however_they_came():
    scheduler = InflightScheduler([3, 4], 10)
    scheduler.add([5, 6])
    scheduler.release(scheduler.admit())
    whole = InflightScheduler([3, 4, 5, 6], 20)
    whole.load_state_dict(scheduler.state_dict())
    assert whole.admit().tolist() == [2, 3]
    with pytest.raises(ValueError, match="saved for sizes"):
        InflightScheduler([3, 4], 10).load_state_dict(scheduler.state_dict())


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ([1, 11], ValueError, "item 3 of sizes, 11, exceeds the budget 10"),
        ([1, -1], ValueError, "got -1 for item 3"),
        ([[1, 1]], ValueError, r"sizes must be \[N, 1\]"),
        ([1.5], TypeError, "give it a float budget"),
    ],
)
def test_a_refused_addition_changes_nothing(sizes, error, message):
    scheduler = InflightScheduler([3, 4], 10)
    with pytest.raises(error, match=message):
        scheduler.add(sizes)
    assert scheduler.add([1]).tolist() == [2]
    assert scheduler.admit().tolist() == [0, 1, 2]


def test_floats_join_an_empty_scheduler():
    scheduler = InflightScheduler([], 4.0)
    scheduler.add([1.5, 3])
    scheduler.add([2])
    assert scheduler.admit().tolist() == [0, 2]


def test_a_shared_queue_refuses_additions():
    with pytest.raises(ValueError, match="add needs a scheduler without a store"):
        InflightScheduler([1], 2, store=dist.HashStore(), world_size=1).add([1])


def test_items_added_in_a_step_or_in_the_loop_join_at_once():
    scheduler, seen = InflightScheduler([1], 5), []

    def step(batch):
        seen.append(batch.ids.tolist())
        if len(seen) == 1:
            scheduler.add([1])
        return batch["left"].sub_(1) == 0

    for item, _ in run_inflight(scheduler, lambda item: {"left": torch.tensor([[3, 1, 3][item]])}, step):
        if item == 1:
            scheduler.add([1])
    assert seen == [[0], [0, 1], [0, 2], [2], [2]]


def test_replaced_rows_stay_with_their_items():
    def load(item):
        return {"rows": torch.full([1, 2], item), "steps": torch.tensor([0])}

    def step(batch):
        assert torch.equal(batch["rows"][:, 0], batch.ids[batch.episodes("rows").segment_ids])
        batch["steps"] += 1
        lengths = (batch.ids + batch["steps"]) % 4
        batch.replace("rows", batch.ids.repeat_interleave(lengths)[:, None].repeat(1, 2), lengths)
        assert torch.equal(batch.episodes("rows").lengths, lengths)
        return batch["steps"] > batch.ids % 3

    results = dict(run_inflight(InflightScheduler([3] * 12, 12), load, step))
    expected = {item: [[item] * 2] * ((item + item % 3 + 1) % 4) for item in range(12)}
    assert {item: state["rows"].tolist() for item, state in results.items()} == expected


@pytest.mark.parametrize(
    ("field", "value", "lengths", "message"),
    [
        ("y", torch.ones(2), [1, 1], "cannot add the field 'y'"),
        ("x", torch.ones(2), [2], "one entry for each of 2 items"),
        ("x", torch.ones(2), [3, -1], "at least 0"),
        ("x", torch.ones(2), [1, 2], r"value for 'x' must be torch.float32 of shape \[3\]"),
        ("x", torch.ones(2).long(), [1, 1], "must be torch.float32"),
    ],
)
def test_a_refused_replacement_changes_nothing(field, value, lengths, message):
    def step(batch):
        with pytest.raises(ValueError, match=message):
            batch.replace(field, value, lengths)
        return [True, True]

    results = run_inflight(InflightScheduler([2, 2], 4), lambda _: {"x": torch.zeros(2)}, step)
    assert [state["x"].tolist() for _, state in results] == [[0, 0]] * 2
