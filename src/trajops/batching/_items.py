"""The checked sizes and budgets that every way of batching starts from."""

import warnings
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, check_choice, check_int, describe
from trajops._runtime.memory import as_array
from trajops._runtime.modes import check_not_traced
from trajops._runtime.torch_internals import hidden_from_dynamo

# A load within the budget plus any one size still fits in int64.
LARGEST = 2**62 - 1


@dataclass(frozen=True)
class Items:
    sizes: np.ndarray  # int64 [N, R]
    largest: int  # Of all sizes.
    budget: np.ndarray  # int64 [R]
    max_items: int | None
    alone: np.ndarray  # The ids over the budget that get a batch each.
    dropped: np.ndarray  # The ids over the budget that are left out.
    device: torch.device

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
        return np.array([float(sum(column.tolist())) for column in sizes.T])

    def tensor(self, values: np.ndarray) -> Tensor:
        """`values` as a tensor on the device of the sizes. It may share their memory."""
        tensor = torch.from_numpy(values)
        return tensor if self.device == tensor.device else tensor.to(self.device)


def check_items(
    sizes: TensorLike, budget: TensorLike, max_items: int | None, oversize: str, *, kept: bool = True
) -> Items:
    """Sizes that are `kept` beyond the call are copied, since the caller may change them."""
    check_choice("oversize", oversize, ("error", "alone", "drop"))
    if max_items is not None:
        max_items = check_int("max_items", max_items, minimum=1, maximum=LARGEST)
    if isinstance(sizes, Tensor):
        check_not_traced("Batching")
    given = _read_sizes(sizes)
    if given.ndim not in (1, 2) or given.shape[1:] == (0,):
        raise ValueError(f"sizes must have shape [N] or [N, R] with R at least 1, got {describe(given)}")
    table = np.array(as_array(given), order="C", copy=kept or None)
    if table.ndim == 1:
        # An empty list cannot say how many resources it has.
        table = table.reshape(len(table), 1 if len(table) else max(1, as_integers("budget", budget).numel()))
    capacity = np.array(check_amounts("budget", budget, table.shape[1], minimum=1), np.int64)

    largest = _largest(table)
    if largest > LARGEST:
        item = np.flatnonzero(((table < 0) | (table > LARGEST)).any(1))[0]
        raise ValueError(f"sizes must be from 0 to 2**62 - 1, got {_show(table[item])} for item {item}")
    over = none = np.empty(0, np.int64)
    if largest > capacity.min():
        over = np.flatnonzero((table > capacity).any(1))
    if len(over):
        others = f", as do {len(over) - 1:,} more" if len(over) > 1 else ""
        problem = (
            f"item {over[0]} of sizes, {_show(table[over[0]])}, exceeds the budget {_show(capacity)}{others}"
        )
        if oversize == "error":
            raise ValueError(f"{problem}; raise the budget, or pass oversize='alone' or oversize='drop'")
        if oversize == "drop":
            warnings.warn(f"{problem}; left out, and listed in .dropped", stacklevel=3)
    alone, dropped = (over, none) if oversize == "alone" else (none, over)
    return Items(table, largest, capacity, max_items, alone, dropped, given.device)


@hidden_from_dynamo
def _largest(table: np.ndarray) -> int:
    return int(table.view(np.uint64).max(initial=0))  # A negative size reads as a huge one.


def _read_sizes(sizes: TensorLike) -> Tensor:
    """`as_integers`, with short cuts for two common forms that it reads more slowly than they are packed."""
    if isinstance(sizes, list) and sizes and type(sizes[0]) is int:
        with suppress(TypeError, OverflowError):
            return torch.frombuffer(array("Q", sizes), dtype=torch.int64)  # Unsigned is 5 times as fast.
    if type(sizes) is np.ndarray and sizes.dtype == np.int64 and sizes.flags.carray:
        return torch.from_numpy(sizes)
    return as_integers("sizes", sizes)


def check_amounts(name: str, value: TensorLike, resources: int, *, minimum: int) -> list[int]:
    """An amount of each resource, from one integer for all or one for each."""
    amounts = value if type(value) is int else as_integers(name, value).tolist()
    if isinstance(amounts, int):
        amounts = [amounts] * resources
    if len(amounts) != resources or isinstance(amounts[0], list):
        raise ValueError(
            f"{name} must be one integer, or one for each of the {resources} resources in sizes, "
            f"got {describe(value)}"
        )
    if min(amounts) < minimum or max(amounts) > LARGEST:
        raise ValueError(f"{name} must be from {minimum} to 2**62 - 1, got {_show(amounts)}")
    return amounts


def name_items(ids: Sequence[int]) -> str:
    """Such as "item 3" or "items 3, 5", for a message."""
    rest = f" and {len(ids) - 20:,} more" if len(ids) > 20 else ""
    return f"item{'s' * (len(ids) != 1)} {', '.join(map(str, ids[:20]))}{rest}"


def _show(amounts: Sequence[int] | np.ndarray) -> str:
    return str(amounts[0]) if len(amounts) == 1 else str([int(amount) for amount in amounts])
