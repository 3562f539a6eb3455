"""Which batches a rank serves next. `BudgetLoader` and `BudgetBatchSampler` each have a `Schedule`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from trajops._runtime.checks import check_int
from trajops._runtime.distributed import process_group_place
from trajops._runtime.state import check_state
from trajops.batching.plans import Order, Plan, Planner
from trajops.batching.sizes import Items, digest_of_sizes

SAMPLER_KIND, SAMPLER_VERSION = "BudgetBatchSampler", 1


@dataclass(eq=False)
class Position:
    epoch: int
    step: int = 0  # The batches of `plan` that lie before it.
    plan: Plan | None = None  # None stands for the epoch's whole plan, which is packed when it is needed.
    state: Mapping[str, Any] | None = None  # The state that it was loaded from.


class Schedule:
    """`next` is where the next pass begins, and `reached` is the position that a state records."""

    def __init__(self, items: Items, order: Order, rank: int | None, world_size: int | None) -> None:
        self.items, self.order = items, order
        self.rank, ranks = _check_place(rank, world_size)
        self.is_placed_by_hand = rank is not None or world_size is not None
        self._awaits_group = not self.is_placed_by_hand and process_group_place() is None
        self.planner = Planner(items, order, ranks)
        self.arguments = {
            "sizes": digest_of_sizes(items.given),
            "budget": items.given_budget,
            "max_items": items.max_items,
            "dropped": len(items.dropped),
            "shuffle": order.shuffle,
            "drop_last": order.drop_last,
            "seed": order.seed,
            **({"padded": True, "multiple_of": items.options.multiple_of} if items.options.padded else {}),
        }
        self.next = self.reached = Position(0)
        self._whole: Plan | None = None
        self._ranks_agree = False

    def join_group(self) -> None:
        """Take the rank in a process group that has appeared since construction."""
        if self._awaits_group and (group := process_group_place()) is not None:
            self.place(*group)

    def place(self, rank: int, ranks: int) -> None:
        """A loaded position is kept as it is, with the plan of the old ranks: see `is_stale`."""
        if ranks != self.planner.ranks:
            self.planner, self._whole = Planner(self.items, self.order, ranks), None
            if self.next.state is None:
                self.next = self.reached = Position(self.next.epoch, self.next.step)
        self.rank, self._awaits_group = rank, False

    def is_stale(self) -> bool:
        """Whether the next position was loaded for another number of ranks."""
        return self.next.plan is not None and self.next.plan.table.shape[1] != self.planner.ranks

    def set_epoch(self, epoch: int, start: int | None = None) -> None:
        self.join_group()
        epoch = check_int("epoch", epoch, minimum=0)
        if start is None and self.next.state is not None and self.next.epoch == epoch:
            self.reached = self.next
        else:
            start = 0 if start is None else check_int("start", start, minimum=0, maximum=self.planner.steps)
            self.next = self.reached = Position(epoch, start)

    def plan_at(self, position: Position) -> Plan:
        if position.plan is not None:
            return position.plan
        if self._whole is None or (self.order.shuffle and self._whole.epoch != position.epoch):
            self._whole = self.planner.plan(position.epoch)
        elif self._whole.epoch != position.epoch:
            self._whole = replace(self._whole, epoch=position.epoch)
        return self._whole

    def batches(self, plan: Plan, start: int) -> Iterator[list[int]]:
        """This rank's ids, from batch `start` on."""
        ids, offsets, own = plan.batches.ids, plan.batches.offsets, plan.table[start:, self.rank]
        # Memoryviews give Python's ints, and are quicker to slice than arrays.
        view, bounds = ids.data, zip(offsets[own].data, offsets[own + 1].data, strict=True)
        return (view[begin:end].tolist() for begin, end in bounds)

    def read_sampler_state(self, state: object, planner: Planner) -> Position:
        """A sampler's state names its plan by a digest, so `planner` must be able to make that plan again."""
        built_for = self.arguments | {"world_size": planner.ranks}
        state = check_state(state, SAMPLER_KIND, SAMPLER_VERSION, built_for, ("epoch", "batch", "plan"))
        epoch = check_int("state['epoch']", state["epoch"], minimum=0)
        for make in planner.plan, planner.plan_of_any_length:
            if (plan := make(epoch)).digest == state["plan"]:
                batch = check_int("state['batch']", state["batch"], minimum=0, maximum=len(plan))
                return Position(epoch, batch, plan, state)
        raise ValueError(
            f"state was saved with other batches than epoch {epoch} has here, so resuming would "
            "repeat some items and skip others; call set_epoch to begin an epoch instead"
        )

    def check_ranks_agree(self, epoch: int) -> None:
        """Once, compare the arguments of all ranks, which wait for each other here."""
        group = process_group_place()
        if self._ranks_agree or group is None or self.planner.ranks == 1:
            return
        if self.is_placed_by_hand and self.planner.ranks != group[1]:  # Only some processes may get here.
            return
        own = {"padded": False, "multiple_of": 1, **self.arguments, "epoch": epoch}
        gathered: list[Any] = [None] * group[1]
        dist.all_gather_object(gathered, own)
        for name, value in own.items():
            for rank, other in enumerate(gathered):
                if other[name] != value:
                    found = "others" if name == "sizes" else f"{other[name]}, and rank {group[0]} has {value}"
                    raise ValueError(
                        f"{name} must be the same on all ranks, or they would lose some items and repeat "
                        f"others, but rank {rank} has {found}"
                    )
        self._ranks_agree = True


def _check_place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    group = process_group_place()
    if group is None and (rank is None) != (world_size is None) and world_size != 1 and rank != 0:
        raise ValueError(
            "rank and world_size must be given together where torch.distributed is not initialised, "
            f"got rank={rank!r} and world_size={world_size!r}"
        )
    default_rank, default_size = group or (0, 1)
    ranks = check_int("world_size", default_size if world_size is None else world_size, minimum=1)
    rank = (default_rank if ranks > 1 else 0) if rank is None else rank
    return check_int("rank", rank, minimum=0, maximum=ranks - 1), ranks
