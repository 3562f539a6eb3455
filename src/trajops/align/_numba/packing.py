"""Series with few channels, from a batch into a group's layout, and their gradients back."""

from trajops._runtime.cpu.emit import only_with, transpose_square
from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import clear_elements, load_upto, store_upto
from trajops._runtime.cpu.span import Span, itemsize_of, lanes_of, load, store
from trajops.align._numba.job import SQEUCLIDEAN
from trajops.align._numba.layout import Memory, Problem, Shape, Tables, rows_of_lane

_SHORT_RUN = 3  # Runs up to this length move faster element by element than by a transposition.
_FAR_FLOAT32, _FAR_FLOAT64 = 1e30, 1e290  # Finite, as is any difference from them: times 0 they give 0.


@routine
def _move_runs(
    batch: Span, group: Span, stride: int, length: int, tables: Tables, square: Span, factor: float
) -> None:
    """Move each lane's run of `batch` into that lane of `length` vectors of `group`, padded with zeros.

    With a `factor`, move them back instead, multiplied.
    """
    lanes, starts, lengths = lanes_of(batch), tables.run_starts, tables.run_lengths
    if length <= _SHORT_RUN:
        for k in range(length):
            vector = group + k * stride
            for lane in range(lanes):
                if not factor:
                    vector[lane] = batch[starts[lane] + k] if k < lengths[lane] else 0
                elif k < lengths[lane]:
                    batch[starts[lane] + k] = vector[lane] * factor
        return
    for at in range(0, length, lanes):
        count = min(lanes, length - at)
        if factor:
            for k in range(count):
                store(square, k * lanes, load(group, (at + k) * stride) * factor)
        else:
            for lane in range(lanes):
                store(square, lane * lanes, load_upto(batch + starts[lane], at, lengths[lane]))
        transpose_square(square, lanes, square, lanes)
        if factor:
            for lane in range(lanes):
                store_upto(batch + starts[lane], at, lengths[lane], load(square, lane * lanes))
        else:
            for k in range(count):
                store(group, (at + k) * stride, load(square, k * lanes))


@routine
def _move_series(
    problem: Problem,
    shape: Shape,
    tables: Tables,
    series: tuple[Span, Span, Span, Span],
    square: Span,
    factor: float,
) -> None:
    """`_move_runs` for all of x, a strip at a time, and all of y, a vector of columns at a time."""
    batch_x, batch_y, x, y = series
    lanes, channels, starts, lengths = lanes_of(x), problem.channels, tables.run_starts, tables.run_lengths
    for strip in range(shape.strips):
        for lane in range(lanes):
            first, height = rows_of_lane(problem, shape, tables, strip, lane)
            starts[lane], lengths[lane] = first * channels, height * channels
        size = shape.stored_rows * channels
        _move_runs(batch_x, x + strip * size * lanes, lanes, size, tables, square, factor)
    for odd in range(2):
        for vector in range(shape.odd_at // lanes):
            step = 2 * (shape.passes - 1 - vector * shape.depth) + odd
            for lane in range(lanes):
                pair, column = tables.pair[lane], tables.column[lane] + step
                exists = 0 <= column < problem.y_lengths[pair] and lane & (shape.pairs - 1) < shape.members
                starts[lane] = (pair * problem.padded_columns + column) * channels
                lengths[lane] = exists * channels
            place = y + odd * shape.odd_at + vector * lanes
            _move_runs(batch_y, place, 2 * shape.odd_at, channels, tables, square, -factor)


@only_with("packed")
@inline
def pack_series(problem: Problem, shape: Shape, tables: Tables, memory: Memory) -> None:
    """Rows that a lane lacks are put far from every frame, so that their cells need not be forbidden."""
    _move_series(problem, shape, tables, (problem.x, problem.y, memory.x, memory.y), memory.workspaces, 0.0)
    lanes, far = lanes_of(memory.x), _FAR_FLOAT32 if itemsize_of(memory.x) == 4 else _FAR_FLOAT64
    for strip in range(shape.strips):
        for lane in range(lanes):
            for row in range(rows_of_lane(problem, shape, tables, strip, lane)[1], shape.rows):
                memory.x[(strip * shape.stored_rows + row) * problem.channels * lanes + lane] = far


@only_with("packed")
@inline
def unpack_gradients(problem: Problem, shape: Shape, tables: Tables, memory: Memory) -> None:
    factor = 2.0 if problem.cost == SQEUCLIDEAN else 1.0
    gradients = problem.x_result, problem.y_result, memory.x_gradient, memory.y_gradient
    _move_series(problem, shape, tables, gradients, memory.workspaces, factor)


@inline
def clear_gradients(problem: Problem, shape: Shape, tables: Tables) -> None:
    """Clear the results whole if panels will add to them, and else only their padding."""
    x_size, y_size = problem.padded_rows * problem.channels, problem.padded_columns * problem.channels
    for member in range(shape.members):
        pair, spared = tables.pair[member], 0 if shape.in_panels else problem.channels
        x_from, y_from = problem.x_lengths[pair] * spared, problem.y_lengths[pair] * spared
        clear_elements(problem.x_result + pair * x_size + x_from, x_size - x_from)
        clear_elements(problem.y_result + pair * y_size + y_from, y_size - y_from)
