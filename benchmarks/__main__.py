"""`python -m benchmarks [NAME ...]` runs benchmarks, each in its own process, and updates the manual.

A name is that of `bench_NAME.py`, or `interop.TOOL`, or `interop` for all of those. The default is every
`bench_NAME.py`. `python -m benchmarks gpu-all --help` describes the GPU's own command.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.publish import publish_headlines, publish_tables

FOLDER = Path(__file__).parent


def chosen(names):
    for name in names or sorted(path.stem.removeprefix("bench_") for path in FOLDER.glob("bench_*.py")):
        if name == "interop":
            yield from sorted(f"interop.{path.stem}" for path in FOLDER.glob("interop/[!_]*.py"))
        else:
            yield name


def run(name):
    """Whether it passed its checks. If not, the manual keeps what it had."""
    module = f"benchmarks.{name}" if name.startswith("interop.") else f"benchmarks.bench_{name}"
    with tempfile.TemporaryDirectory() as folder:
        headlines = Path(folder, "headlines")
        environment = os.environ | {"TRAJOPS_HEADLINES": str(headlines)}
        command, lines = [sys.executable, "-u", "-m", module], []
        with subprocess.Popen(
            command, cwd=FOLDER.parent, env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line)
        if process.returncode:
            return False
        if lines:  # One that cannot run on this machine prints nothing.
            publish_tables(name, "".join(lines))
        if headlines.exists():
            publish_headlines(name, [json.loads(line) for line in headlines.read_text().splitlines()])
    return True


def main(arguments):
    if arguments[:1] == ["gpu-all"]:
        began = time.monotonic()
        from benchmarks.gpu import command

        return command.main(arguments[1:], began)
    failed = [name for name in chosen(arguments) if not run(name)]
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
