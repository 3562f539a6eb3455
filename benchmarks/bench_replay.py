"""`ReplayBuffer`, `window` and next-step episodes beside their peers: `python -m benchmarks replay`."""

import itertools
import logging
import statistics
import time
from functools import partial

import cpprb
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.buffers import NStepReplayBuffer
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from benchmarks.harness import duration, peak_megabytes, print_machine, print_table, race
from benchmarks.headline import headline
from trajops import Episodes, ReplayBuffer, gae, n_step_returns, stack_frames

ENVS, FRAMES, N, GAMMA, ALPHA, COUNT = 16, 4, 3, 0.99, 0.6, 256
# A frame's shape and dtype, and the steps held for each environment.
KINDS = {"48 floats": ((48,), np.float32, 2**14), "84 x 84 bytes": ((84, 84), np.uint8, 2**11)}


def ours_for(steps, envs=ENVS, **options):
    options = {"frames": FRAMES, "n_step": N, "gamma": GAMMA, "alpha": ALPHA} | options
    return ReplayBuffer(steps, envs, autoreset="same_step", **options)


def cpprb_for(shape, dtype, steps):
    """Its fastest settings: whole stacks, and n-step sums that are made before `add`."""
    stack = {"shape": (FRAMES, *shape), "dtype": dtype}
    columns = {"obs": stack, "next_obs": stack, "reward": {}, "discount": {}, "action": {"dtype": np.int64}}
    return cpprb.PrioritizedReplayBuffer(steps * ENVS, columns, alpha=ALPHA, eps=0)


def fill_compressed_cpprb(frames, steps):
    """Its smallest settings, which share frames between the stacks of one environment, and take one step."""
    stacks = np.lib.stride_tricks.sliding_window_view(frames, FRAMES, axis=0)
    columns = {"obs": {"shape": stacks.shape[1:], "dtype": frames.dtype}, "reward": {}, "action": {}}
    buffer = cpprb.PrioritizedReplayBuffer(steps, columns, next_of="obs", stack_compress="obs")
    for step in range(steps):
        t = step % (len(stacks) - 1)
        buffer.add(obs=stacks[t], next_obs=stacks[t + 1], reward=0, action=t)
        if t == len(stacks) - 2:
            buffer.on_episode_end()
    batch = buffer.sample(8)
    np.testing.assert_array_equal(batch["obs"], stacks[batch["action"].ravel().astype(int)])


def sb3_for(shape, dtype, steps):
    space = Box(0, 255, (FRAMES, *shape), dtype)
    return NStepReplayBuffer(steps * ENVS, space, Discrete(steps * ENVS), "cpu", ENVS, n_steps=N, gamma=GAMMA)


def recorded(shape, dtype, steps, envs=ENVS):
    """Arrays `[steps, envs, ...]` as `extend` takes them. An action is its step's number."""
    random = np.random.default_rng(0)
    return {
        "obs": random.integers(256, size=(steps, envs, *shape), dtype=np.uint8).astype(dtype),
        "reward": random.random((steps, envs), np.float32),
        "terminated": random.random((steps, envs)) < 0.005,
        "truncated": np.zeros((steps, envs), bool),
        "action": np.arange(steps * envs).reshape(steps, envs),
    }


def ready_made(data):
    """The transitions of all but the last N steps, `[steps * envs, ...]`."""
    episodes = Episodes.from_dones(data["terminated"], time_dim=0, first=True)
    stacks = stack_frames(torch.from_numpy(data["obs"]), episodes, FRAMES)
    reward, discount, steps = (
        x[:-N] for x in n_step_returns(torch.tensor(data["reward"]), episodes, N, gamma=GAMMA)
    )
    later = stacks[torch.arange(len(steps))[:, None] + steps, torch.arange(ENVS)]
    columns = {"obs": stacks[:-N], "next_obs": later, "reward": reward, "discount": discount}
    return {name: x.flatten(0, 1).numpy() for name, x in columns.items()} | {
        "action": data["action"][:-N].ravel()
    }


def check(expected, **batch):
    found = {name: np.asarray(x) for name, x in batch.items()}
    index = found["action"].ravel()
    goes_on = expected["discount"][index] > 0
    for name, x in found.items():
        rows = goes_on if name == "next_obs" else slice(None)
        wanted = expected[name][index]
        np.testing.assert_allclose(x.reshape(wanted.shape)[rows], wanted[rows], rtol=1e-5)


def cells(times):
    ours = times.pop("trajops")
    return duration(ours), *(f"{duration(time)} ({time / ours:.2f} x)" for time in times.values())


def draws_and_adds(kind):
    shape, dtype, steps = KINDS[kind]
    data, errors = recorded(shape, dtype, steps), np.random.default_rng(1).random(COUNT, np.float32) + 0.1
    expected, ours, peer = ready_made(data), ours_for(steps), cpprb_for(shape, dtype, steps)
    ours.extend(**data)
    peer.add(**expected)
    torchrl = TensorDictReplayBuffer(storage=LazyTensorStorage(len(expected["action"])), batch_size=COUNT)
    torchrl.extend(TensorDict(expected, len(expected["action"])))
    sb3 = sb3_for(shape, dtype, steps)
    stacks, infos = expected["obs"].reshape(-1, ENVS, FRAMES, *shape), [{}] * ENVS
    for t in range(len(stacks) - 1):
        sb3.add(stacks[t], stacks[t + 1], data["action"][t], data["reward"][t], data["terminated"][t], infos)

    def draw():
        batch = ours.sample(COUNT)
        ours.update(batch, errors)
        return batch

    def cpprb_draw():
        batch = peer.sample(COUNT, beta=0.4)
        peer.update_priorities(batch["indexes"], errors)
        return batch

    batch = draw()
    check(expected, **{name: getattr(batch, name) for name in list(expected)[:4]}, **batch.fields)
    for batch in cpprb_draw(), torchrl.sample():
        check(expected, **{name: batch[name] for name in expected})
    batch = sb3.sample(COUNT)
    whole = batch.actions[:, 0] < (len(stacks) - 1 - N) * ENVS  # It cuts the newest transitions short.
    found = (
        batch.observations,
        batch.next_observations,
        batch.rewards,
        batch.discounts * (1 - batch.dones),
        batch.actions,
    )
    check(expected, **{name: x[whole] for name, x in zip(expected, found, strict=True)})
    times = race(
        {"trajops": draw, "cpprb": cpprb_draw, "TorchRL": torchrl.sample, "SB3": partial(sb3.sample, COUNT)},
        seconds=2,
        rounds=6,
    )
    moved = 2 * COUNT * 2 * FRAMES * data["obs"][0, 0].nbytes
    headline(f"replay buffer, a draw of {kind}", "cpprb", times["cpprb"], times["trajops"], moved=moved)
    yield f"a draw of {COUNT} and its update, {kind}", *cells(times)

    step, ready = {name: x[0] for name, x in data.items()}, {name: x[:ENVS] for name, x in expected.items()}
    as_tensordict, arguments = (
        TensorDict(ready, ENVS),
        (stacks[0], stacks[1], step["action"], step["reward"], step["terminated"], infos),
    )
    adds = {
        "trajops": partial(ours.add, **step),
        "cpprb": partial(peer.add, **ready),
        "TorchRL": partial(torchrl.extend, as_tensordict),
        "SB3": partial(sb3.add, *arguments),
    }
    work, times = f"`add` of {ENVS} environments, {kind}", race(adds, rounds=6)
    headline(f"the buffer's {work}", "Stable-Baselines3", times["SB3"], times["trajops"])
    yield work, *cells(times)


def held_bytes(kind):
    shape, dtype, steps = KINDS[kind]
    setup = f"""
from benchmarks.bench_replay import *
shape, dtype, steps = KINDS[{kind!r}]
data = recorded(shape, dtype, 16 + N)
ready = ready_made(data)
ours_for(16).extend(**data)
stack, episode = ready["obs"][:ENVS], recorded(shape, dtype, 1000, envs=1)["obs"][:, 0]
step = stack, stack, data["action"][0], data["reward"][0], data["terminated"][0], [dict()] * ENVS
"""
    works = (
        "buffer = ours_for(steps)\nfor _ in range(steps // 16): buffer.extend(**data)",
        "buffer = cpprb_for(shape, dtype, steps)\nfor _ in range(steps // 16): buffer.add(**ready)",
        "fill_compressed_cpprb(episode, steps * ENVS)",
        "buffer = sb3_for(shape, dtype, steps)\nfor _ in range(steps): buffer.add(*step)",
    )
    own = steps * ENVS * np.zeros(shape, dtype).nbytes / 1e6
    return kind, *(f"{peak_megabytes(setup, work) / own:.2f}" for work in works)


def bulk(steps=10**6):
    """Each side fills a new buffer, and so pays for its fresh pages."""
    data = recorded((48,), np.float32, steps, envs=1)

    def loop(buffer):
        for obs, reward, terminated, truncated, action in zip(*data.values(), strict=True):
            buffer.add(obs, reward, terminated, truncated, action=action)

    def filled(fill):
        buffer, began = ours_for(steps, 1), time.perf_counter()
        fill(buffer)
        return time.perf_counter() - began, buffer

    (slow, added), (_, extended) = filled(loop), filled(lambda buffer: buffer.extend(**data))
    for name in "obs", "rewards", "marks", "leaves":
        assert torch.equal(added.state_dict()[name], extended.state_dict()[name])
    fast = statistics.median(filled(lambda buffer: buffer.extend(**data))[0] for _ in range(5))
    copy = statistics.median(filled(lambda _: data["obs"].copy())[0] for _ in range(5))
    yield duration(fast), f"{duration(slow)} ({slow / fast:.0f} x)", duration(copy)


def windows():
    offsets, calls = torch.arange(50), {}
    for steps in 10**4, 10**7:
        episodes = Episodes.from_dones(torch.rand(steps) < 1 / 200, time_dim=0)
        ids, bounds = episodes.segment_ids, episodes.offsets
        lowest, highest = bounds[ids][:, None], bounds[ids + 1][:, None] - 1

        def clamp(at, lowest=lowest, highest=highest):
            wanted = at[:, None] + offsets
            index = wanted.clamp(lowest[at], highest[at])
            return index, index == wanted

        draws = torch.randint(steps, (4000, COUNT)).unbind()  # So many that they do not stay in the cache.
        assert_close(episodes.window(draws[0], offsets), clamp(draws[0]))
        for name, function in ("trajops", partial(episodes.window, offsets=offsets)), ("clamp", clamp):
            calls[name, steps] = partial(
                lambda function, turn: function(next(turn)), function, itertools.cycle(draws)
            )
    times = race(calls, rounds=6)
    for power in 4, 7:
        yield f"10^{power}", *cells({name: times[name, 10**power] for name in ("trajops", "clamp")})


def next_step(steps, rows):
    rewards, values, last_value = *torch.randn(2, steps, rows), torch.randn(rows)
    ends = torch.rand(steps, rows) < 0.02
    ends[1:] &= ~ends[:-1].clone()
    terminated = ends & (torch.rand(steps, rows) < 0.5)
    plain = partial(Episodes.from_dones, ends, time_dim=0)
    late = partial(
        Episodes.from_gymnasium,
        terminated,
        ends & ~terminated,
        time_dim=0,
        autoreset="next_step",
        previous=None,
    )
    estimate = partial(gae, rewards, values, last_value=last_value)
    by_hand = estimate(plain(), terminated=terminated, final_values=torch.cat([values[1:], last_value[None]]))
    assert_close(estimate(late())[0], by_hand[0] * late().valid)
    calls = {"plain": partial(estimate, plain()), "late": partial(estimate, late())}
    times = race(
        calls | {"built plain": lambda: estimate(plain()), "built late": lambda: estimate(late())}, rounds=6
    )
    pairs = (times["plain"], times["late"]), (times["built plain"], times["built late"])
    return f"[{steps}, {rows}]", *(
        text for a, b in pairs for text in (duration(a), f"{duration(b)} ({b / a:.2f})")
    )


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # TorchRL logs into the tables.
    print_machine("cpprb", "torchrl", "stable-baselines3")
    print_table(
        f"`ReplayBuffer`: {N} steps, {FRAMES} frames, priorities",
        ["work", "trajops", "cpprb", "TorchRL, uniform", "Stable-Baselines3, uniform"],
        (row for kind in KINDS for row in draws_and_adds(kind)),
    )
    print_table(
        "Resident bytes for each frame, over the frame's own",
        ["frames", "trajops", "cpprb", "cpprb, compressed", "Stable-Baselines3"],
        map(held_bytes, KINDS),
    )
    print_table(
        "10^6 recorded steps of 48 floats", ["`extend`", "a loop of `add`", "a copy of the frames"], bulk()
    )
    print_table(
        f"`window`, {COUNT} x 50",
        ["steps", "trajops", "a clamp in torch, given each step's bounds"],
        windows(),
    )
    print_table(
        "`gae` with next-step episodes (times as long)",
        ["shape", "plain", "next-step", "plain, with `from_dones`", "next-step, with `from_gymnasium`"],
        (next_step(*shape) for shape in ((24, 4096), (2048, 64))),
    )


if __name__ == "__main__":
    main()
