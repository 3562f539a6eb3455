"""The clips in what a pickle held: named arrays, a dict of such clips, MimicKit's rows or poselib's."""

from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from torch import Tensor

from trajops._runtime.checks import describe
from trajops.motion import _rotations
from trajops.motion.files._arrays import as_clip, convert
from trajops.motion.files._source import NoClipError, Request, Source
from trajops.motion.meaning import whole_rate


def as_clips(file: Path, content: Any, request: Request) -> list[Source]:
    if not isinstance(content, dict):
        raise NoClipError(f"{file}: it must hold a dict of arrays or of clips, got {type(content).__name__}")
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
    rotation = _rotations.from_wxyz(
        _rotations.from_rotation_vector(rows[:, 3:6].float().double()), "xyzw"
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
        world = _rotations.to_wxyz(rotation, "xyzw")
        local = _rotations.multiply(_rotations.conjugate(world[:, parents[1:]]), world[:, 1:])
        rotation[:, 1:] = _rotations.from_wxyz(local, "xyzw")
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
