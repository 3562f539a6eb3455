"""One clip from a table whose rows are a root position, a root quaternion and joint angles."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from trajops.motion._clips import QUATERNIONS, UNIT_TOLERANCE
from trajops.motion.files import _header
from trajops.motion.files._header import LAYOUT
from trajops.motion.files._source import Request, Source
from trajops.motion.files._table import Table, read_table
from trajops.motion.meaning import narrowed, rate_of_clock

_COLUMNS = {"root_pos": slice(0, 3), "root_quat": slice(3, 7), "joint_pos": slice(7, None)}


def read(file: Path, request: Request) -> list[Source]:
    table = read_table(file, request.allowance, request.check_header)
    table = _without_counter(replace(table, headers=table.headers + _header.in_remarks(table)))
    if not request.check_header:
        table = replace(table, headers=[], remarks=[])
    table, fps = _without_clock(file, table, "fps" not in request.skip)
    values, source = table.values, Source(str(file), {}, [len(table.values)], fps, lines=table.lines)
    if values.shape[1] < 7:
        raise ValueError(f"{file}, line {table.lines[0]}: {LAYOUT}, got {values.shape[1]} values")
    if "root_quat" not in request.skip:
        source.kinds["root_quat"] = QUATERNIONS
        source.quat_order = _header.quaternion_order(file, table, request.quat_order)
        _check_layout(file, table)
    if "joint_pos" not in request.skip:
        _header.check_joints(file, table)
        values[:, 7:] *= _header.joint_scales(file, table, request.degrees)
    if "root_pos" not in request.skip:
        values[:, :3] *= _header.metres(file, table)
    source.up = request.up or _header.up_axis(file, table) or source.up
    for name, columns in _COLUMNS.items():
        if name not in request.skip:
            source.fields[name] = torch.from_numpy(np.ascontiguousarray(narrowed(values[:, columns])))
    if table.headers and len(names := table.headers[0]) == values.shape[1] and not names[-1].isdigit():
        source.joint_columns = names[7:]
    return [source]


def _without_column(table: Table, column: int) -> Table:
    headers = [names[:column] + names[column + 1 :] for names in table.headers]
    return replace(table, values=np.delete(table.values, column, 1), headers=headers)


def _without_counter(table: Table) -> Table:
    """Leaves out a first column that the header calls an index, if it does count the rows."""
    if table.headers and _header.COUNTER.fullmatch(table.headers[0][0]):
        first = table.values[:, 0]
        if first[0].is_integer() and np.array_equal(first, first[0] + np.arange(len(first))):
            return _without_column(table, 0)
    return table


def _without_clock(file: Path, table: Table, wants_rate: bool) -> tuple[Table, float | None]:
    """The table less a column of rising times, and the rate that this or a remark states."""
    fps = _header.rate(file, table) if wants_rate else None
    if (clock := _header.clock(table)) is None:
        return table, fps
    column, unit = clock
    times = table.values[:, column]
    steps = np.diff(times)
    if not (steps > 0).all():
        return table, fps
    found = rate_of_clock(times, unit) if wants_rate else None
    if wants_rate and found is None and steps.size and steps.max() > 1.01 * steps.min():
        row = int(np.abs(steps - np.median(steps)).argmax()) + 1
        if unit or steps.min() < 1 or steps.max() > 1.5 * steps.min():
            raise ValueError(
                f"{file}, line {table.lines[row]}: the times are not evenly spaced; "
                "to read the rows as if they were, pass source_fps and skip=['fps']"
            )
    if found and fps and not math.isclose(found, fps, rel_tol=0.01):
        raise ValueError(
            f"{file}: its times are at {found:g} fps, but a remark says {fps:g}; pass source_fps and "
            "skip=['fps']"
        )
    return _without_column(table, column), fps or found


def _check_layout(file: Path, table: Table) -> None:
    """Name the cause where the whole table is laid out otherwise."""
    values = table.values

    def error_from(column: int) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.abs(np.linalg.norm(values[:, column : column + 4], axis=1) - 1)

    # A small z or w can hide a shift by one column from the tolerance, but not from a comparison.
    shifted = (
        values.shape[1] > 7 and len(values) > 2 and error_from(4).max() < min(1e-3, error_from(3).max() / 100)
    )
    if (shifted and (np.diff(values[:, 0]) > 0).all()) or (error_from(3) > UNIT_TOLERANCE).all():
        cause = "is there an extra first column, such as a time, or are the columns in another order?"
        if (values == values.round()).all():
            cause = "do commas serve as both the delimiter and the decimal mark?"
        raise ValueError(
            f"{file}, line {table.lines[0]}: {LAYOUT}, but columns 4 to 7 are not of unit length; {cause}"
        )
