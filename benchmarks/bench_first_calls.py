"""The time of `import trajops`, and of each op's first call with an empty and a warm compile cache."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.harness import duration, print_machine, print_table

FIRST_CALL = """
import sys, time, torch
from tests.whole import calls
function, arguments = calls.build()[sys.argv[1]]
if sys.argv[1] in calls.DIFFERENTIABLE:
    arguments["x"].requires_grad_()
start = time.perf_counter()
result = function(**arguments)[0]
if result.requires_grad:
    result.sum().backward()
print(time.perf_counter() - start)
"""
IMPORT = "import time, torch; start = time.perf_counter(); import trajops; print(time.perf_counter() - start)"
README = r"""
import re, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
exec(re.search("```python(.*?)```", open("README.md", encoding="utf-8").read(), re.DOTALL)[1])
print(time.perf_counter() - middle, middle - start)
"""
NAMES = (
    "stack_frames",
    "FrameStack",
    "unroll",
    "gae",
    "soft_dtw",
    "soft_alignment",
    "pairwise_dtw",
    "MotionSampler",
    "MotionLibrary",
    "pack_batches",
    "InflightScheduler",
)


def start(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def seconds(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return float(output)


def rows():
    with tempfile.TemporaryDirectory() as bytecode:
        runs = [
            seconds(start(IMPORT, PYTHONPYCACHEPREFIX=bytecode, PYTHONDONTWRITEBYTECODE="")) for _ in range(2)
        ]
        kept = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": "", "NUMBA_CACHE_DIR": bytecode}
        cold, *warm = (start(README, **kept).communicate()[0].split() for _ in range(4))
    example, torch = np.array(warm, float).min(0)
    yield "`import torch`", "", duration(torch)
    yield "`import trajops`, after torch", "", duration(runs[1])
    yield "the README's example, after torch", duration(float(cold[0])), duration(example)
    for name in NAMES:
        with tempfile.TemporaryDirectory() as cache:
            # Two processes fill the cache at once, as the ranks of a job do.
            racers = [start(FIRST_CALL, name, NUMBA_CACHE_DIR=cache) for _ in range(2)]
            cold = max(map(seconds, racers))
            yield (
                f"`{name}`",
                duration(cold),
                duration(seconds(start(FIRST_CALL, name, NUMBA_CACHE_DIR=cache))),
            )


if __name__ == "__main__":
    print_machine()
    print_table("A process's first call, with its backward pass", ["", "empty cache", "warm cache"], rows())
