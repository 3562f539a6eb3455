"""The choice between an op's portable, CPU and GPU bodies."""

import os
import threading
import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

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
        raise ValueError(f"{label} {name!r} needs the {name} package: pip install {name}")
    return name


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
    portable path. With `TRITON_INTERPRET=1`, `"triton"` also takes CPU tensors, very slowly.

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
    """Which of `op`'s `offered` bodies runs on `tensor`'s device. With no tensor, the work is the host's."""
    device = _device_of(tensor)
    kind = device.partition(":")[0]
    if chosen == "auto":
        name = "numba" if kind == "cpu" else "triton"
        if _failed and ((name, device, None) in _failed or (name, device, op) in _failed):
            return "torch"
        return name if name in offered and kind == _DEVICE_OF[name] else "torch"
    if chosen == "torch" or chosen not in offered:
        return "torch"
    interpreted = chosen == "triton" and _INTERPRETED and kind == "cpu"
    if kind not in (_DEVICE_OF[chosen], "meta") and not interpreted:
        raise ValueError(f"backend {chosen!r} needs {_DEVICE_OF[chosen]} tensors, got tensors on {kind}")
    return chosen


def give_up_on(name: str, tensor: Tensor | None, op: str, error: BackendError) -> None:
    """Keep `"auto"` from choosing this backend again where it failed, and warn once for each cause."""
    device, one_op = _device_of(tensor), isinstance(error, KernelError)
    _failed.add((name, device, op if one_op else None))
    if str(error) in _warned:
        return
    _warned.add(str(error))
    place = (f" for {op}" if one_op else "") + ("" if device == "cpu" else f" on {device}")
    cost = (
        " Alignment will be slow: it takes many launches a frame." if name == "triton" and not one_op else ""
    )
    warnings.warn(
        f"trajops cannot use {name}{place}, and takes its slower portable path: {error}.{cost} "
        "TRAJOPS_BACKEND=torch does the same with no warning.",
        RuntimeWarning,
        stacklevel=2,
    )


def _device_of(tensor: Tensor | None) -> str:
    return "cpu" if tensor is None or tensor.is_cpu else str(tensor.device)
