"""Which reader a file goes to."""

import re
from collections.abc import Callable
from pathlib import Path

from trajops.motion.files import _bvh, _csv, _npz, _pickled
from trajops.motion.files._archive import open_archive
from trajops.motion.files._source import Request, Source

Reader = Callable[[Path, Request], list[Source]]

READERS: dict[str, Reader] = {
    ".npz": _npz.read,
    **dict.fromkeys((".csv", ".tsv", ".txt"), _csv.read),
    ".bvh": _bvh.read,
    ".npy": _pickled.read_npy,
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".pt", ".pth", ".motion"), _pickled.read_pickle),
    **dict.fromkeys((".z", ".gz", ".bz2", ".xz", ".lzma"), _pickled.read_pickle),  # joblib compresses these.
}
# A folder gives its files of the first group that it has: clips often lie beside their sources or a model.
IN_FOLDERS = (".npz", ".csv"), (".bvh", ".pkl", ".pickle", ".joblib", ".npy", ".pt", ".motion")
# How other files begin that turn up among clips.
_FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    rb'\{\s*["}]|\[\s*(\[|\{|"|-?\d[\d.e+-]*\s*,)': "JSON, such as DeepMimic's clips, which is not read",
    rb"(?i)<!doctype html|<html": "a web page; download the raw file",
    rb"Kaydara FBX|; FBX": "FBX, which is not read; export it as BVH",
}


def read_file(file: Path, request: Request) -> list[Source]:
    if not file.is_file():
        raise FileNotFoundError(f"{file}: no such file")
    with file.open("rb") as stream:
        head = stream.read(256)
    try:
        sources = _reader_of(file, head)(file, request)
    except ValueError:  # Only now, since a table's title may begin in any way.
        for start, what in _FOREIGN.items():
            if re.match(start, head.removeprefix(b"\xef\xbb\xbf").lstrip()):
                raise ValueError(f"{file}: it is {what}") from None
        raise
    if not all(source.fields for source in sources):
        raise ValueError(f"{file}: skip leaves none of its fields")
    return sources


def _reader_of(file: Path, head: bytes) -> Reader:
    suffix = file.suffix.lower()
    if head.startswith(b"PK\x03\x04") and suffix != ".npz":  # A library may be saved under any name.
        with open_archive(file) as archive:
            return _pickled.read_torch if _pickled.torch_folder(archive) else _npz.read
    if suffix not in READERS:
        raise ValueError(f"{file}: a clip must be a file of {', '.join(READERS)}")
    return READERS[suffix]
