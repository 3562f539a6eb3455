import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.batching import workloads
from tests.batching.strategies import problems
from tests.batching.test_sampler import epoch_of, mates, ranks
from tests.oracles.batching import Ledger, fewest_padded_batches, padded_load, within
from trajops import BudgetBatchSampler, InflightScheduler, pack_batches, stream_batches

pytestmark = pytest.mark.filterwarnings("ignore:item .* left out")


def listed(batches):
    return [batch.tolist() for batch in batches]


def check_padded(batches, sizes, budget, max_items=None, oversize="error", multiple_of=1):
    def fits(ids):
        return within(padded_load(sizes, ids, multiple_of), budget)

    served = [item for item in range(len(sizes)) if oversize != "drop" or fits([item])]
    assert sorted(item for batch in batches for item in batch) == served
    for batch in batches:
        assert len(batch) == 1 or (fits(batch) and len(batch) <= (max_items or len(batch)))


def test_one_long_item_does_not_pad_the_short_ones():
    batches = pack_batches([1, 1, 1, 1, 1, 20], 50, padded=True)
    assert list(map(sorted, listed(batches))) == [[5], [0, 1, 2, 3, 4]]
    assert batches.efficiency == 25 / 100


def test_lengths_round_up_to_a_multiple_and_efficiency_counts_the_real_ones():
    batches = pack_batches([5] * 4, 20, padded=True, multiple_of=8)
    assert (list(map(len, batches)), batches.efficiency) == ([2, 2], 0.5)


@given(problems(most=7), st.sampled_from([1, 4]))
def test_padded_batches_are_the_fewest_possible(backend, problem, multiple_of):
    problem["oversize"] = "alone"
    batches = listed(pack_batches(**problem, padded=True, multiple_of=multiple_of))
    check_padded(batches, **problem, multiple_of=multiple_of)
    del problem["oversize"]
    assert len(batches) == fewest_padded_batches(**problem, multiple_of=multiple_of)


@given(problems(), st.integers(1, 4), st.booleans())
def test_ranks_share_padded_batches(problem, world_size, shuffle):
    try:
        samplers = ranks(world_size, **problem, padded=True, shuffle=shuffle)
    except ValueError:
        fewest = len(pack_batches(**problem, padded=True))
        assert math.ceil(fewest / world_size) * world_size > len(Ledger(**problem).waiting)
        return
    steps = len(samplers[0])
    for epoch in range(3):
        check_padded([batch for share in epoch_of(samplers, epoch) for batch in share], **problem)
        assert len(samplers[0]) == steps


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["tokens", "seconds"])
def test_a_large_set_is_98_per_cent_real_while_its_mates_change(unit):
    sizes, budget = workloads.utterances(100_000), 200.0
    if unit == "tokens":
        sizes, budget = (sizes * 25).astype(np.int64), 5000
    sampler = BudgetBatchSampler(sizes, budget, padded=True)
    for epoch in range(2):
        loads = [len(batch) * sizes[batch].max() for batch in epoch_of([sampler], epoch)[0]]
        assert max(loads) <= budget
        assert sizes.sum() / sum(loads) >= 0.98
    first, second = mates(sampler, 0), mates(sampler, 1)
    assert len(first & second) < 0.1 * len(first)


def test_a_small_set_of_distinct_sizes_changes_mates_too():
    sampler = BudgetBatchSampler(workloads.utterances(200), 100.0, padded=True)
    first, second = mates(sampler, 0), mates(sampler, 1)
    assert len(first & second) < 0.8 * len(first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multiple_of": 2}, "needs padded=True"),
        ({"padded": True, "multiple_of": 0}, "multiple_of must be at least 1"),
        ({"padded": True, "multiple_of": 4}, "5, exceeds the budget 6 when rounded up to a multiple of 4"),
    ],
)
def test_a_wrong_multiple_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pack_batches([5], 6, **options)


def test_a_padded_state_fits_only_a_padded_sampler():
    plain, padded = (BudgetBatchSampler([1, 2, 3, 4, 5], 9, padded=flag) for flag in (False, True))
    for saver, loader in ((plain, padded), (padded, plain)):
        with pytest.raises(ValueError, match="state was saved"):
            loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda sizes: torch.tensor(sizes).bfloat16()])
def test_durations_share_a_batch(form):
    batches = pack_batches(form([1.5, 2.25]), 4.0)
    assert (listed(batches), batches.efficiency) == ([[1, 0]], 3.75 / 4)


@pytest.mark.parametrize(
    ("sizes", "budget", "options", "count"),
    [
        ([1.5, 2.5], 4, {}, 1),
        ([1, 2], 2.5, {}, 2),
        ([0.3], 0.3, {}, 1),
        ([0.1, 0.2], 0.3, {}, 2),  # Their float64 sum is above 0.3.
        ([1 + 1e-12, 1.0], 2.0, {}, 2),  # As float32 they would fit.
        ([1e-300, 1e-300], 2.1e-300, {}, 1),
        ([1e18, 1e-9], 1e-9, {"oversize": "alone"}, 2),
        ([1.5, 1.5], 3.0, {"padded": True}, 1),
        ([1.5, 1.5], 3.0, {"padded": True, "multiple_of": 2}, 2),
        ([[0.5, 7], [0.5, 3]], [1.0, 10], {}, 1),
    ],
)
def test_floats_at_the_edge_of_the_budget(sizes, budget, options, count):
    assert len(pack_batches(sizes, budget, **options)) == count


@given(st.lists(st.floats(0, 1), max_size=30), st.floats(1, 3), st.sampled_from([1e-200, 0.1, 1e15]))
def test_sums_of_floats_never_exceed_the_budget(backend, shares, room, scale):
    sizes, budget = [share * scale for share in shares], room * scale
    scheduler, in_flight = InflightScheduler(sizes, budget), []
    while not scheduler.done:
        in_flight.append(scheduler.admit().tolist())
        scheduler.release(in_flight[-1])
    for batches in (
        listed(pack_batches(sizes, budget)),
        list(BudgetBatchSampler(sizes, budget)),
        list(stream_batches(range(len(sizes)), sizes.__getitem__, budget, buffer=8)),
        in_flight,
    ):
        assert sorted(item for batch in batches for item in batch) == list(range(len(sizes)))
        for batch in batches:
            assert sum(Fraction(sizes[item]) for item in batch) <= budget
            assert sum(sizes[item] for item in batch) <= budget


def test_a_scheduler_of_floats_takes_limits_and_a_state_under_another_budget():
    scheduler = InflightScheduler([1.5, 0.25, 2.0], 4.0)
    assert scheduler.admit(limit=1.75).tolist() == [0, 1]
    assert scheduler.occupancy.tolist() == [1.75 / 4]
    scheduler.release([0])
    other = InflightScheduler([1.5, 0.25, 2.0], 100.0)
    other.load_state_dict(scheduler.state_dict())
    assert other.admit().tolist() == [1, 2]


def test_a_state_of_whole_sizes_fits_a_float_budget():
    scheduler, other = InflightScheduler([3, 4, 5], 10), InflightScheduler([3, 4, 5], 7.5)
    scheduler.release(scheduler.admit())
    other.load_state_dict(scheduler.state_dict())
    assert other.admit().tolist() == [2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_narrow_float_that_stands_for_the_budget_fits(dtype):
    sizes, scheduler = torch.tensor([30.1, 1], dtype=dtype), InflightScheduler([], 30.1)
    assert [batch.tolist() for batch in pack_batches(sizes, 30.1)] == [[0], [1]]
    assert list(stream_batches(range(2), sizes.__getitem__, 30.1)) == [[0], [1]]
    assert scheduler.add(sizes).tolist() == [0, 1]
    with pytest.raises(ValueError, match="exceeds the budget"):
        pack_batches(sizes.double(), 30.1)
