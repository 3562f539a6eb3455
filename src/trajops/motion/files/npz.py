"""The reader of npz files, which does not trust them: named arrays such as AMASS's, or a saved library."""

import io
import json
import math
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from trajops._runtime.checks import check_choice, check_float, check_int
from trajops._runtime.memory import as_array
from trajops._runtime.npz import write_npz
from trajops.motion.clips import (
    AXES,
    KINDS,
    PLAIN,
    WORLD_RATES,
    WRAPS,
    Clips,
    check_kinds,
    check_values,
    locate,
)
from trajops.motion.files.arrays import as_clip
from trajops.motion.files.paths import PathLike, as_path
from trajops.motion.files.source import Allowance, Request, Source
from trajops.motion.library.arguments import check_names
from trajops.motion.meaning import CONSTANT, SMPL_ROTATIONS, Role, role_of, whole_rate

_CHUNK = 1 << 22
_LONGEST_HEADER = 10_000


class UnsupportedError(Exception):
    """Valid data that is not read. The message continues a sentence that begins with the data's name."""


@contextmanager
def open_archive(file: Path) -> Iterator[zipfile.ZipFile]:
    with file.open("rb") as stream:
        try:
            archive = zipfile.ZipFile(stream)
        except Exception as error:  # Damage surfaces as errors of many kinds.
            raise ValueError(f"{file}: the archive is cut short, damaged or not an npz ({error})") from None
        listed = archive.infolist()
        names = {member.filename.removesuffix(".npy") for member in listed}
        # A damaged comment length would swallow the members after it, with no checksum to tell.
        if len(names) < len(listed) or any(member.comment for member in listed):
            raise ValueError(f"{file}: the archive's list of arrays is damaged")
        yield archive


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile does not bound what the other methods unpack at once.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedError("is compressed in a way that NumPy and torch never write")
    return archive.open(member)


def read_arrays(
    file: Path, archive: zipfile.ZipFile, skip: Collection[str], allowance: Allowance
) -> dict[str, np.ndarray | None]:
    """An array of pickled objects is None."""
    if not any(name.endswith(".npy") for name in archive.namelist()):
        raise ValueError(f"{file}: the archive holds neither NumPy's arrays nor torch's tensors")
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    members = {name: member for name, member in members.items() if name not in skip}
    allowance.spend(sum(member.file_size for member in members.values()), file)
    arrays = {}
    for name, member in members.items():
        try:
            with open_member(archive, member) as stream:
                arrays[name] = _read_array(stream, member.file_size)
        except UnsupportedError as error:
            raise ValueError(f"{file}: {name!r} {error}; leave it out with skip=[{name!r}]") from None
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{file}: the array {name!r} is cut short or damaged ({error!r})") from None
    return arrays


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An npy's shape, whether it is column-major, and its dtype."""
    magic = stream.read(npy.MAGIC_LEN)
    if not magic.startswith(npy.MAGIC_PREFIX):
        raise UnsupportedError("is not a NumPy array")
    size_field = stream.read(2 if magic[-2] == 1 else 4)
    header = size_field + stream.read(min(int.from_bytes(size_field, "little"), _LONGEST_HEADER))
    return _parse_header(header, len(size_field))


def _read_array(stream: IO[bytes], stream_size: int) -> np.ndarray | None:
    start = io.BytesIO(stream.read(min(_CHUNK, stream_size)))  # Each read of an archive is slow.
    shape, column_major, dtype = read_header(start)
    if dtype.hasobject:
        return None
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        raise UnsupportedError(f"has dtype {dtype}, which is neither real numbers nor text")
    size, held = math.prod(shape) * dtype.itemsize, stream_size - start.tell()
    if size != held:
        raise ValueError(f"shape {list(shape)} needs {size:,} bytes, and it has {held:,}")
    content = np.empty(size, np.uint8)
    for done in range(start.readinto(content.data), size, _CHUNK):
        content[done : done + _CHUNK].data[:] = stream.read(min(_CHUNK, size - done))
    array = content.view(dtype).reshape(shape, order="F" if column_major else "C")
    return array.astype(dtype.newbyteorder("="), order="C", copy=False)


@lru_cache(maxsize=4096)  # Parsing takes longer than reading a short clip.
def _parse_header(header: bytes, size_bytes: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    parse = npy.read_array_header_1_0 if size_bytes == 2 else npy.read_array_header_2_0
    return parse(io.BytesIO(header))


HEADER = "trajops_motion_library"
_VERSION = 3


def save_clips(clips: Clips, file: PathLike) -> None:
    def place_of(row: int) -> str:
        clip, frame = locate(row, clips.lengths)
        return f"cannot save {clips.names[clip]!r}, frame {frame}"

    path, arrays = as_path("file", file), dict[str, Any]()
    check_values(clips.fields, clips.kinds, place_of)  # `load` would refuse the file.

    def entry(value: Any) -> dict[str, Any]:
        if not isinstance(value, Tensor):
            return {"text": value}
        name, is_bfloat16 = f"array_{len(arrays)}", value.dtype == torch.bfloat16  # NumPy has no bfloat16.
        arrays[name] = as_array(value.detach().view(torch.int16) if is_bfloat16 else value)
        return {"array": name, "bfloat16": is_bfloat16}

    def entries(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: entry(value) for name, value in values.items()}

    header = {
        "version": _VERSION,
        "fps": clips.fps,
        "names": clips.names,
        "lengths": clips.lengths,
        "up": clips.up,
        "kinds": {name: kind for name, kind in clips.kinds.items() if kind != WRAPS},
        "cycles": clips.cycles,
        "fields": entries(clips.fields),
        "metadata": entries(clips.metadata),
        "clip_metadata": [entries(own) for own in clips.clip_metadata],
    }
    arrays[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    write_npz(path, arrays)


def read_library(file: Path, arrays: dict[str, np.ndarray], skip: Collection[str]) -> Source:
    try:
        header = json.loads(arrays[HEADER].tobytes())
        if header["version"] == 1:
            own: list[dict[str, Any]] = [{} for _ in header["lengths"]]
            header |= {"version": 2, "up": "z", "kinds": header["quaternions"], "clip_metadata": own}
        if header["version"] == 2:
            header |= {"version": 3, "cycles": []}
        if header["version"] == _VERSION:
            return _restore(file, header, arrays, skip)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{file}: the saved library is damaged ({error!r})") from None
    raise ValueError(
        f"{file}: the library has format version {header['version']!r}, and this trajops reads up to "
        f"version {_VERSION}; a newer file needs a newer trajops"
    )


def _restore(
    file: Path, header: dict[str, Any], arrays: dict[str, np.ndarray], skip: Collection[str]
) -> Source:
    def value(entry: dict[str, Any]) -> Any:
        if "text" in entry:
            return entry["text"]
        tensor = torch.from_numpy(arrays[entry["array"]])
        return tensor.view(torch.bfloat16) if entry["bfloat16"] else tensor

    fields, metadata, *clip_metadata = (
        {name: value(entry) for name, entry in part.items() if name not in skip}
        for part in (header["fields"], header["metadata"], *header["clip_metadata"])
    )
    lengths = header["lengths"]
    if not lengths or not all(type(length) is int and length > 0 for length in lengths):
        raise ValueError("a clip's length is not a positive integer")
    if {values.shape[0] for values in fields.values()} != {sum(lengths)}:
        raise ValueError("its fields do not have as many frames as its clips")
    if len(clip_metadata) != len(lengths):
        raise ValueError("it does not have metadata for each clip")
    kinds = {
        name: check_choice(name, kind, (*KINDS, PLAIN, WORLD_RATES))
        for name, kind in header["kinds"].items()
        if name not in skip
    }
    check_kinds(kinds, fields)
    fps, up = check_float("fps", header["fps"], positive=True), check_choice("up", header["up"], AXES)
    names = check_names(header["names"], len(lengths))
    cycles = tuple(
        check_int("a cycle", clip, minimum=0, maximum=len(lengths) - 1) for clip in header["cycles"]
    )
    stated = None if "fps" in skip else fps
    return Source(str(file), fields, lengths, stated, metadata, names, kinds, up, None, clip_metadata, cycles)


def read(file: Path, request: Request) -> list[Source]:
    with open_archive(file) as archive:
        stored = set(archive.namelist())
        found = read_arrays(file, archive, request.skip, request.allowance)
    is_amass = "betas.npy" in stored or {"poses.npy", "trans.npy"} <= stored
    arrays = {name: array for name, array in found.items() if array is not None}
    for name in (name for name in found if name not in arrays):
        if not is_amass or role_of(name) in (Role.SMPL_TRANSLATION, *SMPL_ROTATIONS):
            raise ValueError(
                f"{file}: {name!r} holds pickled Python objects, which are never loaded from an npz; "
                f"leave it out with skip=[{name!r}]"
            )
        request.left_out[f"{name!r}, which holds pickled Python objects"].append(file)
    if HEADER in arrays:
        return [read_library(file, arrays, request.skip)]
    if not is_amass:
        return [as_clip(str(file), arrays, request)]
    if all(not x.ndim or x.dtype.kind in "US" or CONSTANT.fullmatch(name) for name, x in arrays.items()):
        request.left_out["the file, which holds a body's shape, and no array of frames"].append(file)
        return []
    has_fixed_root = "trans" in arrays and arrays["trans"].size == 3
    source = as_clip(
        str(file), arrays, request, per_frame=("poses",) if has_fixed_root else ("poses", "trans")
    )
    source.fps = source.fps and whole_rate(source.fps)
    return [source]
