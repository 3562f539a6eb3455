"""What the examples learn, and how long they take. The G1's clips need `TRAJOPS_DATA`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.harness import print_machine, print_table

EXAMPLES, SEEDS = Path(__file__).parents[1] / "examples", (0, 1, 2)


def track(arguments):
    """The report's clips, and the seconds of the whole command."""
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        command = [sys.executable, EXAMPLES / "track_biped.py", *arguments, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(out, "track.json").read_text())["clips"], time.perf_counter() - began


def biped_rows():
    settings = [("three generated", "adaptive", [])]
    if data := os.environ.get("TRAJOPS_DATA"):
        clips = [Path(data, "motion", "g1"), "--source-fps", "30"]
        settings += [("five of the G1", starts, clips) for starts in ("adaptive", "uniform")]
    track(["--steps", "1"])  # Compiles the kernels.
    with ThreadPoolExecutor(2) as pool:  # Each run takes one core.
        runs = [
            pool.map(track, [[*clips, "--starts", starts, "--seed", str(seed)] for seed in SEEDS])
            for _, starts, clips in settings
        ]
        for (name, starts, _), results in zip(settings, runs, strict=True):
            reports, seconds = zip(*results, strict=True)

            def by_seed(key, form, reports=reports):
                return ", ".join(format(fmean(clip[key] for clip in clips), form) for clips in reports)

            falls = (by_seed(key, ".0%") for key in ("before", "after"))
            distances = by_seed("dtw_before", ".1f"), by_seed("dtw_after", ".3f")
            yield name, starts, *falls, *distances, f"{fmean(seconds):.0f} s"


if __name__ == "__main__":
    print_machine("mujoco")
    header = ["clips", "starts", "no fall, before", "after", "DTW, before", "after", "a run"]
    print_table("The biped, with seeds 0, 1 and 2", header, biped_rows())
