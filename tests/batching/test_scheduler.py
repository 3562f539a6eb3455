import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tests.batching import workloads
from tests.batching.strategies import problems
from tests.oracles.batching import Ledger
from trajops import InflightScheduler, use_backend

pytestmark = pytest.mark.filterwarnings("ignore:item .* left out")


@pytest.mark.parametrize("max_items", [None, 3])
@pytest.mark.parametrize("budget", [[30], [30, 45], [30, 45, 20]])
def test_every_item_is_served_once_and_no_room_is_left(backend, budget, max_items):
    rng = random.Random(0)
    sizes = [[rng.randint(0, 20) for _ in budget] for _ in range(150)]
    scheduler = InflightScheduler(sizes, budget, max_items=max_items)
    ledger = Ledger(sizes, budget, max_items)
    while not ledger.done():
        assert not scheduler.done
        ledger.admit(scheduler.admit().tolist())
        assert ledger.could_admit() == []
        assert scheduler.active.tolist() == ledger.active
        assert scheduler.occupancy.tolist() == pytest.approx(ledger.occupancy())
        finished = rng.sample(ledger.active, rng.randint(1, len(ledger.active)))
        scheduler.release(finished)
        ledger.release(finished)
        if rng.random() < 0.1:
            state = scheduler.state_dict()
            scheduler = InflightScheduler(sizes, budget, max_items=max_items)
            scheduler.load_state_dict(state)
            ledger.restart()
    assert scheduler.done


class Machine(RuleBasedStateMachine):
    @initialize(problem=problems(most=25), copies=st.sampled_from([1, 15]), shuffle=st.booleans())
    def build(self, problem, copies, shuffle):
        problem = problem | {"sizes": problem["sizes"] * copies}
        self.fresh = lambda: InflightScheduler(**problem, shuffle=shuffle)
        self.scheduler, self.ledger = self.fresh(), Ledger(**problem)
        self.save()

    @rule(share=st.none() | st.integers(0, 4), max_items=st.none() | st.integers(0, 3))
    def admit(self, share, max_items):
        limit = None if share is None else [whole * share // 4 for whole in self.ledger.budget]
        self.ledger.admit(self.scheduler.admit(limit, max_items).tolist(), limit, max_items)

    @rule(rng=st.randoms(use_true_random=True))
    def release(self, rng):
        ids = rng.sample(self.ledger.active, rng.randint(0, len(self.ledger.active)))
        self.scheduler.release(ids)
        self.ledger.release(ids)

    @rule()
    def save(self):
        self.saved = self.scheduler.state_dict(), copy.deepcopy(self.ledger)

    @rule(anew=st.booleans())
    def load(self, anew):
        self.scheduler = self.fresh() if anew else self.scheduler
        self.scheduler.load_state_dict(self.saved[0])
        self.ledger = copy.deepcopy(self.saved[1])
        self.ledger.restart()

    @invariant()
    def agrees_with_the_ledger(self):
        assert self.scheduler.active.tolist() == self.ledger.active
        assert self.scheduler.finished.tolist() == sorted(self.ledger.finished)
        assert self.scheduler.occupancy.tolist() == pytest.approx(self.ledger.occupancy())
        assert self.scheduler.done == self.ledger.done()

    def teardown(self):
        """Whatever came before, all that is left gets served."""
        while hasattr(self, "ledger") and not self.ledger.done():
            self.ledger.admit(self.scheduler.admit().tolist())
            assert self.ledger.active
            self.scheduler.release(self.ledger.active)
            self.ledger.release(list(self.ledger.active))


@pytest.mark.contract
def test_any_mix_of_calls_keeps_the_rules(backend):
    examples = 60 if backend == "numba" else 12
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=25))


def served_in_turn(scheduler):
    """The order of admission, if the item longest in flight always finishes next."""
    order = scheduler.admit().tolist()
    while not scheduler.done:
        scheduler.release(scheduler.active[0])
        order += scheduler.admit().tolist()
    return order


def test_a_larger_item_follows_small_ones_under_max_items():
    assert served_in_turn(InflightScheduler([1, 1, 5], 10, max_items=2)) == [0, 1, 2]


def test_an_oversize_item_is_dropped_or_alone():
    assert served_in_turn(InflightScheduler([9, 1, 1, 1], 2, oversize="drop")) == [1, 2, 3]
    scheduler = InflightScheduler([9, 0, 1], 2, oversize="alone")
    assert (scheduler.admit().tolist(), scheduler.occupancy.tolist()) == ([0], [1])


@pytest.mark.parametrize("awkward", [[10], [11], [10, 10], [1, 10], [0, 0]])
def test_no_item_starves_in_a_stream_of_better_fits(awkward):
    usual = [1] * len(awkward)
    sizes = [usual] * 5 + [awkward] + [usual] * 3000
    assert served_in_turn(InflightScheduler(sizes, 10, oversize="alone")).index(5) < 1100


def test_no_item_starves_under_a_limit_that_follows_the_free_budget():
    scheduler = InflightScheduler([1] * 5 + [10] + [1] * 3000, 10)
    for _ in range(1100):
        scheduler.admit(limit=10 - len(scheduler.active))
        scheduler.release(scheduler.active[:1])
    assert 5 in scheduler.finished


@pytest.mark.parametrize(("resources", "max_items", "floor"), [(1, None, 0.97), (2, workloads.GRAPHS, 0.95)])
def test_occupancy_of_a_whole_run(resources, max_items, floor):
    sizes, durations = workloads.lognormal(10_000)
    budget = [workloads.ATOMS, workloads.EDGES][:resources]
    scheduler = InflightScheduler(sizes[:, :resources], budget, max_items=max_items)
    steps = workloads.steps_taken(workloads.refill_from(scheduler), durations)
    assert len(scheduler.finished) == 10_000
    assert sizes[:, 0] @ durations / (steps * workloads.ATOMS) >= floor


def test_the_backends_make_the_same_choices():
    pytest.importorskip("numba")
    orders = []
    for name in ("torch", "numba"):
        with use_backend(name):
            orders.append(served_in_turn(InflightScheduler(workloads.lognormal(600)[0], [1000, 60_000])))
    assert orders[0] == orders[1]


def test_shuffle_depends_on_the_seed_alone():
    before = torch.get_rng_state()
    first, again, other = (
        served_in_turn(InflightScheduler([1] * 50, 3, shuffle=True, seed=s)) for s in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), before)


def test_a_state_saved_with_nothing_in_flight_continues_as_the_original():
    sizes = workloads.lognormal(3000)[0]
    scheduler, resumed = (InflightScheduler(sizes, [1000, 60_000], shuffle=True) for _ in range(2))
    for _ in range(70):
        scheduler.release(scheduler.admit())
    resumed.load_state_dict(scheduler.state_dict())
    assert served_in_turn(resumed) == served_in_turn(scheduler)


def test_a_resume_may_have_a_smaller_budget_and_many_in_flight():
    scheduler, resumed = InflightScheduler([1] * 2000, 700), InflightScheduler([1] * 2000, 7)
    scheduler.release(scheduler.admit()[:100])
    resumed.load_state_dict(scheduler.state_dict())
    assert sorted(order := served_in_turn(resumed)) == list(range(100, 2000))
    assert order[:600] == list(range(100, 700))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda scheduler: scheduler.release([0, 2]), ValueError, "got item 2, which is not"),
        (lambda scheduler: scheduler.release(-1), ValueError, "got item -1, which is not"),
        (lambda scheduler: scheduler.release([1, 0, 0]), ValueError, "item 0 more than once"),
        (lambda scheduler: scheduler.release([True]), TypeError, "ids must hold integers"),
        (lambda scheduler: scheduler.release(np.zeros((1, 1), int)), ValueError, "ids must be one id"),
        (lambda scheduler: scheduler.admit(-1), ValueError, "limit must be from 0"),
        (lambda scheduler: scheduler.admit([1, 1]), ValueError, "limit must be one number"),
        (lambda scheduler: scheduler.admit(max_items=-1), ValueError, "max_items must be at least 0"),
        (lambda scheduler: scheduler.load_state_dict(None), TypeError, "state must be the dict"),
        (
            lambda scheduler: scheduler.load_state_dict(InflightScheduler([1], 2).state_dict()),
            ValueError,
            "sizes",
        ),
    ],
)
def test_a_bad_call_changes_nothing(call, error, message):
    scheduler = InflightScheduler([1, 1, 1], 2)
    scheduler.admit()
    with pytest.raises(error, match=message):
        call(scheduler)
    assert (scheduler.active.tolist(), scheduler.occupancy.tolist()) == ([0, 1], [1])


@pytest.mark.parametrize(
    "damage",
    [
        {"finished": torch.zeros(0, dtype=torch.uint8)},
        {"finished": torch.tensor([255], dtype=torch.uint8)},
        {"upcoming": torch.tensor([0, 1, 3])},
        {"upcoming": torch.tensor([0, 1, 1])},
        {"upcoming": [0, 1, 2]},
        {"ages": torch.tensor([1, 2, 3])},
        {"ages": torch.tensor([3, 2])},
    ],
)
def test_a_damaged_state_is_refused(damage):
    scheduler = InflightScheduler([1, 1, 1], 2)
    scheduler.admit()
    with pytest.raises(ValueError, match=r"state\['(finished|upcoming|ages)'\] must"):
        scheduler.load_state_dict(scheduler.state_dict() | damage)
    assert scheduler.active.tolist() == [0, 1]
