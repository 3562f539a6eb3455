"""Derivatives beyond the first, by ops that autograd can follow to any order.

A value's second derivative goes through the alignment, whose own derivative is a kernel on a CPU. Beyond
that, and with steps other than the plain ones, it takes the portable path, which autograd can follow.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.backend import resolve_backend
from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.modes import in_export, is_eager, is_transformed, uncompiled
from trajops.align.op import (
    MOVES,
    AlignJob,
    Options,
    Pairs,
    TangentJob,
    alignment_tangent,
    check_dense_fits,
    check_job,
    is_plain,
    padded_sizes,
)
from trajops.align.portable import (
    Diagonals,
    Recurrence,
    given_costs,
    sweep_backward,
    sweep_forward,
    transition_changes,
)
from trajops.align.series import Series, cost_matrix, cost_vjp, widened, without_padding


class _ForwardSweep:
    """A job's forward sweep, and the way between its matrices and their diagonals."""

    def __init__(self, job: AlignJob) -> None:
        self.costs, self.rule = job.x, Recurrence(job, MOVES[job.pattern], job.gamma)
        self.diagonals = Diagonals(job.x, None, job.x_lengths, job.y_lengths, job.band)
        costs, self.places, is_nan = given_costs(self.diagonals, job.x)
        values, self.transitions = sweep_forward(
            self.diagonals, costs, self.rule, job.x, keep=job.mode != "value"
        )
        # NaN enters as a factor, so that the derivatives are NaN too.
        self.factor = torch.ones_like(values).masked_fill(is_nan | ~self.diagonals.valid, math.nan)
        self.values, self.allowed = values * self.factor, torch.cat(costs, 1) < math.inf

    def diagonals_of(self, matrix: Tensor) -> tuple[Tensor, ...]:
        cells = torch.where(self.allowed, matrix.flatten(1).gather(1, self.places), 0)
        return cells.split(self.diagonals.widths, 1)

    def matrix_of(self, backward: Iterable[tuple[int, Tensor]]) -> Tensor:
        cells = torch.cat([weights for _, weights in backward][::-1], 1) * self.factor[:, None]
        flat = torch.zeros_like(self.costs).flatten(1)
        return flat.scatter_add(1, self.places, torch.where(self.allowed, cells, 0)).view(self.costs.shape)


def differentiable(job: AlignJob) -> Tensor:
    """What the job wants: the values, the alignment or the weights."""
    forward = _ForwardSweep(job)
    if job.mode == "value":
        return forward.values
    return forward.matrix_of(sweep_backward(forward.diagonals, forward.transitions, forward.rule, job.mode))


def alignment_vjp(job: AlignJob, upstream: Tensor) -> Tensor:
    """The gradient of `(upstream * differentiable(job)).sum()` in the costs, for an alignment or weights.

    Both are gradients of the value, so this is the weights' derivative along `upstream`: the product rule,
    applied to the backward sweep. It is written out because `torch.func.vjp` fails in an op's body under a
    dispatch mode.
    """
    forward = _ForwardSweep(job)
    diagonals, transitions, rule = forward.diagonals, forward.transitions, forward.rule
    doubled = job.pattern == "symmetric2" and job.mode == "weights"
    changes = transition_changes(diagonals, transitions, rule, forward.diagonals_of(upstream), doubled)
    alignment = sweep_backward(
        diagonals, transitions._replace(moves=transitions.moves.copy()), rule, "alignment"
    )
    added = (changes.moves.pop() * weights for _, weights in alignment)
    backward = sweep_backward(diagonals, transitions._replace(ends=changes.ends), rule, "weights", added)
    return forward.matrix_of(backward)


def tangent(job: TangentJob) -> Tensor:
    """The Jacobian is a Hessian, so symmetric: the tangent is also the gradient."""
    given = AlignJob(job.costs, None, job.x_lengths, job.y_lengths, "given", job.gamma, job.band, "alignment")
    return alignment_vjp(given, job.direction)


_CELL_BYTES = 48


def alignment_of(pairs: Pairs, mode: str = "alignment") -> Tensor:
    """The op's `"alignment"` or `"weights"`, differentiable."""
    if in_export():
        return pairs.run(mode).x_result
    # Inside torch.func, torch.compile would trace the forward pass alone, and every derivative be 0.
    return (uncompiled(_Alignment.apply) if is_transformed() else _Alignment.apply)(*pairs, mode)


def through_autograd(pairs: Pairs, penalty: Tensor, mode: str) -> Tensor:
    """The values or the alignment with a penalty that has a derivative, which no kernel gives."""
    x, y, x_lengths, y_lengths, options = pairs
    _check_fits(pairs)
    if is_eager(x_lengths, y_lengths):
        check_job(pairs.job("value"))
    if y is not None:
        x = cost_matrix(*widened(Series(x, x_lengths), Series(y, y_lengths)), options.cost)
    return differentiable(pairs.with_costs(x).job(mode)._replace(penalty=penalty))  # type: ignore[arg-type]


class Gradients(torch.autograd.Function):
    """`apply(*pairs, x_gradient, y_gradient)` ties gradients that a kernel computed to x and y."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        *_, x_gradient, y_gradient = inputs
        return x_gradient.view_as(x_gradient), y_gradient.view_as(y_gradient)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *pairs, _x_gradient, _y_gradient = inputs
        Pairs(*pairs).save(ctx)

    @staticmethod
    def backward(ctx: Any, x_upstream: Tensor, y_upstream: Tensor) -> tuple[Tensor | None, ...]:
        pairs = Pairs.saved_in(ctx)
        if pairs.y is None:
            return _through_alignment(pairs, "weights", x_upstream) + (None,) * 5

        def gradients(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            wide_x, wide_y = widened(Series(x, pairs.x_lengths), Series(y, pairs.y_lengths))
            weights = alignment_of(pairs._replace(x=wide_x, y=wide_y), "weights")
            x_gradient, y_gradient = cost_vjp(weights, wide_x, wide_y, pairs.options.cost)
            return x_gradient.to(x.dtype), y_gradient.to(y.dtype)

        _check_fits(pairs)
        return torch.func.vjp(gradients, pairs.x, pairs.y)[1]((x_upstream, y_upstream)) + (None,) * 5


class _Alignment(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        y: Tensor | None,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        options: Options,
        mode: str,
    ) -> Tensor:
        return Pairs(x, y, x_lengths, y_lengths, options).run(mode).x_result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *pairs, ctx.mode = inputs
        Pairs(*pairs).save(ctx)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _through_alignment(Pairs.saved_in(ctx), ctx.mode, upstream) + (None,) * 4


def _check_fits(pairs: Pairs) -> None:
    if not torch.compiler.is_compiling():
        check_dense_fits("a second derivative", padded_sizes(pairs.x, pairs.y), _CELL_BYTES, pairs.x.device)


def _through_alignment(pairs: Pairs, mode: str, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of `(upstream * alignment_of(pairs, mode)).sum()`."""
    x, y, x_lengths, y_lengths, options = pairs
    if options.gamma == 0 or not len(x):  # A small move does not change a best path.
        return torch.zeros_like(x), None if y is None else torch.zeros_like(y)
    _check_fits(pairs)
    direction = upstream.to(wide_dtype(x.device))

    def along_direction(costs: Tensor) -> Tensor:
        if not is_plain(options):
            return alignment_vjp(pairs.with_costs(costs).job(mode), direction)
        # The Jacobian is a Hessian, so symmetric.
        job = TangentJob(costs, direction, x_lengths, y_lengths, gamma=options.gamma, band=options.band)
        if not torch.is_grad_enabled():
            return alignment_tangent(job, options.backend)
        if resolve_backend(options.backend, ("numba", "host"), x) == "torch":
            return tangent(job)
        return _KernelTangent.apply(costs, direction, x_lengths, y_lengths, options)

    if y is None:
        return along_direction(x.to(direction.dtype)).to(x.dtype), None
    wide_x, wide_y = widened(Series(x, x_lengths), Series(y, y_lengths))
    weights = along_direction(cost_matrix(wide_x, wide_y, options.cost))
    x_gradient, y_gradient = cost_vjp(weights, wide_x, wide_y, options.cost)
    x_gradient, y_gradient = without_padding(x_gradient, x_lengths), without_padding(y_gradient, y_lengths)
    return x_gradient.to(x.dtype), y_gradient.to(y.dtype)


class _KernelTangent(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        costs: Tensor,
        direction: Tensor,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        options: Options,
    ) -> Tensor:
        job = TangentJob(costs, direction, x_lengths, y_lengths, gamma=options.gamma, band=options.band)
        return alignment_tangent(job, options.backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, options = inputs
        ctx.gamma, ctx.band = options.gamma, options.band
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        costs, direction, x_lengths, y_lengths = ctx.saved_tensors

        def portable(costs: Tensor, direction: Tensor) -> Tensor:
            return tangent(TangentJob(costs, direction, x_lengths, y_lengths, ctx.gamma, ctx.band))

        return torch.func.vjp(portable, costs, direction)[1](upstream) + (None,) * 3
