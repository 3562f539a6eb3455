"""`run_inflight` with items that fail or never finish, and runs that are killed."""

from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.batching.test_run import Job
from tests.batching.test_sampler import through_a_file
from trajops import InflightScheduler, run_inflight


class Killed(BaseException):
    pass


class Screening(Job):
    """`faults[item]` is the step at which it raises, after it has changed the batch; 0 is its `load`."""

    def __init__(self, sizes, durations, faults=None, max_steps=None):
        super().__init__(sizes, durations)
        self.faults, self.max_steps = faults or {}, max_steps
        self.calls, self.steps, self.failed, self.results = 0, Counter(), [], []
        self.before_step = lambda: None

    def load(self, item):
        if self.faults.get(item) == 0:
            raise KeyError(item)
        return super().load(item)

    def step(self, batch):
        self.before_step()
        self.calls += 1
        finished = super().step(batch)
        for item, left in zip(batch.ids.tolist(), batch["left"].tolist(), strict=True):
            if self.faults.get(item) == self.durations[item] - left:
                raise KeyError(item)
        self.steps.update(batch.ids.tolist())
        return finished

    def run(self, budget, state=None, **options):
        run = run_inflight(
            InflightScheduler(self.sizes, budget, **options),
            self.load,
            self.step,
            max_steps=self.max_steps,
            on_failure=lambda item, error: self.failed.append((item, repr(error).partition("(")[0])),
        )
        if state is not None:
            run.load_state_dict(through_a_file(state))
        return run

    def check_all(self):
        """Each item was yielded or reported once, and took the steps that it would have alone."""
        failed, steps = [], {}
        for item, duration in enumerate(self.durations):
            steps[item] = min(duration, self.max_steps or duration)
            if self.faults.get(item, duration + 1) <= steps[item]:
                failed.append((item, "KeyError"))
                steps[item] = max(self.faults[item] - 1, 0)
            elif steps[item] < duration:
                failed.append((item, "TimeoutError"))
        assert (sorted(self.failed), self.steps) == (failed, Counter(steps))
        assert sorted([item for item, _ in self.results + self.failed]) == list(range(len(self.sizes)))
        for item, state in self.results:
            assert state["rows"][:, 0].tolist() == [
                row + item * self.durations[item] for row in range(self.sizes[item])
            ]


@st.composite
def screenings(draw):
    items = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 5)), max_size=16))
    faults = draw(st.dictionaries(st.integers(0, 15), st.integers(0, 3), max_size=5))
    return Screening(
        *([item[k] for item in items] for k in (0, 1)), faults, draw(st.none() | st.integers(1, 5))
    )


@given(screenings(), st.integers(4, 20))
def test_bad_items_are_reported_and_the_others_finish_as_they_would_alone(job, budget):
    job.results += job.run(budget)
    job.check_all()


def advance(job, run, results, steps):
    """Until so many results or steps. Returns the state at that point, as from a run that is then killed."""
    saved, calls = [], job.calls

    def kill():
        if job.calls == calls + steps:
            saved.append(run.state_dict())
            raise Killed

    job.before_step = kill
    try:
        for count, result in enumerate(run, 1):
            job.results.append(result)
            if count == results:
                break
    except Killed:
        return saved[0]
    finally:
        job.before_step = lambda: None
    return run.state_dict()


STOPS = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5), st.integers(4, 20)), max_size=4)


@given(screenings(), STOPS)
def test_a_killed_run_repeats_no_step(job, stops):
    job.faults = dict.fromkeys(job.faults, 0)  # A kill during the search for a bad item may repeat one.
    state = None
    for results, steps, budget in stops:
        state = advance(job, job.run(budget, state), results, steps)
    job.results += job.run(9, state)
    job.check_all()


@given(screenings(), STOPS, st.booleans())
def test_ranks_that_share_a_queue_repeat_no_step(job, stops, as_list):
    job.faults, states = dict.fromkeys(job.faults, 0), [None, None]
    for results, steps, budget in [*stops, (None, 10**6, 9)]:
        store = dist.HashStore()
        given_states = [states if as_list and states[0] else state for state in states]
        runs = [job.run(budget, state, store=store, world_size=2) for state in given_states]
        for run in runs if states[0] is None else ():
            run.load_state_dict([])  # Or the first rank would wait for the second, in this one thread.
        states = [advance(job, run, results, steps) for run in runs]
        if not as_list:
            assert not set(states[0]["ids"]) & set(states[1]["ids"])
    job.check_all()


def test_one_bad_item_among_256_takes_16_more_steps():
    jobs = Screening([1] * 256, [3] * 256), Screening([1] * 256, [3] * 256, {77: 1})
    for job in jobs:
        job.results += job.run(256)
        job.check_all()
    assert [job.calls for job in jobs] == [3, 3 + 16]


def test_without_on_failure_a_late_item_raises():
    job = Job([1, 1], [2, 9])
    run = run_inflight(InflightScheduler(job.sizes, 2), job.load, job.step, max_steps=4)
    assert next(run)[0] == 0
    with pytest.raises(TimeoutError, match="item 1 has not finished after max_steps = 4"):
        next(run)
    assert run.state_dict()["steps"] == [4]


@pytest.mark.parametrize("error", [MemoryError, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("on_failure", [None, print])
def test_an_error_of_no_single_item_is_raised_and_the_state_after_it_is_right(error, on_failure):
    job, calls = Job([1, 2, 1], [3, 4, 5]), []

    def step(batch):
        calls.append(None)
        if len(calls) == 2:
            batch["left"].sub_(1)
            raise error
        return job.step(batch)

    run = run_inflight(InflightScheduler(job.sizes, 9), job.load, step, on_failure=on_failure)
    with pytest.raises(error):
        list(run)
    resumed = run_inflight(InflightScheduler(job.sizes, 9), job.load, job.step)
    resumed.load_state_dict(run.state_dict())
    job.check(list(resumed))


def test_a_state_of_version_1_continues():
    job = Screening([3, 1, 2, 2, 1, 3], [2, 2, 4, 3, 1, 2])
    results = list(
        job.run(6, torch.load(Path(__file__).parents[1] / "fixtures/run_inflight_v1.pt", weights_only=True))
    )
    assert [(item, float(state["rows"][0, 0])) for item, state in results[:1]] == [(1, 2)]
    assert (len(results), job.steps) == (5, Counter({2: 2, 3: 3, 4: 1, 5: 2}))


def test_a_refused_state_changes_nothing():
    job = Screening([1, 1], [1, 2])
    run, other = job.run(2), job.run(2)
    next(other)
    state = other.state_dict()
    with pytest.raises(RuntimeError, match="before the run's first item"):
        other.load_state_dict(state)
    for damage in {"rows": {}}, {"ids": [7]}, {"steps": []}, {"kind": "InflightScheduler"}:
        with pytest.raises(ValueError, match="state must"):
            run.load_state_dict(state | damage)
    assert [item for item, _ in run] == [0, 1]
