"""Chooses clips by name, number, slice or mask, and joins libraries."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from numbers import Integral
from typing import Any

import torch

from trajops._runtime.checks import describe
from trajops.motion._clips import KINDS, PLAIN, WRAPS, Clips, check_alike
from trajops.motion._metadata import check_same, layout_keys, split
from trajops.motion.library._arguments import without_false_wraps


def find(key: Any, names: list[str]) -> int | list[int]:
    """The number of one clip, or those of several."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, slice):
        chosen = list(range(len(names))[key])
    elif not isinstance(key, list | range):
        return _find_one(key, names)
    elif key and all(isinstance(flag, bool) for flag in key):
        if len(key) != len(names):
            raise IndexError(f"a mask must have {len(names)} flags, one a clip, got {len(key)}")
        chosen = [index for index, flag in enumerate(key) if flag]
    else:
        chosen = [_find_one(item.tolist() if hasattr(item, "tolist") else item, names) for item in key]
    if not chosen:
        raise ValueError(f"a library needs one or more clips, and {describe(key)} chooses none")
    return chosen


def _find_one(key: object, names: list[str]) -> int:
    if isinstance(key, str):
        if (count := names.count(key)) != 1:
            raise KeyError(f"{count} clips are named {key!r}" if count else f"no clip is named {key!r}")
        return names.index(key)
    if not isinstance(key, Integral) or isinstance(key, bool):
        raise TypeError(f"choose clips by a name, a number, a list of those or a slice, got {describe(key)}")
    if not -len(names) <= int(key) < len(names):
        raise IndexError(f"the library has {len(names)} clips, and no clip {key}")
    return int(key) % len(names)


def take(clips: Clips, rows: Sequence[int], chosen: list[int]) -> Clips:
    """A copy of the chosen clips. Clip i lies from `rows[i]` to `rows[i + 1]`."""
    cycles = set(clips.cycles)
    taken = replace(
        clips,
        fields={
            name: torch.cat([values[rows[i] : rows[i + 1]] for i in chosen])
            for name, values in clips.fields.items()
        },
        lengths=[clips.lengths[i] for i in chosen],
        names=[clips.names[i] for i in chosen],
        clip_metadata=[clips.clip_metadata[i] for i in chosen],
        cycles=tuple(place for place, i in enumerate(chosen) if i in cycles),
    )
    return without_false_wraps(taken)


def cat(parts: Sequence[Clips]) -> Clips:
    first, labels = parts[0], [f"libraries[{index}]" for index in range(len(parts))]
    headers = [
        (label, own["joint_columns"])
        for label, part in zip(labels, parts, strict=True)
        for own in part.clip_metadata
        if "joint_columns" in own
    ]
    for label, header in headers:
        check_same("the header's joint", label, header, *headers[0])
    owners: dict[str, str] = {}
    for label, part in zip(labels, parts, strict=True):
        check_alike(part.fields, first.fields, label, labels[0])
        found, expected = _description(part), _description(first)
        for what in sorted(found.keys() | expected.keys()):
            check_same(what, label, found.get(what), labels[0], expected.get(what))
        for name in part.names:
            if owners.setdefault(name, label) != label:
                raise ValueError(
                    f"the clips' names must differ, but {owners[name]} and {label} both have {name!r}; "
                    "give others with map(dict, names=...)"
                )
    kinds = {name: kind for part in parts for name, kind in part.kinds.items()}
    kinds |= {name: kind for part in parts for name, kind in part.kinds.items() if kind == WRAPS}
    metadata, clip_metadata = split([(part.metadata, part.clip_metadata) for part in parts])
    starts = accumulate((len(part.lengths) for part in parts), initial=0)
    return replace(
        first,
        fields={name: torch.cat([part.fields[name] for part in parts]) for name in first.fields},
        lengths=[length for part in parts for length in part.lengths],
        names=[name for part in parts for name in part.names],
        kinds=kinds,
        metadata=metadata,
        clip_metadata=clip_metadata,
        cycles=tuple(
            start + clip for start, part in zip(starts, parts, strict=False) for clip in part.cycles
        ),
    )


def _description(clips: Clips) -> dict[str, Any]:
    """All that libraries must share to be joined."""
    device = str(next(iter(clips.fields.values())).device)
    kinds = {name: kind if (kind := clips.kinds.get(name)) in KINDS else PLAIN for name in clips.fields}
    return (
        {"the rate (fps)": clips.fps, "up": clips.up, "the device": device}
        | {f"the kind of {name!r}": kind for name, kind in kinds.items()}
        | {name: clips.metadata[name] for name in layout_keys(clips.metadata)}
    )
