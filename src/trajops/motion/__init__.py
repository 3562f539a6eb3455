"""Motion clips, and where to start in them."""

from trajops.motion.library.api import MotionLibrary
from trajops.motion.poses.api import relative_poses
from trajops.motion.sampler.api import MotionSampler

__all__ = ["MotionLibrary", "MotionSampler", "relative_poses"]
