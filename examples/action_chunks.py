"""Learns chunks of actions from recorded episodes, as ACT and Diffusion Policy do.

A demonstrator steers a point with inertia to the origin. Only its position is recorded, so the policy needs a
history to tell its speed.
"""

import torch
from torch import nn

from trajops import Episodes

HISTORY, CHUNK = [-2, -1, 0], range(8)


def move(position, velocity, action):
    velocity = velocity + 0.2 * action
    return position + 0.2 * velocity, velocity


def record(count):
    """Positions and actions `[steps, 2]`, with the episodes end to end, and those episodes."""
    steps, lengths = [], torch.randint(20, 50, (count,))
    for length in lengths.tolist():
        position, velocity = torch.randn(2), torch.zeros(2)
        for _ in range(length):
            action = -position - 1.5 * velocity
            steps.append(torch.stack([position, action]))
            position, velocity = move(position, velocity, action)
    return *torch.stack(steps).unbind(1), Episodes.from_lengths(lengths)


def train(positions, actions, episodes, updates=1500):
    policy = nn.Sequential(
        nn.Flatten(),
        nn.Linear(2 * len(HISTORY), 64),
        nn.ReLU(),
        nn.Linear(64, 2 * len(CHUNK)),
        nn.Unflatten(1, (-1, 2)),
    )
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
    for _ in range(updates):
        at = torch.randint(len(actions), (256,))
        past, _ = episodes.window(at, HISTORY)  # Before an episode's start, its first step repeats.
        chunk, inside = episodes.window(at, CHUNK)
        loss = (policy(positions[past]) - actions[chunk])[inside].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return policy


@torch.no_grad()
def distance_left(policy, chunks=5):
    """How far from the origin 100 points end, as a share of where they began. Each chunk is played blind."""
    seen, velocity = [torch.randn(100, 2)] * len(HISTORY), torch.zeros(100, 2)
    for _ in range(chunks):
        for action in policy(torch.stack(seen[-len(HISTORY) :], 1)).unbind(1):
            position, velocity = move(seen[-1], velocity, action)
            seen.append(position)
    return float(seen[-1].norm(dim=1).mean() / seen[0].norm(dim=1).mean())


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"{distance_left(train(*record(200))):.1%} of the distance to the origin is left")
