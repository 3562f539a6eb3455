"""Where the boundaries are."""

from trajops.episodes.episodes import Episodes
from trajops.episodes.stats import EpisodeStats

__all__ = ["EpisodeStats", "Episodes"]
