"""The reader of a table of a root position, a root quaternion and joint angles, and of its header."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from trajops.motion.clips import ORDERS, QUATERNIONS, UNIT_TOLERANCE
from trajops.motion.files.source import Request, Source
from trajops.motion.files.table import DELIMITERS, Table, is_data, read_table, split
from trajops.motion.meaning import (
    METRES,
    SECONDS,
    UNIT_WORDS,
    Role,
    clock_unit,
    narrowed,
    rate_of_clock,
    rate_of_period,
    role_of,
    unit_in,
)

LAYOUT = "a row must be a root position (3), a root quaternion (4) and joint angles"
_FRAME = r"frames?(.?(id|idx|index|no|nr|num|number))?"
COUNTER = re.compile(rf"(?i)|{_FRAME}|index|idx|id|step|unnamed: 0")
_NO_JOINT = re.compile(rf"(?i){_FRAME}|{Role.CLOCK.value}|unnamed: 0")
# These may also name joints, such as a finger, or a robot arm's T axis.
_PERHAPS_NO_JOINT = re.compile(r"(?i)t|seconds?|index|idx|id|step")
_UNIT = re.compile(r"\W*([(\[].*)?$")
_DEGREES = re.compile(r"(?i:(?<![a-z])deg(ree)?s?(?![a-z]))|[a-z]Deg(rees)?\b|°")
_RADIANS = re.compile(r"(?i)(?<![a-z])rad(ian)?s?(?![a-z])")
# In a remark, unlike a title such as "turn 90 degrees".
_SAYS_DEGREES = re.compile(r"(?i)(\bin |[(\[]|(units?|angles|joints)\W{1,3})deg(ree)?s?\b(?!/|.of.freedom)")
# A remark states units or an axis only in a clause that says nothing else: "slope (deg): 10" does not.
_UNITS = "|".join(UNIT_WORDS.values())
_SAYS_UNITS = re.compile(
    rf"(?i)(?:^|[#,;(])\W*(?:{Role.UNITS.value})\W+(?P<words>(?:(?:{_UNITS}|and|s)\b\W*)+)"
)
_SAYS_UNIT = re.compile(
    r"(?i)\W*(?:(?:all|the|root|joint|dof)[ _])*"
    r"(?:pos|positions?|root|xyz|translations?|lengths|angles|joints|dofs)"
    rf"\W+(?:(?:are|is|given|in) )*(?P<words>{_UNITS})\W*"
)
_SAYS_UP = re.compile(
    r"(?i)\W*(?:(?:world|frame|axes|coordinates?|system|convention|is|are)\W+)*([xyz])[ _-]up\W*"
    r"|\W*up(?:[ _]?axis)?\s*[:=]\W*([xyz])\W*"
)
# A comma before three digits may part thousands.
_NUMBER = r"((?:[1-9]\d*,\d{1,2}|0,\d+|\d*\.?\d+)(?:e[+-]?\d+)?(?: ?/ ?\d+)?)(?![.,]?\d)"
_AFTER_KEY = rf"[\s:=,;\"']{{1,6}}{_NUMBER}\s?([a-zμ]*)"
_START = r"(?i)(?:^|[#,;|(])\W*"
_NUMBER_FPS = re.compile(r"(?i)(?<![\w.])(\d+(?:\.\d+|,9\d+)?)\s?fps\b(?!\s*[:=])()")
# In the order in which they count. A frequency or a time step with another word before it is something
# else's.
_SAYS_RATE = [
    re.compile(rf"(?i)(?<!\w)(?:{Role.RATE.value}|frame rate){_AFTER_KEY}"),
    re.compile(rf"{_START}(?:(?:sampl\w+|frame).)?(?:{Role.FREQUENCY.value}){_AFTER_KEY}"),
    re.compile(rf"{_START}(?:{Role.PERIOD.value}|frame time){_AFTER_KEY}"),
]
_PERIOD_UNITS = SECONDS | dict.fromkeys(("", "s", "sec", "seconds"), 1.0) | {"msec": 1e-3, "μs": 1e-6}
_EARLIER_RATE = re.compile(r"(?i)\b(from|source|original\w*|was)\W+(fps\W+[\d.]+|[\d.]+\s?fps)")
_FROM = re.compile(r"(?i)\bfrom\W+(wxyz|xyzw)")  # What a file was converted from.
_SAYS_ORDER = re.compile(r"(?i)(?:quat|(?<![a-z])rot|orient).{0,24}?(?<![a-z])(?:wxyz|xyzw)(?![a-z])")
_IF_WRONG = "; if the header is wrong, pass header='ignore'"


def in_remarks(table: Table) -> list[list[str]]:
    """The remarks that name columns: all of them, or at least the root's, as in `# x,y,z,qx,qy,qz,qw,...`."""
    headers = []
    for remark in table.remarks:
        for delimiter in DELIMITERS:
            names = [name.strip() for name in split(remark.strip().lstrip("#").strip(), delimiter)] or [""]
            # A sentence may have as many words as the table has columns.
            is_whole = len(names) == table.values.shape[1] and delimiter != " " and all(names[1:])
            root = names[1:] if COUNTER.fullmatch(names[0]) else names
            names_root = (set(_axes(root[:3])), set(_axes(root[3:7]))) == (set("xyz"), set("wxyz"))
            if (is_whole or names_root) and not is_data(names):
                headers.append(names)
                break
    return headers


def quaternion_order(file: Path, table: Table, quat_order: str | None) -> str | None:
    stated = set()
    for names in table.headers:
        position, rotation = _axes(names[:3]), _axes(names[3:7])
        if (set(position) == set("xyz") and position != "xyz") or (
            set(rotation) == set("wxyz") and rotation not in ORDERS
        ):
            raise ValueError(f"{file}: {LAYOUT}, but its header begins {', '.join(names[:7])}{_IF_WRONG}")
        stated |= {rotation} & set(ORDERS)
    if not stated:
        lines = [*table.remarks, *(" ".join(names[3:7]) for names in table.headers)]
        stated = {order for line in lines if (order := _order_in_remark(line))}
    if len(stated) > 1:
        raise ValueError(f"{file}: its header has the quaternion in both orders{_IF_WRONG}")
    order = next(iter(stated), None)
    if order and quat_order not in (None, order):
        raise ValueError(
            f"{file}: its header has the quaternion in the order {order}, "
            f"but quat_order is {quat_order!r}{_IF_WRONG}"
        )
    return order


def _order_in_remark(remark: str) -> str | None:
    """From "quaternion (xyzw)", or from "qx qy qz qw" anywhere. A remark that has both orders states none."""
    remark = _FROM.sub("", remark[:1000]).lower()
    words = re.findall(r"\w+", remark)
    spelled = {_differing_letters(words[start : start + 4]) for start in range(len(words) - 3)}
    found = [order for order in ORDERS if order in spelled or order in remark]
    return found[0] if len(found) == 1 and (found[0] in spelled or _SAYS_ORDER.search(remark)) else None


def check_joints(file: Path, table: Table) -> None:
    for names in table.headers:
        for column, name in enumerate(map(_without_unit, names)):
            counts = _PERHAPS_NO_JOINT.fullmatch(name) and (column == 0 or _rises_evenly(table, column))
            if (counts or _NO_JOINT.fullmatch(name)) and not 0 < column < 7:
                raise ValueError(
                    f"{file}: {LAYOUT}, but its header has the column {names[column]!r}, which is none of "
                    f"them; remove that column{_IF_WRONG}"
                )


def joint_scales(file: Path, table: Table, degrees: bool | None) -> list[float]:
    """What makes each joint's column radians, or metres."""
    units = [_unit_of(table, column) for column in range(7, table.values.shape[1])]
    is_said = "deg" in _units_in_remarks(table)
    if "rad" in units and "deg" not in units and degrees:
        raise ValueError(f"{file}: its header says radians, but degrees is True{_IF_WRONG}")
    in_doubt = (
        "rad" in _units_in_remarks(table)
        if is_said
        else "deg" in units or any(map(_says_degrees, table.remarks))
    )
    if degrees is None and None in units and in_doubt:
        raise ValueError(
            f"{file}: its header says that some angles are in degrees, but not whether all joints are; "
            "pass degrees=True to convert them to radians, or degrees=False to keep the numbers"
        )
    scales = METRES | {"rad": 1.0, "deg": 1.0 if degrees is False else math.pi / 180}
    return [scales[unit or ("deg" if degrees or is_said else "rad")] for unit in units]


def metres(file: Path, table: Table) -> float:
    """What makes the root's position metres."""
    units = METRES.keys() & {_unit_of(table, column) for column in range(3)}
    if len(units := units or METRES.keys() & _units_in_remarks(table)) > 1:
        raise ValueError(
            f"{file}: its header has the position in both {' and '.join(sorted(units))}{_IF_WRONG}"
        )
    return METRES[next(iter(units), "m")]


def _clauses(table: Table) -> list[str]:
    return [clause for remark in table.remarks for clause in re.split(r"[,;|]|\. | and ", remark[:1000])]


def _units_in_remarks(table: Table) -> set[str | None]:
    found = [
        *(_SAYS_UNITS.search(x[:1000]) for x in table.remarks),
        *map(_SAYS_UNIT.fullmatch, _clauses(table)),
    ]
    return {unit_in(word) for match in found if match for word in re.findall(r"\w+|°", match["words"])}


def _unit_of(table: Table, column: int) -> str | None:
    """From "knee (deg)", "x_mm", or a row of units."""
    for name in (names[column][:200] for names in table.headers if column < len(names)):
        if _DEGREES.search(name) or _RADIANS.search(name):
            return "deg" if _DEGREES.search(name) else "rad"
        found = re.search(r"(?i)(?:^|[(\[/]|[_ ](?!(?:m|ft)$))\s*([a-z]+)\W*$", name)
        if found and (unit := "in" if name.endswith(("(in)", "[in]")) else unit_in(found[1])):
            return unit
    return None


def rate(file: Path, table: Table) -> float | None:
    """From a remark such as "fps: 120", "30 fps" or "dt = 0.02". Two that differ state none."""
    remarks = [_EARLIER_RATE.sub("", remark[:1000]) for remark in table.remarks]
    before_fps = [x for remark in remarks for x in _NUMBER_FPS.findall(remark)]
    remarks = [_NUMBER_FPS.sub("", remark) for remark in remarks]
    said = [[x for remark in remarks for x in pattern.findall(remark)] for pattern in _SAYS_RATE]
    for found, is_period in (before_fps + said[0], False), (said[1], False), (said[2], True):
        rates = set()
        for text, unit in found:
            number, _, divisor = text.replace(",", ".").partition("/")
            scale = (
                _PERIOD_UNITS.get(unit.lower(), math.nan)
                if is_period
                else 1e3
                if unit.lower() == "khz"
                else 1
            )
            value = float(f"{float(number) * scale / (float(divisor or 1) or math.nan):.15g}")
            if 1e-30 < value < 1e30:
                rates.add(rate_of_period(value) if is_period else value)
        if rates:
            return rates.pop() if len(rates) == 1 else None
    return None


def clock(table: Table) -> tuple[int, str | None] | None:
    """The column that the header names as the time, and its unit."""
    for names in table.headers:
        for column, name in enumerate(map(_without_unit, names[: table.values.shape[1]])):
            is_clock = role_of(name) is Role.CLOCK or (not column and name.lower() in ("t", "seconds"))
            if is_clock and not 0 < column < 7:
                cells = (f" {cells[column]}" for cells in table.headers if column < len(cells))
                return column, next(filter(None, map(clock_unit, cells)), None)
    return None


def up_axis(file: Path, table: Table) -> str | None:
    axes = {(found[1] or found[2]).lower() for found in map(_SAYS_UP.fullmatch, _clauses(table)) if found}
    if len(axes) > 1:
        raise ValueError(
            f"{file}: its remarks name both {' and '.join(sorted(axes))} as the vertical axis; pass up"
        )
    return next(iter(axes), None)


def _rises_evenly(table: Table, column: int) -> bool:
    steps = np.diff(table.values[:, column : column + 1], axis=0)
    return bool(steps.size and steps.min() > 0 and steps.max() < 1.5 * steps.min())


def _says_degrees(remark: str) -> bool:
    return bool(_SAYS_DEGREES.search(remark)) and not re.search(r"(?i)\bnot (in )?deg", remark)


def _without_unit(name: str) -> str:
    return _UNIT.sub("", name[:200])


def _axes(names: list[str]) -> str:
    """The letter by which each name differs, as in "x_quat", or else its last, as in "qw" or "x (m)"."""
    names = [_without_unit(re.sub(r"[(\[]([wxyz])[)\]]", r"\1", name.lower())) for name in names]
    return _differing_letters(names) or "".join(name[-1:] or "?" for name in names)


def _differing_letters(names: list[str]) -> str:
    """Each name's letter at the one place where the names differ. Empty unless there is exactly one."""
    if len(set(map(len, names))) != 1:
        return ""
    differing = [letters for letters in zip(*names, strict=True) if len(set(letters)) > 1]
    return "".join(differing[0]) if len(differing) == 1 else ""


_COLUMNS = {"root_pos": slice(0, 3), "root_quat": slice(3, 7), "joint_pos": slice(7, None)}


def read(file: Path, request: Request) -> list[Source]:
    table = read_table(file, request.allowance, request.check_header)
    table = _without_counter(replace(table, headers=table.headers + in_remarks(table)))
    if not request.check_header:
        table = replace(table, headers=[], remarks=[])
    table, fps = _without_clock(file, table, "fps" not in request.skip)
    values, source = table.values, Source(str(file), {}, [len(table.values)], fps, lines=table.lines)
    if values.shape[1] < 7:
        raise ValueError(f"{file}, line {table.lines[0]}: {LAYOUT}, got {values.shape[1]} values")
    if "root_quat" not in request.skip:
        source.kinds["root_quat"] = QUATERNIONS
        source.quat_order = quaternion_order(file, table, request.quat_order)
        _check_layout(file, table)
    if "joint_pos" not in request.skip:
        check_joints(file, table)
        values[:, 7:] *= joint_scales(file, table, request.degrees)
    if "root_pos" not in request.skip:
        values[:, :3] *= metres(file, table)
    source.up = request.up or up_axis(file, table) or source.up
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
    if table.headers and COUNTER.fullmatch(table.headers[0][0]):
        first = table.values[:, 0]
        if first[0].is_integer() and np.array_equal(first, first[0] + np.arange(len(first))):
            return _without_column(table, 0)
    return table


def _without_clock(file: Path, table: Table, wants_rate: bool) -> tuple[Table, float | None]:
    """The table less a column of rising times, and the rate that this or a remark states."""
    fps = rate(file, table) if wants_rate else None
    if (named := clock(table)) is None:
        return table, fps
    column, unit = named
    times = table.values[:, column]
    if not np.isfinite(times).all():
        raise ValueError(f"{file}, line {table.lines[np.isfinite(times).argmin()]}: the time is not a number")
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
