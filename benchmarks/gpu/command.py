"""Checks, captures and times every op on a GPU, within a deadline.

Each job has a process of its own, so a crash or a hang costs one row. An op whose kernel falls back to the
portable path fails, and gets no time.

It needs only torch, Triton, Numba, NumPy and tqdm, and trajops on the path. It exits with 1 if anything
failed, or else with 3 if the deadline cut it short. TRITON_INTERPRET=1 rehearses it at tiny sizes, untimed.
"""

import argparse
import gc
import json
import os
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.gpu import align, devices, measure, motion, processes, recurrent, rollouts
from benchmarks.gpu.processes import Job
from benchmarks.gpu.report import NOT_A_GPU, Report
from benchmarks.harness import machine
from benchmarks.publish import publish_gpu
from trajops import check

FAMILIES = {
    "Alignment": align.CASES,
    "Rollouts": rollouts.CASES,
    "Motion": motion.CASES,
    "`unroll`, with gradients": recurrent.CASES,
}
SECONDS = 450
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
BYTES_A_JOB = 3e9  # Of the GPU's memory.


def jobs_of(gpu, seconds):
    """The most telling first: the checks, the cases with targets, the others, and torch.compile."""
    cases = sorted((case for cases in FAMILIES.values() for case in cases), key=lambda case: not case.targets)
    timed = partial(partial, measure.timed_case, gpu)
    jobs = {f"check.{name}": partial(measure.checked_op, name) for name in check.CASES}
    jobs |= {case.name: timed(case, compiled=False) for case in cases}
    jobs |= {f"{case.name}.compiled": timed(case, compiled=True) for case in cases if case.compiled}
    # Enough for a cold compile, and no more, as a job that hangs holds up all timing until then.
    return [Job(name, messages, limit=0.4 * max(seconds, SECONDS)) for name, messages in jobs.items()]


def matches(name, words):
    return any(f".{word}." in f".{name}." for word in words)


def _parser():
    parser = argparse.ArgumentParser("python -m benchmarks gpu-all", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="parts of jobs' names, such as check or gru.b16"
    )
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, metavar="DIR", help="for report.md, records.jsonl and log.txt")
    action.add_argument(
        "--publish", type=Path, metavar="DIR", help="put an earlier run's report in the manual"
    )
    action.add_argument("--list", action="store_true", help="print the jobs' names")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="such as check, or compiled")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the deadline (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=CORES, help="that compile at once (default: %(default)s)")
    return parser


def main(arguments, began):
    """`began` is the `time.monotonic()` before torch was imported."""
    parser, gpu = _parser(), devices.present()
    options = parser.parse_intermixed_args(arguments)
    if options.publish:
        return _publish(options.publish / "report.md")
    if options.jobs < 1 or not 0 < options.seconds < 1e6:
        parser.error("--jobs and --seconds must be positive")
    jobs = jobs_of(gpu, options.seconds)
    for word in options.names + options.skip:
        if not any(matches(job.name, [word]) for job in jobs):
            parser.error(f"no job is named {word!r}: see --list")
    jobs = [job for job in jobs if not options.names or matches(job.name, options.names)]
    jobs = [job for job in jobs if not matches(job.name, options.skip)]
    if options.list:
        print(*(job.name for job in jobs), sep="\n")
        return 0
    if not jobs:
        parser.error("--skip leaves no job")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    report = run(gpu, jobs, options.out, began + options.seconds, options.jobs)
    if report is None:
        sys.exit("No CUDA device was found. TRITON_INTERPRET=1 rehearses the run without one.")
    print(report.text(), end="")
    return 1 if report.faults else 3 if report.not_reached else 0


def run(gpu, jobs, out, deadline, cores=CORES):
    """The report, or None if there is no GPU. The files in `out` are up to date after every record."""
    # The cores are shared out by process, and no compiler may run on behind a timing.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    card, memory = _describe(gpu, deadline)
    if card is None:
        return None
    for module in "triton", "torch._dynamo":  # Once, where each job would take seconds. Neither starts CUDA.
        import_module(module)
    gc.freeze()  # Or each job's collections would copy all that it inherits.
    names = {job.name.removesuffix(".compiled") for job in jobs}
    families = {family: [case for case in cases if case.name in names] for family, cases in FAMILIES.items()}
    report = Report(f"{card} and {machine('triton')}", gpu.interpreted, families)
    resident = max(int(min(2 * cores - 1, memory / BYTES_A_JOB)), 1)
    (out / "report.md").write_text(report.text())
    (out / "log.txt").write_text("")
    with (
        open(out / "log.txt", "a", buffering=1) as log,
        open(out / "records.jsonl", "w", buffering=1) as records,
    ):
        for name, record in processes.run(jobs, log, deadline=deadline, busy=cores, resident=resident):
            if gpu.interpreted:
                record = {key: value for key, value in record.items() if not key.startswith("seconds")}
            print(json.dumps({"job": name} | record), file=records)
            report.add(name, record)
            (out / "report.md").write_text(report.text())
            if "fault" in record or record.get("end") == "done":
                left = deadline - time.monotonic()
                print(f"{left:4.0f} s left:", name, record.get("fault", "ended"), file=sys.stderr)
    return report


def _describe(gpu, deadline):
    """In a process of its own, as a fork cannot use CUDA once its parent has."""
    job = Job("device", lambda: [{"device": gpu.describe()}], 60)
    first, *_ = (
        record for _, record in processes.run([job], sys.stderr, deadline=deadline, busy=1, resident=1)
    )
    if "device" not in first:
        sys.exit(f"The GPU did not answer: {first.get('fault', 'the deadline has passed')}")
    return first["device"]


def _publish(path):
    if not path.is_file():
        sys.exit(f"--publish needs the --out of a run, but there is no {path}")
    if NOT_A_GPU in (text := path.read_text()):
        sys.exit(f"{path} is from the interpreter, and holds no measurement")
    publish_gpu(text)
    return 0
