"""Frame stacks, replay, memory models and returns over rollouts with resets."""

from trajops.rollout.recurrent._cell import unroll_cell
from trajops.rollout.recurrent._unroll import unroll
from trajops.rollout.replay.buffer import ReplayBuffer
from trajops.rollout.replay.sampler import ReplayBatch, ReplaySampler
from trajops.rollout.returns._estimators import gae, vtrace
from trajops.rollout.returns._n_step import n_step_returns
from trajops.rollout.returns.lambdas._returns import lambda_returns
from trajops.rollout.scan._scan import linear_scan
from trajops.rollout.stack._offline import stack_frames
from trajops.rollout.stack._online import FrameStack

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
