"""The portable bodies of `align` and `hard_block`."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from trajops._runtime.memory import check_fits
from trajops.align._costs import cost_of
from trajops.align._op import (
    Block,
    Job,
    Results,
    check_job,
    new_results,
    settle_non_finite,
    steps_of,
)
from trajops.align._series import Series
from trajops.align._steps import MOVES
from trajops.align._sweeps import Cells, Diagonals, Rule, given_costs, sweep_backward, sweep_forward, usable


def _differences(x: Tensor, y: Tensor, cells: Cells) -> Tensor:
    pairs = torch.arange(len(x), device=x.device)[:, None]
    return x[pairs, cells.rows] - y[pairs, cells.columns]


def _slope_of(differences: Tensor, cost: str) -> Tensor:
    if cost == "euclidean":
        distances = cost_of(differences, cost)[..., None]
        return torch.where(distances > 0, differences / distances, 0)
    return differences.sign() if cost == "manhattan" else 2 * differences


def hard_block(job: Block) -> Tensor:
    x, y, rows = job.x, job.y, []
    for index in range(len(x)):
        lengths = None if job.x_lengths is None else job.x_lengths[index].expand(len(y))
        copies = x[index].expand(len(y), -1, -1)
        row = Job(copies, y, lengths, job.y_lengths, job.cost, gamma=0, band=job.band, want="value")
        rows.append(align(row).values)
    return torch.stack(rows).to(x.dtype)


def align(job: Job, moves: tuple[tuple[int, int], ...] | None = None) -> Results:
    """`moves` replace those of the job's pattern."""
    check_job(job)
    x, y, x_lengths, y_lengths, cost, gamma, band, want, *_ = job
    rule = Rule(steps_of(job), moves or MOVES[job.pattern], gamma)
    results = values, x_result, y_result = new_results(
        job, lambda shape, dtype: job.x.new_zeros(shape, dtype=dtype)
    )
    if not len(x):
        return results
    diagonals = Diagonals(x, y, x_lengths, y_lengths, band)
    if want != "value":
        size = 3 * values.itemsize * len(x) * sum(diagonals.widths)
        check_fits("the backward pass of the portable path", size, x.device)

    costs: Iterable[Tensor]
    if y is None:
        costs, _, poisoned = given_costs(diagonals, x)
    else:
        x = Series(x.to(values.dtype), x_lengths).zero_padded()
        y = Series(y.to(values.dtype), y_lengths).zero_padded()
        poisoned = x.isnan().any((1, 2)) | y.isnan().any((1, 2))
        every = map(diagonals.cells, range(diagonals.count))
        costs = (usable(cost_of(_differences(x, y, cells), cost), cells.inside) for cells in every)
    reached, shares = sweep_forward(diagonals, costs, rule, x, keep=want != "value")
    values.copy_(reached).masked_fill_(poisoned | ~diagonals.valid, math.nan)
    if want == "value":
        return results

    x_gradient, y_gradient = (
        torch.zeros_like(series) for series in ((x, y) if y is not None else (values, values))
    )
    shares = shares._replace(ends=torch.where(values.isnan(), 0, shares.ends))
    for d, weights in sweep_backward(diagonals, shares, rule, want):
        cells = diagonals.cells(d)
        if want == "path":
            x_result[:, d] = torch.where(weights > 0, cells.rows, -1).amax(1)
        elif want != "gradient":
            x_result.flatten(1).scatter_add_(
                1, cells.rows * x_result.shape[2] + cells.columns, weights.to(x_result)
            )
        elif y is not None:
            pulls = torch.where(weights[..., None] > 0, _slope_of(_differences(x, y, cells), cost), 0)
            pulls *= weights[..., None]
            x_gradient.scatter_add_(1, cells.rows[..., None].expand_as(pulls), pulls)
            y_gradient.scatter_add_(1, cells.columns[..., None].expand_as(pulls), -pulls)
    if want == "gradient":
        x_result.copy_(x_gradient)
        y_result.copy_(y_gradient)
    settle_non_finite(job, results)
    return results
