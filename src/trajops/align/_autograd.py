"""The values and their first derivative, which come from one kernel call. Forward mode raises."""

import inspect
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.modes import in_export, is_eager, is_transformed, needs_gradient, uncompiled
from trajops._runtime.torch_internals import retains_graph
from trajops.align._op import Pairs, Results, Settings
from trajops.align._second_order import Gradients
from trajops.align._series import without_padding

_LARGEST_SCALE = torch.finfo(torch.float32).max


def values_of(pairs: Pairs, dtype: torch.dtype) -> Tensor:
    """`[B]`, differentiable."""
    with_gradients = needs_gradient(pairs.x, pairs.y)
    if is_transformed():
        # Inside torch.func, torch.compile would trace the forward pass alone, and every derivative be 0.
        if torch.compiler.is_compiling():
            return uncompiled(values_of)(pairs, dtype)
    elif not with_gradients or in_export():
        return pairs.run("value").values.to(dtype=dtype)
    return _Values.apply(*pairs, with_gradients, dtype)[0]


def gradients_of(pairs: Pairs, upstream: Tensor) -> tuple[Any, Any]:
    """The gradients of `(upstream * values).sum()` in x and in y, from a new kernel call."""
    with torch.no_grad():
        results = pairs.run(_gradient_want(pairs))
    return _scale_with_masks(pairs, results, upstream, for_x=True, for_y=pairs.y is not None)


def _gradient_want(pairs: Pairs) -> str:
    return "weights" if pairs.y is None else "gradient"


class _Values(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        y: Tensor | None,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        settings: Settings,
        with_gradients: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, ...]:
        """The caller's own copy of the values, and then the op's results for the backward pass."""
        pairs = Pairs(x, y, x_lengths, y_lengths, settings)
        results = pairs.run(_gradient_want(pairs) if with_gradients else "value")
        return results.values.to(dtype=dtype, copy=True), *results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        x, y, x_lengths, y_lengths, ctx.settings, ctx.has_gradients, _ = inputs
        _, values, x_gradient, y_gradient = output
        ctx.save_for_backward(x, y, x_lengths, y_lengths, values, x_gradient, y_gradient)
        ctx.mark_non_differentiable(values, x_gradient, y_gradient)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
            ctx.own_gradient = weakref.ref(x_gradient)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        x, y, x_lengths, y_lengths, values, x_gradient, y_gradient = ctx.saved_tensors
        pairs, (for_x, for_y) = Pairs(x, y, x_lengths, y_lengths, ctx.settings), ctx.needs_input_grad[:2]
        gradients: Sequence[Tensor | None]
        if upstream is None:
            gradients = None, None
        elif not ctx.has_gradients:  # Under vmap, tensors do not tell that they need one.
            gradients = gradients_of(pairs, upstream)
        elif (scales := _finite_scales(upstream)) is None:
            results = Results(values, x_gradient, y_gradient)
            gradients = _scale_with_masks(pairs, results, upstream, for_x=for_x, for_y=for_y)
        else:
            gradients = x_gradient if for_x else None, y_gradient if for_y else None
            # A saved-tensor hook gives back another tensor, whose memory may be shared.
            in_place = not retains_graph() and x_gradient is ctx.own_gradient()
            if not (in_place and scales.count(1) == len(scales)):
                scale = upstream.to(dtype=x.dtype).view(-1, 1, 1)
                multiply = Tensor.mul_ if in_place else Tensor.mul
                gradients = [
                    None if gradient is None else multiply(gradient, scale) for gradient in gradients
                ]
        return *gradients, None, None, None, None, None


# `apply` binds its arguments to the signature at every call: by name, that is a third of a small call's time.
_Values.forward.__signature__ = inspect.signature(lambda *inputs: None)  # type: ignore[attr-defined]


def _finite_scales(upstream: Tensor) -> list[float] | None:
    """The upstream gradient, if it can be read with no wait, and a plain product keeps zeros as they are."""
    if torch.is_grad_enabled() or not (is_eager(upstream) and upstream.is_cpu):
        return None
    scales = upstream.tolist()
    return scales if sum(map(abs, scales)) < _LARGEST_SCALE else None


def _scale_with_masks(
    pairs: Pairs, results: Results, upstream: Tensor, *, for_x: bool, for_y: bool
) -> tuple[Any, Any]:
    """The gradients times `upstream`, differentiable. Padding, and a pair with no path, always get 0."""
    values, x_gradient, y_gradient = results
    if torch.is_grad_enabled():
        x_gradient, y_gradient = Gradients.apply(*pairs, x_gradient, y_gradient)
    scale = upstream.masked_fill(values == math.inf, 0).to(x_gradient.dtype).view(-1, 1, 1)

    def scaled(given: Any, gradient: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
        gradient = without_padding(scale * gradient, rows, columns)
        # A compiled backward pass has no derivative, but torch says so only if it reads an input that has.
        return torch.where(scale > math.inf, given, gradient) if torch.compiler.is_compiling() else gradient

    columns = pairs.y_lengths if pairs.y is None else None
    return (
        scaled(pairs.x, x_gradient, pairs.x_lengths, columns) if for_x else None,
        scaled(pairs.y, y_gradient, pairs.y_lengths, None) if for_y else None,
    )
