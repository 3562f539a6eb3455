"""What the lines above a table say of its columns. Those are read by position, so a conflict is refused."""

import re
from pathlib import Path

from trajops.motion._clips import ORDERS
from trajops.motion.files._table import DELIMITERS, Table, is_data, split

LAYOUT = "a row must be a root position (3), a root quaternion (4) and joint angles"
COUNTER = re.compile(r"(?i)|frames?|frame.?(id|idx|index|number)|index|idx|id|step|unnamed: 0")
_CLOCK = re.compile(r"(?i)t|time(.?(stamps?|step|s|ms|sec|seconds))?|seconds?")
_UNIT = re.compile(r"\W*([(\[].*)?$")
_DEGREES = re.compile(r"(?i:(?<![a-z])deg(ree)?s?(?![a-z]))|[a-z]Deg(rees)?\b|°")
_RADIANS = re.compile(r"(?i)(?<![a-z])rad(ian)?s?(?![a-z])")
# In a remark, unlike a title such as "turn 90 degrees".
_SAYS_DEGREES = re.compile(r"(?i)(\bin |[(\[]|(units?|angles|joints)\W{1,3})deg(ree)?s?\b(?!/)")
_SAYS_ORDER = re.compile(r"(?i)(?:quat|rot|orient)(?:(?!from).){0,24}?(?<![a-z])(wxyz|xyzw)(?![a-z])")
_IF_WRONG = "; if the header is wrong, pass header='ignore'"


def in_remarks(table: Table) -> list[list[str]]:
    """The remarks that name columns: all of them, or at least the root's, as in `# x,y,z,qx,qy,qz,qw,...`."""
    headers = []
    for remark in table.remarks:
        for delimiter in DELIMITERS:
            names = [name.strip() for name in split(remark.strip().lstrip("#").strip(), delimiter)]
            # A sentence may have as many words as the table has columns.
            is_whole = len(names) == table.values.shape[1] and delimiter != " " and all(names[1:])
            names_root = any(set(_axes(names[start : start + 4])) == set("wxyz") for start in (3, 4))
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
        stated = {order.lower() for line in lines for order in _SAYS_ORDER.findall(line)}
    if len(stated) > 1:
        raise ValueError(f"{file}: its header has the quaternion in both orders{_IF_WRONG}")
    order = next(iter(stated), None)
    if order and quat_order not in (None, order):
        raise ValueError(
            f"{file}: its header has the quaternion in the order {order}, "
            f"but quat_order is {quat_order!r}{_IF_WRONG}"
        )
    return order


def check_joints(file: Path, table: Table, degrees: bool | None) -> None:
    for names in table.headers:
        for column, name in enumerate(map(_without_unit, names)):
            if name and (_CLOCK.fullmatch(name) or COUNTER.fullmatch(name)) and not 0 < column < 7:
                raise ValueError(
                    f"{file}: {LAYOUT}, but its header has the column {names[column]!r}, which is none of "
                    f"them; remove that column{_IF_WRONG}"
                )
    joints = [name for names in table.headers for name in names[7:]]
    said = [*filter(_DEGREES.search, joints), *filter(_SAYS_DEGREES.search, table.remarks)]
    if degrees is None and said:
        raise ValueError(
            f"{file}: its header says that the joints are in degrees ({said[0][:60]!r}); pass degrees=True "
            "to convert them to radians, or degrees=False to keep the numbers"
        )
    if degrees and (said := list(filter(_RADIANS.search, joints))):
        raise ValueError(
            f"{file}: its header says radians ({said[0][:60]!r}), but degrees is True{_IF_WRONG}"
        )


def _without_unit(name: str) -> str:
    return _UNIT.sub("", name[:200])


def _axes(names: list[str]) -> str:
    """The letter by which each name differs, as in "x_quat", or else its last, as in "qw" or "x (m)"."""
    names = [_without_unit(name).lower() for name in names]
    if len(set(map(len, names))) == 1:
        differing = [letters for letters in zip(*names, strict=True) if len(set(letters)) > 1]
        if len(differing) == 1:
            return "".join(differing[0])
    return "".join(name[-1:] or "?" for name in names)
