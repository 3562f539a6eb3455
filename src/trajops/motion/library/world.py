"""Poses in the world: a skeleton's forward kinematics, and the quarter turn between y-up and z-up."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import describe
from trajops._runtime.dtypes import compute_dtype
from trajops.motion import rotations
from trajops.motion.clips import (
    ANGLES,
    MARKERS,
    ORDERS,
    PLAIN,
    QPOS,
    QUATERNIONS,
    ROTATION_VECTORS,
    WORLD_RATES,
    WRAPS,
    Clips,
    unknown_order,
)
from trajops.motion.library.arguments import without_false_wraps
from trajops.motion.meaning import WORLD_POSITIONS, Role, is_qvel, named, role_in


def root_joint(metadata: Mapping[str, Any]) -> int | None:
    """Where a skeleton's root is among its joints. None if a selection has left them no skeleton."""
    parents = metadata.get("parents")
    if isinstance(parents, Tensor) and parents.ndim == 1 and len(parents):
        return int(parents.argmin())
    return None if "joint_names" in metadata else 0


def local_rotations(clips: Clips, rows: slice) -> Tensor:
    """Unit wxyz quaternions `[frames, J, 4]`: each joint's rotation in its parent's frame."""
    name = next((x for x in named(clips.fields, Role.SKELETON_ROTATIONS) if x in clips.kinds), "")
    if clips.kinds.get(name) not in ORDERS or clips.fields[name].ndim != 3:
        raise _no_skeleton("a field local_quat_wxyz or local_rot_xyzw of quaternions [T, J, 4]")
    stored = clips.fields[name][rows]
    return rotations.normalise(rotations.to_wxyz(stored.to(compute_dtype(stored.dtype)), clips.kinds[name]))


def body_poses(clips: Clips) -> tuple[Tensor, Tensor]:
    """Each joint's position `[all frames, J, 3]` and wxyz quaternion `[all frames, J, 4]` in the world."""
    local = local_rotations(clips, slice(None))
    root, joints = _field(clips, "root_pos", (3,)), local.shape[1]
    stored = clips.fields[named(clips.fields, Role.SKELETON_ROTATIONS)[0]].dtype
    dtype = torch.float64 if root.dtype == torch.float64 else stored  # A root far away needs its digits.
    local = local.to(compute_dtype(dtype))
    positions, quaternions = [root.to(local)], [local[:, 0]]
    parents, offsets = parents_of(clips, joints), _offsets(clips, joints).to(local)
    for joint, parent in enumerate(parents[1:], 1):
        positions.append(positions[parent] + rotations.rotate(quaternions[parent], offsets[:, joint]))
        quaternions.append(rotations.multiply(quaternions[parent], local[:, joint]))
    return torch.stack(positions, 1).to(dtype), torch.stack(quaternions, 1).to(stored)


def _field(clips: Clips, name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in clips.fields or clips.fields[name].shape[1:] != shape:
        raise _no_skeleton(f"a field {name} whose frames have shape {list(shape)}")
    return clips.fields[name]


def parents_of(clips: Clips, joints: int) -> list[int]:
    parents = clips.metadata.get("parents")
    if not isinstance(parents, Tensor) or parents.shape != (joints,) or parents.is_floating_point():
        raise _no_skeleton(f"the metadata parents, {joints} integers")
    for joint, parent in enumerate(parents.tolist()):
        if joint and not 0 <= parent < joint:
            raise ValueError(f"parents[{joint}] is {parent}, but a joint must come after its parent")
    return parents.tolist()


def _offsets(clips: Clips, joints: int) -> Tensor:
    """`[all frames, J, 3]`: where each joint lies in its parent's frame."""
    if "local_pos" in clips.fields:
        return _field(clips, "local_pos", (joints, 3))
    each: list[Any] = [own.get("offsets", clips.metadata.get("offsets")) for own in clips.clip_metadata]
    for name, offsets in zip(clips.names, each, strict=True):
        if not isinstance(offsets, Tensor) or offsets.shape != (joints, 3) or not offsets.isfinite().all():
            raise _no_skeleton(
                f"the metadata offsets, finite [{joints}, 3]; {name!r} has {describe(offsets)}"
            )
    return torch.stack(each).repeat_interleave(torch.tensor(clips.lengths, device="cpu"), 0)


def _no_skeleton(needed: str) -> ValueError:
    return ValueError(
        f"with_bodies needs a skeleton, with {needed}. "
        "For a robot's joints, use trajops.interop.mujoco.with_bodies"
    )


_VECTORS = *WORLD_POSITIONS, Role.LINEAR_VELOCITIES, Role.ANGULAR_VELOCITIES
_ROTATIONS = Role.ROOT_ROTATION, Role.BODY_ROTATIONS
_SKELETON = Role.SKELETON_POSITIONS, Role.SKELETON_ROTATIONS


def in_world(role: Role | None, kind: str | None) -> bool | None:
    """Whether all of a field is in the world's frame, or none of it. None for anything else."""
    if kind == WORLD_RATES or role in (*_VECTORS, *_ROTATIONS):
        return role is not Role.SMPL_TRANSLATION or None
    local = Role.JOINTS, Role.JOINT_VELOCITIES, Role.SMPL_PARTS, Role.BODY_FRAME
    return False if kind in (PLAIN, ANGLES) or role in local else None


def with_up(clips: Clips, up: str) -> Clips:
    if up == clips.up:
        return clips
    if "x" in (up, clips.up):
        raise ValueError(f"with_up turns between y and z, but up is {up!r} and the library's is {clips.up!r}")
    sign = 1 if up == "z" else -1
    fields = {name: _turned(clips, name, values, sign) for name, values in clips.fields.items()}
    return without_false_wraps(replace(clips, fields=fields, up=up))


def _turned(clips: Clips, name: str, values: Tensor, sign: int) -> Tensor:
    kind, role = clips.kinds.get(name), role_in(name, values)
    is_rotation = kind in (*ORDERS, QUATERNIONS, ROTATION_VECTORS)
    is_vector = values.ndim > 1 and values.shape[-1] == 3 and values.dtype.is_signed and kind != ANGLES
    if role is Role.SMPL_TRANSLATION:
        raise ValueError(
            f"with_up cannot turn {name!r}: SMPL turns about the pelvis, whose place only its body model "
            "knows; with map, replace it by the pelvis's position, as root_pos"
        )
    if kind == QPOS and role is Role.JOINTS:
        parts = _vectors(values[:, :3], sign), _rotations(name, values[:, 3:7], "wxyz", sign), values[:, 7:]
        return torch.cat(parts, 1)
    if is_qvel(name, clips.fields, clips.metadata):
        return torch.cat(
            [_vectors(values[:, :3], sign), values[:, 3:]], 1
        )  # Its spin is in the root's frame.
    if role is Role.SMPL_POSE and kind == ROTATION_VECTORS:
        flat = values.flatten(1)
        return torch.cat([_rotations(name, flat[:, :3], kind, sign), flat[:, 3:]], 1).view(values.shape)
    root = root_joint(clips.metadata)
    if role in _SKELETON and values.ndim == 3 and root is not None and (is_rotation or is_vector):
        turned = values.clone()
        part = values[:, root]
        turned[:, root] = _rotations(name, part, kind, sign) if is_rotation else _vectors(part, sign)
        return turned
    world = in_world(role, kind)
    if world and is_rotation:
        return _rotations(name, values, kind, sign)
    if world and is_vector and role not in _ROTATIONS:
        return _vectors(values, sign)
    may_turn = is_rotation or (is_vector and values.is_floating_point()) or kind in (QPOS, MARKERS)
    if (
        kind == PLAIN
        or (world is False and kind != QPOS)
        or not (may_turn or world or role is Role.SMPL_POSE)
    ):
        return values
    advice = "rotation_vectors, angles or plain" if kind == WRAPS or role in _ROTATIONS else "plain"
    raise ValueError(
        f"with_up cannot tell whether {name!r} is in the world's frame, or how to turn it. With map, drop it "
        f"or give it a name such as {name}_{'quat' if is_rotation else 'pos'}_w; or load it with {advice}"
    )


def _vectors(values: Tensor, sign: int) -> Tensor:
    x, y, z = values.unbind(-1)
    return torch.stack([x, -sign * z, sign * y], -1)


def _rotations(name: str, values: Tensor, kind: str | None, sign: int) -> Tensor:
    if kind == QUATERNIONS:
        raise unknown_order(name)
    wide = values.to(compute_dtype(values.dtype))
    quarter = wide.new_tensor([1, sign, 0, 0]) * math.sqrt(0.5)
    if kind == ROTATION_VECTORS:
        turned = rotations.multiply(quarter, rotations.from_rotation_vector(wide.unflatten(-1, (-1, 3))))
        return rotations.to_rotation_vector(turned).flatten(-2).to(values.dtype)
    turned = rotations.multiply(quarter, rotations.to_wxyz(wide, str(kind)))
    return rotations.from_wxyz(turned, str(kind)).to(values.dtype)
