"""The choice between an op's portable, CPU and GPU bodies."""

import os
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from trajops._runtime.checks import check_choice

_DEVICE_OF = {"numba": "cpu", "triton": "cuda"}
_INSTALLED = {"auto": True, "torch": True} | {name: find_spec(name) is not None for name in _DEVICE_OF}
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class _Choice(threading.local):
    # Not a ContextVar, which would break torch.compile(fullgraph=True).
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a backend for the calls that this thread makes inside the block.

    `"torch"` is the portable path, `"numba"` the CPU kernels, `"triton"` the GPU kernels, and `"auto"`
    the fastest for each input. An op with no body for the chosen backend takes the portable path.
    A backward pass uses the backend of its forward pass. With `TRITON_INTERPRET=1`, `"triton"` also
    takes CPU tensors, very slowly.

    >>> with use_backend("torch"):
    ...     pass
    """
    if not _INSTALLED[check_choice("backend", name, _INSTALLED)]:
        raise ValueError(f"backend {name!r} needs the {name} package: pip install {name}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def select_backend(device: torch.device, offered: Container[str]) -> str:
    """The backend to run on `device`, given the kernels that an op offers beside its portable body."""
    name, kind = _choice.name, device.type
    if name == "auto":
        name = "numba" if kind == "cpu" else "triton"
        usable = name in offered and _INSTALLED[name] and kind == _DEVICE_OF[name]
        return name if usable else "torch"
    if name == "torch" or name not in offered:
        return "torch"
    interpreted = name == "triton" and _INTERPRETED and kind == "cpu"
    if kind not in (_DEVICE_OF[name], "meta") and not interpreted:
        raise ValueError(f"backend {name!r} needs {_DEVICE_OF[name]} tensors, got tensors on {device}")
    return name
