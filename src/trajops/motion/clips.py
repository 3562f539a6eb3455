"""What makes clips valid, wherever they come from."""

from collections.abc import Callable, Iterable, Mapping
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
QUATERNIONS = "quaternions"  # Of unknown order.
KINDS = (*ORDERS, ROTATION_VECTORS, ANGLES, QPOS, MARKERS, QUATERNIONS)
# What a library also knows of its plain fields.
PLAIN = "plain"  # It is plain numbers, whatever it looks like.
WORLD_RATES = "world rates"  # It is the velocity of a field in the world's frame.
WRAPS = "wraps"  # It jumps as angles do, so nothing is read between its frames.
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
    kinds: dict[str, str]  # For the fields that are not simply plain numbers.
    metadata: dict[str, Any]
    clip_metadata: list[dict[str, Any]]
    up: str  # One of AXES.
    # The clips that ended on their first pose until they were resampled.
    cycles: tuple[int, ...] = ()


def unknown_order(name: str) -> ValueError:
    return ValueError(
        f"{name!r} has quaternions of unknown order: pass quaternions={{{name!r}: 'wxyz'}} or 'xyzw' to the "
        "constructor or to map, or quat_order to load; or list it in plain if it holds something else"
    )


def check_blendable(names: Iterable[str], kinds: Mapping[str, str]) -> None:
    """Refuse to interpolate or to difference numbers that wrap."""
    for name in names:
        if kinds.get(name) == WRAPS:
            raise ValueError(
                f"{name!r} jumps between two frames as a rotation does: split off any quaternions with map, "
                f"or say what it holds, with angles=[{name!r}], rotation_vectors=[{name!r}] or "
                f"plain=[{name!r}]"
            )


def check_kinds(kinds: Mapping[str, str], fields: Mapping[str, Tensor]) -> None:
    """Refuse a field whose dtype or shape cannot hold its kind."""
    for name, kind in kinds.items():
        values = fields[name]
        last = values.shape[-1] if values.ndim > 1 else 1
        if kind == PLAIN:
            continue
        if kind in (*ORDERS, QUATERNIONS):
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
    if kind in (*ORDERS, QUATERNIONS, QPOS):
        length = (values[:, 3:7] if kind == QPOS else values).float().norm(dim=-1)
        wrong = (length - 1).abs() > (UNIT_TOLERANCE if kind in ORDERS else NEARLY_UNIT)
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
