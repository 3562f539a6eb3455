"""`unroll`: its checks, and the walk over layers and directions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trajops._runtime.checks import check_device, check_float_tensor, from_array
from trajops._runtime.dtypes import as_dtype, autocasts, compute_dtype
from trajops._runtime.modes import savable
from trajops.episodes.episodes import Episodes, check_episodes, starts_of
from trajops.episodes.layout import around_time, check_leading
from trajops.rollout.recurrent.cell import unroll_by_calls
from trajops.rollout.recurrent.modules import (
    Network,
    Weights,
    check_state_parts,
    read_network,
)
from trajops.rollout.recurrent.op import joined, layer


def unroll(
    rnn: nn.RNNBase | nn.RNNCellBase,
    x: Tensor,
    episodes: Episodes,
    state: Tensor | Sequence[Tensor] | None = None,
    *,
    initial: Tensor | Sequence[Tensor] | None = None,
) -> tuple[Tensor, Any]:
    """Run a recurrent module over a rollout, with its state reset at the start of every episode::

        state = initial where episodes.starts[t]
        output[t], state = rnn(x[t], state)

    Gradients reach `x`, `state`, `initial` and the module's parameters, and never cross a boundary. On a
    GPU the time loop follows `torch.backends.cudnn.allow_tf32`, as the module itself does.

    The module may have any `num_layers`, `bias`, `dropout` and `proj_size`. Half types are computed in
    float32, also under autocast. A NaN stays in its episode, but reaches the gradients of the parameters,
    which all episodes share. Their sums depend on the number of threads.

    A module that is called a step at a time is always given a state, so pass a learned one as `initial`. It
    must take your dtypes as they are.

    Args:
        rnn: an `nn.RNN`, `nn.GRU` or `nn.LSTM`, or one of their cells. Its `batch_first` is ignored. A
            bidirectional module runs each segment on its own, and has no state. A module with hooks or its
            own `forward` is called a step at a time, which is much slower.
        x: `[*episodes.shape, features]`.
        episodes: the boundaries and the layout.
        state: the state before step 0, `initial` by default. It is in the module's own format, with the
            rows flattened: `[layers, rows, hidden]`, a pair `(h, c)` for an LSTM, no layer axis for a cell.
        initial: the state at a start, in the same format with one row. Zero by default.

    Returns:
        The last layer's output, `[*episodes.shape, hidden]`, and the state for the next window, which is
        `initial` in rows whose last step is done. Mixed float dtypes promote.

    >>> episodes = Episodes.from_dones([[0, 0], [1, 0], [0, 1]], time_dim=0)
    >>> output, state = unroll(nn.GRU(4, 8), torch.randn(3, 2, 4), episodes)
    >>> output.shape, state.any(-1)
    (torch.Size([3, 2, 8]), tensor([[ True, False]]))
    """
    x = from_array(x)
    if (network := read_network(rnn)) is None:
        return unroll_by_calls(rnn, x, episodes, state, initial)
    shape, weight = check_episodes(episodes).shape, network.layers[0][0].weight_ih
    if check_float_tensor("x", x).shape != (expected := (*shape, weight.shape[1])):
        check_leading("x", x, shape)
        raise ValueError(
            f"x must be [*episodes.shape, input_size] = {list(expected)}, got shape {list(x.shape)}"
        )
    episodes, dtype, is_mixed = episodes.to(network.device), weight.dtype, False
    outer, _, inner = layout = around_time(shape, episodes.time_dim)
    given = [] if state is None else check_state_parts(rnn, "state", state, outer * inner)
    at_start = [] if initial is None else check_state_parts(rnn, "initial", initial, 1)
    for name, parts in ("x", [x]), ("state", given), ("initial", at_start):
        for part in parts:
            check_device(name, part, network.device, "rnn")
            if part.dtype != dtype:
                dtype, is_mixed = torch.promote_types(dtype, part.dtype), True
    output_dtype, state_dtypes = dtype, [dtype, dtype]
    # Autocast means the activations to be narrower than the weights, so each result keeps its input's dtype.
    if is_mixed and dtype != torch.float64 and autocasts(x):
        output_dtype, state_dtypes = x.dtype, [part.dtype for part in given or (x, x)]

    if (wide := compute_dtype(dtype)) != dtype or is_mixed or torch.is_grad_enabled():
        (x,), given, at_start = (
            [savable(as_dtype(wide, t)) for t in parts] for parts in ([x], given, at_start)
        )
    given = given or [part.expand(-1, outer * inner, -1) for part in at_start]
    output, final = _run(network, x.reshape(*layout, expected[-1]), episodes, given, at_start)
    output = as_dtype(output_dtype, output).view(*shape, output.shape[-1])
    if network.bidirectional:
        return output, None
    last, parts = episodes.last, []
    for index, by_layer in enumerate(zip(*final, strict=True)):
        part = joined(by_layer)
        if last is not None:
            ended = last.reshape(outer * inner, 1)
            part = torch.where(ended, at_start[index], part) if at_start else part.masked_fill(ended, 0)
        parts.append(as_dtype(state_dtypes[index], part[0] if network.is_cell else part))
    return output, tuple(parts) if network.kind == "lstm" else parts[0]


def _run(
    network: Network, x: Tensor, episodes: Episodes, given: list[Tensor], initial: list[Tensor]
) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """From `x` as `[outer, T, inner, features]`: the output in that layout, and each layer's last state."""
    outer, steps, inner, _ = x.shape
    # A backward pass needs a copy: the next `add` rewrites the flags of a replay ring.
    starts = (episodes.starts if torch.is_grad_enabled() else starts_of(episodes)).reshape(
        outer, steps, inner
    )
    zeros = [] if given else [x.new_zeros(1, outer * inner, width) for width in network.widths]
    final = []
    for depth, (onward, *reverse) in enumerate(network.layers):
        if depth and network.dropout:
            x = nn.functional.dropout(x, network.dropout)
        state: Sequence[Tensor] = zeros or _of_layer(given, depth)
        at_start, onward = _of_layer(initial, depth) if initial else None, _converted(onward, x.dtype)
        if steps == 0:
            x = x.sum(-1, keepdim=True).expand(outer, 0, inner, (1 + len(reverse)) * network.widths[0])
            state = [part.clone() for part in state]
        elif reverse:
            ends, backward = episodes.dones.view(starts.shape).flip(1), _converted(reverse[0], x.dtype)
            ahead, _ = layer(network.kind, x, starts, state, None, onward)
            behind, _ = layer(network.kind, x.flip(1), ends, state, None, backward)
            x = torch.cat([ahead, behind.flip(1)], -1)
        else:
            x, state = layer(network.kind, x, starts, state, at_start, onward)
        final.append(state)
    return x, final


def _of_layer(parts: list[Tensor], depth: int) -> list[Tensor]:
    return [part if part.shape[0] == 1 else part[depth : depth + 1] for part in parts]


def _converted(weights: Weights, dtype: torch.dtype) -> Weights:
    converted: list = [
        weight if weight is None or weight.dtype == dtype else weight.to(dtype) for weight in weights
    ]
    return Weights._make(converted)
