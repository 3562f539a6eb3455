"""The saved state of an in-flight scheduler, and of a run with the work in flight."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.checks import check_int, describe
from trajops._runtime.memory import as_array
from trajops._runtime.state import check_state, seal_state

_KIND, _VERSION = "InflightScheduler", 1
_RUN_KIND, _RUN_VERSION = "run_inflight", 1


class Progress(NamedTuple):
    finished: np.ndarray  # bool [N]
    upcoming: np.ndarray  # The ids at the head of the queue, oldest first.
    ages: np.ndarray  # Theirs, as the window counts them.
    ranks: int  # How many states the whole job has.


def write_progress(progress: Progress, built_for: Mapping[str, Any]) -> dict[str, Any]:
    return seal_state(
        _KIND,
        _VERSION,
        built_for,
        finished=torch.from_numpy(np.packbits(progress.finished)),
        upcoming=torch.from_numpy(progress.upcoming),
        ages=torch.from_numpy(progress.ages),
        ranks=progress.ranks,
    )


def read_progress(state: object, built_for: Mapping[str, Any], count: int) -> Progress:
    """The progress in one state, or in a list of the states of all ranks."""
    if not isinstance(state, list | tuple):
        return _read_one(state, built_for, count)
    finished, none = np.zeros(count, bool), np.empty(0, np.int64)
    ranks = 1
    for part in state:
        progress = _read_one(part, built_for, count)
        finished |= progress.finished
        ranks = max(ranks, progress.ranks)
    return Progress(finished, none, none, ranks)


def _read_one(state: object, built_for: Mapping[str, Any], count: int) -> Progress:
    state = check_state(state, _KIND, _VERSION, built_for, Progress._fields)
    finished = read_bits(state, "finished", count)
    upcoming = _array(state, "upcoming", torch.int64, None)
    ages = _array(state, "ages", torch.int64, len(upcoming))
    known = ((upcoming >= 0) & (upcoming < count)).all()
    if not known or finished[upcoming].any() or len(np.unique(upcoming)) < len(upcoming):
        raise ValueError("state['upcoming'] must hold distinct ids of unfinished items")
    if (np.diff(ages, append=0) >= 0).any() or ages.min(initial=1) < 1 or ages.max(initial=0) > 2**61:
        raise ValueError("state['ages'] must be positive and fall")
    return Progress(finished, upcoming, ages, check_int("state['ranks']", state["ranks"], minimum=1))


class Underway(NamedTuple):
    """An item in flight."""

    fields: Mapping[str, Tensor]
    steps: int
    is_finished: bool


def write_run(scheduler: Mapping[str, Any], underway: Mapping[int, Underway]) -> dict[str, Any]:
    items = list(underway.values())
    columns = {
        field: [item.fields[field].detach() for item in items] for field in (items[0].fields if items else ())
    }
    return seal_state(
        _RUN_KIND,
        _RUN_VERSION,
        {},
        scheduler=scheduler,
        ids=list(underway),
        steps=[item.steps for item in items],
        finished=[item.is_finished for item in items],
        fields={field: torch.cat(column) for field, column in columns.items()},
        rows={field: [len(part) for part in column] for field, column in columns.items()},
    )


def read_run(state: object) -> tuple[Any, dict[int, Underway]]:
    """The scheduler's state, or a list of them if `state` is a list, and the items in flight."""
    if isinstance(state, list | tuple):
        parts = [read_run(part) for part in state]
        # An old state may hold an item that another has taken further.
        newest_last = sorted(
            (entry for _, underway in parts for entry in underway.items()), key=lambda entry: entry[1].steps
        )
        return [scheduler for scheduler, _ in parts], dict(newest_last)
    names = "scheduler", "ids", "steps", "finished", "fields", "rows"
    state = check_state(state, _RUN_KIND, _RUN_VERSION, {}, names)
    try:
        columns = {
            field: value.detach().clone().split(state["rows"][field])
            for field, value in state["fields"].items()
        }
        entries = zip(state["ids"], state["steps"], state["finished"], *columns.values(), strict=True)
        return state["scheduler"], {
            check_int("an id", item, minimum=0): Underway(
                dict(zip(columns, values, strict=True)), int(steps), bool(finished)
            )
            for item, steps, finished, *values in entries
        }
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"state must hold the same items in each of its fields: {error}") from None


def read_bits(state: Mapping[str, Any], field: str, count: int) -> np.ndarray:
    """`count` flags, which the state holds as `np.packbits` gave them."""
    return np.unpackbits(_array(state, field, torch.uint8, -(-count // 8)), count=count).view(bool)


def _array(state: Mapping[str, Any], field: str, dtype: torch.dtype, length: int | None) -> np.ndarray:
    value = state[field]
    if (
        not isinstance(value, Tensor)
        or value.dtype != dtype
        or value.ndim != 1
        or length not in (None, len(value))
    ):
        shape = f"[{'n' if length is None else length}]"
        raise ValueError(f"state[{field!r}] must be {dtype} of shape {shape}, got {describe(value)}")
    return as_array(value)
