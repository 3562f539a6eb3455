import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batching import workloads
from tests.batching.strategies import problems
from tests.oracles.batching import check_batches, first_fit_decreasing, lower_bound, next_fit
from trajops import BudgetBatchSampler, InflightScheduler, pack_batches, use_backend

pytestmark = pytest.mark.filterwarnings("ignore:item .* left out")
every_way = pytest.mark.parametrize("build", [pack_batches, BudgetBatchSampler, InflightScheduler])


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.contract
@settings(max_examples=200)
@given(problems())
def test_every_item_lies_in_one_batch_within_the_budgets(backend, problem):
    batches = pack_batches(**problem)
    check_batches(lists(batches), **problem)
    assert 0 <= batches.efficiency <= 1


@given(st.lists(st.integers(0, 50), min_size=1, max_size=80))
def test_one_budget_needs_at_most_the_batches_of_first_fit_decreasing(sizes):
    assert len(pack_batches(sizes, 50)) <= first_fit_decreasing(sizes, 50)


@pytest.mark.parametrize("resources", [1, 2])
def test_the_backends_make_the_same_choices(resources):
    pytest.importorskip("numba")
    sizes, budget = workloads.lognormal(1500)[0][:, :resources], [1000, 60_000][:resources]
    results = []
    for name in ("torch", "numba"):
        with use_backend(name):
            sampler = BudgetBatchSampler(sizes, budget, max_items=20, rank=1, world_size=4)
            results.append((lists(pack_batches(sizes, budget, max_items=20)), list(sampler)))
    assert results[0] == results[1]


def test_a_pair_closes_a_gap_that_first_fit_decreasing_leaves():
    sizes = [4, 4, 3, 3, 3, 3]
    assert (len(pack_batches(sizes, 10)), first_fit_decreasing(sizes, 10)) == (2, 3)


def test_wikipedia_lengths_fill_their_batches(data):
    sizes = workloads.lengths(data, "wikipedia_512", 200_000)
    batches = pack_batches(sizes, 512)
    check_batches(lists(batches), sizes.tolist(), 512)
    assert batches.efficiency == pytest.approx(sizes.sum() / 512 / len(batches))
    assert batches.efficiency >= 0.999
    assert pack_batches(sizes, 512, max_items=3).efficiency >= 0.99


def test_several_budgets_come_near_the_lower_bound():
    sizes = workloads.lognormal(10_000)[0].tolist()
    problem = (sizes, [workloads.ATOMS, workloads.EDGES], workloads.GRAPHS)
    batches = pack_batches(*problem[:2], max_items=problem[2])
    check_batches(lists(batches), *problem)
    assert len(batches) <= lower_bound(*problem) + 1 < next_fit(*problem)


def test_molecules_reach_the_lower_bound(data):
    sizes = workloads.ase_sizes(data).tolist()
    assert len(pack_batches(sizes, [64, 2000])) == lower_bound(sizes, [64, 2000])


@pytest.mark.parametrize("unit", [10**7, 2**55])
def test_the_unit_of_size_does_not_matter(unit):
    sizes = np.random.default_rng(0).integers(1, 100, 3000)
    assert lists(pack_batches(sizes * unit, 100 * unit)) == lists(pack_batches(sizes, 100))


def test_batches_are_a_sequence():
    batches = pack_batches([6, 5, 4, 3, 1], 10)
    assert lists(batches) == [[0, 2], [1, 3, 4]]
    assert batches.indices.tolist() == [0, 2, 1, 3, 4]
    assert batches.offsets.tolist() == [0, 2, 5]
    assert batches[-1].tolist() == batches[torch.tensor(1)].tolist() == [1, 3, 4]
    assert lists(batches[::-1]) == lists(reversed(batches)) == [[1, 3, 4], [0, 2]]
    assert batches[0].dtype == torch.int64
    assert repr(batches) == "<Batches: 5 items in 2, 95.00% full>"
    with pytest.raises(IndexError, match="batch 2 is out of range"):
        batches[2]


def test_efficiency_is_that_of_the_fullest_resource():
    assert pack_batches([[1, 8], [1, 7]], [10, 10]).efficiency == 0.75


@pytest.mark.parametrize("budget", [5, [5, 5]])
def test_no_items_make_no_batches(budget):
    assert list(pack_batches([], budget)) == list(BudgetBatchSampler([], budget)) == []
    assert InflightScheduler([], budget).done


@every_way
def test_an_oversize_item_is_named(build):
    with pytest.raises(ValueError, match="item 0 of sizes, 9, exceeds the budget 2"):
        build([9, 1, 1, 1], 2)
    with pytest.warns(UserWarning, match="item 0") as warned:
        assert build([9, 1, 1, 1], 2, oversize="drop").dropped.tolist() == [0]
    assert warned[0].filename == __file__


def test_an_oversize_item_is_dropped_or_alone():
    assert lists(pack_batches([9, 1, 1, 1], 2, oversize="drop")) == [[1, 2], [3]]
    assert lists(pack_batches([9, 1, 0, 1], 2, oversize="alone")) == [[0], [1, 3, 2]]


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        np.asfortranarray,
        lambda sizes: np.broadcast_to(np.array(sizes), (4, 2)),
        lambda sizes: np.array(sizes[::-1], np.int32)[::-1],
        lambda sizes: np.array(sizes, np.uint64),
        lambda sizes: torch.tensor(sizes, dtype=torch.uint8).T.contiguous().T,
    ],
)
def test_sizes_come_in_any_form(convert):
    sizes = [[200, 1], [100, 2], [150, 3], [120, 9]]
    assert lists(pack_batches(convert(sizes), torch.tensor([300, 12]))) == lists(
        pack_batches(sizes, [300, 12])
    )


@every_way
@pytest.mark.parametrize(
    ("sizes", "budget", "options", "error", "message"),
    [
        ([1.5, float("nan")], 2, {}, ValueError, "sizes must be from 0 .* got nan for item 1"),
        ([1, float("inf")], 2, {}, ValueError, "sizes must be from 0 .* got inf for item 1"),
        ([-0.5], 2, {}, ValueError, "sizes must be from 0"),
        ([1j], 2, {}, TypeError, "sizes must hold integers or floats"),
        ([True], 2, {}, TypeError, "sizes must hold integers"),
        ([1, 2**70], 2, {}, TypeError, "sizes must be a tensor"),
        ([[1], [1, 2]], 2, {}, TypeError, "sizes must be a tensor"),
        ([[[1]]], 2, {}, ValueError, r"sizes must have shape \[N\] or \[N, R\]"),
        (3, 5, {}, ValueError, "sizes must have shape"),
        ([1, -1], 2, {}, ValueError, "got -1 for item 1"),
        ([1], 0, {}, ValueError, "budget must be from 1"),
        ([1], 2**70, {}, ValueError, "budget must be from 1"),
        ([1], 0.0, {}, ValueError, "budget must be above 0 and at most"),
        ([1], float("inf"), {}, ValueError, "budget must be finite"),
        ([1], True, {}, TypeError, "budget must hold integers or floats"),
        ([1], [2, 2], {}, ValueError, "budget must be one number, or one for each of the 1"),
        ([1], [], {}, ValueError, "budget must be one number"),
        ([1], 2, {"max_items": 0}, ValueError, "max_items must be at least 1"),
        ([1], 2, {"oversize": "skip"}, ValueError, "oversize must be one of"),
    ],
)
def test_bad_input_is_refused(build, sizes, budget, options, error, message):
    with pytest.raises(error, match=message):
        build(sizes, budget, **options)
