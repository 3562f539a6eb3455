"""Derivatives of every order. Forward mode raises, as no function here has a `jvp`.

A value's gradient comes from the same kernel call as the value. Its second derivative goes through the
alignment, whose own derivative is a kernel on a CPU. Beyond that, autograd follows the portable path.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime.autograd import is_last_backward, is_plain, is_transformed, needs_gradient, values_of
from trajops._runtime.dtypes import wide_dtype
from trajops.align import _op
from trajops.align._costs import cost_matrix, pull_back, widened
from trajops.align._series import Series, within
from trajops.align._torch import differentiable_alignment

_SECOND_ORDER_CELL_BYTES = 48
_LARGEST_SCALE = torch.finfo(torch.float32).max


class Pairs(NamedTuple):
    """The arguments of the op, less `want`."""

    x: Tensor
    y: Tensor | None
    x_lengths: Tensor | None
    y_lengths: Tensor | None
    cost: str
    gamma: float
    band: int
    backend: str

    def run(self, want: str) -> tuple[Tensor, Tensor, Tensor]:
        """With no derivative."""
        unwatched = is_plain(*self[:4]) and not torch.autograd._profiler_enabled()
        return (_op.align_plain if unwatched else _op.align)(*self[:7], want, self.backend)

    def values(self, dtype: torch.dtype) -> Tensor:
        compiling, transformed = torch.compiler.is_compiling(), is_transformed()
        # Inside torch.func, torch.compile would trace the forward pass alone, and every derivative be 0.
        if compiling and transformed:
            return uncompiled(Pairs.values)(self, dtype)
        if compiling or transformed:
            return _Value.apply(*self, needs_gradient(self.x, self.y), dtype)[0]
        return self.eager_values(dtype)

    def eager_values(self, dtype: torch.dtype) -> Tensor:
        if needs_gradient(self.x, self.y):
            return _EagerValue.apply(self.x, self.y, self, dtype)
        return self.run("value")[0].to(dtype=dtype)

    def gradients(self, upstream: Tensor) -> tuple[Any, Any]:
        """Those of `(upstream * values).sum()`, in x and in y."""
        with torch.no_grad():
            values, *gradients = self.run(_gradient_want(self))
        return _scaled(self, upstream, values == math.inf, gradients, (True, True))

    def alignment(self) -> Tensor:
        return uncompiled(_Alignment.apply)(*self)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, left out of a compiled graph, as torch.compile cannot trace its derivatives."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _save(ctx: Any, inputs: tuple[Any, ...], *more: Tensor | None) -> None:
    ctx.save_for_backward(*inputs[:4], *more)
    ctx.settings = inputs[4:8]


def _restore(ctx: Any) -> tuple[Pairs, tuple[Tensor, ...]]:
    saved = ctx.saved_tensors
    return Pairs(*saved[:4], *ctx.settings), saved[4:]


def _gradient_want(pairs: Pairs) -> str:
    return "alignment" if pairs.y is None else "gradient"


def _without_padding(gradient: Tensor, rows: Tensor | None, columns: Tensor | None = None) -> Tensor:
    """Padding gets 0 even if what multiplied it was not finite."""
    if rows is not None:
        gradient = torch.where(within(rows, gradient.shape[1])[:, :, None], gradient, 0)
    if columns is not None:
        gradient = torch.where(within(columns, gradient.shape[2])[:, None, :], gradient, 0)
    return gradient


class _EagerValue(torch.autograd.Function):
    """`_Value` in the older form, which no transform takes, but which small calls get through sooner."""

    @staticmethod
    def forward(ctx: Any, _x: Tensor, _y: Tensor | None, pairs: Pairs, dtype: torch.dtype) -> Tensor:
        results = pairs.run(_gradient_want(pairs))
        _save(ctx, pairs, *results)
        ctx.own_gradient = weakref.ref(results[1])
        return results[0].to(dtype=dtype, copy=True)  # The caller may change it in place.

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, _, _, _, values, *gradients = saved = ctx.saved_tensors
        needed, scales = ctx.needs_input_grad, None if torch.is_grad_enabled() else values_of(upstream)
        # Only finite factors leave the zeros of padding and of pairs with no path as they are.
        if scales is None or not sum(map(abs, scales)) < _LARGEST_SCALE:
            pairs = Pairs(*saved[:4], *ctx.settings)
            return *_scaled(pairs, upstream, values == math.inf, gradients, needed), None, None
        x_gradient, y_gradient = gradients[0] if needed[0] else None, gradients[1] if needed[1] else None
        # What comes back through a saved-tensor hook is another tensor, whose memory may be shared.
        in_place = is_last_backward() and gradients[0] is ctx.own_gradient()
        if not (in_place and scales.count(1) == len(scales)):
            scale = upstream.view(-1, 1, 1)
            if scale.dtype != x.dtype:
                scale = scale.to(x.dtype)
            multiply = Tensor.mul_ if in_place else Tensor.mul
            x_gradient = None if x_gradient is None else multiply(x_gradient, scale)
            y_gradient = None if y_gradient is None else multiply(y_gradient, scale)
        return x_gradient, y_gradient, None, None


class _Value(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        y: Tensor | None,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        cost: str,
        gamma: float,
        band: int,
        backend: str,
        with_gradient: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Spelled out, as torch.compile counts the parameters to tell whether the first is a context.
        pairs = Pairs(x, y, x_lengths, y_lengths, cost, gamma, band, backend)
        values, x_gradient, y_gradient = pairs.run(_gradient_want(pairs) if with_gradient else "value")
        # Always a copy: compiled by torch 2.11, a result that is also an intermediate gets no gradient.
        return values.to(dtype, copy=True), x_gradient, y_gradient

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        # A copy of the mask and not the values, which the caller may change in place.
        _save(ctx, inputs, output[0] == math.inf, output[1], output[2])
        ctx.has_gradient = inputs[8]
        ctx.mark_non_differentiable(output[1], output[2])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _x: Any, _y: Any) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * 10
        pairs, (pathless, *gradients) = _restore(ctx)
        if ctx.has_gradient:
            return _scaled(pairs, upstream, pathless, gradients, ctx.needs_input_grad[:2]) + (None,) * 8
        return pairs.gradients(upstream) + (None,) * 8  # Under vmap, tensors do not tell that they need one.


def _scaled(
    pairs: Pairs,
    upstream: Tensor,
    pathless: Tensor | None,
    gradients: Sequence[Tensor],
    needed: Sequence[bool],
) -> tuple[Any, Any]:
    x_gradient, y_gradient = _Gradient.apply(*pairs, *gradients) if torch.is_grad_enabled() else gradients
    scale = upstream if pathless is None else upstream.masked_fill(pathless, 0)
    scale = scale.to(x_gradient.dtype).view(-1, 1, 1)
    x_result = y_result = None
    if needed[0]:
        columns = pairs.y_lengths if pairs.y is None else None
        x_result = _without_padding(scale * x_gradient, pairs.x_lengths, columns)
    if needed[1] and pairs.y is not None:
        y_result = _without_padding(scale * y_gradient, pairs.y_lengths)
    if torch.compiler.is_compiling():
        # A compiled backward pass has no derivative, but torch says so only if it reads an input that has.
        never = scale > math.inf
        x_result = None if x_result is None else torch.where(never, pairs.x, x_result)
        y_result = None if y_result is None or pairs.y is None else torch.where(never, pairs.y, y_result)
    return x_result, y_result


class _Gradient(torch.autograd.Function):
    """Ties gradients that a kernel computed to the inputs that they are functions of."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        return inputs[8].view_as(inputs[8]), inputs[9].view_as(inputs[9])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, x_upstream: Tensor, y_upstream: Tensor) -> tuple[Tensor | None, ...]:
        pairs, _ = _restore(ctx)
        if pairs.y is None:
            return _through_alignment(pairs, x_upstream) + (None,) * 8

        def gradients(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            wide_x, wide_y = widened(Series(x, pairs.x_lengths), Series(y, pairs.y_lengths))
            weights = pairs._replace(x=wide_x, y=wide_y).alignment()
            x_gradient, y_gradient = pull_back(weights, wide_x, wide_y, pairs.cost)
            return x_gradient.to(x.dtype), y_gradient.to(y.dtype)

        _check_second_order_fits(pairs)
        return torch.func.vjp(gradients, pairs.x, pairs.y)[1]((x_upstream, y_upstream)) + (None,) * 8


class _Alignment(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return Pairs(*inputs).run("alignment")[1]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return uncompiled(_through_alignment)(_restore(ctx)[0], upstream) + (None,) * 6


def _check_second_order_fits(pairs: Pairs) -> None:
    sizes = _op.padded_sizes(pairs.x, pairs.y)
    _op.check_dense_fits("a second derivative", *sizes, _SECOND_ORDER_CELL_BYTES, pairs.x.device)


def _through_alignment(pairs: Pairs, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of `(upstream * alignment).sum()`. Its Jacobian is a Hessian, so symmetric."""
    x, y = pairs.x, pairs.y
    if pairs.gamma == 0 or not len(x):  # A best path stays put.
        return torch.zeros_like(x), None if y is None else torch.zeros_like(y)
    _check_second_order_fits(pairs)
    direction = upstream.to(wide_dtype(x.device))
    settings = pairs.x_lengths, pairs.y_lengths, pairs.gamma, pairs.band
    tangent = _KernelTangent.apply if pairs.backend == "numba" else _portable_tangent
    if y is None:
        return tangent(x.to(direction.dtype), direction, *settings).to(x.dtype), None
    wide_x, wide_y = widened(Series(x, pairs.x_lengths), Series(y, pairs.y_lengths))
    weights = tangent(cost_matrix(wide_x, wide_y, pairs.cost), direction, *settings)
    x_gradient, y_gradient = pull_back(weights, wide_x, wide_y, pairs.cost)
    return (
        _without_padding(x_gradient, pairs.x_lengths).to(x.dtype),
        _without_padding(y_gradient, pairs.y_lengths).to(y.dtype),
    )


def _portable_tangent(costs: Tensor, direction: Tensor, *settings: Any) -> Tensor:
    return torch.func.vjp(lambda costs: differentiable_alignment(costs, *settings), costs)[1](direction)[0]


class _KernelTangent(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return _op.alignment_tangent(*inputs, "numba")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        costs, direction, *lengths = ctx.saved_tensors
        settings = *lengths, *ctx.settings
        pull = torch.func.vjp(lambda *both: _portable_tangent(*both, *settings), costs, direction)[1]
        return pull(upstream) + (None,) * 4
