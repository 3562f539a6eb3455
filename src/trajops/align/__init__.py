"""Soft-DTW, DTW, and what is built on them."""

from trajops.align._barycenter import barycenter
from trajops.align._functions import (
    dtw,
    dtw_from_cost,
    soft_alignment,
    soft_dtw,
    soft_dtw_divergence,
    soft_dtw_from_cost,
)
from trajops.align._kmeans import dtw_kmeans
from trajops.align._kmeans import kmeans_with_iterations as kmeans_with_iterations
from trajops.align._loss import SoftDTWLoss
from trajops.align._monotonic import monotonic_alignment
from trajops.align._nearest import nearest_dtw
from trajops.align._pairwise import pairwise_dtw
from trajops.align._paths import dtw_path, dtw_path_from_cost, warp
from trajops.align._search import dtw_search
from trajops.align._sets import SeriesSet as SeriesSet
from trajops.align._sets import as_set as as_set
from trajops.align._sets import band_in_frames as band_in_frames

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
