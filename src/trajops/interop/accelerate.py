"""Prepares a loader with a `BudgetBatchSampler` for Accelerate."""

from typing import Any

from torch.utils.data import DataLoader

from trajops import BudgetBatchSampler
from trajops._runtime.checks import describe

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: DataLoader) -> DataLoader:
    """`accelerator.prepare(loader)`, but the epochs count on from the sampler's, and not from 0.

    So the place that `set_epoch` or `load_state_dict` gave the sampler before this call holds. Settings that
    would cut batches anew raise.
    """
    sampler = getattr(loader, "batch_sampler", None)
    if not isinstance(sampler, BudgetBatchSampler):
        raise TypeError(f"loader's batch_sampler must be a BudgetBatchSampler, got {describe(sampler)}")
    if accelerator.split_batches or accelerator.dispatch_batches:
        raise ValueError(
            "accelerator must have neither split_batches nor dispatch_batches, which ignore the budgets"
        )
    iter(sampler)  # The state is now that of the next pass, and not of one that has run.
    state = sampler.state_dict()
    if (ranks := state["built_for"]["world_size"]) % accelerator.num_processes:
        raise ValueError(
            f"the sampler has world_size = {ranks} for {accelerator.num_processes} processes, so Accelerate "
            "would repeat batches; leave rank and world_size at their defaults"
        )
    if state["batch"]:
        sampler.load_state_dict(state)  # Accelerate's `set_epoch` keeps a loaded place, but not a `start`.
    prepared = accelerator.prepare(loader)
    prepared.set_epoch(sampler.epoch)
    return prepared
