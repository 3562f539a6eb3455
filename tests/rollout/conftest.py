from contextlib import nullcontext

import pytest

from tests.gpu_watch import watched


@pytest.fixture
def watch(every_backend):
    """Has Triton's interpreter fail the test on a race or a bad access."""
    with watched() if every_backend == "triton" else nullcontext():
        yield
