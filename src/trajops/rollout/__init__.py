"""Frame stacks, replay, memory models and returns over rollouts with resets."""

from trajops.rollout.recurrent.api import unroll
from trajops.rollout.recurrent.cell import unroll_cell
from trajops.rollout.replay.buffer import ReplayBuffer
from trajops.rollout.replay.sampler import ReplayBatch, ReplaySampler
from trajops.rollout.returns.api import gae, lambda_returns, n_step_returns, vtrace
from trajops.rollout.scan.api import linear_scan
from trajops.rollout.stack.api import FrameStack, stack_frames

__all__ = [
    "FrameStack",
    "ReplayBatch",
    "ReplayBuffer",
    "ReplaySampler",
    "gae",
    "lambda_returns",
    "linear_scan",
    "n_step_returns",
    "stack_frames",
    "unroll",
    "unroll_cell",
    "vtrace",
]
