"""What autograd and `torch.func` ask of a call, and so whether a kernel may serve it."""

from typing import TypeVar

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

OptionalTensor = TypeVar("OptionalTensor", Tensor, Tensor | None)

_ORDINARY = Tensor, torch.nn.Parameter


def needs_gradient(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work. Torch's own ops serve both, to any order."""
    return torch._C._are_functorch_transforms_active() or in_forward_mode()


def is_untracked(*tensors: Tensor | None) -> bool:
    """Whether no derivative, transform or trace follows these tensors, so a kernel needs no registered op."""
    return not (torch.compiler.is_compiling() or is_transformed() or needs_gradient(*tensors))


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary CPU tensors, whose values may be read with no mode or trace missing it."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and not (type(tensor) in _ORDINARY and tensor.is_cpu):
            return False
    return not (
        is_transformed()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    )


def values_of(tensor: Tensor) -> list[float] | None:
    """Those of a gradient with one axis, if they can be read at no risk and with no wait."""
    stored = is_plain(tensor) and not (tensor._is_zerotensor() or is_legacy_batchedtensor(tensor))
    return tensor.tolist() if stored else None


def is_last_backward() -> bool:
    """Whether the running backward pass frees its graph, so that a node may use up what it saved."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def savable(tensor: OptionalTensor) -> OptionalTensor:
    """`tensor`, copied if autograd may want to save it but cannot, as it was made in inference mode."""
    if tensor is None or torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    return tensor.clone() if torch.is_grad_enabled() else tensor
