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
    BudgetLoader,
    InflightBatch,
    InflightScheduler,
    collate_packed,
    find_budget,
    pack_batches,
    run_inflight,
    stream_batches,
)
from trajops.episodes import Episodes, EpisodeStats
from trajops.motion import MotionLibrary, MotionSampler, relative_poses
from trajops.rollout import (
    FrameStack,
    ReplayBatch,
    ReplayBuffer,
    ReplaySampler,
    gae,
    lambda_returns,
    linear_scan,
    n_step_returns,
    stack_frames,
    unroll,
    unroll_cell,
    vtrace,
)

__version__ = "0.2.0"

__all__ = [
    "Batches",
    "BudgetBatchSampler",
    "BudgetLoader",
    "EpisodeStats",
    "Episodes",
    "FrameStack",
    "InflightBatch",
    "InflightScheduler",
    "MotionLibrary",
    "MotionSampler",
    "ReplayBatch",
    "ReplayBuffer",
    "ReplaySampler",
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
    "lambda_returns",
    "linear_scan",
    "monotonic_alignment",
    "n_step_returns",
    "nearest_dtw",
    "pack_batches",
    "pairwise_dtw",
    "relative_poses",
    "run_inflight",
    "set_backend",
    "soft_alignment",
    "soft_dtw",
    "soft_dtw_divergence",
    "soft_dtw_from_cost",
    "stack_frames",
    "stream_batches",
    "unroll",
    "unroll_cell",
    "use_backend",
    "vtrace",
    "warp",
]

# Pickles then name a class as users do, and outlive a move of its file.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
