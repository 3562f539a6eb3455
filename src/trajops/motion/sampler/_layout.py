"""Cuts clips into bins, and builds a new sampler's tables."""

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, as_tensor, describe
from trajops._runtime.memory import check_fits, empty
from trajops.motion.sampler import _tables as t
from trajops.motion.sampler._tables import Tables

MOST_FRAMES = 2**53  # float64 counts exactly up to here.
_BYTES_PER_BIN, _BYTES_PER_ENV = 40, 32
_CPU = torch.device("cpu")


def check_lengths(clip_lengths: TensorLike) -> Tensor:
    lengths = as_integers("clip_lengths", clip_lengths, _CPU)
    if lengths.ndim != 1 or not len(lengths):
        raise ValueError(f"clip_lengths must list one or more clips, got {describe(lengths)}")
    if lengths.min() < 1:
        clip = int(lengths.argmin())
        raise ValueError(f"clip_lengths must be at least 1, got {int(lengths[clip])} for clip {clip}")
    if (total := float(lengths.double().sum())) > MOST_FRAMES:
        raise ValueError(f"clip_lengths must sum to at most 2**53, got {total:.3g}")
    return lengths


def check_weights(clip_weights: TensorLike | None, clips: int) -> Tensor | None:
    """A float64 copy on the CPU."""
    if clip_weights is None:
        return None
    weights = as_tensor("clip_weights", clip_weights, _CPU)
    if weights.shape != (clips,) or weights.is_complex():
        raise ValueError(f"clip_weights must be {clips} numbers, one a clip, got {describe(weights)}")
    # A list is read again, as `as_tensor` has rounded it to float32.
    weights = (
        torch.tensor(clip_weights, dtype=torch.float64, device=_CPU)
        if isinstance(clip_weights, list | tuple)
        else weights.detach().to(torch.float64, copy=True)
    )
    wrong = ~(weights.isfinite() & (weights >= 0))
    if wrong.any():
        clip = int(wrong.nonzero()[0])
        raise ValueError(
            f"clip_weights must be finite and not negative, got {float(weights[clip])} for clip {clip}"
        )
    if not weights.any():
        raise ValueError("clip_weights must hold a positive weight, got only zeros")
    return weights


def build_tables(
    lengths: Tensor,
    weights: Tensor | None,
    envs: int,
    integers: dict[int, int],
    reals: dict[int, float],
    device: torch.device,
) -> Tables:
    bin_frames = integers[t.BIN_FRAMES]
    bins_of = (lengths - 1) // bin_frames + 1
    bins = int(bins_of.sum())
    what = f"a sampler of {bins:,} bins (a larger bin_frames makes fewer) and {envs:,} environments"
    check_fits(what, bins * _BYTES_PER_BIN + envs * _BYTES_PER_ENV, device)
    clips = torch.stack([lengths, bins_of.cumsum(0) - bins_of, lengths.cumsum(0) - lengths], 1)
    bin_clip = torch.repeat_interleave(bins_of)
    cumulative, counts = (empty((2, bins + 1), torch.float64).zero_() for _ in range(2))
    cumulative[t.BASE, 1:] = base_sums(clips, bin_clip, weights, bin_frames, integers[t.MIN_REMAINING])
    clip, frame, global_frame, draws = (torch.zeros(envs, dtype=torch.int64, device=device) for _ in range(4))
    return Tables(
        clip=clip,
        frame=frame,
        global_frame=global_frame,
        draws=draws,
        clips=clips.to(device),
        bin_clip=bin_clip.to(device),
        counts=counts.to(device),
        cumulative=cumulative.to(device),
        integers=torch.tensor([integers[i] for i in sorted(integers)], dtype=torch.int64, device=device),
        reals=torch.tensor([reals[i] for i in sorted(reals)], dtype=torch.float64, device=device),
    )


def base_sums(
    clips: Tensor, bin_clip: Tensor, weights: Tensor | None, bin_frames: int, min_remaining: int
) -> Tensor:
    """The running sums of the base distribution, `[bins]`. On the CPU, so that all devices get the same."""
    clips, bin_clip = clips.cpu(), bin_clip.cpu()
    starts = (clips[:, t.LENGTH] - min_remaining).clamp(min=1)
    mass = (starts[bin_clip] - bin_starts(clips, bin_clip, bin_frames)).clamp(0, bin_frames).double()
    if weights is not None:
        mass *= (weights / weights.max() / starts)[bin_clip]
    return mass.cumsum(0)


def bin_starts(clips: Tensor, bin_clip: Tensor, bin_frames: int) -> Tensor:
    """Each bin's first frame in its clip."""
    return (torch.arange(len(bin_clip), device=bin_clip.device) - clips[bin_clip, t.FIRST_BIN]) * bin_frames
