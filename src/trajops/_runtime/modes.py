"""Which of torch's machinery follows a call: autograd, a `torch.func` transform, a compiler or a tracer."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from trajops._runtime.torch_internals import (
    backward_pass_id,
    has_dispatch_mode,
    has_function_mode,
    in_forward_mode,
    in_func_transform,
    is_exporting,
    is_jit_tracing,
    is_profiling,
)

OptionalTensor = TypeVar("OptionalTensor", Tensor, Tensor | None)

_ORDINARY = Tensor, torch.nn.Parameter


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether these tensors' memory holds their values, and nothing in torch would miss a kernel's work."""
    if is_dynamo_compiling() or in_func_transform() or in_forward_mode() or is_jit_tracing():
        return False
    if has_dispatch_mode() or has_function_mode() or is_profiling():
        return False
    try:
        for tensor in tensors:
            # Meta tensors, and the zero tensors of some derivatives, lie at address 0.
            if tensor is not None and (
                type(tensor) not in _ORDINARY
                or (tensor.requires_grad and torch.is_grad_enabled())
                or not tensor.data_ptr()
                or tensor.is_neg()
                or tensor.is_conj()
            ):
                return False
    except RuntimeError:  # A batched gradient has no address at all.
        return False
    return True


def needs_gradient(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work. Torch's own ops serve both, to any order."""
    return in_func_transform() or in_forward_mode()


def is_recorded() -> bool:
    """Whether `torch.export`, `make_fx` or `jit.trace` is making a graph, which will run with no Python."""
    if torch.compiler.is_compiling():
        return is_exporting()
    if is_jit_tracing():
        return True
    if not (has_dispatch_mode() or has_function_mode()):
        return False
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(proxies and proxies.get_proxy_mode())


def in_export() -> bool:
    """If so, call an op outside its `autograd.Function`, whose results a strict export would detach."""
    return torch.compiler.is_compiling() and is_exporting()


def in_onnx_export() -> bool:
    return is_recorded() and torch.onnx.is_in_onnx_export()


def check_not_traced(what: str) -> None:
    """Refuse work whose Python depends on values or on state, as a graph would hold one outcome for good."""
    if is_recorded():
        raise RuntimeError(
            f"{what} decides on the host, which this trace would freeze: "
            "call it outside the traced function, or use torch.compile"
        )


def check_not_replayed(what: str, *, traceable: bool = False) -> None:
    """Refuse a stateful step that a graph would freeze, or that checkpointing would run a second time."""
    if not (traceable or is_eager()):
        check_not_traced(what)
    if not is_dynamo_compiling() and backward_pass_id() >= 0 and _is_recomputing():
        raise RuntimeError(
            f"{what} keeps state, so a backward pass must not step it again: "
            "call it outside the checkpointed function"
        )


def _is_recomputing() -> bool:
    """Tells a checkpoint's second forward pass from a hook, which a backward pass runs once."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return torch.is_grad_enabled() or "torch.utils.checkpoint" in modules


def at_this_size(tensor: Tensor, axis: int) -> Tensor:
    """For code that reads this axis' size. `jit.trace` freezes what it read, so its graph refuses another."""
    size = tensor.shape[axis]  # A tensor only under jit.trace.
    return tensor.unflatten(axis, (int(size),)) if isinstance(size, Tensor) else tensor


def distinct(tensor: Tensor, other: Tensor) -> Tensor:
    """torch.compile refuses an `autograd.Function` that is given one tensor twice."""
    return tensor.view_as(tensor) if tensor is other else tensor


def in_fake_mode() -> bool:
    return not torch.compiler.is_compiling() and has_dispatch_mode() and type(torch.empty(0)) is not Tensor


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, left out of a compiled graph, for derivatives that torch.compile cannot trace."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def savable(tensor: OptionalTensor) -> OptionalTensor:
    """`tensor`, copied if autograd may want to save it but cannot, as it was made in inference mode."""
    if tensor is None or torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    return tensor.clone() if torch.is_grad_enabled() else tensor
