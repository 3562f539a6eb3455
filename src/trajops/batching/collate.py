"""Joins a batch's sequences end to end, in the form that variable-length attention takes."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_tensor, describe


class Packed(NamedTuple):
    values: Tensor  # [total, ...]
    cu_seqlens: Tensor  # int32 [items + 1]: where each item begins, and then the total.
    position_ids: Tensor  # int64 [total]: each row's place in its own item.
    max_length: int


def collate_packed(items: Iterable[TensorLike]) -> Packed:
    """Join `[n, ...]` tensors on axis 0, with no padding. It can be a `DataLoader`'s `collate_fn`.

    Args:
        items: tensors, arrays or lists `[n, ...]` that differ only in n.

    Returns:
        A named tuple of `values` `[total, ...]`, `cu_seqlens` (int32 `[items + 1]`), `position_ids` (int64
        `[total]`) and `max_length`.

    >>> packed = collate_packed([torch.tensor([7, 8, 9]), torch.tensor([5, 6])])
    >>> packed.cu_seqlens.tolist(), packed.position_ids.tolist(), packed.max_length
    ([0, 3, 5], [0, 1, 2, 0, 1], 3)
    """
    given = list(items)
    for item in given[:1]:
        if isinstance(item, Mapping) or (
            isinstance(item, tuple) and any(getattr(x, "ndim", 0) for x in item)
        ):
            raise TypeError(
                f"items must be sequences alone, got {describe(item)}. For labels or other fields, write a "
                "collate_fn that passes only the sequences to collate_packed"
            )
    tensors = [as_tensor(f"items[{place}]", item, share=True) for place, item in enumerate(given)]
    if not tensors:
        raise ValueError("items must hold at least one tensor, got none")
    first = next((tensor for tensor in tensors if tensor.numel()), tensors[0])
    # An empty list has no dtype or shape of its own.
    tensors = [
        first[:0] if isinstance(item, list) and not item else tensor
        for item, tensor in zip(given, tensors, strict=True)
    ]
    kind = first.shape[1:], first.dtype, first.device
    for place, item in enumerate(tensors):
        if not item.ndim or (item.shape[1:], item.dtype, item.device) != kind:
            raise ValueError(
                f"items must be [n, ...] tensors that differ only in n, got {describe(first)} on "
                f"{first.device} and, at {place}, {describe(item)} on {item.device}"
            )
    lengths = [item.shape[0] for item in tensors]
    offsets = [0, *accumulate(lengths)]
    total = offsets[-1]
    if total >= 2**31:
        raise ValueError(f"items must have fewer than 2**31 rows, as cu_seqlens is int32, got {total:,}")
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=first.device)
    starts = cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff(), output_size=total)
    positions = torch.arange(total, device=first.device) - starts
    return Packed(torch.cat(tensors), cu_seqlens, positions, max(lengths))
