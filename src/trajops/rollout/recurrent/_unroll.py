"""`unroll`: its checks, and the walk over layers and directions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trajops._runtime.checks import check_device, check_float_tensor, describe
from trajops._runtime.dtypes import autocasts, compute_dtype
from trajops._runtime.modes import savable
from trajops.episodes._episodes import Episodes, check_episodes
from trajops.episodes._layout import around_time, check_leading
from trajops.rollout.recurrent._autograd import layer
from trajops.rollout.recurrent._modules import Network, Weights, read_network


def unroll(
    rnn: nn.RNNBase | nn.RNNCellBase,
    x: Tensor,
    episodes: Episodes,
    state: Tensor | Sequence[Tensor] | None = None,
) -> tuple[Tensor, Any]:
    """Run a recurrent module over a rollout, with its state zeroed at the start of every episode.

        state = 0 where episodes.starts[t]
        output[t], state = rnn(x[t], state)

    Gradients reach `x`, `state` and the module's parameters, and never cross a boundary.

    Args:
        rnn: an `nn.RNN`, `nn.GRU` or `nn.LSTM`, or one of their cells. Its `batch_first` is ignored. A
            bidirectional module runs each segment on its own, and has no state.
        x: `[*episodes.shape, features]`.
        episodes: the boundaries and the layout.
        state: the state before step 0, zero by default. It is in the module's own format, with the rows
            flattened: `[layers, rows, hidden]`, a pair `(h, c)` for an LSTM, no layer axis for a cell.

    Returns:
        The last layer's output, `[*episodes.shape, hidden]`, and the state for the next window, which is
        zero in rows whose last step is done. Mixed float dtypes promote.

    >>> episodes = Episodes.from_dones([[0, 0], [1, 0], [0, 1]], time_dim=0)
    >>> output, state = unroll(nn.GRU(4, 8), torch.randn(3, 2, 4), episodes)
    >>> output.shape, state.any(-1)
    (torch.Size([3, 2, 8]), tensor([[ True, False]]))
    """
    network = read_network(rnn)
    episodes = check_episodes(episodes)
    _check_input(network, x, episodes.shape)
    episodes = episodes.to(x.device)
    outer, _, inner = around_time(episodes.shape, episodes.time_dim)
    given = _check_state(network, state, outer * inner)

    dtype = network.layers[0][0].weight_ih.dtype
    for tensor in (x, *given):
        dtype = dtype if tensor.dtype == dtype else torch.promote_types(dtype, tensor.dtype)
    # Autocast means the activations to be narrower than the weights, so each result keeps its input's dtype.
    promotes = dtype == torch.float64 or not autocasts(x)

    output, final = _run(network, _as(compute_dtype(dtype), x), episodes, given)
    output = _as(dtype if promotes else x.dtype, output).view(*episodes.shape, output.shape[-1])
    if network.bidirectional:
        return output, None
    last = episodes.last
    parts = []
    for index, by_layer in enumerate(zip(*final, strict=True)):
        part = torch.stack(by_layer)
        if last is not None:
            part = torch.where(last.reshape(outer * inner, 1), 0, part)
        part = part[0] if network.is_cell else part
        parts.append(_as(given[index].dtype if given and not promotes else output.dtype, part))
    return output, tuple(parts) if network.kind == "lstm" else parts[0]


def _run(
    network: Network, x: Tensor, episodes: Episodes, given: list[Tensor]
) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """The output as `[outer, T, inner, width]`, and each layer's last state, all in `x`'s dtype."""
    layout, dtype = around_time(episodes.shape, episodes.time_dim), x.dtype
    x = savable(x).reshape(*layout, x.shape[-1])
    starts = episodes.starts.view(layout)
    zeros = [] if given else [x.new_zeros(layout[0] * layout[2], width) for width in network.widths]
    final = []
    for depth, directions in enumerate(network.layers):
        if depth and network.dropout:
            x = nn.functional.dropout(x, network.dropout)
        onward, *reverse = (_converted(weights, dtype) for weights in directions)
        state: Sequence[Tensor] = zeros or [savable(_as(dtype, part[depth])) for part in given]
        if layout[1] == 0:
            x = x.sum(-1, keepdim=True).expand(*layout, len(directions) * network.widths[0])
        elif reverse:
            ahead, _ = layer(network.kind, x, starts, state, onward)
            behind, _ = layer(network.kind, x.flip(1), episodes.dones.view(layout).flip(1), state, *reverse)
            x = torch.cat([ahead, behind.flip(1)], -1)
        else:
            x, state = layer(network.kind, x, starts, state, onward)
        final.append(state)
    return x, final


def _converted(weights: Weights, dtype: torch.dtype) -> Weights:
    converted: list = [None if weight is None else _as(dtype, weight) for weight in weights]
    return Weights(*converted)


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _check_beside_weights(name: str, value: object, network: Network) -> Tensor:
    tensor = check_float_tensor(name, value)
    check_device(name, tensor, network.layers[0][0].weight_ih.device, "rnn")
    return tensor


def _check_input(network: Network, x: Tensor, shape: torch.Size) -> None:
    check_leading("x", _check_beside_weights("x", x, network), shape)
    expected = [*shape, network.layers[0][0].weight_ih.shape[1]]
    if list(x.shape) != expected:
        raise ValueError(f"x must be [*episodes.shape, input_size] = {expected}, got shape {list(x.shape)}")


def _check_state(network: Network, state: object, rows: int) -> list[Tensor]:
    """The state's parts, each with a layer axis; none if there is no state."""
    if state is None:
        return []
    if network.bidirectional:
        raise ValueError("state must be None for a bidirectional rnn, which runs each segment on its own")
    if network.kind != "lstm":
        named = {"state": state}
    elif isinstance(state, tuple | list) and len(state) == 2:
        named = {"state[0]": state[0], "state[1]": state[1]}
    else:
        raise TypeError(f"state must be a pair (h, c) for an LSTM, got {describe(state)}")
    axes, leading = ("rows", [rows]) if network.is_cell else ("layers, rows", [len(network.layers), rows])
    parts = []
    for (name, value), width in zip(named.items(), network.widths, strict=True):
        part = _check_beside_weights(name, value, network)
        if list(part.shape) != [*leading, width]:
            raise ValueError(
                f"{name} must be [{axes}, hidden] = {[*leading, width]}, got shape {list(part.shape)}"
            )
        parts.append(part.unsqueeze(0) if network.is_cell else part)
    return parts
