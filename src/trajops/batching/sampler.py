"""`BudgetBatchSampler`. It cannot see what a loop consumes, and refuses uses in which that matters."""

import multiprocessing
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn

from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from trajops._runtime.checks import TensorLike
from trajops._runtime.distributed import process_group_place
from trajops._runtime.state import seal_state
from trajops.batching.plans import check_order
from trajops.batching.schedule import SAMPLER_KIND, SAMPLER_VERSION, Position, Schedule
from trajops.batching.sizes import check_items, check_options

_SHARED_AGAIN = "Accelerate would share out each rank's batches again, and lose the rest"


# With these bases, Lightning and Accelerate leave `DataLoader(sampler=s, batch_size=None)` as it is.
class BudgetBatchSampler(BatchSampler, DistributedSampler):
    """Yields the lists of ids that a `BudgetLoader` would load. Pass it to a `DataLoader` as `batch_sampler`.

    With a trainer, or to resume with workers, use `BudgetLoader`: a sampler cannot see which batches were
    consumed.

    If `set_epoch` is never called, each whole pass moves on to the next epoch. Before the last batch of their
    first pass, the ranks check that their arguments agree, and wait for each other to do so.

    It reshuffles even under Lightning's `overfit_batches`. `set_epoch`'s `start` counts the batches of the
    installed version, which an upgrade may change.

    Args:
        sizes, budget, max_items, oversize, padded, multiple_of: as in `pack_batches`.
        shuffle, drop_last, seed, rank, world_size: as in `BudgetLoader`.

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
        order = check_order(shuffle, drop_last, seed)
        items = check_items(sizes, budget, check_options(max_items, oversize, padded, multiple_of))
        self._schedule = Schedule(items, order, rank, world_size)
        self._moves_on = True  # Until `set_epoch` is called.
        self._seen = _Seen()

    def set_epoch(self, epoch: int, start: int | None = None) -> None:
        """Pack for this epoch. The next pass begins at batch `start`, and any later one at batch 0.

        By default `start` is 0. But if a state of this epoch was just loaded, its position is kept.
        """
        before = self._join_group().next
        self._schedule.set_epoch(epoch, start)
        after = self._schedule.next
        self._moves_on, self._seen.is_ahead = False, False
        self._seen.went_back |= (after.epoch, after.step) < (before.epoch, before.step)

    def __len__(self) -> int:
        """An epoch's batches, less those before `start`, or before a loaded place until it is iterated."""
        schedule = self._join_group()
        begin = schedule.next
        steps = schedule.planner.steps if begin.plan is None else len(begin.plan)
        if begin.state is not None and self._seen.unbegun_passes:  # Lightning asks now, for all epochs.
            return max(steps, schedule.planner.steps)
        self._seen.short_length |= begin.step > 0
        return steps - begin.step

    def __iter__(self) -> Iterator[list[int]]:
        schedule = self._join_group()
        if schedule.planner.ranks > 1 and not schedule.is_placed_by_hand and _accelerate_runs():
            _refuse(_SHARED_AGAIN)
        self._seen.unbegun_passes += 1
        return _Pass(self._serve(), self._seen)

    def _serve(self) -> Iterator[list[int]]:
        schedule, seen = self._schedule, self._seen
        begin = schedule.next
        plan = schedule.plan_at(begin)
        # A DataLoader with workers makes its first pass twice.
        seen.prefetches |= seen.unbegun_passes > 1 and bool(multiprocessing.active_children())
        seen.unbegun_passes, seen.went_back, seen.is_ahead, seen.first_pass = 0, False, True, begin
        schedule.next = rest = Position(begin.epoch)
        schedule.reached = here = Position(begin.epoch, begin.step, plan)
        for batch in schedule.batches(plan, begin.step):
            here.step += 1
            if here.step == len(plan) and here.step > begin.step + 1:
                schedule.check_ranks_agree(begin.epoch)
            yield batch
        schedule.check_ranks_agree(begin.epoch)
        if self._moves_on and schedule.next is rest:
            schedule.next = schedule.reached = Position(begin.epoch + 1)

    @cached_property
    def sampler(self) -> SimpleNamespace:  # type: ignore[override]
        """Where Lightning and Accelerate look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self._set_epoch_for_a_trainer)

    def _set_epoch_for_a_trainer(self, epoch: int) -> None:
        seen, begun = self._seen, self._seen.first_pass
        is_first, seen.has_trainer = not seen.has_trainer, True
        if seen.went_back or (is_first and epoch < self.epoch and begun is None):
            _refuse(f"the trainer counts from epoch {epoch}, and would discard the position that was set")
        if is_first and seen.short_length:
            _refuse(
                "len(sampler) was read in mid-epoch, and the trainer would cut every later epoch that short"
            )
        if is_first and (seen.prefetches or seen.is_stateful) and begun is not None:
            if begun.epoch != epoch and (self._schedule.order.shuffle or begun.step):
                _refuse(f"the workers began epoch {begun.epoch} before the trainer set epoch {epoch}")
            self._moves_on = False
            self._schedule.next = Position(epoch)  # The pass under way keeps its place.
        else:
            self.set_epoch(epoch)
            seen.went_back = False

    @property
    def batch_size(self) -> NoReturn:  # type: ignore[override]
        """There is none. Lightning and Accelerate ask for it only to share the batches out again."""
        if (group := process_group_place()) is not None and group[1] > 1 and _accelerate_runs():
            _refuse(_SHARED_AGAIN)
        raise AttributeError("a BudgetBatchSampler has no batch_size")

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """The epoch of the pass under way, or else of the next."""
        return self._schedule.reached.epoch

    @property
    def dropped(self) -> Tensor:
        """The int64 ids that `oversize="drop"` left out."""
        return self._schedule.items.tensor(self._schedule.items.dropped.copy())

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its batches were yielded. One rank's state serves all ranks.

        It raises if a loader has read ahead of its loop, unless that is torchdata's `StatefulDataLoader`.
        """
        schedule, seen = self._join_group(), self._seen
        reads_ahead = _accelerate_runs() and seen.has_trainer
        reads_ahead |= seen.prefetches and bool(multiprocessing.active_children())
        if seen.is_ahead and reads_ahead and not seen.is_stateful:
            _refuse(
                "the loader reads ahead of your loop, so resuming from the sampler's state would lose batches"
            )
        position, built_for = schedule.reached, schedule.arguments | {"world_size": schedule.planner.ranks}
        digest = schedule.plan_at(position).digest
        return seal_state(
            SAMPLER_KIND, SAMPLER_VERSION, built_for, epoch=position.epoch, batch=position.step, plan=digest
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`.

        If that is the end of an epoch, and `set_epoch` has already set the next one, nothing changes.
        """
        schedule = self._schedule
        schedule.join_group()
        position = schedule.read_sampler_state(state, schedule.planner)
        # StatefulDataLoader hands a state over late, after the set_epoch that was meant to follow it.
        is_over = position.step == len(schedule.plan_at(position))
        if not (is_over and schedule.next is schedule.reached and self.epoch == position.epoch + 1):
            schedule.next = schedule.reached = position
        self._seen.unbegun_passes, self._seen.is_ahead = 0, False

    def _join_group(self) -> Schedule:
        self._schedule.join_group()
        if self._schedule.is_stale():
            _refuse(
                f"state was saved for world_size = 1, but the process group now has "
                f"{self._schedule.planner.ranks} ranks"
            )
        return self._schedule


class _Seen:
    """What the sampler has observed of its use."""

    unbegun_passes = 0  # Iterators made since the last one began.
    first_pass: Position | None = None
    prefetches = False  # A loader with workers reads it.
    is_stateful = False  # That loader is torchdata's, which keeps each state with its batch.
    is_ahead = False  # A pass has begun since the position was last set.
    has_trainer = False
    went_back = False  # `set_epoch` discarded a later position, from which no pass had begun.
    short_length = False


class _Pass(Iterator[list[int]]):
    """Only torchdata asks an iterator for a state, which is how the sampler knows it."""

    def __init__(self, batches: Iterator[list[int]], seen: _Seen) -> None:
        self._batches, self._seen = batches, seen

    def __next__(self) -> list[int]:
        return next(self._batches)

    def state_dict(self) -> dict[str, Any]:
        self._seen.is_stateful = True
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen.is_stateful = True


def _accelerate_runs() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized()


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"{cause}. Use trajops.BudgetLoader in place of a DataLoader with a BudgetBatchSampler; under "
        "Accelerate, give either to trajops.interop.accelerate.prepare"
    )
