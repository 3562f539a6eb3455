"""The data set of the trainers' tests, and the batches that each rank must get of it."""

import numpy as np
from torch.utils.data import DataLoader

from tests.oracles.batching import check_batches
from trajops import BudgetBatchSampler, BudgetLoader

SIZES, BUDGET, EPOCHS = np.random.default_rng(0).integers(1, 40, 120).tolist(), 180, 3
# A spawned rank would spawn its workers too, which takes seconds.
WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}
WORKERS = [{}, WORKER, WORKER | {"persistent_workers": True}]


def loader_of(**options):
    return BudgetLoader(range(len(SIZES)), SIZES, BUDGET, **options)


def sampled(kind=DataLoader, **options):
    return kind(range(len(SIZES)), batch_sampler=BudgetBatchSampler(SIZES, BUDGET), **options)


def planned(rank=0, world_size=1, epochs=EPOCHS):
    """`(epoch, batch)` for a whole run. Call it outside a process group."""
    sampler, run = BudgetBatchSampler(SIZES, BUDGET, rank=rank, world_size=world_size), []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        run += [(epoch, batch) for batch in sampler]
    return run


def check_epochs(*runs):
    """Together they serve each item once in each epoch, and no two epochs are alike."""
    epochs = [[batch for run in runs for at, batch in run if at == epoch] for epoch in range(EPOCHS)]
    for batches in epochs:
        check_batches(batches, SIZES, BUDGET)
    assert len(set(map(repr, epochs))) == EPOCHS
