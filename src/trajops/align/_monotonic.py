"""Monotonic alignment search (Kim et al. 2020), which gives each frame of speech its token."""

import math
from typing import NamedTuple

from torch import Tensor

from trajops._runtime.checks import TensorLike
from trajops._runtime.ops import define_op
from trajops._runtime.vmap import fold_into_batch
from trajops.align import _torch
from trajops.align._op import Job, Results, settle_non_finite
from trajops.align._series import as_costs, borrowed, computable
from trajops.align._steps import MOVES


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

    def job(self) -> Job:
        scores = computable(self.scores)
        return Job(scores, None, self.x_lengths, self.y_lengths, "given", 0.0, None, "alignment", "monotonic")


def settle_scores(job: Job, results: Results) -> Tensor:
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
    return settle_scores(job, _torch.align(job, moves=MOVES["monotonic"][::-1])).to(given.scores.dtype)


_search = define_op(
    "monotonic_alignment",
    Scores,
    results=Tensor,
    bodies={
        "torch": _portable,
        "numba": "trajops.align._numba.strips.body:monotonic",
        "triton": "trajops.align._triton.monotonic:monotonic",
    },
    fake=lambda job: job.scores.new_empty(job.scores.shape),
    vmap=fold_into_batch,
)
