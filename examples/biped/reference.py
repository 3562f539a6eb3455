"""The motion to follow, read as the robot's states."""

import torch

from .robot import FPS

LOOP_SECONDS = 5


def as_clip(x, z, angles):
    """A clip from the hip's path and `angles [T, 7]`: the torso's pitch, then the six joints."""
    return {"root_pos": torch.stack([x, torch.zeros_like(x), z], -1), "angles": angles}


class Reference:
    """A library of such clips. With `loop`, each repeats whole until it has played for 5 seconds."""

    def __init__(self, library, loop):
        self.library = library.with_velocities({"root_vel": "root_pos", "rates": "angles"})
        self.names, self.loop, self.last_frame = library.names, loop, library.lengths - 1
        if loop:
            self.last_frame *= (LOOP_SECONDS * FPS / self.last_frame).ceil().long()

    def states(self, clip, frame):
        """`[..., 18]`. A looping clip moves on by its root's travel in each cycle."""
        at = self.library.frames(clip, frame, loop=self.loop)
        return torch.cat([at["root_pos"][..., ::2], at["angles"], at["root_vel"][..., ::2], at["rates"]], -1)
