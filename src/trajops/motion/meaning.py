"""What motion data means: each field's role and kind, and the rate, units and axes that a file states.

The readers, the loops, the edits and the MuJoCo adapter know names only from the table here.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajops.motion.clips import MARKERS, NEARLY_UNIT, ORDERS, PLAIN, QPOS, QUATERNIONS, UNIT_TOLERANCE, WRAPS

_ROOT = "root|base|pelvis"
_ORDER = "(_wxyz|_xyzw)?"


class Role(Enum):
    """What a name says, with its pattern. A name has the first role that it fits, in any case."""

    # Fields in the world's frame.
    ROOT_POSITION = rf"({_ROOT})_(pos|positions?|trans|translation)(_w|_world)?|root_trans_offset"
    ROOT_STATE = rf"({_ROOT})_(pose|states?)(_w|_world)?"  # A position, a quaternion and perhaps velocities.
    SMPL_TRANSLATION = "trans|transl|trans_orig"  # It lacks the pelvis's offset.
    BODY_POSITIONS = "body_pos_w|body_positions|rigid_body_pos|global_translation|smpl_joints"
    MARKER_POSITIONS = "markers|markers_obs|markers_sim|marker_data"
    OTHER_POSITIONS = r"\w+_pos(itions?)?_(w|world)"  # They may or may not travel with the root.
    ROOT_ROTATION = rf"({_ROOT})_(quat|quaternion|rot|rotation|ori|orientation)(_w|_world)?{_ORDER}"
    SMPL_POSE = "poses|pose_aa|root_orient|global_orient"  # The first rotation is the root's.
    BODY_ROTATIONS = rf"(\w+_(quat|rot|ori)_(w|world)|body_rotations|rigid_body_rot|global_rotation){_ORDER}"
    ANGULAR_VELOCITIES = (
        r"\w*ang_vel_(w|world)|body_angular_velocities|rigid_body_ang_vel|global_(root_)?angular_velocity"
    )
    LINEAR_VELOCITIES = r"\w*vel_(w|world)|body_linear_velocities|rigid_body_vel|global_(root_)?velocity"
    # A skeleton's joints, each in its parent's frame. The root's parent is the world.
    SKELETON_POSITIONS = "local_pos"
    SKELETON_ROTATIONS = "local_quat_wxyz|local_rot_xyzw"
    # Fields that do not depend on the world's frame, but for the root's part of a qpos or qvel.
    JOINTS = "joint_pos|qpos|dof_pos|dof|(joint|dof)_(positions|angles)"
    JOINT_VELOCITIES = "joint_vel|qvel|dof_vels?|(joint|dof)_velocities"
    SMPL_PARTS = "pose_(body|hand|jaw|eye)|(body|left_hand|right_hand|hand|jaw|leye|reye)_pose"
    BODY_FRAME = r"local_body_pos|\w+_(pos|quat|vel)_b"
    OTHER_RATES = r"\w*(vel|speed|acc|force|torque)\w*"  # In a frame that the name does not give.

    # Metadata.
    JOINT_NAMES = "joint_names|dof_names"
    COLUMN_NAMES = "joint_columns"  # The joints in a csv's header.
    BODY_NAMES = "body_names|link_body_list|link_names"
    PARENTS = "parents|parent_ids|parent_indices"
    RATE = "fps|frame_?rate|mocap_frame_?rate"
    FREQUENCY = "frequency"  # This and the next state a rate only as one number.
    PERIOD = "dt|frame_?time"
    CLOCK = r"([a-z]+[_ ])?time(.?(stamps?|step)|s)?(.?([mnu]?s|sec|seconds))?"
    UP = "up|up_?axis"
    ORDER = "quat(ernion)?s?_(order|format|convention)"
    UNITS = "((length|pos|position|angle|joint|dof)_)?units?"


WORLD_POSITIONS = (
    *(Role.ROOT_POSITION, Role.SMPL_TRANSLATION, Role.BODY_POSITIONS),
    *(Role.MARKER_POSITIONS, Role.OTHER_POSITIONS),
)
VELOCITIES = Role.LINEAR_VELOCITIES, Role.ANGULAR_VELOCITIES, Role.JOINT_VELOCITIES, Role.OTHER_RATES
SMPL_ROTATIONS = Role.SMPL_POSE, Role.SMPL_PARTS

# These are per frame, so one of another length is damaged and not metadata.
PER_FRAME = re.compile(r"(joint|dof|body|root|local|global)_(\w+_)?(pos|vel|quat|rot)(_w|_wxyz|_xyzw)?")
# These describe the body, even if it has as many joints as the clip has frames.
CONSTANT = re.compile(r"parents|parent_(ids|indices)|kintree_table|\w*(offsets|limits)|betas|markers_latent")
# Metadata that says what a field's columns mean, and so must be the same for all clips.
LAYOUT = re.compile(
    r"(?i)(?!marker)\w*(names|_list|order|units?|axis|format|convention|joints|dofs|bodies|links|bones)"
    r"|(joint|dof|body|link|bone|parent)s?_?(name|ids?|idx|index|indexes|indices)|parents|kintree_table"
)
# Names of arrays with an entry for each body, or for each joint.
PER_BODY = re.compile(r"(?i)(\w+_)?(body|bodies|links?)_(?!pose)\w+")
PER_JOINT = re.compile(r"(?i)(\w+_)?(joint|dof)(_\w+)?|qpos|qvel|local_(pos|quat_wxyz|rot_xyzw)")
OF_THE_ROOT = re.compile(rf"(?i)({_ROOT})_.*")
_ANGLE, _LENGTH = re.compile(r"(?i)ang|rot|euler|yaw|pitch|roll"), re.compile(r"(?i)lin_vel|height|pos(?!e)")
_QUATERNION = re.compile(r"(?i)quat|rot(?!or)|_(wxyz|xyzw)$")

METRES = {"m": 1.0, "mm": 1e-3, "cm": 1e-2, "in": 0.0254, "ft": 0.3048}
SECONDS = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
UNIT_WORDS = {
    **{"mm": "mm|millimet(?:er|re)s?", "cm": "cm|centimet(?:er|re)s?", "m": "m|met(?:er|re)s?"},
    **{"in": "inch(?:es)?", "ft": "ft", "deg": "deg(?:ree)?s?|°", "rad": "rad(?:ian)?s?"},
}
# The usual rates whose frame time has no end of decimals.
_ROUNDED_RATES = 12, 15, 24, 30, 48, 60, 72, 75, 90, 120, 144, 150, 180, 240, 300, 360, 480
_PROBED_FRAMES, _CHECKED_AT_ONCE = 256, 1 << 17
_HALF_TURN, _JUMP, _SMOOTH = math.pi + 0.02, math.tau - 1, 0.5  # The first allows for rounding.
_UPRIGHT = 1.75


@lru_cache(maxsize=4096)  # Each file of a data set has the same names.
def role_of(name: str) -> Role | None:
    return next((role for role in Role if re.fullmatch(role.value, name[:200], re.IGNORECASE)), None)


def role_in(name: str, values: Tensor) -> Role | None:
    """`role_of`, but joints with three numbers each may be points in any frame."""
    role = role_of(name)
    return None if role in (Role.JOINTS, Role.JOINT_VELOCITIES) and values.ndim > 2 else role


def named(names: Iterable[str], *roles: Role) -> list[str]:
    """The names that have one of these roles, in the order of the roles."""
    return sorted((x for x in names if role_of(x) in roles), key=lambda name: roles.index(role_of(name)))


def names_in(metadata: Mapping[str, Any], *roles: Role) -> list[str] | None:
    """The first list of names that the metadata has under one of these roles."""
    found = (metadata[key] for key in named(metadata, *roles))
    return next(([x] if isinstance(x, str) else x for x in found if not isinstance(x, Tensor)), None)


def order_of(name: str, given: str | None) -> str | None:
    """The order that a quaternion field's name states, else `given`, else that of a known format."""
    stated = next((order for order in ORDERS if name.lower().endswith(f"_{order}")), None)
    return stated or given or ("wxyz" if name == "body_quat_w" else None)


def is_named_quaternion(name: str, values: Tensor) -> bool:
    """Whether its name states an order, or suggests one and a good part of it has unit length."""
    if values.ndim < 2 or values.shape[-1] != 4 or not _QUATERNION.search(name):
        return False
    if values.is_meta or not values.numel() or order_of(name, None):
        return True
    return bool((_length_error(_probe(values)) <= NEARLY_UNIT).float().mean() >= 0.25)


def holds_smpl_vectors(name: str, values: Tensor) -> bool:
    """Some tools keep matrices, or their first two columns, under SMPL's names."""
    if role_of(name) not in SMPL_ROTATIONS or not values.is_floating_point() or values.ndim < 2:
        return False
    if values.ndim > 2 and values.shape[-2:] == (3, 3):
        return not torch.allclose(values[0] @ values[0].mT, values.new_ones(3).diag(), atol=1e-3)
    return values.shape[-1] % 3 == 0 if values.ndim == 2 else values.shape[-1] == 3


def with_evident_kinds(
    kinds: Mapping[str, str], fields: Mapping[str, Tensor], lengths: list[int], metadata: Mapping[str, Any]
) -> dict[str, str]:
    """`kinds`, with those that the values show: qpos, quaternions, markers, and numbers that wrap."""
    found = {name: kind for name, kind in kinds.items() if kind not in (QPOS, WRAPS)}
    for name, values in fields.items():
        if found.get(name) == PLAIN or not values.is_floating_point() or values.is_meta or not values.numel():
            continue
        values = values.detach()
        may_be_qpos = name not in found or role_of(name) is Role.JOINTS
        if may_be_qpos and is_qpos(name, values, metadata, kinds.get(name) == QPOS):
            if found.setdefault(name, QPOS) != QPOS:
                raise ValueError(
                    f"{name!r} is MuJoCo's qpos, so not all {found[name]}: split it with map first"
                )
        elif name in found:
            continue
        elif "marker" in name.lower():
            found[name] = MARKERS
        elif _holds_quaternions(name, values):
            found[name] = QUATERNIONS
        elif wraps(values, lengths):
            found[name] = WRAPS
    return found


def is_qpos(name: str, values: Tensor, metadata: Mapping[str, Any], was: bool = False) -> bool:
    """Whether each frame is a position, a quaternion and perhaps more."""
    if values.ndim != 2 or values.shape[1] < 7:
        return False
    quaternions, joints = _probe(values)[:, 3:7], names_in(metadata, Role.JOINT_NAMES)
    errors = _length_error(quaternions)
    # The median, so that a damaged frame is reported, and does not make the field plain.
    if joints is not None and role_of(name) is Role.JOINTS and values.shape[1] == 7 + len(joints):
        return bool(errors.median() <= NEARLY_UNIT)
    # Without the joints' names to count, four joint angles must not pass for a quaternion.
    if was or name == "qpos" or role_of(name) is Role.ROOT_STATE:
        return bool(errors.median() <= 0.005)
    if (
        values.shape[1] % 4 == 0
        and _length_error(_probe(values).unflatten(1, (-1, 4))).max() <= UNIT_TOLERANCE
    ):
        return False  # It is all quaternions.
    turns = errors.max() <= 0.01 and (quaternions - quaternions[0]).abs().max() > 0.05
    return bool(turns) and not _are_flags(quaternions)


def is_qvel(name: str, fields: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> bool:
    """Whether the joints' velocities follow the root's six, as in MuJoCo."""
    if role_in(name, values := fields[name]) is not Role.JOINT_VELOCITIES or values.ndim != 2:
        return False
    widths = [fields[x].shape[1] - 1 for x in named(fields, Role.JOINTS) if is_qpos(x, fields[x], metadata)]
    joints = names_in(metadata, Role.JOINT_NAMES)
    return values.shape[1] in widths or (joints is not None and values.shape[1] == 6 + len(joints))


def _holds_quaternions(name: str, values: Tensor) -> bool:
    if values.ndim < 2 or values.shape[-1] != 4:
        return False
    if values.ndim == 2 and role_of(name) in (Role.JOINTS, Role.JOINT_VELOCITIES):  # A robot of four joints.
        return False
    are_unit = all(_length_error(part).max() <= NEARLY_UNIT for part in (_probe(values), values))
    return are_unit and not _are_flags(values)


def _probe(values: Tensor) -> Tensor:
    return values.detach()[:: -(-len(values) // _PROBED_FRAMES)]


def _length_error(quaternions: Tensor) -> Tensor:
    return (quaternions.float().norm(dim=-1) - 1).abs()


def _are_flags(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def wraps(values: Tensor, lengths: list[int]) -> bool:
    """Whether in some clip a column or a 3-vector stays within π, mostly moves smoothly, and jumps a turn.

    Or whether quaternions that lie among other numbers flip their sign.
    """
    if _has_hidden_flips(values.detach(), lengths):
        return True
    size = 3 if values.ndim > 1 and values.shape[-1] % 3 == 0 else 1
    vectors, frames = (
        values.detach().reshape(len(values), -1, size),
        torch.tensor(lengths, device=values.device),
    )
    row, vector = _long_steps(vectors, frames.cumsum(0)).unbind(1)
    if not len(row):
        return False
    columns = vectors.flatten(1)[..., None]
    column = (vector[:, None] * size + torch.arange(size, device=row.device)).flatten()
    return _any_wraps(vectors, frames, row, vector) or (
        size > 1 and _any_wraps(columns, frames, row.repeat_interleave(size), column)
    )


def _has_hidden_flips(values: Tensor, lengths: list[int]) -> bool:
    last, layouts = values.shape[-1], []
    if values.ndim > 2 and last >= 7:
        layouts.append(values[..., 3:7])
    if values.ndim > 1 and last > 4 and last % 4 == 0:
        layouts.append(values.unflatten(-1, (-1, 4)))
    for quaternions in layouts:
        if _length_error(_probe(quaternions)).max() <= UNIT_TOLERANCE:
            return any(((clip[1:] * clip[:-1]).sum(-1) < 0).any() for clip in quaternions.split(lengths))
    return False


def _long_steps(vectors: Tensor, ends: Tensor) -> Tensor:
    """`[n, 2]`: the rows and vectors whose step to the next row of their clip is long enough for a jump."""
    size, found = vectors.shape[2], [ends.new_empty(0, 2)]
    rows = max(1, _CHECKED_AT_ONCE // max(1, vectors[0].numel()))
    firsts, lasts = range(0, len(vectors) - 1, rows), ends[:-1] - 1
    counts = torch.bincount(lasts // rows, minlength=len(firsts)).tolist()
    for first, last in zip(firsts, lasts.split(counts) if counts else (), strict=False):
        part = vectors[first : first + rows + 1].float()
        squares = (part[1:] - part[:-1]).square_().index_fill_(0, last - first, 0)
        if squares.numel() and squares.max() > _JUMP**2 / size:
            hits = (sum(squares.unbind(2)[1:], squares[..., 0]) > _JUMP**2).nonzero()
            found.append(hits + hits.new_tensor([first, 0]))
    return torch.cat(found)


def _any_wraps(vectors: Tensor, frames: Tensor, row: Tensor, vector: Tensor) -> bool:
    """The rule of `wraps`, for the tracks through these places in `[all frames, vectors, size]`."""
    ends, width, flat = frames.cumsum(0), vectors.shape[1], vectors.flatten(0, 1)
    before, after = (flat.index_select(0, (row + i) * width + vector).float() for i in (0, 1))
    jumps = (_squares(before).maximum(_squares(after)) <= _HALF_TURN**2) & (
        _squares(after - before) > _JUMP**2
    )
    tracks = (torch.searchsorted(ends, row[jumps], right=True) * width + vector[jumps]).unique()
    for some in tracks.split(max(1, _CHECKED_AT_ONCE // int(frames.max()))) if len(tracks) else ():
        # The tracks lie end to end, and running sums count their smooth steps and their large values.
        counts = frames[some // width]
        stops = counts.cumsum(0)
        offsets = ((ends[some // width] - stops) * width + some % width).repeat_interleave(counts)
        track = flat.index_select(
            0, offsets + torch.arange(0, len(offsets) * width, width, device=row.device)
        ).float()
        events = _squares(track.diff(dim=0)) < _SMOOTH**2, _squares(track) > _HALF_TURN**2
        smooth, large = (torch.nn.functional.pad(x.cumsum(0), (1, 0)) for x in events)
        is_smooth = 2 * (smooth[stops - 1] - smooth[stops - counts]) >= counts - 1
        if (is_smooth & (large[stops] == large[stops - counts])).any():
            return True
    return False


def _squares(vectors: Tensor) -> Tensor:
    first, *others = vectors.square().unbind(1)  # A sum over so short an axis is slow.
    return sum(others, first)


def narrowed(values: np.ndarray) -> np.ndarray:
    """Frames of floats in float32, unless that changes a step by over 1% of the largest, as in Unix times."""
    if values.itemsize <= 4:
        return values.astype(np.float32, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):  # What does not fit is reported with its place.
        single = values.astype(np.float32)
        if not values.ndim or len(values) < 2 or not values.size:
            return single
        # For most fields one step decides: rounding changes no value by more than 2^-24 of their norm.
        step = values[len(values) // 2] - values[len(values) // 2 - 1]
        if np.vdot(single, single) * 2.0**-46 < 1e-4 * np.vdot(step, step) / step.size:
            return single
        error, step = (np.abs(np.diff(x, axis=0)).max() for x in (values - single, values))
        return values.astype(np.float64, copy=False) if 0.01 * step < error < math.inf else single


def unit_in(text: str) -> str | None:
    """The key of `UNIT_WORDS` that a word such as "Millimetres" stands for."""
    return next(
        (unit for unit, words in UNIT_WORDS.items() if re.fullmatch(words, text.strip().lower())), None
    )


def in_metres_and_radians(
    fields: Mapping[str, Tensor], metadata: Mapping[str, Any], unit: str
) -> dict[str, Tensor]:
    """Fields whose lengths, or angles, are all in `unit`. Raises for a field that may or may not be one."""
    is_angle, result = unit == "deg", dict(fields)
    lengths = *WORLD_POSITIONS, Role.LINEAR_VELOCITIES, Role.SKELETON_POSITIONS
    angles = Role.JOINTS, Role.JOINT_VELOCITIES, Role.ANGULAR_VELOCITIES, *SMPL_ROTATIONS
    for name, values in fields.items():
        role = role_in(name, values)
        holds_angles = role in angles or (role not in lengths and bool(_ANGLE.search(name)))
        holds_lengths = role in lengths or (role not in angles and bool(_LENGTH.search(name)))
        if role is Role.JOINTS and is_qpos(name, values, metadata):
            columns = slice(7, None) if is_angle else slice(3)
        elif is_qvel(name, fields, metadata):
            columns = slice(3, None) if is_angle else slice(3)
        elif role is Role.CLOCK or _holds_quaternions(name, values) or is_named_quaternion(name, values):
            continue
        elif holds_angles == holds_lengths and values.is_floating_point() and not _are_flags(values):
            raise ValueError(f"it states the unit {unit!r}, but not whether {name!r} is in it")
        elif holds_angles if is_angle else holds_lengths:
            columns = slice(None)
        else:
            continue
        scaled = values.to(torch.float64, copy=True)
        scaled[..., columns] *= math.pi / 180 if is_angle else METRES[unit]
        result[name] = scaled if values.dtype == torch.float64 else scaled.float()
    return result


def whole_rate(fps: float) -> float:
    """A rate within 0.01% of an integer is that integer."""
    return float(round(fps)) if abs(fps - round(fps)) <= 1e-4 * round(fps) else fps


def rate_of_period(seconds: float) -> float:
    """A frame time that is a usual one, rounded or cut off, stands for it: 0.01667 and 0.01666 mean 60."""
    last_digit = 10.0 ** int(Decimal(repr(seconds)).as_tuple().exponent)
    near = (rate for rate in _ROUNDED_RATES if abs(1 / rate - seconds) < min(last_digit, 0.005 * seconds))
    return float(next(near, whole_rate(1 / seconds)))


def rate_of_clock(times: np.ndarray, unit: str | None) -> float | None:
    """The rate of evenly spaced times, which may be rounded. None if they are not, or may count frames."""
    if len(times) < 2 or not np.isfinite(times).all():
        return None
    times = (times - times[0]) * SECONDS.get(unit or "", 1.0)
    step = float(times[-1]) / (len(times) - 1)
    rounding = float(np.abs(times - step * np.arange(len(times))).max())
    is_even = rounding <= 0.25 * step and np.diff(times).max() < 1.6 * np.diff(times).min()
    if not (is_even and 1e-9 < step < (math.inf if unit else 1)):
        return None
    whole = max(round(1 / step), 1)
    if abs(times[-1] - (len(times) - 1) / whole) <= 2 * rounding:
        return float(whole)
    return rate_of_period(float(f"{step:.12g}"))


def clock_unit(name: str) -> str | None:
    """The unit in a name such as "time (ms)" or "timestamp_ns"."""
    found = re.search(r"(?i)(?:[\W_]|time)([mnuμ]?s|sec|seconds)\W*$", name)
    return found[1].lower().replace("μ", "u") if found and name.strip().lower() != "times" else None


def axis_in(text: str) -> str | None:
    """The axis in "y", "+Y" or "y-up"."""
    found = re.fullmatch(r"\+?([xyz])(.?up|.?axis)?", text.strip().lower())
    return found[1] if found else None


def order_in(text: str) -> str | None:
    """The order in "xyzw", "(w, x, y, z)" or "scalar last"."""
    letters = re.sub(r"[\W_]", "", text.lower())
    found = [
        x for x, place in zip(ORDERS, ("first", "last"), strict=True) if x in letters or place in letters
    ]
    return found[0] if len(found) == 1 else None


def up_of_skeleton(points: np.ndarray) -> str:
    """From its posed joints `[frames, J, 3]`: the rest pose of some data sets lies on its side."""
    _, along_y, along_z = np.median(np.ptp(points, axis=1), axis=0)
    return "z" if along_z > _UPRIGHT * along_y else "y"


def match_joints(columns: list[str], joints: Collection[str]) -> list[str | None]:
    """The joint that each column of a header names, where all may carry the same prefix and suffix."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_](deg|rad|mm?)\W*$|joint|dof|[\W_]", "", name[:200].lower())

    by_plain = {plain(name.rpartition("/")[2]): name for name in joints}
    if len(by_plain) < len(joints):  # Only the whole names tell them apart.
        return [name if name in joints else None for name in columns]
    matches: dict[tuple[str, str], dict[int, str]] = {("", ""): {}}
    for index, column in enumerate(map(plain, columns)):
        for short, joint in by_plain.items():
            before, found, after = column.partition(short) if short else (column, "", "")
            if found:
                matches.setdefault((before, after), {})[index] = joint
    best = max(matches.values(), key=len)
    best = best if len(best) > 1 or len(joints) == 1 else matches["", ""]  # One may be a coincidence.
    return [best.get(index) for index in range(len(columns))]
