"""The file of a saved library: an npz archive with a JSON header and one array for each tensor."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import check_choice, check_float, check_int
from trajops._runtime.memory import as_array
from trajops._runtime.npz import write_npz
from trajops.motion._clips import (
    AXES,
    KINDS,
    PLAIN,
    WORLD_RATES,
    WRAPS,
    Clips,
    check_kinds,
    check_values,
    locate,
)
from trajops.motion.files._paths import PathLike, as_path
from trajops.motion.files._source import Source
from trajops.motion.library._arguments import check_names

HEADER = "trajops_motion_library"
_VERSION = 3


def save_clips(clips: Clips, file: PathLike) -> None:
    def place_of(row: int) -> str:
        clip, frame = locate(row, clips.lengths)
        return f"cannot save {clips.names[clip]!r}, frame {frame}"

    path, arrays = as_path("file", file), dict[str, Any]()
    check_values(clips.fields, clips.kinds, place_of)  # `load` would refuse the file.

    def entry(value: Any) -> dict[str, Any]:
        if not isinstance(value, Tensor):
            return {"text": value}
        name, is_bfloat16 = f"array_{len(arrays)}", value.dtype == torch.bfloat16  # NumPy has no bfloat16.
        arrays[name] = as_array(value.detach().view(torch.int16) if is_bfloat16 else value)
        return {"array": name, "bfloat16": is_bfloat16}

    def entries(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: entry(value) for name, value in values.items()}

    header = {
        "version": _VERSION,
        "fps": clips.fps,
        "names": clips.names,
        "lengths": clips.lengths,
        "up": clips.up,
        "kinds": {name: kind for name, kind in clips.kinds.items() if kind != WRAPS},
        "cycles": clips.cycles,
        "fields": entries(clips.fields),
        "metadata": entries(clips.metadata),
        "clip_metadata": [entries(own) for own in clips.clip_metadata],
    }
    arrays[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    write_npz(path, arrays)


def read_library(file: Path, arrays: dict[str, np.ndarray], skip: Collection[str]) -> Source:
    try:
        header = json.loads(arrays[HEADER].tobytes())
        if header["version"] == 1:
            own: list[dict[str, Any]] = [{} for _ in header["lengths"]]
            header |= {"version": 2, "up": "z", "kinds": header["quaternions"], "clip_metadata": own}
        if header["version"] == 2:
            header |= {"version": 3, "cycles": []}
        if header["version"] == _VERSION:
            return _restore(file, header, arrays, skip)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{file}: the saved library is damaged ({error!r})") from None
    raise ValueError(
        f"{file}: the library has format version {header['version']!r}, and this trajops reads up to "
        f"version {_VERSION}; a newer file needs a newer trajops"
    )


def _restore(
    file: Path, header: dict[str, Any], arrays: dict[str, np.ndarray], skip: Collection[str]
) -> Source:
    def value(entry: dict[str, Any]) -> Any:
        if "text" in entry:
            return entry["text"]
        tensor = torch.from_numpy(arrays[entry["array"]])
        return tensor.view(torch.bfloat16) if entry["bfloat16"] else tensor

    fields, metadata, *clip_metadata = (
        {name: value(entry) for name, entry in part.items() if name not in skip}
        for part in (header["fields"], header["metadata"], *header["clip_metadata"])
    )
    lengths = header["lengths"]
    if not lengths or not all(type(length) is int and length > 0 for length in lengths):
        raise ValueError("a clip's length is not a positive integer")
    if {values.shape[0] for values in fields.values()} != {sum(lengths)}:
        raise ValueError("its fields do not have as many frames as its clips")
    if len(clip_metadata) != len(lengths):
        raise ValueError("it does not have metadata for each clip")
    kinds = {
        name: check_choice(name, kind, (*KINDS, PLAIN, WORLD_RATES))
        for name, kind in header["kinds"].items()
        if name not in skip
    }
    check_kinds(kinds, fields)
    fps, up = check_float("fps", header["fps"], positive=True), check_choice("up", header["up"], AXES)
    names = check_names(header["names"], len(lengths))
    cycles = tuple(
        check_int("a cycle", clip, minimum=0, maximum=len(lengths) - 1) for clip in header["cycles"]
    )
    stated = None if "fps" in skip else fps
    return Source(str(file), fields, lengths, stated, metadata, names, kinds, up, None, clip_metadata, cycles)
