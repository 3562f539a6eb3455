"""What the ways of batching are asked."""

from itertools import islice

import torch
from torch import Tensor

import trajops
from trajops.check._inputs import Case, Inputs


def _sizes(given: Inputs) -> Tensor:
    return 1 + given.integers(60, 300, 2).cpu()


def _pack_batches(given: Inputs) -> list[Tensor]:
    sizes = _sizes(given)
    return [
        *trajops.pack_batches(sizes[:, 0], 200),
        *trajops.pack_batches(sizes, [200, 250]),
        *trajops.pack_batches(sizes, [200, 250], padded=True),
    ]


def _batch_sampler(given: Inputs) -> list[Tensor]:
    sampler = trajops.BudgetBatchSampler(_sizes(given), [200, 250], rank=1, world_size=2)
    return [torch.tensor(batch) for batch in sampler]


def _stream_batches(given: Inputs) -> list[Tensor]:
    sizes = _sizes(given).tolist()
    batches = trajops.stream_batches(range(len(sizes)), sizes.__getitem__, [200, 250], buffer=50)
    return [torch.tensor(batch) for batch in batches]


def _collate_packed(given: Inputs) -> list[Tensor]:
    return list(trajops.collate_packed([given.floats(length, 3) for length in (4, 0, 1, 9)])[:3])


def _loader(given: Inputs) -> list[Tensor]:
    """The rest of an epoch, on another number of ranks."""
    sizes = _sizes(given)
    first, second = (
        trajops.BudgetLoader(range(len(sizes)), sizes, [200, 250], rank=1, world_size=ranks)
        for ranks in (2, 3)
    )
    seen = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    return [*seen, *second]


def _run_inflight(given: Inputs) -> list[Tensor]:
    sizes = _sizes(given)[:40]

    def load(item: int) -> dict[str, Tensor]:
        return {"x": given.floats(int(sizes[item, 0]), 3), "left": 1 + given.integers(5, 1)}

    def step(batch: trajops.InflightBatch) -> Tensor:
        batch["x"], batch["left"] = batch["x"] / 2, batch["left"] - 1
        return batch["left"] == 0

    finished = trajops.run_inflight(trajops.InflightScheduler(sizes, [200, 250]), load, step)
    return [state["x"] for _, state in finished]


CASES: dict[str, Case] = {
    "pack_batches": _pack_batches,
    "BudgetLoader": _loader,
    "BudgetBatchSampler": _batch_sampler,
    "stream_batches": _stream_batches,
    "collate_packed": _collate_packed,
    "run_inflight": _run_inflight,
}
