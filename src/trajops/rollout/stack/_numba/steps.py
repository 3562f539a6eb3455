"""How the CPU kernel finds a step's frames, in operands of any strides."""

from typing import NamedTuple

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.moves import bytes_at
from trajops._runtime.cpu.span import Span

# The rows of the plan's table. Each has a column for every leading axis, with its size or its stride in
# elements, and a last one for the operand's address, 0 if it is absent.
SHAPE, X, FLAGS, NEXT, HISTORY, EDGE = range(6)


class Plan(NamedTuple):
    """What all steps share. Sizes are in bytes, and a stack is `[chunks, n, chunk]`."""

    table: Span
    axes: int
    time_dim: int
    stacks: int
    n: int
    chunks: int
    chunk: int
    itemsize: int
    are_dones: bool
    circular: bool
    streamed: bool
    at: Span
    has_at: bool
    constant: Span
    has_constant: bool


class Row(NamedTuple):
    """What is the same in every row: its steps, the bytes between them, and which operands it has."""

    steps: int
    x_stride: int
    flag_stride: int
    next_stride: int
    has_next: bool
    has_history: bool
    has_edge: bool


class Step(NamedTuple):
    """One step `t`, and each operand at step 0 of its row."""

    t: int
    x: Span
    flags: Span
    next_frames: Span
    history: Span
    edge: Span


@inline
def entry(plan: Plan, operand: int, column: int) -> int:
    return plan.table[operand * (plan.axes + 1) + column]


@inline
def row_of(plan: Plan) -> Row:
    return Row(
        entry(plan, SHAPE, plan.time_dim),
        entry(plan, X, plan.time_dim) * plan.itemsize,
        entry(plan, FLAGS, plan.time_dim),
        entry(plan, NEXT, plan.time_dim) * plan.itemsize,
        entry(plan, NEXT, plan.axes) != 0,
        entry(plan, HISTORY, plan.axes) != 0,
        entry(plan, EDGE, plan.axes) != 0,
    )


@inline
def origin_of(plan: Plan) -> Step:
    """Step 0 of the first row."""
    frame = plan.chunks * plan.chunk
    return Step(
        0,
        _operand(plan, X, plan.itemsize, frame),
        _operand(plan, FLAGS, 1, 1),
        _operand(plan, NEXT, plan.itemsize, frame),
        _operand(plan, HISTORY, plan.itemsize, plan.n * frame),
        _operand(plan, EDGE, 1, 1),
    )


@routine
def _operand(plan: Plan, operand: int, itemsize: int, step_bytes: int) -> Span:
    size = step_bytes
    for axis in range(plan.axes):
        size += (entry(plan, SHAPE, axis) - 1) * entry(plan, operand, axis) * itemsize
    return bytes_at(entry(plan, operand, plan.axes), size)


@inline
def moved(plan: Plan, step: Step, axis: int, by: int) -> Step:
    """The step that lies `by` places further along a leading axis."""
    if axis == plan.time_dim:
        return Step(step.t + by, step.x, step.flags, step.next_frames, step.history, step.edge)
    return Step(
        step.t,
        step.x + by * entry(plan, X, axis) * plan.itemsize,
        step.flags + by * entry(plan, FLAGS, axis),
        step.next_frames + by * entry(plan, NEXT, axis) * plan.itemsize,
        step.history + by * entry(plan, HISTORY, axis) * plan.itemsize,
        step.edge + by * entry(plan, EDGE, axis),
    )


@inline
def locate(plan: Plan, origin: Step, index: int) -> Step:
    """The step whose stack the result holds at `index`."""
    step = origin
    for axis in range(plan.axes - 1, -1, -1):
        size = entry(plan, SHAPE, axis)
        if plan.has_at:
            place = plan.at[axis * plan.stacks + index]
            place += size if place < 0 else 0
        else:
            index, place = index // size, index % size
        step = moved(plan, step, axis, place)
    return step


@inline
def reach_of(plan: Plan, row: Row, step: Step) -> int:
    """How many steps back the episode goes, up to n - 1."""
    t, reach = step.t, 0
    while reach < plan.n - 1:
        marked = t - plan.are_dones  # The flag that says whether step t starts an episode.
        if t == 0:
            if not (plan.circular or row.has_history):
                break
            if (plan.circular or plan.are_dones) and row.has_edge and step.edge[0]:
                break
            if not plan.circular:
                return reach if marked == 0 and step.flags[0] else plan.n - 1
            t, marked = row.steps, marked + row.steps * plan.are_dones
        if step.flags[marked * row.flag_stride]:
            break
        t, reach = t - 1, reach + 1
    return reach


@inline
def source_of(plan: Plan, row: Row, step: Step, reach: int, slot: int) -> tuple[Span, int]:
    """The frame for a slot, and the bytes between its chunks."""
    back = plan.n - 1 - slot - row.has_next
    if back < 0:
        return step.next_frames + step.t * row.next_stride, plan.chunk
    if back > reach and plan.has_constant:
        return plan.constant, plan.chunk
    t = step.t - min(back, reach)
    if t < 0:
        if not plan.circular:
            return step.history + (plan.n + t) * plan.chunk, plan.n * plan.chunk
        t %= row.steps
    return step.x + t * row.x_stride, plan.chunk
