"""Prepares a loader with a `BudgetBatchSampler` for Accelerate."""

from typing import Any

from torch.utils.data import DataLoader

from trajops import BudgetBatchSampler
from trajops._runtime.checks import describe

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: DataLoader) -> DataLoader:
    """`accelerator.prepare(loader)`, but the epochs count on from the sampler's, and not from 0.

    So a state that the sampler loaded before this call holds. Settings that would cut batches anew raise.
    """
    sampler = getattr(loader, "batch_sampler", None)
    if not isinstance(sampler, BudgetBatchSampler):
        raise TypeError(f"loader's batch_sampler must be a BudgetBatchSampler, got {describe(sampler)}")
    if accelerator.split_batches or accelerator.dispatch_batches:
        raise ValueError(
            "accelerator must have neither split_batches nor dispatch_batches, which ignore the budgets"
        )
    prepared = accelerator.prepare(loader)
    prepared.set_epoch(sampler.epoch)
    return prepared
