"""Drives a batch whose items join and leave as a scheduler says."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from trajops._runtime.checks import TensorLike, check_bool, check_choice, describe
from trajops._runtime.progress import progress_bar
from trajops._runtime.values import as_flags
from trajops.batching._batch import InflightBatch
from trajops.batching._items import name_items
from trajops.batching._out_of_memory import free_memory, is_out_of_memory
from trajops.batching._scheduler import InflightScheduler

Load = Callable[[int], Mapping[str, Tensor]]
Step = Callable[[InflightBatch], TensorLike]
Results = Iterator[tuple[int, dict[str, Tensor]]]


def run_inflight(
    scheduler: InflightScheduler,
    load: Load,
    step: Step,
    *,
    progress: bool = False,
    on_out_of_memory: str = "raise",
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Step a full batch until every item has finished, and yield each `(id, state)` as it does.

    An item is released just before it is yielded, so `scheduler.state_dict()` in the loop's body neither
    loses nor repeats one. Items that the scheduler already has in flight start again. An error from
    `load` or `step` keeps its type, and gains a note that names the items.

    Args:
        scheduler: decides which items join the batch.
        load: takes an item's id, and returns its first state, `{field: tensor}`, on the device where it will
            run. Fields are concatenated on axis 0, so one value for the item has shape `[1, ...]`. Indices
            stored in a field stay relative to their own item.
        step: advances all items at once, and returns a bool `[items]` of those that have finished. It may
            change or replace `batch[field]`, or resize one with `batch.replace`, but not add one.
        progress: show a progress bar.
        on_out_of_memory: `"shrink"` lowers the scheduler's budget with a warning, and starts the items that
            were in flight again. An item that fails alone still raises.

    >>> import torch
    >>> def count_down(batch):
    ...     batch["left"] -= 1
    ...     return batch["left"] == 0
    >>> scheduler = InflightScheduler([1, 1, 1], budget=2)
    >>> results = run_inflight(scheduler, lambda item: {"left": torch.tensor([[5, 1, 2][item]])}, count_down)
    >>> [item for item, state in results]
    [1, 2, 0]
    """
    if not isinstance(scheduler, InflightScheduler):
        raise TypeError(f"scheduler must be an InflightScheduler, got {describe(scheduler)}")
    for name, function in (("load", load), ("step", step)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {describe(function)}")
    shrinks = check_choice("on_out_of_memory", on_out_of_memory, ("raise", "shrink")) == "shrink"
    return _with_bar(_run(scheduler, load, step, shrinks), scheduler, check_bool("progress", progress))


def _with_bar(results: Results, scheduler: InflightScheduler, shown: bool) -> Results:
    with progress_bar(shown, scheduler._unfinished() if shown else 0, "item") as advance:
        known = len(scheduler._sizes)
        for result in results:
            advance(1, added=len(scheduler._sizes) - known)
            known = len(scheduler._sizes)
            yield result


def _run(scheduler: InflightScheduler, load: Load, step: Step, shrinks: bool) -> Results:
    while True:
        batch = InflightBatch()
        try:
            yield from _run_batch(scheduler, batch, load, step)
            return
        except Exception as error:
            active = scheduler.active.tolist()
            # A single item is not yet alone if the states of those before it are still held.
            if not (shrinks and is_out_of_memory(error)) or (len(active) <= 1 and batch._ids in ([], active)):
                raise
        del batch
        free_memory()
        if len(active) > 1:
            limits = scheduler._shrink()
            warnings.warn(
                f"out of memory with {len(active)} items in flight; going on with {limits}", stacklevel=3
            )


def _run_batch(scheduler: InflightScheduler, batch: InflightBatch, load: Load, step: Step) -> Results:
    leaving: list[int] = []
    joining = scheduler.active.tolist() + scheduler.admit().tolist()
    while joining or len(batch._ids) > len(leaving):
        known = len(scheduler._sizes)
        if leaving or joining:
            batch._exchange(leaving, {item: _load(batch, load, item) for item in joining})
        with _naming("step", batch._ids):
            while not (leaving := _step(batch, step)) and len(scheduler._sizes) == known:
                pass  # Only an item that leaves, or one that is added, can let another join.
        for place, state in zip(leaving, batch._states(leaving), strict=True):
            scheduler.release(batch._ids[place])
            yield batch._ids[place], state
        joining = scheduler.admit().tolist()


def _load(batch: InflightBatch, load: Load, item: int) -> Mapping[str, Tensor]:
    with _naming("load", [item]):
        return batch._check_newcomer(load(item))


def _step(batch: InflightBatch, step: Step) -> list[int]:
    """The places of the items that finished."""
    answer = step(batch)
    finished = as_flags("step's result", answer)
    if finished.shape != (len(batch._ids),):
        raise ValueError(
            f"step must return one flag for each of {len(batch._ids)} items, got {describe(answer)}"
        )
    places = finished.nonzero().view(-1).tolist()
    if places:
        for field, value in batch.items():
            batch._check_unchanged(field, value)  # In case it was resized in place.
    return places


@contextmanager
def _naming(function: str, ids: list[int]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"in {function} of {name_items(ids)}; unfinished items stay in scheduler.active")
        raise
