"""Clips with new fields: a function's, velocities, and the poses of a skeleton's bodies."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_choice, describe
from trajops.motion._clips import MARKERS, QPOS, Clips
from trajops.motion.library._arguments import checked_kinds, join_clips, stated_kinds
from trajops.motion.library._op import velocity_op
from trajops.motion.library._skeleton import body_poses
from trajops.motion.library._torch import PLAIN, Velocity


def mapped(
    clips: Clips,
    each: Iterable[Mapping[str, Tensor]],
    function: Callable[[dict[str, Tensor]], Mapping[str, TensorLike]],
    quaternions: Mapping[str, str] | None,
) -> Clips:
    if not callable(function):
        raise TypeError(f"function must take a clip and return one, got {describe(function)}")
    results = [function({name: values.clone() for name, values in clip.items()}) for clip in each]
    fields, lengths = join_clips(results, [f"function(library[{name!r}])" for name in clips.names])
    kinds = {name: kind for name, kind in clips.kinds.items() if name in fields}
    kinds |= stated_kinds(fields, quaternions, known=clips.fields)
    kinds = checked_kinds(kinds, fields, lengths, clips.metadata)
    return replace(clips, fields=fields, lengths=lengths, kinds=kinds)


def with_velocities(clips: Clips, first: Tensor, last: Tensor, sources: Mapping[str, str]) -> Clips:
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
        raise TypeError(f"fields must be a dict from new names to fields, got {describe(sources)}")
    for name, source in sources.items():
        if clips.kinds.get(check_choice(f"fields[{name!r}]", source, clips.fields)) == QPOS:
            raise ValueError(
                f"{source!r} is MuJoCo's qpos, whose root quaternion has no velocity number by number: "
                "split it with map first"
            )
    fields, kinds = dict(clips.fields), {n: kind for n, kind in clips.kinds.items() if n not in sources}
    for name, source in sources.items():
        values, kind = clips.fields[source], clips.kinds.get(source, PLAIN)
        values = values if values.is_floating_point() else values.to(torch.float32)
        fields[name] = velocity_op(Velocity(values, first, last, clips.fps, kind))
        if kind == MARKERS:  # Their gaps stay.
            kinds[name] = MARKERS
    return replace(clips, fields=fields, kinds=kinds)


def with_bodies(clips: Clips) -> Clips:
    positions, quaternions = body_poses(clips)
    fields = clips.fields | {"body_pos_w": positions, "body_quat_w": quaternions}
    kinds = {name: kind for name, kind in clips.kinds.items() if name != "body_pos_w"}
    names = {"body_names": clips.metadata["joint_names"]} if "joint_names" in clips.metadata else {}
    return replace(
        clips, fields=fields, kinds=kinds | {"body_quat_w": "wxyz"}, metadata=clips.metadata | names
    )
