"""What every GPU kernel of alignment is made of: the band, a tile's costs, and the recurrence inside a tile.

    R[i, j] = cost + lowest - gamma * ln(sum of exp((lowest - R) / gamma) at [i-1, j-1], [i-1, j], [i, j-1])

R is float64, so the differences are exact enough however long the path and however small gamma. They go
through exp and log in the input's precision, which for float32 is cheap on a GPU. The three terms'
fractions of their sum, the *transitions*, are the chances that a path came that way, and the backward pass
only multiplies by them.

The other patterns add a penalty, or the cost once more, to these options. `lines` shares `cell_value`.

A NaN passes to all three successors, so it reaches the last cell, and in the backward pass every cell.

A step loads what the next one needs, so that it does not wait for memory.

Both work on blocks [terms of a sum, results of a lane, lanes], so that no sum crosses lanes, and load the
next block before they use this one. A *side* is a pointer to its first frame, and the number of its frames.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Band(NamedTuple):
    last_row: tl.tensor
    last_column: tl.tensor
    reach: tl.tensor


@triton.jit
def band_of(rows: tl.tensor, columns: tl.tensor, width: tl.tensor) -> Band:
    last_row, last_column = rows - 1, columns - 1
    reach = tl.maximum(width * tl.minimum(last_row, last_column), tl.maximum(last_row, last_column) // 2)
    return Band(last_row, last_column, reach)


@triton.jit
def tiles_on(band: Band, diagonal: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The first and the last row of tiles that meets the band on a diagonal of tiles."""
    centre = band.last_row * diagonal * TILE
    divisor = tl.maximum(TILE * (band.last_row + band.last_column), 1)
    first = (tl.maximum(centre - (TILE - 1) * band.last_column - band.reach, 0) + divisor - 1) // divisor
    last = (centre + (TILE - 1) * band.last_row + band.reach) // divisor
    return (
        tl.maximum(first, diagonal - band.last_column // TILE),
        tl.minimum(last, tl.minimum(diagonal, band.last_row // TILE)),
    )


@triton.jit
def has_tile(band: Band, top: tl.tensor, left: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Whether `tiles_on` counts the tile that begins at this cell."""
    offset = left * band.last_row - top * band.last_column
    exists = (top >= 0) & (left >= 0) & (top <= band.last_row) & (left <= band.last_column)
    return (
        exists
        & (offset - (TILE - 1) * band.last_column <= band.reach)
        & (offset + (TILE - 1) * band.last_row >= -band.reach)
    )


@triton.jit
def columns_in(band: Band, row: tl.tensor, left: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Of that many columns from `left` on, the first that each row keeps and the one after its last."""
    centre, divisor = row * band.last_column, tl.maximum(band.last_row, 1)
    first = (tl.maximum(centre - band.reach, 0) + divisor - 1) // divisor - left
    end = tl.where(band.last_row == 0, columns, (centre + band.reach) // divisor + 1 - left)
    end = tl.where(row <= band.last_row, tl.minimum(tl.maximum(end, 0), columns), 0)
    return tl.minimum(tl.maximum(first, 0), columns).to(tl.int32), end.to(tl.int32)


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


class Rule(NamedTuple):
    """The options that are numbers, so that no value of theirs compiles another kernel."""

    penalty: tl.tensor
    beginning: tl.tensor  # What it costs to begin past the first column: 0 or inf.


@triton.jit
def cell_value(cost: tl.tensor, options: tl.tuple, smoothing: tl.tuple, SOFT: tl.constexpr) -> tl.tuple:
    """R, and each option's term, for `transitions_of`. Two or three options, in the order of ties."""
    FLOAT: tl.constexpr = cost.dtype
    per_bit, bits_per_unit = smoothing
    lowest = options[0]
    for move in tl.static_range(len(options) - 1, 0, -1):  # `tl.minimum` is slow in float64.
        lowest = tl.where(options[move] < lowest, options[move], lowest)
    value = lowest + cost.to(tl.float64)
    if SOFT:  # Where no path arrives, inf - inf must not count.
        parts = [
            tl.where(option == lowest, 1, tl.exp2(((lowest - option) * bits_per_unit).to(FLOAT)))
            for option in options
        ]
        value -= per_bit * tl.log2(_total(parts)).to(tl.float64)
    else:
        parts = [(option == lowest).to(FLOAT) for option in options]
    return value, parts


@triton.jit
def transitions_of(parts: tl.tuple, SOFT: tl.constexpr) -> tl.tuple:
    """The chance that a path came by each option."""
    if SOFT:  # A biased quotient would drain or swell the adjoint along a long path.
        total = _total(parts)
        inverse = tl.div_rn(1.0, total) if total.dtype.is_fp32() else 1 / total
        return [part * inverse for part in parts]
    else:
        second = tl.where(parts[1] > 0, 1 - parts[0], 0)
        return (parts[0], second) if len(parts) == 2 else (parts[0], second, 1 - parts[0] - second)


@triton.jit
def _total(parts: tl.tuple) -> tl.tensor:
    return parts[0] + parts[1] if len(parts) == 2 else parts[0] + parts[2] + parts[1]


@triton.jit
def sweep_forward(
    entering: Entering,
    cells: Cells,
    bottom: Edge,
    ends: Edge,
    transitions: tl.tensor,
    smoothing: tl.tuple,
    rule: Rule,
    begins: tl.tensor,
    SOFT: tl.constexpr,
    PATTERN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """R in the tile's last column.

    If `transitions` is None, `bottom` gets R in the last row, and so does `ends` unless it is None. Otherwise
    `transitions` gets three planes, in the order of the steps. `begins` marks the pair's first row, where the
    diagonal stands for a path's beginning.
    """
    costs, first, end, rows, columns = cells.costs, cells.first, cells.end, cells.rows, cells.columns
    corner, top, has_top, left = entering.corner, entering.top.pointer, entering.top.exists, entering.left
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

        options = diagonal, up, left
        if PATTERN != "plain":
            again = tl.where(begins, 0, cost).to(tl.float64) if PATTERN == "symmetric2" else 0.0
            options = diagonal + again, up + rule.penalty, left + rule.penalty
        value, parts = cell_value(tl.where(cost == -INF, float("nan"), cost), options, smoothing, SOFT)
        if not SOFT:
            together = diagonal + left + up
            value = tl.where(together == together, value, together)

        inside = (column >= 0) & (column < columns)
        if transitions is not None:
            by_diagonal, by_up, by_left = transitions_of(parts, SOFT)
            at = transitions + ((step & (TILE - 1)) * TILE + lane)
            tl.store(at, by_diagonal, inside)
            tl.store(at + TILE * TILE, by_up, inside)
            tl.store(at + 2 * TILE * TILE, by_left, inside)
        else:
            tl.store(bottom.pointer + column, value, inside & is_last)
            if ends is not None:
                tl.store(ends.pointer + column, value, inside & ends.exists & (lane == rows - 1))
        diagonal, left = up, tl.where(inside, value, left)
        if PATTERN != "plain":
            diagonal = tl.where(begins, rule.beginning, diagonal)
        column, step = next_column, next_step
    return left


@triton.jit
def sweep_backward(
    bottom: Edge,
    ends: Edge,
    right: tl.tensor,
    top: Edge,
    transitions: tl.tensor,
    extent: tl.tuple,
    weights: tl.tensor,
    doubles: tl.tensor,
    row_numbers: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The adjoints out of the tile's left side, from those into its `bottom` and its `right` side.

    `ends`, unless it is None, has the chance that a path ends in each cell of the last row.
    `top` gets the adjoints out of the first row, from column -1 on.
    `weights` points at each row, and gets each cell's probability; or, if `row_numbers` is not None,
    the cells on the path get those. In the rows that `doubles` marks, paths that come diagonally count twice.
    """
    rows, columns = extent
    lane = tl.arange(0, TILE)
    below, is_first, is_last = tl.minimum(lane + 1, TILE - 1), (lane == 0) & top.exists, lane == TILE - 1
    end = tl.where(lane < rows, columns, 0)
    to_left = right
    to_diagonal, to_above = tl.full((TILE,), 0, right.dtype), tl.full((TILE,), 0, right.dtype)

    # A lane outside the tile hands its adjoint to the left, untouched. The first step only loads.
    step, inside = rows + columns - 1, lane < 0
    by_diagonal, by_up, by_left, entering = to_above, to_above, to_above + 1, tl.full((), 0, right.dtype)
    column = step - lane
    while step >= -1:
        adjoint = to_left + tl.where(is_last, entering, tl.gather(to_above, below, 0))
        to_above = adjoint * by_up + to_diagonal
        to_diagonal, to_left = adjoint * by_diagonal, adjoint * by_left
        if row_numbers is None:
            weight = adjoint if doubles is None else tl.where(doubles, adjoint + to_diagonal, adjoint)
            tl.store(weights + column, weight, inside)
        else:
            tl.store(weights + column, row_numbers, inside & (adjoint > 0))
        tl.store(top.pointer + column, to_above, is_first & (column < columns))

        step, column = step - 1, column - 1
        inside = (column >= 0) & (column < end)
        at = transitions + ((step & (TILE - 1)) * TILE + lane)
        by_diagonal, by_up = tl.load(at, inside, 0), tl.load(at + TILE * TILE, inside, 0)
        by_left = tl.load(at + 2 * TILE * TILE, inside, 1)
        last_column = step - (TILE - 1)
        entering = tl.load(bottom.pointer + last_column, bottom.exists & (last_column >= 0), 0)
        if ends is not None:
            to_left += tl.load(ends.pointer + column, inside & ends.exists & (lane == rows - 1), 0)
    return to_left


TERMS = tl.constexpr(4)


@triton.jit
def fill_costs(
    costs: tl.tensor,
    x_side: tl.tuple,
    y_side: tl.tuple,
    channels: tl.tensor,
    COST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write `costs` [TILE, TILE]."""
    ROWS: tl.constexpr = min(TILE, 16)
    x, rows = x_side
    y, columns = y_side
    column, term = _indices(TILE)[None, :], _indices(TERMS)[:, None, None]
    y_block, y_exists = (column * channels)[None] + term, (column < columns)[None]
    done = 0
    while done < rows:
        row = done + _indices(ROWS)[:, None]
        x_block, x_exists = (row * channels)[None] + term, (row < rows)[None]
        next_a = _load(x, x_block, x_exists & (term < channels))
        next_b = _load(y, y_block, y_exists & (term < channels))
        total, start = tl.full((ROWS, TILE), 0, next_a.dtype), 0
        while start < channels:
            # An infinite frame costs inf, even against another one. Only a NaN gives NaN.
            difference = tl.where(next_a == -INF, INF, next_a) - tl.where(next_b == INF, -INF, next_b)
            start += TERMS
            more = term < channels - start
            next_a = _load(x + start, x_block, x_exists & more)
            next_b = _load(y + start, y_block, y_exists & more)
            total += tl.sum(tl.abs(difference) if COST == "manhattan" else difference * difference, 0)
        if COST == "euclidean":
            total = tl.sqrt(total)
        tl.store(costs + _flat(row * TILE + column), _flat(total))
        done += ROWS


@triton.jit
def add_gradient(
    gradient: tl.tensor,
    own_side: tl.tuple,
    other_side: tl.tuple,
    channels: tl.tensor,
    weights: tl.tensor,
    costs: tl.tensor,
    OWN_STRIDE: tl.constexpr,
    COST: tl.constexpr,
    SKIPS: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Add the gradient of the weighted costs in one side's frames, which lie `OWN_STRIDE` apart in a tile."""
    OTHER_STRIDE: tl.constexpr = TILE // OWN_STRIDE
    own, own_count = own_side
    other, other_count = other_side
    frame, term = _indices(TILE)[None, :], _indices(TERMS)[:, None, None]
    cells, own_exists = frame[None] * OWN_STRIDE + term * OTHER_STRIDE, (frame < own_count)[None]
    done = 0
    while done < channels:
        channel = done + _indices(CHANNELS)[:, None]
        at, exists = frame * channels + channel, (frame < own_count) & (channel < channels)
        block, block_exists = term * channels + channel[None], (channel < channels)[None]
        a, more = _load(own, at, exists)[None], term < other_count
        next_b = _load(other, block, block_exists & more)
        next_weight = _load(weights, cells, own_exists & more)
        total, start = tl.full((CHANNELS, TILE), 0, a.dtype), 0
        while start < other_count:
            weight, slope = next_weight, a - next_b
            if COST == "euclidean":
                distance = _load(costs + start * OTHER_STRIDE, cells, own_exists & more)
                weight /= tl.where(distance > 0, distance, INF)
            elif COST == "manhattan":
                slope = tl.where(slope > 0, 1.0, tl.where(slope < 0, -1.0, 0.0))
            if SKIPS:  # A frame that no path meets may be infinite.
                slope = tl.where(weight == 0, 0, slope)
            start += TERMS
            more = term < other_count - start
            next_b = _load(other + start * channels, block, block_exists & more)
            next_weight = _load(weights + start * OTHER_STRIDE, cells, own_exists & more)
            total += tl.sum(weight * slope, 0)
        total *= 2 if COST == "sqeuclidean" else 1
        targets, wanted = gradient + _flat(at), _flat(exists)
        tl.store(targets, tl.load(targets, wanted) + _flat(total), wanted)
        done += CHANNELS


@triton.jit
def _indices(COUNT: tl.constexpr) -> tl.tensor:
    """A range that the compiler takes as scattered. It would lay the lanes along any axis that is not."""
    return tl.max_contiguous(tl.arange(0, COUNT), 1)


@triton.jit
def _flat(block: tl.tensor) -> tl.tensor:
    """A flat access has its lanes along the block's last axis. Otherwise, Triton's versions disagree."""
    return tl.reshape(block, (block.numel,))


@triton.jit
def _load(origin: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    FLAT: tl.constexpr = (offsets.numel,)
    return tl.reshape(tl.load(origin + tl.reshape(offsets, FLAT), tl.reshape(mask, FLAT), 0), offsets.shape)
