"""How a layer's work is cut up.

Rows are independent, so a task carries a *block* of rows through time with no barrier. Where rows are too
few to share out and the weights are large, the hidden units are cut into *shares* instead, and the threads
meet at every step. Products that do not depend on the state wait for a *chunk* of steps, to have rows enough.

A whole pass is one launch, whose *stages* each wait for the tasks of the one before. A launch for each step
would wait for every thread of the pool, even one that has lost its core to another process.

A row's sums lie in four *slots*, each `padded_hidden` long. The *tape* keeps what the backward pass needs of
each step: r, z, n, the state's share of n and the previous h of a GRU, or i, f, g, o and the previous c.
"""

from typing import NamedTuple

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.memory import CACHE_LINE
from trajops._runtime.threads import Threads, threads_for
from trajops.rollout.recurrent.cpu.matmul import PANEL_VECTORS, TILE_ROWS
from trajops.rollout.recurrent.op import (
    SLOTS,
    TAPE_SLOTS,
    LayerBackwardJob,
    LayerJob,
)

# Rows of the result in a task of the gradients of x and the weights: whole tiles and whole vectors.
BAND = 48
_TERMS_PER_MICROSECOND = 50_000  # Multiply-adds, on one thread.
# These four go into `LayerSizes`, which explains them.
_BLOCK_ROWS = 96
FORWARD_LINES = 96
BACKWARD_LINES = 512
_SHARED_FROM_BYTES = 512 << 10
# The kernels first repack the weights. From this many on, that costs more than they save on two steps.
_SLOW_TO_PACK = 1 << 19


class LayerSizes(NamedTuple):
    """What a plan is made from. Kernels make it, as Python would take longer than a small step."""

    steps: int
    rows: int
    inner: int
    features: int
    hidden: int
    gates: int
    itemsize: int
    workers: int
    block_rows: int  # At most.
    lines: int  # Rows times steps in a chunk.
    shared_from_bytes: int  # From this size of weight_hh on, threads may share out the hidden units.


class LayerPlan(NamedTuple):
    steps: int
    rows: int
    inner: int  # Rows that lie side by side within one step of x.
    features: int
    hidden: int
    gates: int  # 3 for a GRU, 4 for an LSTM. So the state has `gates - 2` parts: h, and an LSTM's c.
    padded_features: int  # To whole panels.
    padded_hidden: int
    stride: int  # Of a row of sums.
    block: int  # Rows in a task.
    share: int  # Hidden units in a task.
    shares: int
    chunk: int  # Steps.
    slab: int  # Rows that the backward pass takes through time together.
    stage_tasks: int  # If a stage has more pieces of work than this, each task takes several.


class Part(NamedTuple):
    """What one task takes through time: a block of rows, and a share of their hidden units."""

    first: int
    rows: int
    low: int
    high: int


def measure(job: LayerJob | LayerBackwardJob, lines: int) -> tuple[Threads, tuple[int, ...], float]:
    """The threads, the fields of `LayerSizes`, and the microseconds of a forward pass on one thread."""
    _, steps, inner, features = job.x.shape
    parts, rows, hidden = job.state.shape
    # Fewer than four rows take as long as four, as they wait for the weights to load.
    microseconds = steps * max(rows, 4) * (2 + parts) * hidden * (features + hidden) / _TERMS_PER_MICROSECOND
    threads, shape = (
        threads_for(microseconds),
        (steps, rows, inner, features, hidden, 2 + parts, job.x.itemsize),
    )
    return threads, (*shape, threads.size, _BLOCK_ROWS, lines, _SHARED_FROM_BYTES), microseconds


def is_mostly_packing(sizes: tuple[int, ...]) -> bool:
    steps, rows, _, _, hidden, gates = sizes[:6]
    return steps * rows <= 2 and gates * hidden**2 >= _SLOW_TO_PACK


@routine
def make_plan(sizes: LayerSizes, backward: bool) -> LayerPlan:
    steps, rows, inner, features, hidden, gates, size, workers, block_rows, lines, shared_from_bytes = sizes
    panel = PANEL_VECTORS * VECTOR_BYTES // size
    shares = 1
    if gates * hidden * hidden * size >= shared_from_bytes:
        shares = min(workers, ceil_div(2 * TILE_ROWS * workers, rows))
    share = round_up(ceil_div(hidden, shares), panel)
    shares = ceil_div(hidden, share)
    # Equal blocks: as many for each thread, or one for each group of threads that share its units.
    block = ceil_div(rows, workers // shares if shares > 1 else round_up(ceil_div(rows, block_rows), workers))
    if rows > workers * block_rows:
        block = round_up(block, TILE_ROWS)
    slab = min(rows, block * workers)
    chunk = min(steps, ceil_div(lines, slab if backward else block))
    stage_tasks = ceil_div(slab if backward else rows, block) * shares
    if backward and shares == 1:
        # A task for each band evens out the load. With a stage for each step, idle tasks would cost too much.
        stage_tasks = max(stage_tasks, gates * ceil_div(hidden, BAND) + ceil_div(chunk * slab, BAND))
    return LayerPlan(
        steps=steps,
        rows=rows,
        inner=inner,
        features=features,
        hidden=hidden,
        gates=gates,
        padded_features=round_up(features, panel),
        padded_hidden=round_up(hidden, panel),
        # An odd number of cache lines, so that the rows of a column fall in different sets of the cache.
        stride=SLOTS * round_up(hidden, panel) + CACHE_LINE // size,
        block=block,
        share=share,
        shares=shares,
        chunk=chunk,
        slab=slab,
        stage_tasks=stage_tasks,
    )


@inline
def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


@inline
def place_of(plan: LayerPlan, step: int, row: int) -> int:
    """Where a step of a row lies in `[outer, T, inner]`."""
    if plan.inner == plan.rows:
        return step * plan.rows + row
    return (row // plan.inner * plan.steps + step) * plan.inner + row % plan.inner


@inline
def on_tape(plan: LayerPlan, step: int, row: int) -> int:
    return (row * plan.steps + step) * TAPE_SLOTS * plan.hidden


@inline
def state_slot(plan: LayerPlan, gate: int) -> int:
    """The slot for the state's share of a gate. The input's share goes to the slot of the gate's number."""
    return 3 if gate == 2 and plan.gates == 3 else gate


@inline
def part_of(plan: LayerPlan, index: int, first: int, end: int) -> Part:
    """Part `index` of the rows from `first` to `end`."""
    block, share = divmod(index, plan.shares)
    row, unit = first + block * plan.block, share * plan.share
    return Part(row, min(plan.block, end - row), unit, min(unit + plan.share, plan.hidden))
