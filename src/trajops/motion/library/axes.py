"""The axes of joints and of bodies: which fields and metadata have them, and how to keep them in step."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import describe
from trajops.motion.clips import ORDERS, QPOS, QUATERNIONS, ROTATION_VECTORS, Clips
from trajops.motion.library.arguments import without_false_wraps
from trajops.motion.library.op import ColumnsJob, columns_op
from trajops.motion.meaning import CONSTANT, OF_THE_ROOT, PER_BODY, PER_JOINT, Role, named, names_in, role_of

_NAMES = {"joints": (Role.JOINT_NAMES, Role.COLUMN_NAMES), "bodies": (Role.BODY_NAMES,)}
_NO_AXIS = Role.SMPL_TRANSLATION, Role.MARKER_POSITIONS
_OF_ANY_AXIS = None, Role.OTHER_RATES
_END_SITES = "end_parents", "end_offsets"


class _Columns(NamedTuple):
    """How the joints or bodies lie along a field's second axis."""

    before: int  # The columns before the first, which are the root's in a qpos or qvel.
    each: int


def _names(clips: Clips) -> dict[str, list[str]]:
    """The names of the "joints" and of the "bodies", as far as they are known."""
    entries = [clips.metadata, *clips.clip_metadata]
    found = {
        axis: next(filter(None, (names_in(entry, *roles) for entry in entries)), None)
        for axis, roles in _NAMES.items()
    }
    return {axis: names for axis, names in found.items() if names}


def _axis_by_name(name: str) -> str | None:
    return "bodies" if PER_BODY.fullmatch(name) else "joints" if PER_JOINT.fullmatch(name) else None


def _columns(name: str, values: Tensor, kind: str | None, count: int) -> _Columns | None:
    """None if the field has no room for exactly `count`."""
    if values.ndim < 2 or role_of(name) in _NO_AXIS or OF_THE_ROOT.fullmatch(name):
        return None
    layouts = [_Columns(0, 1)]
    if values.ndim == 2:
        if kind in (*ORDERS, QUATERNIONS):
            return None
        if kind in (QPOS, ROTATION_VECTORS):
            layouts = [_Columns(7, 1) if kind == QPOS else _Columns(0, 3)]
        elif role_of(name) is Role.JOINT_VELOCITIES:
            layouts.append(_Columns(6, 1))
        elif values.shape[1] == 3 and _axis_by_name(name) is None and role_of(name) not in _OF_ANY_AXIS:
            return None
    return next((x for x in layouts if values.shape[1] == x.before + x.each * count), None)


def _axes_of(name: str, values: Tensor, kind: str | None, names: Mapping[str, list[str]]) -> list[str]:
    """By the field's name, and else each axis that its size fits."""
    if axis := _axis_by_name(name):
        return [axis] if axis in names else []
    return [axis for axis in names if _columns(name, values, kind, len(names[axis]))]


def _axis_of_entry(key: str, value: Any, names: Mapping[str, list[str]]) -> str | None:
    """The axis that an entry of metadata has an item for each member of."""
    has_items = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
    role = role_of(key)
    if role is Role.PARENTS or key == "offsets":
        axes = list(_NAMES)
    else:
        axes = [axis for axis, roles in _NAMES.items() if role in roles or _axis_by_name(key) == axis]
        if (
            not axes
            and has_items
            and len(value) > 4
            and not CONSTANT.fullmatch(key)
            and key not in _END_SITES
        ):
            axes = list(_NAMES)  # Such as gains. Fewer numbers may be a vector.
    return next((axis for axis in axes if has_items and len(names.get(axis, ())) == len(value) > 0), None)


def select(clips: Clips, wanted: Mapping[str, Iterable[str] | None]) -> Clips:
    names = _names(clips)
    chosen = {axis: _places(axis, given, names) for axis, given in wanted.items() if given is not None}
    fields = dict(clips.fields)
    for name, values in clips.fields.items():
        kind = clips.kinds.get(name)
        axes = _axes_of(name, values, kind, names)
        if not chosen.keys() & axes:
            continue
        may_be_a_vector = values.shape[1:] == (3,) and _axis_by_name(name) is None
        if may_be_a_vector or (len(axes) > 1 and chosen.get("joints") != chosen.get("bodies")):
            raise ValueError(
                f"{name!r} may have an entry for each joint or for each body, or be a vector; "
                "with map, give it a name that begins with joint_, body_ or root_"
            )
        if (columns := _columns(name, values, kind, len(names[axes[0]]))) is None:
            raise ValueError(
                f"a frame of {name!r} has shape {list(values.shape[1:])}, which does not fit the names of "
                f"{len(names[axes[0]])} {axes[0]}"
            )
        starts = (columns.before + columns.each * place for place in chosen[axes[0]])
        index = [*range(columns.before), *(start + i for start in starts for i in range(columns.each))]
        fields[name] = columns_op(ColumnsJob(values, torch.tensor(index, device=values.device)))
    entries = [_select_entries(entry, names, chosen) for entry in (clips.metadata, *clips.clip_metadata)]
    return without_false_wraps(replace(clips, fields=fields, metadata=entries[0], clip_metadata=entries[1:]))


def _places(axis: str, given: Iterable[str], names: Mapping[str, list[str]]) -> list[int]:
    if axis not in names:
        key = "joint_names" if axis == "joints" else "body_names"
        raise ValueError(f"to select {axis}, the library needs the metadata {key}")
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        raise ValueError(f"{axis} must name one or more, got {describe(given)}")
    for name in listed:
        if not isinstance(name, str) or names[axis].count(name) != 1 or listed.count(name) > 1:
            raise ValueError(
                f"{axis} has {describe(name)}, but must name each at most once of {', '.join(names[axis])}"
            )
    return [names[axis].index(name) for name in listed]


def _select_entries(
    entries: Mapping[str, Any], names: Mapping[str, list[str]], chosen: Mapping[str, list[int]]
) -> dict[str, Any]:
    result = dict(entries)
    for key, value in entries.items():
        if (places := chosen.get(_axis_of_entry(key, value, names) or "")) is None:
            continue
        result[key] = value[places] if isinstance(value, Tensor) else [value[place] for place in places]
        if role_of(key) is Role.PARENTS and isinstance(value, Tensor):
            parents = result.pop(key).tolist()
            if all(parent < 0 or parent in places for parent in parents):  # Else the rest is no skeleton.
                result[key] = value.new_tensor([places.index(x) if x >= 0 else x for x in parents])
    if "joints" in chosen and isinstance(owners := entries.get("end_parents"), Tensor):
        matches = owners[:, None] == owners.new_tensor(chosen["joints"])
        kept, result["end_parents"] = matches.nonzero().unbind(1)
        result |= {"end_offsets": entries["end_offsets"][kept]} if "end_offsets" in entries else {}
    elif "joints" in chosen:
        result.pop("end_offsets", None)
    return result


def without_stale_names(old: Clips, new: Clips) -> Clips:
    """`new`, less the metadata of an axis whose length has changed, or that no field has any more."""
    names, stale = _names(old), set()
    for axis, listed in names.items():
        fit = [
            {name: _columns(name, x, clips.kinds.get(name), len(listed)) for name, x in clips.fields.items()}
            for clips in (old, new)
        ]
        had = {name for name, columns in fit[0].items() if columns and _axis_by_name(name) in (axis, None)}
        misfits = (name for name, columns in fit[1].items() if not columns and new.fields[name].ndim > 1)
        owned = had | {name for name in new.fields.keys() - old.fields.keys() if _is_standard(name, axis)}
        if had and (
            owned.intersection(misfits)
            or not any(x and _axis_by_name(name) in (axis, None) for name, x in fit[1].items())
        ):
            stale.add(axis)

    def kept(entries: Mapping[str, Any]) -> dict[str, Any]:
        gone = {key for key, value in entries.items() if _axis_of_entry(key, value, names) in stale}
        gone |= {*_END_SITES} if "joints" in stale else set()
        if not names:  # Parents can do without names.
            gone |= {key for key in named(entries, Role.PARENTS) if _is_outgrown(entries[key], old, new)}
        return {key: value for key, value in entries.items() if key not in gone}

    return replace(new, metadata=kept(new.metadata), clip_metadata=[*map(kept, new.clip_metadata)])


def _is_standard(name: str, axis: str) -> bool:
    return role_of(name) is not None and _axis_by_name(name) == axis


def _is_outgrown(parents: Any, old: Clips, new: Clips) -> bool:
    count = parents.shape[:1] if isinstance(parents, Tensor) else None
    return any(x.shape[1:2] == count != new.fields.get(name, x).shape[1:2] for name, x in old.fields.items())
