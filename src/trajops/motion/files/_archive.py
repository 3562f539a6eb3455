"""Reads zip archives and NumPy's arrays without trusting them."""

import io
import math
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from trajops.motion.files._limits import Allowance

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
