"""The decorator and the launcher of Triton kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor


def kernel(function: Callable[..., Any]) -> Any:
    """`triton.jit` for an entry point, which `launch` starts. Its helpers take plain `triton.jit`.

    Annotate sizes and strides as `tl.int64` or `tl.int32`: then no value of theirs compiles a new
    kernel. The interpreter ignores the annotation, so widen a program's id before it meets an address.
    Pass a float in a tensor, or annotate it as `tl.float64`, unless float32 is enough.
    """
    parameters = inspect.signature(function).parameters.values()
    sizes = [p.name for p in parameters if p.annotation is tl.int64 or p.annotation is tl.int32]
    return triton.jit(function, do_not_specialize=sizes)


def launch(function: Any, programs: int, /, **arguments: Any) -> None:
    """Run that many programs, if any, on the device and the current stream of the first tensor.

    The grid has one axis, as the others end at 65,535. Meta tensors launch nothing, so a body can run
    on them to show that it reads no value on the host.
    """
    device = next(arg.device for arg in arguments.values() if isinstance(arg, Tensor))
    if programs == 0 or device.type == "meta":
        return
    # The interpreter computes with NumPy, which would warn of every inf and NaN, masked or not.
    with torch.cuda.device(device.index) if device.type == "cuda" else np.errstate(all="ignore"):
        function[(programs,)](**arguments)
