"""Time and memory at ten times the work, and memory over 100,000 calls. It fails if either runs away."""

import ctypes
import re
from pathlib import Path

import torch

import trajops
from benchmarks.harness import duration, print_machine, print_table, race
from tests.whole import calls

CALLS = 100_000


def rollout(steps, rows):
    return trajops.Episodes.from_dones(torch.rand(steps, rows) < 0.02, time_dim=0)


def stacking(size):
    x, episodes = torch.randn(24 * size, 4096, 48), rollout(24 * size, 4096)
    return lambda: trajops.stack_frames(x, episodes, 4)


def recurrence(size):
    rnn, x, episodes = torch.nn.LSTM(64, 128), torch.randn(128 * size, 64, 64), rollout(128 * size, 64)
    return lambda: trajops.unroll(rnn, x, episodes)[0].sum().backward()


def returns(size):
    x, episodes = torch.randn(2048 * size, 4096), rollout(2048 * size, 4096)
    return lambda: trajops.gae(x, x, episodes, last_value=x[0])


def alignment(size):
    x, y = (torch.randn(4, int(1000 * size**0.5), 8, requires_grad=True) for _ in "xy")
    return lambda: trajops.soft_dtw(x, y).sum().backward()


def banded_alignment(size):
    x, y = (torch.randn(4, 20_000 * size, 8, requires_grad=True) for _ in "xy")
    return lambda: trajops.soft_dtw(x, y, band=20).sum().backward()


def all_pairs(size):
    x = torch.randn(int(200 * size**0.5), 128, 2)
    return lambda: trajops.pairwise_dtw(x)


def sampling(size):
    sampler, failed = trajops.MotionSampler([500] * 1000 * size, 4096 * size), torch.rand(4096 * size) < 0.01
    return lambda: [sampler.step(failed).any() for _ in range(24)]


def lookup(size):
    library = trajops.MotionLibrary([{"pose": torch.randn(200, 400)} for _ in range(20)], fps=30)
    clip, seconds = torch.randint(20, (4096 * size,)), 6 * torch.rand(4096 * size)
    return lambda: library.at(clip, seconds)


def packing(size):
    sizes = torch.randint(1, 512, (500_000 * size,))
    return lambda: trajops.pack_batches(sizes, 512)


def serving(size):
    sizes = torch.randint(1, 100, (20_000 * size,))

    def run():
        scheduler = trajops.InflightScheduler(sizes, 4096)
        while not scheduler.done:
            scheduler.release(scheduler.admit())

    return run


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(run):
    """The peak memory of a first call at this size, and a warm call's time."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    run()
    return max(megabytes("VmHWM") - before, 0), race({"run": run}, seconds=0.3)["run"]


def growth_rows():
    for work in (
        stacking,
        recurrence,
        returns,
        alignment,
        banded_alignment,
        all_pairs,
        sampling,
        lookup,
        packing,
        serving,
    ):
        work(1)()
        (memory, time), (more_memory, more_time) = measure(work(1)), measure(work(10))
        # Leaving the caches may cost a few times; a square would cost ten.
        assert more_time < 40 * time, work
        yield (
            work.__name__.replace("_", " "),
            duration(time),
            f"{more_time / time:.1f} x",
            f"{memory:.0f}",
            f"{more_memory:.0f}",
        )


def repeated_calls():
    table = calls.build()
    for name in ("stack_frames", "unroll", "gae", "soft_dtw"):
        function, arguments = table[name]
        if name in calls.DIFFERENTIABLE:
            arguments = arguments | {"x": arguments["x"].clone().requires_grad_()}
            yield name, lambda f=function, a=arguments: f(**a)[0].sum().backward()
        else:
            yield name, lambda f=function, a=arguments: f(**a)
    stack, sampler, flags = trajops.FrameStack(4), trajops.MotionSampler([90, 70], 64), torch.rand(64) < 0.1
    yield "FrameStack.push", lambda: stack.push(torch.ones(64, 8), flags)
    yield "MotionSampler.step", lambda: sampler.step(flags)
    library = trajops.MotionLibrary([{"pose": torch.randn(20, 4)}], fps=30)
    yield "MotionLibrary.at", lambda: library.at([0], [0.1])
    scheduler = trajops.InflightScheduler([3] * 2 * CALLS, 4)
    yield "InflightScheduler", lambda: scheduler.release(scheduler.admit())


def leak_rows():
    for name, call in repeated_calls():
        for _ in range(2000):
            call()
        before = megabytes("VmRSS")
        for _ in range(CALLS):
            call()
        gained = megabytes("VmRSS") - before
        assert gained < 3, (name, gained)  # 30 bytes a call.
        yield f"`{name}`", f"{gained:.1f}"


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine()
    # First, as after the large work the allocator would spend a while touching the memory that it freed.
    print_table(f"Memory gained over {CALLS:,} calls", ["call", "MB"], leak_rows())
    header = ["work", "time", "at ten times", "MB", "MB at ten times"]
    print_table("Ten times the work", header, growth_rows())
