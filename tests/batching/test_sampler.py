import io
from itertools import combinations, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.batching import workloads
from tests.batching.strategies import problems
from tests.oracles.batching import Ledger, check_batches
from trajops import BudgetBatchSampler
from trajops.batching.pack import pack

pytestmark = pytest.mark.filterwarnings(
    "ignore:item .* left out", "ignore:.*(worker processes|fork|set_vital)"
)
SIZES = np.random.default_rng(0).integers(1, 40, 300).tolist()


def ranks(world_size, *arguments, **options):
    return [
        BudgetBatchSampler(*arguments, **options, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]


def epoch_of(samplers, epoch):
    for sampler in samplers:
        sampler.set_epoch(epoch)
    shares = [list(sampler) for sampler in samplers]
    assert [len(share) for share in shares] == [len(samplers[0])] * len(samplers)
    return shares


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@settings(max_examples=150)
@given(problems(), st.integers(1, 5), st.booleans())
def test_ranks_share_every_item_or_construction_fails(backend, problem, world_size, shuffle):
    try:
        samplers = ranks(world_size, **problem, shuffle=shuffle)
    except ValueError:
        fewest = len(BudgetBatchSampler(**problem, shuffle=shuffle))
        assert -(-fewest // world_size) * world_size > len(Ledger(**problem).waiting)
        return
    for epoch in range(3):
        check_batches([batch for share in epoch_of(samplers, epoch) for batch in share], **problem)


@given(problems(), st.integers(1, 5), st.booleans())
def test_drop_last_drops_less_than_one_step(problem, world_size, shuffle):
    shares = epoch_of(ranks(world_size, **problem, shuffle=shuffle, drop_last=True), 0)
    assert len(shares[0]) == len(BudgetBatchSampler(**problem, shuffle=shuffle)) // world_size
    ledger = Ledger(**problem)
    for batch in (batch for share in shares for batch in share):
        assert batch
        ledger.admit(batch)
        ledger.release(batch)


def test_eight_tiny_items_give_eight_ranks_one_each():
    assert sorted(epoch_of(ranks(8, [1] * 8, 100), 0)) == [[[item]] for item in range(8)]


def test_too_few_items_are_refused_at_construction():
    with pytest.raises(
        ValueError, match=r"3 items in 3 batches cannot give each of world_size = 2.*drop_last"
    ):
        BudgetBatchSampler([5, 5, 5], 5, rank=0, world_size=2)


def test_openchat_takes_37_steps_of_similar_load(data):
    sizes = np.array(workloads.openchat(data))
    samplers = ranks(8, sizes, 16 * 2048)
    for epoch in range(5):
        shares = epoch_of(samplers, epoch)
        check_batches([batch for share in shares for batch in share], sizes.tolist(), 16 * 2048)
        loads = np.array([[sizes[batch].sum() for batch in share] for share in shares])
        assert loads.shape == (8, 37)
        assert (loads.min(0) / loads.max(0)).min() > 0.85
        assert loads.sum(1).min() / loads.sum(1).max() > 0.99


def mates(sampler, epoch):
    return {pair for batch in epoch_of([sampler], epoch)[0] for pair in combinations(sorted(batch), 2)}


def test_wikipedia_batches_stay_full_while_their_members_change(data):
    sizes = workloads.lengths(data, "wikipedia_512", 50_000)
    sampler = BudgetBatchSampler(sizes, 512)
    seen = set()
    for epoch in range(3):
        pairs = mates(sampler, epoch)
        assert sizes.sum() / 512 / len(sampler) >= 0.99
        assert len(pairs & seen) < 0.05 * len(pairs)
        seen |= pairs


@pytest.mark.parametrize("largest", [10**9, 10**8])
def test_members_change_even_if_no_two_sizes_are_equal(largest):
    sizes = np.random.default_rng(0).integers(1, largest, 5000)
    sampler = BudgetBatchSampler(sizes, 10**9)
    first, second = mates(sampler, 0), mates(sampler, 1)
    assert len(first & second) < 0.4 * len(first)
    assert sizes.sum() / 10**9 / len(sampler) >= 0.98


def test_the_order_depends_on_seed_and_epoch_alone():
    before = torch.get_rng_state()
    sampler = BudgetBatchSampler(SIZES, 100, seed=1)
    first = list(sampler)
    assert first != epoch_of([sampler], 1)[0] != list(BudgetBatchSampler(SIZES, 100, seed=2))
    assert epoch_of([sampler], 0) == [first] == [list(sampler)]
    assert torch.equal(torch.get_rng_state(), before)
    unshuffled = BudgetBatchSampler(SIZES, 100, shuffle=False)
    assert epoch_of([unshuffled], 0) == epoch_of([unshuffled], 1)


def test_start_applies_to_one_pass_and_len_follows():
    sampler = BudgetBatchSampler(SIZES, 100)
    whole = epoch_of([sampler], 3)[0]
    sampler.set_epoch(3, start=10)
    iter(sampler)  # Loaders make passes that they never begin.
    assert len(sampler) == len(whole) - 10
    assert list(sampler) == whole[10:]
    assert len(sampler) == len(whole)
    assert list(sampler) == whole
    with pytest.raises(ValueError, match="start must be at most"):
        sampler.set_epoch(4, start=1000)
    assert sampler.epoch == 3


def test_len_is_right_after_a_pass_that_was_left():
    sampler = BudgetBatchSampler(SIZES, 100)
    sampler.set_epoch(0, start=10)
    next(iter(sampler))
    assert len(sampler) == len(list(sampler))


def test_a_late_resume_continues_without_replaying(monkeypatch):
    sizes = np.random.default_rng(0).integers(1, 100, 100_000)
    sampler, resumed = BudgetBatchSampler(sizes, 100), BudgetBatchSampler(sizes, 100)
    sampler.set_epoch(10**9)
    batches = iter(sampler)
    for _ in range(len(sampler) - 5):
        next(batches)
    state = through_a_file(sampler.state_dict())
    rest = list(batches)
    built = []
    monkeypatch.setattr("trajops.batching.plans.pack", lambda *given: built.append(1) or pack(*given))
    resumed.load_state_dict(state)
    assert (resumed.epoch, len(resumed), list(resumed), len(built)) == (10**9, 5, rest, 1)


def test_one_ranks_state_serves_another():
    first, second = ranks(2, SIZES, 100)
    whole = epoch_of([first, second], 2)[1]
    list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert list(second) == whole[4:]


@pytest.mark.parametrize(
    "change",
    [
        {"sizes": SIZES[::-1]},
        {"budget": 99},
        {"max_items": 9},
        {"seed": 1},
        {"shuffle": False},
        {"world_size": 2},
    ],
)
def test_a_state_for_other_batches_is_refused(change):
    options = {"sizes": SIZES, "budget": 100, "rank": 0, "world_size": 1}
    with pytest.raises(ValueError, match=f"saved for {next(iter(change))}"):
        BudgetBatchSampler(**options | change).load_state_dict(BudgetBatchSampler(**options).state_dict())


@pytest.mark.parametrize("damage", [{"plan": "0"}, {"batch": 10**6}, {"epoch": -1}])
def test_a_damaged_state_changes_nothing(damage):
    sampler = BudgetBatchSampler(SIZES, 100)
    state = sampler.state_dict()
    with pytest.raises(ValueError, match="state"):
        sampler.load_state_dict(state | damage)
    assert sampler.state_dict() == state


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"world_size": 2}, "together"),
        ({"rank": 1}, "together"),
    ],
)
def test_a_wrong_rank_is_refused(place, message):
    with pytest.raises(ValueError, match=message):
        BudgetBatchSampler(SIZES, 100, **place)


@pytest.mark.parametrize("persistent", [False, True])
def test_in_a_data_loader_with_workers(persistent):
    sampler = BudgetBatchSampler(SIZES, 100)
    loader = DataLoader(range(300), batch_sampler=sampler, num_workers=2, persistent_workers=persistent)
    for epoch, start in [(0, 0), (1, 7)]:
        expected = epoch_of([sampler], epoch)[0][start:]
        sampler.set_epoch(epoch, start)
        assert len(loader) == len(expected)
        assert [batch.tolist() for batch in loader] == expected


@pytest.mark.slow
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize(
    ("stop", "epoch_set"), [(0, None), (9, None), (9, 2), ("last batch", 2), ("last batch", 3), ("end", 3)]
)
def test_a_stateful_data_loader_resumes(workers, stop, epoch_set):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def build():
        sampler = BudgetBatchSampler(SIZES, 300)
        return sampler, stateful.StatefulDataLoader(range(300), batch_sampler=sampler, **workers)

    sampler, loader = build()
    whole, following = epoch_of([sampler], 2)[0], epoch_of([sampler], 3)[0]
    sampler.set_epoch(2)
    seen = [
        batch.tolist() for batch in islice(loader, {"last batch": len(whole), "end": None}.get(stop, stop))
    ]
    state = through_a_file(loader.state_dict())

    sampler, loader = build()
    loader.load_state_dict(state)
    if epoch_set is not None:
        sampler.set_epoch(epoch_set)
    if epoch_set != 3:
        seen += [batch.tolist() for batch in loader]
        sampler.set_epoch(3)
    assert seen + [batch.tolist() for batch in loader] == whole + following
