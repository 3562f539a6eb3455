"""The job of both ops of `lambda_returns`."""

from typing import NamedTuple

from torch import Tensor


class Job(NamedTuple):
    """Its tensors of numbers have one shape, and one dtype of at least 32 bits."""

    x: Tensor  # The rewards, or in the backward pass the gradient of the returns.
    next_values: Tensor | None  # None in the backward pass.
    gammas: Tensor | None  # If given, these two replace the numbers below.
    lams: Tensor | None
    dones: Tensor  # Bool.
    terminal: Tensor | None  # Bool: some of the dones. None is all of them.
    time_dim: int
    gamma: float
    lam: float


class Gradients(NamedTuple):
    rewards: Tensor
    next_values: Tensor
