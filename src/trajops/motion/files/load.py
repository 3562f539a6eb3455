"""Reads many files, checks that they describe the same body, and lays their clips end to end at one rate."""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.checks import check_bool, check_choice, check_float, check_int, describe
from trajops._runtime.memory import naming_out_of_memory
from trajops._runtime.progress import progress_bar
from trajops.motion import meaning
from trajops.motion import metadata as motion_metadata
from trajops.motion.clips import (
    ANGLES,
    AXES,
    NEARLY_UNIT,
    ORDERS,
    PLAIN,
    QPOS,
    QUATERNIONS,
    ROTATION_VECTORS,
    WORLD_RATES,
    Clips,
    check_alike,
    check_kinds,
    check_values,
    locate,
)
from trajops.motion.files import csv as files_csv
from trajops.motion.files.formats import IN_FOLDERS, READERS, read_file
from trajops.motion.files.paths import Found, PathLike, clip_names, find_files
from trajops.motion.files.source import Allowance, Request, Source
from trajops.motion.library.edits import resample, resampled_bytes
from trajops.motion.metadata import check_same, equal, layout_keys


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


_MANY_FILES = 100
_ROUNDING = 1e-6


@dataclass
class Loaded:
    """Clips that are still at the rates of their files."""

    clips: Clips  # Its `fps` is the highest rate.
    rates: list[float]
    files: list[Path]  # For each clip.
    request: Request

    def check_size(self, fps: float) -> None:
        """Refuse a rate at which the clips would pass `max_bytes`."""
        sizes = resampled_bytes(self.clips, self.rates, fps)
        clip = sizes.index(max(sizes))
        what = f"resampling it from {self.rates[clip]:g} to {fps:g} fps"
        self.request.allowance.check(sum(sizes), self.files[clip], what)


def load_clips(paths: PathLike | Iterable[PathLike], *, fps: float | None, **options: Any) -> Clips:
    fps = None if fps is None else check_float("fps", fps, positive=True)
    loaded = read_clips(paths, **options)
    clips, fps = loaded.clips, fps or loaded.clips.fps
    if set(loaded.rates) != {fps}:
        loaded.check_size(fps)
        with naming_out_of_memory(f"{_and_more(loaded.files)}, resampled to {fps:g} fps"):
            clips = resample(clips, loaded.rates, fps)
    warn_of_left_out(loaded.request)
    return clips


def read_clips(
    paths: PathLike | Iterable[PathLike],
    *,
    source_fps: float | None,
    quat_order: str | None,
    skip: Iterable[str],
    max_bytes: int,
    progress: bool | None,
    rotation_vectors: Iterable[str] | None,
    angles: Iterable[str],
    plain: Iterable[str],
    up: str | None,
    degrees: bool | None,
    header: str,
) -> Loaded:
    source_fps = None if source_fps is None else check_float("source_fps", source_fps, positive=True)
    given = _given_kinds(() if rotation_vectors is None else rotation_vectors, angles, plain)
    request = Request(
        quat_order=None if quat_order is None else check_choice("quat_order", quat_order, ORDERS),
        skip=set(_check_names("skip", skip)),
        degrees=None if degrees is None else check_bool("degrees", degrees),
        up=None if up is None else check_choice("up", up, AXES),
        check_header=check_choice("header", header, ("check", "ignore")) == "check",
        allowance=Allowance(check_int("max_bytes", max_bytes, minimum=0)),
    )
    found = find_files(paths, IN_FOLDERS)
    if degrees and all(READERS.get(file.suffix.lower()) is not files_csv.read for file, _ in found):
        raise ValueError(f"{found[0].file}: degrees=True converts the joints of a csv, and no file is one")
    read = _read_files(found, request, source_fps, progress)
    sources = [source for _, sources in read for source in sources]
    files = [file for file, sources in read for source in sources for _ in source.lengths]
    rates = _rates(sources, source_fps)

    settle_coincidences(sources)
    drop_unlike_markers(sources, request)
    check_agreement(sources, check_up=up is None)
    for name, kind in given.items():
        check_choice(f"a name in {kind.replace(' ', '_')}", name, sources[0].fields)
    metadata, clip_metadata = motion_metadata.split([(x.metadata, _own_metadata(x)) for x in sources])
    starts = accumulate((len(source.lengths) for source in sources), initial=0)
    cycles = tuple(start + clip for start, x in zip(starts, sources, strict=False) for clip in x.cycles)
    lengths = [length for source in sources for length in source.lengths]
    with naming_out_of_memory(_and_more(files)):
        fields = {name: _join(sources, name) for name in list(sources[0].fields)}
        kinds = shared_kinds(sources, given) | given
        kinds |= _named_kinds(sources, fields, kinds, know_smpl=rotation_vectors is None)
        check_kinds(kinds, fields)
        kinds = meaning.with_evident_kinds(kinds, fields, lengths, metadata)
        for name in [name for name, kind in kinds.items() if kind == QUATERNIONS]:
            kinds[name], fields[name] = _with_order(sources, name, fields[name], request.quat_order)
        _check_order_of_qpos(sources, kinds, request.quat_order)
        check_values(fields, kinds, lambda row: _place_of(sources, row))
    up = up or sources[0].up
    clips = Clips(fields, lengths, _names(read), max(rates), kinds, metadata, clip_metadata, up, cycles)
    return Loaded(clips, rates, files, request)


def warn_of_left_out(request: Request) -> None:
    for what, places in request.left_out.items():
        warnings.warn(f"{_and_more(places)}: left out {what}", stacklevel=4)  # At the caller of `load`.


def _read_files(
    found: list[Found], request: Request, source_fps: float | None, progress: bool | None
) -> list[tuple[Path, list[Source]]]:
    if progress is None:
        progress = len(found) >= _MANY_FILES and sys.stderr is not None and sys.stderr.isatty()
    read, first_of_its_sort = [], dict[tuple[Path | None, bool], Path]()
    with progress_bar(check_bool("progress", progress), len(found), "file") as advance:
        for file, search in found:
            with naming_out_of_memory(file):
                sources = read_file(file, request, may_be_no_clip=search is not None and len(found) > 1)
            for source in sources:
                if source.fps is None and source_fps is None:
                    stated = (
                        "its own frame rate is skipped"
                        if "fps" in request.skip
                        else "it states no frame rate"
                    )
                    raise ValueError(f"{source.origin}: {stated}; pass source_fps")
                first_of_its_sort.setdefault((search, source.is_library), file)
                if search is not None and (search, not source.is_library) in first_of_its_sort:
                    raise ValueError(
                        f"{first_of_its_sort[search, True]}: it is a saved library among loose clips, such "
                        f"as {first_of_its_sort[search, False].name}, and may repeat them; move it, or list "
                        "the files"
                    )
            read += [(file, sources)] if sources else []
            advance(1)
    if not read:
        what = next(iter(request.left_out), "the file, which is no table").partition(", which ")[2]
        raise ValueError(f"{found[0].file}: it {what}; no file holds a clip")
    return read


def _rates(sources: list[Source], source_fps: float | None) -> list[float]:
    """Each clip's rate."""
    if source_fps is not None and all(source.fps for source in sources):
        for source in sources:
            if not math.isclose(source.fps or 0, source_fps, rel_tol=2e-4):
                raise ValueError(
                    f"{source.origin}: it states {source.fps:g} fps, but source_fps is {source_fps:g}, and "
                    "no file lacks a rate; to set the stated one aside, pass skip=['fps']"
                )
    return [source.fps or source_fps or math.nan for source in sources for _ in source.lengths]


def _names(read: list[tuple[Path, list[Source]]]) -> list[str]:
    names, stems = [], []
    for (_, sources), stem in zip(read, clip_names([file for file, _ in read]), strict=True):
        for source in sources:
            names += source.names or [stem]
            # A saved library's names stay as they are, even if they repeat.
            stems += [stem if source.names and not source.is_library else None] * len(source.lengths)
    uses = Counter(names)
    return [f"{stem}/{x}" if stem and uses[x] > 1 else x for x, stem in zip(names, stems, strict=True)]


def _own_metadata(source: Source) -> list[dict[str, Any]]:
    return source.clip_metadata or [{"joint_columns": source.joint_columns} if source.joint_columns else {}]


def _check_names(option: str, names: Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable):
        raise TypeError(f"{option} must be a list of names, got {describe(names)}")
    return [names] if isinstance(names, str) else list(names)


def _given_kinds(*lists: Iterable[str]) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for kind, names in zip((ROTATION_VECTORS, ANGLES, PLAIN), lists, strict=True):
        for name in _check_names(kind.replace(" ", "_"), names):
            if kinds.setdefault(name, kind) != kind:
                raise ValueError(f"{name!r} is in both {kinds[name].replace(' ', '_')} and {kind}")
    return kinds


def _named_kinds(
    sources: list[Source], fields: dict[str, Tensor], known: Mapping[str, str], know_smpl: bool
) -> dict[str, str]:
    """The kinds that the names of loose clips' fields give. It makes integers that are quaternions floats."""
    kinds = {}
    for name in () if all(source.is_library for source in sources) else fields.keys() - known.keys():
        if meaning.is_named_quaternion(name, values := fields[name]):
            kinds[name], fields[name] = QUATERNIONS, values if values.is_floating_point() else values.float()
        elif know_smpl and meaning.holds_smpl_vectors(name, values):
            kinds[name] = ROTATION_VECTORS
    return {name: kinds[name] for name in fields if name in kinds}


def _with_order(sources: list[Source], name: str, values: Tensor, given: str | None) -> tuple[str, Tensor]:
    """A quaternion field's kind and values. Those that may be a little off unit length are normalised."""
    is_named = name in sources[0].kinds or meaning.is_named_quaternion(name, values)
    first = None
    for source in sources:
        stated = source.kinds[name] if source.kinds.get(name) in ORDERS else source.quat_order
        order = meaning.order_of(name, stated or given) if not source.is_library else stated or given
        if order is None and is_named and not source.is_library:
            raise ValueError(
                f"{source.origin}: it does not say whether {name!r} is wxyz or xyzw; pass quat_order"
            )
        first = first or order or QUATERNIONS
        what = f"the kind of {name!r}"
        motion_metadata.check_same(what, source.origin, order or QUATERNIONS, sources[0].origin, first)
    lenient = [x.normalise or (first in ORDERS and (not is_named or x.is_library)) for x in sources]
    if any(lenient):
        frames = torch.tensor([sum(source.lengths) for source in sources], device="cpu")
        rows = (
            torch.tensor(lenient, device="cpu").repeat_interleave(frames).view(-1, *[1] * (values.ndim - 1))
        )
        length = values.norm(dim=-1, keepdim=True)
        # Unit quaternions keep their bits. So do those far from unit length, which a later check refuses.
        error = (length - 1).abs()
        values = torch.where(rows & (error > _ROUNDING) & (error <= NEARLY_UNIT), values / length, values)
    return first or QUATERNIONS, values


def _check_order_of_qpos(sources: list[Source], kinds: Mapping[str, str], given: str | None) -> None:
    """Refuse an order of xyzw that can only be meant for a qpos."""
    source = next((source for source in sources if (source.quat_order or given) == "xyzw"), None)
    qpos = meaning.named([name for name, kind in kinds.items() if kind == QPOS], meaning.Role.JOINTS)
    if source and qpos and not source.is_library and "xyzw" not in kinds.values():
        raise ValueError(
            f"{source.origin}: {qpos[0]!r} is a qpos, whose quaternion is wxyz, but the order is given as "
            "xyzw; if it is, save the root apart from the joints, as root_pos and root_quat"
        )


def _join(sources: list[Source], name: str) -> Tensor:
    """Takes the field from the sources, so that only one field is in memory twice."""
    parts = [source.fields.pop(name) for source in sources]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _place_of(sources: list[Source], row: int) -> str:
    index, row = locate(row, [sum(source.lengths) for source in sources])
    return sources[index].place_of(row)


def _and_more(places: Iterable[Path | str]) -> str:
    first, *others = dict.fromkeys(places)
    return f"{first} and {len(others):,} more" if others else str(first)
