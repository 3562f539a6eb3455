"""What the lines above a table say of its columns. Those are read by position, so a conflict is refused."""

import re
from pathlib import Path

import numpy as np

from trajops.motion._clips import ORDERS
from trajops.motion.files._table import DELIMITERS, Table, is_data, split

LAYOUT = "a row must be a root position (3), a root quaternion (4) and joint angles"
_FRAME = r"frames?(.?(id|idx|index|no|nr|num|number))?"
COUNTER = re.compile(rf"(?i)|{_FRAME}|index|idx|id|step|unnamed: 0")
_NO_JOINT = re.compile(
    rf"(?i){_FRAME}|([a-z]+[_ ])?time(.?(stamps?|step))?(.?([mnu]?s|sec|seconds))?|unnamed: 0"
)
# These may also name joints, such as a finger, or a robot arm's T axis.
_PERHAPS_NO_JOINT = re.compile(r"(?i)t|seconds?|index|idx|id|step")
_UNIT = re.compile(r"\W*([(\[].*)?$")
_DEGREES = re.compile(r"(?i:(?<![a-z])deg(ree)?s?(?![a-z]))|[a-z]Deg(rees)?\b|°")
_RADIANS = re.compile(r"(?i)(?<![a-z])rad(ian)?s?(?![a-z])")
# In a remark, unlike a title such as "turn 90 degrees".
_SAYS_DEGREES = re.compile(r"(?i)(\bin |[(\[]|(units?|angles|joints)\W{1,3})deg(ree)?s?\b(?!/|.of.freedom)")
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


def check_joints(file: Path, table: Table, degrees: bool | None) -> None:
    for names in table.headers:
        for column, name in enumerate(map(_without_unit, names)):
            counts = _PERHAPS_NO_JOINT.fullmatch(name) and (column == 0 or _rises_evenly(table, column))
            if (counts or _NO_JOINT.fullmatch(name)) and not 0 < column < 7:
                raise ValueError(
                    f"{file}: {LAYOUT}, but its header has the column {names[column]!r}, which is none of "
                    f"them; remove that column{_IF_WRONG}"
                )
    joints = [name for names in table.headers for name in names[7:]]
    said = [*filter(_DEGREES.search, joints), *filter(_says_degrees, table.remarks)]
    if degrees is None and said:
        raise ValueError(
            f"{file}: its header says that the joints are in degrees ({said[0][:60]!r}); pass degrees=True "
            "to convert them to radians, or degrees=False to keep the numbers"
        )
    if degrees and (said := list(filter(_RADIANS.search, joints))):
        raise ValueError(
            f"{file}: its header says radians ({said[0][:60]!r}), but degrees is True{_IF_WRONG}"
        )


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
