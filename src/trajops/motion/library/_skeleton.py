"""Forward kinematics of the skeleton that a BVH or poselib file describes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import describe
from trajops._runtime.dtypes import compute_dtype
from trajops.motion import _rotations as rotations
from trajops.motion._clips import ORDERS, Clips
from trajops.motion.meaning import Role, named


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
