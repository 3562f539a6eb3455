"""Results for given costs in `wide_dtype`, by ops that autograd can follow to any order."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from trajops.align._op import Job, Tangent, steps_of
from trajops.align._steps import MOVES
from trajops.align._sweeps import Diagonals, Rule, given_costs, share_changes, sweep_backward, sweep_forward


class _Forward:
    """A job's forward sweep, and the way between its matrices and their diagonals."""

    def __init__(self, job: Job) -> None:
        self.costs, self.rule = job.x, Rule(steps_of(job), MOVES[job.pattern], job.gamma)
        self.diagonals = Diagonals(job.x, None, job.x_lengths, job.y_lengths, job.band)
        costs, self.places, poisoned = given_costs(self.diagonals, job.x)
        values, self.shares = sweep_forward(self.diagonals, costs, self.rule, job.x, keep=job.want != "value")
        # NaN enters as a factor, so that the derivatives are NaN too.
        self.factor = torch.ones_like(values).masked_fill(poisoned | ~self.diagonals.valid, math.nan)
        self.values, self.allowed = values * self.factor, torch.cat(costs, 1) < math.inf

    def diagonals_of(self, matrix: Tensor) -> tuple[Tensor, ...]:
        cells = torch.where(self.allowed, matrix.flatten(1).gather(1, self.places), 0)
        return cells.split(self.diagonals.widths, 1)

    def matrix_of(self, backward: Iterable[tuple[int, Tensor]]) -> Tensor:
        cells = torch.cat([weights for _, weights in backward][::-1], 1) * self.factor[:, None]
        flat = torch.zeros_like(self.costs).flatten(1)
        return flat.scatter_add(1, self.places, torch.where(self.allowed, cells, 0)).view(self.costs.shape)


def differentiable(job: Job) -> Tensor:
    """What the job wants: the values, the alignment or the weights."""
    forward = _Forward(job)
    if job.want == "value":
        return forward.values
    return forward.matrix_of(sweep_backward(forward.diagonals, forward.shares, forward.rule, job.want))


def pulled_back(job: Job, upstream: Tensor) -> Tensor:
    """The gradient of `(upstream * differentiable(job)).sum()` in the costs, for an alignment or weights.

    Both are gradients of the value, so this is the weights' derivative along `upstream`: the product rule,
    applied to the backward sweep. It is written out because `torch.func.vjp` fails in an op's body under a
    dispatch mode.
    """
    forward = _Forward(job)
    diagonals, shares, rule = forward.diagonals, forward.shares, forward.rule
    doubled = job.pattern == "symmetric2" and job.want == "weights"
    changes = share_changes(diagonals, shares, rule, forward.diagonals_of(upstream), doubled)
    alignment = sweep_backward(diagonals, shares._replace(moves=shares.moves.copy()), rule, "alignment")
    added = (changes.moves.pop() * weights for _, weights in alignment)
    backward = sweep_backward(diagonals, shares._replace(ends=changes.ends), rule, "weights", added)
    return forward.matrix_of(backward)


def tangent(job: Tangent) -> Tensor:
    """The Jacobian is a Hessian, so symmetric: the tangent is also the gradient."""
    given = Job(job.costs, None, job.x_lengths, job.y_lengths, "given", job.gamma, job.band, "alignment")
    return pulled_back(given, job.direction)
