"""The state of the items in flight, laid end to end."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, check_tensor, describe
from trajops.episodes import Episodes


class InflightBatch(Mapping[str, Tensor]):
    """What `run_inflight` gives to `step`: `batch[field]` is that field of all items, joined on axis 0."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._fields: dict[str, Tensor] = {}
        self._rows: dict[str, list[int]] = {}  # Each item's length in each field.
        self._kinds: dict[str, tuple[torch.dtype, torch.device, torch.Size]] = {}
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
        """Check a loaded state against the fields of the first item that was loaded."""
        if not isinstance(state, Mapping) or not list(state.keys()):  # A TensorDict has no truth value.
            raise TypeError(f"load must return a dict of one or more tensors, got {describe(state)}")
        kinds = {}
        for field, value in state.items():
            if not check_tensor(f"load's field {field!r}", value).ndim:
                raise ValueError(f"load's field {field!r} needs an axis to be joined on: make it [1], not []")
            kinds[field] = (value.dtype, value.device, value.shape[1:])
        self._kinds = self._kinds or kinds
        if kinds.keys() != self._kinds.keys():
            raise ValueError(
                f"load must return the fields {list(self._kinds)} for every item, got {list(kinds)}"
            )
        for field, (dtype, device, row) in self._kinds.items():
            if kinds[field] != (dtype, device, row):
                raise ValueError(
                    f"load's field {field!r} must be {dtype} with rows of shape {list(row)} on {device}, "
                    f"as for earlier items, got {describe(state[field])} on {state[field].device}"
                )
        return dict(state.items())

    def _states(self, places: list[int]) -> list[dict[str, Tensor]]:
        """Copies of the states of the items at these places."""
        states: list[dict[str, Tensor]] = [{} for _ in places]
        for field, value in self._fields.items():
            offsets = [0, *accumulate(self._rows[field])]
            for state, place in zip(states, places, strict=True):
                state[field] = value[offsets[place] : offsets[place + 1]].clone()
        return states

    def _exchange(self, leaving: list[int], newcomers: dict[int, Mapping[str, Tensor]]) -> None:
        """Drop the items at the ascending places `leaving` and append others, in one copy of each field."""
        bounds = zip([-1, *leaving], [*leaving, len(self._ids)], strict=True)
        runs = [(before + 1, end) for before, end in bounds if before + 1 < end]
        for field in self._kinds:
            rows = self._rows.get(field, [])
            offsets = [0, *accumulate(rows)]
            staying = [self._fields[field][offsets[start] : offsets[end]] for start, end in runs]
            joining = [state[field] for state in newcomers.values()]
            self._fields[field] = torch.cat(staying + joining)
            self._rows[field] = _in_runs(rows, runs) + [value.shape[0] for value in joining]
        self._ids = _in_runs(self._ids, runs) + list(newcomers)
        self._episodes, self._id_tensor = {}, None


def _in_runs(values: list[int], runs: list[tuple[int, int]]) -> list[int]:
    kept = []
    for start, end in runs:
        kept += values[start:end]
    return kept
