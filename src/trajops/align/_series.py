"""A batch of series, from any of the forms that users give it in."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

from trajops._runtime.checks import TensorLike, as_integers, check_device, check_float_tensor, describe
from trajops._runtime.dtypes import compute_dtype

# Padded [B, N, D], a list of [n, D], a PackedSequence, or a jagged nested tensor.
SeriesLike: TypeAlias = Tensor | PackedSequence | Sequence[Tensor]


class Series(NamedTuple):
    frames: Tensor  # [B, N, D]
    lengths: Tensor | None  # int64 [B], on the same device; None if all are N.

    def select(self, index: Tensor | slice) -> "Series":
        return Series(self.frames[index], None if self.lengths is None else self.lengths[index])

    def computable(self) -> "Series":
        """In float32 or float64."""
        dtype = compute_dtype(self.frames.dtype)
        return self if dtype == self.frames.dtype else Series(self.frames.to(dtype), self.lengths)

    def zero_padded(self) -> Tensor:
        if self.lengths is None:
            return self.frames
        return torch.where(within(self.lengths, self.frames.shape[1])[..., None], self.frames, 0)

    def last_frame_padded(self) -> Tensor:
        if self.lengths is None:
            return self.frames
        steps = torch.arange(self.frames.shape[1], device=self.frames.device)
        index = torch.minimum(steps, self.lengths[:, None] - 1).clamp(min=0)
        return self.frames.gather(1, index[..., None].expand_as(self.frames))


def within(lengths: Tensor, padded: int) -> Tensor:
    """bool [B, padded]: the steps that are not padding."""
    return torch.arange(padded, device=lengths.device) < lengths[:, None]


def as_series(name: str, value: SeriesLike, lengths_name: str, lengths: TensorLike) -> Series:
    if isinstance(value, Tensor) and not value.is_nested:
        frames = _check_padded(name, value)
    elif lengths is not None:
        raise ValueError(f"{lengths_name} must be None, as {name} is not padded and has its own lengths")
    else:
        frames, lengths = _pad(name, value)
        frames = _check_padded(name, frames)
    return Series(frames, as_lengths(lengths_name, lengths, frames, 1))


def as_series_pair(
    x: SeriesLike, y: SeriesLike, x_lengths: TensorLike, y_lengths: TensorLike, *, matched: bool = True
) -> tuple[Series, Series]:
    first, second = as_series("x", x, "x_lengths", x_lengths), as_series("y", y, "y_lengths", y_lengths)
    if isinstance(x, list | tuple) and not x:  # An empty list states no channels, dtype or device.
        first = Series(second.frames[:0].detach(), None)
    if isinstance(y, list | tuple) and not y:
        second = Series(first.frames[:0].detach(), None)
    check_device("y", second.frames, first.frames.device, "x")
    if second.frames.dtype != first.frames.dtype:
        raise TypeError(f"y must be {first.frames.dtype}, as x is, got {describe(second.frames)}")
    if matched and second.frames.shape[0] != first.frames.shape[0]:
        raise ValueError(
            f"y must hold as many series as x, {first.frames.shape[0]}, got {second.frames.shape[0]}; "
            "pairwise_dtw compares every series with every other"
        )
    return first, second


def as_lengths(name: str, lengths: TensorLike, padded: Tensor, axis: int) -> Tensor | None:
    """The lengths along `padded`'s `axis`, on its device."""
    if lengths is None:
        return None
    lengths = as_integers(name, lengths)
    if lengths.shape != padded.shape[:1]:
        raise ValueError(f"{name} must have shape [{padded.shape[0]}], got {describe(lengths)}")
    if lengths.device == padded.device:
        return lengths  # On a CPU the op checks them, where torch.compile and vmap do not mind.
    if not torch.compiler.is_compiling():
        check_lengths(name, lengths, padded.shape[axis])
    return lengths.to(padded.device, non_blocking=lengths.device.type == "cpu" and not lengths.is_pinned())


def check_lengths(name: str, lengths: Tensor | None, padded: int) -> None:
    """Only lengths on the CPU are checked: elsewhere the host would have to wait."""
    if lengths is None or not lengths.is_cpu or not lengths.numel():
        return
    extremes = lengths.tolist() if lengths.numel() < 100 else [int(end) for end in lengths.aminmax()]
    if min(extremes) < 1 or max(extremes) > padded:
        index = int(((lengths < 1) | (lengths > padded)).nonzero()[0])
        raise ValueError(f"{name} must be from 1 to {padded}, got {int(lengths[index])} at index {index}")


def _check_padded(name: str, frames: Tensor) -> Tensor:
    check_float_tensor(name, frames)
    if frames.ndim != 3:
        hints = {
            1: f": for one series of one channel, pass {name}[None, :, None]",
            2: f": add .unsqueeze(-1) if {name} is [batch, time], or .unsqueeze(0) if it is [time, channels]",
        }
        hint = hints.get(frames.ndim, "")
        raise ValueError(f"{name} must be [batch, time, channels], got {describe(frames)}{hint}")
    if frames.shape[0] and not (frames.shape[1] and frames.shape[2]):
        raise ValueError(f"{name} must have at least one frame and one channel, got {describe(frames)}")
    return frames


def _pad(name: str, value: object) -> tuple[Tensor, TensorLike]:
    if isinstance(value, PackedSequence):
        return pad_packed_sequence(value, batch_first=True)
    if isinstance(value, Tensor):
        value = value.unbind()
    if not isinstance(value, list | tuple):
        raise TypeError(
            f"{name} must be a tensor, a list of tensors or a PackedSequence, got {describe(value)}"
        )
    for index, item in enumerate(value):
        label = f"{name}[{index}]"
        check_float_tensor(label, item)
        if item.ndim != 2 or not item.numel():
            hint = ": add a channel axis with .unsqueeze(-1)" if item.ndim == 1 else ""
            raise ValueError(f"{label} must be [time, channels] and not empty, got {describe(item)}{hint}")
        check_device(label, item, value[0].device, f"{name}[0]")
        if item.shape[1] != value[0].shape[1] or item.dtype != value[0].dtype:
            raise ValueError(
                f"{label} must have the channels and dtype of {name}[0], {describe(value[0])}, "
                f"got {describe(item)}"
            )
    if not value:
        return torch.empty(0, 1, 1), None
    return pad_sequence(list(value), batch_first=True), [len(item) for item in value]
