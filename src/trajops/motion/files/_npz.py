"""The clips of an npz file: named arrays, AMASS's among them, or a saved library."""

from pathlib import Path

from trajops.motion.files import _saved
from trajops.motion.files._archive import open_archive, read_arrays
from trajops.motion.files._arrays import as_clip
from trajops.motion.files._source import Request, Source
from trajops.motion.meaning import CONSTANT, SMPL_ROTATIONS, Role, role_of, whole_rate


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
    if _saved.HEADER in arrays:
        return [_saved.read_library(file, arrays, request.skip)]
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
