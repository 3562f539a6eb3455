"""Prioritised 3-step DQN on CartPole with the velocities hidden, from a buffer that stores each frame once.

pip install gymnasium
python examples/prioritised_dqn.py
"""

import argparse
import copy
import statistics
import time
from collections import deque

import gymnasium
import torch
from torch import nn

from trajops import Episodes, EpisodeStats, FrameStack, ReplayBuffer

VISIBLE, SCALE = [0, 2], torch.tensor([1.0, 10.0])  # The cart's position and the pole's angle.
FRAMES, AUTORESET = 4, "next_step"


def learn(network, target, optimizer, buffer, beta):
    batch = buffer.sample(128, beta=beta)
    with torch.no_grad():  # Double DQN: one network chooses the action, and the other values it.
        chosen = network(batch.next_obs).argmax(1, keepdim=True)
        targets = batch.reward + batch.discount * target(batch.next_obs).gather(1, chosen)[:, 0]
    values = network(batch.obs).gather(1, batch.fields["action"][:, None])[:, 0]
    optimizer.zero_grad()
    (batch.weights * nn.functional.huber_loss(values, targets, reduction="none")).mean().backward()
    optimizer.step()
    buffer.update(batch, values - targets)


def train(*, num_envs=16, capacity=6000, max_steps=50_000, target_return=400, seed=0):
    """Trains until the last 100 episodes have a mean return of `target_return`. Returns that mean."""
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(FRAMES * len(VISIBLE), 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
    envs = gymnasium.make_vec("CartPole-v1", num_envs)
    buffer = ReplayBuffer(capacity, num_envs, autoreset=AUTORESET, frames=FRAMES, dim=-1, n_step=3, alpha=0.6)
    online, stats, scores = FrameStack(FRAMES, dim=-1), EpisodeStats(), deque(maxlen=100)
    seen, episodes, began = torch.tensor(envs.reset(seed=seed)[0]), None, time.perf_counter()
    for step in range(1, max_steps + 1):
        frame = seen[:, VISIBLE] * SCALE
        with torch.no_grad():
            greedy = network(online.push(frame, None if episodes is None else episodes.last)).argmax(1)
        explores = torch.rand(num_envs) < max(0.01, 1 - step / 2000)
        actions = torch.randint(2, (num_envs,)).where(explores, greedy)
        seen, rewards, terminated, truncated = map(torch.tensor, envs.step(actions.numpy())[:4])
        buffer.add(frame, 0.1 * rewards, terminated, truncated, action=actions)
        episodes = Episodes.from_gymnasium(
            terminated[None], truncated[None], time_dim=0, autoreset=AUTORESET, previous=episodes
        )

        if len(buffer) >= 50:
            learn(network, target, optimizer, buffer, beta=min(1.0, 0.4 + step / 20_000))
        if step % 100 == 0:
            target.load_state_dict(network.state_dict())
        scores.extend(stats.update(rewards[None], episodes)[0].tolist())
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
