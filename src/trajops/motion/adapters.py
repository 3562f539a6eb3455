"""What the MuJoCo adapter and `trajops convert` need of a library, beyond its public methods."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from inspect import signature
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor

from trajops.motion.clips import PLAIN
from trajops.motion.library.api import MotionLibrary
from trajops.motion.library.arguments import checked_kinds, stated_kinds
from trajops.motion.library.edits import take


def load_by_rate(paths: list[str], fps: float, **options: Any) -> list[tuple[MotionLibrary, list[Path]]]:
    """A library for each rate among the files, with each clip's file. `options` are those of `load`.

    It raises if the clips would be too large at `fps`.
    """
    from trajops.motion.files.load import read_clips, warn_of_left_out

    parameters = signature(MotionLibrary.load).parameters
    defaults = {
        name: parameters[name].default for name in signature(read_clips).parameters if name != "paths"
    }
    loaded = read_clips(paths, **defaults | options)
    loaded.check_size(fps)
    warn_of_left_out(loaded.request)
    rows, groups = [0, *accumulate(loaded.clips.lengths)], dict[float, list[int]]()
    for clip, rate in enumerate(loaded.rates):
        groups.setdefault(rate, []).append(clip)
    return [
        (
            MotionLibrary._of(replace(take(loaded.clips, rows, clips), fps=rate)),
            [loaded.files[clip] for clip in clips],
        )
        for rate, clips in groups.items()
    ]


def with_fields(
    library: MotionLibrary,
    fields: Mapping[str, Tensor],
    *,
    drop: Collection[str] = (),
    metadata: Mapping[str, Any] | None = None,
    clear: bool = False,
) -> MotionLibrary:
    """The same clips with more fields, `[all frames, ...]`, and more metadata.

    `drop` names fields to leave out, and `clear` leaves out the metadata that the clips shared. What was
    stated to be plain stays so.
    """
    clips = library._clips
    shared = ({} if clear else clips.metadata) | dict(metadata or {})
    new = {name: values.contiguous() for name, values in fields.items()}
    plain = [name for name in new if clips.kinds.get(name) == PLAIN]
    kinds = checked_kinds(stated_kinds(new, None, plain=plain), new, clips.lengths, shared)
    kept = {name: values for name, values in clips.fields.items() if name not in drop}
    kinds = {name: kind for name, kind in clips.kinds.items() if name in kept and name not in new} | kinds
    own = [{k: v for k, v in x.items() if not (clear and k == "joint_columns")} for x in clips.clip_metadata]
    return library._of(replace(clips, fields=kept | new, kinds=kinds, metadata=shared, clip_metadata=own))
