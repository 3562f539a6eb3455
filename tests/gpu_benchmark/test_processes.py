"""No job can stop the others, outlast the deadline, or disturb a timing."""

import os
import signal
import time

import pytest

from benchmarks.gpu import processes
from benchmarks.gpu.processes import ALONE, Job

pytestmark = pytest.mark.unix  # The jobs are forks.


def run(folder, jobs, seconds=600, busy=2, resident=3):
    with open(folder / "log", "a", buffering=1) as log:
        deadline = time.monotonic() + seconds
        return list(processes.run(jobs, log, deadline=deadline, busy=busy, resident=resident))


def ends(records):
    return {name: record for name, record in records if "end" in record}


def works():
    yield ALONE
    yield {"pid": os.getpid()}


def hangs():
    yield {"pid": os.getpid()}
    yield "a kernel"
    signal.pause()


def test_a_crash_a_hang_and_an_error_each_fail_one_job(tmp_path):
    def crashes():
        yield ALONE
        yield "a bad address"
        os.kill(os.getpid(), signal.SIGKILL)

    def raises():
        yield "a capture"
        try:
            raise ValueError("the cause")
        finally:
            raise RuntimeError("the symptom")

    jobs = [
        Job("crash", crashes, 60),
        Job("hang", hangs, 2),
        Job("error", raises, 60),
        Job("good", works, 60),
    ]
    records = run(tmp_path, jobs)
    faults = {name: (record["during"], record["fault"]) for name, record in records if "fault" in record}
    assert faults == {
        "crash": ("a bad address", "its process died"),
        "hang": ("a kernel", "no end after 2 s"),
        "error": ("a capture", "ValueError: the cause; then RuntimeError: the symptom"),
    }
    assert ends(records)["good"]["end"] == "done"
    assert "in hangs" in (tmp_path / "log").read_text()
    for pid in (record["pid"] for _, record in records if "pid" in record):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_the_deadline_leaves_a_turn_for_those_that_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "TURN", 2)
    jobs = [
        Job("ready", works, 600),
        Job("slow", hangs, 600),
        Job("late", hangs, 600),
        Job("last", hangs, 600),
    ]
    found = ends(run(tmp_path, jobs, seconds=4, busy=1))
    assert {name: record["end"] for name, record in found.items()} == {
        "ready": "done",
        **dict.fromkeys(["slow", "late", "last"], "not reached"),
    }


def test_nothing_else_runs_during_a_turn(tmp_path):
    def span(kind):
        began = time.monotonic()
        time.sleep(0.03)
        return {kind: (began, time.monotonic())}

    def job():
        yield span("shared")
        yield ALONE
        yield span("alone")

    records = [record for _, record in run(tmp_path, [Job(str(index), job, 60) for index in range(7)])]
    shared, alone = ([record[kind] for record in records if kind in record] for kind in ("shared", "alone"))
    assert len(shared) == len(alone) == 7
    for turn in alone:
        assert [other for other in shared + alone if other[0] < turn[1] and turn[0] < other[1]] == [turn]
