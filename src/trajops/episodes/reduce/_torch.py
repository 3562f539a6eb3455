"""The reduction in torch's own ops, which have every derivative."""

import math

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops.episodes._layout import over_features
from trajops.episodes.reduce._op import Reduction


def reduce(job: Reduction) -> Tensor:
    axes, dtype = job.flags.ndim, job.result_dtype()
    x = job.x.movedim(job.time_dim, axes - 1).flatten(0, axes - 1)
    begins = job.flags.bool().movedim(job.time_dim, -1).roll(int(job.are_dones), -1)
    begins[..., :1].fill_(1)
    begins = begins.flatten()
    if job.how in ("first", "last"):
        return x.index_select(0, (begins if job.how == "first" else begins.roll(-1)).nonzero()[:, 0])
    segments, shape = begins.cumsum(0) - 1, (begins.nonzero().shape[0], *x.shape[1:])
    is_exact = not (x.is_floating_point() or x.is_complex())
    if job.how == "sum":
        x = x.to(torch.int64 if is_exact else torch.promote_types(dtype, wide_dtype(x.device)))
        return x.new_zeros(shape).index_add(0, segments, x).to(dtype)
    # The start is left out of the result, but would share the gradient if it tied. NaN ties with nothing.
    start = x.new_zeros(shape, dtype=torch.int64) if is_exact else x.new_full(shape, math.nan)
    segments = over_features(segments, x).expand_as(x)
    return start.scatter_reduce(0, segments, x.to(start.dtype), f"a{job.how}", include_self=False).to(dtype)
