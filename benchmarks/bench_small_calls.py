"""Calls that an actor makes once a step, where the way to the kernel takes longer than the kernel.

One thread, between other work. The building of each `Episodes` is timed.
"""

import logging

import numba
import numpy as np
import torch
from torch import nn

from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import headline
from trajops import Episodes, FrameStack, MotionLibrary, ReplaySampler, gae, lambda_returns, soft_dtw, unroll


def recurrent_step(kind):
    rnn, x, starts = kind(32, 64), torch.randn(1, 16, 32), torch.rand(1, 16) < 0.2
    state = torch.randn(1, 16, 64) if kind is nn.GRU else tuple(torch.randn(2, 1, 16, 64))

    @torch.no_grad()
    def module():
        reset = starts[..., None]
        return rnn(
            x, state.masked_fill(reset, 0) if kind is nn.GRU else [s.masked_fill(reset, 0) for s in state]
        )

    @torch.no_grad()
    def ours():
        return unroll(rnn, x, Episodes.from_starts(starts, time_dim=0), state)

    return f"one {kind.__name__} step, 16 rows", "torch's module, on a state that is reset", module, ours


@numba.njit
def _bare_gae(rewards, values, dones, last_value, gamma, lam):
    advantages, returns, gain = np.empty_like(values), np.empty_like(values), np.zeros_like(last_value)
    following = last_value
    for t in range(len(values) - 1, -1, -1):
        for row in range(values.shape[1]):
            discount = np.float32(0) if dones[t, row] else gamma
            error = rewards[t, row] + discount * following[row] - values[t, row]
            gain[row] = advantages[t, row] = error + discount * lam * gain[row]
            returns[t, row] = gain[row] + values[t, row]
        following = values[t]
    return advantages, returns


def advantages(steps, rows):
    (rewards, values), dones, last = (
        torch.randn(2, steps, rows),
        torch.rand(steps, rows) < 0.02,
        torch.randn(rows),
    )
    gamma, lam = np.float32(0.99), np.float32(0.95)

    def bare():
        results = _bare_gae(rewards.numpy(), values.numpy(), dones.numpy(), last.numpy(), gamma, lam)
        return torch.from_numpy(results[0]), torch.from_numpy(results[1])

    def ours():
        return gae(rewards, values, Episodes.from_dones(dones, time_dim=0), last_value=last)

    return f"`gae` of {steps} steps of {rows:,} environments", "a bare Numba loop, with no checks", bare, ours


def push():
    frame, starts, stack = torch.randn(16, 48), torch.rand(16) < 0.2, FrameStack(4)
    held = [stack.push(frame)]

    def plain():
        new = frame[:, None]
        held[0] = torch.cat([torch.where(starts[:, None, None], new, held[0][:, 1:]), new], 1)
        return held[0]

    return "`push`, 16 x 48 floats", "`where` and `cat` in torch", plain, lambda: stack.push(frame, starts)


def frames():
    shapes = {"joint_pos": (29,), "joint_vel": (29,), "body_pos_w": (14, 3)}
    library = MotionLibrary([{name: torch.randn(200, *shape) for name, shape in shapes.items()}] * 20, fps=50)
    clip, frame, fields = torch.randint(20, (256,)), torch.randint(200, (256,)), dict(library.fields)
    first = library.lengths.cumsum(0) - library.lengths

    def plain():
        rows = first[clip] + frame
        return {name: values.index_select(0, rows) for name, values in fields.items()}

    return (
        "`frames`, 256 rows of 3 fields",
        "`index_select` on each",
        plain,
        lambda: library.frames(clip, frame),
    )


def time_last():
    (rewards, values), dones = torch.randn(2, 256, 1024), torch.rand(256, 1024) < 0.02
    turned = [x.T.contiguous() for x in (rewards, values, dones)]

    def returns(rewards, values, dones, time_dim):
        return lambda_returns(rewards, values, Episodes.from_dones(dones, time_dim=time_dim)).movedim(
            time_dim, 0
        )

    work = "`lambda_returns` with time last, 256 steps of 1,024 rows"
    return work, "time first", lambda: returns(rewards, values, dones, 0), lambda: returns(*turned, 1)


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gradient):
        ctx.gradient = gradient
        return x.new_empty(())

    @staticmethod
    def backward(ctx, _):
        return ctx.gradient, None


def with_backward(work, x, call):
    x.requires_grad_()
    zeros, seed, ones = torch.zeros_like(x), torch.ones(()), torch.ones_like(call(x))

    def empty():
        return torch.autograd.grad(_Empty.apply(x, zeros), x, seed)

    return work, "an empty Function", empty, lambda: torch.autograd.grad(call(x), x, ones)


def tiny_gradients():
    y, rewards, dones = torch.randn(8, 32, 2), torch.randn(16, 8), torch.rand(16, 8) < 0.1
    yield with_backward(
        "`soft_dtw`, 8 x 32² x 2, and backward", torch.randn(8, 32, 2), lambda x: soft_dtw(x, y)
    )
    yield with_backward(
        "`lambda_returns`, [16, 8], and backward",
        torch.randn(16, 8),
        lambda values: lambda_returns(rewards, values, Episodes.from_dones(dones, time_dim=0)),
    )


def slices(steps=10_000, envs=8, length=120):
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, SliceSampler

    logging.getLogger("torchrl").setLevel(logging.WARNING)

    dones = torch.rand(steps, envs) < 0.002
    sampler = ReplaySampler(steps, envs, length=length, cross_episodes=False)
    for step in dones:
        sampler.add(step)
    storage = LazyTensorStorage(steps * envs)
    dones[-1] = True
    storage.set(range(steps * envs), TensorDict({"next": {"done": dones.T.reshape(-1, 1)}}, [steps * envs]))
    peer = SliceSampler(slice_len=length, cache_values=True)
    assert peer.sample(storage, 64 * length)[0][0].numel() == sampler.sample(64).at[0].numel()
    work = f"64 replay slices of {length}"
    return (
        work,
        "TorchRL's cached sampler",
        lambda: peer.sample(storage, 64 * length),
        lambda: sampler.sample(64),
    )


def same_results():
    yield from (recurrent_step(nn.GRU), recurrent_step(nn.LSTM), advantages(24, 4096), advantages(128, 8))
    yield from (push(), frames(), time_last())


def row(work, beside, peer, ours):
    times = race({"peer": peer, "ours": ours}, seconds=0.9, rounds=9)
    if beside not in ("time first", "an empty Function"):  # Neither does the same job.
        headline(work, beside, *times.values())
    return work, beside, *map(duration, times.values()), f"{times['peer'] / times['ours']:.2f} x"


def rows():
    for work, beside, peer, ours in same_results():
        torch.testing.assert_close(ours(), peer(), atol=1e-4, rtol=1e-4)
        yield row(work, beside, peer, ours)
    for case in (*tiny_gradients(), slices()):
        yield row(*case)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print_machine("torchrl")
    print_table("Small calls", ["call", "beside", "its time", "trajops", "speed"], rows())
