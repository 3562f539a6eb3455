"""Reads many files, checks that they agree, and lays their clips end to end at one rate."""

import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from trajops._runtime.checks import check_bool, check_choice, check_float, check_int, describe
from trajops._runtime.progress import progress_bar
from trajops.motion._clips import ORDERS, Clips, check_values, is_quaternion, locate, order_of
from trajops.motion.files import _csv, _npz, _saved
from trajops.motion.files._agreement import check_agreement, settle_coincidences
from trajops.motion.files._archive import Allowance, read_arrays
from trajops.motion.files._paths import PathLike, clip_names, find_files
from trajops.motion.files._source import Source
from trajops.motion.library._lookup import resample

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
    quat_order = None if quat_order is None else check_choice("quat_order", quat_order, ORDERS)
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a list of names, got {describe(skip)}")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    allowance = Allowance(check_int("max_bytes", max_bytes, minimum=0))
    files = find_files(paths)

    sources, rates = [], []
    if progress is None:
        progress = len(files) >= _MANY_FILES and sys.stderr is not None and sys.stderr.isatty()
    with progress_bar(check_bool("progress", progress), len(files), "file") as advance:
        for file in files:
            source = _read(file, quat_order, skipped, allowance)
            if (rate := source.fps or source_fps) is None:
                raise ValueError(f"{file}: it states no frame rate; pass source_fps")
            if source.quaternions is None:
                source.quaternions = _orders(source, quat_order)
            sources.append(source)
            rates += [rate] * len(source.lengths)
            advance(1)
    settle_coincidences(sources)
    check_agreement(sources)

    first, lengths = sources[0], [length for source in sources for length in source.lengths]
    names = [
        name
        for source, stem in zip(sources, clip_names(files), strict=True)
        for name in source.names or [stem]
    ]
    fields, orders = {name: _join(sources, name) for name in list(first.fields)}, first.quaternions or {}

    def place_of(row: int) -> str:
        index, row = locate(row, [sum(source.lengths) for source in sources])
        return sources[index].place_of(row)

    check_values(fields, orders, place_of)
    fps = fps or max(rates)
    if set(rates) != {fps}:
        timing = torch.tensor(lengths, device="cpu"), torch.tensor(rates, dtype=torch.float64, device="cpu")
        fields, counts = resample(fields, orders, *timing, fps)
        lengths = counts.tolist()
    return Clips(fields, lengths, names, fps, orders, first.metadata, [{} for _ in lengths], up or "z")


def _read(file: Path, quat_order: str | None, skip: set[str], allowance: Allowance) -> Source:
    if not file.is_file():
        raise FileNotFoundError(f"{file}: no such file")
    with file.open("rb") as stream:
        is_archive = stream.read(4) == b"PK\x03\x04"
    if is_archive or file.suffix.lower() == ".npz":
        arrays = read_arrays(file, skip, allowance)
        return (
            _saved.read_library(file, arrays, skip)
            if _saved.HEADER in arrays
            else _npz.read_clip(file, arrays)
        )
    if file.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise ValueError(f"{file}: a clip must be an .npz or a .csv file")
    allowance.spend(file.stat().st_size, file)
    source = _csv.read_clip(file, quat_order, skip)
    if not source.fields:
        raise ValueError(f"{file}: skip leaves none of its fields")
    return source


def _orders(source: Source, quat_order: str | None) -> dict[str, str]:
    orders = {}
    for name, values in source.fields.items():
        if is_quaternion(name, values):
            if (order := order_of(name, quat_order)) is None:
                raise ValueError(
                    f"{source.file}: it does not say whether {name!r} is wxyz or xyzw; pass quat_order"
                )
            orders[name], source.fields[name] = order, values.float()
    return orders


def _join(sources: list[Source], name: str) -> Tensor:
    """Takes the field from the sources, so that only one field is in memory twice."""
    parts = [source.fields.pop(name) for source in sources]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
