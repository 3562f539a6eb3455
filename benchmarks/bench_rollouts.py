"""Frame stacks and returns beside TorchRL, Stable-Baselines3, rlax and plain torch."""

import math
import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
import rlax
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common.buffers import RolloutBuffer
from tensordict import TensorDict
from torchrl.envs.transforms import CatFrames
from torchrl.objectives.value import functional as torchrl_values

from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import bytes_of, headline
from trajops import Episodes, gae, stack_frames, vtrace

N = 4
GAMMA, LAM = 0.99, 0.95


def ratio(slower, faster):
    return f"{slower / faster:.3g} x"


def random_flags(shape, chance=0.02):
    return torch.rand(shape) < chance


def indexed_stacks(x, dones, dim):
    """The fastest that we found in plain torch: one gather, from each step's earliest frame on."""
    rows, steps = dones.shape
    flat = torch.arange(rows * steps).view(rows, steps)
    starts = torch.cat([dones.new_ones(rows, 1), dones[:, :-1]], 1)
    sources = torch.maximum(flat[..., None] + torch.arange(1 - N, 1), (flat * starts).cummax(1)[0][..., None])
    frames = x.flatten(0, 1).index_select(0, sources.flatten()).view(rows, steps, N, *x.shape[2:])
    return frames.movedim(2, dim - 1).flatten(dim - 1, dim).contiguous()


def stack_row(dtype, shape, dim, label=None):
    x, dones = torch.randint(256, shape).to(dtype), random_flags(shape[:2])
    data = TensorDict({"x": x, ("next", "done"): dones[..., None]}, shape[:2], names=[None, "time"])
    transform = CatFrames(N, dim, in_keys=["x"], out_keys=["stack"])

    def ours(out=None):
        return stack_frames(x, Episodes.from_dones(dones, time_dim=1), N, dim=dim, out=out)

    expected, out = transform(data.copy())["stack"].contiguous(), ours().zero_()
    assert torch.equal(ours(), expected)
    assert torch.equal(ours(out), expected)
    assert torch.equal(indexed_stacks(x, dones, dim), expected)
    times = race(
        {
            "TorchRL": lambda: transform(data.copy()),
            "a gather in torch": lambda: indexed_stacks(x, dones, dim),
            "fresh": ours,
            "out": lambda: ours(out),
            "copy": lambda: out.copy_(expected),
        },
        seconds=0.6,
    )
    fastest = min("TorchRL", "a gather in torch", key=times.get)
    if label:
        headline(label, fastest, times[fastest], times["fresh"], moved=bytes_of(x, out))
    return (
        f"{str(dtype).removeprefix('torch.')} {list(shape)}, dim {dim}",
        *map(duration, times.values()),
        ratio(times[fastest], times["fresh"]),
    )


def ring_samplers(steps, batch, features=48):
    """Each call draws a new minibatch. A bare gather, blind to episodes, shows what the memory costs."""
    x = torch.arange(steps, dtype=torch.float32)[:, None].repeat(1, features)
    episodes = Episodes.from_dones(random_flags(steps), time_dim=0)

    def sample():
        at = torch.randint(steps, (batch,))
        return at, stack_frames(x, episodes, N, at=(at,), circular=True)

    def gather():
        at = torch.randint(steps - N, (batch, 1)) + torch.arange(N)
        return x.index_select(0, at.flatten())

    at, stacks = sample()
    assert torch.equal(stacks[..., 0], stack_frames(x[:, 0], episodes, N, circular=True)[at])
    return {("ours", steps): sample, ("gather", steps): gather}


def ring_row(batch):
    times = race(ring_samplers(10**5, batch) | ring_samplers(10**7, batch), seconds=0.3)
    cells = [batch]
    for name in ("ours", "gather"):
        small, large = times[name, 10**5], times[name, 10**7]
        cells += [duration(small), f"{duration(large)} ({ratio(large, small)})"]
    return cells


@jax.jit
def rlax_gae(rewards, discounts, values):
    of_rows = jax.vmap(rlax.truncated_generalized_advantage_estimation, (1, 1, None, 1), 1)
    advantages = of_rows(rewards, discounts, LAM, values)
    return advantages, advantages + values[:-1]


def returns_rows(steps, rows, time_dim):
    shape = (steps, rows) if time_dim == 0 else (rows, steps)
    rewards, values, log_ratios = torch.randn(3, *shape)
    dones, last_value = random_flags(shape), torch.randn(rows)
    following = torch.cat([values.narrow(time_dim, 1, steps - 1), last_value.unsqueeze(time_dim)], time_dim)
    # TorchRL takes [B, T, 1], and Stable-Baselines3 [T, B] arrays with the starts.
    value, next_value, reward, done, log_ratio = (
        tensor.movedim(time_dim, 1)[..., None].contiguous()
        for tensor in (values, following, rewards, dones, log_ratios)
    )
    on_policy = GAMMA, LAM, value, next_value, reward, done, done
    buffer = RolloutBuffer(steps, Discrete(2), Discrete(2), "cpu", LAM, GAMMA, rows)
    buffer.rewards[:], buffer.values[:], ends = (x[..., 0].T.numpy() for x in (reward, value, done))
    buffer.episode_starts[:] = np.roll(ends, 1, 0)

    def sb3():
        buffer.compute_returns_and_advantage(last_value, ends[-1])
        return buffer.advantages, buffer.returns

    # rlax takes [T, B] arrays of JAX, with the last value as one more step.
    discounts, with_last = GAMMA * ~ends, np.vstack([buffer.values, last_value])
    arrays = [jax.numpy.asarray(x, np.float32) for x in (buffer.rewards, discounts, with_last)]

    def episodes():
        return Episodes.from_dones(dones, time_dim=time_dim)

    races = {
        "gae": {
            "ours": lambda: gae(rewards, values, episodes(), last_value=last_value),
            "rlax": lambda: jax.block_until_ready(rlax_gae(*arrays)),
            "Stable-Baselines3": sb3,
            "TorchRL": lambda: torchrl_values.generalized_advantage_estimate(*on_policy),
            "TorchRL vectorised": lambda: torchrl_values.vec_generalized_advantage_estimate(*on_policy),
        },
        "vtrace": {
            "ours": lambda: vtrace(rewards, values, log_ratios, episodes(), last_value=last_value),
            "TorchRL": lambda: torchrl_values.vtrace_advantage_estimate(
                GAMMA, log_ratio, torch.zeros_like(log_ratio), value, next_value, reward, done, done
            ),
        },
    }
    for name, contenders in races.items():
        expected = [result.movedim(time_dim, 1)[..., None] for result in contenders["ours"]()]
        for peer in contenders.keys() - {"ours"}:
            found = contenders[peer]()
            if peer in ("rlax", "Stable-Baselines3"):
                found = [torch.tensor(np.array(part).T)[..., None] for part in found]
            torch.testing.assert_close(list(found), expected, rtol=1e-4, atol=1e-4)
        times = race(contenders, seconds=0.3)
        ours = times.pop("ours")
        times["TorchRL"] = min(times["TorchRL"], times.pop("TorchRL vectorised", math.inf))
        if name == "gae" and time_dim == 0:
            fastest, moved = min(times, key=times.get), 4 * rewards.nbytes + dones.nbytes
            headline(f"GAE, T {steps}, B {rows}", fastest, times[fastest], ours, moved=moved)
        cells = {peer: f"{duration(time)} ({ratio(time, ours)})" for peer, time in times.items()}
        work = f"`{name}`, T {steps}, B {rows}, `{'[B, T]' if time_dim else '[T, B]'}`"
        yield (
            work,
            duration(ours),
            *(cells.get(peer, "") for peer in ("rlax", "Stable-Baselines3", "TorchRL")),
        )


def stacks():
    shapes = [
        (torch.uint8, (16, 128, 1, 84, 84), -3, "frame stacks, 84 x 84 images"),
        (torch.float32, (4096, 24, 48), -1, "frame stacks, 48 floats"),
        (torch.uint8, (16, 128, 84, 84, 1), -1),
        (torch.uint8, (16, 64, 64, 64, 3), -1),
        (torch.float32, (4096, 24, 4), -1),
    ]
    print_table(
        f"Stacks of {N} frames",
        ["frames", "TorchRL", "a gather in torch", "trajops", "with `out=`", "a copy of the result", "ratio"],
        (stack_row(*shape) for shape in shapes),
    )


def rings():
    print_table(
        "A minibatch of stacks from a ring of 48 floats a step",
        ["minibatch", "10^5 steps", "10^7 steps", "bare `index_select`, 10^5", "10^7"],
        map(ring_row, (256, 4096)),
    )


def returns():
    shapes = [(24, 4096, 0), (2048, 64, 0), (24, 4096, 1), (2048, 64, 1)]
    print_table(
        "Returns",
        ["work", "trajops", "rlax, jitted", "Stable-Baselines3", "TorchRL, its faster form"],
        (row for shape in shapes for row in returns_rows(*shape)),
    )


def main():
    torch.manual_seed(0)
    print_machine("torchrl", "stable-baselines3", "rlax", "jax")
    stacks()
    rings()
    returns()


if __name__ == "__main__":
    main()
