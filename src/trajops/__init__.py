"""Fast, exact PyTorch ops on batches of trajectories of unequal length."""

from trajops._runtime.backend import set_backend, use_backend
from trajops.align import (
    SoftDTWLoss,
    barycenter,
    dtw,
    dtw_from_cost,
    dtw_kmeans,
    dtw_path,
    dtw_path_from_cost,
    dtw_search,
    monotonic_alignment,
    nearest_dtw,
    pairwise_dtw,
    soft_alignment,
    soft_dtw,
    soft_dtw_divergence,
    soft_dtw_from_cost,
    warp,
)
from trajops.batching import (
    Batches,
    BudgetBatchSampler,
    InflightBatch,
    InflightScheduler,
    collate_packed,
    find_budget,
    pack_batches,
    run_inflight,
    stream_batches,
)
from trajops.episodes import Episodes
from trajops.motion import MotionLibrary, MotionSampler
from trajops.rollout import FrameStack, gae, stack_frames, unroll, vtrace

__version__ = "0.1.0"

__all__ = [
    "Batches",
    "BudgetBatchSampler",
    "Episodes",
    "FrameStack",
    "InflightBatch",
    "InflightScheduler",
    "MotionLibrary",
    "MotionSampler",
    "SoftDTWLoss",
    "barycenter",
    "collate_packed",
    "dtw",
    "dtw_from_cost",
    "dtw_kmeans",
    "dtw_path",
    "dtw_path_from_cost",
    "dtw_search",
    "find_budget",
    "gae",
    "monotonic_alignment",
    "nearest_dtw",
    "pack_batches",
    "pairwise_dtw",
    "run_inflight",
    "set_backend",
    "soft_alignment",
    "soft_dtw",
    "soft_dtw_divergence",
    "soft_dtw_from_cost",
    "stack_frames",
    "stream_batches",
    "unroll",
    "use_backend",
    "vtrace",
    "warp",
]
