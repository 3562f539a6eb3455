"""Frame stacks and returns beside TorchRL and Stable-Baselines3: `python -m benchmarks.bench_rollouts`."""

import numpy as np
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common.buffers import RolloutBuffer
from tensordict import TensorDict
from torchrl.envs.transforms import CatFrames
from torchrl.objectives.value import functional as torchrl_values

from benchmarks.harness import duration, headline, print_machine, print_table, race
from trajops import Episodes, gae, stack_frames, vtrace

N = 4
GAMMA, LAM = 0.99, 0.95


def ratio(slower, faster):
    return f"{slower / faster:.3g} x"


def speed_up(theirs, ours, label, peer):
    """With a label, the ratio also goes on the chart."""
    return headline(label, peer, theirs / ours) if label else ratio(theirs, ours)


def random_flags(shape, chance=0.02):
    return torch.rand(shape) < chance


def stack_row(dtype, shape, dim, label=None):
    x, dones = torch.randint(256, shape).to(dtype), random_flags(shape[:2])
    data = TensorDict({"x": x, ("next", "done"): dones[..., None]}, shape[:2], names=[None, "time"])
    transform = CatFrames(N, dim, in_keys=["x"], out_keys=["stack"])

    def ours(out=None):
        return stack_frames(x, Episodes.from_dones(dones, time_dim=1), N, dim=dim, out=out)

    expected, out = transform(data.copy())["stack"].contiguous(), ours().zero_()
    assert torch.equal(ours(), expected)
    assert torch.equal(ours(out), expected)
    times = race(
        {
            "torchrl": lambda: transform(data.copy()),
            "fresh": ours,
            "out": lambda: ours(out),
            "copy": lambda: out.copy_(expected),
        },
        seconds=0.6,
    )
    return (
        f"{str(dtype).removeprefix('torch.')} {list(shape)}, dim {dim}",
        *map(duration, times.values()),
        speed_up(times["torchrl"], times["fresh"], label, "TorchRL"),
        ratio(times["out"], times["copy"]),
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
        return torch.from_numpy(buffer.advantages.T)[..., None], torch.from_numpy(buffer.returns.T)[..., None]

    def episodes():
        return Episodes.from_dones(dones, time_dim=time_dim)

    races = {
        "gae": {
            "ours": lambda: gae(rewards, values, episodes(), last_value=last_value),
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
        ours, *peers = contenders.values()
        expected = [result.movedim(time_dim, 1)[..., None] for result in ours()]
        for peer in peers:
            torch.testing.assert_close(list(peer()), expected, rtol=1e-4, atol=1e-4)
        times = race(contenders, seconds=0.3)
        sb3_cell = ""
        if sb3_time := times.get("Stable-Baselines3"):
            label = None if time_dim else f"GAE, T {steps}, B {rows}"
            gain = speed_up(sb3_time, times["ours"], label, "Stable-Baselines3")
            sb3_cell = f"{duration(sb3_time)} ({gain})"
        torchrl_time = min(time for peer, time in times.items() if peer.startswith("TorchRL"))
        yield (
            f"`{name}`, T {steps}, B {rows}, `{'[B, T]' if time_dim else '[T, B]'}`",
            duration(times["ours"]),
            sb3_cell,
            f"{duration(torchrl_time)} ({ratio(torchrl_time, times['ours'])})",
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
        ["frames", "TorchRL", "trajops", "with `out=`", "a copy of the result", "speed-up", "`out=` / copy"],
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
        ["work", "trajops", "Stable-Baselines3", "TorchRL, its faster form"],
        (row for shape in shapes for row in returns_rows(*shape)),
    )


def main():
    torch.manual_seed(0)
    print_machine("torchrl", "stable-baselines3")
    stacks()
    rings()
    returns()


if __name__ == "__main__":
    main()
