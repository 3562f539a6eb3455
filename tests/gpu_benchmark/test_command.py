"""`python -m benchmarks gpu-all` as a user runs it, in Triton's interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from benchmarks import publish
from benchmarks.gpu import command, devices
from benchmarks.gpu.report import NOT_A_GPU

ROOT = Path(__file__).parents[2]
# Only the packages that the command may need, and no CUDA before a fork, which would then have none.
BARE = """
import os, runpy, sys
sys.modules.update(dict.fromkeys(["chardet", "matplotlib", "scipy", "unilab", "hypothesis", "PIL"]))
import torch
parent = os.getpid()
def guarded(function):
    return lambda: os._exit(77) if os.getpid() == parent else function()
for name in "is_available", "device_count", "_lazy_init":
    setattr(torch.cuda, name, guarded(getattr(torch.cuda, name)))
runpy.run_module("benchmarks", run_name="__main__")
"""
# At tiny sizes these repeat another job.
REPEATED = [
    *("n4096", "n100", "long", "bins1e6", "default", "b8", "b64", "b1024", "b4096"),
    "t2048.compiled",
]


def benchmarks(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": "src", "TRITON_INTERPRET": "1"} | variables
    arguments = [sys.executable, "-c", BARE, *map(str, arguments)]
    return subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True)


def manual():
    return [path.read_text() for path in publish.pages()]


@pytest.mark.slow
def test_a_rehearsal_runs_every_op_prints_no_time_and_leaves_the_manual_alone(tmp_path):
    checks = [f"check.{name}" for name in command.check.CASES if name not in ("gae", "Episodes")]
    before = manual()
    done = benchmarks(
        "gpu-all", "--out", tmp_path, "--jobs", 1, "--seconds", 3000, "--skip", *REPEATED, *checks
    )
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "log.txt").read_text()
    assert done.stdout == (tmp_path / "report.md").read_text()
    assert done.stdout.startswith(NOT_A_GPU)
    assert not re.search(r"\d (s|ms|µs|x|MB)\b|%", done.stdout)
    assert re.search(r"A kernel passed: gae \S+\n- Passed with no kernel: Episodes", done.stdout)
    assert manual() == before

    records = [json.loads(line) for line in (tmp_path / "records.jsonl").read_text().splitlines()]
    assert {key for record in records for key, value in record.items() if type(value) is float} == {"error"}
    replayed = {record["job"] for record in records if record.get("replayed")}
    for cases in command.FAMILIES.values():
        for case in cases:
            if not command.matches(case.name, REPEATED):
                assert f"| `{case.name}` | agrees |" in done.stdout
                assert (case.name in replayed) != case.on_host

    with pytest.raises(SystemExit, match="holds no measurement"):
        command.main(["--publish", str(tmp_path)], began=0)


@pytest.mark.slow
def test_with_no_gpu_the_released_command_passes_and_publishes_nothing():
    before = manual()
    done = benchmarks("gpu", TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (0, "")
    assert "Not measured" in done.stderr
    assert manual() == before


def test_the_checks_come_first_then_the_targets_and_last_the_compiler():
    names = [job.name for job in command.jobs_of(devices.Cuda(), command.SECONDS)]
    assert len(set(names)) == len(names)
    order = "check.gae", "soft_dtw.n512", "unroll.lstm.b16.tf32", "gae.t24", "soft_dtw.n512.compiled"
    assert tuple(sorted(order, key=names.index)) == order


def test_a_run_is_published_into_the_gpu_page_alone(tmp_path, monkeypatch):
    page = "<!-- benchmarks: gpu -->\nold\n<!-- end -->\n<!-- benchmarks: unroll -->\nkept\n<!-- end -->\n"
    (tmp_path / "README.md").write_text(page)
    (tmp_path / "report.md").write_text("measured\n")
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    assert command.main(["--publish", str(tmp_path)], began=0) == 0
    assert (tmp_path / "README.md").read_text() == page.replace("old", "\nmeasured\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gea"], "no job is named 'gea'"),
        (["gae", "--skip", "gae"], "leaves no job"),
        (["--out", __file__], "--out must be a folder"),
        (["--jobs", "0"], "must be positive"),
        (["--seconds", "nan"], "must be positive"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command.main(["--out", str(tmp_path / "out"), *arguments], began=0)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
