import math
import multiprocessing
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

pytest.importorskip("numba")
from tests.runtime import kernels
from trajops._runtime.threads import ALONE, team_for


def workers_used(count=2000, failing=-1):
    visits, workers = np.zeros(count), np.full(count, -1)
    kernels.visit(team_for(math.inf), visits, workers, failing)
    assert (visits == 1).all()
    return set(workers.tolist())


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_team_follows_torch(threads, count):
    threads(count)
    # A busy machine may keep a thread from one launch, but not from all.
    assert set().union(*(workers_used() for _ in range(20))) == set(range(count))
    assert torch.get_num_threads() == count


def test_small_work_stays_on_one_thread(threads):
    threads(2)
    assert team_for(5) == ALONE
    assert workers_used(0) == set()


def test_a_failing_task_raises_in_the_caller(threads):
    threads(2)
    with pytest.raises(RuntimeError, match="_visit"):
        workers_used(failing=1500)


def test_several_python_threads_launch_at_once(threads):
    threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert all(used <= {0, 1} for used in pool.map(workers_used, [200] * 40))


def test_a_forked_child_runs_alone(threads):
    threads(2)
    workers_used()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(workers_used).get(timeout=60) == {0}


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
