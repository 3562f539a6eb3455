"""Reads fields at rows, and between them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops.motion.library._loops import moving_points
from trajops.motion.library._op import blend_op, gather_op
from trajops.motion.library._places import Locate, locate_op
from trajops.motion.library._torch import PLAIN, Blend, Gather

# A position this near a frame is that frame: float64 rounding must not cost a clip its last one.
_SAME_FRAME = 1e-9


def read(fields: Mapping[str, Tensor], kinds: Mapping[str, str], where: Locate) -> dict[str, Tensor]:
    """`{field: [n, ...]}`. A NaN position gives NaN, or the first frame of a field that cannot hold one."""
    lower, upper, fraction, shift = locate_op(where)
    results = {}
    for name, values in fields.items():
        points = 0 if where.root is None else moving_points(name, values, kinds)
        moves = shift if points else None
        if not where.position.is_floating_point():
            results[name] = gather_op(Gather(values, lower, moves, points))
        elif values.is_floating_point():
            results[name] = blend_op(
                Blend(values, lower, upper, fraction, kinds.get(name, PLAIN), moves, points)
            )
        elif points:
            nearest = (where.position.detach() + 0.5).floor().nan_to_num(0, 0, 0).long()
            results |= read({name: values}, kinds, where._replace(position=nearest))
        else:
            results[name] = gather_op(Gather(values, torch.where(fraction >= 0.5, upper, lower)))
    return results


def resample(
    fields: Mapping[str, Tensor], kinds: Mapping[str, str], lengths: Tensor, rates: Tensor, fps: float
) -> tuple[dict[str, Tensor], Tensor]:
    """Clips of these `lengths` and `rates`, both on the CPU, at `fps`; and their new lengths."""
    device = next(iter(fields.values())).device
    strides = rates / fps
    counts = ((lengths - 1) / strides + _SAME_FRAME).floor() + 1
    frame_bytes = 64 + sum(values[0].nbytes for values in fields.values())
    check_fits(f"resampling to {fps:g} fps", int(counts.sum().clamp(max=1e30)) * frame_bytes, device)
    counts = counts.long()
    clip = torch.repeat_interleave(counts)
    position = (torch.arange(len(clip), device="cpu") - (counts.cumsum(0) - counts)[clip]) * strides[clip]
    position = torch.where((position - position.round()).abs() < _SAME_FRAME, position.round(), position)
    tables = (lengths.cumsum(0) - lengths).to(device), (lengths - 1).to(device)
    where = Locate(*tables, clip.to(device), position.to(wide_dtype(device)).to(device))
    return read(fields, kinds, where), counts
