"""The inner loop of `matmul.py`, generated as LLVM instructions so that a tile's sums stay in registers."""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trajops._runtime.cpu.emit import Emitter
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
