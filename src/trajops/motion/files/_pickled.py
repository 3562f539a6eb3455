"""The files that hold a pickle: bare or compressed, in an npy, or in torch's archive."""

import bz2
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trajops.motion.files._archive import open_archive, open_member, read_header
from trajops.motion.files._layouts import as_clips
from trajops.motion.files._limits import Allowance, Budget
from trajops.motion.files._source import NoClipError, Request, Source
from trajops.motion.files._unpickle import unpickle

_PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_CHUNK = 1 << 20
COMPRESSED = ".z", ".gz", ".bz2", ".xz", ".lzma"  # joblib compresses the files that end in these.
# How each of joblib's compressed files begins.
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x78": zlib.decompressobj,
    b"\x1f\x8b": lambda: zlib.decompressobj(zlib.MAX_WBITS + 16),
    b"BZh": bz2.BZ2Decompressor,
    **dict.fromkeys((b"\xfd7zXZ", b"\x5d\x00"), lambda: lzma.LZMADecompressor(memlimit=1 << 27)),
}


def read_pickle(file: Path, request: Request) -> list[Source]:
    request.allowance.spend(file.stat().st_size, file)
    content = file.read_bytes()
    if content.startswith(b"\x04\x22\x4d\x18"):
        raise ValueError(f"{file}: it is compressed with lz4, which is not read; save it with zlib")
    if start := next(filter(content.startswith, _DECOMPRESSORS), None):
        content = _decompress(file, content, _DECOMPRESSORS[start](), request.allowance)
    _check_protocol(file, content)
    return as_clips(
        file, unpickle(io.BytesIO(content), Budget(file, request.allowance, len(content))), request
    )


def read_npy(file: Path, request: Request) -> list[Source]:
    request.allowance.spend(size := file.stat().st_size, file)
    stream = io.BytesIO(file.read_bytes())
    try:
        shape, _, dtype = read_header(stream)
    except Exception as error:  # Damage surfaces as errors of many kinds.
        raise ValueError(f"{file}: its header is cut short, damaged or not NumPy's ({error!r})") from None
    if not dtype.hasobject:
        raise NoClipError(
            f"{file}: it holds one array of shape {list(shape)}, and does not say what that means; "
            "an .npy must hold a dict, as poselib's do"
        )
    return as_clips(file, unpickle(stream, Budget(file, request.allowance, size)), request)


def torch_folder(archive: zipfile.ZipFile) -> str | None:
    """The folder that `torch.save` puts all records in, if it wrote this archive."""
    return next(
        (name.removesuffix("data.pkl") for name in archive.namelist() if name.endswith("/data.pkl")), None
    )


def read_torch(file: Path, request: Request) -> list[Source]:
    with open_archive(file) as archive:
        folder, size = torch_folder(archive), sum(member.file_size for member in archive.infolist())
        request.allowance.spend(size, file)

        def record(name: str) -> bytes:
            try:
                member = archive.getinfo(f"{folder}{name}")
                with open_member(archive, member) as stream:
                    return stream.read(member.file_size)
            except MemoryError:
                raise
            except Exception as error:
                raise ValueError(f"{file}: the record {name!r} is missing or damaged ({error!r})") from None

        if f"{folder}byteorder" in archive.namelist() and record("byteorder") != b"little":
            raise ValueError(f"{file}: its tensors are not little-endian")
        budget = Budget(file, request.allowance, size)
        content = unpickle(io.BytesIO(record("data.pkl")), budget, lambda key: record(f"data/{key}"))
    return as_clips(file, content, request)


def _check_protocol(file: Path, content: bytes) -> None:
    if not content.startswith(_PROTOCOLS):
        kind = NoClipError if file.suffix.lower() in COMPRESSED else ValueError
        raise kind(f"{file}: it is not a pickle of protocol 2 to 5; it begins with {content[:16]!r}")


def _decompress(file: Path, content: bytes, decompressor: Any, allowance: Allowance) -> bytes:
    """A piece at a time, since no header says how much it unpacks to."""
    unpacked, packed = io.BytesIO(), io.BytesIO(content)
    while not decompressor.eof:
        # zlib hands back the input that it has not used, and the others keep it.
        pending = getattr(decompressor, "unconsumed_tail", b"")
        if not pending and getattr(decompressor, "needs_input", True):
            pending = packed.read(_CHUNK)
        try:
            piece = decompressor.decompress(pending, _CHUNK)
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(
                f"{file}: it is damaged after {unpacked.tell():,} unpacked bytes ({error})"
            ) from None
        if not (piece or pending or decompressor.eof) and packed.tell() == len(content):
            raise ValueError(f"{file}: it is cut short after {unpacked.tell():,} unpacked bytes")
        if len(piece) > 1 and not unpacked.tell():
            _check_protocol(file, piece)
        allowance.spend(len(piece), file)
        unpacked.write(piece)
    return unpacked.getvalue()
