"""The `Episodes` class."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trajops._runtime.checks import (
    TensorLike,
    as_flags,
    as_integers,
    as_tensor,
    check_int,
    check_tensor,
    describe,
    warn_of_fractions,
)
from trajops._runtime.memory import check_fits
from trajops._runtime.modes import at_this_size
from trajops.episodes import _forms
from trajops.episodes._index import split_index, take
from trajops.episodes._layout import around_time, check_leading, dones_from, shifted, without_time
from trajops.episodes.reduce._reduce import reduce_segments


class Marks(NamedTuple):
    """The boundaries as the user gave them. Kernels read these, which saves deriving starts from dones."""

    flags: Tensor  # Of any dtype and strides.
    are_dones: bool  # Else they are starts.
    edge: Tensor | None  # One bool for each row: `first` if the flags are dones, and `last` if starts.


class Episodes:
    """Where episodes begin and end in a rollout.

    The flags' shape, such as `[T]`, `[T, B]` or `[B, T]`, is the leading shape of the data that goes with
    them. A *row* is one environment's T steps, and a *segment* the part of an episode that lies in one
    row. Segments are numbered row by row, then in time.

    `episodes[index]` describes `data[index]`. Time takes a slice of step 1, and the other axes take
    integers, slices or one index tensor.

    A tensor of flags is not copied, and everything else is computed from it on demand. So build a new
    `Episodes` when the flags change.

    >>> episodes = Episodes.from_dones([0, 1, 0, 0, 1, 0], time_dim=0)
    >>> episodes.lengths
    tensor([2, 3, 1])
    >>> episodes.position
    tensor([0, 1, 0, 1, 2, 0])
    """

    _first_is_unknown = False  # True only with starts, whose step 0 is then false for want of `first`.
    __iter__ = None  # Python would otherwise iterate through `__getitem__`.

    def __init__(
        self, marks: Marks, time_dim: int, lengths: Tensor | None = None, *, first_is_unknown: bool = False
    ) -> None:
        if not isinstance(marks, Marks):
            raise TypeError("build Episodes with Episodes.from_dones, from_starts, from_ids or from_lengths")
        self._marks, self._time_dim, self._first_is_unknown = marks, time_dim, first_is_unknown
        self._lengths = lengths  # Kept where given, as flags cannot show an empty episode.

    @classmethod
    def from_dones(cls, dones: TensorLike, *, time_dim: int, first: TensorLike | None = None) -> Self:
        """Episodes whose last steps are flagged.

        Args:
            dones: `[T]`, `[T, B]`, `[B, T]` or the like, of any dtype. Nonzero at each episode's last step.
            time_dim: the time axis of `dones`.
            first: whether step 0 begins an episode: one bool, or flags shaped as `dones` without its time
                axis. If it is left out, it counts as false, and an op that depends on it raises an error.
        """
        flags, time_dim = _check_layout("dones", dones, time_dim)
        warn_of_fractions("dones", flags)
        return cls(Marks(flags, True, _check_edge("first", first, flags, time_dim)), time_dim)

    @classmethod
    def from_starts(cls, starts: TensorLike, *, time_dim: int, last: TensorLike | None = None) -> Self:
        """Episodes whose first steps are flagged.

        Args:
            starts: `[T]`, `[T, B]`, `[B, T]` or the like, of any dtype. Nonzero at each episode's first step.
            time_dim: the time axis of `starts`.
            last: whether step T-1 ends an episode: one bool, or flags shaped as `starts` without its time
                axis. If it is left out, it counts as false, and an op that depends on it raises an error.
        """
        flags, time_dim = _check_layout("starts", starts, time_dim)
        warn_of_fractions("starts", flags)
        return cls(Marks(flags, False, _check_edge("last", last, flags, time_dim)), time_dim)

    @classmethod
    def from_ids(
        cls,
        ids: TensorLike,
        *,
        time_dim: int,
        first: TensorLike | None = None,
        last: TensorLike | None = None,
    ) -> Self:
        """Episodes that begin wherever the id changes.

        Args:
            ids: `[T]`, `[T, B]`, `[B, T]` or the like: an id for each step.
            time_dim: the time axis of `ids`.
            first, last: as in `from_dones` and `from_starts`.

        >>> Episodes.from_ids([7, 7, 3, 7], time_dim=0).lengths
        tensor([2, 1, 1])
        """
        ids, time_dim = _check_layout("ids", ids, time_dim)
        first, last = _check_edge("first", first, ids, time_dim), _check_edge("last", last, ids, time_dim)
        starts = ids != ids.roll(1, time_dim)
        if ids.shape[time_dim] == 0:  # With no step between them, the two edges are one.
            last = first if last is None else last
        elif first is None:
            starts.select(time_dim, 0).zero_()
        else:
            starts.select(time_dim, 0).copy_(first)
        return cls(Marks(starts, False, last), time_dim, first_is_unknown=first is None)

    @classmethod
    def from_lengths(cls, lengths: TensorLike) -> Self:
        """Whole episodes of these `[S]` lengths, laid end to end in `[sum(lengths)]`. A length may be 0."""
        lengths = as_integers("lengths", lengths).clone()
        if lengths.ndim != 1:
            raise ValueError(f"lengths must have one axis, got shape {list(lengths.shape)}")
        if (lengths < 0).any():
            raise ValueError(f"lengths must be at least 0, got {int(lengths.min())}")
        # Summed as floats, which cannot wrap around.
        check_fits("a flag for each step of lengths", int(lengths.float().sum()), lengths.device)
        starts = lengths.new_zeros(lengths.sum() + 1, dtype=torch.bool)
        starts.index_fill_(0, lengths.cumsum(0) - lengths, 1)
        return cls(Marks(starts[:-1], False, starts.new_ones(())), 0, lengths)

    def __repr__(self) -> str:
        return f"Episodes(shape={list(self.shape)}, time_dim={self.time_dim}, device='{self.device}')"

    def __getitem__(self, index: Any) -> Self:
        """The episodes of `data[index]`. Their `first` and `last` are worked out where they can be.

        Time takes a slice of step 1. The other axes take integers, slices, and at most one index tensor.

        >>> window = Episodes.from_dones([[0, 1, 0], [0, 0, 0]], time_dim=1)[:, 2:]
        >>> window.first
        tensor([ True, False])
        """
        (flags, are_dones, edge), axis = self._marks, self.time_dim
        flags = at_this_size(flags, axis)
        begin, end, of_rows = split_index(index, self.shape, axis, self.device)
        if are_dones and begin > 0:
            edge = flags.select(axis, begin - 1)
        elif not are_dones and end < self.shape[axis]:
            edge = None if end == 0 and self._first_is_unknown else flags.select(axis, end)
        window, time_dim = take(flags.narrow(axis, begin, end - begin), of_rows, axis)
        edge = None if edge is None else take(edge.unsqueeze(axis), of_rows, axis)[0].squeeze(time_dim).bool()
        return type(self)(
            Marks(window, are_dones, edge),
            time_dim,
            self._lengths if end - begin == self.shape[axis] else None,
            first_is_unknown=self._first_is_unknown and begin == 0,
        )

    @property
    def shape(self) -> torch.Size:
        """The flags' shape, and the leading shape of the data."""
        return self._marks.flags.shape

    @property
    def time_dim(self) -> int:
        """The time axis, counted from the front."""
        return self._time_dim

    @property
    def device(self) -> torch.device:
        """The device of the flags."""
        return self._marks.flags.device

    def to(self, device: torch.device | str) -> Self:
        """The same episodes on `device`."""
        if device == self.device:
            return self
        flags, are_dones, edge = self._marks
        marks = Marks(flags.to(device), are_dones, None if edge is None else edge.to(device))
        lengths = None if self._lengths is None else self._lengths.to(device)
        return type(self)(marks, self.time_dim, lengths, first_is_unknown=self._first_is_unknown)

    @property
    def starts(self) -> Tensor:
        """Bool, shaped as the flags: true at the first step of each episode."""
        return self._shifted(1) if self._marks.are_dones else _fresh_flags(self._marks.flags)

    @property
    def dones(self) -> Tensor:
        """Bool, shaped as the flags: true at the last step of each episode."""
        return _fresh_flags(self._marks.flags) if self._marks.are_dones else self._shifted(-1)

    @property
    def first(self) -> Tensor | None:
        """Whether step 0 begins an episode: bool, shaped as the flags without time. `None` if unknown."""
        if not knows_first(self):
            return None
        return self._given_edge() if self._marks.are_dones else self._flags_at(0)

    @property
    def last(self) -> Tensor | None:
        """Whether step T-1 ends an episode: bool, shaped as the flags without time. `None` if unknown."""
        return self._flags_at(-1) if self._marks.are_dones else self._given_edge()

    @property
    def position(self) -> Tensor:
        """Int64, shaped as the flags: each step's position in its segment, from 0."""
        segments = self._segments(self.device)
        return _forms.from_rows(segments, _forms.places(segments)[1]).contiguous()

    @property
    def segment_ids(self) -> Tensor:
        """Int64, shaped as the flags: the index of each step's segment."""
        segments = self._segments(self.device)
        return _forms.from_rows(segments, _forms.places(segments)[0]).contiguous()

    @property
    def lengths(self) -> Tensor:
        """Int64 `[S]`: the number of steps in each of the S segments."""
        offsets = self.offsets
        return offsets[1:] - offsets[:-1]  # make_fx would freeze the size in `diff`.

    @property
    def offsets(self) -> Tensor:
        """Int64 `[S + 1]`: where each segment begins once the rows lie end to end (`cu_seqlens`)."""
        if self._lengths is not None:
            return torch.cat([self._lengths.new_zeros(1), self._lengths.cumsum(0)])
        begins = self.starts.movedim(self.time_dim, -1)
        begins[..., :1].fill_(1)
        return torch.cat([begins.flatten(), begins.new_ones(1)]).nonzero().squeeze(1)

    @property
    def complete(self) -> Tensor:
        """Bool `[S]`: whether each segment is known to be a whole episode."""
        if self._lengths is not None:
            return torch.ones_like(self._lengths, dtype=torch.bool)
        return self.reduce(self.starts, "first") & self.reduce(self.dones, "last")

    def reduce(self, x: Tensor, how: Literal["sum", "mean", "max", "min", "first", "last"]) -> Tensor:
        """Reduce `x`, shaped `[*shape, ...]`, to one value for each segment, `[S, ...]`.

        `how` is `"sum"`, `"mean"`, `"max"`, `"min"`, `"first"` or `"last"`. All are differentiable.
        Integers sum to int64, and their mean has the default float dtype. Steps that tie for the largest or
        smallest value share its gradient. The sum of an empty segment is 0, and its other reductions raise
        an error.

        >>> Episodes.from_lengths([2, 1]).reduce(torch.tensor([1.0, 2.0, 4.0]), "mean")
        tensor([1.5000, 4.0000])
        """
        flags, are_dones, _ = self.to(check_leading("x", x, self.shape).device)._marks
        lengths = None if self._lengths is None else self._lengths.to(x.device)
        return reduce_segments(x, how, flags, are_dones, self.time_dim, lengths)

    def attention_mask(self, window: int | None = None) -> Tensor:
        """Bool `[rows, T, T]`: query t sees the steps s <= t of its own segment, with t - s < `window`.

        True means "attend", as in `scaled_dot_product_attention`. `nn.MultiheadAttention` needs the inverse.

        >>> Episodes.from_lengths([1, 2]).attention_mask().int()
        tensor([[[1, 0, 0],
                 [0, 1, 0],
                 [0, 1, 1]]], dtype=torch.int32)
        """
        earliest = self._earliest_seen(window)
        steps = torch.arange(earliest.shape[1], device=self.device)
        return (earliest.unsqueeze(2) <= steps) & (steps <= steps.unsqueeze(1))

    def mask_mod(self, window: int | None = None) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        """`attention_mask` for FlexAttention. Give `create_block_mask` the number of rows as its B."""
        earliest = self._earliest_seen(window)
        return lambda row, head, query, key: (earliest[row, query] <= key) & (key <= query)

    def pack(self, x: Tensor) -> PackedSequence:
        """`x`, shaped `[*shape, ...]`, as a `PackedSequence` with one sequence a segment."""
        return _forms.pack(self._segments(check_leading("x", x, self.shape).device), x)

    def unpack(self, packed: PackedSequence) -> Tensor:
        """The inverse of `pack`: a tensor shaped `[*shape, ...]`."""
        if not isinstance(packed, PackedSequence):
            raise TypeError(f"packed must be a PackedSequence, got {describe(packed)}")
        return _forms.unpack(self._segments(packed.data.device), packed)

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        """`x`, shaped `[*shape, ...]`, as `[S, longest, ...]`, with `value` after each segment's end."""
        return _forms.pad(self._segments(check_leading("x", x, self.shape).device), x, value)

    def unpad(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`: a tensor shaped `[*shape, ...]`."""
        return _forms.unpad(self._segments(check_tensor("padded", padded).device), padded)

    def nested(self, x: Tensor) -> Tensor:
        """`x`, shaped `[*shape, ...]`, as a jagged nested tensor `[S, j, ...]`."""
        return _forms.nest(self._segments(check_leading("x", x, self.shape).device), x)

    def unnest(self, nested: Tensor) -> Tensor:
        """The inverse of `nested`: a tensor shaped `[*shape, ...]`."""
        if not isinstance(nested, Tensor) or nested.layout != torch.jagged:
            raise TypeError(f"nested must be a jagged nested tensor, got {type(nested).__name__}")
        return _forms.unnest(self._segments(nested.device), nested)

    def _segments(self, device: torch.device) -> _forms.Segments:
        return _forms.Segments(self._marks.flags, self.time_dim, self.to(device).offsets)

    def _earliest_seen(self, window: int | None) -> Tensor:
        """Int64 `[rows, T]`: the first step that each step attends to."""
        outer, count, inner = around_time(self.shape, self.time_dim)
        starts = self.starts.movedim(self.time_dim, -1).reshape(outer * inner, count)
        steps = torch.arange(count, device=self.device)
        earliest = (steps * starts).cummax(1).values
        if window is None:
            return earliest
        return earliest.maximum(steps - (check_int("window", window, minimum=1, maximum=2**62) - 1))

    def _given_edge(self) -> Tensor | None:
        return None if self._marks.edge is None else self._marks.edge.clone()

    def _flags_at(self, step: int) -> Tensor:
        flags, _, edge = self._marks
        if self.shape[self.time_dim] == 0:  # With no step between them, the two edges are one.
            rows = without_time(self.shape, self.time_dim)
            return flags.new_zeros(rows, dtype=torch.bool) if edge is None else edge.clone()
        return _fresh_flags(flags.select(self.time_dim, step))

    def _shifted(self, by: int) -> Tensor:
        """The flags one step later (1) or earlier (-1), with the edge in the step that this frees."""
        return shifted(self._marks.flags.bool(), by, self.time_dim, self._marks.edge)


def check_episodes(value: object) -> Episodes:
    if not isinstance(value, Episodes):
        raise TypeError(
            f"episodes must be an Episodes, as from Episodes.from_dones(dones, time_dim=0), "
            f"got {describe(value)}"
        )
    return value


def marks_of(episodes: Episodes) -> Marks:
    return episodes._marks


def dones_of(episodes: Episodes) -> Tensor:
    """`episodes.dones`, but the user's own tensor if that will do."""
    return dones_from(*episodes._marks, episodes.time_dim)


def starts_of(episodes: Episodes) -> Tensor:
    """`episodes.starts`, but the user's own tensor if that will do."""
    flags, are_dones, _ = episodes._marks
    return episodes.starts if are_dones else flags.bool()


def knows_first(episodes: Episodes) -> bool:
    return episodes._marks.edge is not None if episodes._marks.are_dones else not episodes._first_is_unknown


def check_rewards(rewards: Tensor, episodes: Episodes) -> None:
    """Refuse episodes whose `last` is unknown, and rewards that are complex or in another layout."""
    _, are_dones, edge = check_episodes(episodes)._marks
    if not are_dones and edge is None:
        raise ValueError(
            "episodes must say which rows end an episode at step T-1: give Episodes.from_starts or from_ids "
            "the starts of the step after as `last`"
        )
    if check_leading("rewards", rewards, episodes.shape).is_complex():
        raise TypeError(f"rewards must be real, got {describe(rewards)}")


def _check_layout(name: str, flags: TensorLike, time_dim: int) -> tuple[Tensor, int]:
    flags = as_tensor(name, flags)
    if flags.ndim == 0:
        raise ValueError(f"{name} must have a time axis, got {describe(flags)}")
    time_dim = check_int("time_dim", time_dim, minimum=-flags.ndim, maximum=flags.ndim - 1) % flags.ndim
    # An alias, whose shape stays as checked even if the caller reshapes the original in place.
    return flags.detach(), time_dim


def _check_edge(name: str, edge: TensorLike | None, flags: Tensor, time_dim: int) -> Tensor | None:
    if edge is None:
        return None
    rows = without_time(flags.shape, time_dim)
    if isinstance(edge, bool):  # jit.trace cannot record `torch.full` of a bool.
        return (torch.ones if edge else torch.zeros)((), dtype=torch.bool, device=flags.device).expand(rows)
    edge = as_flags(name, edge, flags.device)
    if edge.ndim and edge.shape != rows:
        raise ValueError(
            f"{name} must be a bool or one flag a row, of shape {list(rows)}, got shape {list(edge.shape)}"
        )
    return edge.expand(rows)


def _fresh_flags(flags: Tensor) -> Tensor:
    """Always a copy: the caller may change it, and autograd may save it even if `flags` is for inference."""
    return flags.to(torch.bool, copy=True, memory_format=torch.contiguous_format)
