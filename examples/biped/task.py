"""What the policy sees, what its actions do, what it earns, and what counts as a fall."""

import torch

from . import robot

AHEAD = torch.tensor([0, 1, 4, 8])  # The reference's frames that the policy sees, from the current one.
OBSERVATIONS, ACTIONS = 72, 6
ACTION_SCALE = 0.4  # Radians for an action of 1.
START_NOISE = torch.tensor([0.0] * 2 + [0.03] * 7 + [0.1] * 9)  # Standard deviations: rad, m/s and rad/s.
# These bring each number of a state, less the x, to about unit size.
CENTRE = torch.tensor([0.65, 0.1] + [-0.3, 0.6, -0.3] * 2 + [0.0] * 9)
SCALE = torch.tensor([10.0, 4.0] + [2.5, 2.0, 3.0] * 2 + [1.5, 1.5, 0.7] + [0.3] * 6)


def start(reference, clip, frame, generator=None):
    """The reference's states with noise, at the height where their feet clear the floor as its feet do."""
    exact = reference.states(clip, frame)
    state = exact + START_NOISE * torch.randn(exact.shape, generator=generator)
    state[:, 1] += robot.clearance(exact) - robot.clearance(state)
    return state


def observe(reference, state, clip, frame):
    """The state, its error, the reference's coming moves, and the feet: each scaled to about unit size."""
    coming = reference.states(clip[:, None], frame[:, None] + AHEAD)
    error = coming[:, 0] - state
    feet = robot.legs(state)[:, :, 2:]
    heights = (state[:, 1, None, None] + feet[..., 1]).flatten(1)
    moves = coming[:, 2:, :9] - coming[:, :1, :9]
    parts = [
        (state[:, 1:] - CENTRE) * SCALE,
        3 * error[:, :1].clamp(-0.5, 0.5),
        2 * error[:, 1:] * SCALE,
        coming[:, 1, 9:] * SCALE[8:],
        4 * moves[..., 0],
        (moves[..., 1:] * SCALE[:8]).flatten(1),
        6 * feet[..., 0].mean(-1),
        15 * heights,
        (-100 * heights.clamp(min=0)).exp(),  # Near 1 where a heel or toe touches the floor.
    ]
    return torch.cat(parts, -1).clamp(-5, 5)


def step(reference, state, clip, frame, action):
    """The next state, the reward, and whether the robot fell. An action is an offset from the next pose."""
    goal = reference.states(clip, frame + 1)
    state = robot.simulate(state, goal[:, 3:9] + ACTION_SCALE * action)
    return state, reward(state, goal), has_fallen(state, goal)


def reward(state, goal):
    """From 0 to 1: the mean of exp(-cost) for the joints, the torso, the travel and the feet."""
    error = state - goal
    feet = (robot.legs(state) - robot.legs(goal))[:, :, 2:]
    foot_x, foot_z = feet[..., 0], feet[..., 1] + error[:, 1, None, None]
    costs = [
        error[:, 3:9].square().mean(-1) / 0.25**2,
        (error[:, 1] / 0.06).square() + (error[:, 2] / 0.25).square(),
        (error[:, 0] / 0.4).square() + error[:, 9:11].square().sum(-1) / 0.6**2,
        ((foot_x / 0.15).square() + (foot_z / 0.05).square()).mean((1, 2)),
    ]
    return (-torch.stack(costs)).exp().mean(0)


def has_fallen(state, goal):
    """A knee is at the floor, the hip is 20 cm too low, or the torso leans 40 degrees too far."""
    knee_height = state[:, 1] + robot.legs(state)[:, :, 0, 1].amin(-1)
    return (knee_height < 0.05) | (state[:, 1] < goal[:, 1] - 0.2) | ((state - goal)[:, 2].abs() > 0.7)
