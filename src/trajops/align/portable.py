"""The portable bodies: the recurrence in torch's ops, one anti-diagonal of every pair at a time.

The sweeps change no tensor in place, so autograd can differentiate them to any order.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops.align.op import (
    MOVES,
    AlignJob,
    AlignResults,
    BlockJob,
    band_width,
    check_job,
    new_results,
    padded_sizes,
    settle_non_finite,
)
from trajops.align.series import Series, cost_of

_LONGEST_MOVE = 3  # In diagonals.


class DiagonalCells(NamedTuple):
    """One anti-diagonal, [B, width]. Places that are not `inside` point at some real cell."""

    rows: Tensor
    columns: Tensor
    inside: Tensor


class Diagonals:
    """Where each pair's band lies on each anti-diagonal. The widths do not depend on the lengths."""

    def __init__(
        self,
        x: Tensor,
        y: Tensor | None,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        band: int | None,
    ) -> None:
        batch, rows, columns = padded_sizes(x, y)
        band = band_width(band, rows, columns)
        n = x.new_full((batch,), rows, dtype=torch.int64) if x_lengths is None else x_lengths
        m = x.new_full((batch,), columns, dtype=torch.int64) if y_lengths is None else y_lengths
        self.valid = (n >= 1) & (n <= rows) & (m >= 1) & (m <= columns)
        self.last_row, self.last_column = n.clamp(1, rows)[:, None] - 1, m.clamp(1, columns)[:, None] - 1
        self.count = rows + columns - 1
        self.widths = [min(d + 1, self.count - d, rows, columns, band + 1) for d in range(self.count)]
        self.places = torch.arange(max(self.widths), device=x.device)

        # The band keeps |j * last_row - i * last_column| <= reach.
        shorter, longer = self.last_row.minimum(self.last_column), self.last_row.maximum(self.last_column)
        reach = torch.maximum(band * shorter, longer // 2)
        d, divisor = torch.arange(self.count, device=x.device), (shorter + longer).clamp(min=1)
        self.first = torch.maximum(-((reach - d * self.last_row) // divisor), d - self.last_column).clamp(
            min=0
        )
        self.last = torch.minimum((d * self.last_row + reach) // divisor, d.minimum(self.last_row))

    def cells(self, d: int) -> DiagonalCells:
        rows = self.first[:, d, None] + self.places[: self.widths[d]]
        columns = (d - rows).clamp(min=0).minimum(self.last_column)
        return DiagonalCells(rows.minimum(self.last_row), columns, rows <= self.last[:, d, None])

    def padded_width(self, d: int) -> int:
        """With a place outside at either end."""
        return (self.widths[d] if d >= 0 else 0) + 2

    def sources(self, d: int, move: tuple[int, int]) -> Tensor:
        """The padded place, on its own diagonal, of the cell that lies `move` before each of diagonal d."""
        earlier, rows = d - sum(move), self.first[:, d, None] + self.places[: self.widths[d]]
        return (rows - move[0] + 1 - self.first[:, max(earlier, 0), None]).clamp(
            0, self.padded_width(earlier) - 1
        )

    def ends(self, open_end: bool) -> Tensor:
        """[B, count]: the padded place on each diagonal where a path may end, or 0, which is outside."""
        d, final = torch.arange(self.count, device=self.first.device), self.last_row + self.last_column
        allowed = (d <= final) & (d >= (self.last_row if open_end else final))
        return torch.where(allowed, self.last_row - self.first + 1, 0)


class Recurrence(NamedTuple):
    """The recurrence. Autograd may follow a penalty that is a tensor."""

    steps: AlignJob
    moves: tuple[tuple[int, int], ...]
    gamma: float


class Transitions(NamedTuple):
    moves: list[Tensor]  # For each diagonal, [move, B, width]: the chance that a path came that way.
    ends: Tensor  # [count, B]: the chance that it ends on that diagonal.


def _soft_minimum(options: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The soft minimum over the first axis, and each option's softmax weight."""
    lowest = options.detach().amin(0)
    if gamma == 0:
        best = options == lowest
        return lowest, (best & (best.cumsum(0) == 1)).to(options.dtype)
    unreached = lowest == math.inf
    weights = torch.exp((lowest.masked_fill(unreached, 0) - options) / gamma)
    total = weights.sum(0) + unreached
    return lowest - gamma * total.log(), weights / total


def sweep_forward(
    diagonals: Diagonals, costs: Iterable[Tensor], rule: Recurrence, like: Tensor, keep: bool
) -> tuple[Tensor, Transitions]:
    """The values, and with `keep` the transitions. `costs` are inf outside the band."""
    steps, ends = rule.steps, diagonals.ends(rule.steps.open_end)
    nothing = like.new_full((len(like), 2), math.inf, dtype=wide_dtype(like.device))
    recent, endings, kept = [nothing] * _LONGEST_MOVE, [], []
    for d, cost in enumerate(costs):
        options = [recent[-sum(move)].gather(1, diagonals.sources(d, move)) for move in rule.moves]
        diagonal_extra = cost if steps.pattern == "symmetric2" else 0
        options = [
            option + (diagonal_extra if move == (1, 1) else steps.penalty)
            for option, move in zip(options, rule.moves, strict=True)
        ]
        if d == 0 or steps.open_begin:
            options.insert(0, torch.zeros_like(cost).masked_fill(diagonals.cells(d).rows > 0, math.inf))
        lowest, transitions = _soft_minimum(torch.stack(options), rule.gamma)
        recent = [*recent[1:], pad(lowest + cost, (1, 1), value=math.inf)]
        endings.append(recent[-1].gather(1, ends[:, d, None])[:, 0])
        if keep:
            kept.append(transitions[-len(rule.moves) :])
    values, end_weights = _soft_minimum(torch.stack(endings), rule.gamma)
    return values, Transitions(kept, torch.where(values < math.inf, end_weights, 0))


def sweep_backward(
    diagonals: Diagonals,
    transitions: Transitions,
    rule: Recurrence,
    mode: str,
    added: Iterator[Tensor] | None = None,
) -> Iterator[tuple[int, Tensor]]:
    """From the last diagonal to the first: each cell's probability, or the gradient in its cost.

    It uses up `transitions.moves`. `added` gives, for each diagonal, more to pass back along each move.
    """
    ends, doubled = diagonals.ends(rule.steps.open_end), rule.steps.pattern == "symmetric2"

    def zeros(d: int) -> Tensor:
        return transitions.ends.new_zeros(len(ends), diagonals.padded_width(d))

    pending = [zeros(diagonals.count - back) for back in range(_LONGEST_MOVE, 0, -1)]
    for d in reversed(range(diagonals.count)):
        weights = pending.pop().scatter_add(1, ends[:, d, None], transitions.ends[d, :, None])[:, 1:-1]
        adjoints = transitions.moves.pop() * weights
        adjoints = adjoints if added is None else adjoints + next(added)
        yield d, weights + adjoints[0] if doubled and mode in ("gradient", "weights") else weights
        pending.insert(0, zeros(d - _LONGEST_MOVE))
        for move, adjoint in zip(rule.moves, adjoints, strict=True):
            pending[-sum(move)] = pending[-sum(move)].scatter_add(1, diagonals.sources(d, move), adjoint)


def transition_changes(
    diagonals: Diagonals,
    transitions: Transitions,
    rule: Recurrence,
    directions: Iterable[Tensor],
    doubled: bool,
) -> Transitions:
    """The transitions' derivative as each cell's cost moves along `directions`.

    With `doubled`, it moves twice as far for a path that enters the cell diagonally. The *rates* are the
    derivatives of the soft minima.
    """
    ends = diagonals.ends(rule.steps.open_end)
    recent, endings, changes = [transitions.ends.new_zeros(len(ends), 2)] * _LONGEST_MOVE, [], []
    for d, (direction, transition) in enumerate(zip(directions, transitions.moves, strict=True)):
        first, *others = (recent[-sum(move)].gather(1, diagonals.sources(d, move)) for move in rule.moves)
        rates = torch.stack([first + direction if doubled else first, *others])
        mean = (transition * rates).sum(0)
        changes.append(transition * (mean - rates) / rule.gamma)
        recent = [*recent[1:], pad(mean + direction, (1, 1))]
        endings.append(recent[-1].gather(1, ends[:, d, None])[:, 0])
    rates = torch.stack(endings)
    return Transitions(changes, transitions.ends * ((transitions.ends * rates).sum(0) - rates) / rule.gamma)


def usable(costs: Tensor, inside: Tensor) -> Tensor:
    return torch.where(inside & (costs > -math.inf), costs, math.inf)


def given_costs(diagonals: Diagonals, costs: Tensor) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
    """Each diagonal's costs, their places in the flattened matrix, and the pairs that hold NaN or -inf."""
    rows, columns, inside = (
        torch.cat(parts, 1) for parts in zip(*map(diagonals.cells, range(diagonals.count)), strict=True)
    )
    places = rows * costs.shape[2] + columns
    chosen = costs.flatten(1).gather(1, places).to(wide_dtype(costs.device))
    return usable(chosen, inside).split(diagonals.widths, 1), places, (inside & ~(chosen > -math.inf)).any(1)


def _differences(x: Tensor, y: Tensor, cells: DiagonalCells) -> Tensor:
    pairs = torch.arange(len(x), device=x.device)[:, None]
    return x[pairs, cells.rows] - y[pairs, cells.columns]


def _slope_of(differences: Tensor, cost: str) -> Tensor:
    if cost == "euclidean":
        distances = cost_of(differences, cost)[..., None]
        return torch.where(distances > 0, differences / distances, 0)
    return differences.sign() if cost == "manhattan" else 2 * differences


def hard_block(job: BlockJob) -> Tensor:
    x, y, rows = job.x, job.y, []
    for index in range(len(x)):
        lengths = None if job.x_lengths is None else job.x_lengths[index].expand(len(y))
        copies = x[index].expand(len(y), -1, -1)
        row = AlignJob(copies, y, lengths, job.y_lengths, job.cost, gamma=0, band=job.band, mode="value")
        rows.append(align(row).values)
    return torch.stack(rows).to(x.dtype)


def align(job: AlignJob, moves: tuple[tuple[int, int], ...] | None = None) -> AlignResults:
    """`moves` replace the moves of the job's pattern."""
    check_job(job)
    x, y, x_lengths, y_lengths, cost, gamma, band, mode, *_ = job
    rule = Recurrence(job, moves or MOVES[job.pattern], gamma)
    results = values, x_result, y_result = new_results(
        job, lambda shape, dtype: job.x.new_zeros(shape, dtype=dtype)
    )
    if not len(x):
        return results
    diagonals = Diagonals(x, y, x_lengths, y_lengths, band)
    if mode != "value":
        size = 3 * values.itemsize * len(x) * sum(diagonals.widths)
        check_fits("the backward pass of the portable path", size, x.device)

    costs: Iterable[Tensor]
    if y is None:
        costs, _, is_nan = given_costs(diagonals, x)
    else:
        x = Series(x.to(values.dtype), x_lengths).zero_padded()
        y = Series(y.to(values.dtype), y_lengths).zero_padded()
        is_nan = x.isnan().any((1, 2)) | y.isnan().any((1, 2))
        every = map(diagonals.cells, range(diagonals.count))
        costs = (usable(cost_of(_differences(x, y, cells), cost), cells.inside) for cells in every)
    reached, transitions = sweep_forward(diagonals, costs, rule, x, keep=mode != "value")
    values.copy_(reached).masked_fill_(is_nan | ~diagonals.valid, math.nan)
    if mode == "value":
        return results

    x_gradient, y_gradient = (
        torch.zeros_like(series) for series in ((x, y) if y is not None else (values, values))
    )
    transitions = transitions._replace(ends=torch.where(values.isnan(), 0, transitions.ends))
    for d, weights in sweep_backward(diagonals, transitions, rule, mode):
        cells = diagonals.cells(d)
        if mode == "path":
            x_result[:, d] = torch.where(weights > 0, cells.rows, -1).amax(1)
        elif mode != "gradient":
            x_result.flatten(1).scatter_add_(
                1, cells.rows * x_result.shape[2] + cells.columns, weights.to(x_result)
            )
        elif y is not None:
            terms = torch.where(weights[..., None] > 0, _slope_of(_differences(x, y, cells), cost), 0)
            terms *= weights[..., None]
            x_gradient.scatter_add_(1, cells.rows[..., None].expand_as(terms), terms)
            y_gradient.scatter_add_(1, cells.columns[..., None].expand_as(terms), -terms)
    if mode == "gradient":
        x_result.copy_(x_gradient)
        y_result.copy_(y_gradient)
    settle_non_finite(job, results)
    return results
