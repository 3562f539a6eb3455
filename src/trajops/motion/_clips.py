"""What makes clips valid, wherever they come from."""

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
        if name in found or not values.is_floating_point() or values.is_meta:
            continue
        if "marker" in name.lower():
            found[name] = MARKERS
        elif (
            name in ("joint_pos", "qpos")
            and isinstance(joints, list)
            and values.shape[1:] == (7 + len(joints),)
            and (values[:, 3:7].detach().norm(dim=1) - 1).abs().max() <= UNIT_TOLERANCE
        ):
            found[name] = QPOS
    return found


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
    """Refuse a value that is not finite, or a quaternion far from unit length. `place_of` names a row."""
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
            if kinds.get(name) in ORDERS and ((length := part.norm(dim=-1)) - 1).abs().max() > UNIT_TOLERANCE:
                row, *rest = ((length - 1).abs() > UNIT_TOLERANCE).nonzero()[0].tolist()
                raise ValueError(
                    f"{place_of(first + row)}: the quaternion {name}{rest or ''} has length "
                    f"{float(length[row, *rest]):.3g}, and must have length 1"
                )


def locate(row: int, lengths: list[int]) -> tuple[int, int]:
    """The clip that holds a row, and the row's frame in it."""
    clip = 0
    while row >= lengths[clip]:
        row -= lengths[clip]
        clip += 1
    return clip, row
