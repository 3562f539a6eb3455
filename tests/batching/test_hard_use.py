import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.batching import workloads
from trajops import BudgetBatchSampler, InflightScheduler, pack_batches, run_inflight

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIZES = [[1 + item * 7 % 13, item * 5 % 31] for item in range(40)]
BUDGET = [30, 70]
copiers = pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])


def drain(scheduler):
    batches = []
    while not scheduler.done:
        scheduler.admit()
        batches.append(scheduler.active.tolist())
        scheduler.release(scheduler.active[:1])
    return batches


def everything(_=None):
    results = run_inflight(
        InflightScheduler(SIZES, BUDGET),
        lambda item: {"left": torch.tensor([item % 3])},
        lambda batch: batch["left"].sub_(1) < 0,
    )
    sampler = BudgetBatchSampler(SIZES, BUDGET, rank=1, world_size=3)
    return pack_batches(SIZES, BUDGET).indices.tolist(), list(sampler), [item for item, _ in results]


def test_the_released_scheduler_state_loads():
    scheduler = InflightScheduler(SIZES, BUDGET)
    scheduler.load_state_dict(torch.load(FIXTURES / "inflight_scheduler_v1.pt", weights_only=True))
    finished = [0, 1, 14, 19, 26, 27, 34, 39]
    assert scheduler.finished.tolist() == finished
    assert scheduler.admit(max_items=1).tolist() == [2]  # The longest in flight.
    assert {item for batch in drain(scheduler) for item in batch} == set(range(40)) - set(finished)


def test_the_released_sampler_state_continues_its_epoch():
    sampler = BudgetBatchSampler(SIZES, BUDGET, seed=5, rank=1, world_size=2)
    sampler.load_state_dict(torch.load(FIXTURES / "budget_batch_sampler_v1.pt", weights_only=True))
    assert (sampler.epoch, list(sampler)) == (3, [[22, 17, 7, 2, 15], [31, 29, 16], [6, 32, 19, 9, 10]])


@pytest.mark.parametrize("build", [InflightScheduler, BudgetBatchSampler])
def test_a_newer_format_is_refused(build):
    thing = build(SIZES, BUDGET)
    state = thing.state_dict()
    with pytest.raises(ValueError, match="needs a newer trajops"):
        thing.load_state_dict(state | {"version": state["version"] + 1})


@copiers
def test_a_copied_scheduler_goes_its_own_way(clone):
    scheduler = InflightScheduler(SIZES, BUDGET, shuffle=True)
    scheduler.release(scheduler.admit()[:2])
    assert drain(clone(scheduler)) == drain(scheduler) != []


@copiers
def test_a_copied_sampler_or_packing_has_the_same_batches(clone):
    sampler, batches = BudgetBatchSampler(SIZES, BUDGET), pack_batches(SIZES, BUDGET)
    sampler.set_epoch(2, start=3)
    assert list(clone(sampler)) == list(sampler) != []
    assert [batch.tolist() for batch in clone(batches)] == [batch.tolist() for batch in batches]


def test_later_changes_to_the_sizes_or_to_a_result_have_no_effect():
    sizes = torch.tensor(SIZES)
    scheduler = InflightScheduler(sizes, BUDGET)
    state = scheduler.state_dict()
    for tensor in (sizes, scheduler.admit(), scheduler.active):
        tensor.zero_()
    assert drain(scheduler) == drain(InflightScheduler(SIZES, BUDGET))
    assert not state["finished"].any()


@pytest.mark.unix
def test_four_threads_and_a_forked_worker_get_the_same():
    expected = everything()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(everything, range(12))) == [expected] * 12
    assert list(DataLoader([0], num_workers=1, collate_fn=everything, multiprocessing_context="fork")) == [
        expected
    ]


def test_what_was_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        batches, scheduler = pack_batches(SIZES, BUDGET), InflightScheduler(SIZES, BUDGET)
        results = run_inflight(
            scheduler, lambda _: {"x": torch.ones(1)}, lambda batch: batch["x"].add_(1) > 2
        )
        next(results)
    weights = torch.ones(40, requires_grad=True)
    weights[batches[0]].sum().backward()
    assert weights.grad.nonzero().view(-1).tolist() == sorted(batches[0].tolist())
    assert len(list(results)) == 39


def test_fields_are_detached_between_steps():
    weight = torch.full((), 2.0, requires_grad=True)

    def step(batch):
        assert not batch["x"].requires_grad
        batch["x"] = batch["x"] * weight
        return batch["x"] > 2**batch.ids

    results = run_inflight(InflightScheduler([1] * 3, 2), lambda _: {"x": weight[None] / 2}, step)
    assert [(float(state["x"]), state["x"].grad_fn) for _, state in results] == [
        (2, None),
        (4, None),
        (8, None),
    ]


@pytest.mark.slow
def test_ten_million_items():
    pytest.importorskip("numba")
    sizes = np.tile(workloads.lognormal(10**5)[0][:, 0], 100)
    batches = pack_batches(sizes, 4096)
    ids = batches.indices.numpy()
    assert (np.bincount(ids, minlength=len(sizes)) == 1).all()
    assert np.add.reduceat(sizes[ids], batches.offsets[:-1].numpy()).max() <= 4096
    assert batches.efficiency > 0.999
    scheduler = InflightScheduler(sizes, 10**7)
    running = scheduler.admit()
    assert 10**7 - 2 < sizes[running].sum() <= 10**7
    scheduler.release(running[::2])
    scheduler.load_state_dict(scheduler.state_dict())
    assert torch.equal(scheduler.finished, running[::2].sort().values)
    assert np.isin(running[1::2], scheduler.admit()).all()
