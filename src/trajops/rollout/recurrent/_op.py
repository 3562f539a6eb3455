"""The two ops of a GRU or LSTM layer: its forward pass, and its backward pass.

The *tape* is what the backward pass needs of each step, `[rows, T, 5, hidden]`: r, z, n, the state's share of
n and the previous h for a GRU; i, f, g, o and the previous c for an LSTM. The output is not needed, so the
caller may change it in place. All bodies write the same tape, so each can follow another's forward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from trajops._runtime.ops import define_op

TAPE_SLOTS = 5
# A step's four sums lie side by side: i, f, g, o, or r, z, the input's share of n, the state's share of n.
SLOTS = 4

Allocator: TypeAlias = Callable[[Sequence[int], torch.dtype], Tensor]


class ForwardJob(NamedTuple):
    x: Tensor  # [outer, T, inner, features], not empty. There are outer * inner rows.
    starts: Tensor  # [outer, T, inner]
    state: Tensor  # [parts, rows, hidden]: h, and for an LSTM c.
    initial: Tensor | None  # [parts, 1, hidden]: the state at a start. None is zero.
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    taped: bool


class Results(NamedTuple):
    output: Tensor
    last: Tensor  # The state after the last step.
    tape: Tensor  # Of no steps, unless the job is `taped`.


class BackwardJob(NamedTuple):
    x: Tensor
    starts: Tensor
    state: Tensor
    initial: Tensor | None
    weight_ih: Tensor
    weight_hh: Tensor
    tape: Tensor
    grad_output: Tensor
    grad_last: Tensor
    for_x: bool
    for_weights: bool


class Gradients(NamedTuple):
    """Those that the job does not ask for are empty."""

    x: Tensor
    state: Tensor
    initial: Tensor  # Each row's share, shaped as the state.
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor


def new_results(job: ForwardJob, empty: Allocator | None = None) -> Results:
    """Contiguous, and from `empty` if it is given."""
    outer, steps, inner, _ = job.x.shape
    parts, rows, hidden = job.state.shape
    empty, dtype = empty or _like(job.x), job.x.dtype
    return Results(
        empty((outer, steps, inner, hidden), dtype),
        empty((parts, rows, hidden), dtype),
        empty((rows, steps if job.taped else 0, TAPE_SLOTS, hidden), dtype),
    )


def _like(x: Tensor) -> Allocator:
    return lambda shape, _: x.new_empty(shape)


def new_gradients(job: BackwardJob, empty: Allocator | None = None) -> Gradients:
    """Contiguous, and from `empty` if it is given."""
    units = job.weight_hh.shape[0] if job.for_weights else 0
    shapes = (
        job.x.shape if job.for_x else (0,),
        job.state.shape,
        (0,) if job.initial is None else job.state.shape,
        (units, job.weight_ih.shape[1]),
        (units, job.weight_hh.shape[1]),
        (units,),
        (units,),
    )
    return Gradients._make((empty or _like(job.x))(shape, job.x.dtype) for shape in shapes)


def _bodies(function: str) -> dict[str, str]:
    modules = {"torch": "_torch", "numba": "_numba.body", "triton": "_triton.body"}
    return {backend: f"{__package__}.{module}:{function}" for backend, module in modules.items()}


forward_op = define_op(
    "recurrent_forward", ForwardJob, results=Results, bodies=_bodies("forward"), fake=new_results
)
backward_op = define_op(
    "recurrent_backward", BackwardJob, results=Gradients, bodies=_bodies("backward"), fake=new_gradients
)
