"""Where the boundaries are."""

from trajops.episodes._episodes import Episodes
from trajops.episodes._stats import EpisodeStats

__all__ = ["EpisodeStats", "Episodes"]
