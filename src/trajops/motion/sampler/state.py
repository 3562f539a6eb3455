"""Where a sampler's tables come from: its arguments, a saved state, or the counts of all ranks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, as_tensor, check_float, check_int, describe
from trajops._runtime.distributed import digest_of
from trajops._runtime.memory import check_fits, empty
from trajops._runtime.state import check_state
from trajops.motion.sampler import op as t
from trajops.motion.sampler.op import Tables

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


VERSION = 2
_INTEGERS = {"seed": 2**64 - 1, "steps": 2**62, "steps_at_sync": 2**62, "samples": 2**62, "rank": 2**62}
_OTHERS = "weight", "scoring", "clip_weights", "clip", "frame", "draws", "counts", "cumulative", "pooled"


def read_state(
    state: Mapping[str, Any], layout: Mapping[str, Any], tables: Tables, weights: Tensor | None
) -> dict[str, Any]:
    """`weights` are for a state of version 1, which has none."""
    saved = dict(check_state(state, "MotionSampler", VERSION, layout, ["scoring"]))
    if not isinstance(saved["scoring"], list):
        raise ValueError(f"state['scoring'] must be a list, got {describe(saved['scoring'])}")
    if saved["version"] == 1:  # Its scoring has no cap, and leaves out a `min_remaining` of 0.
        scoring = [*saved["scoring"], 0][:4]
        saved |= {"clip_weights": weights, "samples": 0, "rank": 0, "scoring": [*scoring, None]}
    check_state(saved, "MotionSampler", VERSION, layout, (*_INTEGERS, *_OTHERS))
    for name, maximum in _INTEGERS.items():
        check_int(f"state[{name!r}]", saved[name], minimum=0, maximum=maximum)
    check_float("state['weight']", saved["weight"], minimum=1, maximum=t.LARGEST_WEIGHT)
    envs = check_int("the state's num_envs", saved["built_for"].get("num_envs"), minimum=1)
    patterns = dict.fromkeys(("clip", "frame", "draws"), tables.draws[:1].expand(envs))
    patterns |= {"counts": tables.counts, "cumulative": tables.cumulative[t.ADAPTIVE]}
    if saved["pooled"] is not None:
        patterns["pooled"] = tables.counts
    for name, pattern in patterns.items():
        values = saved[name]
        if not isinstance(values, Tensor) or (values.shape, values.dtype) != (pattern.shape, pattern.dtype):
            raise ValueError(f"state[{name!r}] must be {describe(pattern)}, got {describe(values)}")
        if not (values.isfinite() & (values >= 0)).all():
            raise ValueError(f"state[{name!r}] must be finite and not negative, got a value that is not")
    return saved | {"clip_weights": check_weights(saved["clip_weights"], len(tables.clips))}


class Counts(NamedTuple):
    """A sampler's counts at some earlier time."""

    values: Tensor
    steps: int  # How many steps the sampler had recorded by then.
    origin: int = 0  # For loaded counts: equal on the ranks that loaded the same state.


def pool(
    present: Counts, synced: Counts | None, loaded: Counts | None, half_life: float, layout: str, group: Any
) -> Tensor:
    """The counts of all ranks together.

    Args:
        present: this rank's counts.
        synced: the last result, if there was one.
        loaded: the counts of a state that this rank has loaded since.
        half_life: in steps.
        layout: text that all ranks must share.
        group: the process group.
    """

    def aged(counts: Counts | None) -> Tensor | float:
        return 0.0 if counts is None else counts.values * 0.5 ** ((present.steps - counts.steps) / half_life)

    since, origin = present.steps - (synced.steps if synced else 0), loaded.origin if loaded else 0
    own = torch.tensor([since, digest_of(f"{layout} {half_life}", 7), origin], device=present.values.device)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, own, group)
    steps, layouts, origins = torch.stack(gathered, 1).tolist()
    if len(set(layouts)) > 1:
        raise ValueError(
            "sync needs the same clip_lengths, bin_frames and half_life on every rank, but they differ"
        )
    # What this rank has added, and its part of what it has in common with others.
    share = present.values - aged(synced)
    if loaded is not None:
        share -= (aged(loaded) - aged(synced)) * (1 - 1 / origins.count(origin))
    share.clamp_(min=0)
    if synced is not None:  # These age as on the busiest rank.
        share.add_(synced.values, alpha=0.5 ** (max(steps) / half_life) / len(steps))
    dist.all_reduce(share, group=group)
    return share
