"""What each op is asked. A case returns all the tensors that must agree."""

from trajops.check._cases import align, batching, motion, rollout

CASES = rollout.CASES | align.CASES | motion.CASES | batching.CASES
