"""Prepares a `BudgetLoader` for Accelerate."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from trajops import BudgetBatchSampler, BudgetLoader
from trajops._runtime.checks import describe

__all__ = ["prepare"]

_OWN_OPTIONS = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}


def prepare(accelerator: Any, loader: DataLoader) -> BudgetLoader:
    """Use this in place of `accelerator.prepare(loader)`. The result shares its position with `loader`.

    Batches then go to the accelerator's device, `save_state` and `load_state` cover the loader, `accumulate`
    steps at an epoch's last batch, and the ranks of one tensor- or context-parallel replica get the same
    batch.

    No item is repeated, so `gather_for_metrics` drops none.

    Args:
        accelerator: an `Accelerator` with neither `split_batches` nor `dispatch_batches`.
        loader: a `BudgetLoader`, or a `DataLoader` whose `batch_sampler` is a `BudgetBatchSampler`.
    """
    sampler = getattr(loader, "batch_sampler", None)
    if not isinstance(loader, BudgetLoader) and not isinstance(sampler, BudgetBatchSampler):
        raise TypeError(
            f"loader must be a BudgetLoader, or its batch_sampler must be a BudgetBatchSampler, "
            f"got {describe(loader)}"
        )
    if accelerator.split_batches or accelerator.dispatch_batches:
        raise ValueError(
            "accelerator must have neither split_batches nor dispatch_batches, which ignore the budgets"
        )
    prepared, (rank, ranks) = object.__new__(_Prepared), _data_parallel_place(accelerator)
    if isinstance(sampler, BudgetBatchSampler):
        if sampler._schedule.is_placed_by_hand and sampler._schedule.planner.ranks != ranks:
            raise ValueError(
                f"the sampler has world_size = {sampler._schedule.planner.ranks} for {ranks} processes; "
                "leave rank and world_size at their defaults"
            )
        names = inspect.signature(DataLoader).parameters.keys() - _OWN_OPTIONS
        prepared._follow(sampler._schedule, loader.dataset, {name: getattr(loader, name) for name in names})
    else:
        prepared.__dict__ = loader.__dict__
    if not prepared._schedule.is_placed_by_hand:
        prepared._schedule.place(rank, ranks)
    prepared._accelerator = accelerator
    return accelerator.prepare_data_loader(prepared)


def _data_parallel_place(accelerator: Any) -> tuple[int, int]:
    mesh = getattr(accelerator.state, "ds_device_mesh", None) or accelerator.torch_device_mesh
    shared = math.prod(mesh[name].size() for name in ("tp", "cp") if mesh and name in mesh.mesh_dim_names)
    return accelerator.process_index // shared, accelerator.num_processes // shared


class _Prepared(BudgetLoader):
    """It has the attributes that Accelerate reads of its own loaders."""

    _accelerator: Any
    _is_accelerate_prepared = use_stateful_dataloader = True
    end_of_dataloader, remainder = False, 0  # No item is repeated, so `gather_for_metrics` has none to drop.

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        from accelerate.utils import send_to_device

        accelerator, self.end_of_dataloader = self._accelerator, False
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in super().__iter__():
                reached = self._schedule.reached
                self.end_of_dataloader = reached.step == len(self._schedule.plan_at(reached))
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch
        finally:
            if self._pass is None:  # Else this was a peek inside a pass, which goes on.
                accelerator.gradient_state._remove_dataloader(self)
