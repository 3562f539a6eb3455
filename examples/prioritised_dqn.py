"""Prioritised 3-step DQN on CartPole with the velocities hidden, from a ring that stores each frame once.

    pip install gymnasium
    python examples/prioritised_dqn.py

Gymnasium's vector environments reset one step late: the step after a done holds the old episode's last
observation, ignores its action and earns nothing. That *extra* step suits a ring: the state after step t is
always in the next slot, even at a time limit.
"""

import argparse
import copy
import statistics
import time
from collections import deque
from typing import NamedTuple

import gymnasium
import torch
from torch import nn

from trajops import Episodes, EpisodeStats, FrameStack, ReplaySampler, n_step_returns, stack_frames

VISIBLE, SCALE = [0, 2], torch.tensor([1.0, 10.0])  # The cart's position and the pole's angle.
FRAMES, N, GAMMA = 4, 3, 0.99


class Transitions(NamedTuple):
    stacks: torch.Tensor
    actions: torch.Tensor
    returns: torch.Tensor
    discounts: torch.Tensor  # Of the value of `later_stacks`.
    later_stacks: torch.Tensor
    real: torch.Tensor  # False for an extra step, which teaches nothing.


class Replay:
    def __init__(self, capacity, num_envs, seed=0):
        self.sampler = ReplaySampler(
            capacity, num_envs, length=N + 1, history=FRAMES - 1, alpha=0.6, seed=seed
        )
        self.frames = torch.zeros(capacity, num_envs, len(VISIBLE))
        self.actions, self.rewards = torch.zeros(capacity, num_envs).long(), torch.zeros(capacity, num_envs)
        self.terminated, self.dones = torch.zeros(2, capacity, num_envs, dtype=torch.bool)

    def add(self, extra, *step):
        # The frames of an episode end with its extra step, so that is the sampler's done.
        slot = self.sampler.add(extra)
        for ring, value in zip(
            (self.frames, self.actions, self.rewards, self.terminated, self.dones), step, strict=True
        ):
            ring[slot] = value

    def sample(self, count, beta):
        batch = self.sampler.sample(count, beta=beta)
        # Returns follow the real dones.
        ends, terminated = Episodes.from_dones(self.dones[batch.at], time_dim=0), self.terminated[batch.at]
        returns, discounts, steps = n_step_returns(
            self.rewards[batch.at], ends, N, terminated=terminated, gamma=GAMMA
        )
        slots, envs = batch.at
        both = torch.cat([slots[:1], slots.gather(0, steps[:1])]), envs[0]
        stacks, later = stack_frames(
            self.frames, self.sampler.episodes, FRAMES, dim=-1, at=both, circular=True
        )
        actions, real = self.actions[slots[0], envs[0]], ~batch.episodes.dones[0]
        return batch, Transitions(stacks, actions, returns[0], discounts[0], later, real)


def learn(network, target, optimizer, replay, beta):
    batch, drawn = replay.sample(128, beta)
    with torch.no_grad():  # Double DQN: one network chooses the action, and the other values it.
        chosen = network(drawn.later_stacks).argmax(1, keepdim=True)
        targets = drawn.returns + drawn.discounts * target(drawn.later_stacks).gather(1, chosen)[:, 0]
    errors = drawn.real * (network(drawn.stacks).gather(1, drawn.actions[:, None])[:, 0] - targets)
    optimizer.zero_grad()
    (
        batch.weights * nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    ).mean().backward()
    optimizer.step()
    replay.sampler.update(batch, errors.abs() + 1e-3)


def train(*, num_envs=16, capacity=6000, max_steps=50_000, target_return=400, seed=0):
    """Trains until the last 100 episodes have a mean return of `target_return`. Returns that mean."""
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(FRAMES * len(VISIBLE), 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
    envs, replay = gymnasium.make_vec("CartPole-v1", num_envs), Replay(capacity, num_envs, seed)
    online, stats, scores = FrameStack(FRAMES, dim=-1), EpisodeStats(), deque(maxlen=100)
    seen, began = torch.tensor(envs.reset(seed=seed)[0]), time.perf_counter()
    start = extra = torch.zeros(num_envs, dtype=torch.bool)
    for step in range(1, max_steps + 1):
        frame = seen[:, VISIBLE] * SCALE
        with torch.no_grad():
            explores = torch.rand(num_envs) < max(0.01, 1 - step / 2000)
            actions = torch.randint(2, (num_envs,)).where(
                explores, network(online.push(frame, start)).argmax(1)
            )
        seen, rewards, terminated, truncated = map(torch.tensor, envs.step(actions.numpy())[:4])
        dones = terminated | truncated
        replay.add(extra, frame, actions, 0.1 * rewards, terminated, dones)
        start, extra = extra, dones

        if len(replay.sampler) >= 50:
            learn(network, target, optimizer, replay, beta=min(1.0, 0.4 + step / 20_000))
        if step % 100 == 0:
            target.load_state_dict(network.state_dict())
        scores.extend(stats.update(rewards[None], Episodes.from_dones(dones[None], time_dim=0))[0].tolist())
        mean = statistics.fmean(scores or [0])
        if mean >= target_return or step % 1000 == 0:
            seconds = time.perf_counter() - began
            print(f"{step * num_envs:>9,} steps   mean return {mean:5.1f}   {seconds:5.1f} s")
        if mean >= target_return:
            break
    return mean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
