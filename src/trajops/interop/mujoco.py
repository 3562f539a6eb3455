"""A robot's body poses, from MuJoCo's forward kinematics."""

import math
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajops import MotionLibrary
from trajops._runtime.checks import check_bool, describe
from trajops._runtime.memory import as_array
from trajops._runtime.optional import require
from trajops.motion.adapters import with_fields
from trajops.motion.meaning import Role, match_joints, named, names_in

mujoco = require("mujoco", "mujoco", __name__)

__all__ = ["to_tracking", "with_bodies"]

_BODY_VELOCITIES = {"body_lin_vel_w": "body_pos_w", "body_ang_vel_w": "body_quat_w"}


def with_bodies(library: MotionLibrary, model: Any) -> MotionLibrary:
    """The library with `body_pos_w`, `body_quat_w` (wxyz) and the metadata `body_names`, the world left out.

    The clips hold `root_pos`, a root quaternion and `joint_pos` or `dof_pos`, or else a whole qpos. Joints
    are matched by the metadata `joint_names` or a csv's header, and else must be in the order of `model`, an
    `MjModel`. Body velocities that the library has are found again, so that they fit the new bodies.

    A header's names may all have one prefix or suffix. A model with a fixed base needs only the joints.
    """
    bodies = _bodies(_qpos(library, model), model)
    del bodies["centres"]
    velocities = {new: old for new, old in _BODY_VELOCITIES.items() if new in library.fields}
    posed = with_fields(library, bodies, drop=velocities, metadata=_body_names(model))
    return posed.with_velocities(velocities)


def to_tracking(
    library: MotionLibrary, model: Any, *, fps: float | None = None, centres_of_mass: bool = False
) -> MotionLibrary:
    """The clips that `with_bodies` takes, in the tracking format and in the model's order.

    The fields are `joint_pos`, `joint_vel`, `body_pos_w`, `body_quat_w`, `body_lin_vel_w` and
    `body_ang_vel_w`, and the metadata `joint_names` and `body_names`. Unlimited hinges that wrap are
    unwrapped.

    Args:
        library, model: as for `with_bodies`.
        fps: a rate to resample the joints to, before the bodies are placed.
        centres_of_mass: take linear velocities at the bodies' centres of mass, and not at their origins.
    """
    qpos, joints = _qpos(library, model), _joints(model)
    if wide := [name for name, columns in joints if len(columns) > 1]:
        raise ValueError(
            f"the tracking format has one number a joint, but {wide[0]!r} is a ball or free joint"
        )
    root = model.nq - len(joints)
    parts = {"root_pos": qpos[:, :3], "root_quat_wxyz": _unit(qpos[:, 3:7])} if root else {}
    parts["joint_pos"] = _unwrapped(library, qpos[:, root:], model)
    posed = with_fields(library, parts, drop=library.fields, clear=True)
    if fps is not None and fps != library.fps:
        posed = posed.resample(fps)
    bodies = _bodies(torch.cat([*posed.fields.values()], 1), model)
    names = _body_names(model) | ({"joint_names": [name for name, _ in joints]} if joints else {})
    posed = with_fields(posed, bodies, drop=parts.keys() - {"joint_pos"}, metadata=names)
    point = {"body_lin_vel_w": "centres"} if check_bool("centres_of_mass", centres_of_mass) else {}
    posed = posed.with_velocities({"joint_vel": "joint_pos"} | _BODY_VELOCITIES | point)
    return with_fields(posed, {}, drop=["centres"])


def _unit(quaternions: Tensor) -> Tensor:
    length = quaternions.norm(dim=1, keepdim=True)
    return torch.where((length - 1).abs() > 1e-6, quaternions / length, quaternions)


def _unwrapped(library: MotionLibrary, joints: Tensor, model: Any) -> Tensor:
    """A hinge that may turn for ever, yet stays within one turn in a clip, takes the shorter way."""
    ids = range(_has_free_root(model), model.njnt)
    stated = _find(library, Role.JOINTS, "joint_pos") in library.angles
    may_wrap = [_is_hinge(model, i) and (stated or not model.jnt_limited[i]) for i in ids]
    if not any(may_wrap):
        return joints
    clips, chosen = [], torch.tensor(may_wrap, device=joints.device)
    for clip in joints.split(library.lengths.tolist()):
        turns = (clip.diff(dim=0, prepend=clip[:1]) / math.tau).round().cumsum(0)
        within_a_turn = stated or clip.amax(0) - clip.amin(0) <= math.tau + 0.02
        clips.append(clip - math.tau * turns * (chosen & within_a_turn))
    return torch.cat(clips)


def _is_hinge(model: Any, joint: int) -> bool:
    return bool(model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_HINGE)


def _has_free_root(model: Any) -> bool:
    return bool(model.njnt) and model.jnt_type[0] == mujoco.mjtJoint.mjJNT_FREE


def _joints(model: Any) -> list[tuple[str, range]]:
    """The name and the columns in qpos of each joint but a floating root."""
    ends = [*model.jnt_qposadr, model.nq]
    return [
        (model.joint(i).name, range(ends[i], ends[i + 1])) for i in range(_has_free_root(model), model.njnt)
    ]


def _body_names(model: Any) -> dict[str, Any]:
    return {"body_names": [model.body(body).name for body in range(1, model.nbody)]}


def _qpos(library: MotionLibrary, model: Any) -> Tensor:
    """`[all frames, model.nq]`."""
    if not isinstance(library, MotionLibrary):
        raise TypeError(f"library must be a MotionLibrary, got {describe(library)}")
    if not isinstance(model, mujoco.MjModel):
        raise TypeError(f"model must be an MjModel, as from MjModel.from_xml_path, got {describe(model)}")
    name = _find(library, Role.JOINTS, "joint_pos")
    joints, root = library.fields[name], list[Tensor]()
    has_root = bool(named(library.fields, Role.ROOT_POSITION))
    if _has_free_root(model) and (
        library.kinds.get(name) == "qpos" or (joints.shape[1] == model.nq and not has_root)
    ):
        root, joints = [joints[:, :7]], joints[:, 7:]
        if (root[0][:, 3:].norm(dim=1) - 1).abs().max() > 0.1:
            raise ValueError(
                f"{name!r} is as wide as qpos, but its columns 3 to 6 are no unit quaternion; "
                "to be resampled as qpos, it needs that name or the metadata joint_names"
            )
    elif _has_free_root(model):
        root = [
            library.fields[_find(library, Role.ROOT_POSITION, "root_pos", 3)],
            _root_quaternion(library),
        ]
    elif has_root:
        raise ValueError("the clips have a root that moves, but the model's first joint is no free joint")
    if (wanted := model.nq - 7 * _has_free_root(model)) != joints.shape[1]:
        raise ValueError(f"{name!r} has {joints.shape[1]} joint columns, but the model has {wanted}")
    if "loop_mode" in library.metadata or any("loop_mode" in own for own in library.clip_metadata):
        _check_no_exponential_maps(model)
    qpos = torch.cat([*root, joints[:, _columns(library, model)]], 1).detach()
    return qpos if qpos.dtype == torch.float64 else qpos.float()


def _check_no_exponential_maps(model: Any) -> None:
    if bodies := [body for body in range(1, model.nbody) if model.body_jntnum[body] == 3]:
        raise ValueError(
            f"MimicKit stores the three hinges of a body such as {model.body(bodies[0]).name!r} as one "
            "exponential map, which is not converted; if the clips hold the hinges' own angles, "
            "pass skip=['loop_mode']"
        )


def _find(library: MotionLibrary, role: Role, usual: str, width: int | None = None) -> str:
    for name in sorted(named(library.fields, role), key=lambda name: name != usual):
        shape = library.fields[name].shape
        if len(shape) == 2 and width in (None, shape[1]):
            return name
    raise ValueError(
        f"the clips need a field {usual} or the like, [T, {width or 'J'}], but have "
        f"{', '.join(library.fields)}"
    )


def _root_quaternion(library: MotionLibrary) -> Tensor:
    name = _find(library, Role.ROOT_ROTATION, "root_quat", 4)
    if name not in library.quaternions:
        raise ValueError(f"the order of {name!r} is unknown: give it in the library's quaternions")
    return library.fields[name].roll(int(library.quaternions[name] == "xyzw"), 1)


def _columns(library: MotionLibrary, model: Any) -> list[int]:
    """Where the clips hold each joint column of the model's qpos."""
    joints = _joints(model)
    own = [name for name, _ in joints]
    key = next(iter(named(library.metadata, Role.JOINT_NAMES)), "")
    stated = library.metadata[key] if key else _in_header(library, own) or own
    stated = [stated] if isinstance(stated, str) else list(stated)
    if stated == own:
        return list(range(sum(len(columns) for _, columns in joints)))
    if len(stated) != len(set(stated)) or len(stated) != len(own) or set(stated) != set(own):
        raise ValueError(
            f"the clips' {key} are not the model's: "
            f"only they have {[x for x in stated if x not in own][:3]}, "
            f"and only it has {[x for x in own if x not in stated][:3]}; "
            f"if the order is the same, pass skip=[{key!r}]"
        )
    owners = [name for name in stated for _ in dict(joints)[name]]
    return sorted(range(len(owners)), key=lambda column: own.index(owners[column]))


def _in_header(library: MotionLibrary, joints: list[str]) -> list[str] | None:
    """The model's joints in the order of a csv's header, or None if that names none of them."""
    header = next(filter(None, (names_in(own, Role.COLUMN_NAMES) for own in library.clip_metadata)), [])
    found = match_joints(header, joints)
    if len(found) == len(joints) and set(found) == set(joints):
        bare = (
            x
            for x, own in zip(library.names, library.clip_metadata, strict=True)
            if "joint_columns" not in own
        )
        if found != joints and (clip := next(bare, None)) is not None:
            raise ValueError(
                f"{clip!r} has no header, and the others' has the joints in another order than the model; "
                "give it one, or convert it apart"
            )
        return [str(name) for name in found]
    # Columns that are merely counted may share a number with a joint.
    counted = len({re.sub(r"\d+", "", name) for name in header}) == 1 and header == sorted(
        header, key=_natural
    )
    if counted or not any(found):
        return None
    odd = [name for i, name in enumerate(header) if found[i] is None or found[i] in found[:i]]
    raise ValueError(
        f"the header names only some of the model's joints: it has {odd[:3]}, and lacks "
        f"{[name for name in joints if name not in found][:3]}; "
        "if the columns are in the model's order, pass header='ignore'"
    )


def _natural(name: str) -> tuple[int, str]:
    return len(name), name


def _bodies(qpos: Tensor, model: Any) -> dict[str, Tensor]:
    data, rows = mujoco.MjData(model), as_array(qpos)
    # Views, which MuJoCo writes to.
    poses = {"body_pos_w": data.xpos[1:], "body_quat_w": data.xquat[1:], "centres": data.xipos[1:]}
    fields = {name: np.empty((len(rows), *pose.shape), rows.dtype) for name, pose in poses.items()}
    for frame, row in enumerate(rows):
        data.qpos = row
        mujoco.mj_kinematics(model, data)
        for name, pose in poses.items():
            fields[name][frame] = pose
    return {name: torch.from_numpy(values).to(qpos.device) for name, values in fields.items()}
