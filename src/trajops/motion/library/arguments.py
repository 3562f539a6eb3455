"""Checks a library's arguments: the clips that it is built from, and the places at which it is read."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, as_tensor, check_choice, check_device, describe
from trajops._runtime.values import checked_indices
from trajops.motion.clips import (
    ANGLES,
    ORDERS,
    PLAIN,
    ROTATION_VECTORS,
    WRAPS,
    Clips,
    check_alike,
    check_kinds,
    check_values,
    locate,
    unknown_order,
)
from trajops.motion.meaning import is_named_quaternion, order_of, with_evident_kinds, wraps

_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


def join_clips(
    clips: Sequence[Mapping[str, TensorLike]], labels: Sequence[str] | None = None
) -> tuple[dict[str, Tensor], list[int]]:
    """The fields, and each clip's frames. `labels` are what errors call the clips."""
    if not isinstance(clips, Sequence) or isinstance(clips, str) or not clips:
        raise TypeError(f"clips must be a list of one or more {{field: [T, ...]}}, got {describe(clips)}")
    labels = labels or [f"clips[{index}]" for index in range(len(clips))]
    parts = [_check_clip(label, clip) for label, clip in zip(labels, clips, strict=True)]
    first = next(iter(parts[0].values()))
    for label, part in zip(labels, parts, strict=True):
        check_alike(part, parts[0], label, labels[0])
        for name, values in part.items():
            check_device(f"{label}[{name!r}]", values, first.device, "the first field")
    fields = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return fields, [len(next(iter(part.values()))) for part in parts]


def _check_clip(label: str, clip: Mapping[str, TensorLike]) -> dict[str, Tensor]:
    if not isinstance(clip, Mapping) or not clip or not all(isinstance(name, str) for name in clip):
        raise TypeError(f"{label} must be a dict from one or more names to [T, ...], got {describe(clip)}")
    fields = {name: as_tensor(f"{label}[{name!r}]", values) for name, values in clip.items()}
    first_name, first = next(iter(fields.items()))
    for name, values in fields.items():
        if values.ndim == 0 or not len(values) or values.dtype not in _DTYPES:
            raise ValueError(
                f"{label}[{name!r}] must be real numbers [T, ...] with T > 0, got {describe(values)}"
            )
        if len(values) != len(first):
            raise ValueError(
                f"{label}[{name!r}] has {len(values)} frames, but {first_name!r} has {len(first)}"
            )
    return fields


def check_names(names: Sequence[str] | None, count: int) -> list[str]:
    if names is None:
        return [f"clip_{index}" for index in range(count)]
    listed = [] if isinstance(names, str) or not hasattr(names, "__len__") else list(names)
    if len(listed) != count or not all(isinstance(name, str) for name in listed):
        raise ValueError(f"names must be {count} strings, one a clip, got {describe(names)}")
    return [str(name) for name in listed]


def stated_kinds(
    fields: Mapping[str, Tensor],
    quaternions: Mapping[str, str] | None,
    rotation_vectors: Iterable[str] = (),
    angles: Iterable[str] = (),
    plain: Iterable[str] = (),
    known: Collection[str] = (),
) -> dict[str, str]:
    """The kinds that the arguments give. Without `quaternions`, those of fields not `known` go by name."""
    if not isinstance(quaternions, Mapping | None):
        raise TypeError(f"quaternions must be a dict from field to order, got {describe(quaternions)}")
    kinds = {}
    for name, order in (quaternions or {}).items():
        check_choice("a key of quaternions", name, fields)
        kinds[name] = check_choice(f"quaternions[{name!r}]", order, ORDERS)
    for label, kind, names in (
        ("rotation_vectors", ROTATION_VECTORS, rotation_vectors),
        ("angles", ANGLES, angles),
        ("plain", PLAIN, plain),
    ):
        for name in field_names(label, names, fields):
            if kinds.setdefault(name, kind) != kind:
                raise ValueError(f"{name!r} is in {label}, but is also given as {kinds[name]}")
    for name, values in fields.items():
        if (
            quaternions is None
            and name not in kinds
            and name not in known
            and is_named_quaternion(name, values)
        ):
            if (by_name := order_of(name, None)) is None:
                raise unknown_order(name)
            kinds[name] = by_name
    return kinds


def field_names(label: str, names: str | Iterable[str], fields: Collection[str]) -> list[str]:
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [check_choice(label, name, fields) for name in listed]


def checked_kinds(
    kinds: Mapping[str, str], fields: Mapping[str, Tensor], lengths: list[int], metadata: Mapping[str, Any]
) -> dict[str, str]:
    """`kinds` and the evident ones, once the fields are shown to hold them."""
    kinds = with_evident_kinds(kinds, fields, lengths, metadata)
    check_kinds(kinds, fields)
    check_values(fields, kinds, lambda row: "clips[{}], frame {}".format(*locate(row, lengths)))
    return kinds


def without_false_wraps(clips: Clips) -> Clips:
    """For a part of a library, which may lack the clips or the columns that wrapped."""
    kinds = {
        name: kind
        for name, kind in clips.kinds.items()
        if kind != WRAPS or clips.fields[name].is_meta or wraps(clips.fields[name], clips.lengths)
    }
    return replace(clips, kinds=kinds)


def check_clip_metadata(
    clip_metadata: Sequence[Mapping[str, Any]] | None, count: int
) -> list[dict[str, Any]]:
    if clip_metadata is None:
        return [{} for _ in range(count)]
    if not isinstance(clip_metadata, Sequence) or len(clip_metadata) != count:
        raise ValueError(f"clip_metadata must be {count} dicts, one a clip, got {describe(clip_metadata)}")
    return [check_metadata(f"clip_metadata[{index}]", entry) for index, entry in enumerate(clip_metadata)]


def check_metadata(label: str, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping) or not all(isinstance(name, str) for name in metadata):
        raise TypeError(f"{label} must be a dict with names as keys, got {describe(metadata)}")
    checked: dict[str, Any] = {}
    for name, value in metadata.items():
        plain = value.tolist() if hasattr(value, "tolist") else value
        if _is_text(plain):
            checked[name] = plain if isinstance(plain, str) else list(plain)
        else:
            checked[name] = as_tensor(f"{label}[{name!r}]", value).detach().to("cpu", copy=True)
    return checked


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list | tuple) and bool(value) and all(map(_is_text, value))
    )


def as_indices(name: str, value: TensorLike, first: Tensor, count: int | None = None) -> Tensor:
    """Int64, on the device of `first`, the clips' first rows. Below `count`, if that can be seen."""
    indices = as_integers(name, value, None if isinstance(value, Tensor) else torch.device("cpu"))
    if indices.device == first.device:
        return indices
    if count is not None and (indices.is_cpu or first.is_cpu):  # It raises or clamps by where they lie now.
        indices = checked_indices(name, indices, 0, count - 1)
    return placed(indices, value, first)


def as_seconds(seconds: TensorLike, fps: Tensor) -> Tensor:
    """Python's floats are read in the dtype of `fps`, so that they keep their digits."""
    if isinstance(seconds, float):  # torch.compile keeps a float symbolic only in a product.
        return torch.ones((), dtype=fps.dtype, device="cpu") * seconds
    given = as_tensor("seconds", seconds, _device_of(seconds))
    if given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"seconds must be real numbers, got {describe(given)}")
    if isinstance(seconds, list | tuple):  # Read again, as `given` has rounded them to float32.
        return torch.tensor(seconds, dtype=fps.dtype, device=fps.device)
    return given


def _device_of(value: TensorLike) -> torch.device:
    """Where a value lies, whatever torch's default device is."""
    return value.device if isinstance(value, Tensor) else torch.device("cpu")


def placed(tensor: Tensor, given: TensorLike, first: Tensor) -> Tensor:
    """`tensor`, which was made from `given`, on the device of `first`, the clips' first rows."""
    if tensor.device == first.device:
        return tensor
    if tensor.ndim or isinstance(given, Tensor):
        return tensor.to(first.device)
    # A CUDA graph would refuse the copy of a plain number. Added to 0, it travels as a kernel's argument.
    return first[0] + tensor


def broadcast(clip: Tensor, position: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """`name` is what an error calls `position`."""
    sizes = zip(clip.shape[::-1], position.shape[::-1], strict=False)
    if any(a != b and a != 1 and b != 1 for a, b in sizes):
        raise ValueError(
            f"clip and {name} must broadcast, got shapes {list(clip.shape)} and {list(position.shape)}; "
            "for a window of frames, pass clip[:, None]"
        )
    return torch.broadcast_tensors(clip, position)
