"""Reads fields at rows, and between them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops.motion.library._op import blend_op, gather_op
from trajops.motion.library._torch import Blend, Gather

# A position this near a frame is that frame: float64 rounding must not cost a clip its last one.
_SAME_FRAME = 1e-9


class Places(NamedTuple):
    """Where to read. All three have one shape."""

    first: Tensor  # The row at which the clip begins.
    last: Tensor  # The number of the clip's last frame.
    position: Tensor  # In frames from the clip's start. It is clamped to the clip.


def at_frames(fields: Mapping[str, Tensor], places: Places) -> dict[str, Tensor]:
    """The fields at integer positions."""
    rows = (places.first + places.position.clamp(min=0).minimum(places.last)).reshape(-1)
    return {name: _shaped(gather_op(Gather(values, rows)), places) for name, values in fields.items()}


def between_frames(
    fields: Mapping[str, Tensor], quaternions: Mapping[str, str], places: Places
) -> dict[str, Tensor]:
    """The fields at float positions. A NaN gives NaN, or the first frame of a field that cannot hold one."""
    first, last, position = (place.reshape(-1) for place in places)
    position = position.clamp(min=0).clamp(max=last.to(position.dtype))
    whole = position.detach().nan_to_num(0).long().minimum(last)
    lower, upper, fraction = first + whole, first + (whole + 1).minimum(last), position - whole
    results = {}
    for name, values in fields.items():
        if values.is_floating_point():
            flat = blend_op(Blend(values, lower, upper, fraction, spherical=name in quaternions))
        else:
            flat = gather_op(Gather(values, torch.where(fraction >= 0.5, upper, lower)))
        results[name] = _shaped(flat, places)
    return results


def _shaped(flat: Tensor, places: Places) -> Tensor:
    return flat.reshape((*places.position.shape, *flat.shape[1:]))


def resample(
    fields: Mapping[str, Tensor], quaternions: Mapping[str, str], lengths: Tensor, rates: Tensor, fps: float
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
    places = Places(
        first=(lengths.cumsum(0) - lengths)[clip].to(device),
        last=(lengths[clip] - 1).to(device),
        position=position.to(wide_dtype(device)).to(device),
    )
    return between_frames(fields, quaternions, places), counts
