"""A set of series, as all pairs, neighbours, barycenters, clusters and the estimators read it.

A set is held in *groups* of like length, each padded to its own longest series, so that a few long series do
not pad all the others. Most sets are one group.
"""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trajops._runtime.checks import TensorLike, can_read, check_device, check_int, describe
from trajops._runtime.memory import as_array
from trajops._runtime.modes import check_not_traced, is_recorded, is_transformed, uncompiled
from trajops._runtime.ops import define_op
from trajops._runtime.rows import take_rows
from trajops._runtime.threads import fork_safe
from trajops._runtime.vmap import fold_into_batch
from trajops.align.series import (
    Series,
    as_items,
    as_lengths,
    as_series,
    check_lengths,
    is_padded,
    pad_items,
    unwrapped,
    within,
)

# A set is split if padding would multiply its frames by more than the first, and take them past the second.
_MOST_PADDING, _FEW_FRAMES = 3, 1 << 14
_CHUNK_ELEMENTS = 1 << 21  # On a GPU, 16 times as many.


class Group(NamedTuple):
    series: Series
    places: Tensor  # int64 [B], ascending: each series' index in the set.


class SeriesSet:
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.size = sum([group.places.shape[0] for group in groups])
        frames = groups[0].series.frames
        self.channels, self.dtype, self.device = frames.shape[2], frames.dtype, frames.device

    def map(self, function: Callable[[Series], Series]) -> "SeriesSet":
        return SeriesSet([Group(function(series), places) for series, places in self.groups])

    def each(self, function: Callable[[Series], Tensor]) -> Tensor:
        """`[size, ...]`, from a function that gives a row for each series of a group."""
        return self.in_order([function(series) for series, _ in self.groups])

    def in_order(self, parts: list[Tensor]) -> Tensor:
        """Each group's rows, joined in the set's order."""
        if len(parts) == 1:
            return parts[0]
        return take_rows(torch.cat(parts), torch.cat([places for _, places in self.groups]).argsort())

    def select(self, chosen: Tensor) -> "SeriesSet":
        """The series at these indices, of which there must be some. They may repeat."""
        if len(self.groups) == 1:
            return SeriesSet(
                [Group(self.groups[0].series.select(chosen), torch.arange(len(chosen), device=self.device))]
            )
        groups = []
        for series, places in self.groups:
            if len(found := torch.isin(chosen, places).nonzero()[:, 0]):
                groups.append(Group(series.select(torch.searchsorted(places, chosen[found])), found))
        return SeriesSet(groups)

    def chunks(self, length: int, centres: int = 1) -> Iterator[Group]:
        """A few series at a time, so that there is memory to align each with some centres of this length."""
        most = _CHUNK_ELEMENTS if self.device.type == "cpu" else 16 * _CHUNK_ELEMENTS
        for series, places in self.groups:
            size = max(most // (centres * (series.frames.shape[1] + length) * (self.channels + 4)), 1)
            for start in range(0, len(places), size):
                yield Group(series.select(part := slice(start, start + size)), places[part])

    def longest(self) -> int:
        """The frames of the longest series. This waits for the device."""
        return max(
            frames.shape[1] if lengths is None or not len(lengths) else int(lengths.max())
            for (frames, lengths), _ in self.groups
        )

    @fork_safe
    def unpadded(self, name: str, lengths_name: str, *, only_ends: bool = False) -> "SeriesSet":
        """With trailing frames of NaN as padding. On the CPU any other NaN raises.

        With `only_ends`, a group whose last frames hold no NaN may go unread.
        """
        groups = []
        for series, places in self.groups:
            frames, lengths = series.detach()
            if (
                can_read(frames)
                and not (_last_frames(frames, lengths) if only_ends else frames).sum().isnan()
            ):
                groups.append(Group(series, places))
            else:
                lengths = _unpadded_lengths(_Padded(frames, lengths, places, name, lengths_name))
                groups += _split(Series(series.frames, lengths), places)
        return SeriesSet(groups)


def as_set(
    name: str, value: Any, lengths_name: str, lengths: TensorLike, device: torch.device | None = None
) -> SeriesSet:
    """From any form that `as_series` takes, or from `[n, T]`. NumPy arrays go to `device`."""
    if isinstance(value, SeriesSet):
        return value
    value = unwrapped(value)
    if is_padded(value) and value.ndim == 2:
        if value.shape[1] == 1:
            raise ValueError(
                f"{name} is ambiguous as {describe(value)}: pass {name}[None] for one series, "
                f"or {name}[..., None] for series of one frame"
            )
        value = value[..., None]
    elif lengths is None and not (torch.compiler.is_compiling() or is_recorded() or is_transformed()):
        value = _unpacked(value)
        if isinstance(value, list | tuple) and value and not isinstance(value, PackedSequence):
            return _set_of(as_items(name, value, device))
    series = as_series(name, value, lengths_name, lengths, device)
    if series.lengths is not None and can_read(series.lengths):
        check_lengths(lengths_name, series.lengths, series.frames.shape[1])
    return SeriesSet(_split(series, torch.arange(series.frames.shape[0], device=series.frames.device)))


def as_set_pair(x: Any, y: Any, x_lengths: TensorLike, y_lengths: TensorLike) -> tuple[SeriesSet, SeriesSet]:
    """Both sides, in one dtype and on one device."""
    first = as_set("x", x, "x_lengths", x_lengths, y.device if isinstance(y, Tensor | SeriesSet) else None)
    second = as_set("y", y, "y_lengths", y_lengths, first.device)
    if isinstance(x, list | tuple) and not x:  # An empty list states no channels, dtype or device.
        first = _none_of(second)
    if isinstance(y, list | tuple) and not y:
        second = _none_of(first)
    check_device("y", second.groups[0].places, first.device, "x")
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.map(lambda series: series.to(dtype)), second.map(lambda series: series.to(dtype))


def band_in_frames(band: float | None, longest: Callable[[], int]) -> int | None:
    """A band that may be a fraction of the longest series, whose length is asked for only then."""
    if band is None:
        return None
    if isinstance(band, int | numbers.Integral) or not isinstance(band, float | numbers.Real):
        return check_int("band", band, minimum=0)
    if not 0 <= band < 1:
        raise ValueError(
            f"band must be an integer, or a fraction from 0 to below 1, got {band}: "
            "pass None for no band, or 1 for one frame"
        )
    check_not_traced("a fraction as band")
    return math.floor(float(band) * uncompiled(longest)() + 1e-9)


def _none_of(like: SeriesSet) -> SeriesSet:
    (frames, _), places = like.groups[0]
    return SeriesSet([Group(Series(frames[:0].detach(), None), places[:0])])


def _is_uneven(count: int, longest: int, total: int) -> bool:
    return count * longest > max(_MOST_PADDING * total, _FEW_FRAMES)


def _groups_of(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """The indices of the series whose lengths have as many bits as each other."""
    bits = np.frexp(lengths)[1]
    return (np.flatnonzero(bits == count) for count in np.unique(bits))


def _set_of(items: list[Tensor]) -> SeriesSet:
    lengths, groups = np.array([item.shape[0] for item in items]), []
    uneven = _is_uneven(len(items), lengths.max(), lengths.sum())
    for members in _groups_of(lengths) if uneven else [np.arange(len(items))]:
        frames, own = pad_items([items[index] for index in members.tolist()])
        series = Series(frames, as_lengths("lengths", own, frames, 1))
        groups.append(Group(series, torch.tensor(members, device=frames.device)))
    return SeriesSet(groups)


def _split(series: Series, places: Tensor) -> list[Group]:
    """Padded series in groups, if their lengths can be read without a wait."""
    frames, lengths = series
    if lengths is None or not can_read(lengths):
        return [Group(series, places)]
    known = as_array(lengths)
    if (known == frames.shape[1]).all():
        return [Group(Series(frames, None), places)]
    if not _is_uneven(len(known), frames.shape[1], known.sum()):
        return [Group(series, places)]
    return [
        Group(Series(frames[members, : known[members].max()], lengths[members]), places[members])
        for members in _groups_of(known)
    ]


def _unpacked(value: Any) -> Any:
    """A `PackedSequence`, or a jagged tensor on the CPU, as a list if its lengths are uneven."""
    if isinstance(value, PackedSequence):
        sizes = value.batch_sizes
        if _is_uneven(int(sizes[0]), len(sizes), len(value.data)):
            owners = torch.arange(len(value.data), device="cpu")
            owners -= (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
            items = value.data[owners.argsort(stable=True)].split(owners.bincount().tolist())
            order = value.unsorted_indices
            return items if order is None else [items[index] for index in order.tolist()]
    elif isinstance(value, Tensor) and value.is_nested:
        nested: Any = value
        if nested.layout != torch.jagged:
            return nested.unbind()
        lengths = nested.offsets().diff() if nested.lengths() is None else nested.lengths()
        if can_read(lengths) and _is_uneven(len(lengths), int(lengths.max()), int(lengths.sum())):
            return nested.unbind()
    return value


def _last_frames(frames: Tensor, lengths: Tensor | None) -> Tensor:
    """In the first channel."""
    return frames[:, -1, 0] if lengths is None else frames[:, :, 0].gather(1, lengths[:, None] - 1)


class _Padded(NamedTuple):
    frames: Tensor
    lengths: Tensor | None
    places: Tensor
    name: str
    lengths_name: str


def _lengths_before_nan(job: _Padded) -> Tensor:
    """Where nothing raises, a faulty series keeps its NaN, and a length out of range stays so."""
    frames, (count, padded, _) = job.frames, job.frames.shape
    check_lengths(job.lengths_name, job.lengths, padded)
    given = job.places.new_full((count,), padded) if job.lengths is None else job.lengths
    if not count or (frames.is_cpu and not frames.sum().isnan()):
        return given.clone(memory_format=torch.contiguous_format)
    missing = frames.isnan()
    real = ~missing.all(2) & within(given, padded)
    trailing = real.flip(1).to(torch.uint8).argmax(1)
    lengths = torch.where(real.any(1) & (given <= padded), padded - trailing, given)
    if frames.is_cpu:
        for series, time in (missing.any(2) & within(lengths, padded)).nonzero()[:1].tolist():
            raise ValueError(
                f"{job.name} may hold NaN only as padding after a series, "
                f"got one in series {int(job.places[series])} at {time}"
            )
    return lengths


# An op, so that it sees the values under `torch.compile` and `vmap`.
_unpadded_lengths = define_op(
    "unpadded_lengths",
    _Padded,
    results=Tensor,
    bodies={"torch": _lengths_before_nan},
    fake=lambda job: job.places.new_empty(job.places.shape),
    vmap=fold_into_batch,
)
