"""What `Episodes.reduce` adds to its op: checks, means and empty segments."""

import torch
from torch import Tensor

from trajops._runtime.checks import check_choice, describe
from trajops._runtime.dtypes import as_dtype, wide_dtype
from trajops.episodes._layout import over_features
from trajops.episodes.reduce._job import Reduction
from trajops.episodes.reduce._op import reduce_op


def reduce_segments(
    x: Tensor, how: str, flags: Tensor, are_dones: bool, time_dim: int, lengths: Tensor | None
) -> Tensor:
    """`lengths` is given if some segments may be empty."""
    check_choice("how", how, ("sum", "mean", "max", "min", "first", "last"))
    if x.is_complex() and how in ("max", "min"):
        raise TypeError(f"x must be real for {how!r}, got {describe(x)}")
    job = Reduction(x, flags, are_dones, time_dim, how)
    if lengths is not None and not lengths.all():
        if how != "sum":
            raise ValueError(f"segment {int(lengths.argmin())} is empty, so it has no {how!r}")
        sums = reduce_op(job)
        return sums.new_zeros(lengths.shape[0], *sums.shape[1:]).index_put((lengths > 0,), sums)
    if how != "mean":
        return reduce_op(job)
    dtype = x.dtype if x.is_floating_point() or x.is_complex() else torch.get_default_dtype()
    sums = reduce_op(job._replace(x=as_dtype(torch.promote_types(dtype, wide_dtype(x.device)), x), how="sum"))
    counts = reduce_op(job._replace(x=torch.ones_like(flags, dtype=torch.bool), how="sum"))
    return as_dtype(dtype, sums / over_features(counts, sums))
