"""Whether the files of one load describe the same body in the same way, and what each has of its own."""

import re
from typing import Any

import torch
from torch import Tensor

from trajops.motion._clips import ORDERS, check_alike
from trajops.motion.files._source import Request, Source

# Metadata that says what a field's columns mean.
_LAYOUT = re.compile(
    r"(?!marker)\w*(names|_list|order|units?|axis|format|convention|joints|dofs|bodies|links|bones)"
    r"|(joint|dof|body|link|bone|parent)s?_?(name|ids?|idx|index|indexes|indices)|parents|kintree_table",
    re.IGNORECASE,
)


def settle_coincidences(sources: list[Source]) -> None:
    """What is metadata in one file is metadata in all, even where its length happens to be the clip's."""
    constants = {name: value for source in sources for name, value in source.metadata.items()}
    for source in sources:
        for name in constants.keys() & source.fields.keys():
            if len(source.fields) > 1 and _equal(source.fields[name], constants[name]):
                source.metadata[name] = source.fields.pop(name)
                source.kinds.pop(name, None)


def drop_unlike_markers(sources: list[Source], request: Request) -> None:
    """Each capture has its own set of markers, which must not keep the poses from loading."""
    markers = {name for source in sources for name in source.fields if "marker" in name.lower()}
    if any(source.fields.keys() <= markers for source in sources):
        return
    for name in sorted(markers):
        holders = [source for source in sources if name in source.fields]
        if len(holders) < len(sources) or len({source.fields[name].shape[1:] for source in holders}) > 1:
            for source in holders:
                del source.fields[name]
                source.kinds.pop(name, None)
                request.left_out[f"{name!r}, which differs in shape between the files"].append(source.origin)


def check_agreement(sources: list[Source], check_up: bool) -> None:
    first = sources[0]
    named = next((source for source in sources if source.joint_columns is not None), first)
    for source in sources[1:]:
        check_alike(source.fields, first.fields, source.origin, first.origin)
        for name in sorted(filter(_LAYOUT.fullmatch, source.metadata.keys() | first.metadata.keys())):
            advice = f"; if that does not matter, pass skip=[{name!r}]"
            _check_same(name, source, source.metadata.get(name), first, first.metadata.get(name), advice)
        if source.joint_columns is not None:
            advice = "; if a header is wrong, pass header='ignore'"
            _check_same(
                "the header's joint", source, source.joint_columns, named, named.joint_columns, advice
            )
        if check_up:
            _check_same("the vertical axis", source, source.up, first, first.up, "; pass up")


def shared_kinds(sources: list[Source]) -> dict[str, str]:
    """A kind that one file states holds for all, but each must know its own quaternions' order."""
    stating = {name: source for source in reversed(sources) for name in source.kinds}
    for source in sources:
        for name, first in stating.items():
            kind, expected = source.kinds.get(name), first.kinds[name]
            if kind != expected and (kind is not None or expected in ORDERS):
                _check_same(f"the kind of {name!r}", source, kind, first, expected)
    return {name: stating[name].kinds[name] for name in sources[0].fields if name in stating}


def split_metadata(sources: list[Source]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What all the files agree on, and the rest for each clip."""
    shared = {
        name: value
        for name, value in sources[0].metadata.items()
        if all(_equal(source.metadata.get(name), value) for source in sources[1:])
    }
    return shared, [
        {name: value for name, value in source.metadata.items() if name not in shared}
        | own
        | ({"joint_columns": source.joint_columns} if source.joint_columns else {})
        for source in sources
        for own in source.clip_metadata or [{}]
    ]


def _check_same(
    what: str, source: Source, value: Any, first: Source, expected: Any, advice: str = ""
) -> None:
    if _equal(value, expected):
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
    raise ValueError(f"{source.origin}: {what} is {found}, but in {first.origin} it is {wanted}{advice}")


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))
    return type(a) is type(b) and a == b
