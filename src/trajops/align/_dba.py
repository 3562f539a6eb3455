"""DTW barycenter averaging (Petitjean et al. 2011), for several centres at once.

A step aligns each centre with its series, and replaces each of its frames by the weighted mean of the frames
that are aligned with it. A centre stops after a step that began within `least_gain` of the step before.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.ops import define_op
from trajops._runtime.rows import add_rows
from trajops.align._options import check_options
from trajops.align._paths import aligned_sums
from trajops.align._series import Series
from trajops.align._sets import Group, SeriesSet


class Averaging(NamedTuple):
    centres: Tensor  # [K, N, D]
    weights: Tensor  # [K, B]. A pair of weight 0 is left out.
    values: Tensor  # [K, B]: each pair's `dtw` at the step before, or inf.
    band: int | None
    steps: int  # At most.
    least_gain: float
    x: Tensor | None = None  # [B, M, D], finite. `averaged` fills in these two.
    lengths: Tensor | None = None


class Averaged(NamedTuple):
    centres: Tensor
    weights: Tensor  # With zeros for the centres that have stopped.
    values: Tensor  # Those before each centre's last step.


def averaged(x: SeriesSet, job: Averaging) -> Averaged:
    """The job's tensors, and the results, are in `wide_dtype`."""
    if len(x.groups) > 1:
        return _along_paths(x, job)
    frames, lengths = x.groups[0].series
    return _averaged(job._replace(x=frames, lengths=lengths))


def portable(job: Averaging) -> Averaged:
    assert job.x is not None
    places = torch.arange(len(job.x), device=job.x.device)
    return _along_paths(SeriesSet([Group(Series(job.x, job.lengths), places)]), job)


def _along_paths(x: SeriesSet, job: Averaging) -> Averaged:
    options, wide = check_options(0.0, job.band), wide_dtype(x.device)
    centres, weights, values = job.centres.clone(), job.weights.clone(), job.values.clone()
    most = int((weights > 0).sum(0).max())  # The centres that one series may have.
    for _ in range(job.steps):
        if not weights.any():
            break
        before, total = values.clone(), centres.new_zeros(*centres.shape[:2], x.channels + 1)
        for series, places in x.chunks(centres.shape[1], most):
            labels, members = weights[:, places].nonzero().T
            pairs, onto = (labels, places[members]), Series(centres[labels], None)
            values[pairs], *sums = aligned_sums(options, series.select(members).to(wide), onto)
            total = add_rows(total, labels, torch.cat(sums, 2) * weights[pairs][:, None, None])
        centres = torch.where(total[..., -1:] > 0, total[..., :-1] / total[..., -1:], centres)
        gains = torch.where(weights > 0, weights * (before - values), 0).sum(1, keepdim=True)
        weights *= gains > job.least_gain
    return Averaged(centres, weights, values)


_averaged = define_op(
    "averaged",
    Averaging,
    results=Averaged,
    bodies={"torch": portable, "numba": "trajops.align._numba.averaging:averaged"},
    fake=lambda job: Averaged._make(given.new_empty(given.shape) for given in job[:3]),
)
