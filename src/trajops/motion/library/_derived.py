"""Clips with new fields: a function's, velocities, and the poses of a skeleton's bodies."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_choice, describe
from trajops._runtime.dtypes import wide_dtype
from trajops.motion._clips import (
    MARKERS,
    PLAIN,
    QPOS,
    QUATERNIONS,
    WORLD_RATES,
    Clips,
    check_blendable,
    unknown_order,
)
from trajops.motion.library._arguments import checked_kinds, join_clips, stated_kinds
from trajops.motion.library._axes import without_stale_names
from trajops.motion.library._lookup import CODES, codes_of
from trajops.motion.library._op import velocity_op
from trajops.motion.library._skeleton import body_poses
from trajops.motion.library._torch import Velocity
from trajops.motion.library._up import in_world


def mapped(
    clips: Clips,
    each: Iterable[Mapping[str, Tensor]],
    function: Callable[[dict[str, Tensor]], Mapping[str, TensorLike]],
    quaternions: Mapping[str, str] | None,
    rotation_vectors: Iterable[str],
    angles: Iterable[str],
    plain: Iterable[str],
) -> Clips:
    if not callable(function):
        raise TypeError(f"function must take a clip and return one, got {describe(function)}")
    results = [function({name: values.clone() for name, values in clip.items()}) for clip in each]
    fields, lengths = join_clips(results, [f"function(library[{name!r}])" for name in clips.names])
    kinds = {name: kind for name, kind in clips.kinds.items() if name in fields}
    kinds |= stated_kinds(fields, quaternions, rotation_vectors, angles, plain, known=clips.fields)
    kinds = checked_kinds(kinds, fields, lengths, clips.metadata)
    cycles = tuple(clip for clip in clips.cycles if lengths[clip] == clips.lengths[clip])
    return without_stale_names(
        clips, replace(clips, fields=fields, lengths=lengths, kinds=kinds, cycles=cycles)
    )


def with_velocities(clips: Clips, first: Tensor, last: Tensor, sources: Mapping[str, str]) -> Clips:
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
        raise TypeError(f"fields must be a dict from new names to fields, got {describe(sources)}")
    for name, source in sources.items():
        if clips.kinds.get(check_choice(f"fields[{name!r}]", source, clips.fields)) == QPOS:
            raise ValueError(
                f"{source!r} is MuJoCo's qpos, whose root quaternion has no velocity number by number: "
                "split it with map first"
            )
        if clips.kinds.get(source) == QUATERNIONS:
            raise unknown_order(source)
    check_blendable(sources.values(), clips.kinds)
    fields, kinds = dict(clips.fields), {n: kind for n, kind in clips.kinds.items() if n not in sources}
    for name, source in sources.items():
        values, kind = clips.fields[source], CODES[codes_of([source], clips.kinds)[0]]
        dtype = values.dtype if values.is_floating_point() else torch.float32
        if not values.is_floating_point():  # Large integers lose their last digits as floats.
            values = (values.long() - values[:1].long()).to(wide_dtype(values.device))
        fields[name] = velocity_op(Velocity(values, first, last, clips.fps, kind)).to(dtype)
        world = in_world(source, clips.kinds.get(source))
        if kind == MARKERS:  # Their gaps stay.
            kinds[name] = MARKERS
        elif world is not None:
            kinds[name] = WORLD_RATES if world else PLAIN
    return replace(clips, fields=fields, kinds=kinds)


def with_bodies(clips: Clips) -> Clips:
    positions, quaternions = body_poses(clips)
    fields = clips.fields | {"body_pos_w": positions, "body_quat_w": quaternions}
    kinds = {name: kind for name, kind in clips.kinds.items() if name != "body_pos_w"}
    names = {"body_names": clips.metadata["joint_names"]} if "joint_names" in clips.metadata else {}
    return replace(
        clips, fields=fields, kinds=kinds | {"body_quat_w": "wxyz"}, metadata=clips.metadata | names
    )
