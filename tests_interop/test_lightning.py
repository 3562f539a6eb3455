from collections import defaultdict

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.batching.test_epochs import SIZES, sampler_of
from tests.batching.test_sampler import epoch_of
from tests.oracles.batching import check_batches
from tests_interop.two_ranks import on_two_ranks

EPOCHS, STEPS = 5, 45


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.validated = defaultdict(list), defaultdict(list)

    def training_step(self, batch):
        self.trained[self.current_epoch].append(batch.tolist())
        return self.weight * len(batch)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated[self.current_epoch].append(batch.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(folder, kind=DataLoader, workers=0, resume=None, save=None, **options):
    """The batches of each epoch, in training and in validation. The samplers are built first."""
    loaders = [kind(range(200), batch_sampler=sampler_of(), num_workers=workers)]
    loaders.append(DataLoader(range(200), batch_sampler=sampler_of(shuffle=False)))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **save or {}) if not resume else None
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=saver,
        enable_checkpointing=not resume,
        **quiet,
        **options,
    )
    trainer.fit(model := Recorder(), *loaders, ckpt_path=resume and folder / f"step={resume}.ckpt")
    return dict(model.trained), dict(model.validated)


def planned(**place):
    return {epoch: epoch_of([sampler_of(**place)], epoch)[0] for epoch in range(EPOCHS)}


def after(step, epochs):
    steps = len(epochs[0])
    return {
        epoch: batches[max(step - epoch * steps, 0) :]
        for epoch, batches in epochs.items()
        if step < (epoch + 1) * steps
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_each_epoch_has_its_own_batches_and_a_validation(workers, tmp_path):
    trained, validated = fit(tmp_path, workers=workers)
    assert trained == planned()
    assert len(set(map(repr, trained.values()))) == len(validated) == EPOCHS
    for batches in (*trained.values(), *validated.values()):
        check_batches(batches, SIZES, [100, 100])


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_resume_between_epochs(kind, tmp_path):
    fit(tmp_path, kind)
    trained, validated = fit(tmp_path, kind, resume=2 * STEPS)
    assert trained == after(2 * STEPS, planned())
    assert set(validated) >= {2, 3, 4}
    with pytest.warns(UserWarning, match="keeps the order of epoch 0"):
        trained, _ = fit(tmp_path, kind, workers=1, resume=2 * STEPS)
    assert trained == after(2 * STEPS, planned()) | {2: planned()[0]}


def test_workers_that_resume_after_an_epochs_last_step_are_warned_of(tmp_path):
    fit(tmp_path, StatefulDataLoader, workers=1, save={"every_n_train_steps": STEPS})
    with pytest.warns(UserWarning, match="epoch 2 was set, so it will be empty"):
        trained, _ = fit(tmp_path, StatefulDataLoader, workers=1, resume=2 * STEPS)
    assert trained == after(3 * STEPS, planned())


@pytest.mark.filterwarnings("error:the loader's workers", "error:len.sampler.")
@pytest.mark.parametrize(("step", "workers"), [(15, 0), (60, 0), (90, 0), (15, 1), (60, 1)])
def test_a_stateful_loader_resumes_in_mid_epoch(workers, step, tmp_path):
    fit(tmp_path, StatefulDataLoader, workers, save={"every_n_train_steps": 15})
    trained, validated = fit(tmp_path, StatefulDataLoader, workers, resume=step)
    assert trained == after(step, planned())
    assert set(validated) >= set(trained)


def test_a_plain_loader_in_mid_epoch_is_warned_of(tmp_path):
    fit(tmp_path, save={"every_n_train_steps": 15})
    with pytest.warns(UserWarning, match="dataloader is not resumable"):
        fit(tmp_path, resume=60)


def distributed(folder):
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    whole = fit(folder, StatefulDataLoader, save={"every_n_train_steps": 30}, **options)
    resumed, _ = fit(folder, StatefulDataLoader, resume=30, **options)
    plain = fit(folder / "plain", **options)
    with pytest.raises(TypeError, match=r"Trainer\(use_distributed_sampler=False\)"):
        fit(folder / "refused", devices=2, strategy="ddp")
    return whole, resumed, plain


def test_two_ranks_share_every_epoch_and_resume(tmp_path):
    results = on_two_ranks(distributed, tmp_path)
    for rank, (whole, resumed, plain) in enumerate(results):
        assert whole == plain
        assert whole[0] == planned(rank=rank, world_size=2)
        assert resumed == after(30, whole[0])
    for first, second in zip(results[0][0], results[1][0], strict=True):
        for epoch in range(EPOCHS):
            assert len(first[epoch]) == len(second[epoch])
            check_batches(first[epoch] + second[epoch], SIZES, [100, 100])
