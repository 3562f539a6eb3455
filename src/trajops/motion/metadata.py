"""Whether clips from several places describe the same body, and which metadata they share."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from trajops.motion.meaning import LAYOUT


def equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and (a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))
    return type(a) is type(b) and a == b


def check_same(what: str, label: str, value: Any, first_label: str, expected: Any, advice: str = "") -> None:
    """Refuse a value that differs from the first's, and name the first entry at which it does."""
    if equal(value, expected):
        return
    value, expected = (x.tolist() if isinstance(x, Tensor) and x.numel() else x for x in (value, expected))
    while (
        isinstance(value, list)
        and isinstance(expected, list)
        and len(value) == len(expected)
        and value != expected
    ):
        index = next(index for index, (a, b) in enumerate(zip(value, expected, strict=True)) if a != b)
        what, value, expected = f"{what}[{index}]", value[index], expected[index]
    found, wanted = (
        "missing" if x is None else f"{len(x)} long" if isinstance(x, list) else repr(x)[:80]
        for x in (value, expected)
    )
    raise ValueError(f"{label}: {what} is {found}, but in {first_label} it is {wanted}{advice}")


def layout_keys(*entries: Mapping[str, Any]) -> list[str]:
    return sorted({name for entry in entries for name in entry if LAYOUT.fullmatch(name)})


def split(
    parts: Sequence[tuple[Mapping[str, Any], Sequence[Mapping[str, Any]]]],
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What all parts agree on, and the rest for each clip. A part is its metadata, and that of its clips."""
    shared = {
        name: value
        for name, value in parts[0][0].items()
        if all(equal(metadata.get(name), value) for metadata, _ in parts[1:])
    }
    return shared, [
        {name: value for name, value in metadata.items() if name not in shared} | dict(own)
        for metadata, clips in parts
        for own in clips
    ]
