"""sb3-contrib's `RecurrentPPO` on CartPole, with its own policy and with `trajops.interop.sb3`'s.

The original loops over the longest episode of each minibatch, so the gain varies from rollout to rollout.
Both policies therefore train on the same run of rollouts, in turn.
"""

import time

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.harness import duration, print_machine, print_table
from benchmarks.headline import headline
from trajops.interop.sb3 import MlpLstmPolicy

# Environments, minibatch, hidden size and updates. The first three are RecurrentPPO's defaults.
SETTINGS = [(1, 128, 256, 10), (8, 256, 64, 3)]


class Timed(RecurrentPPO):
    def train(self):
        start = time.perf_counter()
        super().train()
        self.training_time = time.perf_counter() - start

    def iterate(self, seed):
        """The seconds in `train`, and in all, of one rollout and its update."""
        self.set_random_seed(seed)
        start = time.perf_counter()
        self.learn(1)
        return self.training_time, time.perf_counter() - start


def measure(envs, batch, hidden, updates):
    models = [
        Timed(
            policy,
            make_vec_env("CartPole-v1", envs),
            batch_size=batch,
            seed=0,
            policy_kwargs={"lstm_hidden_size": hidden},
        )
        for policy in ("MlpLstmPolicy", MlpLstmPolicy)
    ]
    for model in models:
        model.iterate(0)
    torch.testing.assert_close(*(model.policy.state_dict() for model in models), rtol=0, atol=1e-5)

    times = np.array([[model.iterate(seed) for model in models] for seed in range(1, updates + 1)])
    headline(f"RecurrentPPO, {envs} environments", "sb3-contrib", *times[..., 1].mean(0))
    for work, (theirs, ours) in zip(("train()", "rollout and train()"), times.T, strict=True):
        gains = theirs / ours
        gain = f"{theirs.sum() / ours.sum():.1f}x ({gains.min():.1f} to {gains.max():.1f})"
        yield f"{envs}, {batch}, {hidden}", work, duration(theirs.mean()), duration(ours.mean()), gain


if __name__ == "__main__":
    print_machine("sb3-contrib")
    print_table(
        "RecurrentPPO on CartPole: the mean of the first updates (128 steps, 10 epochs), and their range",
        ["environments, minibatch, hidden", "work", "sb3-contrib", "trajops", "gain"],
        (row for setting in SETTINGS for row in measure(*setting)),
    )
