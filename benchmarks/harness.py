"""Timing and reporting, shared by the benchmarks."""

import json
import os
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


def race(contenders, *, seconds=1.0, rounds=3):
    """The median seconds a call of each of `{name: function}`, warm.

    The contenders take turns, so that a slow spell of the machine falls on all of them. Each runs
    for about `seconds` in all, and at least once a round.
    """
    samples = {name: [] for name in contenders}
    for function in contenders.values():
        function()
    for _ in range(rounds):
        for name, function in contenders.items():
            end = time.perf_counter() + seconds / rounds
            while (start := time.perf_counter()) < end:
                function()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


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
    """A Markdown table, printed row by row as `rows` yields them."""
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def headline(work, peer, ratio):
    """Put a ratio on the chart that `python -m benchmarks` draws, and return it as text for a table."""
    if path := os.environ.get("TRAJOPS_HEADLINES"):
        with open(path, "a") as file:
            print(json.dumps({"work": work, "peer": peer, "ratio": float(f"{ratio:.3g}")}), file=file)
    return f"{ratio:.1f} x"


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
