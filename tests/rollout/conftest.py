from contextlib import nullcontext

import pytest
import torch

from tests.gpu_watch import watched


@pytest.fixture
def small_scan_tiles(monkeypatch):
    """In the interpreter, small inputs must span several programs, tiles and runs. It is quicker, too."""
    if not torch.cuda.is_available():
        for name, value in {"_THREADS": 4, "_RUN_BYTES": 16, "_SECTOR": 2, "_LINE": 2}.items():
            monkeypatch.setattr(f"trajops.rollout.scan.gpu.{name}", value)


@pytest.fixture
def watch(every_backend, request):
    """Has Triton's interpreter fail the test on a race or a bad access."""
    if every_backend == "triton":
        request.getfixturevalue("small_scan_tiles")
    with watched() if every_backend == "triton" else nullcontext():
        yield
