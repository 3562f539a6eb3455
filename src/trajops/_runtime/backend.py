"""The choice between an op's portable, CPU and GPU bodies."""

import os
import sys
import threading
import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

from trajops._runtime.checks import check_choice

_DEVICE_OF = {"numba": "cpu", "triton": "cuda"}
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class BackendError(RuntimeError):
    """A backend's package cannot be imported, or cannot compile a kernel."""


class KernelError(BackendError):
    """One kernel does not compile for a device, or does not fit it. The backend's other kernels may."""


def _check_backend(label: str, name: object) -> str:
    name = check_choice(label, name, ("auto", "torch", *_DEVICE_OF))
    if name in _DEVICE_OF and find_spec(name) is None:
        raise ValueError(f"{label} {name!r} needs the {name} package: {_how_to_install(name)}")
    return name


def _how_to_install(name: str) -> str:
    return f"pip install {'triton-windows' if name == 'triton' and sys.platform == 'win32' else name}"


class _Override(threading.local):
    # Not a ContextVar, which would break torch.compile(fullgraph=True).
    def __init__(self) -> None:
        self.name: str | None = None


_override = _Override()
_default = _check_backend("TRAJOPS_BACKEND", os.environ.get("TRAJOPS_BACKEND") or "auto")
_failed: set[tuple[str, str, str | None]] = set()  # A backend, a device, and an op or None for all.
_warned: set[str] = set()


def set_backend(name: str) -> None:
    """Set the backend of all threads. It starts as the variable `TRAJOPS_BACKEND`, or else as `"auto"`.

    `name` is `"torch"` for the portable path, `"numba"` for the CPU kernels, `"triton"` for the GPU kernels,
    or `"auto"` for the fastest that works for each input. An op with no kernel for that backend takes the
    portable path. Only `"auto"` sends work from a device that has no kernels to the CPU. With
    `TRITON_INTERPRET=1`, `"triton"` also takes CPU tensors, very slowly. A kernel that fails under
    `"triton"` raises, and may leave a sampler's step or a `FrameStack`'s push part done.

    >>> set_backend("auto")
    """
    global _default
    _default = _check_backend("backend", name)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Use the backend `name`, as in `set_backend`, for the calls that this thread makes inside the block.

    A backward pass uses the backend of its forward pass.

    >>> with use_backend("torch"):
    ...     pass
    """
    previous, _override.name = _override.name, _check_backend("backend", name)
    try:
        yield
    finally:
        _override.name = previous


def chosen_backend() -> str:
    """What the user has asked for, which may be `"auto"`."""
    return _override.name or _default


def resolve_backend(chosen: str, offered: Container[str], tensor: Tensor | None, op: str = "") -> str:
    """Which of `op`'s `offered` bodies runs for `tensor`'s device. With no tensor, that is the CPU.

    The body `"host"` runs the op on copies on the CPU. It serves a device that has no kernels.
    """
    device = _device_of(tensor)
    kind = device.partition(":")[0]
    if chosen == "auto":
        name = "numba" if kind == "cpu" else "triton"
        may_copy = kind not in ("cpu", "meta") and "host" in offered
        if may_copy and kind == "cuda" and not _has_failed(name, device, op) and find_spec(name) is None:
            # An op with no GPU body of its own would not notice.
            give_up_on(name, tensor, op, BackendError("it is not installed"))
        if kind != _DEVICE_OF[name] or (_failed and _has_failed(name, device, op)):
            return "host" if may_copy and not _stays_on_device(kind) else "torch"
        return name if name in offered else "torch"
    if chosen == "torch" or chosen not in offered:
        return "torch"
    interpreted = chosen == "triton" and _INTERPRETED and kind == "cpu"
    if kind not in (_DEVICE_OF[chosen], "meta") and not interpreted:
        raise ValueError(f"backend {chosen!r} needs {_DEVICE_OF[chosen]} tensors, got tensors on {kind}")
    return chosen


def _has_failed(name: str, device: str, op: str) -> bool:
    return (name, device, None) in _failed or (name, device, op) in _failed


def _stays_on_device(kind: str) -> bool:
    """Without Numba a copy gains nothing, and a CUDA graph cannot hold the host's work."""
    return _has_failed("numba", "cpu", "") or (kind == "cuda" and torch.cuda.is_current_stream_capturing())


def give_up_on(name: str, tensor: Tensor | None, op: str, error: BackendError) -> None:
    """Keep `"auto"` from choosing this backend again where it failed, and warn once for each cause."""
    device, one_op = _device_of(tensor), isinstance(error, KernelError)
    _failed.add((name, device, op if one_op else None))
    if str(error) in _warned:
        return
    _warned.add(str(error))
    place = (f" for {op}" if one_op else "") + ("" if device == "cpu" else f" on {device}")
    instead = "It takes its slower portable path."
    if name == "triton" and one_op:
        instead = "That op takes a slower route."
    elif name == "triton":
        instead = (
            "Alignment and search then copy their tensors to the CPU and wait for its kernels, "
            "and other ops take the slower portable path."
        )
    remedy = "" if find_spec(name) else f" To install it: {_how_to_install(name)}."
    warnings.warn(
        f"trajops cannot use {name}{place}: {error}. {instead}{remedy} "
        "TRAJOPS_BACKEND=torch takes the portable path for every op, with no warning.",
        RuntimeWarning,
        stacklevel=2,
    )


def _device_of(tensor: Tensor | None) -> str:
    return "cpu" if tensor is None or tensor.is_cpu else str(tensor.device)
