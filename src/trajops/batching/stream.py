"""Packs items as they come, from a buffer of bounded size."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
import torch

from trajops._runtime.checks import TensorLike, check_int, describe
from trajops._runtime.modes import check_not_traced
from trajops.batching.pack import Layout, generator_for, pack
from trajops.batching.sizes import Items, PackOptions, check_options, check_range, precision_of, read_sizes

Item = TypeVar("Item")

_PATIENCE = 4  # The most later items that are read while one waits, in buffers.
_FULL = 0.999
_CPU = torch.device("cpu")


def stream_batches(
    items: Iterable[Item],
    size: Callable[[Item], TensorLike],
    budget: TensorLike,
    *,
    buffer: int = 10_000,
    max_items: int | None = None,
    padded: bool = False,
    multiple_of: int = 1,
    oversize: str = "error",
) -> Iterator[list[Item]]:
    """Read `items` once, and yield them in lists that are as full as the budgets allow.

    With `oversize="drop"`, a warning names the first dropped item, and another counts them all at the end.

    Args:
        items: any iterable.
        size: a function that gives an item's size: one number, or one for each resource.
        buffer: the most items that are held at once. An item is yielded before more than `4 * buffer` later
            ones have been read.
        budget, max_items, padded, multiple_of, oversize: as in `pack_batches`.

    >>> list(stream_batches(["abc", "de", "f", "gh"], len, budget=4))
    [['abc', 'f'], ['de', 'gh']]
    """
    check_not_traced("stream_batches")
    if not callable(size):
        raise TypeError(f"size must be a function of an item, got {describe(size)}")
    buffer = check_int("buffer", buffer, minimum=1)
    options = check_options(max_items, oversize, padded, multiple_of)
    # A bad budget raises now, and not at the first batch.
    Items(np.empty((0, 1), np.int64), budget, options, _CPU)
    return _stream(iter(items), size, budget, buffer, options)


def _stream(
    source: Iterator[Item],
    size: Callable[[Item], TensorLike],
    budget: TensorLike,
    buffer: int,
    options: PackOptions,
) -> Iterator[list[Item]]:
    held: list[Item] = []
    sizes, positions = np.empty((0, 0), np.int64), np.empty(0, np.int64)  # Of the held items, oldest first.
    read, dropped, precision = 0, 0, None
    # In sorted order the same items would be left over in every round, and at last go in a poor batch.
    generator = None if options.padded else generator_for(0)
    while True:
        arrivals = list(islice(source, buffer - len(held)))
        last_round = len(held) + len(arrivals) < buffer
        if arrivals:
            arriving = [size(item) for item in arrivals]
            sizes, precision = _with_arrivals(sizes, arriving, read), precision_of(arriving)
            positions = np.append(positions, np.arange(read, read + len(arrivals)))
            held += arrivals
            read += len(arrivals)
        del arrivals  # It would keep items alive after their batches.
        if not held:
            break
        items = Items(sizes, budget, options, _CPU, precision)
        if not dropped:
            items.report_oversize(positions, "the stream", stacklevel=2)
            reported = len(items.dropped)
        dropped += len(items.dropped)
        layout = pack(items, generator)
        # Items up to this position could not wait for another round.
        layout = _ready(layout, items, positions, read if last_round else read - (_PATIENCE - 1) * buffer - 2)
        for batch in range(len(layout)):
            yield [held[place] for place in sorted(layout.batch(batch).tolist())]
        if last_round:
            break
        staying = items.ids_without(layout.ids, items.dropped)
        held = [held[place] for place in staying.tolist()]
        sizes, positions = sizes[staying], positions[staying]
    if dropped and dropped > reported:
        warnings.warn(f"{dropped:,} items of the stream exceeded the budget, and were left out", stacklevel=2)


def _with_arrivals(sizes: np.ndarray, arriving: list[TensorLike], read: int) -> np.ndarray:
    listed = [size.tolist() if isinstance(size, torch.Tensor) else size for size in arriving]
    more, _ = read_sizes("size(item)", listed)
    check_range("size(item)", more, first_id=read)
    if read and more.shape[1] != sizes.shape[1]:
        raise ValueError(
            f"size(item) must always give {sizes.shape[1]} numbers, got {more.shape[1]} for item {read}"
        )
    return np.concatenate([sizes, more]) if read else more


def _ready(layout: Layout, items: Items, positions: np.ndarray, overdue: int) -> Layout:
    """The batches that go now, oldest first: the full, the overdue, and the fullest half of the items."""
    counts, oldest = layout.counts(), np.minimum.reduceat(positions[layout.ids], layout.offsets[:-1])
    fullness = (layout.loads(items.real_sizes) / items.budget).max(1)
    if items.max_items:
        fullness = np.maximum(fullness, counts / items.max_items)
    going = (fullness >= _FULL) | (oldest <= overdue)
    fullest = np.argsort(-fullness, kind="stable")
    going[fullest[: np.searchsorted(counts[fullest].cumsum(), len(layout.ids) / 2) + 1]] = True
    chosen = np.flatnonzero(going)
    return layout.select(chosen[np.argsort(oldest[chosen])])
