"""Matrix products on packed panels, a tile of registers at a time.

A *panel* is a strip of the right operand, a few vectors wide, with its rows end to end. A *tile* is a few
rows of the result under one panel; its sums stay in registers from the first term to the last.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.emit import Emitter, transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import load_upto
from trajops._runtime.cpu.span import Span, lanes_of, splat, store
from trajops._runtime.cpu.target import VECTOR_REGISTERS

# A tile's sums, one row of its panel and one factor fill the registers.
TILE_ROWS = 6
PANEL_VECTORS = 4 if VECTOR_REGISTERS == 32 else 2


def _emit_tile(emit: Emitter, height: int, vectors: int, depth: Any, operands: list[Any]) -> None:
    builder, lanes = emit.builder, emit.vector.lanes
    (result, result_stride), (addend, addend_stride), (left, left_stride, left_step), (panel, _) = (
        cgutils.unpack_tuple(builder, operand) for operand in operands
    )
    zero = ir.Constant(emit.context.get_value_type(emit.vector), None)
    sums = {(i, j): cgutils.alloca_once_value(builder, zero) for i in range(height) for j in range(vectors)}
    with cgutils.for_range(builder, depth) as loop:
        k = loop.index
        row = [emit.load(panel, emit.index(k, PANEL_VECTORS * lanes, j * lanes)) for j in range(vectors)]
        for i in range(height):
            factor = emit.broadcast(left, emit.index(i, left_stride, emit.index(k, left_step)))
            for j in range(vectors):
                builder.store(emit.fma(factor, row[j], builder.load(sums[i, j])), sums[i, j])
        latch = builder.block
    _keep_rolled(latch.terminator, builder.module)
    # Added last, so that a sum carried over many calls grows by blocks and loses fewer digits.
    for (i, j), total in sums.items():
        carried = emit.load(addend, emit.index(i, addend_stride, j * lanes))
        emit.store(
            result, emit.index(i, result_stride, j * lanes), builder.fadd(carried, builder.load(total))
        )


def _keep_rolled(branch: Any, module: Any) -> None:
    """Unrolling a tile's loop gains nothing, and takes LLVM seconds."""
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, module.add_metadata(["llvm.loop.unroll.disable"]))
    branch.set_metadata("llvm.loop", loop)


@intrinsic
def multiply_tile(typing: Any, shape: Any, result: Any, addend: Any, left: Any, right: Any) -> Any:
    """One tile of `multiply`, whose `shape` is its rows, its vectors and the depth.

    Each height and width gets a loop of its own, with no test inside.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sizes, *operands = values
        height, vectors, depth = cgutils.unpack_tuple(builder, sizes)
        emit = Emitter(context, builder, result.types[0])
        done = builder.append_basic_block("done")
        switch = builder.switch(emit.index(height, PANEL_VECTORS, vectors), done)
        for rows, width in itertools.product(range(1, TILE_ROWS + 1), range(1, PANEL_VECTORS + 1)):
            case = builder.append_basic_block(f"tile{rows}x{width}")
            switch.add_case(rows * PANEL_VECTORS + width, case)
            builder.position_at_end(case)
            _emit_tile(emit, rows, width, depth, operands)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.none(types.UniTuple(types.int64, 3), result, addend, left, right), build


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
