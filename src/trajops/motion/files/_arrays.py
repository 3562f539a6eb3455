"""One clip from named arrays: which of them are per frame, and which is the rate."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import describe
from trajops.motion.files._source import Source

_RATE_NAMES = ("fps", "frame_rate", "framerate", "mocap_frame_rate", "mocap_framerate")
# These are per frame, so one of another length is damaged and not metadata.
_MOTION = re.compile(r"(joint|dof|body|root|local|global)_(\w+_)?(pos|vel|quat|rot)(_w|_wxyz|_xyzw)?")
# These describe the body, even if it has as many joints as the clip has frames.
BODY = re.compile(r"parents|parent_(ids|indices)|kintree_table|\w*(offsets|limits)|betas|markers_latent")


def as_clip(origin: str, arrays: dict[str, Any], per_frame: Collection[str] = ()) -> Source:
    """`arrays` may also hold text, as strings and lists of them."""
    rate_name = next((name for name in _RATE_NAMES if name in arrays), None)
    fps = None if rate_name is None else _read_rate(origin, rate_name, arrays[rate_name])
    values = {name: convert(origin, name, array) for name, array in arrays.items() if name != rate_name}
    series = {
        name: x for name, x in values.items() if isinstance(x, Tensor) and x.ndim and not BODY.fullmatch(name)
    }
    if not series:
        raise ValueError(f"{origin}: it holds no array of frames, only {sorted(values)[:20]}")
    motion = {
        name: x for name, x in series.items() if (name in per_frame or _MOTION.fullmatch(name)) and x.ndim > 1
    }
    votes = Counter[int]()
    for x in (motion or series).values():
        votes[len(x)] += x.numel()
    frames = votes.most_common(1)[0][0]
    fields = {name: x for name, x in series.items() if len(x) == frames}
    if odd := next((name for name in motion if name not in fields), None):
        raise ValueError(
            f"{origin}: {odd!r} has {len(motion[odd])} frames, but {next(iter(fields))!r} has {frames}; "
            f"if it is not per frame, pass skip=[{odd!r}]"
        )
    if not any(x.numel() for x in fields.values()):
        raise ValueError(f"{origin}: the clip has no frames")
    metadata = {name: x for name, x in values.items() if name not in fields}
    return Source(origin, fields, [frames], fps, metadata)


def _read_rate(origin: str, name: str, array: Any) -> float:
    if not isinstance(array, np.ndarray) or array.size != 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"{origin}: {name!r} must be one number, got {describe(array)}")
    rate = float(str(array.reshape(-1)[0]))  # Through text, so that a float32 29.97 is 29.97.
    if not 0 < rate < math.inf:
        raise ValueError(f"{origin}: {name!r} must be positive and finite, got {rate}")
    return rate


def convert(origin: str, name: str, array: Any) -> Any:
    """Numbers as a tensor, with floats in float32, and text as strings and lists of them."""
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.kind in "US":
        if not array.size:  # Its other axes may claim any length.
            return []
        try:
            return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).tolist()
        except (ValueError, SystemError) as error:
            raise ValueError(f"{origin}: {name!r} is not valid text ({error})") from None
    if array.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):  # What does not fit is reported with its place.
            array = array.astype(np.float32, copy=False)
    elif array.dtype.kind == "u" and array.itemsize > 1:  # Torch has few ops for these.
        if array.max(initial=0) >= 2**63:
            raise ValueError(f"{origin}: {name!r} holds {array.max()}, which is past int64")
        array = array.astype(np.int64)
    return torch.from_numpy(array)
