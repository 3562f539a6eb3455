"""`trajops demo`, on the public API alone. `_tour.py` is the part to read."""

from trajops.demo._poses import FPS, as_poses, generated_clips
from trajops.demo._report import prepare_folder, report
from trajops.demo._tour import run

__all__ = ["FPS", "as_poses", "generated_clips", "prepare_folder", "report", "run"]
