"""Runs each job in a process of its own, as a bad address ends CUDA for a process and a kernel can hang.

Jobs compile and check side by side. One that yields `ALONE` sleeps until all others sleep too, and then
they take turns. The processes are forks, which saves importing torch again: the caller must not touch CUDA.
"""

import faulthandler
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

ALONE = None
_END = True
TURN = 3  # The seconds that are kept free for each sleeping job.


class Job(NamedTuple):
    name: str
    messages: Callable  # A generator function: see `measure`.
    limit: float  # In seconds, before it sleeps. Its turn gets a quarter of that.


def summary(error):
    lines = [line for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {' '.join(lines[:2])[:240]}"
    # The error that ends a broken capture says nothing of what broke it.
    earlier = None if error.__suppress_context__ else error.__context__
    return f"{summary(earlier)}; then {text}" if earlier else text


class _Process:
    def __init__(self, job, log, deadline):
        self.job, self.deadline, self.doing, self.asleep = job, deadline, "starting", False
        self.allow(job.limit)
        self.pipe, theirs = multiprocessing.Pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.pipe.close()
                signal.signal(signal.SIGALRM, signal.SIG_DFL)  # So that it ends even if its parent is killed.
                signal.alarm(math.ceil(deadline - time.monotonic()) + 10)
                _serve(job, theirs, log)
            finally:
                os._exit(0)
        theirs.close()

    def allow(self, seconds):
        self.began, self.limit = time.monotonic(), seconds

    def wake(self):
        self.asleep = False
        self.allow(self.job.limit / 4)
        with suppress(OSError):  # If it has died, the next read says so.
            self.pipe.send(None)

    def end(self):
        """Returns the exit code. A process that is stuck in the driver is left behind."""
        for number in signal.SIGTERM, signal.SIGKILL:
            os.kill(self.pid, number)
            patience = min(time.monotonic() + 2, self.deadline)
            while time.monotonic() < patience:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                if pid:
                    return os.waitstatus_to_exitcode(status)
                time.sleep(0.01)
        return None


def _serve(job, pipe, log):
    for stream in 1, 2:
        os.dup2(log.fileno(), stream)
    sys.stdout = sys.stderr = log
    faulthandler.enable(log)
    faulthandler.register(signal.SIGTERM, log, chain=True)  # The log shows where a job hung.
    try:
        for message in job.messages():
            pipe.send(message)
            if message is ALONE:
                pipe.recv()
    except Exception as error:
        print(f"{job.name}:", traceback.format_exc(), file=log)
        pipe.send({"fault": summary(error)})
    faulthandler.unregister(signal.SIGTERM)
    pipe.send(_END)


def run(jobs, log, *, deadline, busy, resident):
    """Yields `(name, record)`. A job's last record has an `end`: "done", "failed" or "not reached".

    At most `busy` jobs work at once, and `resident` hold memory. `deadline` is a `time.monotonic()`.
    """
    queue, live = deque(jobs), []
    try:
        while (queue or live) and time.monotonic() < deadline:
            awake = [process for process in live if not process.asleep]
            cutoff = deadline - TURN * (len(live) - len(awake))
            if queue and len(awake) < busy and len(live) < resident and time.monotonic() < cutoff:
                live.append(_Process(queue.popleft(), log, deadline))
            elif awake:
                yield from _listen(awake, live, cutoff)
            else:
                for process in list(live):
                    if time.monotonic() < deadline:
                        process.wake()
                        while process in live:
                            yield from _listen([process], live, deadline)
    finally:
        for process in live:  # All at once, so that the wait for each does not add up.
            os.kill(process.pid, signal.SIGKILL)
    for job in (*(process.job for process in live), *queue):
        yield job.name, {"end": "not reached"}


def _listen(awake, live, cutoff):
    """Takes one round of messages, and ends the processes that are done, dead or out of time."""
    soonest = min(cutoff, *(process.began + process.limit for process in awake))
    ready = wait([process.pipe for process in awake], max(soonest - time.monotonic(), 0))
    for process in awake:
        name, now, last = process.job.name, time.monotonic(), None
        if process.pipe in ready:
            try:
                message = process.pipe.recv()
            except (EOFError, OSError):
                last = {"end": "failed", "fault": "its process died"}
            else:
                if message is _END:
                    last = {"end": "done"}
                elif message is ALONE:
                    process.asleep = True
                    yield name, {"seconds_to_prepare": round(now - process.began, 1)}
                elif isinstance(message, str):
                    process.doing = message
                else:
                    yield name, message | ({"during": process.doing} if "fault" in message else {})
        elif now >= process.began + process.limit:
            last = {"end": "failed", "fault": f"no end after {process.limit:.0f} s"}
        elif now >= cutoff:
            last = {"end": "not reached"}
        if last:
            live.remove(process)
            code = process.end()
            process.pipe.close()
            where = {} if last["end"] == "done" else {"during": process.doing, "exit_code": code}
            yield name, last | where | {"seconds": round(now - process.began, 1)}
