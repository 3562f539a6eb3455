"""The jobs of a linear scan: the recurrence, and its gradients.

    h[t] = x[t] + (0 if cuts[t] else gates[t] * h[t - 1])

`state` stands before step 0. With `reverse`, read t + 1 for t - 1, and `state` stands after step T-1.
"""

from typing import NamedTuple

from torch import Tensor

from trajops.episodes._layout import without_time


class Recurrence(NamedTuple):
    """Its tensors of numbers have one dtype, of at least 32 bits a float."""

    x: Tensor
    gates: Tensor  # Shaped as x, or as x less the axes of cuts.
    cuts: Tensor  # Bool, in the leading shape of x.
    state: Tensor | None  # None is zero.
    time_dim: int
    reverse: bool


class Adjoint(NamedTuple):
    grad_h: Tensor
    gates: Tensor
    cuts: Tensor
    state: Tensor | None
    h: Tensor | None  # Only the gates' gradient needs it.
    time_dim: int
    reverse: bool


class Gradients(NamedTuple):
    x: Tensor
    gates: Tensor  # One for each step, even if the steps share their gates. Empty without `h`.
    state: Tensor


def empty_gradients(job: Adjoint) -> Gradients:
    shape = job.grad_h.shape
    shapes = shape, (0,) if job.h is None else shape, without_time(shape, job.time_dim)
    return Gradients._make(map(job.grad_h.new_empty, shapes))
