"""Reads clips at the times of another frame rate."""

from dataclasses import replace

import torch

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops.motion._clips import Clips, check_blendable
from trajops.motion.library._lookup import Lookup, codes_of
from trajops.motion.library._loops import closed_cycles
from trajops.motion.library._op import lookup_op

# A position this near a frame is that frame: float64 rounding must not cost a clip its last one.
_SAME_FRAME = 1e-9


def resampled_bytes(clips: Clips, rates: list[float], fps: float) -> list[int]:
    """For each clip, the memory that `resample` takes."""
    frame_bytes = 64 + sum(values[0].nbytes for values in clips.fields.values())
    frames = ((length - 1) * fps / rate + 1 for length, rate in zip(clips.lengths, rates, strict=True))
    return [int(min(count, 1e30)) * frame_bytes for count in frames]


def resample(clips: Clips, rates: list[float], fps: float) -> Clips:
    """`rates` are those of the clips, which may differ."""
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
    job = Lookup(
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
