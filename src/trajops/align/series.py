"""A batch of series, from any of the forms that users give it in, and its costs in plain torch ops."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from trajops._runtime.checks import (
    TensorLike,
    as_integers,
    as_tensor,
    can_read,
    check_device,
    check_float_tensor,
    check_unmasked,
    describe,
)
from trajops._runtime.dtypes import as_dtype, compute_dtype, wide_dtype, without_autocast
from trajops._runtime.rows import take_rows
from trajops._runtime.torch_internals import stated_lengths
from trajops._runtime.values import checked_indices

# Padded [B, N, D], a list of [n, D] or [n], a PackedSequence, or a jagged nested tensor.
SeriesLike: TypeAlias = Tensor | np.ndarray | PackedSequence | Sequence[TensorLike]

_FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
_SHORT_INTEGERS = torch.int8, torch.uint8, torch.int16, torch.uint16  # float32 holds them exactly.
_LONG_INTEGERS = torch.int32, torch.uint32, torch.int64, torch.uint64


class Series(NamedTuple):
    frames: Tensor  # [B, N, D]
    lengths: Tensor | None  # int64 [B], on the same device; None if all are N.

    def select(self, index: Tensor | slice) -> "Series":
        """The series at int64 indices, which may repeat, or in a slice."""
        frames = self.frames[index] if isinstance(index, slice) else take_rows(self.frames, index)
        return Series(frames, None if self.lengths is None else self.lengths[index])

    def detach(self) -> "Series":
        return Series(self.frames.detach(), self.lengths)

    def to(self, dtype: torch.dtype) -> "Series":
        return Series(as_dtype(dtype, self.frames), self.lengths)

    def zero_padded(self) -> Tensor:
        return without_padding(self.frames, self.lengths)

    def last_frame_padded(self) -> Tensor:
        if self.lengths is None:
            return self.frames
        _, padded, channels = self.frames.shape
        index = (self.lengths - 1).clamp(0, padded - 1)[:, None, None].expand(-1, 1, channels)
        # A gather of every frame would add the last one's gradient atomically on a GPU.
        return torch.where(within(self.lengths, padded)[..., None], self.frames, self.frames.gather(1, index))


def within(lengths: Tensor, padded: int) -> Tensor:
    """bool [B, padded]: the steps that are not padding."""
    return torch.arange(padded, device=lengths.device) < lengths[:, None]


def without_padding(batch: Tensor, rows: Tensor | None, columns: Tensor | None = None) -> Tensor:
    """`batch` with zeros past these lengths of its axes 1 and 2, even where it holds NaN."""
    if rows is not None:
        batch = torch.where(within(rows, batch.shape[1])[:, :, None], batch, 0)
    if columns is not None:
        batch = torch.where(within(columns, batch.shape[2])[:, None, :], batch, 0)
    return batch


def computable(tensor: Tensor) -> Tensor:
    """In float32 or float64."""
    return as_dtype(compute_dtype(tensor.dtype), tensor)


def unwrapped(value: Any) -> Any:
    """A DataFrame, or whatever else NumPy can view, as an array. An array of arrays as a list."""
    if isinstance(value, Tensor) or not hasattr(type(value), "__array__") or torch.compiler.is_compiling():
        return value
    check_unmasked("an array", value)
    array = np.asarray(value)
    if array.dtype != object:
        return array
    return array.tolist() if array.ndim == 1 else _array_of(array.tolist())


def _array_of(numbers: Sequence[Any]) -> Any:
    """Rows of unequal lengths stay as they are, for a later check to refuse."""
    try:
        return np.array(numbers)
    except (ValueError, RuntimeError):
        return numbers


def as_frames(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Floats of any shape. A float tensor stays as it is; anything else is copied, an array to `device`."""
    if isinstance(value, Tensor) and value.dtype in _FLOATS:
        return value
    value = _array_of(value) if isinstance(value, list | tuple) else unwrapped(value)
    if isinstance(value, np.ndarray):
        if not (torch.compiler.is_compiling() or value.dtype.isnative):
            value = value.astype(value.dtype.newbyteorder("="))
        value = as_tensor(name, value, device)
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS + _SHORT_INTEGERS + _LONG_INTEGERS:
        raise TypeError(f"{name} must hold floats or integers, got {describe(value)}")
    if value.dtype in _FLOATS:
        return value
    return value.to(torch.float32 if value.dtype in _SHORT_INTEGERS else wide_dtype(value.device))


def borrowed(value: Any, beside: object = None) -> Any:
    """A float array as a tensor in the same memory, unless it must move. Autograd must not keep it."""
    if not isinstance(value, np.ndarray) or torch.compiler.is_compiling():
        return value
    check_unmasked("an array", value)
    in_place = value.dtype in (np.float32, np.float64) and value.flags.writeable and value.flags.c_contiguous
    on_host = not isinstance(beside, Tensor | list | tuple) or (isinstance(beside, Tensor) and beside.is_cpu)
    return torch.from_numpy(value) if in_place and on_host else value


def is_padded(value: object) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Tensor) and not value.is_nested)


def as_series(
    name: str, value: SeriesLike, lengths_name: str, lengths: TensorLike, device: torch.device | None = None
) -> Series:
    """NumPy arrays go to `device`."""
    if is_padded(value := unwrapped(value)):
        frames = as_frames(name, value, device)
    elif lengths is not None:
        raise ValueError(f"{lengths_name} must be None, as {name} is not padded and has its own lengths")
    else:
        frames, lengths = _pad(name, value, device)
    _check_padded(name, frames)
    return Series(frames, as_lengths(lengths_name, lengths, frames, 1))


def as_series_pair(
    x: SeriesLike,
    y: SeriesLike,
    x_lengths: TensorLike,
    y_lengths: TensorLike,
    *,
    other: str = "y",
) -> tuple[Series, Series]:
    """Both sides, in one dtype and on one device. Messages call y `other`."""
    first = as_series("x", x, "x_lengths", x_lengths, y.device if isinstance(y, Tensor) else None)
    second = as_series(other, y, f"{other}_lengths", y_lengths, first.frames.device)
    if isinstance(x, list | tuple) and not x:  # An empty list states no channels, dtype or device.
        first = Series(second.frames[:0].detach(), None)
    if isinstance(y, list | tuple) and not y:
        second = Series(first.frames[:0].detach(), None)
    check_device(other, second.frames, first.frames.device, "x")
    if second.frames.dtype != first.frames.dtype:
        dtype = torch.promote_types(first.frames.dtype, second.frames.dtype)
        first, second = first.to(dtype), second.to(dtype)
    if second.frames.shape[0] != first.frames.shape[0]:
        raise ValueError(
            f"{other} must hold as many series as x, {first.frames.shape[0]}, got {second.frames.shape[0]}; "
            "pairwise_dtw compares every series with every other"
        )
    return first, second


def as_costs(
    name: str, costs: TensorLike, x_lengths: TensorLike, y_lengths: TensorLike
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A matrix for each pair, and its lengths."""
    costs = check_float_tensor(name, as_tensor(name, costs) if isinstance(costs, np.ndarray) else costs)
    if costs.is_nested or costs.ndim != 3 or (costs.shape[0] and not (costs.shape[1] and costs.shape[2])):
        raise ValueError(f"{name} must be [batch, N, M], with N and M from 1, got {describe(costs)}")
    return costs, as_lengths("x_lengths", x_lengths, costs, 1), as_lengths("y_lengths", y_lengths, costs, 2)


def as_lengths(name: str, lengths: TensorLike, padded: Tensor, axis: int) -> Tensor | None:
    """The lengths along `padded`'s `axis`, on its device."""
    if lengths is None:
        return None
    lengths = as_integers(name, lengths)
    if lengths.shape != padded.shape[:1]:
        raise ValueError(f"{name} must have shape [{padded.shape[0]}], got {describe(lengths)}")
    if lengths.device == padded.device:
        return lengths  # On a CPU the op checks them, where torch.compile and vmap do not mind.
    # The checked copy is not pinned, so the transfer has read it by the time that it returns.
    checked = checked_indices(name, lengths, 1, padded.shape[axis]) if lengths.is_cpu else lengths
    return checked.to(padded.device, non_blocking=lengths.is_cpu)


def check_lengths(name: str, lengths: Tensor | None, padded: int) -> None:
    """Only lengths on the CPU are checked: elsewhere the host would have to wait."""
    if lengths is None or not lengths.is_cpu or not lengths.numel():
        return
    extremes = lengths.tolist() if lengths.numel() < 100 else [int(end) for end in lengths.aminmax()]
    if min(extremes) < 1 or max(extremes) > padded:
        index = int(((lengths < 1) | (lengths > padded)).nonzero()[0])
        raise ValueError(f"{name} must be from 1 to {padded}, got {int(lengths[index])} at index {index}")


def _check_padded(name: str, frames: Tensor) -> None:
    if frames.ndim != 3:
        hints = {
            1: f": for one series of one channel, pass {name}[None, :, None]",
            2: f": add .unsqueeze(-1) if {name} is [batch, time], or .unsqueeze(0) if it is [time, channels]",
        }
        hint = hints.get(frames.ndim, "")
        raise ValueError(f"{name} must be [batch, time, channels], got {describe(frames)}{hint}")
    if frames.shape[0] and not (frames.shape[1] and frames.shape[2]):
        raise ValueError(f"{name} must have at least one frame and one channel, got {describe(frames)}")


def _pad(name: str, value: object, device: torch.device | None) -> tuple[Tensor, TensorLike]:
    if isinstance(value, PackedSequence):
        frames, lengths = pad_packed_sequence(value, batch_first=True)
        return as_frames(name, frames[..., None] if frames.ndim == 2 else frames), lengths
    if isinstance(value, Tensor):
        if value.layout == torch.jagged and (padded := _pad_jagged(value)) is not None:
            return padded
        value = value.unbind()  # The checks of a list name the series at fault.
    if not isinstance(value, list | tuple):
        raise TypeError(
            f"{name} must be a tensor or an array, a list of them, or a PackedSequence, got {describe(value)}"
        )
    if not value:
        return torch.empty(0, 1, 1, device=device or "cpu"), None
    return pad_items(as_items(name, value, device))


def as_items(name: str, listed: Sequence[object], device: torch.device | None) -> list[Tensor]:
    """Each series of a list as `[time, channels]`, all in one dtype and on one device."""
    items: list[Tensor] = []
    for index, given in enumerate(listed):
        item = as_frames(label := f"{name}[{index}]", given, device)
        if item.ndim not in (1, 2) or not item.numel():
            raise ValueError(
                f"{label} must be [time, channels] or [time] and not empty, got {describe(item)}"
            )
        items.append(item := item[:, None] if item.ndim == 1 else item)
        check_device(label, item, items[0].device, f"{name}[0]")
        if item.shape[1] != items[0].shape[1]:
            raise ValueError(
                f"{label} must have the channels of {name}[0], {describe(items[0])}, got {describe(item)}"
            )
    dtype = reduce(torch.promote_types, [item.dtype for item in items])
    return [as_dtype(dtype, item) for item in items]


def pad_items(items: list[Tensor]) -> tuple[Tensor, list[int] | None]:
    lengths = [item.shape[0] for item in items]
    with without_autocast(items[0]):  # It refuses to join tensors of the half type that is not its own.
        if min(lengths) == max(lengths):
            return torch.stack(items), None
        # One copy. The backward pass of `pad_sequence` copies the whole batch for each series.
        longest, channels = max(lengths), items[0].shape[1]
        zeros = items[0].new_zeros(longest - min(lengths), channels)
        parts = [part for item in items for part in (item, zeros[: longest - item.shape[0]])]
        return torch.cat(parts).view(len(items), longest, channels), lengths


def _pad_jagged(nested: Any) -> tuple[Tensor, Tensor | None] | None:
    """In a fixed number of ops. None unless it is floats [B, j, D], with no series empty."""
    values, shape = nested.values(), nested.shape
    if len(shape) != 3 or shape[2] != values.shape[1] or not (values.is_floating_point() and values.numel()):
        return None
    offsets, given = nested.offsets(), nested.lengths()
    lengths = (offsets.diff() if given is None else given).long()
    # A GPU is waited for only if the tensor does not state them.
    extremes = None if can_read(lengths) else stated_lengths(nested)
    if shape[0] and (extremes is None or extremes[0] < 1):
        extremes = tuple(torch.stack(lengths.aminmax()).tolist())
    if extremes is None or extremes[0] < 1:
        return None
    shortest, longest = extremes
    if given is None and values.shape[0] == shape[0] * shortest:
        return values.reshape(shape[0], shortest, shape[2]), None
    steps = torch.arange(longest, device=values.device)
    rows = offsets[:-1, None] + steps
    if shortest < longest:  # Padding reads a row of zeros, so that its gradient reaches no series.
        rows, values = rows.where(steps < lengths[:, None], values.shape[0]), pad(values, (0, 0, 0, 1))
    frames = values.index_select(0, rows.flatten()).view(shape[0], longest, shape[2])
    return frames, lengths if shortest < longest else None


def cost_of(differences: Tensor, cost: str) -> Tensor:
    if cost == "sqeuclidean":
        return differences.square().sum(-1)
    return torch.linalg.vector_norm(differences, 1 if cost == "manhattan" else 2, dim=-1)


def cosine_features(series: Series, side: int) -> Tensor:
    """Frames whose squared distance, from side 0 to side 1, is 1 - cos.

    They have length 1/sqrt(2). A zero vector goes along a new axis that only its side has.
    """
    frames = series.zero_padded()
    if not frames.shape[2]:  # Only an empty batch may have no channels.
        return frames
    largest = frames.detach().abs().amax(-1, keepdim=True)
    zero = largest == 0
    # No square over- or underflows, and a zero vector gets no gradient.
    scaled = frames / largest.masked_fill(zero, math.inf)
    extended = torch.cat([scaled, pad(zero.to(scaled.dtype), (side, 1 - side))], -1)
    return extended * (math.sqrt(0.5) / torch.linalg.vector_norm(extended, dim=-1, keepdim=True))


def widened(x: Series, y: Series) -> tuple[Tensor, Tensor]:
    """Both in float64, with clean padding."""
    dtype = wide_dtype(x.frames.device)
    return x.zero_padded().to(dtype), y.zero_padded().to(dtype)


def _centred(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    origin = x[:, :1].detach()
    return x - origin, y - origin


def cost_matrix(x: Tensor, y: Tensor, cost: str) -> Tensor:
    """[B, N, M] from `widened` series, differentiable to any order."""
    if cost == "manhattan":
        total = (x[:, :, None, 0] - y[:, None, :, 0]).abs()
        for channel in range(1, x.shape[2]):
            total = total + (x[:, :, None, channel] - y[:, None, :, channel]).abs()
        return total
    a, b = _centred(x, y)
    squared = torch.baddbmm(a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None, :], a, b.mT, alpha=-2)
    if cost == "sqeuclidean":
        return squared
    # The root needs the value of direct differences near 0, and takes the derivatives of the product.
    exact = torch.cdist(x.detach(), y.detach(), compute_mode="donot_use_mm_for_euclid_dist").square()
    return torch.where(exact == 0, 0, torch.where(exact == 0, 1, exact + (squared - squared.detach())).sqrt())


def cost_vjp(weights: Tensor, x: Tensor, y: Tensor, cost: str) -> tuple[Tensor, Tensor]:
    """The gradients of `(weights * cost_matrix(x, y, cost)).sum()`, differentiable to any order."""
    if cost == "manhattan":
        x_parts, y_parts = [], []
        for channel in range(x.shape[2]):
            terms = weights * (x[:, :, None, channel] - y[:, None, :, channel]).sign()
            x_parts.append(terms.sum(2))
            y_parts.append(-terms.sum(1))
        return torch.stack(x_parts, -1), torch.stack(y_parts, -1)
    factor = 2 if cost == "sqeuclidean" else 1
    if cost == "euclidean":
        distances = cost_matrix(x, y, cost)
        weights = torch.where(distances == 0, 0, weights / torch.where(distances == 0, 1, distances))
    a, b = _centred(x, y)
    x_gradient = a * weights.sum(2)[..., None] - weights @ b
    return factor * x_gradient, factor * (b * weights.sum(1)[..., None] - weights.mT @ a)
