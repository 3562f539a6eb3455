"""Drop-ins for Sample Factory's `rnn_utils`, and a way around packing altogether.

Tensors are flat and environment-major, `[N * T, ...]`: N rollouts of T steps, end to end.

Unlike in the original, any flag but 0 is a done, and a done clears a NaN in the state. Segments of equal
length may be packed in another order.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trajops import Episodes, unroll
from trajops._runtime.checks import TensorLike, as_tensor, check_int, check_tensor, describe

__all__ = ["build_core_out_from_seq", "build_rnn_inputs", "unroll_core"]


def build_rnn_inputs(x: Tensor, *args: Any, **kwargs: Any) -> tuple[PackedSequence, Tensor, Tensor]:
    """`(x, dones_cpu, rnn_states, T)`, or the older `(x, dones, dones_cpu, rnn_states, T)`.

    `rnn_states` holds the stored state of every step. Returns the steps as one sequence a segment, each
    segment's first state (zero where it follows a done), and the indices for `build_core_out_from_seq`.
    """
    if len(args) + len(kwargs) == 4 and kwargs.pop("dones", None) is None:
        args = args[1:]  # The older form also passes the flags on the device.
    return _build_rnn_inputs(x, *args, **kwargs)


def _build_rnn_inputs(
    x: Tensor, dones_cpu: TensorLike, rnn_states: Tensor, T: int
) -> tuple[PackedSequence, Tensor, Tensor]:
    episodes = _episodes_of(x, dones_cpu, rnn_states, T)
    packed: Any = episodes.pack(torch.arange(len(x), device=episodes.device).view(episodes.shape))
    steps, order, ranks = (
        t.to(x.device) for t in (packed.data, packed.sorted_indices, packed.unsorted_indices)
    )
    firsts = steps.index_select(0, ranks)  # The first batch holds every segment's first step.
    follows_done = (firsts % T != 0).view(-1, *(1,) * (rnn_states.ndim - 1))
    states = rnn_states.index_select(0, firsts).masked_fill(follows_done, 0)
    inverse = torch.empty_like(steps).scatter_(0, steps, torch.arange(len(x), device=x.device))
    return PackedSequence(x.index_select(0, steps), packed.batch_sizes, order, ranks), states, inverse


def build_core_out_from_seq(x_seq: PackedSequence, inverted_select_inds: Tensor) -> Tensor:
    """The steps of a sequence from `build_rnn_inputs`, or of an RNN's output for it, in their first order."""
    return x_seq.data.index_select(0, inverted_select_inds)


def unroll_core(core: Any, x: Tensor, dones: TensorLike, rnn_states: Tensor, T: int) -> Tensor:
    """What `build_rnn_inputs`, a `ModelCoreRNN` and `build_core_out_from_seq` give together, by `unroll`."""
    episodes, rnn = _episodes_of(x, dones, rnn_states, T), getattr(core, "core", None)
    if not isinstance(rnn, torch.nn.GRU | torch.nn.LSTM):
        raise TypeError(
            f"core must be a ModelCoreRNN, with a GRU or an LSTM as its `core`, got {describe(core)}"
        )
    stored = rnn_states[::T].unflatten(1, (rnn.num_layers, -1)).transpose(0, 1)
    state: Any = stored.chunk(2, -1) if isinstance(rnn, torch.nn.LSTM) else stored
    return unroll(rnn, x.unflatten(0, episodes.shape), episodes, state)[0].flatten(0, 1)


def _episodes_of(x: Tensor, dones: TensorLike, rnn_states: Tensor, T: int) -> Episodes:
    steps, dones = len(check_tensor("x", x)), as_tensor("dones", dones)
    if steps % check_int("T", T, minimum=1):
        raise ValueError(f"x must hold whole rollouts of T = {T} steps, got {steps} steps")
    if dones.shape not in ((steps,), (steps, 1)):
        raise ValueError(f"dones must have one flag for each of the {steps} steps, got {describe(dones)}")
    if check_tensor("rnn_states", rnn_states).shape[:1] != (steps,):
        raise ValueError(
            f"rnn_states must have a state for each of the {steps} steps, got {describe(rnn_states)}"
        )
    return Episodes.from_dones(dones.reshape(steps // T, T), time_dim=1, first=False)
