"""The actor and the critic."""

import torch
from torch import nn

from trajops import unroll

from .task import ACTIONS, OBSERVATIONS

WIDTH, MEMORY = 128, 32


def layer(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())


class Actor(nn.Module):
    """A small GRU beside an MLP."""

    def __init__(self):
        super().__init__()
        self.gru, self.reflex = nn.GRUCell(OBSERVATIONS, MEMORY), layer(OBSERVATIONS, WIDTH)
        self.head = nn.Sequential(layer(MEMORY + WIDTH, WIDTH), nn.Linear(WIDTH, ACTIONS))
        for parameter in self.head[-1].parameters():
            nn.init.zeros_(parameter)  # Untrained, it leaves the motors to follow the reference.

    def forward(self, observations, episodes, memory):
        """The mean actions for `[T, B]` steps, and the memory after them. A start clears the memory."""
        recalled, memory = unroll(self.gru, observations, episodes, memory)
        return self.head(torch.cat([recalled, self.reflex(observations)], -1)), memory


class Critic(nn.Sequential):
    """It has no memory, so one observation is enough to value the last state of an episode."""

    def __init__(self):
        super().__init__(layer(OBSERVATIONS, WIDTH), layer(WIDTH, WIDTH), nn.Linear(WIDTH, 1), nn.Flatten(-2))
