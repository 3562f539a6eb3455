"""The values and their first derivative, which come from one kernel call, also in a tensor `gamma`.

Autograd then gives gamma's derivatives, and a GPU does not wait for its value. The gradient is the difference
of two nearly equal sums, so all of this is in float64.
"""

import inspect
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import check_float, check_float_tensor, describe
from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.modes import in_export, is_eager, is_transformed, needs_gradient, uncompiled
from trajops._runtime.ops import define_op
from trajops._runtime.torch_internals import retains_graph
from trajops.align.op import AlignResults, Options, Pairs
from trajops.align.second_order import Gradients
from trajops.align.series import without_padding

_LARGEST_SCALE = torch.finfo(torch.float32).max


def kernel_values(pairs: Pairs, dtype: torch.dtype) -> Tensor:
    """`[B]`, differentiable."""
    with_gradients = needs_gradient(pairs.x, pairs.y)
    if is_transformed():
        # Inside torch.func, torch.compile would trace the forward pass alone, and every derivative be 0.
        if torch.compiler.is_compiling():
            return uncompiled(kernel_values)(pairs, dtype)
    elif not with_gradients or in_export():
        return pairs.run("value").values.to(dtype=dtype)
    return _Values.apply(*pairs, with_gradients, dtype)[0]


def gradients_of(pairs: Pairs, upstream: Tensor) -> tuple[Any, Any]:
    """The gradients of `(upstream * values).sum()` in x and in y, from a new kernel call."""
    with torch.no_grad():
        results = pairs.run(_gradient_mode(pairs))
    return _scale_with_masks(pairs, results, upstream, for_x=True, for_y=pairs.y is not None)


def _gradient_mode(pairs: Pairs) -> str:
    return "weights" if pairs.y is None else "gradient"


class _Values(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        y: Tensor | None,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        options: Options,
        with_gradients: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, ...]:
        """The caller's own copy of the values, and then the op's results for the backward pass."""
        pairs = Pairs(x, y, x_lengths, y_lengths, options)
        results = pairs.run(_gradient_mode(pairs) if with_gradients else "value")
        return results.values.to(dtype=dtype, copy=True), *results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        x, y, x_lengths, y_lengths, ctx.options, ctx.has_gradients, _ = inputs
        _, values, x_gradient, y_gradient = output
        ctx.save_for_backward(x, y, x_lengths, y_lengths, values, x_gradient, y_gradient)
        ctx.mark_non_differentiable(values, x_gradient, y_gradient)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
            ctx.own_gradient = weakref.ref(x_gradient)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        x, y, x_lengths, y_lengths, values, x_gradient, y_gradient = ctx.saved_tensors
        pairs, (for_x, for_y) = Pairs(x, y, x_lengths, y_lengths, ctx.options), ctx.needs_input_grad[:2]
        gradients: Sequence[Tensor | None]
        if upstream is None:
            gradients = None, None
        elif not ctx.has_gradients:  # Under vmap, tensors do not tell that they need one.
            gradients = gradients_of(pairs, upstream)
        elif (scales := _finite_scales(upstream)) is None:
            results = AlignResults(values, x_gradient, y_gradient)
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
    pairs: Pairs, results: AlignResults, upstream: Tensor, *, for_x: bool, for_y: bool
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
    factor = gamma.rsqrt() if pairs.options.cost == "sqeuclidean" else gamma.reciprocal()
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
