import math
import os
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

pytest.importorskip("numba")
from tests.runtime import kernels
from trajops._runtime.threads import ALONE, run_interruptibly, threads_for


def workers_used(count=2000, failing=-1):
    visits, workers = np.zeros(count), np.full(count, -1)
    kernels.visit(threads_for(math.inf), visits, workers, failing)
    assert (visits == 1).all()
    return set(workers.tolist())


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_count_follows_torch(threads, count):
    threads(count)
    # A busy machine may keep a thread from one launch, but not from all.
    assert set().union(*(workers_used() for _ in range(20))) == set(range(count))
    assert torch.get_num_threads() == count


def test_small_work_stays_on_one_thread(threads):
    threads(2)
    assert threads_for(5) == ALONE
    assert workers_used(0) == set()


def test_a_failing_task_raises_in_the_caller(threads):
    threads(2)
    with pytest.raises(RuntimeError, match="_visit"):
        workers_used(failing=1500)


def test_several_python_threads_launch_at_once(threads):
    threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert all(used <= {0, 1} for used in pool.map(workers_used, [200] * 40))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_each_stage_sees_the_whole_stage_before_it(threads, count):
    threads(count)
    cells = np.zeros((3000, 4))
    kernels.count_stages(threads_for(math.inf), cells)
    assert (cells == np.arange(3000)[:, None]).all()


@pytest.mark.unix
def test_ctrl_c_cancels_the_tasks_that_have_not_begun(threads, ctrl_c):
    def interrupt():
        while not visits.any():
            time.sleep(0.001)
        ctrl_c()

    threads(2)
    workers_used()
    visits, workers = np.zeros(2_000_000), np.full(2_000_000, -1)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        run_interruptibly(lambda threads: kernels.visit(threads, visits, workers, -1), threads_for(math.inf))
    assert visits.any()
    assert not visits.all()


@pytest.mark.slow
@pytest.mark.unix
@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_forked_child_does_not_wait_for_the_threads_of_its_parent(imported):
    script = f"""
import os, signal, torch
{"import trajops" if imported == "before" else ""}
torch.set_num_threads(2)
x, dones = torch.ones(64, 8192).exp(), torch.zeros(64, 8192, dtype=torch.bool)
if not os.fork():
    signal.alarm(200)
    import trajops
    episodes = trajops.Episodes.from_dones(dones, time_dim=0)
    advantages, _ = trajops.gae(x, x, episodes, last_value=0.0, gamma=1.0, lam=1.0)
    os._exit(int(abs(advantages[0, 0] - 63 * x[0, 0]) > 1e-3 or torch.get_num_threads() != 2))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.unix
@pytest.mark.parametrize("moment", ['"numba" in sys.modules', "compiling.is_set()"])
def test_a_fork_while_another_thread_imports_or_compiles_a_kernel(moment, tmp_path):
    script = f"""
import os, signal, sys, threading, time, torch, trajops
compiling = threading.Event()
def trace(frame, *_):
    if frame.f_code.co_name == "compile_extra":
        compiling.set()
        sys.settrace(None)
def push():
    return trajops.FrameStack(2).push(torch.ones(3, 1)).sum()
threading.settrace(trace)
threading.Thread(target=push).start()
while not {moment}:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(100)
    os._exit(int(push() != 6))
assert os.wait()[1] == 0
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    )


@pytest.mark.unix
def test_forked_dataloader_workers(threads):
    threads(2)
    workers_used()
    loader = torch.utils.data.DataLoader(
        [100] * 4, None, num_workers=2, collate_fn=workers_used, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == [{0}] * 4


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 stalls on denormals")
def test_denormals_are_flushed_only_until_restored():
    values = np.full(2, np.finfo(np.float32).tiny, np.float32)
    kernels.halve_flushed(values)
    assert values[0] == 0 < values[1]
