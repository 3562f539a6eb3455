"""Batches under size budgets."""

from trajops.batching.batch import InflightBatch
from trajops.batching.collate import collate_packed
from trajops.batching.loader import BudgetLoader
from trajops.batching.out_of_memory import find_budget
from trajops.batching.pack import Batches, pack_batches
from trajops.batching.run import run_inflight
from trajops.batching.sampler import BudgetBatchSampler
from trajops.batching.scheduler import InflightScheduler
from trajops.batching.stream import stream_batches

__all__ = [
    "Batches",
    "BudgetBatchSampler",
    "BudgetLoader",
    "InflightBatch",
    "InflightScheduler",
    "collate_packed",
    "find_budget",
    "pack_batches",
    "run_inflight",
    "stream_batches",
]
