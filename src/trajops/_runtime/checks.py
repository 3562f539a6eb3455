"""Argument checks. Every message names the argument, what was expected and what was given."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from trajops._runtime.modes import is_eager

# A tensor, a NumPy array, a number, or nested lists of numbers.
TensorLike: TypeAlias = Any

CPU = torch.device("cpu")
_FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
# Built once, and with the plain types first, as an abstract class is slow to test.
_INTEGERS = int, numbers.Integral, torch.SymInt
_NUMBERS = float, int, numbers.Real


def describe(value: object) -> str:
    """A short account of `value` for an error message."""
    if isinstance(value, Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, Tensor) else "array"
        return f"a {str(value.dtype).removeprefix('torch.')} {kind} of shape {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(value)}")
    return value


def check_float_tensor(name: str, value: object) -> Tensor:
    tensor = check_tensor(name, value)
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {describe(tensor)}")
    return tensor


def check_device(name: str, tensor: Tensor, device: torch.device, owner: str) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, as {owner} is, got a tensor on {tensor.device}")


def check_int(name: str, value: object, *, minimum: int | None = None, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an integer, got {describe(value)}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {number}")
    return number


def check_seed(seed: object) -> int:
    """Any integer, as the 64 bits that a generator takes."""
    return check_int("seed", seed) % 2**64


def seed_or_initial(seed: object) -> int:
    """`check_seed`, with None for the seed of torch's own generator."""
    return check_seed(torch.initial_seed() if seed is None else seed)


def check_float(
    name: str,
    value: object,
    *,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    positive: bool = False,
    finite: bool = True,
) -> float:
    """A plain number, never NaN. A tensor is refused, as its gradient would be lost."""
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    number = float(value)
    if number != number or (finite and not -math.inf < number < math.inf):
        raise ValueError(f"{name} must be {'finite' if finite else 'a number'}, got {number}")
    if positive and number <= 0:
        raise ValueError(f"{name} must be positive, got {number}")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {number}")
    return number


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str], hint: str = "") -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, got {describe(value)}{hint}"
        )
    return value


def check_unmasked(name: str, value: object) -> None:
    """Torch, `np.asarray` and scikit-learn all read a masked array's hidden values as data."""
    is_subclass = (
        isinstance(value, np.ndarray) and not is_dynamo_compiling() and type(value) is not np.ndarray
    )
    if is_subclass and np.ma.is_masked(value):
        raise ValueError(f"{name} must have no masked entries: choose their value with .filled()")


def as_tensor(
    name: str, value: TensorLike, device: torch.device | None = None, *, share: bool = False
) -> Tensor:
    """`value` as a tensor, moved to `device` if one is given.

    A tensor is left uncopied. So is an array, where torch can take its memory, if the caller will `share` it.
    """
    if isinstance(value, Tensor):
        return value if device is None or value.device == device else value.to(device)
    check_unmasked(name, value)
    try:
        if share and isinstance(value, np.ndarray) and not is_dynamo_compiling() and value.flags.carray:
            tensor = torch.from_numpy(value)
            return tensor if device is None or device == CPU else tensor.to(device)
        # The copy lifts negative strides and read-only flags, which torch does not take.
        tensor = torch.as_tensor(
            value.copy() if isinstance(value, np.ndarray) else value, device=None if device is None else "cpu"
        )
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(
            f"{name} must be a tensor, an array or a list of numbers, got {describe(value)} ({error})"
        ) from None
    if device is None and tensor.is_meta:  # A default device of "meta" has lost the values.
        return as_tensor(name, value, torch.device("cpu"))
    return as_tensor(name, tensor, device)


def from_array(value: Any) -> Any:
    """An array as a tensor, which may share its memory. Anything else stays as it is, for later checks."""
    return as_tensor("an array", value, share=True) if isinstance(value, np.ndarray) else value


def tensor_of(name: str, value: object) -> Tensor:
    """A tensor, or an array as one, which may share its memory."""
    return value if isinstance(value, Tensor) else check_tensor(name, from_array(value))


def can_read(*tensors: Tensor) -> bool:
    """Whether a check may read these detached tensors: that neither waits for a device nor breaks a graph."""
    return tensors[0].is_cpu and is_eager(*tensors)


def as_integers(name: str, value: TensorLike, device: torch.device | None = None) -> Tensor:
    """An int64 tensor. Floats and bools are refused, unless there are none, as in `[]`."""
    tensor = as_tensor(name, value, device)
    if tensor.dtype == torch.int64:
        return tensor
    if (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool) and tensor.numel():
        raise TypeError(f"{name} must hold integers, got {describe(tensor)}")
    return tensor.to(torch.int64)
