"""Checks the clips that a library is given in memory, and lays them end to end."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_tensor, check_choice, check_device, check_float, describe
from trajops.motion._clips import ORDERS, Clips, check_alike, check_values, is_quaternion, locate, order_of

_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


def join_clips(
    clips: Sequence[Mapping[str, TensorLike]],
    fps: float,
    names: Sequence[str] | None,
    quaternions: Mapping[str, str] | None,
    metadata: Mapping[str, Any] | None,
) -> Clips:
    fps = check_float("fps", fps, positive=True)
    if not isinstance(clips, Sequence) or isinstance(clips, str) or not clips:
        raise TypeError(f"clips must be a list of one or more {{field: [T, ...]}}, got {describe(clips)}")
    parts = [_check_clip(f"clips[{index}]", clip) for index, clip in enumerate(clips)]
    first = next(iter(parts[0].values()))
    for index, part in enumerate(parts):
        check_alike(part, parts[0], f"clips[{index}]", "clips[0]")
        for name, values in part.items():
            check_device(f"clips[{index}][{name!r}]", values, first.device, "the first field")
    fields = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    lengths = [len(next(iter(part.values()))) for part in parts]
    orders = check_quaternions(quaternions, fields)
    check_values(fields, orders, lambda row: "clips[{}], frame {}".format(*locate(row, lengths)))
    return Clips(
        fields,
        lengths,
        check_names(names, len(parts)),
        fps,
        orders,
        _check_metadata(metadata),
        [{} for _ in parts],
        "z",
    )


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


def check_quaternions(quaternions: Mapping[str, str] | None, fields: Mapping[str, Tensor]) -> dict[str, str]:
    if quaternions is None:
        quaternions = {}
        for name in (name for name, values in fields.items() if is_quaternion(name, values)):
            if (order := order_of(name, None)) is None:
                raise ValueError(
                    f"{name!r} has quaternions of unknown order: pass quaternions={{{name!r}: 'wxyz'}} "
                    "or 'xyzw', or quaternions={} if it holds something else"
                )
            quaternions[name] = order
    if not isinstance(quaternions, Mapping):
        raise TypeError(f"quaternions must be a dict from field to order, got {describe(quaternions)}")
    for name, order in quaternions.items():
        check_choice("a key of quaternions", name, fields)
        check_choice(f"quaternions[{name!r}]", order, ORDERS)
        values = fields[name]
        if values.ndim < 2 or values.shape[-1] != 4 or not values.is_floating_point():
            raise ValueError(
                f"{name!r} must be floats [T, ..., 4] to hold quaternions, got {describe(values)}"
            )
    return dict(quaternions)


def _check_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping) or not all(isinstance(name, str) for name in metadata):
        raise TypeError(f"metadata must be a dict with names as keys, got {describe(metadata)}")
    checked: dict[str, Any] = {}
    for name, value in metadata.items():
        plain = value.tolist() if hasattr(value, "tolist") else value
        if _is_text(plain):
            checked[name] = plain if isinstance(plain, str) else list(plain)
        else:
            checked[name] = as_tensor(f"metadata[{name!r}]", value).detach().to("cpu", copy=True)
    return checked


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list | tuple) and bool(value) and all(map(_is_text, value))
    )
