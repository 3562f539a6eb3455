"""The state of the items in flight, laid end to end."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, as_tensor, check_tensor, describe
from trajops.episodes import Episodes

_RECYCLED_FROM = 4096  # Bytes.


class InflightBatch(Mapping[str, Tensor]):
    """What `run_inflight` gives to `step`: `batch[field]` is that field of all items, joined on axis 0."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._fields: dict[str, Tensor] = {}
        self._rows: dict[str, list[int]] = {}  # Each item's length in each field.
        self._kinds: dict[str, tuple[torch.dtype, torch.device, torch.Size]] = {}
        self._joiners: dict[str, _Joiner] = defaultdict(_Joiner)
        self._episodes: dict[str, Episodes] = {}
        self._id_tensor: Tensor | None = None

    @property
    def ids(self) -> Tensor:
        """The items' ids, int64 `[items]`, in the batch's order and on the device of the first field."""
        if self._id_tensor is None:
            self._id_tensor = torch.tensor(self._ids, device=next(iter(self._fields.values())).device)
        return self._id_tensor

    def episodes(self, field: str) -> Episodes:
        """The items' boundaries in `batch[field]`. The same object is returned until they change."""
        if field not in self._episodes:
            device = self[field].device
            self._episodes[field] = Episodes.from_lengths(torch.tensor(self._rows[field], device=device))
        return self._episodes[field]

    def __getitem__(self, field: str) -> Tensor:
        if field not in self._fields:
            raise KeyError(f"the batch has no field {field!r}, only {list(self._fields)}")
        return self._fields[field]

    def __setitem__(self, field: str, value: Tensor) -> None:
        self._check_exists(field)
        self._check_unchanged(field, check_tensor(f"batch[{field!r}]", value))
        self._fields[field] = value

    def replace(self, field: str, value: Tensor, lengths: TensorLike) -> None:
        """Replace `field` by one with other numbers of rows, such as a new neighbour list.

        `lengths` is `[items]`, and `value` is `[sum(lengths), ...]`.
        The scheduler still counts the sizes that it was given, so those should be upper bounds.
        """
        self._check_exists(field)
        given = as_integers("lengths", lengths)
        if given.shape != (len(self._ids),):
            raise ValueError(
                f"lengths must have one entry for each of {len(self._ids)} items, got {describe(given)}"
            )
        rows = given.tolist()
        if min(rows) < 0:
            raise ValueError(f"lengths must be at least 0, got {min(rows)}")
        self._check_shape(field, check_tensor("value", value), sum(rows), f"value for {field!r} must be")
        self._fields[field], self._rows[field] = value, rows
        self._episodes.pop(field, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def _check_exists(self, field: str) -> None:
        if field not in self._fields:
            raise ValueError(
                f"step cannot add the field {field!r} to {list(self._fields)}; have load return it"
            )

    def _check_unchanged(self, field: str, value: Tensor) -> None:
        self._check_shape(field, value, sum(self._rows[field]), f"batch[{field!r}] must stay")

    def _check_shape(self, field: str, value: Tensor, rows: int, demand: str) -> None:
        dtype, device, row = self._kinds[field]
        shape = (rows, *row)
        if value.shape != shape or value.dtype != dtype or value.device != device:
            raise ValueError(
                f"{demand} {dtype} of shape {list(shape)} on {device}, "
                f"got {describe(value)} on {value.device}"
            )

    def _check_newcomer(self, state: object) -> Mapping[str, Tensor]:
        """A loaded state as detached tensors, checked against the fields of the first item."""
        if not isinstance(state, Mapping) or not (fields := dict(state.items())):
            raise TypeError(f"load must return a dict of one or more tensors, got {describe(state)}")
        kinds = {}
        for field, value in fields.items():
            if not isinstance(value, Tensor):
                value = fields[field] = _as_rows(field, value, fields)
            elif value.requires_grad:
                fields[field] = value.detach()
            if not value.ndim:
                raise ValueError(f"load's field {field!r} needs an axis to be joined on: make it [1], not []")
            kinds[field] = (value.dtype, value.device, value.shape[1:])
        self._kinds = self._kinds or kinds
        if kinds == self._kinds:
            return fields
        if kinds.keys() != self._kinds.keys():
            raise ValueError(
                f"load must return the fields {list(self._kinds)} for every item, got {list(kinds)}"
            )
        field = next(field for field in kinds if kinds[field] != self._kinds[field])
        dtype, device, row = self._kinds[field]
        hint = (
            ". Fields are concatenated on axis 0, so only that axis may differ: pass an edge_index of [2, E] "
            "as edge_index.T, and transpose it back in step"
        )
        raise ValueError(
            f"load's field {field!r} must be {dtype} with rows of shape {list(row)} on {device}, as for "
            f"earlier items, got {describe(fields[field])} on {fields[field].device}"
            + hint
            * (kinds[field][2] != row)
        )

    def _detach(self) -> None:
        for field, value in self._fields.items():
            if value.requires_grad:
                self._fields[field] = value.detach()

    def _cut(self, places: list[int]) -> "Cut":
        """Views of the items at these ascending places, and of the runs of items around them."""
        edges = [0]
        for place in places:
            edges += place, place + 1
        spans = [slice(*ends) for ends in pairwise([*edges, len(self._ids)])]
        pieces = {
            field: value.split_with_sizes([*map(sum, map(self._rows[field].__getitem__, spans))])
            for field, value in self._fields.items()
        }
        return Cut(spans[::2], pieces)

    def _select(self, places: range) -> "InflightBatch":
        """A copy of the items at these consecutive places."""
        part = self._like(self._ids[places.start : places.stop])
        for field, value in self._fields.items():
            begin = sum(self._rows[field][: places.start])
            part._rows[field] = rows = self._rows[field][places.start : places.stop]
            part._fields[field] = self._joiners[field]([value[begin : begin + sum(rows)]], sum(rows))
        return part

    def _joined(self, parts: list["InflightBatch"]) -> "InflightBatch":
        """One batch of these, which `_select` gave."""
        whole = self._like([item for part in parts for item in part._ids])
        for field in self._fields if parts else ():
            whole._rows[field] = rows = [count for part in parts for count in part._rows[field]]
            whole._fields[field] = self._joiners[field]([part._fields[field] for part in parts], sum(rows))
        return whole

    def _like(self, ids: list[int]) -> "InflightBatch":
        other = InflightBatch()
        other._ids, other._kinds, other._joiners = ids, self._kinds, self._joiners
        return other

    def _exchange(self, cut: "Cut", newcomers: dict[int, Mapping[str, Tensor]]) -> None:
        """Drop the items that were cut out and append others, in one copy of each field."""
        self._ids = _in_runs(self._ids, cut.runs) + list(newcomers)
        self._episodes, self._id_tensor = {}, None
        if not self._ids:
            self._fields, self._rows = {}, {}
        for field in self._kinds if self._ids else ():
            parts, rows = list(cut.pieces.pop(field, ())[::2]), _in_runs(self._rows.get(field, []), cut.runs)
            for state in newcomers.values():
                parts.append(state[field])
                rows.append(state[field].shape[0])
            self._fields[field], self._rows[field] = self._joiners[field](parts, sum(rows)), rows


class Cut(NamedTuple):
    runs: list[slice]  # The places that stay.
    pieces: dict[str, tuple[Tensor, ...]]  # For each field: a run, an item, a run, and so on.

    def state(self, index: int) -> dict[str, Tensor]:
        """A copy of the item that was cut out at that index."""
        return {field: pieces[2 * index + 1].clone() for field, pieces in self.pieces.items()}


class _Joiner:
    """`torch.cat` for one field, into memory that it reuses once no tensor refers to it.

    In glibc's heap, each small result that the caller keeps would pin the hole of a freed batch.
    """

    def __init__(self) -> None:
        self._blocks: deque[list[Any]] = deque(maxlen=6)  # An array, and a weak reference to its part in use.

    def __call__(self, parts: list[Tensor], rows: int) -> Tensor:
        first = parts[0]
        shape = (rows, *first.shape[1:])
        size = math.prod(shape) * first.itemsize
        if size < _RECYCLED_FROM or not first.is_cpu or type(first) is not Tensor:
            return torch.cat(parts)
        for block in self._blocks:
            if len(block[0]) >= size and block[1]() is None:
                break
        else:
            self._blocks = deque(
                [held for held in self._blocks if held[1]() is not None], self._blocks.maxlen
            )
            self._blocks.append(block := [np.empty(size * 5 // 4, np.uint8), None])
        block[1] = weakref.ref(used := block[0][:size])
        return torch.cat(parts, out=torch.frombuffer(used, dtype=first.dtype).view(shape))


def _as_rows(field: str, value: object, state: Mapping[str, object]) -> Tensor:
    """An array, or a number as one row, on the device of the state's tensors."""
    device = next((other.device for other in state.values() if isinstance(other, Tensor)), None)
    if isinstance(value, np.ndarray):
        return as_tensor(f"load's field {field!r}", value, device, share=True)
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float | complex):
        raise TypeError(
            f"load's field {field!r} must be a tensor, an array or a number, got {describe(value)}"
        )
    return torch.tensor([value], device=device)


def _in_runs(values: list[int], runs: list[slice]) -> list[int]:
    kept = []
    for run in runs:
        kept += values[run]
    return kept
