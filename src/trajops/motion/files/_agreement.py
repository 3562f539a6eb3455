"""Whether the files of one load describe the same body in the same way."""

from collections.abc import Collection

from trajops.motion._clips import ORDERS, PLAIN, QUATERNIONS, WORLD_RATES, check_alike
from trajops.motion._metadata import check_same, equal, layout_keys
from trajops.motion.files._source import Request, Source


def settle_coincidences(sources: list[Source]) -> None:
    """What is metadata in one file is metadata in all, even where its length happens to be the clip's."""
    constants = {name: value for source in sources for name, value in source.metadata.items()}
    for source in sources:
        for name in constants.keys() & source.fields.keys():
            if len(source.fields) > 1 and equal(source.fields[name], constants[name]):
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
        for name in layout_keys(source.metadata, first.metadata):
            advice = f"; if that does not matter, pass skip=[{name!r}]"
            check_same(
                name, source.origin, source.metadata.get(name), first.origin, first.metadata.get(name), advice
            )
        if source.joint_columns is not None:
            advice = "; if a header is wrong, pass header='ignore'"
            check_same(
                "the header's joint",
                source.origin,
                source.joint_columns,
                named.origin,
                named.joint_columns,
                advice,
            )
        if check_up:
            check_same("the vertical axis", source.origin, source.up, first.origin, first.up, "; pass up")


def shared_kinds(sources: list[Source], given: Collection[str]) -> dict[str, str]:
    """A kind that one file states holds for all, but each must know its own quaternions' order."""
    kinds = {}
    for name in dict.fromkeys(name for source in sources for name in source.kinds if name not in given):
        stating = [source for source in sources if name in source.kinds]
        stated = {source.kinds[name] for source in stating}
        if stated <= {*ORDERS, QUATERNIONS} and (len(stated) > 1 or len(stating) < len(sources)):
            kinds[name] = QUATERNIONS
            continue
        kinds[name] = stating[0].kinds[name]
        for source in () if stated <= {PLAIN, WORLD_RATES} else stating:
            check_same(
                f"the kind of {name!r}", source.origin, source.kinds[name], stating[0].origin, kinds[name]
            )
    return kinds
