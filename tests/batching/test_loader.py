import copy
import pickle
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batching.strategies import problems
from tests.batching.test_sampler import SIZES, epoch_of, ranks, through_a_file
from tests.oracles.batching import check_batches
from trajops import BudgetBatchSampler, BudgetLoader, collate_packed

pytestmark = pytest.mark.filterwarnings("ignore:item .* left out", "ignore:.*(worker processes|fork)")
FIXTURES = Path(__file__).parents[1] / "fixtures"
WORKERS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


def loader_of(sizes=SIZES, budget=300, **options):
    return BudgetLoader(range(len(sizes)), sizes, budget, collate_fn=list, **options)


def loaders(world_size, state=None, **options):
    built = [loader_of(**options, rank=rank, world_size=world_size) for rank in range(world_size)]
    for loader in built if state else ():
        loader.load_state_dict(through_a_file(state))
    return built


def planned(epoch):
    return epoch_of([BudgetBatchSampler(SIZES, 300)], epoch)[0]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_each_pass_is_the_next_epoch(workers):
    loader = loader_of(**workers)
    for epoch in range(3):
        assert loader.epoch == epoch
        assert [(loader.epoch, batch) for batch in loader] == [(epoch, batch) for batch in planned(epoch)]
        assert len(loader) == len(planned(epoch))
    loader.set_epoch(1)
    assert [list(loader), list(loader)] == [planned(1), planned(2)]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_peeks_and_passes_that_are_left(workers):
    loader = loader_of(**workers)
    iter(loader)
    assert next(iter(loader)) == next(iter(loader)) == planned(0)[0]
    assert list(islice(loader, 2)) == planned(0)[:2]
    assert (loader.epoch, loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (1, 0, 2)
    seen = []
    for batch in loader:
        seen.append(batch)
        assert (loader.epoch, loader.state_dict()["batch"]) == (1, len(seen))
        if len(seen) in (1, 3):
            next(iter(loader))
    assert (seen, list(loader)) == (planned(1), planned(2))


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("stop", [0, 1, 7, -1, None])
def test_a_state_counts_what_the_loop_received(workers, stop):
    loader, whole = loader_of(**workers), planned(2)
    loader.set_epoch(2)
    batches = iter(loader)
    seen = [next(batches) for _ in whole[:stop]]
    resumed, named = loaders(1, loader.state_dict(), **workers) + loaders(1, loader.state_dict())
    assert (len(resumed), resumed.epoch) == (len(whole), 3 if stop is None else 2)
    assert_same(resumed.state_dict(), loader.state_dict())
    if stop is not None:
        assert next(iter(resumed)) == whole[stop]
        assert seen + list(resumed) == whole
    named.set_epoch(2)
    assert seen + list(named) == whole
    assert list(resumed) == list(named) == planned(3)
    named.set_epoch(2)
    assert list(named) == whole


def assert_same(state, other):
    for name in "epoch", "batch", "left":
        assert state[name] == other[name]
    assert torch.equal(state["served"], other["served"])


@settings(max_examples=100)
@given(
    problems(),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=4),
    st.booleans(),
)
def test_an_epoch_on_changing_numbers_of_ranks_serves_each_item_once(problem, legs, shuffle):
    state, served, options = None, [], problem | {"shuffle": shuffle}
    for world_size, steps in [*legs, (legs[0][0], None)]:
        try:
            group = loaders(world_size, state, **options)
        except ValueError as error:
            assert "drop_last" in str(error)  # noqa: PT017
            group = loaders(1, state, **options)
        for loader in group:
            loader.set_epoch(0)
        passes = [iter(loader) for loader in group]
        shares = [list(islice(batches, steps)) for batches in passes]
        assert len({len(share) for share in shares}) == 1
        served += [batch for share in shares for batch in share]
        state = group[-1].state_dict()
        # On the same ranks it continues as it would have.
        again = loaders(len(group), state, **options)
        for loader in again:
            loader.set_epoch(0)
        assert [list(loader) for loader in again] == [list(batches) for batches in passes]
    check_batches(served, **problem)


def test_too_few_items_for_more_ranks_need_drop_last():
    loader = loader_of([5] * 6, 5)
    seen = list(islice(loader, 3))
    with pytest.raises(ValueError, match="drop_last=True"):
        loaders(2, loader.state_dict(), sizes=[5] * 6, budget=5)
    rest = [list(each) for each in loaders(2, loader.state_dict(), sizes=[5] * 6, budget=5, drop_last=True)]
    assert len({item for (item,) in seen + rest[0] + rest[1]}) == 5


def test_a_state_from_another_packer_serves_the_rest_once():
    loader = loader_of()
    seen = list(islice(loader, 9))
    (resumed,) = loaders(1, loader.state_dict() | {"plan": "another"})
    rest = list(resumed)
    assert rest != planned(0)[9:]
    check_batches(seen + rest, SIZES, 300)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_it_takes_a_samplers_state(world_size):
    samplers = ranks(2, SIZES, 300)
    whole = epoch_of(samplers, 4)
    seen = [batch for sampler in samplers for batch in islice(sampler, 3)]
    rest = [list(loader) for loader in loaders(world_size, samplers[0].state_dict())]
    check_batches(seen + [batch for share in rest for batch in share], SIZES, 300)
    assert world_size != 2 or rest == [share[3:] for share in whole]


def test_a_state_of_version_1_continues():
    saved = torch.load(FIXTURES / "budget_loader_v1.pt", weights_only=True)
    rest = [batch for loader in loaders(3, saved["state"]) for batch in loader]
    check_batches(saved["seen"] + rest, SIZES, 300)


def test_a_state_that_is_loaded_before_the_process_group_starts(monkeypatch):
    group = loaders(2)
    passes = [iter(loader) for loader in group]
    assert all(len(list(islice(batches, 4))) == 4 for batches in passes)
    early = loader_of()
    early.load_state_dict(group[0].state_dict())
    rest = list(passes[1])
    monkeypatch.setattr("trajops.batching.schedule.process_group_place", lambda: (1, 2))
    assert (len(early), next(iter(early))) == (len(group[1]), rest[0])


class Noise:
    def __getitem__(self, item):
        return float(torch.rand(()))


def test_workers_get_new_seeds_and_the_models_random_numbers_are_left_alone():
    before = torch.get_rng_state()
    first, second = (
        BudgetLoader(Noise(), [1] * 4, 2, rank=rank, world_size=2, num_workers=1) for rank in (0, 1)
    )
    assert torch.cat([*first, *first, *second]).unique().numel() == 6
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_goes_on_by_itself(clone):
    loader = loader_of()
    list(loader)
    assert list(clone(loader)) == list(loader) == planned(1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 4}, TypeError, "takes no batch_size"),
        ({"sampler": [0]}, TypeError, "takes no sampler"),
        ({"batch_sampler": [[0]]}, TypeError, "takes no batch_sampler"),
        ({"in_order": False}, ValueError, "in_order must be True"),
        ({"dataset": range(3)}, ValueError, "each of the dataset's 3 items, got 2"),
        ({"dataset": iter("ab")}, TypeError, "stream_batches"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        BudgetLoader(**{"dataset": "ab", "sizes": [1, 1], "budget": 2} | options)


@pytest.mark.parametrize(
    "damage", [{"served": torch.zeros(3).byte()}, {"epoch": -1}, {"version": 2}, {"built_for": {}}], ids=str
)
def test_a_damaged_state_changes_nothing(damage):
    loader, other = loader_of(), loader_of()
    list(islice(other, 3))
    with pytest.raises(ValueError, match="state"):
        loader.load_state_dict(other.state_dict() | damage)
    assert list(loader) == planned(0)


@pytest.mark.parametrize("item", [(torch.tensor([7]), 0), (torch.ones(3), 0), {"x": torch.ones(3)}])
def test_collate_packed_takes_no_label_for_a_token(item):
    with pytest.raises(TypeError, match="write a collate_fn"):
        collate_packed([item, item])


def test_collate_packed_takes_arrays_and_lists():
    packed = collate_packed([[], [7, 8], torch.tensor([9]).numpy()])
    assert (packed.values.tolist(), packed.cu_seqlens.tolist()) == ([7, 8, 9], [0, 0, 2, 3])


def disagree(rank, folder):
    early = loader_of()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    if rank == 0:  # None of these waits for the other rank.
        assert next(iter(early))
        assert len(list(loader_of(world_size=1))) > len(early)
    for name, value in ("seed", 42 + rank), ("budget", 300 + rank), ("sizes", SIZES[:: 1 - 2 * rank]):
        options = {"sizes": SIZES, "budget": 300, name: value}
        for source in loader_of(**options), BudgetBatchSampler(**options):
            with pytest.raises(ValueError, match=f"{name} must be the same on all ranks"):
                list(source)
    torch.save(list(early), f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.unix
def test_ranks_that_disagree_are_told_how(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(disagree, (tmp_path,), nprocs=2)
    check_batches(torch.load(tmp_path / "0") + torch.load(tmp_path / "1"), SIZES, 300)
