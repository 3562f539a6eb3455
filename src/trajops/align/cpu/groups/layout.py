"""How a group of pairs lies across the vector lanes, and the working memory that follows from its sizes.

A group has `pairs` pairs with `depth` lanes each, and lane `level * pairs + pair` is one level of one pair.
Many short pairs take a lane each, and one long pair takes them all. A *strip* gives each level `rows`
consecutive rows. A *pass* does two columns of all those rows, and each level runs one pass behind the
level above, whose last row it needs:

    level 0   . . . . # #        pass 2 of a strip
              . . . . # #
    level 1   . . # #
              . . # #
    level 2   # #
              # #

Columns lie in memory backwards, the even ones and then the odd, so a plain load gives every lane its own
column. That holds for y, for its gradient, and for the *edge*: the last row computed in each column, which
a pass reads and overwrites. A pair's columns are shifted by 1 or 2, so that there is one before its first
and its last is odd. A *tile* is a run of passes of one strip.
"""

from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.launch import Typed, Values
from trajops._runtime.cpu.loops import ceil_div, fill_vectors
from trajops._runtime.cpu.span import Span, reinterpret
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops.align.cpu.cells import TERMS_PER_ROW, state_size
from trajops.align.cpu.job import GRADIENT, VALUE

ROW_BLOCK = 4  # Rows whose costs are summed in registers together.

# A strip's record: its passes, the passes in which no lane leaves its band, and its first checkpoint.
START, STOP, INNER_START, INNER_STOP, CHECKPOINT, STRIP_FIELDS = range(6)
# A pair's record: the strip, the pass, the row and the lane of its last cell.
END_STRIP, END_PASS, END_ROW, END_LANE, END_FIELDS = range(5)


class Geometry(NamedTuple):
    """The layout that all groups of a call share."""

    depth: int
    most_rows: int  # Of a level.
    tile_passes: int
    in_panels: bool  # See `channels.py`.
    keep: bool  # Whether to keep work for the backward sweep: all costs with panels, and else all terms.


class GroupOperands(NamedTuple):
    """A call's arguments and results."""

    x: Values  # Or the given costs.
    y: Values
    x_lengths: Span
    y_lengths: Span
    padded_rows: int
    padded_columns: int
    channels: int
    cost: int
    gamma: float
    band: int
    mode: int
    values: Typed
    x_result: Typed  # x's gradient, or the alignment.
    y_result: Typed
    # Where the costs come from: one is True. The others are None, so that their code is not compiled.
    given: bool | None  # See `costs.py`.
    packed: bool | None  # See `channels.py`.
    panels: bool | None  # See `channels.py`.


class GroupShape(NamedTuple):
    """A group's sizes."""

    members: int  # The pairs that it holds. The last group may have fewer than `pairs`.
    pairs: int
    depth: int
    strips: int
    rows: int
    stored_rows: int  # `rows` rounded up to whole row blocks, or with panels to whole vectors.
    column_size: int  # The stride of costs and weights, which lie as [column, row, lane].
    passes: int
    tile_passes: int
    odd_at: int  # The distance in memory from an even column to the odd one after it.
    window: int  # `odd_at` in a checkpoint's copy of the edge.
    in_panels: bool
    keeps_terms: bool  # Whether every cell's terms are kept, in place of checkpoints.
    keeps_costs: bool  # Whether every cell's costs are kept, beside the checkpoints.


class GroupTables(NamedTuple):
    """Where a group's cells are."""

    strips: Span
    ends: Span
    # For each lane: its pair's index in the batch, and its row and column in the first pass of strip 0.
    pair: Span
    row: Span
    column: Span
    # For each lane, while series are copied: where its run of elements starts, and how long it is.
    run_starts: Span
    run_lengths: Span
    # int32 [strip, row, first and last, lane]: the band, in steps. Pass p does steps 2p and 2p + 1.
    limits: Span


class GroupMemory(NamedTuple):
    """A group's floats."""

    x: Span  # [strip, row, channel, lane], or a panel for each strip and lane.
    y: Span  # [channel, columns]. With panels, this and the gradients are empty.
    x_gradient: Span
    y_gradient: Span
    states: Span
    edge_mantissas: Span
    edge_exponents: Span
    checkpoints: Span
    checkpoint_size: int
    workspaces: Span
    workspace_size: int
    # A tile's costs, with panels. They end its checkpoint if they are kept, and else a workspace.
    costs_size: int


class GroupTile(NamedTuple):
    strip: int
    start: int
    stop: int
    workspace: Span
    checkpoint: Span
    costs: Span
    terms: Span
    holds_an_end: bool  # Whether some pair's last cell lies in it.


@inline
def largest_of(x_lengths: Span, y_lengths: Span, members: Span, count: int) -> tuple[int, int]:
    rows = columns = 1
    for member in range(count):
        rows, columns = max(rows, x_lengths[members[member]]), max(columns, y_lengths[members[member]])
    return rows, columns


@inline
def column_shift(columns: int) -> int:
    return 2 - (columns & 1)


@inline
def column_at(shape: GroupShape, column: int) -> int:
    """Where a shifted column of the group's first pair lies."""
    return (column & 1) * shape.odd_at + (shape.passes - 1 - (column >> 1)) * shape.pairs


@inline
def rows_of_lane(
    problem: GroupOperands, shape: GroupShape, tables: GroupTables, strip: int, lane: int
) -> tuple[int, int]:
    """The first of a lane's rows in a strip, counted through the batch, and how many of them exist."""
    pair, top = tables.pair[lane], tables.row[lane] + strip * shape.depth * shape.rows
    height = min(shape.rows, max(problem.x_lengths[pair] - top, 0))
    return pair * problem.padded_rows + top, height if lane & (shape.pairs - 1) < shape.members else 0


class GroupOffsets(NamedTuple):
    """Where the parts of `GroupMemory` begin, and the sizes of those that repeat, in floats."""

    y: int
    gradients: int
    states: int
    mantissas: int
    exponents: int
    workspaces: int
    checkpoints: int
    workspace_size: int
    checkpoint_size: int
    costs_size: int


@inline
def strips_of(all_rows: int, depth: int, most_rows: int, in_panels: bool) -> tuple[int, int]:
    """The number of strips, and a level's rows. These are evened out, unless a panel needs whole vectors."""
    strips = ceil_div(all_rows, depth * most_rows)
    return strips, min(all_rows, most_rows) if in_panels else ceil_div(all_rows, depth * strips)


@inline
def shape_of(
    geometry: Geometry, lanes: int, mode: int, members: int, all_rows: int, columns: int
) -> GroupShape:
    depth, most_rows, tile_passes, in_panels, keep = geometry
    strips, rows = strips_of(all_rows, depth, most_rows, in_panels)
    block = max(ROW_BLOCK, in_panels * lanes)
    stored_rows = ceil_div(rows, block) * block
    passes = (columns >> 1) + depth
    return GroupShape(
        members=members,
        pairs=lanes // depth,
        depth=depth,
        strips=strips,
        rows=rows,
        stored_rows=stored_rows,
        # Odd numbers of vectors spread over the cache's sets, and a spare one lets copies overshoot.
        column_size=(stored_rows + 1) * lanes,
        odd_at=((ceil_div(passes + depth - 1, depth) + 1) | 1) * lanes,
        passes=passes,
        tile_passes=tile_passes,
        window=ceil_div(tile_passes + depth - 1, depth) * lanes,
        in_panels=in_panels,
        keeps_terms=keep and not in_panels and mode != VALUE,
        keeps_costs=keep and in_panels,
    )


@inline
def panel_size(shape: GroupShape, channels: int, lanes: int) -> int:
    return ceil_div(channels, lanes) * lanes * shape.stored_rows


@inline
def front_size(shape: GroupShape, lanes: int) -> int:
    """A workspace begins with a vector of columns, for costs or weights. A tile's terms follow."""
    return max(lanes, 4) * shape.column_size


@inline
def places_of(shape: GroupShape, lanes: int, channels: int, mode: int, workers: int) -> GroupOffsets:
    backward, per_float64 = mode != VALUE, 8 * lanes // VECTOR_BYTES
    if shape.in_panels:
        y = gradients = states = shape.strips * lanes * panel_size(shape, channels, lanes)
    else:
        y = shape.strips * shape.stored_rows * channels * lanes
        gradients = y + 2 * shape.odd_at * channels
        states = gradients * (1 + (mode == GRADIENT))
    costs_size = shape.in_panels * 2 * shape.tile_passes * shape.column_size
    terms_size = backward * shape.tile_passes * shape.rows * TERMS_PER_ROW * lanes
    border_size = backward * (state_size(shape.rows, lanes) + 2 * shape.window * (1 + per_float64))
    checkpoint_size = terms_size if shape.keeps_terms else border_size + shape.keeps_costs * costs_size
    workspace_size = front_size(shape, lanes) + terms_size + costs_size

    mantissas = states + shape.strips * state_size(shape.rows, lanes)
    exponents = mantissas + 2 * shape.odd_at
    workspaces = exponents + 2 * shape.odd_at * per_float64
    checkpoints = workspaces + workers * workspace_size
    return GroupOffsets(
        y=y,
        gradients=gradients,
        states=states,
        mantissas=mantissas,
        exponents=exponents,
        workspaces=workspaces,
        checkpoints=checkpoints,
        workspace_size=workspace_size,
        checkpoint_size=checkpoint_size,
        costs_size=costs_size,
    )


@inline
def bytes_of(places: GroupOffsets, lanes: int, tiles: int) -> int:
    return (places.checkpoints + tiles * places.checkpoint_size) // lanes * VECTOR_BYTES


@inline
def memory_in(floats: Span, places: GroupOffsets) -> GroupMemory:
    """Divide `floats` into a group's memory, and clear its gradients."""
    fill_vectors(floats + places.gradients, places.states - places.gradients, 0.0)
    return GroupMemory(
        x=floats,
        y=floats + places.y,
        x_gradient=floats + places.gradients,
        y_gradient=floats + places.gradients + places.y,
        states=floats + places.states,
        edge_mantissas=floats + places.mantissas,
        edge_exponents=reinterpret(floats + places.exponents, np.float64),
        checkpoints=floats + places.checkpoints,
        checkpoint_size=places.checkpoint_size,
        workspaces=floats + places.workspaces,
        workspace_size=places.workspace_size,
        costs_size=places.costs_size,
    )
