"""A drop-in for nvalchemi-toolkit's `SizeAwareSampler`, whose refills do not scan the dataset.

What differs:

- Systems are served roughly in order, or in a random one, so `bin_width` affects only iteration.
- `request_replacements_budget` chooses among the oldest waiting systems. `request_replacement` scans the rest
  once if none of those fits. Mixing the two serves no system twice, and a load that fails loses none.
- The limit from GPU memory is part of `max_atoms`, so it also holds for refills.
- Without `by_group`, the first batch also has the field `fmax`, set to infinity.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from trajops import InflightScheduler
from trajops._runtime.checks import (
    TensorLike,
    as_integers,
    check_bool,
    check_choice,
    check_float,
    check_int,
    describe,
)
from trajops._runtime.memory import as_array
from trajops._runtime.optional import require

__all__ = ["SizeAwareSampler"]

# The toolkit's estimate of what a GPU holds.
_BYTES_PER_ATOM = 300
_SHARE_FOR_MODEL = 0.2
_LEVELS = {
    "node": "node",
    "atom": "node",
    "atoms": "node",
    "edge": "edge",
    "edges": "edge",
    "system": "system",
}


class SizeAwareSampler(Sampler[int]):
    """Hands each system of a dataset, once, to a dynamics stage that batches in flight.

    Args:
        dataset: `dataset[i]` is `(AtomicData, anything)`, and `dataset.get_metadata(i)` is `(atoms, edges)`.
        max_atoms, max_edges, max_batch_size: a batch's budgets; `None` is no limit.
        bin_width: iteration goes by bins of this many atoms, smallest first.
        shuffle: serve the systems in a random order, seeded from Python's `random`.
        max_gpu_memory_fraction: on a GPU, lowers `max_atoms` to what this share of its memory holds.
        by_group: each item is a `Batch` of one group, such as the images of a path. Its metadata counts them
            all, and `max_batch_size` counts groups.
        field_defaults: `{field: (level, value)}` for items that lack the field. The level is `"node"`,
            `"edge"` or `"system"`, and the value a number or a function `(rows, device) -> tensor`.
    """

    def __init__(
        self,
        dataset: Any,
        max_atoms: int | None = None,
        max_edges: int | None = None,
        max_batch_size: int | None = None,
        bin_width: int = 1,
        shuffle: bool = False,
        max_gpu_memory_fraction: float = 0.8,
        *,
        by_group: bool = False,
        field_defaults: Mapping[str, tuple[str, Any]] | None = None,
    ) -> None:
        if max_atoms is None and max_batch_size is None:
            raise ValueError("max_atoms or max_batch_size must be given, got None for both")
        for method in ("__len__", "__getitem__", "get_metadata"):
            if not hasattr(dataset, method):
                raise TypeError(f"dataset must have {method}, got {describe(dataset)}")
        fraction = check_float("max_gpu_memory_fraction", max_gpu_memory_fraction, positive=True, maximum=1)
        caps = (_optional("max_atoms", max_atoms, 1), _atoms_that_fit_the_gpu(fraction))
        self.max_atoms = min((cap for cap in caps if cap is not None), default=None)
        self.max_edges = _optional("max_edges", max_edges, 0)
        self.max_batch_size = _optional("max_batch_size", max_batch_size, 1)
        self._bin_width = check_int("bin_width", bin_width, minimum=1)
        self.by_group = check_bool("by_group", by_group)
        self.field_defaults = dict(field_defaults or {})  # The toolkit's NEB adds to it.

        self._dataset, self._sizes = dataset, _read_sizes(dataset)
        self._totals = self._sizes.sum(0).tolist()
        budget = self._room(self.max_atoms, self.max_edges)
        for item in np.flatnonzero((self._sizes > budget).any(1))[:1]:
            raise RuntimeError(
                f"sample {item} has {self._sizes[item, 0]} atoms and {self._sizes[item, 1]} edges, "
                f"exceeding max_atoms={self.max_atoms} or max_edges={self.max_edges}"
            )
        self._seed = random.getrandbits(63) if shuffle else None
        self._scheduler = InflightScheduler(
            self._sizes, np.maximum(budget, 1), shuffle=bool(shuffle), seed=self._seed or 0
        )
        self._waiting = np.ones(len(self._sizes), bool)
        self._served = self._systems_served = 0

    def build_initial_batch(self) -> Any:
        """A full `Batch`, with `status` 0 and, unless `by_group`, `fmax` infinite."""
        _batch_type()  # Without the toolkit, fail before any system is used up.
        systems = self.request_replacements_budget(self.max_atoms, self.max_edges, self.max_batch_size)
        if not systems:
            raise RuntimeError("Cannot build initial batch: no samples are left")
        batch = self.assemble_samples(systems, systems[0].device)
        batch["status"] = torch.zeros(batch.num_graphs, 1, dtype=torch.int64, device=batch.device)
        if not self.by_group:  # Later groups would lack it, and could not be joined to these.
            batch["fmax"] = batch.positions.new_full((batch.num_graphs, 1), torch.inf)
        return batch

    def assemble_samples(self, samples: list[Any], device: torch.device | str) -> Any:
        """One `Batch` of the systems, or the groups, that this sampler served."""
        join = _batch_type().concatenate if self.by_group else _batch_type().from_data_list
        return join(samples, device=device)

    def request_replacement(self, num_atoms: int, num_edges: int) -> Any:
        """A system with at most these atoms and edges, or `None` if none is left."""
        return self.request_replacements(
            [check_int("num_atoms", num_atoms)], [check_int("num_edges", num_edges)]
        )[0]

    def request_replacements(self, node_counts: TensorLike, edge_counts: TensorLike) -> list[Any]:
        """`request_replacement` for each of several slots."""
        atoms, edges = as_integers("node_counts", node_counts), as_integers("edge_counts", edge_counts)
        if atoms.ndim != 1 or atoms.shape != edges.shape:
            raise ValueError(
                f"node_counts and edge_counts must both be [slots], "
                f"got {describe(atoms)} and {describe(edges)}"
            )
        slots = [
            self._choose(self._room(*slot), 1, everywhere=True)
            for slot in zip(atoms.tolist(), edges.tolist(), strict=True)
        ]
        systems = iter(self._serve([item for slot in slots for item in slot]))
        return [next(systems) if slot else None for slot in slots]

    def request_replacements_budget(
        self, atom_budget: int | None = None, edge_budget: int | None = None, max_count: int | None = None
    ) -> list[Any]:
        """Systems that together fill these budgets; there may be none."""
        room = self._room(_optional("atom_budget", atom_budget), _optional("edge_budget", edge_budget))
        count = len(self) if max_count is None else check_int("max_count", max_count)
        return self._serve(self._choose(room, count, everywhere=False))

    @property
    def exhausted(self) -> bool:
        return len(self) == 0

    def __len__(self) -> int:
        return len(self._sizes) - self._served

    def __iter__(self) -> Iterator[int]:
        """The indices not served yet. Iterating serves none."""
        ids = np.flatnonzero(self._waiting)
        if self._seed is not None:
            ids = np.random.default_rng(self._seed).permutation(ids)
        return iter(ids[np.argsort(self._sizes[ids, 0] // self._bin_width, kind="stable")].tolist())

    def _room(self, atoms: int | None, edges: int | None) -> list[int]:
        return [
            total if cap is None else min(cap, total)
            for cap, total in zip((atoms, edges), self._totals, strict=True)
        ]

    def _choose(self, room: list[int], count: int, everywhere: bool) -> list[int]:
        """Take up to `count` ids. `everywhere` also looks beyond the head of the queue."""
        chosen: list[int] = []
        while len(chosen) < count and min(room) >= 0:
            ids = self._scheduler.admit(room, count - len(chosen)).tolist()
            self._scheduler.release(ids)  # The stage, not the scheduler, knows what is in flight.
            if not ids and (everywhere or self._scheduler.done):
                fits = self._waiting & (self._sizes[:, 0] <= room[0]) & (self._sizes[:, 1] <= room[1])
                ids = np.flatnonzero(fits)[:1].tolist()
            if not ids:
                break
            for item in filter(self._waiting.item, ids):
                self._waiting[item] = False
                room = [free - size for free, size in zip(room, self._sizes[item].tolist(), strict=True)]
                chosen.append(item)
        return chosen

    def _serve(self, ids: list[int]) -> list[Any]:
        try:
            systems, number = [self._dataset[item][0] for item in ids], self._systems_served
            for item, system in zip(ids, systems, strict=True):
                number += self._label(system, item, number)
        except BaseException:
            self._waiting[ids] = True  # They are found again once the queue has run out.
            raise
        self._served, self._systems_served = self._served + len(ids), number
        return systems

    def _label(self, data: Any, item: int, first_system: int) -> int:
        """Add the defaults and the ids to a loaded item, and return how many systems it holds."""
        if self.by_group:
            _check_one_group(data, item)
        for field, (level, default) in self.field_defaults.items():
            if getattr(data, field, None) is None:
                level = _LEVELS[check_choice(f"the level of field_defaults[{field!r}]", level, _LEVELS)]
                _add_default(data, field, level, default, self.by_group)
        if not self.by_group:
            data.add_system_property("system_id", torch.tensor([[first_system]], device=data.device))
            return 1
        numbers = torch.arange(first_system, first_system + data.num_graphs, device=data.device)[:, None]
        for field, values in (("system_id", numbers), ("group_id", torch.full_like(numbers, item))):
            data.add_key(field, list(values.split(1)), level="system", overwrite=True)
        return data.num_graphs


def _batch_type() -> Any:
    return require("nvalchemi.data", "nvalchemi-toolkit", "trajops.interop.nvalchemi").Batch


def _check_one_group(data: Any, item: int) -> None:
    if not isinstance(data, _batch_type()):
        raise TypeError(f"with by_group, sample {item} must be a Batch, got a {type(data).__name__}")
    if "group_idx" not in data or data.group_layout.num_groups != 1:
        raise ValueError(f"with by_group, sample {item} must hold exactly one group")


def _add_default(data: Any, field: str, level: str, default: Any, is_group: bool) -> None:
    """`data` is one system, or a `Batch` of a group's."""
    if level == "system":
        rows = [1] * (data.num_graphs if is_group else 1)
    else:
        rows = getattr(data, f"num_{level}s_list") if is_group else [getattr(data, f"num_{level}s")]
    if callable(default):
        values = default(sum(rows), data.device)
    else:
        # A group's schema may declare the field's dtype, by its name in torch.
        declared = data.get_level_schema().dtypes.get(field) if is_group else None
        shape = (sum(rows), 1) if level == "system" else (sum(rows),)
        values = torch.full(shape, default, dtype=getattr(torch, declared or "", None), device=data.device)
    if is_group:
        data.add_key(field, list(values.split(rows)), level=level)
    else:
        getattr(data, f"add_{level}_property")(field, values)


def _optional(name: str, value: int | None, minimum: int | None = None) -> int | None:
    return None if value is None else check_int(name, value, minimum=minimum)


def _read_sizes(dataset: Any) -> np.ndarray:
    rows = [dataset.get_metadata(item) for item in range(len(dataset))]
    sizes = as_array(as_integers("dataset.get_metadata(i)", rows)) if rows else np.empty((0, 2), np.int64)
    if sizes.shape != (len(rows), 2):
        raise ValueError(f"dataset.get_metadata(i) must be (atoms, edges), got {describe(rows[0])}")
    return sizes


def _atoms_that_fit_the_gpu(fraction: float) -> int | None:
    if not torch.cuda.is_available():
        return None
    memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return max(1, (int(memory * fraction) - int(memory * _SHARE_FOR_MODEL)) // _BYTES_PER_ATOM)
