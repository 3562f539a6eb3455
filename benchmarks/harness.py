"""Timing and reporting, shared by the benchmarks."""

import platform
import statistics
import subprocess
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch
from llvmlite.binding import get_host_cpu_name

import trajops
from benchmarks.publish import table_lines

_NETWORK = [torch.full(shape, 0.01, requires_grad=True) for shape in ((512, 256), (256, 512), (512, 256))]


@torch.enable_grad()
def other_work():
    """A small network's training step. It takes over the cores' own caches, as a user's model would."""
    x, first, second = _NETWORK
    torch.autograd.grad(((x @ first).tanh() @ second).square().mean(), (first, second))


def race(contenders, *, seconds=1.0, rounds=3, calls=1):
    """The median seconds a call of each of `{name: function}`, with `other_work` before every call.

    The contenders take turns, so that a slow spell of the machine falls on all of them. Each runs for about
    `seconds` in all, and at least once a round. A sample is the mean of so many `calls`.
    """
    samples = {name: [] for name in contenders}
    for function in contenders.values():
        function()
    for _ in range(rounds):
        for name, function in contenders.items():
            end = time.perf_counter() + seconds / rounds
            while time.perf_counter() < end:
                samples[name].append(statistics.fmean(_one_call(function) for _ in range(calls)))
    return {name: statistics.median(times) for name, times in samples.items()}


def _one_call(function):
    other_work()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_megabytes(setup, work):
    """How far the statement `work` raises a fresh process's resident memory after `setup` (Linux only)."""
    script = f"""
import ctypes, re
from pathlib import Path
{setup}
def _kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
ctypes.CDLL(None).malloc_trim(0)
Path("/proc/self/clear_refs").write_text("5")
_before = _kilobytes("VmRSS")
{work}
print(_kilobytes("VmHWM") - _before)
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True)
    return int(output.stdout.split()[-1]) * 1024 / 1e6


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * scale:  # Or three digits would round to 1e+03.
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} µs"


def print_table(title, header, rows):
    print(f"\n## {title}\n")
    for line in table_lines(header, rows):
        print(line, flush=True)


def _version(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return "of unknown version" if find_spec(package) else "absent"


def machine(*peers):
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    model += f" ({get_host_cpu_name()})"  # A virtual machine may not name its generation.
    versions = ", ".join(f"{name} {_version(name)}" for name in ("torch", "numba", *peers))
    python = f"Python {platform.python_version()}, trajops {trajops.__version__}"
    return f"{model}, {torch.get_num_threads()} threads; {python}, {versions}"


def print_machine(*peers):
    print(machine(*peers))
