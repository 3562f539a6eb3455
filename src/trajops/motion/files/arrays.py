"""One clip from named arrays: which of them are per frame, and what the others state."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import describe
from trajops.motion import meaning
from trajops.motion.files.source import NoClipError, Request, Source
from trajops.motion.meaning import CONSTANT, PER_FRAME, Role, named, role_of


def as_clip(origin: str, arrays: dict[str, Any], request: Request, per_frame: Collection[str] = ()) -> Source:
    """`arrays` may also hold text, as strings and lists of them."""
    rate_name = _rate_name(arrays)
    values = {name: convert(origin, name, array) for name, array in arrays.items() if name != rate_name}
    series = {
        name: x
        for name, x in values.items()
        if isinstance(x, Tensor) and x.ndim and not CONSTANT.fullmatch(name)
    }
    if not series:
        raise NoClipError(f"{origin}: it holds no array of frames, only {sorted(values)[:20]}")
    motion = {
        name: x
        for name, x in series.items()
        if (name in per_frame or PER_FRAME.fullmatch(name)) and x.ndim > 1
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
    source = Source(
        origin, fields, [frames], metadata={name: x for name, x in values.items() if name not in fields}
    )
    if "fps" not in request.skip:
        source.fps = (
            _read_rate(origin, rate_name, arrays[rate_name]) if rate_name else _rate_of_times(arrays, fields)
        )
    _use_statements(source, request)
    return source


def _rate_name(arrays: dict[str, Any]) -> str | None:
    """The first that states a rate. `fps` ranks above the rate of a capture that the clip was made from."""
    rates = sorted(
        named(arrays, Role.RATE), key=lambda name: (name.lower() != "fps", "mocap" in name.lower())
    )
    others = (name for name in named(arrays, Role.FREQUENCY, Role.PERIOD) if _is_number(arrays[name]))
    return rates[0] if rates else next(others, None)


def _is_number(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.size == 1 and array.dtype.kind in "iuf"


def _rate_of_times(arrays: dict[str, Any], fields: dict[str, Tensor]) -> float | None:
    clocks = (name for name in named(fields, Role.CLOCK) if fields[name].numel() == len(fields[name]))
    if (name := next(clocks, None)) is None:
        return None
    return meaning.rate_of_clock(arrays[name].ravel().astype(float), meaning.clock_unit(name))


def _use_statements(source: Source, request: Request) -> None:
    """Take the up axis, the quaternions' order and the units out of the metadata, and apply them."""
    for name in [name for name in source.metadata if role_of(name) in (Role.UP, Role.ORDER, Role.UNITS)]:
        value, role = source.metadata[name], role_of(name)
        text = (
            " ".join(map(str, value)) if isinstance(value, list) else value if isinstance(value, str) else ""
        )
        if role is Role.UP and not (isinstance(value, Tensor) and value.numel() > 1):
            if not (up := request.up or meaning.axis_in(text)):
                raise ValueError(
                    f"{source.origin}: {name!r} must be 'x', 'y' or 'z', got {describe(value)}; pass up"
                )
            source.up = up
        elif role is Role.ORDER and (order := meaning.order_in(text)):
            if request.quat_order not in (None, order):
                raise ValueError(
                    f"{source.origin}: it states the order {order}, but quat_order is "
                    f"{request.quat_order!r}; if the file is wrong, pass skip=[{name!r}]"
                )
            source.quat_order = order
        elif role is Role.UNITS and None not in (
            units := [*map(meaning.unit_in, re.split(r"[\s,;]+", text))]
        ):
            _convert_units(source, name, {str(unit) for unit in units}, request.degrees)
        else:
            continue
        del source.metadata[name]


def _convert_units(source: Source, name: str, units: set[str], degrees: bool | None) -> None:
    advice = f"to keep the numbers, pass skip=[{name!r}]"
    if len(units & meaning.METRES.keys()) > 1 or {"deg", "rad"} <= units:
        raise ValueError(f"{source.origin}: {name!r} does not say which field is in which unit; {advice}")
    for unit in units - {"m", "rad"} - ({"deg"} if degrees is False else set()):
        try:
            source.fields = meaning.in_metres_and_radians(source.fields, source.metadata, unit)
        except ValueError as error:
            raise ValueError(f"{source.origin}: {error}; {advice}") from None
        if unit != "deg" and isinstance(offsets := source.metadata.get("offsets"), Tensor):
            source.metadata["offsets"] = offsets * meaning.METRES[unit]


def _read_rate(origin: str, name: str, array: Any) -> float:
    if not _is_number(array):
        raise ValueError(f"{origin}: {name!r} must be one number, got {describe(array)}")
    rate = float(str(array.reshape(-1)[0]))  # Through text, so that a float32 29.97 is 29.97.
    if not 1e-300 < rate < math.inf:
        raise ValueError(f"{origin}: {name!r} must be positive and finite, got {rate}")
    return meaning.rate_of_period(rate) if role_of(name) is Role.PERIOD else rate


def convert(origin: str, name: str, array: Any) -> Any:
    """Numbers as a tensor, with floats narrowed, and text as strings and lists of them."""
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
        array = meaning.narrowed(array)
    elif array.dtype.kind == "u" and array.itemsize > 1:  # Torch has few ops for these.
        if array.max(initial=0) >= 2**63:
            raise ValueError(f"{origin}: {name!r} holds {array.max()}, which is past int64")
        array = array.astype(np.int64)
    return torch.from_numpy(array)
