import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trajops import InflightScheduler, run_inflight


class Job:
    """Item i has `sizes[i]` rows, which each grow by i in each of its `durations[i]` steps."""

    def __init__(self, sizes, durations):
        self.sizes, self.durations = sizes, durations

    def load(self, item):
        rows = torch.arange(self.sizes[item], dtype=torch.float64)
        return {"rows": rows[:, None].repeat(1, 2), "left": torch.tensor([self.durations[item]])}

    def step(self, batch):
        assert batch.episodes("rows").lengths.tolist() == [self.sizes[item] for item in batch.ids]
        batch["rows"] = batch["rows"] + batch.ids[batch.episodes("rows").segment_ids, None]
        batch["left"].sub_(1)
        return batch["left"] == 0

    def check(self, results):
        assert sorted(item for item, _ in results) == list(range(len(self.sizes)))
        for item, state in results:
            assert state["left"].tolist() == [0]
            assert state["rows"].tolist() == [
                [row + item * self.durations[item]] * 2 for row in range(self.sizes[item])
            ]


def usual_job():
    job = Job([3, 1, 2, 2, 1, 3], [2, 2, 1, 3, 1, 2])
    return job, InflightScheduler(job.sizes, 6)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4)), max_size=20), st.integers(5, 15))
def test_each_item_gets_the_result_that_it_would_alone(backend, items, budget):
    job = Job([size for size, _ in items], [duration for _, duration in items])
    scheduler = InflightScheduler(job.sizes, budget)
    job.check(list(run_inflight(scheduler, job.load, job.step)))
    assert scheduler.done


def test_ids_and_states_stay_with_their_items_through_two_slots():
    job = Job([1, 2, 3], [1, 4, 2])
    results = list(run_inflight(InflightScheduler(job.sizes, 10, max_items=2), job.load, job.step))
    assert [item for item, _ in results] == [0, 2, 1]
    job.check(results)


@pytest.mark.parametrize("stop", range(1, 7))
def test_a_checkpoint_in_the_loop_neither_loses_nor_repeats_an_item(stop):
    job, scheduler = usual_job()
    results = []
    for result in run_inflight(scheduler, job.load, job.step):
        results.append(result)
        if len(results) == stop:
            break
    resumed = usual_job()[1]
    resumed.load_state_dict(scheduler.state_dict())
    for continued in (resumed, scheduler):
        job.check(results + list(run_inflight(continued, job.load, job.step)))


@pytest.mark.parametrize(("failing", "names"), [("load", "load of item 3"), ("step", r"step of items .*3")])
def test_an_error_names_the_items_and_the_run_resumes(failing, names):
    job, scheduler = usual_job()

    def fail_on_item_3(given):
        if 3 in (given.ids.tolist() if failing == "step" else [given]):
            raise torch.OutOfMemoryError("too large")
        return getattr(job, failing)(given)

    results = []
    with pytest.raises(torch.OutOfMemoryError, match=names):
        results.extend(
            run_inflight(scheduler, **{"load": job.load, "step": job.step, failing: fail_on_item_3})
        )
    resumed = usual_job()[1]
    resumed.load_state_dict(scheduler.state_dict())
    job.check(results + list(run_inflight(resumed, job.load, job.step)))


def test_states_share_no_memory_with_what_load_gave_or_with_the_batch():
    first = {"left": torch.tensor([1])}
    results = list(
        run_inflight(InflightScheduler([1] * 3, 2), lambda _: first, lambda batch: batch["left"].sub_(1) == 0)
    )
    assert first["left"].tolist() == [1]
    assert [state["left"].untyped_storage().nbytes() for _, state in results] == [8] * 3


def test_the_state_stays_on_its_device_and_is_copied_once_for_each_change(monkeypatch):
    joins, seen = [], []
    monkeypatch.setattr(torch, "cat", lambda parts, real=torch.cat: joins.append(1) or real(parts))

    def step(batch):
        seen.append(batch["x"])
        assert batch.ids.is_meta
        return [len(seen) % 2 == 0] + [False] * (len(batch.ids) - 1)

    results = run_inflight(
        InflightScheduler([1] * 3, 2), lambda _: {"x": torch.empty(4, device="meta")}, step
    )
    assert [state["x"].is_meta for _, state in results] == [True] * 3
    assert (len(seen), len(joins)) == (6, 3)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (None, TypeError, "load must return a dict"),
        ({"x": [1.0]}, TypeError, "field 'x' must be a tensor"),
        ({"x": torch.tensor(1.0)}, ValueError, r"make it \[1\]"),
        ({"y": torch.ones(1)}, ValueError, r"the fields \['x'\] for every item"),
        ({"x": torch.ones(1, 2)}, ValueError, r"rows of shape \[\].*edge_index\.T"),
        ({"x": torch.ones(1).double()}, ValueError, "must be torch.float32"),
        ({"x": torch.ones(1, device="meta")}, ValueError, "on cpu"),
    ],
)
def test_a_state_unlike_the_others_is_refused(second, error, message):
    with pytest.raises(error, match=f"(?s){message}.*load of item 1"):
        list(run_inflight(InflightScheduler([1, 1], 2), [{"x": torch.ones(1)}, second].__getitem__, print))


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda batch: None, TypeError, "step's result"),
        (lambda batch: True, ValueError, "one flag for each of 2 items"),
        (lambda batch: torch.ones(2, 1), ValueError, "one flag for each of 2 items"),
        (lambda batch: torch.tensor([0.3, 2]), ValueError, "flags of the items that have finished"),
        (lambda batch: batch["y"], KeyError, "no field 'y'"),
        (lambda batch: batch.episodes("y"), KeyError, "no field 'y'"),
        (lambda batch: batch.__setitem__("y", batch["x"]), ValueError, "cannot add the field 'y'"),
        (lambda batch: batch.__setitem__("x", torch.ones(3)), ValueError, r"must stay .* shape \[2\]"),
        (lambda batch: batch.__setitem__("x", batch["x"].half()), ValueError, "must stay torch.float32"),
        (lambda batch: batch["x"].resize_(5)[:2], ValueError, r"must stay .* shape \[2\]"),
    ],
)
def test_a_step_that_breaks_the_rules_is_refused(step, error, message):
    scheduler = InflightScheduler([1, 1], 2)
    with pytest.raises(error, match=f"(?s){message}.*step of items 0, 1"):
        list(run_inflight(scheduler, lambda _: {"x": torch.ones(1)}, step))
    assert scheduler.active.tolist() == [0, 1]


def test_load_may_return_arrays_and_numbers():
    state = {"x": np.ones((2, 3)), "energy": 0.5, "count": np.int32(3), "flag": True}
    [(_, found)] = run_inflight(InflightScheduler([1], 1), lambda _: state, lambda _: [True])
    expected = {"x": torch.ones(2, 3).double()} | {
        k: torch.tensor([v]) for k, v in [("energy", 0.5), ("count", 3), ("flag", True)]
    }
    torch.testing.assert_close(found, expected)


def test_bad_arguments_are_refused_before_the_first_item_is_asked_for():
    with pytest.raises(TypeError, match="scheduler must be an InflightScheduler"):
        run_inflight([1], print, print)
    with pytest.raises(TypeError, match="load must be a function"):
        run_inflight(InflightScheduler([1], 1), {}, print)


def test_the_progress_bar_counts_what_is_left(capsys):
    job, scheduler = usual_job()
    next(run_inflight(scheduler, job.load, job.step))
    assert len(list(run_inflight(scheduler, job.load, job.step, progress=True))) == 5
    assert "5/5" in capsys.readouterr().err
