"""The best warping path and what is read off it, and monotonic alignment search (Kim et al. 2020)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_tensor, describe
from trajops._runtime.dtypes import without_autocast
from trajops._runtime.memory import as_array
from trajops._runtime.modes import check_not_traced, is_eager
from trajops._runtime.ops import define_op
from trajops._runtime.rows import add_rows, take_rows
from trajops._runtime.vmap import fold_into_batch
from trajops.align import portable
from trajops.align.api import check_options, pairs_of, pairs_of_costs, result_in_units
from trajops.align.autograd import check_gamma
from trajops.align.op import MOVES, AlignJob, AlignResults, Cost, Options, Pairs, settle_non_finite
from trajops.align.series import (
    Series,
    SeriesLike,
    as_costs,
    as_series_pair,
    borrowed,
    check_lengths,
    computable,
    within,
)


def dtw_path(
    x: SeriesLike,
    y: SeriesLike,
    *,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> list[Tensor]:
    """Each pair's best path: int64 `[K, 2]`, its cells (i, j) from first to last.

    Read from the end, ties go as `steps` lists them: by default diagonal, then up (back in x), then left. An
    open end takes the lowest j, and an open beginning wins over going on. A pair that holds a NaN or has no
    allowed path is an error.

    Args:
        x, y: `[B, N, D]` and `[B, M, D]`, or any form that `soft_dtw` takes.
        x_lengths, y_lengths: `[B]`, the lengths of a padded `x` and `y`.
        band, cost, steps, penalty, open_begin, open_end: as in `soft_dtw`.

    >>> dtw_path(torch.tensor([[[0.0], [0.0], [1.0]]]), torch.tensor([[[0.0], [3.0]]]))[0].tolist()
    [[0, 0], [1, 0], [2, 1]]
    """
    options = check_options(0.0, band, cost, steps, penalty, open_begin, open_end)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    check_not_traced("dtw_path")
    with torch.no_grad():
        return _paths_of("x and y", pairs_of(options, first, second))


def dtw_path_from_cost(
    costs: TensorLike,
    *,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> list[Tensor]:
    """`dtw_path` through given costs.

    Args:
        costs: `[B, N, M]`, which may be negative. +inf forbids a cell.
        x_lengths, y_lengths: `[B]`, the rows and the columns of each pair.
        band, steps, penalty, open_begin, open_end: as in `soft_dtw`.

    >>> dtw_path_from_cost(torch.tensor([[[0.0, 0.0, 9.0], [9.0, 9.0, 0.0]]]))[0].tolist()
    [[0, 0], [0, 1], [1, 2]]
    """
    options = check_options(0.0, band, "sqeuclidean", steps, penalty, open_begin, open_end)
    costs, x_lengths, y_lengths = as_costs("costs", borrowed(costs), x_lengths, y_lengths)
    check_not_traced("dtw_path_from_cost")
    return _paths_of("costs", pairs_of_costs(options, costs.detach(), x_lengths, y_lengths))


def _paths_of(name: str, pairs: Pairs) -> list[Tensor]:
    if not len(pairs.x):
        return []
    values, rows, _ = pairs.run("path")
    for pair, value in enumerate(values.tolist()):
        if not math.isfinite(value):
            fault = "no path of finite cost" if value == math.inf else "a NaN, -inf or a length out of range"
            raise ValueError(f"{name} must have a best path, but pair {pair} has {fault}")
    on_path = (host := as_array(rows)) >= 0  # For arrays this small, NumPy is several times as fast.
    i, diagonals = host[on_path], on_path.nonzero()[1]
    cells = as_tensor("the paths", np.column_stack([i, diagonals - i]), rows.device, share=True)
    return list(cells.split_with_sizes(on_path.sum(1).tolist()))


def warp(
    x: SeriesLike,
    onto: SeriesLike,
    *,
    gamma: float | Tensor = 0.0,
    band: int | None = None,
    x_lengths: TensorLike = None,
    onto_lengths: TensorLike = None,
) -> Tensor:
    """`[B, M, D]`: x on the clock of `onto`. Frame j is the mean of x's frames that are aligned with onto[j].

    Padding gets 0, and a pair with no path NaN. It is differentiable.

    Args:
        x, onto: `[B, N, D]` and `[B, M, D]`, or any form that `soft_dtw` takes.
        x_lengths, onto_lengths: `[B]`, the lengths of a padded `x` and `onto`.
        gamma: 0 follows `dtw_path`. Above 0, the frames are weighed by `soft_alignment`.
        band: as in `soft_dtw`.

    >>> warp(torch.arange(4.0).view(1, 4, 1), torch.tensor([[[0.0], [3.0]]])).flatten()
    tensor([0.5000, 2.5000])
    """
    options = check_options(check_gamma(gamma, may_be_zero=True), band)
    first, second = as_series_pair(x, onto, x_lengths, onto_lengths, other="onto")
    if first.frames.shape[2] != second.frames.shape[2]:
        raise ValueError(
            f"onto must have as many channels as x, {first.frames.shape[2]}, got {describe(second.frames)}"
        )
    if is_eager(second.lengths):  # The op checks them too, under another name.
        check_lengths("onto_lengths", second.lengths, second.frames.shape[1])
    if isinstance(options.gamma, Tensor) or options.gamma > 0:
        frames = computable(first.zero_padded())
        weights = result_in_units(options, pairs_of(options, first, second), "alignment").to(frames.dtype)
        with without_autocast(frames):
            sums, counts = weights.mT @ frames, weights.sum(1)[..., None]
    else:
        _, sums, counts = aligned_sums(options, first, second)
    if second.lengths is None:
        return (sums / counts).to(first.frames.dtype)
    real = within(second.lengths, sums.shape[1])[..., None]
    return torch.where(real, sums / torch.where(real, counts, 1), 0).to(first.frames.dtype)


def aligned_sums(options: Options, x: Series, onto: Series) -> tuple[Tensor, Tensor, Tensor]:
    """`dtw`, and for each frame of `onto` the sum `[B, M, D]` and the count of x's frames that it meets."""
    values, rows, _ = pairs_of(options, x.detach(), onto.detach()).run("path")
    frames = computable(x.zero_padded())
    # A pair with a NaN has no path, yet its gradient must be NaN too.
    frames = frames * torch.where(values.isnan(), values, 1).to(frames.dtype)[:, None, None]
    batch, length, channels = onto.frames.shape
    pairs = torch.arange(batch, device=rows.device)[:, None]
    # The diagonals that the path passes over add to a spare frame.
    columns = torch.where(rows < 0, length, torch.arange(rows.shape[1], device=rows.device) - rows)
    aligned = take_rows(frames.flatten(0, 1), (pairs * frames.shape[1] + rows.clamp(min=0)).flatten())
    targets = (pairs * (length + 1) + columns).flatten()
    sums = add_rows(frames.new_zeros(batch * (length + 1), channels), targets, aligned)
    counts = frames.new_zeros(batch, length + 1).scatter_add(1, columns, frames.new_ones(columns.shape))
    return values, sums.view(batch, length + 1, channels)[:, :length], counts[:, :length, None]


def monotonic_alignment(
    scores: TensorLike, *, x_lengths: TensorLike = None, y_lengths: TensorLike = None
) -> Tensor:
    """`[B, N, M]` of 0 and 1: the path with the largest sum that takes one cell in each column.

    It runs from (0, 0) to each pair's last cell, and skips no row. Read from the end, a tie stays in its row,
    as in VITS. It has no gradient. A pair that holds a NaN or +inf gets NaN. A pair with no path, such as
    one with more rows than columns, is an error on the CPU and gets NaN elsewhere.

    Args:
        scores: `[B, N, M]`, such as the log-likelihood of each of M frames under each of N tokens.
            -inf forbids a cell.
        x_lengths: `[B]`, the rows of each pair.
        y_lengths: `[B]`, its columns.

    >>> monotonic_alignment(torch.tensor([[[1.0, 3, 0, 0], [9, 1, 2, 1]]]))
    tensor([[[1., 1., 0., 0.],
             [0., 0., 1., 1.]]])
    """
    scores, x_lengths, y_lengths = as_costs("scores", borrowed(scores), x_lengths, y_lengths)
    return _search(Scores(scores.detach(), x_lengths, y_lengths))


class Scores(NamedTuple):
    scores: Tensor  # In any float dtype, which is also the result's.
    x_lengths: Tensor | None
    y_lengths: Tensor | None

    def job(self) -> AlignJob:
        scores = computable(self.scores)
        return AlignJob(
            scores, None, self.x_lengths, self.y_lengths, "given", 0.0, None, "alignment", "monotonic"
        )


def settle_scores(job: AlignJob, results: AlignResults) -> Tensor:
    """The alignment, with NaN for the pairs that have none."""
    values = results.values
    if values.is_cpu and math.isfinite(sum(values.tolist())):
        return results.x_result
    for pair in values.isinf().nonzero()[:1, 0].tolist() if values.is_cpu else ():
        rows, columns = (
            size if lengths is None else int(lengths[pair])
            for size, lengths in zip(job.x.shape[1:], (job.x_lengths, job.y_lengths), strict=True)
        )
        fault = "each row needs a column of its own" if rows > columns else "every path crosses -inf"
        raise ValueError(f"scores must allow a path, but pair {pair} is {rows} x {columns}, and {fault}")
    settle_non_finite(job, results._replace(values=values.masked_fill(values.isinf(), math.nan)))
    return results.x_result


def _portable(given: Scores) -> Tensor:
    job = given._replace(scores=-given.scores).job()
    return settle_scores(job, portable.align(job, moves=MOVES["monotonic"][::-1])).to(given.scores.dtype)


_search = define_op(
    "monotonic_alignment",
    Scores,
    results=Tensor,
    bodies={
        "torch": _portable,
        "numba": "trajops.align.cpu.strips.body:monotonic",
        "triton": "trajops.align.gpu.monotonic:monotonic",
    },
    fake=lambda job: job.scores.new_empty(job.scores.shape),
    vmap=fold_into_batch,
    on_host=True,
)
