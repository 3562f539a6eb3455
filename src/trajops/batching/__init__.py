"""Batches under size budgets."""

from trajops.batching._batch import InflightBatch
from trajops.batching._collate import collate_packed
from trajops.batching._out_of_memory import find_budget
from trajops.batching._pack import Batches, pack_batches
from trajops.batching._scheduler import InflightScheduler
from trajops.batching._stream import stream_batches
from trajops.batching.loader import BudgetLoader
from trajops.batching.run import run_inflight
from trajops.batching.sampler import BudgetBatchSampler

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
