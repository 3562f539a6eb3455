"""What moves on when a clip repeats, and how far."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops.motion._clips import AXES, MARKERS, QPOS, Clips

# The fields that hold positions in the world, by their names in the formats that `load` reads.
_ROOTS = ("root_pos", "trans", "transl", "root_trans", "root_trans_offset")
_BODIES = ("body_pos_w", "body_positions", "rigid_body_pos", "global_translation", "smpl_joints")
_MARKERS = ("markers", "markers_obs", "markers_sim", "marker_data")


def moving_points(name: str, values: Tensor, kinds: Mapping[str, str], shift: Tensor | None) -> int:
    """How many triples at the start of a frame are positions in the world. It is 0 without a `shift`."""
    if shift is None:
        return 0
    if kinds.get(name) == QPOS:
        return 1
    if not _holds_points(name, values, kinds):
        return 0
    if name == "local_pos":  # Only the root's parent is the world.
        return 1
    return math.prod(values.shape[1:-1]) if name in (*_ROOTS, *_BODIES, *_MARKERS) else 0


def travel_of(clips: Clips, first: Tensor, last: Tensor) -> Tensor | None:
    """`[n, 3]`: the root's horizontal way from each row `first` to `last` frames on. None without a root."""
    if (root := _root(clips)) is None:
        return None
    dtype = compute_dtype(root.dtype)
    way = root.index_select(0, first + last).to(dtype) - root.index_select(0, first).to(dtype)
    return way * (torch.arange(3, device=way.device) != AXES.index(clips.up))


def _root(clips: Clips) -> Tensor | None:
    fields, kinds = clips.fields, clips.kinds
    for name in (*_ROOTS, *_BODIES):
        if name in fields and _holds_points(name, fields[name], kinds):
            points = fields[name].reshape(len(fields[name]), -1, 3)
            names = clips.metadata.get("body_names")
            skips_world = points.shape[1] > 1 and isinstance(names, list) and names[:1] == ["world"]
            return points[:, int(skips_world)]
    for name, kind in kinds.items():
        if kind == QPOS:
            return fields[name][:, :3]
    return None


def _holds_points(name: str, values: Tensor, kinds: Mapping[str, str]) -> bool:
    shaped = values.ndim > 1 and values.shape[-1] == 3 and values.numel() > 0
    return shaped and values.dtype != torch.bool and kinds.get(name, MARKERS) == MARKERS
