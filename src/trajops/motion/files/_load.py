"""Reads many files, checks that they agree, and lays their clips end to end at one rate."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from trajops._runtime.checks import check_bool, check_choice, check_float, check_int, describe
from trajops._runtime.progress import progress_bar
from trajops.motion._clips import (
    ANGLES,
    AXES,
    ORDERS,
    ROTATION_VECTORS,
    Clips,
    check_kinds,
    check_values,
    locate,
    with_evident_kinds,
)
from trajops.motion.files import _agreement, _csv
from trajops.motion.files._formats import IN_FOLDERS, READERS, read_file
from trajops.motion.files._kinds import settle_kinds
from trajops.motion.files._limits import Allowance
from trajops.motion.files._paths import PathLike, clip_names, find_files
from trajops.motion.files._source import Request, Source
from trajops.motion.library._resample import resample

_MANY_FILES = 100


def load_clips(
    paths: PathLike | Iterable[PathLike],
    *,
    fps: float | None,
    source_fps: float | None,
    quat_order: str | None,
    skip: Iterable[str],
    max_bytes: int,
    progress: bool | None,
    rotation_vectors: Iterable[str] | None,
    angles: Iterable[str],
    up: str | None,
    degrees: bool | None,
    header: str,
) -> Clips:
    fps = None if fps is None else check_float("fps", fps, positive=True)
    source_fps = None if source_fps is None else check_float("source_fps", source_fps, positive=True)
    up = None if up is None else check_choice("up", up, AXES)
    given = _given_kinds(() if rotation_vectors is None else rotation_vectors, angles)
    request = Request(
        quat_order=None if quat_order is None else check_choice("quat_order", quat_order, ORDERS),
        skip=set(_check_names("skip", skip)),
        degrees=None if degrees is None else check_bool("degrees", degrees),
        check_header=check_choice("header", header, ("check", "ignore")) == "check",
        allowance=Allowance(check_int("max_bytes", max_bytes, minimum=0)),
    )
    files = find_files(paths, IN_FOLDERS)
    if degrees and all(READERS.get(file.suffix.lower()) is not _csv.read for file in files):
        raise ValueError(f"{files[0]}: degrees=True converts the joints of a csv, and no file is one")

    sources, names, stems, rates = [], [], [], []
    if progress is None:
        progress = len(files) >= _MANY_FILES and sys.stderr is not None and sys.stderr.isatty()
    with progress_bar(check_bool("progress", progress), len(files), "file") as advance:
        for file, stem in zip(files, clip_names(files), strict=True):
            for source in read_file(file, request):
                if (rate := source.fps or source_fps) is None:
                    raise ValueError(f"{source.origin}: it states no frame rate; pass source_fps")
                settle_kinds(source, given, request.quat_order, know_smpl=rotation_vectors is None)
                sources.append(source)
                names += source.names or [stem]
                # A saved library's names stay as they are, even if they repeat.
                is_keyed = source.names is not None and source.clip_metadata is None
                stems += [stem if is_keyed else None] * len(source.lengths)
                rates += [rate] * len(source.lengths)
            advance(1)
    if not sources:
        raise ValueError(f"{files[0]}: it holds a body's shape, and no array of frames")
    _agreement.settle_coincidences(sources)
    _agreement.drop_unlike_markers(sources, request)
    _agreement.check_agreement(sources, check_up=up is None)
    for name, kind in given.items():
        check_choice(f"a name in {kind.replace(' ', '_')}", name, sources[0].fields)

    metadata, clip_metadata = _agreement.split_metadata(sources)
    kinds = _agreement.shared_kinds(sources)
    fields = {name: _join(sources, name) for name in list(sources[0].fields)}
    check_kinds(kinds, fields)
    kinds |= with_evident_kinds(kinds, fields, metadata)
    check_values(fields, kinds, lambda row: _place_of(sources, row))

    lengths = [length for source in sources for length in source.lengths]
    fps = fps or max(rates)
    if set(rates) != {fps}:
        timing = torch.tensor(lengths, device="cpu"), torch.tensor(rates, dtype=torch.float64, device="cpu")
        fields, counts = resample(fields, kinds, *timing, fps)
        lengths = counts.tolist()
    uses = Counter(names)
    names = [
        f"{stem}/{name}" if stem and uses[name] > 1 else name for name, stem in zip(names, stems, strict=True)
    ]
    for what, places in request.left_out.items():
        _warn(what, places)
    return Clips(fields, lengths, names, fps, kinds, metadata, clip_metadata, up or sources[0].up)


def _check_names(option: str, names: Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable):
        raise TypeError(f"{option} must be a list of names, got {describe(names)}")
    return [names] if isinstance(names, str) else list(names)


def _given_kinds(rotation_vectors: Iterable[str], angles: Iterable[str]) -> dict[str, str]:
    kinds = dict.fromkeys(_check_names("rotation_vectors", rotation_vectors), ROTATION_VECTORS)
    for name in _check_names("angles", angles):
        if kinds.setdefault(name, ANGLES) != ANGLES:
            raise ValueError(f"{name!r} is in both rotation_vectors and angles")
    return kinds


def _join(sources: list[Source], name: str) -> Tensor:
    """Takes the field from the sources, so that only one field is in memory twice."""
    parts = [source.fields.pop(name) for source in sources]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _place_of(sources: list[Source], row: int) -> str:
    index, row = locate(row, [sum(source.lengths) for source in sources])
    return sources[index].place_of(row)


def _warn(what: str, places: list[Path | str]) -> None:
    others = f" and {len(places) - 1:,} more" if len(places) > 1 else ""
    warnings.warn(f"{places[0]}{others}: left out {what}", stacklevel=4)  # At the caller of `load`.
