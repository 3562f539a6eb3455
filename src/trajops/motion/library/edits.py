"""New clips from old: chosen, joined, mapped, resampled, or with velocities and bodies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_choice, describe
from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops.motion.clips import (
    KINDS,
    MARKERS,
    PLAIN,
    QPOS,
    QUATERNIONS,
    WORLD_RATES,
    WRAPS,
    Clips,
    check_alike,
    check_blendable,
    unknown_order,
)
from trajops.motion.library.arguments import checked_kinds, join_clips, stated_kinds, without_false_wraps
from trajops.motion.library.axes import without_stale_names
from trajops.motion.library.loops import closed_cycles
from trajops.motion.library.op import CODES, LookupJob, VelocityJob, codes_of, lookup_op, velocity_op
from trajops.motion.library.world import body_poses, in_world
from trajops.motion.meaning import role_in
from trajops.motion.metadata import check_same, layout_keys, split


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
        fields[name] = velocity_op(VelocityJob(values, first, last, clips.fps, kind)).to(dtype)
        world = in_world(role_in(source, values), clips.kinds.get(source))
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


# A position this near a frame is that frame: float64 rounding must not cost a clip its last one.
_SAME_FRAME = 1e-9


def resampled_bytes(clips: Clips, rates: list[float], fps: float) -> list[int]:
    """For each clip, the memory that `resample` takes."""
    frame_bytes = 64 + sum(values[0].nbytes for values in clips.fields.values())
    frames = ((length - 1) * fps / rate + 1 for length, rate in zip(clips.lengths, rates, strict=True))
    return [int(min(count, 1e30)) * frame_bytes for count in frames]


def resample(clips: Clips, rates: list[float], fps: float) -> Clips:
    """`rates` has each clip's frame rate."""
    fields, lengths = clips.fields, torch.tensor(clips.lengths, device="cpu")
    device = next(iter(fields.values())).device
    check_fits(f"resampling to {fps:g} fps", sum(resampled_bytes(clips, rates, fps)), device)
    strides = torch.tensor(rates, dtype=torch.float64, device="cpu") / fps
    if not torch.equal(strides, strides.round()):
        check_blendable(fields, clips.kinds)
    intervals = (lengths - 1) / strides
    counts = (intervals + _SAME_FRAME).long() + 1
    is_cut = (intervals - (counts - 1) > _SAME_FRAME).tolist()
    cycles = {*clips.cycles, *(clip for clip in closed_cycles(clips) if is_cut[clip])}
    clip = torch.repeat_interleave(counts)
    position = (torch.arange(len(clip), device="cpu") - (counts.cumsum(0) - counts)[clip]) * strides[clip]
    position = torch.where((position - position.round()).abs() < _SAME_FRAME, position.round(), position)
    job = LookupJob(
        clip=clip.to(device),
        position=position.to(wide_dtype(device)).to(device),
        fps=torch.ones((), dtype=wide_dtype(device), device=device),  # The positions are in frames already.
        first=(lengths.cumsum(0) - lengths).to(device),
        last=(lengths - 1).to(device),
        fields=list(fields.values()),
        kinds=codes_of(fields, clips.kinds),
        points=(0,) * len(fields),
    )
    fields = dict(zip(fields, lookup_op(job), strict=True))
    return replace(clips, fields=fields, lengths=counts.tolist(), fps=fps, cycles=tuple(sorted(cycles)))
