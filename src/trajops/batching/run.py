"""Drives a batch whose items join and leave as a scheduler says."""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from torch import Tensor

from trajops._runtime.checks import TensorLike, as_tensor, check_bool, check_choice, check_int, describe
from trajops._runtime.progress import progress_bar
from trajops.batching.batch import Cut, InflightBatch
from trajops.batching.out_of_memory import MemoryTest, free_memory, memory_test
from trajops.batching.scheduler import InflightScheduler
from trajops.batching.sizes import name_items
from trajops.batching.state import Underway, read_run, write_run

Results = Generator[tuple[int, dict[str, Tensor]], None, None]


def run_inflight(
    scheduler: InflightScheduler,
    load: Callable[[int], Mapping[str, TensorLike]],
    step: Callable[[InflightBatch], TensorLike],
    *,
    progress: bool = False,
    on_out_of_memory: str = "raise",
    max_steps: int | None = None,
    on_failure: Callable[[int, Exception], object] | None = None,
    is_out_of_memory: MemoryTest | None = None,
) -> "InflightRun":
    """Step a full batch until every item has finished, and yield each `(id, state)` as it does.

    The iterator has `state_dict()`, which holds the scheduler's state and the work in flight. Take it in the
    loop's body or at the start of `step`. A new run that calls `load_state_dict(state)` before its first item
    repeats no step. With a store, it also takes a list of all ranks' states.

    Items that the scheduler has in flight, and that no such state holds, start again from `load`.

    To shrink, it lowers the budgets for good, to three quarters of the load that failed. Steps then run
    twice, so call `add` in the loop's body and not in `step`. If an item fails alone, go on with a new
    scheduler that loads this one's state, as the budget is by then small.

    Args:
        scheduler: decides which items join the batch.
        load: takes an item's id, and returns its first state: a dict of tensors, on the device where it will
            run, or of arrays and numbers. Fields are concatenated on axis 0, and a number is one row. Indices
            stored in a field stay relative to their own item.
        step: advances all items at once, and returns a bool `[items]` of those that have finished. It may
            change or replace `batch[field]`, or resize one with `batch.replace`, but not add one. Fields are
            detached between steps.
        progress: show a progress bar.
        on_out_of_memory: `"shrink"` lowers the scheduler's budget with a warning, and starts the items that
            were in flight again. An item that runs out of memory alone has failed.
        max_steps: an item that has not finished after so many steps fails, with a `TimeoutError`.
        on_failure: called once with the id and the error of each item that fails, which is then released and
            not yielded. When `step` raises, it is run on halves of the batch to find that item, so the batch
            is copied before each step. An error that no item causes alone is raised. Without `on_failure`,
            every error is raised, with a note that names the items.
        is_out_of_memory: a test of your own for an error, beside ours.

    >>> def count_down(batch):
    ...     batch["left"] -= 1
    ...     return batch["left"] == 0
    >>> scheduler = InflightScheduler([1, 1, 1], budget=2)
    >>> results = run_inflight(scheduler, lambda item: {"left": [5, 1, 2][item]}, count_down)
    >>> [item for item, state in results]
    [1, 2, 0]
    """
    if not isinstance(scheduler, InflightScheduler):
        raise TypeError(f"scheduler must be an InflightScheduler, got {describe(scheduler)}")
    for name, function in ("load", load), ("step", step), ("on_failure", on_failure or load):
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {describe(function)}")
    driver = _Driver(
        scheduler,
        load,
        step,
        shrinks=check_choice("on_out_of_memory", on_out_of_memory, ("raise", "shrink")) == "shrink",
        max_steps=None if max_steps is None else check_int("max_steps", max_steps, minimum=1),
        on_failure=on_failure,
        is_out_of_memory=memory_test(is_out_of_memory),
    )
    return InflightRun(driver, check_bool("progress", progress))


class InflightRun(Iterator[tuple[int, dict[str, Tensor]]]):
    """What `run_inflight` returns."""

    def __init__(self, driver: "_Driver", progress: bool) -> None:
        self._driver, self._results = driver, driver.run(progress)

    def __next__(self) -> tuple[int, dict[str, Tensor]]:
        return next(self._results)

    def close(self) -> None:
        self._results.close()

    def state_dict(self) -> dict[str, Any]:
        """The scheduler's state, and copies of the items in flight, also of those that wait to be yielded."""
        return write_run(self._driver.scheduler.state_dict(), self._driver.underway())

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Continue from a run's state, or from a list of all ranks' states. Call it before the first item."""
        driver = self._driver
        if driver.has_begun:
            raise RuntimeError("load_state_dict must come before the run's first item: make a new run")
        schedulers, underway = read_run(state)
        # Every rank may be given the list, so then no rank keeps an item for itself.
        driver.scheduler._load(schedulers, [] if isinstance(schedulers, list) else list(underway))
        driver.saved = underway


@dataclass
class _Driver:
    scheduler: InflightScheduler
    load: Callable[[int], Mapping[str, TensorLike]]
    step: Callable[[InflightBatch], TensorLike]
    shrinks: bool
    max_steps: int | None
    on_failure: Callable[[int, Exception], object] | None
    is_out_of_memory: MemoryTest

    has_begun: bool = False
    saved: dict[int, Underway] = field(default_factory=dict)  # From a state, until they join the batch.
    # Released items stay in the batch until the next exchange.
    batch: InflightBatch = field(default_factory=InflightBatch)
    steps: int = 0
    # For each item in flight: `steps` before its first.
    began_at: dict[int, int] = field(default_factory=dict)
    finished: list[int] = field(default_factory=list)  # Items that wait to be yielded.
    advance_bar: Callable[..., None] = field(init=False)

    def underway(self) -> dict[int, Underway]:
        ids, finished = self.batch._ids, set(self.finished)
        places = [place for place, item in enumerate(ids) if item in self.began_at]
        waiting = {item: saved for item, saved in self.saved.items() if not self.scheduler._is_finished(item)}
        pieces = self.batch._cut(places).pieces.items() if places else ()
        for index, item in enumerate(ids[place] for place in places):
            fields = {name: parts[2 * index + 1] for name, parts in pieces}
            waiting[item] = Underway(fields, self.steps - self.began_at[item], item in finished)
        return waiting

    def run(self, progress: bool) -> Results:
        self.has_begun, scheduler = True, self.scheduler
        with progress_bar(progress, scheduler._unfinished() if progress else 0, "item") as self.advance_bar:
            while True:
                try:
                    yield from self._run_batch()
                    return
                except Exception as error:
                    if not (self.shrinks and self.is_out_of_memory(error)) or self._is_alone():
                        raise
                self._drop_batch()
                free_memory()
                if (count := len(scheduler.active)) > 1:
                    limits = scheduler._shrink()
                    warnings.warn(
                        f"out of memory with {count} items in flight; going on with {limits}", stacklevel=3
                    )

    def _is_alone(self) -> bool:
        """A single item is not yet alone if the states of those before it are still held."""
        active = self.scheduler.active.tolist()
        return len(active) <= 1 and self.batch._ids in ([], active)

    def _drop_batch(self) -> None:
        """Its items stay in flight, and will start again from `load`."""
        self.batch, self.began_at, self.finished = InflightBatch(), {}, []

    def _run_batch(self) -> Results:
        scheduler, cut = self.scheduler, self.batch._cut([])
        joining, known = scheduler.active.tolist() + scheduler._admit(), len(scheduler._sizes)
        while self._exchange(cut, joining):
            failures = {} if self.finished else self._step_until_a_change()
            if known != len(scheduler._sizes):
                self.advance_bar(0, added=len(scheduler._sizes) - known)
            known, ids = len(scheduler._sizes), self.batch._ids
            for item, error in failures.items():
                self._report(item, error)
            places = _places(ids, [*self.finished, *failures])
            cut = self.batch._cut(places)
            for index, place in enumerate(places):
                if ids[place] not in failures:
                    state = cut.state(index)
                    self._release(ids[place])
                    yield ids[place], state
            self.finished, joining = [], scheduler._admit()

    def _exchange(self, cut: Cut, joining: list[int]) -> bool:
        """Swap the items that were cut out for those `joining`. Returns whether any are in flight."""
        newcomers: dict[int, Mapping[str, Tensor]] = {}
        while joining:
            failed = [item for item in joining if not self._load(item, newcomers)]
            joining = self.scheduler._admit() if failed else []
        try:
            self.batch._exchange(cut, newcomers)
        except BaseException:
            self.began_at = {}  # Some fields have been exchanged, so no state may hold them.
            raise
        for item in newcomers:
            saved = self.saved.pop(item, None)
            self.began_at[item] = self.steps - (saved.steps if saved else 0)
            if saved and saved.is_finished:
                self.finished.append(item)
        return bool(self.batch._ids)

    def _load(self, item: int, newcomers: dict[int, Mapping[str, Tensor]]) -> bool:
        try:
            try:
                state = self.saved[item].fields if item in self.saved else self.load(item)
            except Exception as error:
                if self.on_failure is None or (self.is_out_of_memory(error) and not self._is_alone()):
                    raise
                failure = error
            else:
                newcomers[item] = self.batch._check_newcomer(state)
                return True
        except Exception as error:
            error.add_note(_note("load", [item]))
            raise
        self._report(item, failure)
        return False

    def _step_until_a_change(self) -> dict[int, Exception]:
        """Only an item that leaves, or one that is added, can let another join. Returns the failed items."""
        known, failures = len(self.scheduler._sizes), dict[int, Exception]()
        deadline = min(self.began_at.values()) + self.max_steps if self.max_steps else None
        while not (self.finished or failures) and len(self.scheduler._sizes) == known:
            if self.max_steps and deadline is not None and self.steps >= deadline:
                late = [item for item, began in self.began_at.items() if self.steps - began >= self.max_steps]
                return {
                    item: TimeoutError(f"item {item} has not finished after max_steps = {self.max_steps}")
                    for item in late
                }
            backup = self.batch._select(range(len(self.batch._ids))) if self.on_failure else None
            try:
                failures = self._step(backup)
            except BaseException as error:
                if isinstance(error, Exception):
                    error.add_note(_note("step", self.batch._ids))
                # The step may have changed some fields and not others.
                self.batch, self.began_at = (self.batch, {}) if backup is None else (backup, self.began_at)
                raise
        return failures

    def _step(self, backup: InflightBatch | None) -> dict[int, Exception]:
        failures: dict[int, Exception] = {}
        try:
            answer = self.step(self.batch)
        except Exception as error:
            if backup is None or (self.shrinks and self.is_out_of_memory(error) and not self._is_alone()):
                raise
            self.batch, stepped = backup, list[tuple[InflightBatch, list[int]]]()
            self._isolate(range(len(backup._ids)), error, stepped, failures)
            self.batch = backup._joined([part for part, _ in stepped])
            self.finished = [item for _, finished in stepped for item in finished]
        else:
            self.finished = _finished_in(self.batch, answer)
        self.steps += 1
        return failures

    def _isolate(
        self,
        places: range,
        error: Exception,
        stepped: list[tuple[InflightBatch, list[int]]],
        failures: dict[int, Exception],
    ) -> None:
        """The items at `places` raised `error` together. Step each half, and split any that raises."""
        if len(places) == 1:
            failures[self.batch._ids[places[0]]] = error
            return
        before = len(failures)
        for half in places[: len(places) // 2], places[len(places) // 2 :]:
            part = self.batch._select(half)
            try:
                answer = self.step(part)
            except Exception as own:
                self._isolate(half, own, stepped, failures)
            else:
                stepped.append((part, _finished_in(part, answer)))
        if len(failures) == before:
            raise error

    def _report(self, item: int, error: Exception) -> None:
        if self.on_failure is None:
            raise error
        self._release(item)
        self.on_failure(item, error)

    def _release(self, item: int) -> None:
        self.scheduler._release(item)
        self.began_at.pop(item, None)
        self.advance_bar(1)


def _finished_in(batch: InflightBatch, answer: TensorLike) -> list[int]:
    """The ids that a step's `answer` flags. It detaches the fields, so no graph outlives its step."""
    given = as_tensor("step's result", answer)
    if given.shape != (len(batch._ids),):
        raise ValueError(
            f"step must return one flag for each of {len(batch._ids)} items, got {describe(answer)}"
        )
    flags = given.tolist()
    if given.is_floating_point() and not set(flags) <= {0, 1}:
        raise ValueError(
            f"step must return flags of the items that have finished, got other numbers: {describe(answer)}"
        )
    batch._detach()
    if not any(flags):
        return []
    for name, value in batch._fields.items():
        batch._check_unchanged(name, value)  # In case it was resized in place.
    return list(compress(batch._ids, flags))


def _places(ids: list[int], items: list[int]) -> list[int]:
    return list(compress(range(len(ids)), map(set(items).__contains__, ids)))


def _note(function: str, ids: list[int]) -> str:
    return f"in {function} of {name_items(ids)}; unfinished items stay in scheduler.active"
