"""One clip from a table whose rows are a root position, a root quaternion and joint angles."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from trajops.motion._clips import UNIT_TOLERANCE
from trajops.motion.files import _header
from trajops.motion.files._header import LAYOUT
from trajops.motion.files._source import Request, Source
from trajops.motion.files._table import Table, read_table

_COLUMNS = {"root_pos": slice(0, 3), "root_quat": slice(3, 7), "joint_pos": slice(7, None)}


def read(file: Path, request: Request) -> list[Source]:
    request.allowance.spend(file.stat().st_size, file)
    table = read_table(file, request.check_header)
    table = _without_counter(replace(table, headers=table.headers + _header.in_remarks(table)))
    if not request.check_header:
        table = replace(table, headers=[], remarks=[])
    values, kinds = table.values, {}
    if values.shape[1] < 7:
        raise ValueError(f"{file}, line {table.lines[0]}: {LAYOUT}, got {values.shape[1]} values")
    if "root_quat" not in request.skip:
        if order := _header.quaternion_order(file, table, request.quat_order):
            kinds["root_quat"] = order
        _check_layout(file, table)
    if "joint_pos" not in request.skip:
        _header.check_joints(file, table, request.degrees)
    if request.degrees:
        values[:, 7:] = np.deg2rad(values[:, 7:])
    columns = torch.from_numpy(values).float()
    fields = {name: columns[:, at].contiguous() for name, at in _COLUMNS.items() if name not in request.skip}
    source = Source(str(file), fields, [len(values)], kinds=kinds, lines=table.lines)
    if table.headers and len(names := table.headers[0]) == values.shape[1] and not names[-1].isdigit():
        source.joint_columns = names[7:]
    return [source]


def _without_counter(table: Table) -> Table:
    """Leaves out a first column that the header calls an index, if it does count the rows."""
    if table.headers and _header.COUNTER.fullmatch(table.headers[0][0]):
        first = table.values[:, 0]
        if first[0].is_integer() and np.array_equal(first, first[0] + np.arange(len(first))):
            return replace(table, values=table.values[:, 1:], headers=[names[1:] for names in table.headers])
    return table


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
