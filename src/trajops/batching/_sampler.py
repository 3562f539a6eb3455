"""A `DataLoader`'s batch sampler that fills each batch up to its budgets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Sampler

from trajops._runtime.checks import TensorLike, check_bool, check_int, check_seed
from trajops._runtime.distributed import process_group_place
from trajops._runtime.state import check_state, fingerprint, seal_state
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching._items import check_items
from trajops.batching._layout import Layout
from trajops.batching._packer import pack
from trajops.batching._shuffle import generator_for
from trajops.batching._steps import arrange, can_share


@dataclass(frozen=True)
class _Plan:
    epoch: int
    batches: Layout  # This rank's.
    digest: str  # Of all ranks' batches.


@dataclass
class _Cursor:
    batch: int


class BudgetBatchSampler(Sampler[list[int]]):
    """Yields lists of ids, packed afresh for each epoch. Pass it to a `DataLoader` as `batch_sampler`.

    Args:
        sizes, budget, max_items, oversize: as in `pack_batches`.
        shuffle: whether each epoch has other batch-mates, in another order.
        drop_last: drop the batches that do not make a whole step of all ranks, instead of splitting others.
        seed: the same on all ranks.
        rank, world_size: by default those of `torch.distributed`. Ranks get equally many batches.

    >>> sampler = BudgetBatchSampler([6, 5, 4, 3, 2], budget=10, shuffle=False)
    >>> list(sampler)
    [[0, 2], [1, 3, 4]]
    """

    def __init__(
        self,
        sizes: TensorLike,
        budget: TensorLike,
        *,
        max_items: int | None = None,
        oversize: str = "error",
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._rank, self._ranks = _check_place(rank, world_size)
        self._shuffle, self._drop_last = check_bool("shuffle", shuffle), check_bool("drop_last", drop_last)
        self._seed = check_seed(seed)
        self._items = check_items(sizes, budget, max_items, oversize)
        self._built_for = {
            "sizes": fingerprint(self._items.sizes),
            "budget": self._items.budget.tolist(),
            "max_items": self._items.max_items,
            "dropped": len(self._items.dropped),
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "seed": self._seed,
            "world_size": self._ranks,
        }
        self._begun = False
        self._move_to(self._make_plan(0), 0)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Pack for this epoch. The next pass begins at batch `start`, and any later one at batch 0."""
        plan = self._plan_for(check_int("epoch", epoch, minimum=0))
        self._move_to(plan, check_int("start", start, minimum=0, maximum=len(plan.batches)))

    def __len__(self) -> int:
        """How many batches the pass under way yields in all, or else the next."""
        return len(self._plan.batches) - self._start

    def __iter__(self) -> Iterator[list[int]]:
        # A pass that was made but never begun does not use up `start`: loaders make such passes.
        if self._begun:
            self._start, self._begun = 0, False
        self._cursor = _Cursor(self._start)
        return self._serve(self._plan.batches, self._cursor)

    def _serve(self, batches: Layout, cursor: _Cursor) -> Iterator[list[int]]:
        if cursor is self._cursor:
            self._begun = True
        try:
            while cursor.batch < len(batches):
                cursor.batch += 1
                yield batches.batch(cursor.batch - 1).tolist()
        finally:
            if cursor is self._cursor:
                self._start = 0

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self._plan.epoch

    @property
    def dropped(self) -> Tensor:
        """The int64 ids that `oversize="drop"` left out."""
        return self._items.tensor(self._items.dropped.copy())

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its batches were yielded. One rank's state serves all ranks."""
        plan = self._plan
        return seal_state(
            "BudgetBatchSampler",
            1,
            self._built_for,
            epoch=plan.epoch,
            batch=self._cursor.batch,
            plan=plan.digest,
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass continues from there. A finished epoch does not undo `set_epoch` of the next."""
        state = check_state(state, "BudgetBatchSampler", 1, self._built_for, ("epoch", "batch", "plan"))
        plan = self._plan_for(check_int("state['epoch']", state["epoch"], minimum=0))
        if state["plan"] != plan.digest:
            raise ValueError(
                f"state was saved with other batches than epoch {plan.epoch} has here, so resuming would "
                "repeat some items and skip others; call set_epoch to begin an epoch instead"
            )
        batch = check_int("state['batch']", state["batch"], minimum=0, maximum=len(plan.batches))
        # StatefulDataLoader hands a state over late, after the set_epoch that was meant to follow it.
        moved_on = batch == len(plan.batches) and self.epoch == plan.epoch + 1 and not self._begun
        if not moved_on:
            self._move_to(plan, batch)

    def _move_to(self, plan: _Plan, start: int) -> None:
        self._plan, self._start, self._cursor, self._begun = plan, start, _Cursor(start), False

    def _plan_for(self, epoch: int) -> _Plan:
        if epoch == self._plan.epoch or not self._shuffle:
            return _Plan(epoch, self._plan.batches, self._plan.digest)
        return self._make_plan(epoch)

    @hidden_from_dynamo
    def _make_plan(self, epoch: int) -> _Plan:
        generator = generator_for(self._seed, epoch) if self._shuffle else None
        layout = pack(self._items, generator)
        if not self._drop_last and not can_share(layout, self._ranks):
            layout = self._shareable_packing()
        layout, table = arrange(layout, self._items, self._ranks, self._drop_last, generator)
        digest = fingerprint(np.array([fingerprint(part) for part in (layout.ids, layout.offsets, table)]))
        return _Plan(epoch, layout.select(table[:, self._rank]), digest)

    def _shareable_packing(self) -> Layout:
        """A packing that does not depend on the epoch: if construction finds one, so does every epoch."""
        layout = pack(self._items)
        if self._shuffle and not can_share(layout, self._ranks):
            layout = pack(self._items, generator_for(self._seed, 0))
        if not can_share(layout, self._ranks):
            raise ValueError(
                f"{len(layout.ids):,} items in {len(layout):,} batches cannot give each of world_size = "
                f"{self._ranks} ranks equally many batches; pass drop_last=True, or raise the budget"
            )
        return layout


def _check_place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    group = process_group_place()
    if group is None and (rank is None) != (world_size is None) and world_size != 1 and rank != 0:
        raise ValueError(
            "rank and world_size must be given together where torch.distributed is not initialised, "
            f"got rank={rank!r} and world_size={world_size!r}"
        )
    default_rank, default_size = group or (0, 1)
    ranks = check_int("world_size", default_size if world_size is None else world_size, minimum=1)
    return check_int("rank", default_rank if rank is None else rank, minimum=0, maximum=ranks - 1), ranks
