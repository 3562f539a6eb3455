"""The recurrence inside a tile. A lane carries a row, and at step s lane i is in column s - i.

    R[i, j] = cost + lowest - gamma * ln(sum of exp((lowest - R) / gamma) at [i-1, j-1], [i-1, j], [i, j-1])

R is float64, so the differences are exact enough however long the path and however small gamma. They go
through exp and log in the input's precision, which for float32 is cheap on a GPU. The three terms'
shares of their sum are the chances that a path came that way, and the backward pass only multiplies by them.

A NaN passes to all three successors, so it reaches the last cell, and in the backward pass every cell.

A step loads what the next one needs, so that it does not wait for memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


class Edge(NamedTuple):
    """A row that a tile shares with the one above or below it."""

    pointer: tl.tensor
    exists: tl.tensor


class Entering(NamedTuple):
    """R just outside a tile."""

    corner: tl.tensor
    top: Edge
    left: tl.tensor


class Cells(NamedTuple):
    costs: tl.tensor  # A pointer to each row.
    first: tl.tensor  # The band keeps each row's columns from this one to before `end`.
    end: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def sweep_forward(
    entering: Entering,
    cells: Cells,
    bottom: Edge,
    shares: tl.tensor,
    smoothing: tl.tuple,
    SOFT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """R in the tile's last column.

    If `shares` is None, `bottom` gets R in the last row. Otherwise `shares` gets three planes, in the order
    of the steps.
    """
    costs, first, end, rows, columns = cells.costs, cells.first, cells.end, cells.rows, cells.columns
    corner, top, has_top, left = entering.corner, entering.top.pointer, entering.top.exists, entering.left
    FLOAT: tl.constexpr = costs.dtype.element_ty
    per_bit, bits_per_unit = smoothing
    lane = tl.arange(0, TILE)
    above, is_first, is_last = tl.maximum(lane - 1, 0), lane == 0, (lane == TILE - 1) & bottom.exists
    diagonal = tl.full((TILE,), corner, tl.float64)
    column, step, steps = -lane, 0, rows + columns - 1
    next_cost = tl.load(costs + column, (column >= first) & (column < end), INF)
    next_top = tl.load(top, has_top, INF)
    while step < steps:
        cost, up = next_cost, tl.where(is_first, next_top, tl.gather(left, above, 0))
        next_column, next_step = column + 1, step + 1
        next_cost = tl.load(costs + next_column, (next_column >= first) & (next_column < end), INF)
        next_top = tl.load(top + next_step, has_top & (next_step < columns), INF)

        lowest = tl.where(diagonal < left, diagonal, left)  # `tl.minimum` is slow in float64.
        lowest = tl.where(up < lowest, up, lowest)
        value = lowest + tl.where(cost == -INF, float("nan"), cost).to(tl.float64)
        if SOFT:  # Where no path arrives, inf - inf must not count.
            by_diagonal = tl.where(
                diagonal == lowest, 1, tl.exp2(((lowest - diagonal) * bits_per_unit).to(FLOAT))
            )
            by_up = tl.where(up == lowest, 1, tl.exp2(((lowest - up) * bits_per_unit).to(FLOAT)))
            by_left = tl.where(left == lowest, 1, tl.exp2(((lowest - left) * bits_per_unit).to(FLOAT)))
            total = by_diagonal + by_left + by_up
            value -= per_bit * tl.log2(total).to(tl.float64)
        else:
            together = diagonal + left + up
            value = tl.where(together == together, value, together)

        inside = (column >= 0) & (column < columns)
        if shares is not None:
            if SOFT:  # A biased quotient would drain or swell the flow along a long path.
                inverse = tl.div_rn(1.0, total) if FLOAT.is_fp32() else 1 / total
                by_diagonal, by_up, by_left = by_diagonal * inverse, by_up * inverse, by_left * inverse
            else:
                by_diagonal = (diagonal == lowest).to(FLOAT)
                by_up = tl.where(up == lowest, 1 - by_diagonal, 0)
                by_left = 1 - by_diagonal - by_up
            at = shares + ((step & (TILE - 1)) * TILE + lane)
            tl.store(at, by_diagonal, inside)
            tl.store(at + TILE * TILE, by_up, inside)
            tl.store(at + 2 * TILE * TILE, by_left, inside)
        else:
            tl.store(bottom.pointer + column, value, inside & is_last)
        diagonal, left = up, tl.where(inside, value, left)
        column, step = next_column, next_step
    return left


@triton.jit
def sweep_backward(
    bottom: Edge,
    right: tl.tensor,
    top: Edge,
    shares: tl.tensor,
    extent: tl.tuple,
    weights: tl.tensor,
    row_numbers: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The flows out of the tile's left side, from those into its `bottom` and its `right` side.

    `top` gets the flows out of the first row, from column -1 on.
    `weights` points at each row, and gets each cell's share of all paths; or, if `row_numbers` is not None,
    the cells on the path get those.
    """
    rows, columns = extent
    lane = tl.arange(0, TILE)
    below, is_first, is_last = tl.minimum(lane + 1, TILE - 1), (lane == 0) & top.exists, lane == TILE - 1
    end = tl.where(lane < rows, columns, 0)
    to_left = right
    to_diagonal, to_above = tl.full((TILE,), 0, right.dtype), tl.full((TILE,), 0, right.dtype)

    # A lane outside the tile hands its flow to the left, untouched. The first step only loads.
    step, inside = rows + columns - 1, lane < 0
    by_diagonal, by_up, by_left, entering = to_above, to_above, to_above + 1, tl.full((), 0, right.dtype)
    column = step - lane
    while step >= -1:
        flow = to_left + tl.where(is_last, entering, tl.gather(to_above, below, 0))
        to_above = flow * by_up + to_diagonal
        to_diagonal, to_left = flow * by_diagonal, flow * by_left
        if row_numbers is None:
            tl.store(weights + column, flow, inside)
        else:
            tl.store(weights + column, row_numbers, inside & (flow > 0))
        tl.store(top.pointer + column, to_above, is_first & (column < columns))

        step, column = step - 1, column - 1
        inside = (column >= 0) & (column < end)
        at = shares + ((step & (TILE - 1)) * TILE + lane)
        by_diagonal, by_up = tl.load(at, inside, 0), tl.load(at + TILE * TILE, inside, 0)
        by_left = tl.load(at + 2 * TILE * TILE, inside, 1)
        last_column = step - (TILE - 1)
        entering = tl.load(bottom.pointer + last_column, bottom.exists & (last_column >= 0), 0)
    return to_left
