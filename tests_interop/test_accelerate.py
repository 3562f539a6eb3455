from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from tests_interop.budgets import BUDGET, EPOCHS, SIZES, WORKERS, check_epochs, loader_of, planned, sampled
from tests_interop.two_ranks import on_two_ranks
from trajops import BudgetBatchSampler
from trajops.interop.accelerate import prepare

STEPS = len(loader_of())


@pytest.fixture(autouse=True)
def _no_accelerator_outlives_its_test():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def train(loader, accumulation=1, resume=None, save=None):
    """The batches, the weight, and after how many batches each checkpoint was saved in the folder `save`."""
    accelerator, model = (
        Accelerator(cpu=True, gradient_accumulation_steps=accumulation),
        torch.nn.Linear(1, 1),
    )
    torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    loader, validation = prepare(accelerator, loader), prepare(accelerator, loader_of(shuffle=False))
    if resume:
        accelerator.load_state(resume)
    seen, stops = [], []
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch[:, None] / 100).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            seen.append((epoch, batch.tolist()))
            if save and accelerator.sync_gradients:
                accelerator.save_state(save / str(len(seen)))
                stops.append(len(seen))
        counts = [accelerator.gather_for_metrics(torch.tensor([len(batch)])).sum() for batch in validation]
        assert sum(counts) == len(SIZES)
    accelerator.wait_for_everyone()
    return seen, accelerator.unwrap_model(model).weight.item(), stops


def stopped_and_resumed(folder, workers, accumulation):
    whole, weight, stops = train(loader_of(**workers), accumulation, save=folder)
    steps = len(stops) // EPOCHS
    assert stops[steps - 1] == len(whole) // EPOCHS  # The optimizer steps at an epoch's last batch.
    for stop in stops[0], stops[steps + 1], stops[2 * steps - 1]:
        assert train(loader_of(**workers), accumulation, folder / str(stop))[:2] == (whole[stop:], weight)
    return whole


@pytest.mark.parametrize("workers", WORKERS, ids=len)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_loader_resumes_exactly(tmp_path, workers, accumulation):
    assert stopped_and_resumed(tmp_path, workers, accumulation) == planned()


def passes(loader, epochs):
    return [(epoch, batch.tolist()) for epoch in epochs for batch in loader]


def test_a_sampler_keeps_its_position_through_our_prepare():
    accelerator, expected = Accelerator(cpu=True), planned()
    for is_set_first in True, False:
        loader = sampled()
        prepared = None if is_set_first else prepare(accelerator, loader)
        loader.batch_sampler.set_epoch(1, start=3)
        assert passes(prepared or prepare(accelerator, loader), [1, 2]) == expected[STEPS + 3 :]
    stopped, resumed = sampled(), sampled()
    list(islice(prepare(accelerator, stopped), STEPS))
    resumed.batch_sampler.load_state_dict(stopped.batch_sampler.state_dict())
    assert passes(prepare(accelerator, resumed), [1, 2]) == expected[STEPS:]


def test_a_bare_prepare_is_right_or_names_ours():
    accelerator = Accelerator(cpu=True)
    as_sampler = DataLoader(
        torch.arange(len(SIZES)), sampler=BudgetBatchSampler(SIZES, BUDGET), batch_size=None
    )
    assert passes(accelerator.prepare(sampled()), range(EPOCHS)) == planned()
    with pytest.raises(
        TypeError, match="batch_size"
    ):  # Accelerate's own, for every `BatchSampler` in this form.
        accelerator.prepare(as_sampler)
    with pytest.raises(TypeError, match=r"trajops\.interop\.accelerate\.prepare"):
        accelerator.prepare(loader_of())
    for position in (5,), (0, 3):
        prepared = accelerator.prepare(loader := sampled())
        loader.batch_sampler.set_epoch(*position)
        with pytest.raises(ValueError, match="BudgetLoader"):
            next(iter(prepared))
    next(iter(accelerator.prepare(loader := sampled())))
    with pytest.raises(ValueError, match="reads ahead"):
        loader.batch_sampler.state_dict()


def test_skip_first_batches_is_right_or_refused():
    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, loader_of())
    loader.set_epoch(1)
    skipped = passes(accelerator.skip_first_batches(loader, 3), [1])
    with pytest.raises(RuntimeError, match="skip_first_batches"):
        loader.state_dict()
    assert skipped + passes(loader, [2]) == planned()[STEPS + 3 :]
    list(islice(loader, 2))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="skip_first_batches"):
        list(accelerator.skip_first_batches(loader, 2))


def test_what_would_ignore_the_budgets_is_refused():
    with pytest.raises(TypeError, match="must be a BudgetLoader"):
        prepare(Accelerator(cpu=True), DataLoader(range(5)))
    with pytest.raises(ValueError, match="neither split_batches nor dispatch_batches"):
        prepare(SimpleNamespace(split_batches=True), loader_of())


def distributed(folder):
    early, accelerator = loader_of(), Accelerator(cpu=True)
    runs = [
        stopped_and_resumed(folder / str(i), *case)
        for i, case in enumerate(zip(WORKERS, (1, 3, 2), strict=True))
    ]
    runs += [train(early)[0], train(sampled())[0]]
    grown = train(loader_of(), resume=folder / "one" / str(STEPS + 5))[0]

    by_hand = BudgetBatchSampler(SIZES, BUDGET, rank=accelerator.process_index, world_size=2)
    dispatcher = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    for halved in (
        lambda: accelerator.prepare(sampled()),
        lambda: accelerator.prepare(DataLoader(range(120), sampler=by_hand, batch_size=None)),
        lambda: sorted(BudgetBatchSampler(SIZES, BUDGET), key=len),
        lambda: iter(dispatcher.prepare(sampled()).base_dataloader),
    ):
        with pytest.raises(ValueError, match="BudgetLoader"):
            halved()

    replicas = []
    for name in "tp", "cp":
        accelerator.state.device_mesh = torch.distributed.init_device_mesh(
            "cpu", (2,), mesh_dim_names=(name,)
        )
        replicas += [
            passes(prepare(accelerator, loader), range(EPOCHS)) for loader in (loader_of(), sampled())
        ]
    return runs, grown, replicas


def test_two_ranks_and_a_change_of_their_number(tmp_path):
    alone = train(loader_of(), save=tmp_path / "one")[0]
    results = on_two_ranks(distributed, tmp_path)
    for rank, (runs, _, replicas) in enumerate(results):
        assert (runs, replicas) == ([planned(rank, 2)] * 5, [alone] * 4)
    first, second = (runs[0] for runs, _, _ in results)
    check_epochs(first, second)
    check_epochs(alone[: STEPS + 5], *(grown for _, grown, _ in results))
    for stop in 2, len(first) // EPOCHS:
        check_epochs(first[:stop], second[:stop], train(loader_of(), resume=tmp_path / "0" / str(stop))[0])
