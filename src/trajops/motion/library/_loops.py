"""What moves on when a clip repeats, and how far."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trajops.motion._clips import MARKERS, QPOS, Clips

# The fields that hold positions in the world, by their names in the formats that `load` reads.
_ROOTS = ("root_pos", "trans", "transl", "root_trans", "root_trans_offset", "trans_orig")
_BODIES = ("body_pos_w", "body_positions", "rigid_body_pos", "global_translation", "smpl_joints")
_MARKERS = ("markers", "markers_obs", "markers_sim", "marker_data")
_MOVING = {*_ROOTS, *_BODIES, *_MARKERS, "local_pos"}


def moving_points(name: str, values: Tensor, kinds: Mapping[str, str]) -> int:
    """How many triples at the start of a frame are positions in the world."""
    if kinds.get(name) == QPOS:
        return 1
    if name not in _MOVING or not _holds_points(name, values, kinds):
        return 0
    if name == "local_pos":
        return 1  # Only the root's parent is the world.
    return int(math.prod(values.shape[1:-1]))  # jit.trace gives sizes as tensors.


def root_of(clips: Clips) -> tuple[Tensor | None, int]:
    """The field that holds the root's position, if any, and the column at which that begins in a frame."""
    fields, kinds = clips.fields, clips.kinds
    for name in (*_ROOTS, *_BODIES):
        if name in fields and _holds_points(name, fields[name], kinds):
            names = clips.metadata.get("body_names")
            skips_world = isinstance(names, list) and names[:1] == ["world"]
            return fields[name], 3 if skips_world and moving_points(name, fields[name], kinds) > 1 else 0
    return next((fields[name] for name, kind in kinds.items() if kind == QPOS), None), 0


def _holds_points(name: str, values: Tensor, kinds: Mapping[str, str]) -> bool:
    shaped = values.ndim > 1 and values.shape[-1] == 3 and values.numel() > 0
    return shaped and values.dtype != torch.bool and kinds.get(name, MARKERS) == MARKERS
