"""Turns what a user names into a list of files, and files into clip names."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeAlias

from trajops._runtime.checks import describe

PathLike: TypeAlias = str | os.PathLike[str]
Groups: TypeAlias = Sequence[Sequence[str]]  # Of suffixes, in their order of rank among files of one stem.


class Found(NamedTuple):
    file: Path
    search: Path | None  # The folder or glob that it came from.


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise TypeError(f"{name} must be a path, got {describe(value)}")
    return Path(os.path.expanduser(value))


def find_files(paths: PathLike | Iterable[PathLike], groups: Groups) -> list[Found]:
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given:
        raise ValueError("paths must name one or more files, got none")
    return [file for path in given for file in _expand(as_path("paths", path), groups)]


def _expand(path: Path, groups: Groups) -> list[Found]:
    if path.is_file():
        return [Found(path, None)]
    if path.is_dir():
        # Hidden files include the "._" companions that macOS leaves on other file systems.
        found = _clips_among([file for file in path.iterdir() if file.name[0] != "."], groups)
        listed = ", ".join(suffix for suffixes in groups for suffix in suffixes)
        missing = f"the folder holds no file of {listed} (for its subfolders, use a glob with **)"
    else:
        found = [Path(match) for match in glob.glob(str(path), recursive=True)]
        if path.name in ("*", "**"):
            found = _clips_among(found, groups)
        missing = "no file matches" if glob.has_magic(str(path)) else "no such file or folder"
    if files := sorted(file for file in found if not file.is_dir()):
        return [Found(file, path) for file in files]
    raise FileNotFoundError(f"{path}: {missing}")


def _clips_among(paths: list[Path], groups: Groups) -> list[Path]:
    ranks = {suffix: rank for rank, suffixes in enumerate(groups) for suffix in suffixes}
    ranked = []
    for file in paths:
        stem, suffix = os.path.splitext(file)
        inner, inner_suffix = os.path.splitext(stem)  # As in walk.pkl.gz.
        if suffix.lower() in ranks and not file.is_dir():
            ranked.append((ranks[suffix.lower()], inner if inner_suffix.lower() in ranks else stem, file))
    best = {stem: rank for rank, stem, _ in sorted(ranked, key=lambda entry: -entry[0])}
    return [file for rank, stem, file in ranked if best[stem] == rank]


def clip_names(files: list[Path]) -> list[str]:
    """Each file's stem or, where stems repeat, as much of its path as tells them apart."""
    names = [file.stem for file in files]
    if len(set(names)) == len(names):
        return names
    folders = [Path(os.path.abspath(file)).parent.parts for file in files]
    shared = sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False)))
    for last in names, [file.name for file in files]:
        uses = Counter(names)
        names = [
            "/".join((*folder[shared:], end)) if uses[name] > 1 else name
            for name, folder, end in zip(names, folders, last, strict=True)
        ]
    return names
