"""The reader of files that hold a pickle, and the layouts in them: named arrays, MimicKit's or poselib's."""

import bz2
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from torch import Tensor

from trajops._runtime.checks import describe
from trajops.motion import rotations as motion_rotations
from trajops.motion.files.arrays import as_clip, convert
from trajops.motion.files.npz import open_archive, open_member, read_header
from trajops.motion.files.source import Allowance, Budget, NoClipError, Request, Source
from trajops.motion.files.unpickle import unpickle
from trajops.motion.meaning import whole_rate


def as_clips(file: Path, content: Any, request: Request) -> list[Source]:
    if not isinstance(content, dict):
        raise NoClipError(f"{file}: it must hold a dict of arrays or of clips, got {type(content).__name__}")
    if any(str(key).endswith(".weight") or (key == "weight" and "bias" in content) for key in content):
        raise NoClipError(f"{file}: it holds a model's weights, and no clip")
    clips = {str(key): x for key, x in content.items() if x is not None and str(key) not in request.skip}
    if not clips or "skeleton_tree" in content or not all(isinstance(clip, dict) for clip in clips.values()):
        return [_read_clip(str(file), content, request)]
    sources = []
    for key, clip in clips.items():
        try:
            sources.append(_read_clip(f"{file}, clip {key!r}", clip, request))
        except NoClipError as error:  # A folder must not leave out the file's other clips with it.
            raise ValueError(str(error)) from None
    for source, key in zip(sources, clips, strict=True):
        # Some tools use the path that the clip had on its author's machine.
        is_path = len(clips) == 1 and (key.startswith("/") or PureWindowsPath(key).is_absolute())
        source.names = None if is_path else [key]
    return sources


def _read_clip(origin: str, clip: dict[Any, Any], request: Request) -> Source:
    if "length_starts" in clip:  # As one clip, it would play across their ends.
        raise ValueError(f"{origin}: it packs many of ProtoMotions' clips; load their .motion files")
    if is_poselib := "skeleton_tree" in clip:
        clip = _from_poselib(origin, clip)
    elif {"frames", "loop_mode"} <= clip.keys():
        clip = _from_mimickit(origin, clip)
    kept = {
        str(name): value for name, value in clip.items() if value is not None and name not in request.skip
    }
    source = as_clip(origin, {name: _plain(origin, name, value) for name, value in kept.items()}, request)
    source.fps, source.normalise = source.fps and whole_rate(source.fps), not is_poselib
    return source


def _from_mimickit(origin: str, clip: dict[Any, Any]) -> dict[Any, Any]:
    rows = _numbers(origin, "frames", clip["frames"])
    if rows.ndim != 2 or rows.shape[1] < 6:
        raise ValueError(
            f"{origin}: 'frames' must be rows of a position (3), a rotation vector (3) and joints, "
            f"got {describe(rows)}"
        )
    rotation = motion_rotations.from_wxyz(
        motion_rotations.from_rotation_vector(rows[:, 3:6].float().double()), "xyzw"
    ).float()
    fields = {"root_pos": rows[:, :3], "root_quat_xyzw": rotation, "joint_pos": rows[:, 6:]}
    rest = {name: value for name, value in clip.items() if name != "frames"}
    return rest | {name: values.numpy() for name, values in fields.items()}


def _from_poselib(origin: str, clip: dict[Any, Any]) -> dict[Any, Any]:
    def entry(parent: Any, name: str) -> Any:
        if not isinstance(parent, dict) or name not in parent:
            raise ValueError(f"{origin}: it has poselib's skeleton, but no {name!r}")
        return parent[name]

    def numbers(parent: Any, name: str) -> Tensor:
        return _numbers(origin, name, entry(entry(parent, name), "arr"))

    tree = clip["skeleton_tree"]
    rotation, root = numbers(clip, "rotation").float(), numbers(clip, "root_translation")
    parents, offsets = numbers(tree, "parent_indices").long(), numbers(tree, "local_translation")
    names = entry(tree, "node_names")
    joints = len(names) if isinstance(names, list) else 0
    shapes = [list(x.shape) for x in (rotation, root, parents, offsets)]
    if not joints or shapes != [[*root.shape[:1], joints, 4], [*root.shape[:1], 3], [joints], [joints, 3]]:
        raise ValueError(
            f"{origin}: for {joints} joints, poselib's rotations, root, parents and offsets must have shapes "
            f"[T, J, 4], [T, 3], [J] and [J, 3], got {shapes}"
        )
    if parents[0] != -1 or not all(
        0 <= parent < joint for joint, parent in enumerate(parents[1:].tolist(), 1)
    ):
        raise ValueError(
            f"{origin}: in 'parent_indices', the root must be first and a parent before its child"
        )
    if not _numbers(origin, "is_local", entry(clip, "is_local")).all():
        world = motion_rotations.to_wxyz(rotation, "xyzw")
        local = motion_rotations.multiply(motion_rotations.conjugate(world[:, parents[1:]]), world[:, 1:])
        rotation[:, 1:] = motion_rotations.from_wxyz(local, "xyzw")
    arrays = {"root_pos": root, "local_rot_xyzw": rotation, "parents": parents, "offsets": offsets}
    return {"fps": clip.get("fps"), "joint_names": names} | {name: x.numpy() for name, x in arrays.items()}


def _numbers(origin: str, name: str, value: Any) -> Tensor:
    tensor = convert(origin, name, _plain(origin, name, value))
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{origin}: {name!r} must be numbers, and is text")
    return tensor


def _plain(origin: str, name: str, value: Any) -> Any:
    """An array with memory of its own, or text in lists, as an npz would have held it."""
    shape, items = [], [value]
    while all(isinstance(x, list | tuple) for x in items) and len(lengths := set(map(len, items))) == 1:
        shape.append(lengths.pop())
        items = [item for row in items for item in row]
    if items and all(map(_is_text, items)):
        texts = (np.array(x) if isinstance(x, bytes) else x for x in items)
        held = np.fromiter((convert(origin, name, x) for x in texts), object, len(items))
        return held.reshape(shape).tolist()
    # By their types first, since NumPy would pad text to the longest, and search ragged lists.
    if all(isinstance(x, int | float | np.ndarray) and not _is_text(x) for x in items):
        with suppress(ValueError):  # They differ in shape.
            array = np.array(items, order="C")
            if array.dtype.kind in "biuf":
                native = array.dtype.newbyteorder("=")
                return array.reshape((*shape, *array.shape[1:])).astype(native, copy=False)
    raise ValueError(
        f"{origin}: {name!r} is neither an array of real numbers nor text; leave it out with skip=[{name!r}]"
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes) or (isinstance(value, np.ndarray) and value.dtype.kind in "US")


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
