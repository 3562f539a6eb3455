"""The decorator and the launcher of Triton kernels."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.backend import BackendError
from trajops._runtime.gpu.failures import as_backend_error

_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns if this is left to its default, which will change.


def kernel(function: Callable[..., Any] | None = None, /, *, aligned: Collection[str] = ()) -> Any:
    """`triton.jit` for an entry point, which `launch` starts. Its helpers take plain `triton.jit`.

    Annotate sizes and strides as `tl.int64` or `tl.int32`: then no value of theirs compiles a new
    kernel. The interpreter ignores the annotation, so widen a program's id before it meets an address.
    Pass a float in a tensor, or annotate it as `tl.float64`, unless float32 is enough.

    Nor does a tensor's address compile a new kernel, unless it is in a tuple or named in `aligned`. Triton
    reads those in wide words where the address allows it, so name only tensors that are never slices.
    """
    if function is None:
        return partial(kernel, aligned=aligned)
    parameters = inspect.signature(function).parameters.values()
    sizes = [p.name for p in parameters if p.annotation is tl.int64 or p.annotation is tl.int32]
    tensors = [p.name for p in parameters if p.annotation is tl.tensor and p.name not in aligned]
    return triton.jit(function, do_not_specialize=sizes, do_not_specialize_on_alignment=tensors)


def launch(function: Any, programs: int, /, **arguments: Any) -> None:
    """Run that many programs, if any, on the device and the current stream of the first tensor.

    The grid has one axis, as the others end at 65,535. Meta tensors launch nothing, so a body can run
    on them to show that it reads no value on the host. If Triton cannot build the kernel for the device,
    this raises `BackendError`, and nothing has run.
    """
    if programs:
        _on_device(function, arguments, lambda: function[(programs,)](**_OPTIONS, **arguments))


def build(function: Any, /, **arguments: Any) -> None:
    """Compile and load what `launch` would run, or raise its `BackendError`. Nothing runs.

    A body that changes state with one kernel and then launches another builds that one first.
    """

    def compile_and_load() -> None:
        compiled = function.warmup(grid=(1,), **_OPTIONS, **arguments)
        if compiled is not None:  # The interpreter builds nothing.
            compiled[1, 1, 1]  # Builds the launcher, and loads the binary onto the device.

    _on_device(function, arguments, compile_and_load)


def _on_device(function: Any, arguments: dict[str, Any], action: Callable[[], object]) -> None:
    device = next(arg.device for arg in arguments.values() if isinstance(arg, Tensor))
    if device.type == "meta":
        return
    if not isinstance(function, triton.JITFunction):
        with np.errstate(all="ignore"), _bool_comparisons():  # NumPy would warn of every inf and NaN.
            action()
        return
    with torch.cuda.device(device.index):
        _check_capability(device.index)
        try:
            action()
        except Exception as error:
            if (failure := as_backend_error(function.__name__, error)) is None:
                raise
            raise failure from error


@contextmanager
def _bool_comparisons() -> Iterator[None]:
    """Triton's interpreter gives a comparison of scalars its operands' type, and 3.9 refuses such a mask."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def binary_op(*operands: Any) -> Any:
        result = type(builder).binary_op(builder, *operands)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    builder.binary_op = binary_op
    try:
        yield
    finally:
        vars(builder).pop("binary_op", None)


@cache
def _check_capability(index: int) -> None:
    """For an older card Triton's compiler may not raise, but abort the process. AMD's numbers are higher."""
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        raise BackendError(f"it needs compute capability 8.0, and the card has {major}.{minor}")
