"""The CPU loop that carries one number for each value of a step through time.

It sees data as `[outer, T, inner, features]`. Memory sets the pace, so its loops are plain ones over real or
complex numbers, which LLVM vectorises across a step. Steps follow one another exactly as in the definition.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trajops._runtime.cpu.jit import inline, routine
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.span import Span
from trajops._runtime.cpu.target import flush_denormals, restore_denormals
from trajops._runtime.threads import Team, team_for
from trajops.episodes._layout import around_time

_VALUES_PER_MICROSECOND = 1500
_WIDEST_STRIP = 32_768  # So that what a strip carries stays in the cache.
_NARROWEST_STRIP = 256  # With narrower strips, threads would fetch each other's cache lines.
_TASKS_PER_THREAD = 4


class Grid(NamedTuple):
    outer: int
    steps: int
    inner: int
    features: int
    reverse: bool


class Place(NamedTuple):
    """Where one step of a strip begins."""

    t: int
    value: int  # In the data.
    flag: int  # In the flags.
    state: int  # In the data less their time axis.
    column: int  # In `[inner, features]`.


def plan_sweep(size: int, flags: Sequence[int], time_dim: int, reverse: bool) -> tuple[Team, Grid]:
    """For `size` values, at least one, under flags of that shape."""
    outer, steps, inner = around_time(flags, time_dim)
    grid = Grid(outer, steps, inner, size // (outer * steps * inner), reverse)
    return team_for(size / _VALUES_PER_MICROSECOND), grid


def sweeper(line_at: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., None]:
    """Makes `sweep(team, grid, carried, data)`, for a kernel to call.

    Args:
        line_at: `(grid, data, place) -> line`: whatever `step` needs of one step.
        step: `(line, i, row, carried) -> carried`, for the line's value i, whose flag is its flag `row`.
    """

    @inline
    def along_time(grid: Grid, carried: Span, data: Any, row: int) -> None:
        number = carried[row]
        for done in range(grid.steps):
            t = grid.steps - 1 - done if grid.reverse else done
            at = row * grid.steps + t
            number = step(line_at(grid, data, Place(t, at, at, row, 0)), 0, 0, number)
        carried[row] = number

    @inline
    def across(grid: Grid, carried: Span, data: Any, block: int, rows: Any, features: Any) -> None:
        column, count = rows[0] * grid.features + features[0], features[1] - features[0]
        state = block * grid.inner * grid.features + column
        numbers = carried + state
        for done in range(grid.steps):
            t = grid.steps - 1 - done if grid.reverse else done
            flag = (block * grid.steps + t) * grid.inner + rows[0]
            line = line_at(grid, data, Place(t, flag * grid.features + features[0], flag, state, column))
            if grid.features == 1:
                for i in range(rows[1] - rows[0]):
                    numbers[i] = step(line, i, i, numbers[i])
            else:
                for row in range(rows[1] - rows[0]):
                    for i in range(row * grid.features, row * grid.features + count):
                        numbers[i] = step(line, i, row, numbers[i])

    @routine
    def task(
        index: int, worker: int, split: tuple[int, int, int], grid: Grid, carried: Span, data: Any
    ) -> None:
        mode = flush_denormals()  # A lone input decays into denormals, which are slow.
        tasks, by_rows, by_features = split
        strips = grid.outer * by_rows * by_features
        for strip in range(*_share(strips, index, tasks)):
            if grid.inner * grid.features == 1:
                along_time(grid, carried, data, strip)
            else:
                rows = _share(grid.inner, strip // by_features % by_rows, by_rows)
                features = _share(grid.features, strip % by_features, by_features)
                across(grid, carried, data, strip // (by_rows * by_features), rows, features)
        restore_denormals(mode)

    @inline
    def sweep(team: Team, grid: Grid, carried: Span, data: Any) -> None:
        width = grid.inner * grid.features
        parts = min(ceil_div(team.size, grid.outer), ceil_div(width, _NARROWEST_STRIP))
        parts = max(parts, ceil_div(width, _WIDEST_STRIP))
        by_rows, by_features = min(parts, grid.inner), ceil_div(parts, grid.inner)
        tasks = min(grid.outer * by_rows * by_features, team.size * _TASKS_PER_THREAD)
        parallel_for(team, task, tasks, ((tasks, by_rows, by_features), grid, carried, data))

    return sweep


@inline
def _share(total: int, index: int, parts: int) -> tuple[int, int]:
    return total * index // parts, total * (index + 1) // parts
