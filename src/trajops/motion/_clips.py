"""What makes clips valid, wherever they come from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import describe

# The kinds of field that are not blended as plain numbers. A quaternion field's kind is its order.
ORDERS = ("wxyz", "xyzw")
ROTATION_VECTORS = "rotation vectors"
ANGLES = "angles"
QPOS = "qpos"  # MuJoCo's: a root position, a wxyz root quaternion, then joints.
MARKERS = "markers"  # Plain numbers, with NaN where a marker was not seen.
KINDS = (*ORDERS, ROTATION_VECTORS, ANGLES, QPOS, MARKERS)
AXES = ("x", "y", "z")
# Quaternions rounded to two decimals pass, and columns that hold something else seldom do.
UNIT_TOLERANCE = 0.02
NEARLY_UNIT = 0.1  # For the formats whose tools blend quaternions linearly.
_LARGEST_ANGLE = 2.0**24  # Past this, float32 cannot tell one radian from the next.
_CHECKED_AT_ONCE = 1 << 22


@dataclass
class Clips:
    """Clips laid end to end."""

    fields: dict[str, Tensor]
    lengths: list[int]
    names: list[str]
    fps: float
    kinds: dict[str, str]  # One of KINDS for each field that is not plain numbers.
    metadata: dict[str, Any]
    clip_metadata: list[dict[str, Any]]
    up: str  # One of AXES.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may have `quaternions` in place of the kinds, and lack what follows the metadata."""
        self.kinds, self.up = state.pop("quaternions", {}), "z"
        self.clip_metadata = [{} for _ in state["lengths"]]
        self.__dict__.update(state)


def is_quaternion(name: str, values: Tensor) -> bool:
    named = "quat" in name.lower() or "rot" in name.lower()
    return named and values.ndim > 1 and values.shape[-1] == 4


def order_of(name: str, quat_order: str | None) -> str | None:
    """The order that a quaternion field's name states, else `quat_order`, else that of a known format."""
    stated = next((order for order in ORDERS if name.lower().endswith(f"_{order}")), None)
    return stated or quat_order or ("wxyz" if name == "body_quat_w" else None)


def with_evident_kinds(
    kinds: Mapping[str, str], fields: Mapping[str, Tensor], metadata: Mapping[str, Any]
) -> dict[str, str]:
    """`kinds`, with those that no argument states: markers by their name, and qpos by its layout."""
    found = {name: kind for name, kind in kinds.items() if kind != QPOS}
    joints = metadata.get("joint_names")
    for name, values in fields.items():
        if not values.is_floating_point() or values.is_meta:
            continue
        has_joints = isinstance(joints, list) and values.shape[1:] == (7 + len(joints),)
        may_be_qpos = kinds.get(name) == QPOS or name == "qpos" or (name == "joint_pos" and has_joints)
        # Without the joints' names to count, four joint angles must not pass for a quaternion.
        if may_be_qpos and _root_quaternion_error(values) <= (NEARLY_UNIT if has_joints else 1e-4):
            if found.setdefault(name, QPOS) != QPOS:
                raise ValueError(
                    f"{name!r} is MuJoCo's qpos, so not all {found[name]}: split it with map first"
                )
        elif "marker" in name.lower():
            found.setdefault(name, MARKERS)
    return found


def _root_quaternion_error(values: Tensor) -> float:
    """The median over the frames, so that a damaged one is reported, and does not make the field plain."""
    if values.ndim != 2 or values.shape[1] < 7:
        return math.inf
    return float((values[:, 3:7].detach().float().norm(dim=1) - 1).abs().median())


def check_kinds(kinds: Mapping[str, str], fields: Mapping[str, Tensor]) -> None:
    """Refuse a field whose dtype or shape cannot hold its kind."""
    for name, kind in kinds.items():
        values = fields[name]
        last = values.shape[-1] if values.ndim > 1 else 1
        if kind in ORDERS:
            fits, wanted = last == 4, "[T, ..., 4] to hold quaternions"
        elif kind == ROTATION_VECTORS:
            fits, wanted = last % 3 == 0, "[T, ..., a multiple of 3] to hold rotation vectors"
        elif kind == QPOS:
            fits, wanted = values.ndim == 2 and last >= 7, "[T, 7 or more] to hold qpos"
        else:
            fits, wanted = True, f"to hold {kind}"
        if not fits or not values.is_floating_point():
            raise ValueError(f"{name!r} must be floats {wanted}, got {describe(values)}")


def check_alike(
    fields: Mapping[str, Tensor], first: Mapping[str, Tensor], label: str, first_label: str
) -> None:
    """Refuse fields that cannot be laid after those of the first clip."""
    if fields.keys() != first.keys():
        raise ValueError(f"{label} has the fields {sorted(fields)}, but {first_label} has {sorted(first)}")
    for name, values in fields.items():
        if values.shape[1:] != first[name].shape[1:]:
            raise ValueError(
                f"{label}: a frame of {name!r} has shape {list(values.shape[1:])}, "
                f"but in {first_label} it has {list(first[name].shape[1:])}"
            )


def check_values(
    fields: Mapping[str, Tensor], kinds: Mapping[str, str], place_of: Callable[[int], str]
) -> None:
    """Refuse a value that is not finite, or is no rotation of its kind. `place_of` names a row."""
    for name, values in fields.items():
        if not values.is_floating_point() or values.is_meta or not values.numel():
            continue
        rows = max(1, _CHECKED_AT_ONCE // values[0].numel())
        for first in range(0, len(values), rows):
            part = values[first : first + rows].detach()
            if kinds.get(name) == MARKERS:
                part = part.masked_fill(part.isnan(), 0)
            if not torch.stack(part.aminmax()).isfinite().all():
                row, *rest = (~part.isfinite()).nonzero()[0].tolist()
                raise ValueError(
                    f"{place_of(first + row)}: {name}{rest or ''} is {float(part[row, *rest])}, "
                    f"and must be a finite {str(values.dtype).removeprefix('torch.')}"
                )
            if fault := _first_fault(name, part, kinds.get(name)):
                raise ValueError(f"{place_of(first + fault[0])}: {fault[1]}")


def _first_fault(name: str, values: Tensor, kind: str | None) -> tuple[int, str] | None:
    """The first row whose finite values are no rotations, and what is wrong with it."""
    if kind in ORDERS or kind == QPOS:
        length = (values[:, 3:7] if kind == QPOS else values).norm(dim=-1)
        wrong = (length - 1).abs() > (NEARLY_UNIT if kind == QPOS else UNIT_TOLERANCE)
        if wrong.any():
            row, *rest = wrong.nonzero()[0].tolist()
            place = f"{name}{'[3:7]' if kind == QPOS else rest or ''}"
            return (
                row,
                f"the quaternion {place} has length {float(length[row, *rest]):.3g}, and must have length 1",
            )
    elif kind == ROTATION_VECTORS and (wrong := values.abs() > _LARGEST_ANGLE).any():
        row, *rest = wrong.nonzero()[0].tolist()
        return (
            row,
            f"{name}{rest} is {float(values[row, *rest]):.3g}, which is too large for a rotation vector",
        )
    return None


def locate(row: int, lengths: list[int]) -> tuple[int, int]:
    """The clip that holds a row, and the row's frame in it."""
    clip = 0
    while row >= lengths[clip]:
        row -= lengths[clip]
        clip += 1
    return clip, row
