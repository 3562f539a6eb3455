"""Which fields hold rotations or angles: by the caller's word, else the file's, else their names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trajops.motion._clips import NEARLY_UNIT, ORDERS, ROTATION_VECTORS, is_quaternion, order_of
from trajops.motion.files._source import Source

SMPL_ROTATIONS = (
    *("poses", "root_orient", "pose_body", "pose_hand", "pose_jaw", "pose_eye"),
    *("global_orient", "body_pose", "pose_aa"),
)
_ROUNDING = 1e-6


def settle_kinds(source: Source, given: Mapping[str, str], quat_order: str | None, know_smpl: bool) -> None:
    source.kinds |= {name: kind for name, kind in given.items() if name in source.fields}
    if source.clip_metadata is not None:
        return
    for name, values in source.fields.items():
        if name not in source.kinds and is_quaternion(name, values):
            if (order := order_of(name, quat_order)) is None:
                raise ValueError(
                    f"{source.origin}: it does not say whether {name!r} is wxyz or xyzw; pass quat_order"
                )
            source.kinds[name], source.fields[name] = order, values.float()
        elif name not in source.kinds and know_smpl and name in SMPL_ROTATIONS and _are_vectors(values):
            source.kinds[name] = ROTATION_VECTORS
        if source.normalise and source.kinds.get(name) in ORDERS:
            source.fields[name] = _normalised(source.fields[name])


def _are_vectors(values: Tensor) -> bool:
    """Some tools keep matrices, or their first two columns, under SMPL's names."""
    if not values.is_floating_point() or values.ndim < 2:
        return False
    if values.ndim > 2 and values.shape[-2:] == (3, 3):
        return not torch.allclose(values[0] @ values[0].mT, values.new_ones(3).diag(), atol=1e-3)
    return values.shape[-1] % 3 == 0 if values.ndim == 2 else values.shape[-1] == 3


def _normalised(quaternions: Tensor) -> Tensor:
    """Unit quaternions keep their bits. So do those far from unit length, which a later check refuses."""
    length = quaternions.norm(dim=-1, keepdim=True)
    error = (length - 1).abs()
    return torch.where((error > _ROUNDING) & (error <= NEARLY_UNIT), quaternions / length, quaternions)
