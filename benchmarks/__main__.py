"""`python -m benchmarks [NAME ...]` runs benchmarks, each in its own process, and keeps their output.

A name is that of `bench_NAME.py`, or `interop.TOOL`, or `interop` for all of those. The default is every
`bench_NAME.py`. `python -m benchmarks publish` then writes the kept tables into the manual.
`python -m benchmarks gpu-all --help` describes the GPU's own command.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.publish import RESULTS, publish

FOLDER = Path(__file__).parent


def chosen(names):
    for name in names or sorted(path.stem.removeprefix("bench_") for path in FOLDER.glob("bench_*.py")):
        if name == "interop":
            yield from sorted(f"interop.{path.stem}" for path in FOLDER.glob("interop/[!_]*.py"))
        else:
            yield name


def run(name):
    """Whether it passed its checks. If not, nothing of it is kept."""
    module = f"benchmarks.{name}" if name.startswith("interop.") else f"benchmarks.bench_{name}"
    tables, headlines = RESULTS / f"{name}.md", RESULTS / f"{name}.jsonl"
    RESULTS.mkdir(parents=True, exist_ok=True)
    tables.unlink(missing_ok=True)
    headlines.write_text("")
    environment = os.environ | {"TRAJOPS_HEADLINES": str(headlines)}
    command, lines = [sys.executable, "-u", "-m", module], []
    with subprocess.Popen(
        command, cwd=FOLDER.parent, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if not process.returncode:
        tables.write_text("".join(lines), "utf-8")
    return not process.returncode


def main(arguments):
    if arguments[:1] == ["gpu-all"]:
        began = time.monotonic()
        from benchmarks.gpu import command

        return command.main(arguments[1:], began)
    if arguments == ["publish"]:
        return publish()
    failed = [name for name in chosen(arguments) if not run(name)]
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
