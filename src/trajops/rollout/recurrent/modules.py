"""What `unroll` reads from torch's recurrent modules."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from trajops._runtime.checks import check_float_tensor, describe, tensor_of
from trajops._runtime.torch_internals import hooks_of

_CLASSES = (nn.GRU, nn.LSTM, nn.RNN, nn.GRUCell, nn.LSTMCell, nn.RNNCell)
_FORWARDS = tuple(known.forward for known in _CLASSES)
_DERIVING = (BasePruningMethod, SpectralNorm, WeightNorm)  # Hooks that compute a weight before each call.
_GATES = {"gru": 3, "lstm": 4, "tanh": 1, "relu": 1}


class Weights(NamedTuple):
    """One direction of one layer, under torch's names."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None = None


class Network(NamedTuple):
    kind: str  # "gru", "lstm", "tanh" or "relu".
    layers: list[list[Weights]]  # By layer, then direction.
    widths: tuple[int, ...]  # Of the state's parts: h, and for an LSTM c.
    dropout: float
    is_cell: bool
    device: torch.device

    @property
    def bidirectional(self) -> bool:
        return len(self.layers[0]) == 2


def read_network(rnn: Any) -> Network | None:
    """None if `rnn` must be called: it has its own `forward`, or hooks that do more than derive weights."""
    if not isinstance(rnn, _CLASSES):
        raise TypeError(
            f"rnn must be an nn.RNN, nn.GRU, nn.LSTM or one of their cells, got {describe(rnn)}. "
            "Any other memory model runs through unroll_cell"
        )
    hooks = hooks_of(rnn)
    if type(rnn).forward not in _FORWARDS or "forward" in rnn.__dict__:
        return None
    if hooks and not all(isinstance(hook, _DERIVING) for hook in hooks):
        return None
    for hook in hooks:  # Or the weights that they derive would be stale.
        hook(rnn, ())

    if isinstance(rnn, nn.RNNCellBase):
        is_cell, depth, ways, dropout, projected = True, 1, 1, 0.0, 0
    else:
        is_cell, depth, ways, projected = False, rnn.num_layers, 1 + rnn.bidirectional, rnn.proj_size
        dropout = rnn.dropout if rnn.training else 0.0
    widths = state_widths(rnn)
    if isinstance(rnn, (nn.LSTM, nn.LSTMCell)):
        kind = "lstm"
    else:
        kind = "gru" if isinstance(rnn, (nn.GRU, nn.GRUCell)) else rnn.nonlinearity
    if kind not in _GATES:
        raise ValueError(f"rnn.nonlinearity must be 'tanh' or 'relu', got {describe(kind)}")
    units = _GATES[kind] * rnn.hidden_size
    bias = (units,) if rnn.bias else None
    layers: list[list[Weights]] = []
    devices: set[torch.device] = set()
    for layer in range(depth):
        features = ways * widths[0] if layer else rnn.input_size
        shapes = ((units, features), (units, widths[0]), bias, bias, widths if projected else None)
        layers.append([_read_weights(rnn, "" if is_cell else f"_l{layer}", shapes, devices)])
        if ways == 2:
            layers[-1].append(_read_weights(rnn, f"_l{layer}_reverse", shapes, devices))
    if len(devices) > 1:
        raise ValueError(
            f"rnn must be on one device, got weights on {' and '.join(sorted(map(str, devices)))}"
        )
    return Network(kind, layers, widths, dropout, is_cell, layers[0][0].weight_ih.device)


def state_widths(rnn: Any) -> tuple[int, ...]:
    """Of the state's parts: h, and for an LSTM c."""
    if isinstance(rnn, nn.LSTM):
        return rnn.proj_size or rnn.hidden_size, rnn.hidden_size
    return (rnn.hidden_size,) * (2 if isinstance(rnn, nn.LSTMCell) else 1)


def check_state_parts(rnn: Any, label: str, state: object, rows: int) -> list[Tensor]:
    """The state's parts, each with a layer axis; none if there is no state."""
    if state is None:
        return []
    is_cell, widths = isinstance(rnn, nn.RNNCellBase), state_widths(rnn)
    if not is_cell and rnn.bidirectional:
        raise ValueError(f"{label} must be None for a bidirectional rnn, which runs each segment on its own")
    if len(widths) == 1:
        named = {label: state}
    elif isinstance(state, tuple | list) and len(state) == 2:
        named = {f"{label}[0]": state[0], f"{label}[1]": state[1]}
    else:
        raise TypeError(f"{label} must be a pair (h, c) for an LSTM, got {describe(state)}")
    axes, leading = ("rows", (rows,)) if is_cell else ("layers, rows", (rnn.num_layers, rows))
    parts = []
    for (name, value), width in zip(named.items(), widths, strict=True):
        part = check_float_tensor(name, tensor_of(name, value))
        if part.shape != (*leading, width):
            raise ValueError(
                f"{name} must be [{axes}, hidden] = {[*leading, width]}, got shape {list(part.shape)}"
            )
        parts.append(part.unsqueeze(0) if is_cell else part)
    return parts


def _read_weights(
    rnn: nn.Module, suffix: str, shapes: tuple[tuple[int, ...] | None, ...], devices: set[torch.device]
) -> Weights:
    """Checks each shape, as a user may have replaced a parameter and the kernels do not check bounds."""
    found: list = []
    for name, shape in zip(Weights._fields, shapes, strict=True):
        if shape is None:
            found.append(None)
            continue
        weight = getattr(rnn, name + suffix, None)
        if not isinstance(weight, Tensor) or weight.shape != shape:
            raise ValueError(f"rnn.{name}{suffix} must have shape {list(shape)}, got {describe(weight)}")
        if type(weight).__name__ == "DTensor":  # Importing the class would take a second.
            raise TypeError(
                f"rnn.{name}{suffix} must be a whole tensor, got a DTensor. Call unroll inside the "
                "forward of the module under fully_shard, where FSDP has gathered it"
            )
        devices.add(weight.device)
        found.append(weight)
    return Weights._make(found)
