"""What `unroll` reads from torch's recurrent modules."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from trajops._runtime.checks import describe
from trajops._runtime.torch_internals import forward_pre_hooks

_CLASSES = (nn.GRU, nn.LSTM, nn.RNN, nn.GRUCell, nn.LSTMCell, nn.RNNCell)
_FORWARDS = tuple(known.forward for known in _CLASSES)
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


def read_network(rnn: object) -> Network:
    if not isinstance(rnn, _CLASSES):
        raise TypeError(
            f"rnn must be an nn.RNN, nn.GRU, nn.LSTM or one of their cells, got {describe(rnn)}. "
            "Any other memory model runs through unroll_cell"
        )
    if type(rnn).forward not in _FORWARDS:
        raise TypeError(
            f"rnn must keep torch's own forward, as unroll reads its weights and never calls it, "
            f"got a {type(rnn).__name__} that overrides it. unroll_cell calls it"
        )
    _derive_weights(rnn)

    if isinstance(rnn, nn.RNNCellBase):
        is_cell, depth, ways, dropout, projected = True, 1, 1, 0.0, 0
    else:
        is_cell, depth, ways, projected = False, rnn.num_layers, 1 + rnn.bidirectional, rnn.proj_size
        dropout = rnn.dropout if rnn.training else 0.0
    widths: tuple[int, ...] = (projected or rnn.hidden_size,)
    if isinstance(rnn, (nn.LSTM, nn.LSTMCell)):
        kind, widths = "lstm", (*widths, rnn.hidden_size)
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


def _derive_weights(rnn: nn.Module) -> None:
    """Run the hooks that compute a weight from other parameters before each call, or it would be stale."""
    hooks = forward_pre_hooks(rnn)
    if hooks is None and any(name.endswith(("_orig", "_g")) for name, _ in rnn.named_parameters()):
        raise RuntimeError(
            "unroll cannot find the hooks that derive rnn's weights in this version of torch: "
            "use torch.nn.utils.parametrizations instead"
        )
    for hook in hooks or ():
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
            hook(rnn, ())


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
                f"rnn.{name}{suffix} must be a whole tensor, got a DTensor. unroll never calls rnn, so FSDP "
                "does not gather it: apply fully_shard to the module whose forward calls unroll, not to rnn"
            )
        devices.add(weight.device)
        found.append(weight)
    return Weights._make(found)
