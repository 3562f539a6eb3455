"""Scans, returns, reductions and replay beside their peers: `python -m benchmarks.bench_agents`."""

import itertools
import logging
import os
from functools import partial

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
os.environ["JAX_PLATFORMS"] = "cpu"

import cpprb
import jax
import numpy as np
import rlax
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, SliceSampler

from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import headline
from trajops import Episodes, ReplaySampler, gae, lambda_returns, linear_scan, unroll_cell

ALL_THREADS = torch.get_num_threads()
GAMMA, LAM = 0.99, 0.95


def trained(ours, theirs, *leaves):
    """Both as forward + backward, checked against each other, and the gradient that they get from above."""
    upstream = torch.randn_like(ours())

    def both_ways(function):
        return (result := function()), *torch.autograd.grad(result, leaves, upstream)

    assert_close(both_ways(ours), both_ways(theirs), rtol=1e-4, atol=1e-3)
    return partial(both_ways, ours), partial(both_ways, theirs), upstream


def scan():
    gates, x = (part.requires_grad_() for part in torch.rand(2, 256, 32, 256))
    starts = torch.rand(256, 32) < 0.02

    def loop():
        h, steps = torch.zeros(32, 256), []
        for gate, step in zip((gates * ~starts[..., None]).unbind(), x.unbind(), strict=True):
            steps.append(h := torch.addcmul(step, gate, h))
        return torch.stack(steps)

    ours, theirs, upstream = trained(
        lambda: linear_scan(gates, x, Episodes.from_starts(starts, time_dim=0))[0], loop, gates, x
    )
    a, b = gates.detach(), x.detach()
    peers = {"a torch loop": theirs, "three bare multiplies": lambda: (a * b, upstream * a, upstream * b)}
    return "`linear_scan`, [256, 32, 256], forward + backward", ours, peers


def returns(steps, rows):
    rewards, next_values = (part.requires_grad_() for part in torch.randn(2, steps, rows))
    dones = torch.rand(steps, rows) < 0.02
    discounts = GAMMA * ~dones

    def loop():
        later, found = next_values[-1], []
        inputs = rewards + discounts * (1 - LAM) * next_values
        for given, weight in zip(inputs.unbind()[::-1], (LAM * discounts).unbind()[::-1], strict=True):
            found.append(later := given + weight * later)
        return torch.stack(found[::-1])

    def formula():
        later, found = next_values[-1], []
        for t in reversed(range(steps)):
            found.append(later := rewards[t] + discounts[t] * ((1 - LAM) * next_values[t] + LAM * later))
        return torch.stack(found[::-1])

    def function():
        return lambda_returns(
            rewards, next_values, Episodes.from_dones(dones, time_dim=0), gamma=GAMMA, lam=LAM
        )

    _, plain, _ = trained(function, formula, rewards, next_values)
    ours, theirs, upstream = trained(function, loop, rewards, next_values)
    arrays = [
        jax.numpy.asarray(tensor.detach().numpy()) for tensor in (rewards, next_values, discounts, upstream)
    ]

    @jax.jit
    def jitted(rewards, next_values, discounts, upstream):
        batched = jax.vmap(lambda r, v, d: rlax.lambda_returns(r, d, v, LAM), 1, 1)
        result, pull = jax.vjp(lambda r, v: batched(r, v, discounts), rewards, next_values)
        return result, *pull(upstream)

    assert_close([torch.tensor(np.array(part)) for part in jitted(*arrays)], [*ours()], rtol=1e-4, atol=1e-4)
    peers = {
        "the formula in a torch loop": plain,
        "a loop of two ops a step": theirs,
        "rlax, jitted": lambda: jax.block_until_ready(jitted(*arrays)),
    }
    return f"`lambda_returns`, [{steps}, {rows}], forward + backward", ours, peers


def masked():
    rewards, values = torch.randn(2, 64, 4096)
    dones, mask = (torch.arange(4096) == 4095).repeat(64, 1), torch.rand(64, 4096) < 0.6

    def ours():
        return gae(rewards, values, Episodes.from_dones(dones, time_dim=1), mask=mask)

    def cut_out():
        found = gae(rewards[mask], values[mask], Episodes.from_lengths(mask.sum(1)))
        return [torch.zeros_like(values).masked_scatter_(mask, part) for part in found]

    assert_close([*ours()], cut_out(), rtol=1e-4, atol=1e-4)
    return "`gae` with a mask, [64, 4096]", ours, {"`gae` on `x[mask]`": cut_out}


def reduction():
    x = torch.randn(24, 4096)
    episodes = Episodes.from_dones(torch.rand(24, 4096) < 0.02, time_dim=0)
    ours, theirs = lambda: episodes.reduce(x, "sum"), lambda: episodes.nested(x).sum(1)
    assert_close(ours(), theirs())
    return "`episodes.reduce`, [24, 4096]", ours, {"`nested(x).sum(1)`": theirs}


def cell():
    linear, norm = nn.Linear(128, 192), nn.LayerNorm(192)
    x, starts = torch.randn(64, 16, 64, requires_grad=True), torch.rand(64, 16) < 0.02

    def step(x, h):
        reset, update, candidate = norm(linear(torch.cat([x, h], -1))).chunk(3, -1)
        return (torch.lerp(h, (reset.sigmoid() * candidate).tanh(), update.sigmoid()),) * 2

    def loop():
        h, outputs = torch.zeros(16, 64), []
        for given, keeps in zip(x.unbind(), ~starts[..., None], strict=True):
            output, h = step(given, h * keeps)
            outputs.append(output)
        return torch.stack(outputs)

    def function():
        return unroll_cell(step, x, Episodes.from_starts(starts, time_dim=0), torch.zeros(16, 64))[0]

    ours, theirs, _ = trained(function, loop, x, *linear.parameters())
    return "`unroll_cell`, a LayerNorm GRU, [64, 16, 64], forward + backward", ours, {"a torch loop": theirs}


def filled(steps, num_envs=100, chance=0.002, **options):
    sampler = ReplaySampler(steps // num_envs, num_envs, **options)
    dones = torch.rand(steps // num_envs, num_envs) < chance
    for row in dones:
        sampler.add(row)
    return sampler, dones


def slices(with_data):
    sampler, dones = filled(10**6, length=120, cross_episodes=False)
    data = torch.arange(1e6).view(100, -1, 1).repeat(1, 1, 48).transpose(0, 1)  # In memory as TorchRL's.
    ends = dones.T.contiguous()
    ends[:, -1] = True
    storage = LazyTensorStorage(10**6)
    rows = {"x": data.transpose(0, 1).flatten(0, 1), ("next", "done"): ends.view(-1, 1)}
    storage.set(range(10**6), TensorDict(rows, 10**6))
    peer = SliceSampler(slice_len=120, cache_values=True)
    bare = SliceSampler(slice_len=120, cache_values=True, truncated_key=None, init_key=None)

    def ours():
        batch = sampler.sample(64)
        return data[batch.at] if with_data else batch

    def theirs(peer):
        index, _ = peer.sample(storage, 64 * 120)
        return storage.get(index)["x"] if with_data else index

    for steps in (
        data[sampler.sample(64).at][..., 0].T.long(),
        peer.sample(storage, 64 * 120)[0][0].view(64, 120),
    ):
        assert (steps.diff() == 1).all()
        assert not ends.flatten()[steps[:, :-1]].any()
    work = (
        "the same, with a gather of 48 floats a step"
        if with_data
        else "64 slices of 120 within episodes, from 10^6 steps"
    )
    return (
        work,
        ours,
        {
            "TorchRL's cached `SliceSampler`": partial(theirs, peer),
            "without its flags": partial(theirs, bare),
        },
    )


def prioritised():
    sampler, _ = filled(10**6, alpha=0.6)
    data, priorities = torch.rand(10**4, 100), torch.rand(256) + 0.1
    peer = cpprb.PrioritizedReplayBuffer(10**6, {"x": {}}, alpha=0.6, eps=0)
    peer.add(x=data.flatten().numpy())

    def ours():
        batch = sampler.sample(256, beta=0.4)
        sampler.update(batch, priorities)
        return data[batch.at], batch.weights

    def theirs():
        batch = peer.sample(256, beta=0.4)
        peer.update_priorities(batch["indexes"], priorities.numpy())
        return batch["x"], batch["weights"]

    for drawn, weights in ours(), theirs():
        assert abs(float(drawn.mean()) - 0.5) < 0.1
        assert (weights == 1).all()  # No priority has been applied yet.
    return "256 prioritised steps of 10^6, and their update", ours, {"cpprb": theirs}


def row(job, label=None, **least):
    """With a `label`, the first peer makes a headline, and `least` is the work as `headline` counts it."""
    torch.set_num_threads(1)
    work, ours, peers = job
    alone, *times = race({"trajops": ours} | peers, rounds=6).values()
    if label:
        headline(label, next(iter(peers)), times[0], alone, **least)
    else:
        headline(work, *min(zip(peers, times, strict=True), key=lambda pair: pair[1]), alone)
    torch.set_num_threads(ALL_THREADS)
    together = race({"trajops": ours})["trajops"]
    others = (
        f"{peer}: {duration(time)} ({time / alone:.3g} x)" for peer, time in zip(peers, times, strict=True)
    )
    return work, duration(alone), "; ".join(others), duration(together)


def rows():
    # Forward reads two tensors and writes one; backward reads three and writes two.
    yield row(scan(), "linear scan, [256, 32, 256]", moved=8 * 4 * 256 * 32 * 256)
    yield from (row(returns(*shape)) for shape in ((512, 64), (15, 1024)))
    yield from (row(job()) for job in (masked, reduction, cell))
    yield from (row(slices(with_data)) for with_data in (False, True))
    # A draw reads, and an update writes, a node of 128 bytes on each of the tree's 5 levels.
    yield row(prioritised(), "prioritised replay, 256 steps", moved=2 * 256 * 5 * 128)


def growth():
    torch.set_num_threads(1)
    calls, dones, priorities = {}, torch.zeros(100, dtype=torch.bool), torch.rand(256) + 0.1
    for steps in 10**5, 10**7:
        sampler, _ = filled(steps, alpha=0.6)
        calls["sample", steps] = partial(sampler.sample, 256)
        # So many batches that their leaves do not stay in the cache, in a ring that nothing overwrites.
        batches = itertools.cycle([sampler.sample(256) for _ in range(4000)])
        calls["update", steps] = partial(lambda s, turn: s.update(next(turn), priorities), sampler, batches)
        calls["add", steps] = partial(filled(steps, alpha=0.6)[0].add, dones)
    times = race(calls, rounds=6)
    for name in "add", "sample", "update":
        small, large = times[name, 10**5], times[name, 10**7]
        yield f"`{name}`", duration(small), duration(large), f"{large / small:.2f}"


def drift():
    """The tree after 10^8 updates, beside one summed afresh from its leaves."""
    sampler, fresh = filled(10**5, alpha=1)[0], ReplaySampler(1000, 100, alpha=1)
    for _ in range(10**4):
        sampler.update(sampler.sample(10**4), torch.randn(10**4).mul(0.5).exp())
    fresh.load_state_dict(sampler.state_dict())
    size = sum(tensor.nbytes for tensor in sampler._ring) / 10**5
    yield f"{size:.1f}", int((sampler._ring.tree != fresh._ring.tree).sum())


def main():
    torch.manual_seed(0)
    logging.disable(logging.WARNING)  # TorchRL logs into the tables.
    print_machine("rlax", "jax", "torchrl", "cpprb")
    print_table(
        "Agents' ops",
        ["work", "one thread", "peers, one thread (times as long)", f"{ALL_THREADS} threads"],
        rows(),
    )
    print_table(
        "`ReplaySampler`, 100 environments, batches of 256",
        ["call", "10^5 steps", "10^7 steps", "ratio"],
        growth(),
    )
    print_table("`ReplaySampler`'s state", ["bytes a step", "sums that are off after 10^8 updates"], drift())


if __name__ == "__main__":
    main()
