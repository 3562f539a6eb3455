"""Which reader a file goes to."""

import re
from collections.abc import Callable
from pathlib import Path

from trajops.motion.files import bvh, csv, npz, pickles
from trajops.motion.files.npz import open_archive
from trajops.motion.files.source import NoClipError, Request, Source
from trajops.motion.files.table import is_table

Reader = Callable[[Path, Request], list[Source]]

READERS: dict[str, Reader] = {
    ".npz": npz.read,
    **dict.fromkeys((".csv", ".tsv", ".txt"), csv.read),
    ".bvh": bvh.read,
    ".npy": pickles.read_npy,
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".pt", ".pth", ".motion"), pickles.read_pickle),
    **dict.fromkeys(pickles.COMPRESSED, pickles.read_pickle),
}
# Of a folder's files with one stem, those of the first group count: clips often lie beside their sources.
IN_FOLDERS = (
    (".npz", ".csv"),
    (".bvh", ".pkl", ".pickle", ".joblib", ".npy", ".pt", ".motion"),
    (".tsv", ".pth"),
    pickles.COMPRESSED,
    (".txt",),
)
# How other files begin that turn up among clips.
_FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    rb'\{\s*["}]|\[\s*(\[|\{|"|-?\d[\d.e+-]*\s*,)': "JSON, such as DeepMimic's clips, which is not read",
    rb"(?i)<!doctype html|<html": "a web page; download the raw file",
    rb"Kaydara FBX|; FBX": "FBX, which is not read; export it as BVH",
}


def read_file(file: Path, request: Request, may_be_no_clip: bool) -> list[Source]:
    """With `may_be_no_clip`, as for a folder's files, one that is plainly something else is left out."""
    if not file.is_file():
        raise FileNotFoundError(f"{file}: no such file")
    with file.open("rb") as stream:
        head = stream.read(256)
    if may_be_no_clip and file.suffix.lower() in (".txt", ".tsv"):
        if (what := _foreign(head)) and what.startswith("JSON"):
            request.left_out[f"the file, which is {what}"].append(file)
            return []
        if not (what or is_table(file)):
            return []
    try:
        sources = _reader_of(file, head)(file, request)
    except ValueError as error:
        if what := _foreign(head):  # Only now, since a table's title may begin in any way.
            raise ValueError(f"{file}: it is {what}") from None
        if not (may_be_no_clip and isinstance(error, NoClipError)):
            raise
        request.left_out[
            "the file, which holds no clip in a form that is read; load it alone to see why"
        ].append(file)
        return []
    if not all(source.fields for source in sources):
        raise ValueError(f"{file}: skip leaves none of its fields")
    return sources


def _foreign(head: bytes) -> str | None:
    head = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((what for start, what in _FOREIGN.items() if re.match(start, head)), None)


def _reader_of(file: Path, head: bytes) -> Reader:
    suffix = file.suffix.lower()
    if head.startswith(b"PK\x03\x04") and suffix != ".npz":  # A library may be saved under any name.
        with open_archive(file) as archive:
            return pickles.read_torch if pickles.torch_folder(archive) else npz.read
    if suffix not in READERS:
        raise ValueError(f"{file}: a clip must be a file of {', '.join(READERS)}")
    return READERS[suffix]
