"""Sizes and budgets as users give them, checked, and in the integer units that all choices are made in."""

import math
import warnings
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_tensor, check_bool, check_choice, check_int, describe
from trajops._runtime.memory import as_array
from trajops._runtime.modes import check_not_traced
from trajops._runtime.state import fingerprint
from trajops._runtime.torch_internals import hidden_from_dynamo

# A load within the budget plus any one size still fits in int64.
LARGEST = 2**62 - 1
_FAR_OVER_BUDGET = 2.0**60  # In the units of floats.
_NARROW_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_LIST_FORMATS = {int: ("Q", torch.int64), float: ("d", torch.float64)}  # Unsigned is 5 times as fast.


class Units(NamedTuple):
    """Integers count as they are. Floats count in last places of their budget, and sizes round up.

    Sums of the rounded sizes are exact in float64, so the real ones keep within the budget in any order.
    """

    exponents: np.ndarray | None  # [R], for floats: a unit is 2**-exponent.

    @staticmethod
    def for_floats(budget: Sequence[float]) -> "Units":
        return Units(53 - np.frexp(budget)[1])

    def rounded_up(self, sizes: np.ndarray) -> np.ndarray:
        return sizes if self.exponents is None else np.ceil(self._scaled(sizes)).astype(np.int64)

    def rounded_down(self, amounts: Sequence[float]) -> list[int]:
        scaled = amounts if self.exponents is None else self._scaled(np.array(amounts, np.float64))
        return [int(amount) for amount in scaled]

    def restored(self, amounts: list[int]) -> Sequence[float]:
        return amounts if self.exponents is None else np.ldexp(amounts, -self.exponents).tolist()

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        assert self.exponents is not None
        with np.errstate(over="ignore"):
            return np.minimum(np.ldexp(values, self.exponents), _FAR_OVER_BUDGET)


def as_numbers(name: str, value: TensorLike) -> Tensor:
    """An int64 tensor, or a float64 one for floats."""
    # Common forms, which torch reads more slowly than they are packed.
    if isinstance(value, list) and value and type(value[0]) in _LIST_FORMATS:
        code, dtype = _LIST_FORMATS[type(value[0])]
        with suppress(TypeError, OverflowError):
            return torch.frombuffer(array(code, value), dtype=dtype)
    if type(value) is np.ndarray and value.dtype == np.int64 and value.flags.carray:
        return torch.from_numpy(value)
    tensor = as_tensor(name, value)
    if not tensor.numel():
        return tensor.new_empty(tensor.shape, dtype=torch.int64)
    if tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers or floats, got {describe(tensor)}")
    if not tensor.is_floating_point():
        return tensor.to(torch.int64)
    if isinstance(value, Tensor | np.ndarray):
        return tensor.cpu().double()
    return torch.tensor(value, dtype=torch.float64, device="cpu")  # By default, torch rounds to float32.


@hidden_from_dynamo
def read_sizes(name: str, sizes: TensorLike) -> tuple[np.ndarray, torch.device]:
    """int64 or float64 `[N, R]`, which may share the caller's memory, and the device that results go to."""
    given = as_numbers(name, sizes)
    if given.ndim not in (1, 2) or given.shape[1:] == (0,):
        raise ValueError(f"{name} must have shape [N] or [N, R] with R at least 1, got {describe(given)}")
    table = np.ascontiguousarray(as_array(given if given.ndim == 2 else given[:, None]))
    return table, sizes.device if isinstance(sizes, Tensor) else given.device


def precision_of(sizes: TensorLike) -> torch.dtype | None:
    """The dtype of sizes that are floats narrower than float64. In a list, the first stands for all."""
    while isinstance(sizes, list | tuple) and sizes:
        sizes = sizes[0]
    return _NARROW_FLOATS.get(str(getattr(sizes, "dtype", "")).removeprefix("torch."))


@hidden_from_dynamo
def check_range(name: str, table: np.ndarray, first_id: int = 0) -> int:
    """Refuse a size out of range. For integers, returns the largest."""
    largest = int(table.view(np.uint64).max(initial=0))  # A negative integer reads as a huge one.
    if table.dtype == np.float64 or largest > LARGEST:
        for item in np.flatnonzero(~((table >= 0) & (table <= LARGEST)).all(1))[:1]:
            raise ValueError(
                f"{name} must be from 0 to 2**62 - 1, got {show(table[item])} for item {first_id + item}"
            )
    return largest


def read_amounts(name: str, value: TensorLike, resources: int, *, positive: bool) -> list[float]:
    """An amount of each resource, from one number for all or one for each. Integers stay integers."""
    amounts = value if type(value) in (int, float) else as_numbers(name, value).tolist()
    if not isinstance(amounts, list):
        amounts = [amounts] * resources
    if len(amounts) != resources or isinstance(amounts[0], list):
        raise ValueError(
            f"{name} must be one number, or one for each of the {resources} resources in sizes, "
            f"got {describe(value)}"
        )
    if isinstance(amounts[0], float) and not all(map(math.isfinite, amounts)):
        raise ValueError(f"{name} must be finite, got {show(amounts)}")
    if min(amounts) < 0 or (positive and min(amounts) == 0) or max(amounts) > LARGEST:
        floats = isinstance(amounts[0], float)
        bounds = "above 0 and at most" if positive and floats else f"from {int(positive)} to"
        raise ValueError(f"{name} must be {bounds} 2**62 - 1, got {show(amounts)}")
    return amounts


def digest_of_sizes(sizes: np.ndarray) -> str:
    """For saved states. Whole sizes have the same one beside an integer budget and a float one."""
    whole = sizes.astype(np.int64, copy=False)
    return fingerprint(whole if whole is sizes or np.array_equal(whole, sizes) else sizes)


def show(amounts: Sequence[float] | np.ndarray) -> str:
    listed = amounts.tolist() if isinstance(amounts, np.ndarray) else list(amounts)
    return str(listed[0] if len(listed) == 1 else listed)


_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class PackOptions:
    """The arguments that all ways of batching share, but for sizes and budgets."""

    max_items: int | None
    oversize: str
    padded: bool
    multiple_of: int


def check_options(
    max_items: int | None, oversize: str, padded: bool = False, multiple_of: int = 1
) -> PackOptions:
    check_choice("oversize", oversize, ("error", "alone", "drop"))
    if max_items is not None:
        max_items = check_int("max_items", max_items, minimum=1, maximum=LARGEST)
    padded = check_bool("padded", padded)
    multiple_of = check_int("multiple_of", multiple_of, minimum=1, maximum=LARGEST)
    if multiple_of > 1 and not padded:
        raise ValueError(f"multiple_of rounds a padded length, so it needs padded=True, got {multiple_of}")
    return PackOptions(max_items, oversize, padded, multiple_of)


class Items:
    """`given` and `given_budget` are the user's numbers. `sizes` and `budget` are int64, in `units`."""

    @hidden_from_dynamo
    def __init__(
        self,
        given: np.ndarray,
        budget: TensorLike,
        options: PackOptions,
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


def check_items(sizes: TensorLike, budget: TensorLike, options: PackOptions, *, kept: bool = True) -> Items:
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
