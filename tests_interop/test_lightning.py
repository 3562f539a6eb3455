from collections import defaultdict

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.oracles.batching import check_batches
from tests_interop.budgets import (
    BUDGET,
    EPOCHS,
    SIZES,
    WORKER,
    WORKERS,
    check_epochs,
    loader_of,
    planned,
    sampled,
)
from tests_interop.two_ranks import on_two_ranks
from trajops import BudgetBatchSampler, pack_batches

STEPS = len(loader_of())


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.validated = [], defaultdict(list)

    def training_step(self, batch):
        self.trained.append((self.current_epoch, batch.tolist()))
        return (self.weight - batch.float().mean()).square()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated[self.current_epoch].append(batch.tolist())

    def forward(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(folder, loader, resume=None, save=None, validation=None, **options):
    """`save` is "step", "epoch" or "default". Checkpoints are named by the optimizer's steps."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    when = {"every_n_train_steps": 1} if save == "step" else {"save_on_train_epoch_end": validation is None}
    when = {} if save == "default" else when
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **when) if save else None
    options = {"max_epochs": EPOCHS, "callbacks": saver, "enable_checkpointing": bool(save)} | quiet | options
    trainer, model = lightning.Trainer(accelerator="cpu", **options), Recorder()
    trainer.fit(model, loader, validation, ckpt_path=resume and folder / f"step={resume}.ckpt")
    return model


def stopped_and_resumed(folder, workers, accumulation, save, **options):
    """Asserts that each resumed run ends as the whole run does. Returns that run's batches."""
    options["accumulate_grad_batches"] = accumulation
    whole = fit(folder, loader_of(**workers), save=save, validation=loader_of(shuffle=False), **options)
    batches = len(whole.trained) // EPOCHS
    steps = -(-batches // accumulation)
    for stop in (1, steps + 2, 2 * steps - 1, 2 * steps) if save == "step" else (steps, 2 * steps):
        resumed = fit(folder, loader_of(**workers), stop, validation=loader_of(shuffle=False), **options)
        done = stop // steps * batches + stop % steps * accumulation
        assert (resumed.trained, resumed.weight) == (whole.trained[done:], whole.weight), (
            stop,
            workers,
            save,
        )
        assert resumed.validated[EPOCHS - 1] == whole.validated[EPOCHS - 1]
    return whole.trained, dict(whole.validated)


@pytest.mark.parametrize("workers", WORKERS, ids=len)
@pytest.mark.parametrize(("accumulation", "save"), [(1, "step"), (3, "step"), (1, "epoch")])
def test_the_loader_resumes_exactly(tmp_path, workers, accumulation, save):
    trained, validated = stopped_and_resumed(tmp_path, workers, accumulation, save)
    assert trained == planned()
    check_epochs(trained)
    for epoch in range(EPOCHS):
        check_batches(validated[epoch], SIZES, BUDGET)


@pytest.mark.parametrize("save", ["step", "epoch"])
@pytest.mark.parametrize("limit", [{}, {"max_epochs": None, "max_steps": EPOCHS * STEPS}], ids=len)
def test_the_loader_resumes_without_validation(tmp_path, save, limit):
    batches = [batch for _, batch in fit(tmp_path, loader_of(), save=save, **limit).trained]
    assert batches == [batch for _, batch in planned()]
    for stop in (STEPS + 3, STEPS) if save == "step" else (STEPS,):
        assert [batch for _, batch in fit(tmp_path, loader_of(), stop, **limit).trained] == batches[stop:]


def test_a_run_under_max_steps_resumes_twice(tmp_path):
    limit = {"max_epochs": None, "max_steps": EPOCHS * STEPS}
    batches = [batch for _, batch in fit(tmp_path, loader_of(), save="epoch", **limit).trained]
    fit(tmp_path, loader_of(), STEPS, save="step", **limit)
    stop = STEPS + 3
    assert [batch for _, batch in fit(tmp_path, loader_of(), stop, **limit).trained] == batches[stop:]


@pytest.mark.parametrize("validates", [False, True])
def test_a_run_that_max_steps_stopped_inside_an_epoch_goes_on(tmp_path, validates):
    batches, resume = [], None
    for stop in 3, STEPS, STEPS + 1, STEPS + 4, 2 * STEPS + 1, EPOCHS * STEPS:
        validation = loader_of(shuffle=False) if validates else None
        model = fit(tmp_path, loader_of(), resume, "default", validation, max_epochs=None, max_steps=stop)
        batches, resume = batches + [batch for _, batch in model.trained], stop
    assert batches == [batch for _, batch in planned()]


def test_epochs_of_limit_train_batches_resume_at_their_end(tmp_path):
    whole = fit(tmp_path, loader_of(), save="step", limit_train_batches=4).trained
    for stop in 6, 8:
        assert fit(tmp_path, loader_of(), stop, limit_train_batches=4).trained == whole[stop:]


def test_what_would_rebuild_the_loader_is_refused(tmp_path):
    with pytest.raises(TypeError, match="overfit_batches"):
        fit(tmp_path, loader_of(), overfit_batches=1)
    with pytest.raises(TypeError, match="predict"):
        lightning.Trainer(accelerator="cpu", logger=False).predict(Recorder(), loader_of())
    batches = pack_batches(SIZES, BUDGET)
    loader = DataLoader(range(len(SIZES)), batch_sampler=batches)
    found = lightning.Trainer(accelerator="cpu", logger=False).predict(Recorder(), loader)
    assert torch.cat(found)[batches.indices.argsort()].tolist() == list(range(len(SIZES)))


def as_sampler():
    return DataLoader(torch.arange(len(SIZES)), sampler=BudgetBatchSampler(SIZES, BUDGET), batch_size=None)


@pytest.mark.parametrize("workers", [{}, WORKER], ids=len)
def test_a_sampler_is_right_or_names_the_loader(tmp_path, workers):
    assert fit(tmp_path / "epoch", sampled(**workers), save="epoch").trained == planned()
    assert fit(tmp_path / "step", sampled(StatefulDataLoader, **workers), save="step").trained == planned()
    for stop in 3, STEPS + 3:
        assert (
            fit(tmp_path / "step", sampled(StatefulDataLoader, **workers), stop).trained == planned()[stop:]
        )
    for save, kind in ("epoch", DataLoader), ("step", StatefulDataLoader):
        if workers:
            with pytest.raises(ValueError, match="BudgetLoader"):
                fit(tmp_path / save, sampled(kind, **workers), 2 * STEPS)
        else:
            assert fit(tmp_path / save, sampled(kind), 2 * STEPS).trained == planned()[2 * STEPS :]


def distributed(folder):
    options = {"devices": 2, "strategy": "ddp"}
    cases = (WORKERS[0], 1, "step"), (WORKERS[1], 2, "step"), (WORKERS[2], 1, "epoch")
    runs = [stopped_and_resumed(folder / str(index), *case, **options) for index, case in enumerate(cases)]
    samplers = (
        fit(folder, as_sampler(), **options),
        fit(folder, sampled(), use_distributed_sampler=False, **options),
    )
    grown = fit(folder / "epochs", loader_of(), STEPS, **options).trained
    with pytest.raises(RuntimeError, match="Resume on as many ranks as before"):
        fit(folder / "one", loader_of(), 2, **options)
    return runs, [model.trained for model in samplers], grown


def test_two_ranks_and_a_change_of_their_number(tmp_path):
    alone = fit(tmp_path / "one", loader_of(), save="step").trained
    fit(tmp_path / "epochs", loader_of(), save="epoch")
    results = on_two_ranks(distributed, tmp_path)
    for rank, (runs, samplers, _) in enumerate(results):
        assert [trained for trained, _ in runs] + samplers == [planned(rank, 2)] * 5
    (trained, validated), (other, other_validated) = (runs[0] for runs, _, _ in results)
    check_epochs(trained, other)
    check_batches(validated[0] + other_validated[0], SIZES, BUDGET)
    check_epochs(alone[:STEPS], *(grown for _, _, grown in results))

    steps = len(trained) // EPOCHS
    for folder, stop in ("0", steps + 2), ("2", steps):
        check_epochs(trained[:stop], other[:stop], fit(tmp_path / folder, loader_of(), stop).trained)
    with pytest.raises(RuntimeError, match="Resume on as many ranks as before"):
        fit(tmp_path / "0", loader_of(), steps)
