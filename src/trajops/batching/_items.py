"""The checked sizes and budgets that every way of batching starts from."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_bool, check_choice, check_int
from trajops._runtime.modes import check_not_traced
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops.batching._amounts import (
    LARGEST,
    Units,
    as_numbers,
    check_range,
    precision_of,
    read_amounts,
    read_sizes,
    show,
)

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Options:
    """The arguments that all ways of batching share, but for sizes and budgets."""

    max_items: int | None
    oversize: str
    padded: bool
    multiple_of: int


def check_options(
    max_items: int | None, oversize: str, padded: bool = False, multiple_of: int = 1
) -> Options:
    check_choice("oversize", oversize, ("error", "alone", "drop"))
    if max_items is not None:
        max_items = check_int("max_items", max_items, minimum=1, maximum=LARGEST)
    padded = check_bool("padded", padded)
    multiple_of = check_int("multiple_of", multiple_of, minimum=1, maximum=LARGEST)
    if multiple_of > 1 and not padded:
        raise ValueError(f"multiple_of rounds a padded length, so it needs padded=True, got {multiple_of}")
    return Options(max_items, oversize, padded, multiple_of)


class Items:
    """`given` and `given_budget` are the user's numbers. `sizes` and `budget` are int64, in `units`."""

    @hidden_from_dynamo
    def __init__(
        self,
        given: np.ndarray,
        budget: TensorLike,
        options: Options,
        device: torch.device,
        precision: torch.dtype | None = None,
    ) -> None:
        """`precision` is the dtype of the user's sizes, if they were floats narrower than `given`."""
        if not len(given) and given.shape[1] == 1:  # An empty list cannot say how many resources it has.
            given = given.reshape(0, max(1, as_numbers("budget", budget).numel()))
        largest = check_range("sizes", given)
        amounts = read_amounts("budget", budget, given.shape[1], positive=True)
        self.units = Units(None)
        if given.dtype == np.float64 or isinstance(amounts[0], float):
            given, amounts = given.astype(np.float64, copy=False), [float(amount) for amount in amounts]
            self.units = Units.for_floats(amounts)
        self.given, self.given_budget, self.options, self.device = given, amounts, options, device
        self.max_items, self.precision = options.max_items, precision

        step = options.multiple_of
        self.sizes = self.units.rounded_up(given if step == 1 else -(-given // step) * step)  # [N, R]
        self.budget = np.array(self.units.rounded_down(amounts), np.int64)  # [R]
        if precision is not None and step == 1:  # 30.1 in float32 is a little more than a budget of 30.1.
            is_budget = given == torch.tensor(amounts, dtype=precision, device="cpu").tolist()
            self.sizes = np.where(is_budget, np.minimum(self.sizes, self.budget), self.sizes)
        self.largest = largest if self.sizes is given else int(self.sizes.max(initial=0))
        self.over = _NONE  # The ids over the budget.
        if self.largest > self.budget.min():
            self.over = np.flatnonzero((self.sizes > self.budget).any(1))
        self.alone, self.dropped = (self.over, _NONE) if options.oversize == "alone" else (_NONE, self.over)

    def subset(self, ids: np.ndarray) -> "Items":
        return Items(self.given[ids], self.given_budget, self.options, self.device, self.precision)

    def report_oversize(self, ids: Sequence[int] | np.ndarray, source: str, stacklevel: int) -> None:
        """Raise or warn, as `oversize` asks. `ids` are the numbers by which the user knows the items."""
        if not len(self.dropped):
            return
        first, step = self.over[0], self.options.multiple_of
        rounding = f" when rounded up to a multiple of {step}" if step > 1 else ""
        others = f", as do {len(self.over) - 1:,} more" if len(self.over) > 1 else ""
        problem = (
            f"item {ids[first]} of {source}, {show(self.given[first])}, "
            f"exceeds the budget {show(self.given_budget)}{rounding}{others}"
        )
        if self.options.oversize == "error":
            raise ValueError(f"{problem}; raise the budget, or pass oversize='alone' or oversize='drop'")
        listed = "and listed in .dropped" if source == "sizes" else "as any later one will be"
        warnings.warn(f"{problem}; left out, {listed}", stacklevel=stacklevel + 1)

    @cached_property
    def real_sizes(self) -> np.ndarray:
        """`sizes` with no rounding to `multiple_of`, and at most the budget."""
        sizes = self.sizes if self.options.multiple_of == 1 else self.units.rounded_up(self.given)
        return np.minimum(sizes, self.budget) if len(self.over) else sizes

    def ids_without(self, *excluded: np.ndarray) -> np.ndarray:
        """All other ids, ascending."""
        if not any(map(len, excluded)):
            return np.arange(len(self.sizes))
        kept = np.ones(len(self.sizes), bool)
        kept[np.concatenate(excluded)] = False
        return np.flatnonzero(kept)

    def totals(self, sizes: np.ndarray) -> np.ndarray:
        """Each resource's sum over some of the items: a float, added exactly so that all machines agree."""
        if self.largest * len(sizes) < 2**63:
            return np.array([float(column.sum()) for column in sizes.T])
        halves = [(int((column >> 31).sum()), int((column & (2**31 - 1)).sum())) for column in sizes.T]
        return np.array([float((high << 31) + low) for high, low in halves])

    def tensor(self, values: np.ndarray) -> Tensor:
        """`values` as a tensor on the device of the sizes. It may share their memory."""
        tensor = torch.from_numpy(values)
        return tensor if self.device == tensor.device else tensor.to(self.device)


def check_items(sizes: TensorLike, budget: TensorLike, options: Options, *, kept: bool = True) -> Items:
    """Sizes that are `kept` beyond the call are copied, since the caller may change them."""
    if isinstance(sizes, Tensor):
        check_not_traced("Batching")
    given, device = read_sizes("sizes", sizes)
    items = Items(given.copy() if kept else given, budget, options, device, precision_of(sizes))
    items.report_oversize(range(len(given)), "sizes", stacklevel=3)
    return items


def name_items(ids: Sequence[int]) -> str:
    """Such as "item 3" or "items 3, 5", for a message."""
    rest = f" and {len(ids) - 20:,} more" if len(ids) > 20 else ""
    return f"item{'s' * (len(ids) != 1)} {', '.join(map(str, ids[:20]))}{rest}"
