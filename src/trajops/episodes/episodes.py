"""The `Episodes` class."""

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trajops._runtime.checks import (
    TensorLike,
    as_integers,
    as_tensor,
    check_int,
    check_tensor,
    describe,
    from_array,
)
from trajops._runtime.memory import check_fits
from trajops._runtime.modes import at_this_size
from trajops._runtime.threads import fork_safe
from trajops._runtime.values import as_flags, refuse
from trajops.episodes import segments as episodes_segments
from trajops.episodes.flags import (
    ENDS_AT_EXTRA_STEP,
    Endings,
    Marks,
    check_autoreset,
    check_edge,
    check_terminated,
    check_time_dim,
    split_index,
    time_dim_after,
)
from trajops.episodes.layout import around_time, check_leading, dones_from, shifted, without_time
from trajops.episodes.segments import reduce_segments
from trajops.episodes.window import window_of


class Episodes:
    """Where episodes begin and end in a rollout, and how they end.

    The flags' shape, such as `[T]`, `[T, B]` or `[B, T]`, is the leading shape of the data that goes with
    them. A *row* is one environment's T steps, and a *segment* the part of an episode that lies in one
    row. Segments are numbered row by row, then in time. Flags `[..., 1]` also fit data shaped `[...]`.

    `episodes[index]` describes `data[index]`. Time takes a slice of step 1, and the other axes take
    integers, slices or one index tensor.

    The flags are copied, so their tensors may be refilled. All else is computed from them on demand.

    Flags may have any dtype. Any whole number but 0 is true, and a fraction or a NaN is an error on the CPU.
    An episode of length 0, which only `from_lengths` makes, has no place in a `PackedSequence`, so `pack`
    refuses it.

    >>> episodes = Episodes.from_dones([0, 1, 0, 0, 1, 0], time_dim=0)
    >>> episodes.lengths
    tensor([2, 3, 1])
    >>> episodes.position
    tensor([0, 1, 0, 1, 2, 0])
    """

    __iter__ = None  # Python would otherwise iterate through `__getitem__`.

    def __init__(
        self,
        marks: Marks,
        time_dim: int,
        lengths: Tensor | None = None,
        *,
        first_is_unknown: bool = False,
        endings: Endings | None = None,
        ring_history: int | None = None,
    ) -> None:
        if not isinstance(marks, Marks):
            raise TypeError(
                "build Episodes with Episodes.from_gymnasium, from_dones, from_starts, from_ids or "
                "from_lengths"
            )
        self._marks, self._time_dim, self._endings = marks, time_dim, endings
        self._first_is_unknown = first_is_unknown  # Only with starts, whose step 0 is then false.
        self._lengths = lengths  # Kept where given, as flags cannot show an empty episode.
        self._ring_history = ring_history  # In a replay ring: the steps held before any that is drawn.

    @classmethod
    def from_gymnasium(
        cls,
        terminated: TensorLike,
        truncated: TensorLike,
        *,
        time_dim: int,
        autoreset: Any,
        previous: "Episodes | None",
        restarted: TensorLike | None = None,
    ) -> Self:
        """The episodes of a Gymnasium vector environment, from the flags that its steps returned.

        In next-step mode, the *extra* step after an episode's end holds its last observation. That step is
        the last of its segment: `dones` is true there, and `valid` is false.

        Args:
            terminated, truncated: `[T, B]`, `[B, T]` or the like.
            time_dim: their time axis.
            autoreset: `"next_step"`, `"same_step"`, or Gymnasium's `AutoresetMode`, whose `DISABLED` counts
                as same-step.
            previous: the episodes of the window before, or `None` just after `envs.reset()`.
            restarted: shaped as the flags without time: the rows that were reset by hand since `previous`.

        >>> flags = [0, 1, 0, 0], [0, 0, 0, 0]
        >>> episodes = Episodes.from_gymnasium(*flags, time_dim=0, autoreset="next_step", previous=None)
        >>> episodes.lengths, episodes.valid
        (tensor([3, 1]), tensor([ True,  True, False,  True]))
        """
        next_step = check_autoreset(autoreset) == "next_step"
        terminal = as_flags("terminated", terminated, copy=True)
        axis = check_time_dim("terminated", terminal, time_dim)
        ends = terminal | as_flags("truncated", truncated, terminal.device, terminal.shape)
        first, extra_first = _following(previous, next_step, ends, axis)
        if restarted is not None:
            restarted = check_edge("restarted", restarted, ends, axis)
            first, extra_first = first | restarted, extra_first & ~restarted
        if not next_step:
            return cls(Marks(ends, True, first), axis, endings=Endings(terminal))
        late = torch.cat([extra_first.unsqueeze(axis), ends], axis)
        extra = late.narrow(axis, 0, ends.shape[axis])
        extra = refuse(extra & ends, ENDS_AT_EXTRA_STEP, extra, 1)
        return cls(
            Marks(extra, True, first), axis, endings=Endings(terminal, extra, late.select(axis, -1), True)
        )

    @classmethod
    def from_dones(
        cls,
        dones: TensorLike,
        *,
        time_dim: int,
        first: TensorLike | None = None,
        terminated: TensorLike | None = None,
    ) -> Self:
        """Episodes whose last steps are flagged.

        Args:
            dones: `[T]`, `[T, B]`, `[B, T]` or the like, of any dtype. Nonzero at each episode's last step.
            time_dim: the time axis of `dones`.
            first: whether step 0 begins an episode: one bool, or flags shaped as `dones` without its time
                axis. If it is left out, it is unknown: `starts` is false there, `EpisodeStats` begins
                counting there, and `stack_frames` refuses a `history`.
            terminated: shaped as `dones`: which of them are terminal. The others are time limits. If it is
                left out, all are terminal.
        """
        flags = as_flags("dones", dones, copy=True)
        axis = check_time_dim("dones", flags, time_dim)
        edge = None if first is None else check_edge("first", first, flags, axis)
        if terminated is None:
            return cls(Marks(flags, True, edge), axis)
        terminal = check_terminated(terminated, flags)
        # The same dones, but a compiler now keeps the check whichever op reads them.
        return cls(Marks(flags | terminal, True, edge), axis, endings=Endings(terminal))

    @classmethod
    def from_starts(cls, starts: TensorLike, *, time_dim: int, last: TensorLike | None = None) -> Self:
        """Episodes whose first steps are flagged.

        Args:
            starts: `[T]`, `[T, B]`, `[B, T]` or the like, of any dtype. Nonzero at each episode's first step.
            time_dim: the time axis of `starts`.
            last: whether step T-1 ends an episode: one bool, or flags shaped as `starts` without its time
                axis. If it is left out, it counts as false, and an op that depends on it raises an error.
        """
        flags = as_flags("starts", starts, copy=True)
        axis = check_time_dim("starts", flags, time_dim)
        return cls(Marks(flags, False, None if last is None else check_edge("last", last, flags, axis)), axis)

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
        ids = as_tensor("ids", ids)
        time_dim = check_time_dim("ids", ids, time_dim)
        first = None if first is None else check_edge("first", first, ids, time_dim)
        last = None if last is None else check_edge("last", last, ids, time_dim)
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
        is_whole, time_dim = end - begin == self.shape[axis], time_dim_after(of_rows, axis)

        def steps(tensor: Tensor) -> Tensor:
            return tensor.narrow(axis, begin, end - begin)[of_rows]

        def rows(tensor: Tensor) -> Tensor:
            return tensor.unsqueeze(axis)[of_rows].squeeze(time_dim)

        if are_dones and begin > 0:
            edge = flags.select(axis, begin - 1)
        elif not are_dones and end < self.shape[axis]:
            edge = None if end == 0 and self._first_is_unknown else flags.select(axis, end)
        endings = self._endings
        if endings is not None:
            terminated, extra, after, next_step = endings
            if extra is not None and after is not None:
                extra, after = (
                    steps(extra),
                    rows(extra.select(axis, end) if end < self.shape[axis] else after),
                )
            endings = Endings(steps(terminated), extra, after, next_step)
        return type(self)(
            Marks(steps(flags), are_dones, None if edge is None else rows(edge)),
            time_dim,
            self._lengths if is_whole else None,
            first_is_unknown=self._first_is_unknown and begin == 0,
            endings=endings,
            ring_history=self._ring_history if is_whole else None,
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

        def moved(fields: Any) -> list[Any]:
            return [field.to(device) if isinstance(field, Tensor) else field for field in fields]

        return type(self)(
            Marks(*moved(self._marks)),
            self.time_dim,
            None if self._lengths is None else self._lengths.to(device),
            first_is_unknown=self._first_is_unknown,
            endings=None if self._endings is None else Endings(*moved(self._endings)),
            ring_history=self._ring_history,
        )

    @property
    def starts(self) -> Tensor:
        """Bool, shaped as the flags: true at the first step of each episode."""
        return self._shifted(1) if self._marks.are_dones else _fresh_flags(self._marks.flags)

    @property
    def dones(self) -> Tensor:
        """Bool, shaped as the flags: true at the last step of each episode, which may be an extra step."""
        return _fresh_flags(self._marks.flags) if self._marks.are_dones else self._shifted(-1)

    @property
    def terminated(self) -> Tensor | None:
        """Bool, shaped as the flags: true at a terminated episode's last real step. `None` if not given."""
        return None if self._endings is None else _fresh_flags(self._endings.terminated)

    @property
    def valid(self) -> Tensor:
        """Bool, shaped as the flags: false at extra steps, which a loss must leave out."""
        extra = None if self._endings is None else self._endings.extra
        return self._marks.flags.new_ones(self.shape) if extra is None else ~extra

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
        return episodes_segments.from_rows(segments, episodes_segments.places(segments)[1]).contiguous()

    @property
    def segment_ids(self) -> Tensor:
        """Int64, shaped as the flags: the index of each step's segment."""
        segments = self._segments(self.device)
        return episodes_segments.from_rows(segments, episodes_segments.places(segments)[0]).contiguous()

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

        Floats are summed in float64 and in a fixed order, so a sum repeats bit for bit, on a GPU too.

        >>> Episodes.from_lengths([2, 1]).reduce(torch.tensor([1.0, 2.0, 4.0]), "mean")
        tensor([1.5000, 4.0000])
        """
        x = from_array(x)
        flags, are_dones, _ = fitted(self, "x", x)._marks
        lengths = None if self._lengths is None else self._lengths.to(x.device)
        return reduce_segments(x, how, flags, are_dones, self.time_dim, lengths)

    def window(self, at: Any, offsets: TensorLike) -> tuple[Any, Any]:
        """The steps at `offsets` from each step of `at`, within its segment. Returns `(index, inside)`.

        It serves action chunks and spaced histories. Its cost grows with the span of the offsets, and not
        with the data. In `ReplaySampler.episodes` it wraps round, and stops at the oldest and newest steps.

        Args:
            at: a tuple with an index for each axis of the flags, or one index if they have only time.
            offsets: K integers of either sign.

        Returns:
            `index`, which has the form of `at` with a last axis of K, and is clamped to the step's own
            segment; and bool `inside`, which is false where it was clamped. Both are arrays if `at` is, so
            `data[index]` also works for a memory map.

        >>> Episodes.from_lengths([3, 2]).window(torch.tensor([1, 3]), [-1, 0, 1, 2])
        (tensor([[0, 1, 2, 2],
                [3, 3, 4, 4]]), tensor([[ True,  True,  True, False],
                [False,  True,  True, False]]))
        """
        axes = len(at) if isinstance(at, tuple | list) else 1
        flags, are_dones, _ = (_without_last_axis(self) if axes == len(self.shape) - 1 else self)._marks
        return window_of(flags, are_dones, self._time_dim, self._ring_history is not None, at, offsets)

    def attention_mask(self, window: int | None = None) -> Tensor:
        """Bool `[rows, T, T]`: query t sees the steps s <= t of its own segment, with t - s < `window`.

        True means "attend", as in `scaled_dot_product_attention`. `nn.MultiheadAttention` takes the inverse,
        once for each head: `~mask.repeat_interleave(heads, 0)`.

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
        x = from_array(x)
        return episodes_segments.pack(fitted(self, "x", x)._segments(x.device), x)

    def unpack(self, packed: PackedSequence) -> Tensor:
        """The inverse of `pack`: a tensor shaped `[*shape, ...]`."""
        if not isinstance(packed, PackedSequence):
            raise TypeError(f"packed must be a PackedSequence, got {describe(packed)}")
        return episodes_segments.unpack(self._segments(packed.data.device), packed)

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        """`x`, shaped `[*shape, ...]`, as `[S, longest, ...]`, with `value` after each segment's end."""
        x = from_array(x)
        return episodes_segments.pad(fitted(self, "x", x)._segments(x.device), x, value)

    def unpad(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`: a tensor shaped `[*shape, ...]`."""
        padded = from_array(padded)
        return episodes_segments.unpad(self._segments(check_tensor("padded", padded).device), padded)

    def nested(self, x: Tensor) -> Tensor:
        """`x`, shaped `[*shape, ...]`, as a jagged nested tensor `[S, j, ...]`."""
        x = from_array(x)
        return episodes_segments.nest(fitted(self, "x", x)._segments(x.device), x)

    def unnest(self, nested: Tensor) -> Tensor:
        """The inverse of `nested`: a tensor shaped `[*shape, ...]`."""
        if not isinstance(nested, Tensor) or nested.layout != torch.jagged:
            raise TypeError(f"nested must be a jagged nested tensor, got {type(nested).__name__}")
        return episodes_segments.unnest(self._segments(nested.device), nested)

    def _segments(self, device: torch.device) -> episodes_segments.Segments:
        return episodes_segments.Segments(self._marks.flags, self.time_dim, self.to(device).offsets)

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
        return shifted(self._marks.flags, by, self.time_dim, self._marks.edge)


def check_episodes(value: object) -> Episodes:
    if not isinstance(value, Episodes):
        raise TypeError(
            f"episodes must be an Episodes, as from Episodes.from_dones(dones, time_dim=0), "
            f"got {describe(value)}"
        )
    return value


def fitted(episodes: Episodes, name: str, data: Tensor) -> Episodes:
    """The episodes on the device of `data`, whose first axes they must describe."""
    flags = check_episodes(episodes)._marks.flags
    if check_tensor(name, data).shape[: flags.ndim] != flags.shape:
        episodes = _without_last_axis(episodes) if data.shape == flags.shape[:-1] else episodes
        check_leading(name, data, episodes.shape)
    return episodes if flags.device == data.device else episodes.to(data.device)


def fitted_to_rewards(episodes: Episodes, rewards: Tensor) -> Episodes:
    """`fitted`. It also refuses complex rewards, and episodes whose `last` is unknown."""
    episodes = fitted(episodes, "rewards", rewards)
    if not episodes._marks.are_dones and episodes._marks.edge is None:
        raise ValueError(
            "episodes must say which rows end an episode at step T-1: give Episodes.from_starts or from_ids "
            "the starts of the step after as `last`"
        )
    if rewards.dtype.is_complex:
        raise TypeError(f"rewards must be real, got {describe(rewards)}")
    return episodes


def marks_of(episodes: Episodes) -> Marks:
    return episodes._marks


def endings_of(episodes: Episodes) -> Endings | None:
    return episodes._endings


def ring_history_of(episodes: Episodes) -> int | None:
    return episodes._ring_history


def dones_of(episodes: Episodes) -> Tensor:
    """`episodes.dones`, without a copy where that will do."""
    return dones_from(*episodes._marks, episodes.time_dim)


def starts_of(episodes: Episodes) -> Tensor:
    """`episodes.starts`, without a copy where that will do."""
    flags, are_dones, _ = episodes._marks
    return episodes.starts if are_dones else flags


@fork_safe
def real_ends_of(episodes: Episodes) -> Tensor:
    """Bool: true at each episode's last real step."""
    dones, endings = dones_of(episodes), episodes._endings
    if endings is None or endings.extra is None:
        return dones
    return (dones | shifted(endings.extra, -1, episodes.time_dim, endings.extra_after)) & ~endings.extra


def knows_first(episodes: Episodes) -> bool:
    return episodes._marks.edge is not None if episodes._marks.are_dones else not episodes._first_is_unknown


def _following(previous: object, next_step: bool, flags: Tensor, time_dim: int) -> tuple[Tensor, Tensor]:
    """For each row after `previous`: whether step 0 begins an episode, and whether it is extra."""
    rows = without_time(flags.shape, time_dim)
    if previous is None:
        return flags.new_ones(rows), flags.new_zeros(rows)
    if not isinstance(previous, Episodes) or (last := previous.last) is None:
        raise TypeError(
            f"previous must be the Episodes of the window before, with a known `last`, or None just after "
            f"envs.reset(), got {describe(previous)}"
        )
    if last.shape != rows:
        raise ValueError(f"previous must have the same rows, {list(rows)}, got {list(last.shape)}")
    endings = previous._endings
    if (endings is not None and endings.next_step) != next_step:
        raise ValueError("previous must come from Episodes.from_gymnasium with the same autoreset")
    extra = None if endings is None else endings.extra_after
    return last.to(flags.device), flags.new_zeros(rows) if extra is None else extra.to(flags.device)


def _without_last_axis(episodes: Episodes) -> Episodes:
    """Flags `[..., 1]` as `[...]`. Others stay as they are."""
    is_spare = episodes.shape[-1] == 1 and episodes.time_dim < len(episodes.shape) - 1
    return episodes[..., 0] if is_spare else episodes


def _fresh_flags(flags: Tensor) -> Tensor:
    """Always a copy: the caller may change it, and autograd may save it even if `flags` is for inference."""
    return flags.clone(memory_format=torch.contiguous_format)
