"""A rollout by segments: as packed, padded or nested sequences, and reduced to one value each."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trajops._runtime.checks import check_choice, describe
from trajops._runtime.dtypes import as_dtype, wide_dtype
from trajops._runtime.memory import check_fits
from trajops._runtime.ops import define_op
from trajops._runtime.rows import add_rows, take_rows
from trajops.episodes.layout import check_fill, over_features, without_time


class Segments(NamedTuple):
    """Where the segments of an `Episodes` lie."""

    flags: Tensor  # Only their shape is read.
    time_dim: int
    offsets: Tensor


def places(segments: Segments) -> tuple[Tensor, Tensor]:
    """Each step's segment and its position in it, with the rows end to end."""
    total, offsets = segments.flags.numel(), segments.offsets
    ids = torch.repeat_interleave(offsets.diff(), output_size=total)
    return ids, torch.arange(total, device=offsets.device) - offsets.index_select(0, ids)


def from_rows(segments: Segments, values: Tensor) -> Tensor:
    """`values`, given with the rows end to end, as a view in the flags' layout."""
    shape, time_dim = segments.flags.shape, segments.time_dim
    by_row = values.unflatten(0, (*without_time(shape, time_dim), shape[time_dim]))
    return by_row.movedim(len(shape) - 1, time_dim)


def pack(segments: Segments, x: Tensor) -> PackedSequence:
    lengths = segments.offsets.diff()
    if len(lengths) == 0 or not lengths.all():
        found = f"segment {int(lengths.argmin())} is empty" if len(lengths) else "there is no segment"
        raise ValueError(f"a PackedSequence needs sequences of at least one step, but {found}; use pad")
    order = lengths.argsort(descending=True, stable=True)
    batch_sizes, ranks = _batch_sizes(lengths), _inverse(order)
    sources = _inverse(_packed_slots(segments, batch_sizes, ranks))
    steps = x.flatten(0, segments.flags.ndim - 1)
    return PackedSequence(steps.index_select(0, sources), batch_sizes.cpu(), order, ranks)


def unpack(segments: Segments, packed: PackedSequence) -> Tensor:
    device = packed.data.device
    batch_sizes, ranks = packed.batch_sizes.to(device), packed.unsorted_indices
    if ranks is None:
        ranks = torch.arange(int(packed.batch_sizes[0]), device=device)
    _check_lengths("packed", _batch_sizes(batch_sizes)[ranks], segments)
    slots = _packed_slots(segments, batch_sizes, ranks)
    return packed.data.index_select(0, slots).unflatten(0, segments.flags.shape)


def pad(segments: Segments, x: Tensor, value: float) -> Tensor:
    steps = x.flatten(0, segments.flags.ndim - 1)
    slots, count, longest = _padded_slots(segments)
    shape = (count * longest, *steps.shape[1:])
    check_fits("the padded x", torch.Size(shape).numel() * x.element_size(), x.device)
    padded = steps.new_full(shape, check_fill("value", value, x.dtype))
    return padded.index_put_((slots,), steps).unflatten(0, (count, longest))


def unpad(segments: Segments, padded: Tensor) -> Tensor:
    slots, count, longest = _padded_slots(segments)
    if padded.shape[:2] != (count, longest):
        raise ValueError(
            f"padded must have [segments, longest] = {[count, longest]} in front, "
            f"got shape {list(padded.shape)}"
        )
    return padded.flatten(0, 1).index_select(0, slots).unflatten(0, segments.flags.shape)


def nest(segments: Segments, x: Tensor) -> Tensor:
    lengths, last_axis = segments.offsets.diff(), segments.flags.ndim - 1
    shortest, longest = torch.stack(lengths.aminmax()).tolist() if len(lengths) else (0, 0)
    values = x.movedim(segments.time_dim, last_axis).flatten(0, last_axis).contiguous()
    return torch.nested.nested_tensor_from_jagged(
        values, segments.offsets, min_seqlen=shortest, max_seqlen=longest
    )


def unnest(segments: Segments, nested: Any) -> Tensor:
    if isinstance(nested.shape[1], int):
        raise ValueError(f"nested must be [S, j, ...], with its ragged axis second, got {list(nested.shape)}")
    values, offsets, has_gaps = nested.values(), nested.offsets(), nested.lengths() is not None
    _check_lengths("nested", (nested.lengths() if has_gaps else offsets.diff()).long(), segments)
    if has_gaps:
        ids, positions = places(segments)
        values = take_rows(values, offsets.index_select(0, ids) + positions)
    else:
        values = values[offsets[0] :][: segments.flags.numel()]
    return from_rows(segments, values).clone(memory_format=torch.contiguous_format)


def _packed_slots(segments: Segments, batch_sizes: Tensor, ranks: Tensor) -> Tensor:
    """Where each step lies in a `PackedSequence`."""
    ids, positions = places(segments)
    earlier = batch_sizes.cumsum(0) - batch_sizes
    return from_rows(segments, earlier.index_select(0, positions) + ranks.index_select(0, ids)).flatten()


def _padded_slots(segments: Segments) -> tuple[Tensor, int, int]:
    """Where each step lies in the flattened `[S, longest]`, and those two sizes."""
    # Both are sizes of tensors, which jit.trace follows. It would freeze an `int` or a `len`.
    batch_sizes = _batch_sizes(segments.offsets.diff())
    count, longest = segments.offsets.shape[0] - 1, batch_sizes.shape[0]
    batch_sizes.view(longest)  # make_fx freezes even these, and this makes its graph raise at another.
    ids, positions = places(segments)
    return from_rows(segments, ids * longest + positions).flatten(), count, longest


def _batch_sizes(lengths: Tensor) -> Tensor:
    """How many of `lengths` exceed 0, 1, 2 and so on. Applied twice, it gives the lengths, longest first."""
    return lengths.bincount()[1:].flip(0).cumsum(0).flip(0)


def _inverse(permutation: Tensor) -> Tensor:
    indices = torch.arange(permutation.shape[0], device=permutation.device)
    return torch.empty_like(permutation).scatter_(0, permutation, indices)


def _check_lengths(name: str, lengths: Tensor, segments: Segments) -> None:
    if not torch.equal(lengths, expected := segments.offsets.diff()):
        raise ValueError(
            f"{name} must hold one sequence a segment, of lengths {_listed(expected)}, "
            f"got lengths {_listed(lengths)}"
        )


def _listed(lengths: Tensor) -> str:
    shown = ", ".join(map(str, lengths[:8].tolist()))
    return f"[{shown}]" if len(lengths) <= 8 else f"[{shown}, ...] ({len(lengths)} in all)"


class ReduceJob(NamedTuple):
    x: Tensor
    flags: Tensor
    are_dones: bool  # Else the flags are starts.
    time_dim: int
    how: str  # Any but "mean".

    def result_dtype(self) -> torch.dtype:
        is_integer = not (self.x.is_floating_point() or self.x.is_complex())
        return torch.int64 if is_integer and self.how == "sum" else self.x.dtype


def reduce(job: ReduceJob) -> Tensor:
    axes, dtype = job.flags.ndim, job.result_dtype()
    x = job.x.movedim(job.time_dim, axes - 1).flatten(0, axes - 1)
    begins = job.flags.movedim(job.time_dim, -1).roll(int(job.are_dones), -1)
    begins[..., :1].fill_(1)
    begins = begins.flatten()
    # One step of each segment. A trace follows this tensor's size, where it would freeze a number.
    picked = x.index_select(0, (begins.roll(-1) if job.how == "last" else begins).nonzero()[:, 0])
    if job.how in ("first", "last"):
        return picked
    segments, is_exact = begins.cumsum(0) - 1, not (x.is_floating_point() or x.is_complex())
    if job.how == "sum":
        wide = torch.int64 if is_exact else torch.promote_types(dtype, wide_dtype(x.device))
        return add_rows(torch.zeros_like(picked, dtype=wide), segments, x.to(wide)).to(dtype)
    # The start is left out of the result, but would share the gradient if it tied. NaN ties with nothing.
    start = picked.long() if is_exact else torch.full_like(picked, math.nan)
    segments = over_features(segments, x).expand_as(x)
    return start.scatter_reduce(0, segments, x.to(start.dtype), f"a{job.how}", include_self=False).to(dtype)


reduce_op = define_op(
    "reduce_segments",
    ReduceJob,
    results=Tensor,
    bodies={"torch": reduce, "numba": "trajops.episodes.cpu:reduce"},
    fake=None,
)


def reduce_segments(
    x: Tensor, how: str, flags: Tensor, are_dones: bool, time_dim: int, lengths: Tensor | None
) -> Tensor:
    """`lengths` is given if some segments may be empty."""
    check_choice("how", how, ("sum", "mean", "max", "min", "first", "last"))
    if x.is_complex() and how in ("max", "min"):
        raise TypeError(f"x must be real for {how!r}, got {describe(x)}")
    job = ReduceJob(x, flags, are_dones, time_dim, how)
    if lengths is not None and not lengths.all():
        if how != "sum":
            raise ValueError(f"segment {int(lengths.argmin())} is empty, so it has no {how!r}")
        sums = reduce_op(job)
        return sums.new_zeros(lengths.shape[0], *sums.shape[1:]).index_put((lengths > 0,), sums)
    if how != "mean":
        return reduce_op(job)
    dtype = x.dtype if x.is_floating_point() or x.is_complex() else torch.get_default_dtype()
    sums = reduce_op(job._replace(x=as_dtype(torch.promote_types(dtype, wide_dtype(x.device)), x), how="sum"))
    counts = reduce_op(job._replace(x=torch.ones_like(flags, dtype=torch.bool), how="sum"))
    return as_dtype(dtype, sums / over_features(counts, sums))
