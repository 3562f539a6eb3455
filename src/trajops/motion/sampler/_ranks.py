"""The counts that the samplers of several processes share."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trajops._runtime.distributed import digest_of


class Counts(NamedTuple):
    """A sampler's counts at some earlier time."""

    values: Tensor
    steps: int  # How many steps the sampler had recorded by then.
    origin: int = 0  # For those of a loaded state: the same on the ranks that loaded the same one.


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
