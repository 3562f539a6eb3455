"""The counts that the samplers of several processes share."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trajops._runtime.distributed import digest_of


def pool(
    counts: Tensor, pooled: Tensor | None, steps: int, half_life: float, layout: str, group: Any
) -> Tensor:
    """The counts of all ranks together.

    Args:
        counts: this rank's present counts.
        pooled: the last result, if there was one.
        steps: how many this rank has recorded since.
        half_life: in steps.
        layout: text that all ranks must share.
        group: the process group.
    """
    digest = digest_of(f"{layout} {half_life}", 7)
    largest = torch.tensor([steps, digest, -digest], device=counts.device)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    most_steps, highest, negated_lowest = largest.tolist()
    if highest != -negated_lowest:
        raise ValueError(
            "sync needs the same clip_lengths, bin_frames and half_life on every rank, but they differ"
        )
    share = counts.clone()
    if pooled is not None:
        # What this rank has added, and its part of the old counts, which age as on the busiest rank.
        share.sub_(pooled, alpha=0.5 ** (steps / half_life)).clamp_(min=0)
        share.add_(pooled, alpha=0.5 ** (most_steps / half_life) / dist.get_world_size(group))
    dist.all_reduce(share, group=group)
    return share
