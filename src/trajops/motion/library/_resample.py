"""Reads clips at the times of another frame rate."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops.motion.library._lookup import Lookup, codes_of
from trajops.motion.library._op import lookup_op

# A position this near a frame is that frame: float64 rounding must not cost a clip its last one.
_SAME_FRAME = 1e-9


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
    job = Lookup(
        clip=clip.to(device),
        position=position.to(wide_dtype(device)).to(device),
        fps=torch.ones((), dtype=wide_dtype(device), device=device),  # The positions are in frames already.
        first=(lengths.cumsum(0) - lengths).to(device),
        last=(lengths - 1).to(device),
        fields=list(fields.values()),
        kinds=codes_of(fields, kinds),
        points=(0,) * len(fields),
    )
    return dict(zip(fields, lookup_op(job), strict=True)), counts
