"""`gpu-all` as one of the benchmarks, whose tables go into the manual. With no GPU, it keeps what it had."""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import command, devices

SECONDS = 1800  # So that a machine with few cores also fills the tables.

if __name__ == "__main__":
    gpu, report = devices.present(), None
    if not gpu.interpreted:
        with tempfile.TemporaryDirectory() as folder:
            jobs, deadline = command.jobs_of(gpu, SECONDS), time.monotonic() + SECONDS
            report = command.run(gpu, jobs, Path(folder), deadline)
    if report is None:
        print("Not measured: no CUDA device was found, or TRITON_INTERPRET is set.", file=sys.stderr)
    else:
        print(report.text())
        sys.exit(1 if report.faults or report.not_reached else 0)
