"""What `Episodes` and the ops on rollouts are asked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import trajops
from trajops.check._inputs import Case, Inputs


def _episodes(given: Inputs) -> list[Tensor]:
    episodes, x = given.episodes(40, 9), given.floats(40, 9, 3)
    padded = episodes.pad(x)
    derived = [episodes.starts, episodes.position, episodes.segment_ids, episodes.offsets]
    derived += [episodes.reduce(x, "sum"), episodes.reduce(x, "max"), episodes[3:].attention_mask(5)]
    index, inside = episodes.window((given.integers(40, 30), given.integers(9, 30)), range(-12, 20, 3))
    derived += [episodes.reduce(x[..., 0], how) for how in ("sum", "mean")]
    flat = trajops.Episodes.from_lengths(1 + given.integers(9, 30))
    derived += flat.window(given.integers(30, 20), range(-2, 5))
    return [*derived, *index, inside, padded, episodes.unpad(padded), episodes.unpack(episodes.pack(x))]


def _episode_stats(given: Inputs) -> list[Tensor]:
    stats, episodes, rewards = trajops.EpisodeStats(), given.episodes(40, 9), given.floats(40, 9)
    late = trajops.EpisodeStats().update(rewards, _next_step_episodes(given, 40, 9))
    return [*stats.update(rewards[:15], episodes[:15]), *stats.update(rewards[15:], episodes[15:]), *late]


def _stack_frames(given: Inputs) -> list[Tensor]:
    steps, rows = given.size(9, 50, 100), given.size(7, 33, 300)
    episodes, x = given.episodes(steps, rows), given.floats(steps, rows, 7).requires_grad_()
    images, at = given.integers(256, steps, rows, 6, 5, 1).byte(), given.integers(rows * steps, 50)
    return [
        *given.with_gradients([trajops.stack_frames(x, episodes, 4, history=given.floats(rows, 4, 7))], x),
        trajops.stack_frames(x, episodes, 3, dim=-1, padding="constant", value=2, next_frames=-x),
        trajops.stack_frames(images, episodes, 4, dim=-1),
        trajops.stack_frames(images, episodes, 4, at=(at // rows, at % rows), circular=True),
    ]


def _frame_stack(given: Inputs) -> list[Tensor]:
    stack, rows = trajops.FrameStack(4), given.size(40, 200, 4100)
    pushed = [stack.push(given.floats(rows, 13), given.flags(4, rows)) for _ in range(6)]
    return [*pushed, stack.peek(given.floats(rows, 13), given.flags(4, rows))]


def _unroll(given: Inputs) -> list[Tensor]:
    narrow = given.size(3, 30, 50), given.size(17, 19, 130), given.size(5, 40, 100)
    layers = [(nn.GRU, *narrow), (nn.LSTM, *narrow)]
    if given.scale == "gpu":  # A wide layer takes a launch a step, with tiles that depend on the rows.
        layers += [(nn.GRU, 20, 17, 260), (nn.LSTM, 6, 830, 260)]
    results = []
    for kind, steps, rows, hidden in layers:
        rnn = kind(11, hidden, given.size(1, 2, 2), device=given.device, dtype=given.dtype)
        rnn.load_state_dict({name: given.floats(*p.shape) / 16 for name, p in rnn.named_parameters()})
        x = given.floats(steps, rows, 11).requires_grad_()
        state = given.floats(2, rnn.num_layers, rows, hidden).requires_grad_()
        parts, initial = (s[0] if kind is nn.GRU else s.unbind() for s in (state, state[:, :, :1]))
        output, last = trajops.unroll(rnn, x, given.episodes(steps, rows), parts, initial=initial)
        results += given.with_gradients([output, torch.stack(tuple(last))], x, state, *rnn.parameters())
    return results


def _unroll_in_tf32(given: Inputs) -> list[Tensor]:
    """Torch's default setting, which a check otherwise turns off."""
    setting: Any = torch.backends.cudnn.rnn
    before, setting.fp32_precision = setting.fp32_precision, "tf32"
    try:
        return _unroll(given)
    finally:
        setting.fp32_precision = before


def _unroll_cell(given: Inputs) -> list[Tensor]:
    x, initial = given.floats(12, 5, 3).requires_grad_(), given.floats(1, 3).requires_grad_()
    results = trajops.unroll_cell(
        lambda x, h: (x * h, (x + h).tanh()), x, given.episodes(12, 5), initial=initial
    )
    return given.with_gradients(list(results), x, initial)


def _linear_scan(given: Inputs) -> list[Tensor]:
    steps, rows = given.size(5, 130, 300), given.size(3, 33, 130)
    results = []
    for time_dim, shape in enumerate([(steps, rows, 37), (rows, steps)]):
        gates, x = given.floats(*shape).sigmoid().requires_grad_(), given.floats(*shape).requires_grad_()
        state = given.floats(rows, *shape[2:]).requires_grad_()
        episodes = given.episodes(*shape[:2], time_dim=time_dim)
        found = trajops.linear_scan(gates, x, episodes, state, reverse=bool(time_dim))
        results += given.with_gradients(list(found), gates, x, state)
    return results


def _lambda_returns(given: Inputs) -> list[Tensor]:
    shape = given.size(5, 130, 300), given.size(17, 515, 4100)
    data, episodes = given.floats(2, *shape).requires_grad_(), given.episodes(*shape)
    terminated, gamma = episodes.dones & given.flags(2, *shape), given.floats(*shape).sigmoid()
    results = [
        trajops.lambda_returns(data[0], data[1], episodes, terminated=terminated, gamma=gamma),
        trajops.lambda_returns(data[0], data[1], _next_step_episodes(given, *shape)),
    ]
    return given.with_gradients(results, data)


def _n_step_returns(given: Inputs) -> list[Tensor]:
    both = given.episodes(40, 9), _next_step_episodes(given, 40, 9)
    return [part for episodes in both for part in trajops.n_step_returns(given.floats(40, 9), episodes, 5)]


def _replay_sampler(given: Inputs) -> list[Tensor]:
    """Each device has its own random numbers, so every slice is drawn, and the priorities are compared."""
    sampler = trajops.ReplaySampler(
        20, 9, length=3, history=2, cross_episodes=False, alpha=0.6, device=given.device
    )
    priorities = given.floats(20, 9).exp()
    for step in range(50):
        sampler.add(given.flags(8, 9))
        if step % 20 == 19:
            batch = sampler.sample(100_000, beta=1)
            sampler.update(batch, priorities[batch.at][0])
    batch = sampler.sample(100_000)
    weights = torch.zeros_like(priorities).index_put_(
        (batch.at[0][0], batch.at[1][0]), batch.weights.to(given.dtype)
    )
    return [weights, sampler.episodes.starts]


def _replay_buffer(given: Inputs) -> list[Tensor]:
    """As for the sampler, every transition is drawn. Each is put at its own step and environment."""
    # To stack along a later axis takes the kernel of `stack_frames`, too slow in the interpreter for so many.
    dim = None if given.scale == "interpreter" else -1
    buffer = trajops.ReplayBuffer(
        20, 9, autoreset="same_step", frames=3, dim=dim, n_step=2, alpha=0.6, device=given.device
    )
    places, errors = torch.arange(9 * 45, device=given.device).view(3, 15, 9), given.floats(9 * 45)
    for place in places:
        obs, finals = given.floats(2, 15, 9, 2, 3)
        ends = given.flags(8, 15, 9), given.flags(8, 15, 9)
        buffer.extend(obs, given.floats(15, 9), *ends, final_obs=finals, place=place)
        buffer.restart(given.flags(3, 9))
        batch = buffer.sample(50_000, beta=1)
        buffer.update(batch, 1 + errors[batch.fields["place"]].abs())
    parts = batch.obs, batch.next_obs, batch.reward, batch.discount, batch.steps, batch.weights
    at = (batch.fields["place"],)
    return [part.new_zeros(9 * 45, *part.shape[1:]).index_put_(at, part) for part in parts]


def _next_step_episodes(given: Inputs, *shape: int, time_dim: int = 0) -> trajops.Episodes:
    terminated, truncated = given.flags(9, *shape), given.flags(9, *shape)
    apart = ~(terminated | truncated).roll(1, time_dim)
    return trajops.Episodes.from_gymnasium(
        terminated & apart, truncated & apart, time_dim=time_dim, autoreset="next_step", previous=None
    )


def _returns(estimator: Callable[..., Any], arrays: int, given: Inputs) -> list[Tensor]:
    steps, rows = given.size(5, 130, 300), given.size(17, 515, 4100)
    results: list[Tensor] = []
    for time_dim, shape in enumerate([(steps, rows), (rows, steps)]):
        episodes = given.episodes(*shape, time_dim=time_dim)
        arguments, last_value = (*given.floats(arrays, *shape), episodes), given.floats(rows)
        ends = {"terminated": episodes.dones & given.flags(2, *shape), "final_values": given.floats(*shape)}
        results += estimator(*arguments, last_value=last_value, **({} if time_dim else ends))
        mask = {"mask": given.flags(2, *shape)} if estimator is trajops.gae else {}
        results += estimator(*arguments, last_value=last_value, lam=given.floats(*shape).sigmoid(), **mask)
        late = _next_step_episodes(given, *shape, time_dim=time_dim)
        results += estimator(*arguments[:-1], late, last_value=last_value)
    return results


CASES: dict[str, Case] = {
    "Episodes": _episodes,
    "EpisodeStats": _episode_stats,
    "stack_frames": _stack_frames,
    "FrameStack": _frame_stack,
    "ReplaySampler": _replay_sampler,
    "ReplayBuffer": _replay_buffer,
    "unroll": _unroll,
    "unroll.tf32": _unroll_in_tf32,
    "unroll_cell": _unroll_cell,
    "linear_scan": _linear_scan,
    "lambda_returns": _lambda_returns,
    "n_step_returns": _n_step_returns,
    "gae": partial(_returns, trajops.gae, 2),
    "vtrace": partial(_returns, trajops.vtrace, 3),
}
