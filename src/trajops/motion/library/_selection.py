"""Chooses clips by name, number, slice or mask."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from trajops._runtime.checks import describe
from trajops.motion._clips import Clips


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
    return replace(
        clips,
        fields={
            name: torch.cat([values[rows[i] : rows[i + 1]] for i in chosen])
            for name, values in clips.fields.items()
        },
        lengths=[clips.lengths[i] for i in chosen],
        names=[clips.names[i] for i in chosen],
        clip_metadata=[clips.clip_metadata[i] for i in chosen],
    )
