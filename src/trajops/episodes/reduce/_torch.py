"""The reduction in torch's own ops, which have every derivative."""

import math

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.rows import add_rows
from trajops.episodes._layout import over_features
from trajops.episodes.reduce._job import Reduction


def reduce(job: Reduction) -> Tensor:
    axes, dtype = job.flags.ndim, job.result_dtype()
    x = job.x.movedim(job.time_dim, axes - 1).flatten(0, axes - 1)
    begins = job.flags.movedim(job.time_dim, -1).roll(int(job.are_dones), -1)
    begins[..., :1].fill_(1)
    begins = begins.flatten()
    # One step of each segment. A trace follows this tensor's size, where it would freeze a number.
    picked = x.index_select(0, (begins.roll(-1) if job.how == "last" else begins).nonzero()[:, 0])
    if job.how in ("first", "last"):
        return picked
    segments, is_exact = begins.cumsum(0) - 1, not (x.is_floating_point() or x.is_complex())
    if job.how == "sum":
        wide = torch.int64 if is_exact else torch.promote_types(dtype, wide_dtype(x.device))
        return add_rows(torch.zeros_like(picked, dtype=wide), segments, x.to(wide)).to(dtype)
    # The start is left out of the result, but would share the gradient if it tied. NaN ties with nothing.
    start = picked.long() if is_exact else torch.full_like(picked, math.nan)
    segments = over_features(segments, x).expand_as(x)
    return start.scatter_reduce(0, segments, x.to(start.dtype), f"a{job.how}", include_self=False).to(dtype)
