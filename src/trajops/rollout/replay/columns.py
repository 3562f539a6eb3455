"""What a `ReplayBuffer` stores of its user's data: its columns, and the time limits' last frames."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import as_tensor, describe
from trajops._runtime.memory import check_fits
from trajops._runtime.rows import take_rows
from trajops.rollout.replay.op import RingLayout, allocate
from trajops.rollout.stack.op import check_dim


class Kind(NamedTuple):
    """One environment's value at one step."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Finals(NamedTuple):
    """The last observations of time limits, in the order of their places. Rows beyond `size` are spare."""

    size: int
    places: Tensor
    frames: list[Tensor]  # For each part of the observation.

    def before(self, place: int) -> int:
        """How many lie before that place."""
        return int(torch.searchsorted(self.places[: self.size], place))


class Columns:
    """The parts of the observation, then the fields: each `[capacity, num_envs, ...]`, as first given."""

    def __init__(
        self,
        obs: Any,
        fields: Mapping[str, Any],
        lead: tuple[int, ...],
        layout: RingLayout,
        dim: int | None,
        device: torch.device,
    ) -> None:
        self.keys = tuple(obs.keys()) if isinstance(obs, Mapping) else None
        if self.keys is not None and not (self.keys and all(isinstance(key, str) for key in self.keys)):
            raise TypeError(
                f"obs as a dict must have one or more strings as its keys, got {describe(self.keys)}"
            )
        self.fields, self.parts, self.device = (
            tuple(fields),
            1 if self.keys is None else len(self.keys),
            device,
        )
        self._field_set = set(fields)
        # Plain strings, as `weights_only` refuses a state that holds an enum or a NumPy string.
        self.keys, self.fields = (
            self.keys and tuple(map("".join, self.keys)),
            tuple(map("".join, self.fields)),
        )
        names = ["obs"] if self.keys is None else [f"obs[{key!r}]" for key in self.keys]
        self.kinds = []
        for name, value in zip(
            [*names, *fields], [*self._parts_of("obs", obs), *fields.values()], strict=True
        ):
            tensor = as_tensor(name, value, share=True)
            if tensor.shape[: len(lead)] != lead:
                raise ValueError(f"{name} must have {list(lead)} as its first axes, got {describe(tensor)}")
            self.kinds.append(Kind(name, tuple(tensor.shape[len(lead) :]), tensor.dtype))
        for kind in self.kinds[: self.parts]:
            check_dim(dim, kind.shape, f"a frame of {kind.name}")
        size = sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in self.kinds)
        check_fits(
            f"a buffer of {layout.capacity} x {layout.num_envs} steps", size * math.prod(layout[:2]), device
        )
        self.tensors = [allocate((*layout[:2], *kind.shape), kind.dtype, device) for kind in self.kinds]

    def checked(
        self, obs: Any, fields: Mapping[str, Any], lead: tuple[int, ...], *, cast: bool = True
    ) -> list[Tensor]:
        """A value for each column. It must have the column's dtype already, unless `cast`."""
        if fields.keys() != self._field_set:
            raise ValueError(
                f"the fields must be those of the first add, {list(self.fields)}, got {list(fields)}"
            )
        values = [*self._parts_of("obs", obs), *map(fields.get, self.fields)]
        for kind, value in () if cast else zip(self.kinds, values, strict=True):
            if not isinstance(value, Tensor) or value.dtype != kind.dtype:
                raise ValueError(
                    f"{kind.name} must be {kind.dtype}, as in this buffer, got {describe(value)}"
                )
        return [
            conformed(kind, value, lead, self.device) for kind, value in zip(self.kinds, values, strict=True)
        ]

    def as_obs(self, parts: Sequence[Tensor]) -> Any:
        return parts[0] if self.keys is None else dict(zip(self.keys, parts, strict=True))

    def no_finals(self) -> Finals:
        # One spare row, as an op takes its slow route for a tensor without memory.
        return Finals(
            0,
            allocate((1,), torch.int64, self.device),
            [allocate((1, *k.shape), k.dtype, self.device) for k in self.kinds[: self.parts]],
        )

    def read_finals(self, final_obs: Any, limits: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The flat indices of the flagged time limits whose last frames are known, and those frames."""
        kinds = [kind._replace(name=f"final_{kind.name}") for kind in self.kinds[: self.parts]]
        index, lead = limits.flatten().nonzero()[:, 0], tuple(limits.shape)
        if not _is_by_env(final_obs):
            frames = []
            for kind, part in zip(kinds, self._parts_of("final_obs", final_obs), strict=True):
                whole = as_tensor(kind.name, part, share=True)
                whole = conformed(kind._replace(dtype=whole.dtype), whole, lead, whole.device)
                read = take_rows(whole.flatten(0, len(lead) - 1), index.to(whole.device))
                frames.append(conformed(kind, read, (len(index),), self.device))
            return index, frames
        steps = final_obs if len(lead) == 2 else [final_obs]
        if len(steps) != limits.numel() // lead[-1] or not all(
            step is None or (isinstance(step, np.ndarray | Tensor | Sequence) and len(step) == lead[-1])
            for step in steps
        ):
            raise ValueError(
                f"final_obs must have an entry for each of {list(lead)}, got {describe(final_obs)}"
            )
        found = {}
        for at in index.tolist():
            step = steps[at // lead[-1]]
            if step is not None and (entry := step[at % lead[-1]]) is not None:
                parts = zip(kinds, self._parts_of("final_obs", entry), strict=True)
                found[at] = [conformed(kind, part, (), self.device) for kind, part in parts]
        return index.new_tensor(list(found)), [
            torch.stack(part) for part in zip(*found.values(), strict=True)
        ]

    def _parts_of(self, name: str, obs: Any) -> list[Any]:
        if self.keys is None:
            if isinstance(obs, tuple) and any(isinstance(part, np.ndarray | Tensor) for part in obs):
                raise TypeError(
                    f"{name} must be a tensor, an array or a dict of them, got a tuple: "
                    "name its parts in a dict"
                )
            return [obs]
        if not isinstance(obs, Mapping) or set(obs.keys()) != set(self.keys):
            found = list(obs.keys()) if isinstance(obs, Mapping) else describe(obs)
            raise ValueError(
                f"{name} must be a dict with the first add's keys, {list(self.keys)}, got {found}"
            )
        return [obs[key] for key in self.keys]


def conformed(kind: Kind, value: Any, lead: tuple[int, ...], device: torch.device) -> Tensor:
    """`value`, detached, as a tensor of that kind on `device`. It may share the value's memory."""
    tensor = as_tensor(kind.name, value, share=True)
    if tensor.shape != lead + kind.shape:
        raise ValueError(f"{kind.name} must have shape {list(lead + kind.shape)}, got {describe(tensor)}")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype != kind.dtype:
        is_exact = not (kind.dtype.is_floating_point or kind.dtype.is_complex)
        if (is_exact and tensor.is_floating_point()) or (tensor.is_complex() and not kind.dtype.is_complex):
            raise TypeError(f"{kind.name} must fit the buffer's {kind.dtype}, got {describe(tensor)}")
        given, tensor = tensor, tensor.to(kind.dtype)
        overflows = kind.dtype == torch.float16 and not tensor.isinf().equal(given.isinf())
        if overflows or (is_exact and kind.dtype != torch.int64 and not tensor.long().equal(given.long())):
            raise ValueError(f"{kind.name} must fit the buffer's {kind.dtype}, got a value that does not")
    return tensor if tensor.device == device else tensor.to(device)


def appended(finals: Finals, places: Tensor, frames: Sequence[Tensor], oldest: int) -> Finals:
    """`finals` and more frames; `finals` stays valid. If it is full, places before `oldest` are dropped."""
    count, room, parts = finals
    if count + len(places) > len(room):
        dropped = finals.before(oldest)
        size = (count - dropped + len(places)) * 5 // 4 + 1
        room, *parts = (allocate((size, *old.shape[1:]), old.dtype, old.device) for old in (room, *parts))
        for new, old in zip((room, *parts), (finals.places, *finals.frames), strict=True):
            new[: count - dropped] = old[dropped:count]
        count -= dropped
    for held, new in zip((room, *parts), (places, *frames), strict=True):
        held[count : count + len(places)] = new
    return Finals(count + len(places), room, parts)


def _is_by_env(final_obs: Any) -> bool:
    """Whether it has Gymnasium's form: an observation or None for each environment, or steps of that."""
    if isinstance(final_obs, np.ndarray):
        return final_obs.dtype == object
    return isinstance(final_obs, list | tuple)
