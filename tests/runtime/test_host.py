import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.linux
def test_a_device_with_no_kernels():
    pytest.importorskip("numba")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/runtime/on_stand_in.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
