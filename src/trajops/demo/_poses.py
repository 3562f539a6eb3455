"""Turns any clips into paths of a few coordinates, which the demo's plant can follow."""

import math

import torch
from torch import Tensor

from trajops import MotionLibrary

FPS, COORDINATES = 30, 8
_MOST_FEATURES = 512


def generated_clips() -> MotionLibrary:
    """Waves that run along 12 joints. One clip has a short burst, too quick for the plant."""
    joints = torch.arange(12)

    def wave(seconds: float, hertz: float, lag: float) -> Tensor:
        time = torch.arange(int(seconds * FPS))[:, None] / FPS
        return torch.sin(2 * math.pi * hertz * time + lag * joints) * (0.7 + 0.3 * torch.cos(time + joints))

    clips = {
        "sway": wave(8, 0.3, 0.2),
        "walk": wave(5, 0.8, 1.6),
        "run": wave(3, 1.2, 1.6),
        "leap": wave(10, 0.4, 0.9),
    }
    clips["leap"][180:210] += 2.5 * torch.hann_window(30)[:, None] * wave(1, 2.5, 2.5)
    return MotionLibrary([{"joint_pos": angles} for angles in clips.values()], fps=FPS, names=list(clips))


def as_poses(library: MotionLibrary) -> MotionLibrary:
    """A library with one field, `pose`: the clips' main directions of movement, scaled to a spread of 1."""
    features = _features(library).double()
    features = features - features.mean(0)
    directions = torch.linalg.eigh(features.T @ features).eigenvectors[:, -COORDINATES:]
    poses = features @ directions
    spread = poses.square().mean().sqrt()
    if not spread > 0:
        raise ValueError("nothing moves in these clips, so there is nothing to track")
    clips = (poses / spread).float().split(library.lengths.tolist())
    return MotionLibrary([{"pose": clip} for clip in clips], fps=FPS, names=library.names, plain=["pose"])


def _features(library: MotionLibrary) -> Tensor:
    """`[all frames, features]`: the joint angles if there are any, else the rotations, else everything."""
    # Markers have gaps.
    fields = {
        name: x for name, x in library.fields.items() if x.numel() and library.kinds.get(name) != "markers"
    }
    if not fields:
        raise ValueError("these clips have only markers, so there is nothing to track")
    angles: list[str] = [name for name in ("joint_pos", "dof_pos") if name in fields]
    parts = []
    quaternions = [name for name in fields if library.kinds.get(name) in ("wxyz", "xyzw", "quaternions")]
    for name in angles or quaternions or fields:
        values = fields[name]
        if name in quaternions:
            values = values[..., :, None] * values[..., None, :]  # The same for q and -q.
        parts.append(values.reshape(len(values), -1).float())
    features = torch.cat(parts, 1)
    # The columns that move most are enough, and keep the decomposition small.
    return features[:, features.var(0, correction=0).argsort(descending=True, stable=True)[:_MOST_FEATURES]]
