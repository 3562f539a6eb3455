"""What trainers rely on: one length, a late rank, and a place that `set_epoch` keeps."""

import pickle
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.batching import workloads
from tests.batching.strategies import problems
from tests.batching.test_sampler import epoch_of, ranks
from tests.oracles.batching import check_batches
from trajops import BudgetBatchSampler
from trajops.batching.pack import generator_for, pack

pytestmark = pytest.mark.filterwarnings("error", "ignore:item .* left out")
SIZES = np.random.default_rng(0).integers(1, 40, (200, 2)).tolist()  # They pack into 44 or 45 batches.


def sampler_of(**options):
    return BudgetBatchSampler(SIZES, [100, 100], **options)


@pytest.mark.parametrize("tries", [1, 4])
@pytest.mark.parametrize("world_size", [1, 2])
def test_every_epoch_has_all_items_in_equally_many_batches(tries, world_size, monkeypatch):
    monkeypatch.setattr("trajops.batching.plans._TRIES", tries)  # With one, some epochs fall back.
    samplers = ranks(world_size, SIZES, [100, 100], seed=1)
    steps, orders = len(samplers[0]), set()
    for epoch in range(20):
        shares = epoch_of(samplers, epoch)
        check_batches([batch for share in shares for batch in share], SIZES, [100, 100])
        assert len(shares[0]) == steps
        orders.add(repr(shares))
    assert len(orders) == 20


@given(problems(), st.integers(1, 4), st.booleans())
def test_the_length_holds_when_the_last_step_is_dropped(problem, world_size, padded):
    samplers = ranks(world_size, **problem, drop_last=True, padded=padded)
    assert len({len(epoch_of(samplers, epoch)[0]) for epoch in range(8)}) == 1


@pytest.mark.parametrize("name", ["wikipedia_512", "squad_384", "lognormal", "padded"])
def test_one_length_costs_a_large_set_under_one_per_cent(name, request):
    if name == "lognormal":
        sampler = BudgetBatchSampler(workloads.lognormal(100_000)[0], [4096, 160_000], max_items=96)
    elif name == "padded":
        sampler = BudgetBatchSampler(workloads.utterances(100_000), 200.0, padded=True)
    else:
        sizes = workloads.lengths(request.getfixturevalue("data"), name, 100_000)
        sampler = BudgetBatchSampler(sizes, int(name[-3:]))
    for epoch in range(1, 4):
        unconstrained = pack(sampler._schedule.items, generator_for(0, epoch))
        assert len(epoch_of([sampler], epoch)[0]) == len(sampler) <= 1.01 * len(unconstrained)


@pytest.mark.parametrize(
    ("world_size", "batch", "plan", "rest"),
    [
        (1, 42, "d09b3b8526a08b21", [[126, 182, 44, 45, 69], [145, 130, 192, 11, 100]]),
        (3, 13, "418f40765227fac8", [[56, 82, 34, 158, 2], [83, 8, 170, 43, 36]]),
    ],
)
def test_a_state_from_version_0_1_0_continues_with_its_own_batches(world_size, batch, plan, rest):
    built_for = {"sizes": "a3c593b16a40acc2", "budget": [100, 100], "max_items": None, "dropped": 0}
    built_for |= {"shuffle": True, "drop_last": False, "seed": 0, "world_size": world_size}
    state = {"kind": "BudgetBatchSampler", "version": 1, "built_for": built_for}
    state |= {"epoch": 1, "batch": batch, "plan": plan}
    sampler, again = (sampler_of(rank=0, world_size=world_size) for _ in range(2))
    sampler.load_state_dict(state)
    assert sampler.state_dict() == state
    again.load_state_dict(sampler.state_dict())
    again.set_epoch(1)
    assert list(sampler) == list(again) == rest
    assert len(epoch_of([sampler], 2)[0]) == 45 // world_size


def stopped_after(batches, epoch=2):
    sampler = sampler_of()
    whole = epoch_of([sampler], epoch)[0]
    list(islice(sampler, batches))
    resumed = sampler_of()
    resumed.load_state_dict(sampler.state_dict())
    return resumed, whole


def test_set_epoch_keeps_a_loaded_place_unless_it_is_given_a_start():
    sampler, whole = stopped_after(10)
    sampler.set_epoch(2)
    assert list(sampler) == whole[10:]
    sampler.set_epoch(2)
    assert list(sampler) == whole
    sampler, _ = stopped_after(10)
    sampler.set_epoch(2, start=0)
    assert list(sampler) == whole


def test_a_pass_that_was_made_first_follows_set_epoch():
    sampler = sampler_of()
    batches = iter(sampler)
    sampler.sampler.set_epoch(3)
    assert list(batches) == epoch_of([sampler_of()], 3)[0]


def test_without_set_epoch_each_whole_pass_moves_on():
    sampler, expected = sampler_of(), [epoch_of([sampler_of()], epoch)[0] for epoch in range(3)]
    list(islice(sampler, 5))
    assert [list(sampler), list(sampler)] == expected[:2]
    resumed = sampler_of()
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == expected[2]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_read_ahead_keep_their_epoch_and_give_no_state():
    sampler, late, whole = sampler_of(), sampler_of(), list(sampler_of())
    batches, begun = (
        iter(DataLoader(range(200), batch_sampler=each, num_workers=1)) for each in (sampler, late)
    )
    sampler.sampler.set_epoch(0)
    for refused in sampler.state_dict, lambda: late.sampler.set_epoch(1):
        with pytest.raises(ValueError, match="BudgetLoader"):
            refused()
    del begun
    assert [batch.tolist() for batch in batches] == whole
    sampler.set_epoch(1)
    assert sampler.state_dict()["epoch"] == 1


def test_a_trainer_may_not_discard_a_position():
    with pytest.raises(ValueError, match=r"counts from epoch 0.*BudgetLoader"):
        stopped_after(10)[0].sampler.set_epoch(0)
    sampler = sampler_of()
    sampler.set_epoch(0, start=3)
    sampler.set_epoch(0)  # Accelerate calls both.
    with pytest.raises(ValueError, match=r"counts from epoch 0.*BudgetLoader"):
        sampler.sampler.set_epoch(0)


def test_the_trainers_hook_can_be_pickled_and_replaced():
    sampler = sampler_of()
    sampler.sampler.set_epoch(1)
    twin = pickle.loads(pickle.dumps(sampler))
    twin.sampler.set_epoch(2)
    assert (sampler.epoch, twin.epoch) == (1, 2)
    sampler.sampler = sampler
    assert sampler.sampler is sampler


def test_a_trainer_that_has_read_a_short_length_is_refused():
    sampler, _ = stopped_after(10)
    assert len(sampler) == 35
    with pytest.raises(ValueError, match="BudgetLoader"):
        sampler.sampler.set_epoch(2)


def test_the_rank_comes_from_a_process_group_that_starts_later(monkeypatch):
    early, stale, alone = [sampler_of(), sampler_of()], stopped_after(3)[0], sampler_of(rank=0, world_size=1)
    monkeypatch.setattr("trajops.batching.schedule.Schedule.check_ranks_agree", lambda *_: None)
    early[0].set_epoch(4)
    assert len(early[0]) == 45
    for rank, sampler in enumerate(early):
        monkeypatch.setattr("trajops.batching.schedule.process_group_place", lambda rank=rank: (rank, 2))
        sampler.set_epoch(4)
        assert list(sampler) == epoch_of([sampler_of()], 4)[0]
    check_batches([*early[0], *early[1]], SIZES, [100, 100])
    assert len(alone) == 45
    with pytest.raises(ValueError, match="saved for world_size = 1, but the process group now has 2"):
        iter(stale)
