"""A tensor as `gamma`, by a change of units: soft_dtw(costs, gamma) = gamma * soft_dtw(costs / gamma, 1).

Autograd then gives gamma's derivatives, and a GPU does not wait for its value. The gradient is the difference
of two nearly equal sums, so all of this is in float64.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import check_float, check_float_tensor, describe
from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.ops import define_op
from trajops.align._op import Pairs


def check_gamma(gamma: float | Tensor, *, may_be_zero: bool = False) -> float | Tensor:
    if not isinstance(gamma, Tensor):
        return check_float("gamma", gamma, minimum=0, positive=not may_be_zero)
    if check_float_tensor("gamma", gamma).ndim:
        raise ValueError(f"gamma must be a number or a 0-d tensor, got {describe(gamma)}")
    return gamma


def in_units_of(gamma: Tensor, pairs: Pairs) -> Pairs:
    """The pairs whose costs are these over `gamma`."""
    gamma = gamma.to(wide_dtype(pairs.x.device))
    gamma = torch.where(_is_valid(_Gamma(gamma.detach())), gamma, math.nan)
    factor = gamma.rsqrt() if pairs.settings.cost == "sqeuclidean" else gamma.reciprocal()
    return pairs._replace(x=times(pairs.x, factor), y=None if pairs.y is None else times(pairs.y, factor))


def times(tensor: Tensor, factor: Tensor) -> Tensor:
    """In float64. An inf or a NaN stays as it is, and does not reach the factor's gradient."""
    finite, tensor = tensor.isfinite(), tensor.to(wide_dtype(tensor.device))
    return torch.where(finite, torch.where(finite, tensor, 0) * factor, tensor)


class _Gamma(NamedTuple):
    value: Tensor


def _check_valid(job: _Gamma) -> Tensor:
    valid = (job.value > 0) & (job.value < math.inf)
    if valid.is_cpu and not valid.all():
        raise ValueError(f"gamma must be positive and finite, got {float(job.value[~valid][0])}")
    return valid


# An op, so that it sees the value under `torch.compile` and `vmap`.
_is_valid = define_op(
    "is_valid_gamma",
    _Gamma,
    results=Tensor,
    bodies={"torch": _check_valid},
    fake=lambda job: torch.empty_like(job.value, dtype=torch.bool),
    vmap=lambda op, size, in_dims, job: (op(job), in_dims.value),
)
