"""A walk, a squat and a hop, made from paths for the hip and the feet. Each is one cycle."""

import math

import torch

from trajops import MotionLibrary

from .reference import as_clip
from .robot import FPS, SHIN, SOLE, THIGH


def from_feet(x, z, pitch, foot_x, foot_z):
    """The clip with the hip at `x, z [T]` and level soles at `foot_x, foot_z [T, 2]`: inverse kinematics."""
    ahead, below = foot_x - x[:, None], z[:, None] - foot_z - SOLE
    knee = ((ahead**2 + below**2 - THIGH**2 - SHIN**2) / (2 * THIGH * SHIN)).acos()
    thigh = -ahead.atan2(below) - (SHIN * knee.sin()).atan2(THIGH + SHIN * knee.cos())
    joints = torch.stack([thigh - pitch[:, None], knee, -thigh - knee], -1)
    return as_clip(x, z, torch.column_stack([pitch, joints.flatten(1)]))


def walk(frames=30, stride=0.7, swing=0.4):
    phase = torch.linspace(0, 1, frames + 1)
    leg_phase = phase[:, None] + torch.tensor([0.0, 0.5])
    turn = 2 * math.pi * (leg_phase % 1 / swing).clamp(max=1)  # A full turn while the foot is in the air.
    strides = leg_phase.floor() + (turn - turn.sin()) / (2 * math.pi)
    foot_x = stride * (strides - torch.tensor([0.0, 0.5]) - (1 - swing) / 2) - 0.02
    z = 0.645 + 0.012 * (4 * math.pi * (phase - swing / 2)).cos()
    return from_feet(stride * phase, z, torch.full_like(z, 0.08), foot_x, 0.04 * (1 - turn.cos()))


def squat(frames=75):
    depth = (1 - torch.linspace(0, 2 * math.pi, frames + 1).cos()) / 2
    feet = torch.zeros(frames + 1, 2)
    return from_feet(0.02 - 0.12 * depth, 0.68 - 0.25 * depth, 0.7 * depth, feet, feet)


def hop(stance=15, flight=10, takeoff=0.66):
    """Starts from the lowest crouch. The flight is a free fall, and the stance a spring of the same speed."""
    time = ((torch.arange(stance + flight + 1) + stance / 2) % (stance + flight)) / FPS
    on_ground, in_air = stance / FPS, flight / FPS
    aloft, speed = (time - on_ground).clamp(min=0), 9.81 * in_air / 2
    rise = aloft * (speed - 9.81 * aloft / 2)
    crouch = speed * on_ground / math.pi * (math.pi * (time / on_ground).clamp(max=1)).sin()
    foot_z = rise[:, None].expand(-1, 2)
    return from_feet(0.01 - 0.45 * crouch, takeoff + rise - crouch, 0.1 + 2.2 * crouch, 0 * foot_z, foot_z)


def library():
    return MotionLibrary([walk(), squat(), hop()], fps=FPS, names=["walk", "squat", "hop"])
