"""Soft-DTW, DTW, and what is built on them."""

from trajops.align._loss import SoftDTWLoss
from trajops.align.api import (
    dtw,
    dtw_from_cost,
    soft_alignment,
    soft_dtw,
    soft_dtw_divergence,
    soft_dtw_from_cost,
)
from trajops.align.cluster import barycenter, dtw_kmeans
from trajops.align.cluster import kmeans_with_iterations as kmeans_with_iterations
from trajops.align.nearest import nearest_dtw
from trajops.align.pairwise import pairwise_dtw
from trajops.align.paths import dtw_path, dtw_path_from_cost, monotonic_alignment, warp
from trajops.align.search import dtw_search
from trajops.align.sets import SeriesSet as SeriesSet
from trajops.align.sets import as_set as as_set
from trajops.align.sets import band_in_frames as band_in_frames

__all__ = [
    "SoftDTWLoss",
    "barycenter",
    "dtw",
    "dtw_from_cost",
    "dtw_kmeans",
    "dtw_path",
    "dtw_path_from_cost",
    "dtw_search",
    "monotonic_alignment",
    "nearest_dtw",
    "pairwise_dtw",
    "soft_alignment",
    "soft_dtw",
    "soft_dtw_divergence",
    "soft_dtw_from_cost",
    "warp",
]
