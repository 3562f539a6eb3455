"""A matrix product for one thread, on a right operand packed into panels.

A *panel* is a strip of the right operand, a few vectors wide, with its rows end to end. A *tile* is a few
rows of the result under one panel; its sums stay in registers from the first term to the last.
"""

from typing import Any, NamedTuple

import numpy as np

from trajops._runtime.cpu.emit import transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import load_upto
from trajops._runtime.cpu.span import Span, lanes_of, splat, store
from trajops.rollout.recurrent._numba.tile import PANEL_VECTORS, TILE_ROWS, multiply_tile

# Numba compiles a routine again for each literal that it is given, but not for these.
ZERO: Any = np.int64(0)
ONE: Any = np.int64(1)


class Rows(NamedTuple):
    """A matrix whose rows are contiguous. With a stride of 0, one row stands for all."""

    data: Span
    stride: int


class Strided(NamedTuple):
    data: Span
    row_stride: int
    column_stride: int


class Panels(NamedTuple):
    data: Span
    depth: int  # The rows in a panel.


@inline
def panel_width(like: Span) -> int:
    return PANEL_VECTORS * lanes_of(like)


@inline
def in_panels(panels: Panels, row: int, column: int) -> Span:
    """Where an element lies."""
    width = panel_width(panels.data)
    return panels.data + (column // width * panels.depth + row) * width + column % width


@routine
def pack_row(panels: Panels, row: int, source: Span, begin: int, end: int) -> None:
    """Put those columns of `source` in one row of the panels."""
    for column in range(begin, end, lanes_of(source)):
        store(in_panels(panels, row, column), 0, load_upto(source, column, end))


@routine
def pack_transposed(panel: Span, source: Span, rows: int, depth: int) -> None:
    """Make one panel of the transpose of `source`, `[rows, depth]`."""
    lanes, width = lanes_of(source), panel_width(source)
    for row in range(0, rows, lanes):
        whole = depth - depth % lanes if row + lanes <= rows else 0
        for k in range(0, whole, lanes):
            transpose_square(panel + k * width + row, width, source + row * depth + k, depth)
        for k in range(whole, depth):
            store(panel, k * width + row, splat(panel, 0))
            for i in range(row, min(row + lanes, rows)):
                panel[k * width + i] = source[i * depth + k]


@routine
def multiply(
    result: Rows, addend: Rows, left: Strided, right: Panels, rows: int, columns: int, depth: int
) -> None:
    """result = addend + left @ right, written in whole vectors."""
    lanes, width = lanes_of(right.data), panel_width(right.data)
    for column in range(0, columns, width):
        vectors = min(PANEL_VECTORS, (columns - column + lanes - 1) // lanes)
        panel = Panels(right.data + column * right.depth, right.depth)
        row = 0
        while row < rows:
            # A last tile of one or two rows would wait on its loads, so the last two tiles share evenly.
            rest = rows - row
            height = rest if rest <= TILE_ROWS else min(TILE_ROWS, (rest + 1) // 2)
            multiply_tile(
                (height, vectors, depth),
                Rows(result.data + row * result.stride + column, result.stride),
                Rows(addend.data + row * addend.stride + column, addend.stride),
                Strided(left.data + row * left.row_stride, left.row_stride, left.column_stride),
                panel,
            )
            row += height
