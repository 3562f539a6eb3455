"""RSL-RL's PPO runner, with its own recurrent model and with `trajops.interop.rsl_rl`'s."""

import torch

from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import headline
from tests_interop.rsl_rl_task import ORIGINAL, OURS, Recall, make_runner


def measure(rnn_type):
    runners = {}
    for name in (ORIGINAL, OURS):
        torch.manual_seed(0)
        options = {"rnn_type": rnn_type, "rnn_hidden_dim": 256, "hidden_dims": [256, 128]}
        runners[name] = make_runner(name, Recall(256, 48, 0.02), steps=24, epochs=5, minibatches=4, **options)
        runners[name].learn(1)
    # By their norm, as Adam turns the rounding of a gradient near zero into a whole step.
    theirs, ours = (torch.nn.utils.parameters_to_vector(r.alg.actor.parameters()) for r in runners.values())
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    times = race({name: lambda r=runner: r.learn(1) for name, runner in runners.items()}, rounds=2)
    gain = headline(f"RSL-RL, {rnn_type.upper()}", "RSL-RL", *times.values())
    return rnn_type.upper(), *map(duration, times.values()), gain


if __name__ == "__main__":
    print_machine("rsl-rl-lib")
    print_table(
        "One iteration: 256 environments, 24 steps, 48 -> 256, 2% dones, 5 epochs of 4 minibatches",
        ["", "RSL-RL", "trajops", "gain"],
        map(measure, ("gru", "lstm")),
    )
