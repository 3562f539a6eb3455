"""`EpisodeStats`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import describe, from_array
from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.modes import check_not_replayed
from trajops._runtime.state import check_state, seal_state
from trajops._runtime.torch_internals import hidden_from_dynamo
from trajops._runtime.values import as_flags
from trajops.episodes.episodes import Episodes, dones_of, endings_of, fitted_to_rewards, real_ends_of
from trajops.episodes.flags import Marks
from trajops.episodes.layout import around_time, over_features

_VERSION = 2


class EpisodeStats:
    """The return and the length of each episode, over consecutive windows of the same environments.

    >>> stats = EpisodeStats()
    >>> stats.update(torch.tensor([1.0, 2.0]), Episodes.from_dones([0, 0], time_dim=0))[0]
    tensor([])
    >>> stats.update(torch.tensor([4.0, 8.0]), Episodes.from_dones([1, 0], time_dim=0))
    (tensor([7.]), tensor([3]), tensor([0]))
    """

    def __init__(self) -> None:
        # Of each row's unfinished episode. The first window sets their shapes.
        self._returns: Tensor | None = None
        self._lengths: Tensor | None = None
        self._whole: Tensor | None = None  # Whether its first step was seen.

    def update(self, rewards: Tensor, episodes: Episodes) -> tuple[Tensor, Tensor, Tensor]:
        """The `returns`, `lengths` and `rows` of the episodes that end in this window, row by row.

        They are `[E, ...]`, `[E]` and `[E]`, for E episodes, and include the steps of earlier windows. An
        episode ends at its last real step: an extra step does not count.

        Where `episodes.first` is false in the first window, the episode under way is left out; if it is
        unknown, step 0 counts as a start. Where it is true in a later window, the row's unfinished episode is
        dropped.

        Args:
            rewards: `[*episodes.shape, ...]`. Returns are undiscounted sums, and carry no gradient.
            episodes: the boundaries. They must say whether step T-1 ends an episode.
        """
        check_not_replayed("EpisodeStats.update")
        rewards = from_array(rewards)
        episodes = fitted_to_rewards(episodes, rewards)
        return self._update(rewards.detach(), episodes)

    @hidden_from_dynamo
    def _update(self, rewards: Tensor, episodes: Episodes) -> tuple[Tensor, Tensor, Tensor]:
        outer, steps, inner = around_time(episodes.shape, episodes.time_dim)
        rows, device = outer * inner, rewards.device
        shape = (rows, *rewards.shape[len(episodes.shape) :])
        if self._returns is not None and self._returns.shape != shape:
            raise ValueError(
                f"rewards must have the [rows, ...] of earlier windows, {list(self._returns.shape)}, "
                f"got {list(shape)}"
            )
        is_float = rewards.is_floating_point() or (
            self._returns is not None and self._returns.is_floating_point()
        )
        first, ends = episodes.first, real_ends_of(episodes)
        has_extra_steps = (endings := endings_of(episodes)) is not None and endings.extra is not None
        if has_extra_steps:  # Each becomes a segment of its own, which no real step ends.
            episodes = Episodes(Marks(ends | dones_of(episodes), True, first), episodes.time_dim)
        returns = episodes.reduce(rewards.to(wide_dtype(device) if is_float else torch.int64), "sum")
        dtype = rewards.dtype if rewards.is_floating_point() else returns.dtype
        offsets = episodes.offsets
        lengths = offsets.diff()
        if steps == 0 or rows == 0:
            return returns.to(dtype), lengths, torch.zeros_like(lengths)

        bounds = torch.searchsorted(offsets, torch.arange(rows + 1, device=device) * steps)
        bounds[-1] = len(lengths)  # The last segments may be empty.
        heads, tails = bounds[:-1], bounds[1:] - 1
        if self._returns is None or self._lengths is None or self._whole is None:
            seen = None if first is None else first.flatten()
        else:
            returns.index_add_(0, heads, _zero_where(first, self._returns.to(returns)))
            lengths.index_add_(0, heads, _zero_where(first, self._lengths.to(device)))
            seen = ~_zero_where(first, ~self._whole.to(device))
        whole, last = torch.ones_like(lengths, dtype=torch.bool), episodes.last
        assert last is not None
        if seen is not None:
            whole[heads] = seen
        self._returns, self._lengths = _zero_where(last, returns[tails]), _zero_where(last, lengths[tails])
        self._whole = whole[tails] | last.flatten()
        whole[tails] &= last.flatten()
        if has_extra_steps:
            whole &= episodes.reduce(ends, "last")
        ended = whole.nonzero()[:, 0]
        return returns[ended].to(dtype), lengths[ended], torch.searchsorted(tails, ended)

    def state_dict(self) -> dict[str, Any]:
        """The return and the length so far of each row's unfinished episode."""
        parts = self._returns, self._lengths, self._whole
        returns, lengths, whole = (None if part is None else part.clone() for part in parts)
        return seal_state("EpisodeStats", _VERSION, {}, returns=returns, lengths=lengths, whole=whole)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. The next window must have the same rows as the saved ones."""
        state = check_state(state, "EpisodeStats", _VERSION, {}, ("returns", "lengths"))
        returns, lengths = state["returns"], state["lengths"]
        if returns is None and lengths is None:
            self._returns = self._lengths = self._whole = None
            return
        if not (
            isinstance(returns, Tensor)
            and isinstance(lengths, Tensor)
            and (lengths.ndim, lengths.dtype, lengths.shape) == (1, torch.int64, returns.shape[:1])
        ):
            raise ValueError(
                f"state must hold a return and a length a row, "
                f"got {describe(returns)} and {describe(lengths)}"
            )
        if self._returns is not None and self._returns.shape != returns.shape:
            raise ValueError(
                f"state was saved for [rows, ...] = {list(returns.shape)}, "
                f"but this EpisodeStats has {list(self._returns.shape)}"
            )
        # Version 1 counted every episode as whole.
        whole = torch.ones_like(lengths) if state["version"] == 1 else state.get("whole")
        self._whole = as_flags("state['whole']", whole, lengths.device, lengths.shape, copy=True)
        self._returns, self._lengths = returns.clone(), lengths.clone()


def _zero_where(flags: Tensor | None, by_row: Tensor) -> Tensor:
    return by_row if flags is None else by_row.masked_fill(over_features(flags.flatten(), by_row), 0)
