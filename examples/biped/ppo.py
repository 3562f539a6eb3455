"""Recurrent PPO, with Gaussian actions whose noise falls on a schedule."""

import math

import torch
from torch import nn

from trajops import MotionSampler

from .networks import Critic
from .rollouts import Rollouts

ENVS, WINDOW = 256, 16
EPOCHS, MINIBATCHES, CLIP, LEARNING_RATE = 3, 4, 0.2, 2e-3
FIRST_NOISE, LAST_NOISE = 0.5, 0.2
UNIFORM_RATIO = {"adaptive": 0.5, "uniform": 1.0}  # The share of starts that take no notice of falls.


def update(actor, critic, optimizer, noise, memory, episodes, *window):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(memory)).chunk(MINIBATCHES):
            seen, old_means, actions, advantages, returns = (x[:, rows] for x in window)
            means, _ = actor(seen, episodes[:, rows], memory[rows])
            closer = ((actions - old_means).square() - (actions - means).square()).sum(-1)
            ratio = (closer / (2 * noise**2)).exp()  # Of two Gaussians of the same width.
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            ((critic(seen) - returns).square() - gain).mean().backward()
            nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
            optimizer.step()


def train(actor, reference, steps, starts, seed):
    """Trains the actor for `steps`, rounded up to whole windows."""
    sampler = MotionSampler(
        reference.last_frame + 1,
        ENVS,
        uniform_ratio=UNIFORM_RATIO[starts],
        bin_frames=15,
        kernel_size=3,  # A fall has its cause up to a second earlier.
        min_remaining=8,
        seed=seed,
    )
    critic = Critic()
    rollouts = Rollouts(actor, critic, reference, sampler)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], fused=True)
    windows = math.ceil(steps / (ENVS * WINDOW))
    for count in range(1, windows + 1):
        left = 1 - (count - 1) / windows
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * left
        noise = LAST_NOISE + (FIRST_NOISE - LAST_NOISE) * left
        update(actor, critic, optimizer, noise, *rollouts.window(WINDOW, noise))
        if (count % 20 == 0 or count == windows) and rollouts.finished:
            total, length = torch.tensor(rollouts.finished).mean(0)
            print(
                f"{count * ENVS * WINDOW:>9,} steps   return {total:5.1f}   length {length:5.1f}", flush=True
            )
            rollouts.finished.clear()
