"""What a case is made of."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Work(NamedTuple):
    """Each function takes the tensors that `draw` returns, and gives a list of results that must agree."""

    draw: Callable
    ours: Callable
    plain: Callable | None = None  # From `torch.compile`, the op as a user would write it.
    peers: dict | None = None
    floors: dict | None = None  # These do less than the op, so their results are not compared.
    moved: Callable | None = None  # The fewest bytes that a call reads and writes.
    launches: int = 1  # With fewer, some of it took the portable path.
    steps: int = 0  # If it keeps state: the calls in which it does all that it ever does.
    comparable: Callable | None = None  # From a first call's results and inputs, what `plain` must match.


class Case(NamedTuple):
    name: str
    title: str
    build: Callable  # From a device and a float dtype, the `Work`. Its random numbers are the same in both.
    targets: dict | None = None  # For an H100: see `report.TARGETS`.
    tf32: bool = False  # For matrix products. cuDNN keeps its own default, which is TF32.
    coarse: bool = False  # Whether trajops computes some of it in TF32.
    compiled: bool = True  # Whether it has a `plain` to time.
    on_host: bool = False  # Whether the host decides for it, so that no graph can replay it.


def size(device, gpu, interpreter):
    return gpu if device.type == "cuda" else interpreter


def with_gradients(function, leaves, upstream=None, parameters=()):
    """The leaves are new in each call, as autograd ties one to a stream, and a capture has its own."""
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    result = function(*leaves)
    upstream = torch.ones_like(result) if upstream is None else upstream
    return [result.detach(), *torch.autograd.grad(result, [*leaves, *parameters], upstream)]
