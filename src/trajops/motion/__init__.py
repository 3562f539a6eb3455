"""Motion clips, and where to start in them."""

from trajops.motion.library._library import MotionLibrary
from trajops.motion.poses._relative import relative_poses
from trajops.motion.sampler._sampler import MotionSampler

__all__ = ["MotionLibrary", "MotionSampler", "relative_poses"]
