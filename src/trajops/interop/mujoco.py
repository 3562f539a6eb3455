"""A robot's body poses, from MuJoCo's forward kinematics."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajops import MotionLibrary
from trajops._runtime.checks import describe
from trajops._runtime.memory import as_array
from trajops._runtime.optional import require

mujoco = require("mujoco", "mujoco", __name__)

__all__ = ["to_tracking", "with_bodies"]

# The names that the formats of `MotionLibrary.load` give to the parts of qpos.
_POSITIONS = ("root_pos", "root_trans_offset", "root_trans")
_QUATERNIONS = ("root_quat", "root_quat_wxyz", "root_quat_xyzw", "root_rot", "root_rot_wxyz", "root_rot_xyzw")
_JOINTS = ("joint_pos", "qpos", "dof_pos", "dof")
_JOINT_NAMES = ("joint_names", "dof_names")
_BODY_VELOCITIES = {"body_lin_vel_w": "body_pos_w", "body_ang_vel_w": "body_quat_w"}


def with_bodies(library: MotionLibrary, model: Any) -> MotionLibrary:
    """The library with `body_pos_w`, `body_quat_w` (wxyz) and the metadata `body_names`, the world left out.

    The clips hold `root_pos`, a root quaternion and `joint_pos` or `dof_pos`, or else a whole qpos. Joints
    are matched by the metadata `joint_names` or a csv's header, and else must be in the order of `model`, an
    `MjModel`. Body velocities that the library has are found again, so that they fit the new bodies.
    """
    bodies = _bodies(_qpos(library, model), model)
    kept = {name: values for name, values in library.fields.items() if name not in _BODY_VELOCITIES}
    posed = _library_like(library, kept | bodies, dict(library.metadata) | _body_names(model))
    return posed.with_velocities({new: old for new, old in _BODY_VELOCITIES.items() if new in library.fields})


def to_tracking(library: MotionLibrary, model: Any) -> MotionLibrary:
    """The clips that `with_bodies` takes, in the tracking format and in the model's order.

    The fields are `joint_pos`, `joint_vel`, `body_pos_w`, `body_quat_w`, `body_lin_vel_w` and
    `body_ang_vel_w`, and the metadata `joint_names` and `body_names`.
    """
    qpos, joints = _qpos(library, model), _joints(model)
    if wide := [name for name, columns in joints if len(columns) > 1]:
        raise ValueError(
            f"the tracking format has one number a joint, but {wide[0]!r} is a ball or free joint"
        )
    fields = {"joint_pos": qpos[:, model.nq - len(joints) :]} | _bodies(qpos, model)
    metadata = _body_names(model) | ({"joint_names": [name for name, _ in joints]} if joints else {})
    posed = _library_like(library, fields, metadata)
    return posed.with_velocities({"joint_vel": "joint_pos"} | _BODY_VELOCITIES)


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
    name = _find(library, _JOINTS, "the joints")
    joints, root = library.fields[name], list[Tensor]()
    has_root = any(position in library.fields for position in _POSITIONS)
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
            library.fields[_find(library, _POSITIONS, "the root's position", 3)],
            _root_quaternion(library),
        ]
    elif has_root:
        raise ValueError("the clips have a root that moves, but the model's first joint is no free joint")
    if (wanted := model.nq - 7 * _has_free_root(model)) != joints.shape[1]:
        raise ValueError(f"{name!r} has {joints.shape[1]} joint columns, but the model has {wanted}")
    qpos = torch.cat([*root, joints[:, _columns(library, model)]], 1).detach()
    return qpos if qpos.dtype == torch.float64 else qpos.float()


def _find(library: MotionLibrary, names: tuple[str, ...], what: str, width: int | None = None) -> str:
    for name in names:
        shape = library.fields[name].shape if name in library.fields else ()
        if len(shape) == 2 and width in (None, shape[1]):
            return name
    raise ValueError(
        f"the clips need a field {' or '.join(names)} [T, {width or 'J'}] for {what}, "
        f"but have {', '.join(library.fields)}"
    )


def _root_quaternion(library: MotionLibrary) -> Tensor:
    name = _find(library, _QUATERNIONS, "the root's quaternion", 4)
    if name not in library.quaternions:
        raise ValueError(f"the order of {name!r} is unknown: give it in the library's quaternions")
    return library.fields[name].roll(int(library.quaternions[name] == "xyzw"), 1)


def _columns(library: MotionLibrary, model: Any) -> list[int]:
    """Where the clips hold each joint column of the model's qpos."""
    joints = _joints(model)
    own = [name for name, _ in joints]
    key = next((key for key in _JOINT_NAMES if key in library.metadata), "")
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
    """The model's joints in the order of a csv's header, or None if that has other names."""

    def plain(name: str) -> str:
        return re.sub(r"[(\[].*|joint|dof|[\W_]", "", name.lower())

    header: list[str] = next(
        (own["joint_columns"] for own in library.clip_metadata if "joint_columns" in own), []
    )
    by_plain = {plain(name): name for name in joints}
    if len(by_plain) < len(joints) or sorted(map(plain, header)) != sorted(by_plain):
        return None
    return [by_plain[plain(name)] for name in header]


def _bodies(qpos: Tensor, model: Any) -> dict[str, Tensor]:
    data, rows = mujoco.MjData(model), as_array(qpos)
    poses = {"body_pos_w": data.xpos[1:], "body_quat_w": data.xquat[1:]}  # Views, which MuJoCo writes to.
    fields = {name: np.empty((len(rows), *pose.shape), rows.dtype) for name, pose in poses.items()}
    for frame, row in enumerate(rows):
        data.qpos = row
        mujoco.mj_kinematics(model, data)
        for name, pose in poses.items():
            fields[name][frame] = pose
    return {name: torch.from_numpy(values).to(qpos.device) for name, values in fields.items()}


def _library_like(
    library: MotionLibrary, fields: dict[str, Tensor], metadata: dict[str, Any]
) -> MotionLibrary:
    """The same clips with these fields. Those that are the library's own keep their kind."""
    own = {name for name, values in fields.items() if values is library.fields.get(name)}
    wraps = _find(library, _JOINTS, "the joints") in library.angles
    parts = zip(*(values.split(library.lengths.tolist()) for values in fields.values()), strict=True)
    return MotionLibrary(
        [dict(zip(fields, clip, strict=True)) for clip in parts],
        fps=library.fps,
        names=library.names,
        quaternions={name: order for name, order in library.quaternions.items() if name in own}
        | {"body_quat_w": "wxyz"},
        rotation_vectors=[name for name in library.rotation_vectors if name in own],
        angles=[name for name in fields if name in library.angles or (name == "joint_pos" and wraps)],
        up=library.up,
        metadata=metadata,
        clip_metadata=library.clip_metadata,
    )
