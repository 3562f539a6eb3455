"""How a group of pairs lies across the vector lanes.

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

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.launch import Typed, Values
from trajops._runtime.cpu.span import Span

ROW_BLOCK = 4  # Rows whose costs are summed in registers together.

# A strip's record: its passes, those of them in which no lane leaves its band, and its first checkpoint.
START, STOP, INNER_START, INNER_STOP, CHECKPOINT, STRIP_FIELDS = range(6)
# A pair's record: the strip, the pass, the row and the lane of its last cell.
END_STRIP, END_PASS, END_ROW, END_LANE, END_FIELDS = range(5)


class Geometry(NamedTuple):
    """The layout that all groups of a call share."""

    depth: int
    most_rows: int  # Of a level.
    tile_passes: int
    in_panels: bool  # See `many_channels.py`.
    keep: bool  # Whether to keep work for the backward sweep: all costs with panels, and else all terms.


class Problem(NamedTuple):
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
    want: int
    values: Typed
    x_result: Typed  # x's gradient, or the alignment.
    y_result: Typed
    # Where the costs come from: one is True. The others are None, so that their code is not compiled.
    given: bool | None  # See `matrices.py`.
    packed: bool | None  # See `few_channels.py`.
    panels: bool | None  # See `many_channels.py`.


class Shape(NamedTuple):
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


class Tables(NamedTuple):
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


class Memory(NamedTuple):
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


class Tile(NamedTuple):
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
def column_at(shape: Shape, column: int) -> int:
    """Where a shifted column of the group's first pair lies."""
    return (column & 1) * shape.odd_at + (shape.passes - 1 - (column >> 1)) * shape.pairs


@inline
def rows_of_lane(problem: Problem, shape: Shape, tables: Tables, strip: int, lane: int) -> tuple[int, int]:
    """The first of a lane's rows in a strip, counted through the batch, and how many of them exist."""
    pair, top = tables.pair[lane], tables.row[lane] + strip * shape.depth * shape.rows
    height = min(shape.rows, max(problem.x_lengths[pair] - top, 0))
    return pair * problem.padded_rows + top, height if lane & (shape.pairs - 1) < shape.members else 0
