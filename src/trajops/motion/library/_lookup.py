"""Reads fields at rows, and between them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops.motion.library._loops import moving_points
from trajops.motion.library._op import blend_op, gather_op
from trajops.motion.library._torch import PLAIN, Blend, Gather, moved

# A position this near a frame is that frame: float64 rounding must not cost a clip its last one.
_SAME_FRAME = 1e-9


class Places(NamedTuple):
    """Where to read. The first three have one shape."""

    first: Tensor  # The row at which the clip begins.
    last: Tensor  # The number of the clip's last frame.
    position: Tensor  # In frames from the clip's start.
    loop: bool = False  # Whether positions outside the clip wrap. Else they are clamped.
    travel: Tensor | None = None  # [..., 3]: how far world positions move on in each period.


def at_frames(fields: Mapping[str, Tensor], kinds: Mapping[str, str], places: Places) -> dict[str, Tensor]:
    """The fields at integer positions."""
    shift = None
    if places.loop:
        period = places.last.clamp(min=1)
        periods = places.position.div(period, rounding_mode="floor")
        frame, shift = places.position - periods * period, _shift(periods, places)
    else:
        frame = places.position.clamp(min=0).minimum(places.last)
    rows = (places.first + frame).reshape(-1)
    return {
        name: _shaped(_read(values, rows, shift, moving_points(name, values, kinds, shift)), places)
        for name, values in fields.items()
    }


def between_frames(
    fields: Mapping[str, Tensor], kinds: Mapping[str, str], places: Places
) -> dict[str, Tensor]:
    """The fields at float positions. A NaN gives NaN, or the first frame of a field that cannot hold one."""
    first, last, position = (place.reshape(-1) for place in places[:3])
    shift = None
    if places.loop:
        period = last.clamp(min=1)
        within = position.remainder(period)
        periods = ((position - within).detach() / period).round()
        whole = within.detach().nan_to_num(0).long().minimum(period - 1)
        fraction, wraps = within - whole, whole == period - 1
        # A period's last interval ends at frame 0 moved on, so that the motion has no jump.
        lower, upper = first + whole, first + (whole + 1).masked_fill(wraps, 0)
        shift = _shift(periods + fraction * wraps, places)
    else:
        position = position.clamp(min=0).clamp(max=last.to(position.dtype))
        whole = position.detach().nan_to_num(0).long().minimum(last)
        lower, upper, fraction = first + whole, first + (whole + 1).minimum(last), position - whole
    results = {}
    for name, values in fields.items():
        points = moving_points(name, values, kinds, shift)
        if values.is_floating_point():
            kind = kinds.get(name, PLAIN)
            flat = blend_op(Blend(values, lower, upper, fraction, kind, shift if points else None, points))
        else:
            later = fraction >= 0.5
            nearest = _shift((periods + (wraps & later)).nan_to_num(0), places) if points else None
            flat = _read(values, torch.where(later, upper, lower), nearest, points)
        results[name] = _shaped(flat, places)
    return results


def _shift(periods: Tensor, places: Places) -> Tensor | None:
    if places.travel is None:
        return None
    return (periods.reshape(*places.position.shape, 1).to(places.travel.dtype) * places.travel).reshape(-1, 3)


def _read(values: Tensor, rows: Tensor, shift: Tensor | None, points: int) -> Tensor:
    """`values` at `rows`, with the first `points` of each moved by `shift`."""
    if shift is None or not points:
        return gather_op(Gather(values, rows))
    if not values.is_floating_point():
        return moved(gather_op(Gather(values, rows)), shift.round(), points)
    fraction = torch.zeros_like(rows, dtype=wide_dtype(rows.device))
    return blend_op(Blend(values, rows, rows, fraction, PLAIN, shift, points))


def _shaped(flat: Tensor, places: Places) -> Tensor:
    return flat.reshape((*places.position.shape, *flat.shape[1:]))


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
    places = Places(
        first=(lengths.cumsum(0) - lengths)[clip].to(device),
        last=(lengths[clip] - 1).to(device),
        position=position.to(wide_dtype(device)).to(device),
    )
    return between_frames(fields, kinds, places), counts
