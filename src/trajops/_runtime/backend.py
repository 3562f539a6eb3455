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
_failed: set[str] = set()


def set_backend(name: str) -> None:
    """Set the backend of all threads. It starts as the variable `TRAJOPS_BACKEND`, or else as `"auto"`.

    `"torch"` is the portable path, `"numba"` the CPU kernels, `"triton"` the GPU kernels, and `"auto"`
    the fastest that works for each input. An op with no body for the chosen backend takes the portable
    path. With `TRITON_INTERPRET=1`, `"triton"` also takes CPU tensors, very slowly.

    >>> set_backend("auto")
    """
    global _default
    _default = _check_backend("backend", name)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Override `set_backend` for the calls that this thread makes inside the block.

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


def resolve_backend(chosen: str, offered: Container[str], tensor: Tensor | None) -> str:
    """Which of the `offered` bodies runs on `tensor`'s device. Without a tensor, the work is the host's."""
    kind = "cpu" if tensor is None or tensor.is_cpu else tensor.device.type
    if chosen == "auto":
        name = "numba" if kind == "cpu" else "triton"
        return name if name in offered and kind == _DEVICE_OF[name] and name not in _failed else "torch"
    if chosen == "torch" or chosen not in offered:
        return "torch"
    interpreted = chosen == "triton" and _INTERPRETED and kind == "cpu"
    if kind not in (_DEVICE_OF[chosen], "meta") and not interpreted:
        raise ValueError(f"backend {chosen!r} needs {_DEVICE_OF[chosen]} tensors, got tensors on {kind}")
    return chosen


def give_up_on(name: str, error: BackendError) -> None:
    """Keep `"auto"` from choosing this backend again, and say so once."""
    if name not in _failed:
        _failed.add(name)
        warnings.warn(
            f"trajops cannot use {name}, and takes its slower portable path: {error}. "
            "TRAJOPS_BACKEND=torch does the same with no warning.",
            RuntimeWarning,
            stacklevel=2,
        )
