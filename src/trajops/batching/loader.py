"""`BudgetLoader`: its passes, its state, and what it shows to trainers that would rebuild a `DataLoader`."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trajops._runtime.checks import TensorLike, check_int, describe
from trajops._runtime.distributed import digest_of
from trajops._runtime.state import check_state, seal_state
from trajops.batching.plans import Planner, check_order
from trajops.batching.schedule import SAMPLER_KIND, Position, Schedule
from trajops.batching.sizes import check_items, check_options
from trajops.batching.state import read_bits

_KIND, _VERSION = "BudgetLoader", 1


class BudgetLoader(DataLoader):
    """A `DataLoader` whose batches fill a budget. It owns the epoch, the rank and the position.

    Each pass is the next epoch, packed afresh, unless `set_epoch` named one or a state was loaded. A pass
    that is left after its first batch was a peek: the next begins where it began. A pass that is left later
    uses up its epoch.

    Every epoch has `len(loader)` batches on each rank, and serves each item once. After its first batch, the
    ranks check once that their arguments agree, and wait for each other to do so.

    The number of batches is fixed when it is built: for a large dataset, 0.2% more than one packing needs. A
    state also loads after an upgrade that packs differently.

    Args:
        dataset: indexed by the ids of `sizes`.
        sizes, budget, max_items, oversize, padded, multiple_of: as in `pack_batches`.
        shuffle: whether each epoch groups the items differently, and in a different order.
        drop_last: if the batches do not divide evenly among the ranks, drop the rest. By default some are
            split instead.
        seed: the seed of the shuffle. It must be the same on all ranks.
        rank, world_size: by default those of `torch.distributed`, which may be initialised later.
        loader_options: those of `DataLoader`, such as `collate_fn`, `num_workers` and `pin_memory`.

    >>> words = ["planet", "earth", "moon", "sun", "io"]
    >>> list(BudgetLoader(words, [6, 5, 4, 3, 2], budget=10, shuffle=False))
    [['planet', 'moon'], ['earth', 'sun', 'io']]
    """

    def __init__(
        self,
        dataset: Any,
        sizes: TensorLike,
        budget: TensorLike,
        *,
        max_items: int | None = None,
        oversize: str = "error",
        padded: bool = False,
        multiple_of: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        **loader_options: Any,
    ) -> None:
        order = check_order(shuffle, drop_last, seed)
        items = check_items(sizes, budget, check_options(max_items, oversize, padded, multiple_of))
        self._follow(Schedule(items, order, rank, world_size), dataset, loader_options)

    def _follow(self, schedule: Schedule, dataset: Any, options: dict[str, Any]) -> None:
        for name in "batch_size", "sampler", "batch_sampler":
            if name in options:
                raise TypeError(f"BudgetLoader takes no {name}, as it chooses the batches by their budget")
        if not options.get("in_order", True):
            raise ValueError("in_order must be True, or a state could not tell which batches were received")
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"dataset must take an index, got {describe(dataset)}; for a stream, see stream_batches"
            )
        if isinstance(dataset, Sized) and len(dataset) != len(schedule.items.sizes):
            raise ValueError(
                f"sizes must have an entry for each of the dataset's {len(dataset):,} items, "
                f"got {len(schedule.items.sizes):,}"
            )
        self._schedule = schedule
        self._pass: Position | None = None  # How far the pass under way has come.
        self._resumed_at: Position | None = None  # Where Lightning resumed, if it named a later epoch.
        self._extra_epochs = 0  # How far Lightning's count of epochs is ahead of the loader's.
        self._cut_at = 0  # After how many batches Lightning's `limit_train_batches` ends an epoch, if known.
        # Workers' seeds come from here. Drawn from torch's own generator, they would shift a resumed run's
        # dropout.
        self._seeds = None if options.get("generator") else torch.Generator("cpu")
        self._feed = _Feed(self)
        options = {**options, "generator": self._seeds or options["generator"]}
        super().__init__(dataset, batch_sampler=self._feed, **options)
        vars(self)["sampler"] = _LightningsSampler(self)
        self._skip_an_ended_epoch()  # A sampler's schedule may have loaded one.

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        self._join_group()
        return self._schedule.planner.steps

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next pass."""
        return (self._pass or self._schedule.next).epoch

    @property
    def dropped(self) -> Tensor:
        """The int64 ids that `oversize="drop"` left out."""
        return self._schedule.items.tensor(self._schedule.items.dropped.copy())

    def set_epoch(self, epoch: int) -> None:
        """Make this the epoch of the next pass. If a state of it was just loaded, its position is kept."""
        self._join_group()
        loaded = self._schedule.reached
        if loaded.state is not None and loaded.epoch == check_int("epoch", epoch):
            self._schedule.next = loaded
        self._schedule.set_epoch(epoch)
        self._pass, self._feed.is_lent = None, False

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that nothing starts before the first batch: Lightning sets the epoch after `iter`.
        self._join_group()
        schedule, begin = self._schedule, self._schedule.next
        plan, self._feed.is_lent = schedule.plan_at(begin), False
        here = Position(begin.epoch, begin.step, plan)
        try:
            while here.step < len(plan):
                self._pass = here
                for batch in self._fetch(here):
                    here.step += 1
                    schedule.reached = here
                    yield batch
                    if here.step == begin.step + 1:
                        self._use_up(begin)
                        schedule.check_ranks_agree(begin.epoch)
                    if self._pass is not here:  # Another pass has had the workers, so fetch anew.
                        break
            self._use_up(begin)
        finally:
            self._pass = None if self._pass is here else self._pass

    def _fetch(self, position: Position) -> Iterator[Any]:
        schedule = self._schedule
        if self._seeds is not None:
            key = torch.initial_seed(), schedule.order.seed, schedule.rank, position.epoch, position.step
            self._seeds.manual_seed(digest_of(str(key), 8))
        self._feed.position = position
        try:
            return super().__iter__()
        finally:
            self._feed.position = None

    def _use_up(self, begin: Position) -> None:
        if self._schedule.next is begin:
            self._schedule.next = Position(begin.epoch + 1)

    def _join_group(self) -> None:
        self._schedule.join_group()
        if self._schedule.is_stale():
            self.load_state_dict(self._schedule.next.state or {})

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and which items the loops of all ranks have received, whatever workers have fetched.

        One rank's state serves all. It does not cover the dataset's own randomness.
        """
        if self._feed.is_lent:
            raise RuntimeError(
                "BudgetLoader cannot count batches that are read through skip_first_batches. Leave that out: "
                "load_state_dict, and Accelerate's load_state, resume at the right batch"
            )
        self._join_group()
        position, count = self._schedule.reached, len(self._schedule.items.sizes)
        plan = self._schedule.plan_at(position)
        served = plan.served(position.step, count)
        return seal_state(
            _KIND,
            _VERSION,
            self._built_for(),
            epoch=position.epoch,
            batch=plan.steps_before + position.step,
            left=len(plan) - position.step,
            served=torch.from_numpy(np.packbits(served)),
            extra_epochs=self._extra_epochs,
            cut_at=self._cut_at,
            # To make the same plan again: its ranks and digest, and what was served before it was made.
            world_size=plan.table.shape[1],
            plan=plan.digest,
            batch_before=plan.steps_before,
            served_before=None
            if plan.served_before is None
            else torch.from_numpy(np.packbits(plan.served_before[served])),
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`, which may also be a `BudgetBatchSampler`'s.

        On another number of ranks, the rest of that epoch is packed anew, and serves each remaining item
        once.
        """
        schedule = self._schedule
        schedule.join_group()
        position = self._read_sampler_state(state) if _is_a_samplers(state) else self._read_state(state)
        self._extra_epochs, self._cut_at = (
            check_int(f"state[{key!r}]", state.get(key, 0), minimum=0) for key in ("extra_epochs", "cut_at")
        )
        schedule.next = schedule.reached = position
        self._pass, self._feed.is_lent = None, False
        self._skip_an_ended_epoch()

    def _skip_an_ended_epoch(self) -> None:
        loaded = self._schedule.next
        if loaded.plan is not None and loaded.step == len(loaded.plan):
            self._use_up(loaded)

    def _built_for(self) -> dict[str, Any]:
        # `drop_last` may change, as the last items of an epoch may be too few for more ranks.
        return {name: value for name, value in self._schedule.arguments.items() if name != "drop_last"}

    def _read_state(self, state: Mapping[str, Any]) -> Position:
        numbers = "epoch", "batch", "left", "world_size", "batch_before"
        check_state(state, _KIND, _VERSION, self._built_for(), (*numbers, "served", "plan", "served_before"))
        epoch, batch, left, ranks, before = (check_int(f"state[{k!r}]", state[k], minimum=0) for k in numbers)
        schedule, planner = self._schedule, self._schedule.planner
        served = read_bits(state, "served", len(schedule.items.sizes))
        if left and ranks == planner.ranks:
            if state["served_before"] is None:
                plan = schedule.plan_at(Position(epoch))
            else:
                earlier = served.copy()
                earlier[served] = read_bits(state, "served_before", int(served.sum()))
                plan = planner.plan_of_rest(epoch, earlier, before, batch - before + left)
            if plan.digest == state["plan"] and len(plan) == batch - before + left:
                return Position(epoch, batch - before, plan, state)
        if not served.any() and left:
            return Position(epoch, 0, schedule.plan_at(Position(epoch)), state)
        return Position(
            epoch, 0, planner.plan_of_rest(epoch, served if left else np.ones_like(served), batch), state
        )

    def _read_sampler_state(self, state: Mapping[str, Any]) -> Position:
        schedule, built_for = self._schedule, state.get("built_for")
        saved_ranks = built_for.get("world_size") if isinstance(built_for, Mapping) else None
        if check_int("the state's world_size", saved_ranks, minimum=1) == schedule.planner.ranks:
            return schedule.read_sampler_state(state, schedule.planner)
        old = schedule.read_sampler_state(state, Planner(schedule.items, schedule.order, saved_ranks or 1))
        plan, count = schedule.plan_at(old), len(schedule.items.sizes)
        served = plan.served(old.step, count) if old.step < len(plan) else np.ones(count, bool)
        return Position(old.epoch, 0, schedule.planner.plan_of_rest(old.epoch, served, old.step), state)

    def _fit_to_a_count(self, epoch: int) -> None:
        """`set_epoch` for Lightning, which counts the batches and ends each epoch after `len(self)`."""
        self._join_group()
        schedule, loaded = self._schedule, self._schedule.reached
        epoch = max(epoch - self._extra_epochs, 0)
        begin, self._resumed_at = self._resumed_at, None
        was_brief = begin is not None and epoch == begin.epoch + 1 and loaded.step <= begin.step + 1
        if was_brief and loaded.step < len(schedule.plan_at(loaded)):
            # Under `max_steps`, Lightning may resume with an epoch of one batch or none.
            self._extra_epochs += 1
            schedule.next, self._pass = Position(loaded.epoch, loaded.step, loaded.plan), None
            return
        is_ahead = loaded.state is not None and epoch > loaded.epoch
        if epoch == loaded.epoch + 1 and loaded.plan is not None and loaded.step < len(loaded.plan):
            if loaded.state is None:
                self._cut_at = loaded.step
            elif loaded.step != self._cut_at:
                # `max_steps` stopped that run inside an epoch. Lightning gives the rest of it a new number.
                self._extra_epochs += 1
                epoch -= 1
        if loaded.state is not None and epoch < loaded.epoch:
            raise RuntimeError(
                f"the trainer starts at epoch {epoch}, but this BudgetLoader has loaded a state of epoch "
                f"{loaded.epoch}. Resume Lightning with fit(ckpt_path=...); under Fabric, leave out "
                "setup_dataloaders"
            )
        if loaded.state is not None and loaded.plan is not None:
            done, left = loaded.plan.steps_before + loaded.step, len(loaded.plan) - loaded.step
            if left == 0 and epoch == loaded.epoch:  # Saved during the validation that ends the epoch.
                schedule.next = schedule.reached = Position(epoch, loaded.step, loaded.plan)
                return
            is_over = left == 0 and done >= len(self)
            if done + left != len(self) and not is_over and (epoch == loaded.epoch or left == 0):
                served = loaded.plan.served(loaded.step, len(schedule.items.sizes))
                plan = schedule.planner.plan_of_rest(epoch, served, done, len(self) - done)
                if left == 0 or len(plan) != len(self) - done:
                    raise RuntimeError(
                        f"Lightning has counted {done} batches of epoch {loaded.epoch} and expects "
                        f"{len(self)} in all, but the items that are left take {left} on these ranks. Resume "
                        "on as many ranks as before, or from the end of an epoch with max_epochs as the limit"
                    )
                schedule.next = schedule.reached = Position(epoch, 0, plan, loaded.state)
        self.set_epoch(epoch)
        self._resumed_at = schedule.next if is_ahead else None

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this before it would rebuild the loader, and share its batches out again."""
        raise TypeError(
            "accelerator.prepare cannot take a BudgetLoader: call "
            "trajops.interop.accelerate.prepare(accelerator, loader) in its place"
        )


def _is_a_samplers(state: object) -> bool:
    return isinstance(state, Mapping) and state.get("kind") == SAMPLER_KIND


class _Feed:
    """The loader's `batch_sampler`. `Trainer` iterates it too, to resume by skipping its first batches."""

    def __init__(self, loader: BudgetLoader) -> None:
        self._loader = loader
        self.position: Position | None = None  # Set while the loader starts a pass of its own.
        self.is_lent = False  # Whether another has made the last pass, whose progress is unknown.

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def batch_size(self) -> NoReturn:
        """Only a trainer that is about to rebuild the loader asks for it."""
        raise TypeError(
            "a BudgetLoader cannot be rebuilt, as Lightning does for predict and overfit_batches: give "
            "those DataLoader(dataset, batch_sampler=pack_batches(sizes, budget))"
        )

    def set_epoch(self, epoch: int, start: int | None = None) -> None:
        self._loader.set_epoch(epoch)
        if start is not None:
            self._loader._schedule.set_epoch(epoch, start)

    def __iter__(self) -> Iterator[list[int]]:
        schedule, position = self._loader._schedule, self.position
        return (
            self._lend() if position is None else schedule.batches(schedule.plan_at(position), position.step)
        )

    def _lend(self) -> Iterator[list[int]]:
        self._loader._join_group()
        schedule, begin = self._loader._schedule, self._loader._schedule.next
        if begin.state is not None or begin.step:
            raise RuntimeError(
                "this BudgetLoader resumes at the right batch by itself: leave out skip_first_batches"
            )
        self.is_lent = True
        self._loader._use_up(begin)
        yield from schedule.batches(schedule.plan_at(begin), 0)


class _LightningsSampler(DistributedSampler):
    """The loader's `sampler`. Lightning sets the epoch there, and with this base does not shard it."""

    def __init__(self, loader: BudgetLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader._fit_to_a_count(epoch)

    def __iter__(self) -> NoReturn:
        raise TypeError("a BudgetLoader's sampler only sets the epoch: iterate the loader")

    __len__ = __iter__
