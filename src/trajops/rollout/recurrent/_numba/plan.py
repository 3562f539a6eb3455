"""How a layer's work is cut up.

Rows are independent, so a task carries a *block* of rows through time with no barrier. Where rows are too
few to share out and the weights are large, the hidden units are cut into *shares* instead, and the threads
meet at every step. Products that do not depend on the state wait for a *chunk* of steps, to have rows enough.

A whole pass is one launch, whose *stages* each wait for the tasks of the one before. A launch for each step
would wait for every thread of the pool, even one that has lost its core to another process.
"""

from typing import NamedTuple

from trajops._runtime.cpu.jit import inline
from trajops.rollout.recurrent._op import TAPE_SLOTS


class Plan(NamedTuple):
    steps: int
    rows: int
    inner: int  # Rows that lie side by side within one step of x.
    features: int
    hidden: int
    gates: int  # 3 for a GRU, 4 for an LSTM.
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


@inline
def place_of(plan: Plan, step: int, row: int) -> int:
    """Where a step of a row lies in `[outer, T, inner]`."""
    if plan.inner == plan.rows:
        return step * plan.rows + row
    return (row // plan.inner * plan.steps + step) * plan.inner + row % plan.inner


@inline
def on_tape(plan: Plan, step: int, row: int) -> int:
    return (row * plan.steps + step) * TAPE_SLOTS * plan.hidden


@inline
def state_slot(plan: Plan, gate: int) -> int:
    """The slot for the state's share of a gate. The input's share goes to the slot of the gate's number."""
    return 3 if gate == 2 and plan.gates == 3 else gate


@inline
def part_of(plan: Plan, index: int, first: int, end: int) -> Part:
    """Part `index` of the rows from `first` to `end`."""
    block, share = divmod(index, plan.shares)
    row, unit = first + block * plan.block, share * plan.share
    return Part(row, min(plan.block, end - row), unit, min(unit + plan.share, plan.hidden))
