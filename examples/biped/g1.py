"""Reads the Unitree G1's clips, and flattens them into the biped's plane."""

import math

import torch

from trajops import MotionLibrary

from .reference import as_clip
from .robot import FPS, MODEL, clearance

SHAPES = {"root_pos": [3], "root_quat": [4], "joint_pos": [29]}
LEGS, WAIST = [0, 3, 4, 6, 9, 10], 14  # The pitch joints among the 29.
HIP_DROP = 0.103  # From the pelvis down to the hips.


def load(paths, source_fps, quat_order):
    library = MotionLibrary.load(paths, fps=FPS, source_fps=source_fps, quat_order=quat_order)
    shapes = {field: list(values.shape[1:]) for field, values in library.fields.items()}
    if shapes != SHAPES:
        raise ValueError(f"{library.names[0]}: a G1 clip has {SHAPES} in each frame, got {shapes}")
    order = library.quaternions["root_quat"]
    for name, clip in zip(library.names, library, strict=True):
        check(name, clip, order)
    return library.map(lambda clip: side_view(clip, order))


def check(name, clip, order):
    """Refuses what would only waste the training: most often other units, or the other quaternion order."""
    height, joints = clip["root_pos"][:, 2].median(), clip["joint_pos"]
    _, x, y, _ = parts(clip["root_quat"], order)
    if len(joints) < 2:
        raise ValueError(f"{name}: a clip needs at least 2 frames at {FPS} fps, got {len(joints)}")
    if not 0.2 < height < 1.5:
        raise ValueError(f"{name}: the pelvis is at z = {height:.3g}, but a G1 stands at 0.79 m, with z up")
    if joints.abs().max() > 2 * math.pi:
        raise ValueError(f"{name}: a joint reaches {joints.abs().max():.3g}, but angles must be in radians")
    if (1 - 2 * (x * x + y * y)).median() < 0.5:  # The cosine of the pelvis's tilt.
        raise ValueError(f"{name}: read as {order}, the pelvis is mostly not upright. Is --quat-order right?")


def parts(quat, order):
    return (quat[:, order.index(axis)] for axis in "wxyz")


def side_view(clip, order):
    """Keeps what a camera that turns with the G1 sees from its side."""
    position, joints = clip["root_pos"], clip["joint_pos"]
    w, x, y, z = parts(clip["root_quat"], order)
    heading = torch.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    pitch = (2 * (w * y - x * z)).clamp(-1, 1).asin()
    move = position.diff(dim=0, prepend=position[:1])
    travel = (move[:, 0] * heading.cos() + move[:, 1] * heading.sin()).cumsum(0)
    hip_x, hip_z = travel - HIP_DROP * pitch.sin(), position[:, 2] - HIP_DROP * pitch.cos()

    # The biped has no waist, so its hips bend for it.
    waist, legs = joints[:, WAIST], joints[:, LEGS]
    legs[:, ::3] -= waist[:, None]
    legs = legs.clamp(*torch.tensor(MODEL.jnt_range[3:].T).float())
    pose = torch.column_stack([hip_x, hip_z, pitch + waist, legs])
    # Legs that were spread sideways reach further down in the plane: keep their feet above the floor.
    return as_clip(hip_x, hip_z - clearance(pose).clamp(max=0), pose[:, 2:])
