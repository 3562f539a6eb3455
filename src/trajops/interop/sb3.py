"""Policies for sb3-contrib's `RecurrentPPO` that run their LSTMs with `unroll`.

`MlpLstmPolicy`, `CnnLstmPolicy` and `MultiInputLstmPolicy` take the arguments, and have the parameters, of
sb3-contrib's policies of those names.

The gain is smallest when episodes are short. Unlike in the original, an episode's end clears a NaN in the
state.
"""

from typing import Any

from torch import Tensor, nn

from trajops import Episodes, unroll
from trajops._runtime.optional import require

__all__ = ["CnnLstmPolicy", "MlpLstmPolicy", "MultiInputLstmPolicy"]  # noqa: F822


class _Unrolled:
    @staticmethod
    def _process_sequence(
        features: Tensor, lstm_states: tuple[Tensor, Tensor], episode_starts: Tensor, lstm: nn.LSTM
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Sequences of one length lie end to end in `features`, and in the output."""
        starts = episode_starts.reshape(lstm_states[0].shape[1], -1)
        x = features.reshape(*starts.shape, lstm.input_size)
        output, states = unroll(lstm, x, Episodes.from_starts(starts, time_dim=1), lstm_states)
        return output.flatten(0, 1), states


def __getattr__(name: str) -> Any:
    """A policy's class is made at first use, as its base needs sb3-contrib."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {', '.join(__all__)}")
    base = getattr(require("sb3_contrib.ppo_recurrent", "sb3-contrib", __name__), name)
    policy = type(name, (_Unrolled, base), {"__module__": __name__, "__doc__": base.__doc__})
    return globals().setdefault(name, policy)
