"""UniLab's three calls a step, on its sampler and on the drop-in replacement."""

import torch
from unilab.tasks.motion_tracking.common import tensor_sampler

from benchmarks.bench_motion import check_step, race_steps, unilab_trainer
from benchmarks.harness import duration, print_machine, print_table
from trajops.interop import unilab


def rows():
    for bins in 100, 10**4, 10**6:
        steps = {}
        for module in tensor_sampler, unilab:
            sampler, step = unilab_trainer(module.MotionSampler, bins)
            check_step(step, sampler.current_frames)
            steps[module] = step
        theirs, ours = race_steps(steps).values()
        yield f"{bins:,}", duration(theirs), duration(ours), f"{theirs / ours:.1f} x"


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine("unilab")
    print_table("One step: 4,096 environments, 1% failing", ["bins", "UniLab", "trajops", "gain"], rows())
