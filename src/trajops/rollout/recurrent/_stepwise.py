"""`unroll` of a module that must be called, as its hooks or its own `forward` may change what it computes."""

from typing import Any

import torch
from torch import Tensor, nn

from trajops._runtime.checks import check_float_tensor, describe
from trajops.episodes._episodes import Episodes, check_episodes
from trajops.episodes._layout import around_time, check_leading
from trajops.rollout.recurrent._cell import unroll_cell
from trajops.rollout.recurrent._modules import check_state_parts, state_widths


def unroll_by_calls(rnn: Any, x: Tensor, episodes: Episodes, state: Any, initial: Any) -> tuple[Tensor, Any]:
    shape = check_episodes(episodes).shape
    if check_leading("x", check_float_tensor("x", x), shape).ndim != len(shape) + 1:
        raise ValueError(
            f"x must be [*episodes.shape, features], with {list(shape)} in front, got {describe(x)}"
        )
    outer, _, inner = around_time(shape, episodes.time_dim)
    given, at_start = (
        check_state_parts(rnn, "state", state, outer * inner),
        check_state_parts(rnn, "initial", initial, 1),
    )
    is_cell, is_lstm = isinstance(rnn, nn.RNNCellBase), isinstance(rnn, (nn.LSTM, nn.LSTMCell))
    if not is_cell and rnn.bidirectional:
        return _by_segment(rnn, x, episodes), None
    if not (given or at_start):
        at_start = [x.new_zeros(1 if is_cell else rnn.num_layers, 1, width) for width in state_widths(rnn)]

    # `unroll_cell` wants the rows first: each part of the state is `[rows, layers, width]`.
    def rows_first(parts: Any) -> list[Tensor] | None:
        return [part.transpose(0, 1) for part in parts] or None

    def as_module_takes(parts: list[Tensor]) -> Any:
        own = [part[:, 0] if is_cell else part.transpose(0, 1).contiguous() for part in parts]
        return tuple(own) if is_lstm else own[0]

    passed: list[Any] = []

    def step(x_t: Tensor, parts: list[Tensor]) -> tuple[Tensor, Any]:
        passed[:] = [as_module_takes(parts)]
        if is_cell:
            after = rnn(x_t, *passed)
            after = after if is_lstm else [after]
            return after[0], [part.unsqueeze(1) for part in after]
        time_dim = int(rnn.batch_first)
        output, after = rnn(x_t.unsqueeze(time_dim), *passed)
        return output.squeeze(time_dim), rows_first(after if is_lstm else [after])

    # A hook that was written for `rnn(x)` returns only the input, and would reset the state at every step.
    with rnn.register_forward_pre_hook(lambda _, inputs: (*inputs, *passed) if len(inputs) == 1 else None):
        output, final = unroll_cell(step, x, episodes, rows_first(given), initial=rows_first(at_start))
    return output, as_module_takes(final)


def _by_segment(rnn: Any, x: Tensor, episodes: Episodes) -> Tensor:
    """A bidirectional module needs each segment whole."""
    axes, batch_dim = len(episodes.shape), int(not rnn.batch_first)
    by_row = x.movedim(episodes.time_dim, axes - 1)
    segments = [
        segment for segment in by_row.flatten(0, axes - 1).split(episodes.lengths.tolist()) if len(segment)
    ]
    if not segments:
        return x.new_zeros(*episodes.shape, 2 * state_widths(rnn)[0])
    outputs = torch.cat([rnn(segment.unsqueeze(batch_dim))[0].squeeze(batch_dim) for segment in segments])
    return outputs.unflatten(0, by_row.shape[:-1]).movedim(axes - 1, episodes.time_dim).contiguous()
