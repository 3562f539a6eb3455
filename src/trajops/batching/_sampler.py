"""A `DataLoader`'s batch sampler that fills each batch up to its budgets."""

import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils.data import Sampler

from trajops._runtime.checks import TensorLike, check_bool, check_int, check_seed
from trajops._runtime.distributed import process_group_place
from trajops._runtime.state import check_state, seal_state
from trajops.batching._amounts import digest_of
from trajops.batching._items import check_items, check_options
from trajops.batching._plans import Order, Plan, Planner

_KIND, _VERSION = "BudgetBatchSampler", 1


@dataclass
class _Pass:
    """The pass under way, or else the next. Loaders make passes that they begin late, or never."""

    plan: Plan
    start: int
    step: int
    loaded: bool  # Whether a saved state set `start`.
    made: bool = False
    begun: bool = False
    ended: bool = False
    overtaken: bool = False  # Whether a trainer set another epoch after it had begun.


class BudgetBatchSampler(Sampler[list[int]]):
    """Yields lists of ids, packed afresh for each epoch. Pass it to a `DataLoader` as `batch_sampler`.

    Every epoch has the same number of batches. Lightning and Accelerate call `set_epoch` themselves.

    Args:
        sizes, budget, max_items, oversize, padded, multiple_of: as in `pack_batches`.
        shuffle: whether each epoch groups the items differently, and in a different order.
        drop_last: if the batches do not divide evenly among the ranks, drop the rest. By default some are
            split instead.
        seed: the seed of the shuffle. It must be the same on all ranks.
        rank, world_size: by default those of `torch.distributed`, which may be initialised later. Ranks get
            equally many batches.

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
        padded: bool = False,
        multiple_of: int = 1,
    ) -> None:
        self._rank, ranks = _check_place(rank, world_size)
        self._awaits_group = rank is None and world_size is None
        self._order = order = Order(
            check_bool("shuffle", shuffle), check_bool("drop_last", drop_last), check_seed(seed)
        )
        self._items = items = check_items(
            sizes, budget, check_options(max_items, oversize, padded, multiple_of)
        )
        self._arguments = {
            "sizes": digest_of(items.given),
            "budget": items.given_budget,
            "max_items": items.max_items,
            "dropped": len(items.dropped),
            "shuffle": order.shuffle,
            "drop_last": order.drop_last,
            "seed": order.seed,
            **({"padded": True, "multiple_of": items.options.multiple_of} if padded else {}),
        }
        self._planner = Planner(items, order, ranks)
        self._pass = _Pass(self._planner.plan(0), start=0, step=0, loaded=False)
        self._gave_a_short_length = self._has_a_trainer = False

    def set_epoch(self, epoch: int, start: int | None = None) -> None:
        """Pack for this epoch. The next pass begins at batch `start`, and any later one at batch 0.

        By default `start` is 0. But if a state of this epoch was just loaded, its position is kept.
        """
        self._join_group()
        epoch, current = check_int("epoch", epoch, minimum=0), self._pass
        if start is None and current.loaded and not current.begun:
            if epoch == self.epoch:
                return
            if epoch < self.epoch:
                warnings.warn(
                    f"set_epoch({epoch}) discards the state of epoch {self.epoch} that was just loaded; "
                    "under Accelerate, load it first and then call trajops.interop.accelerate.prepare",
                    stacklevel=2,
                )
        plan = next(self._plans_of(epoch))
        start = 0 if start is None else check_int("start", start, minimum=0, maximum=len(plan))
        self._move_to(plan, start, loaded=False)

    def __len__(self) -> int:
        """An epoch's batches, less those before `start`, or before a loaded place until it is iterated."""
        self._join_group()
        current = self._pass
        if current.loaded and current.made:  # Lightning asks now, and keeps the answer for all epochs.
            return max(len(current.plan), self._planner.steps) * len(self._served_ranks())
        self._gave_a_short_length |= current.start > 0
        return (len(current.plan) - current.start) * len(self._served_ranks())

    def __iter__(self) -> Iterator[list[int]]:
        self._join_group()
        last = self._pass
        start = 0 if last.begun else last.start
        self._pass = _Pass(last.plan, start, start, loaded=last.loaded and not last.begun, made=True)
        return self._serve(self._pass, self._served_ranks())

    def _serve(self, this: _Pass, ranks: range) -> Iterator[list[int]]:
        this.begun, plan = True, this.plan
        try:
            while this.step < len(plan):
                if this.overtaken:
                    this.overtaken = False
                    _warn_of_early_workers(self.epoch, f"keeps the order of epoch {plan.epoch}")
                this.step += 1
                for rank in ranks:
                    yield plan.batches.batch(plan.table.item(this.step - 1, rank)).tolist()
        finally:
            this.start, this.ended = 0, True

    def _served_ranks(self) -> range:
        """This rank, or all of them for Accelerate, which deals the batches out to the ranks itself.

        Only the call stack tells: Accelerate leaves no mark on a sampler that it wraps.
        """
        callers = _calling_classes() if self._planner.ranks > 1 else set()
        if "DataLoaderDispatcher" in callers:
            warnings.warn(
                "Accelerate's dispatch_batches joins the ranks' batches and cuts them anew, so they may "
                "exceed the budget; set dispatch_batches=False",
                stacklevel=3,
            )
        if callers & {"BatchSamplerShard", "DataLoaderDispatcher"}:
            return range(self._planner.ranks)
        return range(self._rank, self._rank + 1)

    @cached_property  # A subclass may set its own.
    def sampler(self) -> SimpleNamespace:
        """Where Lightning and Accelerate look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self._set_epoch_for_a_trainer)

    def _set_epoch_for_a_trainer(self, epoch: int) -> None:
        """Lightning's first call comes after it has read the length, and started the loader's workers."""
        first = not self._has_a_trainer and "DataLoaderShard" not in _calling_classes()  # That is Accelerate.
        self._has_a_trainer, current = True, self._pass
        if first and self._gave_a_short_length:
            warnings.warn(
                "len(sampler) was read in mid-epoch, and Lightning would cut every later epoch to that "
                "length. To resume, use torchdata's StatefulDataLoader in place of DataLoader, and leave "
                "the sampler's state to it",
                stacklevel=2,
            )
        if first and current.begun and epoch != self.epoch:
            current.overtaken = self._order.shuffle  # It matters only if the trainer goes on with this pass.
            if current.loaded:
                _warn_of_early_workers(epoch, "will be empty")
        if epoch != self.epoch or not current.begun or current.ended:  # A pass under way keeps its place.
            self.set_epoch(epoch)

    @property
    def epoch(self) -> int:
        """The epoch that was last set or loaded."""
        return self._pass.plan.epoch

    @property
    def dropped(self) -> Tensor:
        """The int64 ids that `oversize="drop"` left out."""
        return self._items.tensor(self._items.dropped.copy())

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its batches were yielded. One rank's state serves all ranks."""
        built_for, current = self._built_for(), self._pass
        return seal_state(
            _KIND, _VERSION, built_for, epoch=self.epoch, batch=current.step, plan=current.plan.digest
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`.

        If that is the end of an epoch, and `set_epoch` has already set the next one, nothing changes.
        """
        state = check_state(state, _KIND, _VERSION, self._built_for(), ("epoch", "batch", "plan"))
        epoch = check_int("state['epoch']", state["epoch"], minimum=0)
        plan = next((plan for plan in self._plans_of(epoch) if plan.digest == state["plan"]), None)
        if plan is None:
            raise ValueError(
                f"state was saved with other batches than epoch {epoch} has here, so resuming would "
                "repeat some items and skip others; call set_epoch to begin an epoch instead"
            )
        batch = check_int("state['batch']", state["batch"], minimum=0, maximum=len(plan))
        # StatefulDataLoader hands a state over late, after the set_epoch that was meant to follow it.
        moved_on = batch == len(plan) and self.epoch == epoch + 1 and not self._pass.begun
        if not moved_on:
            self._move_to(plan, batch, loaded=True)

    def _built_for(self) -> dict[str, Any]:
        self._join_group()
        return {**self._arguments, "world_size": self._planner.ranks}

    def _move_to(self, plan: Plan, start: int, *, loaded: bool) -> None:
        if self._pass.begun:
            self._pass = _Pass(plan, start, start, loaded)
        else:  # A resumed Lightning makes its pass first, and then sets the epoch.
            waiting = self._pass
            waiting.plan, waiting.start, waiting.step, waiting.loaded = plan, start, start, loaded
            waiting.made = False

    def _plans_of(self, epoch: int) -> Iterator[Plan]:
        """The plan to serve for this epoch, and then the others that a saved state may refer to."""
        if epoch == self.epoch or not self._order.shuffle:
            yield replace(self._pass.plan, epoch=epoch)
        yield self._planner.plan(epoch)
        yield self._planner.plan_of_any_length(epoch)

    def _join_group(self) -> None:
        """Take the rank in a process group that has appeared since construction."""
        if not self._awaits_group or (group := process_group_place()) is None:
            return
        rank, ranks = group
        if ranks != self._planner.ranks:
            if self._pass.loaded and not self._pass.begun:
                raise ValueError(
                    f"state was saved for world_size = 1, but the process group now has {ranks} ranks"
                )
            planner = Planner(self._items, self._order, ranks)
            start = 0 if self._pass.begun else check_int("start", self._pass.start, maximum=planner.steps)
            self._planner, self._pass = planner, _Pass(planner.plan(self.epoch), start, start, loaded=False)
        self._rank, self._awaits_group = rank, False


def _warn_of_early_workers(epoch: int, outcome: str) -> None:
    warnings.warn(
        f"the loader's workers began before the resumed epoch {epoch} was set, so it {outcome}; "
        "with num_workers=0 it has its own batches",
        stacklevel=3,
    )


def _calling_classes() -> set[str]:
    return {frame.f_code.co_qualname.partition(".")[0] for frame, _ in traceback.walk_stack(None)}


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
