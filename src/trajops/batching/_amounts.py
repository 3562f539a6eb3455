"""Sizes and budgets as users give them, and the integer units that all choices are made in."""

import math
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_tensor, describe
from trajops._runtime.memory import as_array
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


def digest_of(sizes: np.ndarray) -> str:
    """For saved states. Whole sizes have the same one beside an integer budget and a float one."""
    whole = sizes.astype(np.int64, copy=False)
    return fingerprint(whole if whole is sizes or np.array_equal(whole, sizes) else sizes)


def show(amounts: Sequence[float] | np.ndarray) -> str:
    listed = amounts.tolist() if isinstance(amounts, np.ndarray) else list(amounts)
    return str(listed[0] if len(listed) == 1 else listed)
