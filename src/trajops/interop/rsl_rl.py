"""`RNNModel`: RSL-RL's recurrent model, with `unroll` in place of padded trajectories in the update.

Name it in a runner's configuration: `"class_name": "trajops.interop.rsl_rl:RNNModel"`.

Any done flag but 0 resets the state, where the original resets only at 1. RSL-RL's own returns still need
flags of 0 or 1.
"""

from typing import Any

from torch import Tensor, nn

from trajops import Episodes, unroll
from trajops._runtime.optional import require

__all__ = ["RNNModel"]  # noqa: F822


def _unroll_padded(rnn: nn.RNNBase, padded: Tensor, masks: Tensor, state: Any) -> Tensor:
    """`[T, envs, hidden]`, from `[T, trajectories, features]` and the first state of each trajectory."""
    if state is None:
        raise ValueError("hidden_state must hold the first state of each trajectory when masks are given")
    # The trajectories of each environment follow one another, and fill its T steps.
    trajectory, position = (index.view(-1, len(masks)).T for index in masks.T.nonzero().T.contiguous())
    starts = position == 0
    starts[0] = False  # These continue from their stored state. RSL-RL has zeroed that of the others.
    first = trajectory[0]
    state = state[:, first] if isinstance(state, Tensor) else tuple(part[:, first] for part in state)
    return unroll(rnn, padded[position, trajectory], Episodes.from_starts(starts, time_dim=0), state)[0]


def __getattr__(name: str) -> Any:
    """The class is made at first use, as its base needs RSL-RL."""
    if name != "RNNModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has RNNModel")
    models: Any = require("rsl_rl.models", "rsl-rl-lib", __name__)

    class RNNModel(models.RNNModel):
        """Takes the arguments, and has the parameters and the exports, of `rsl_rl.models.RNNModel`."""

        def get_latent(self, obs: Any, masks: Tensor | None = None, hidden_state: Any = None) -> Tensor:
            if masks is None:
                return super().get_latent(obs, masks, hidden_state)
            return _unroll_padded(self.rnn.rnn, models.MLPModel.get_latent(self, obs), masks, hidden_state)

        def reset(self, dones: Tensor | None = None, hidden_state: Any = None) -> None:
            # The storage ends a trajectory at any flag but 0, while the base resets only at 1.
            super().reset(None if dones is None else dones != 0, hidden_state)

    RNNModel.__qualname__ = name  # So that it pickles.
    return globals().setdefault(name, RNNModel)
