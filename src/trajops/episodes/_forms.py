"""A rollout as one sequence for each segment: the packed, padded and nested forms, and their inverses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trajops._runtime.memory import check_fits
from trajops._runtime.rows import take_rows
from trajops.episodes._layout import check_fill, without_time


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
