import gc
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# With no GPU, the Triton bodies run in its interpreter. Both packages read this at import.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import trajops
from trajops._runtime.modes import needs_gradient

torch.backends.cudnn.allow_tf32 = False  # `unroll` follows it on a GPU, and the tolerances are float32's.

# Seeded, and with no deadline, since a first call compiles its kernel.
settings.register_profile(
    "trajops",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("trajops")


def pytest_itemcollected(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    backend = given.get("every_backend", given.get("backend"))
    if backend in ("torch", "triton"):
        item.add_marker("without_numba")
    if backend == "triton" and item.get_closest_marker("slow_in_triton"):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    for system, is_here in (("linux", sys.platform == "linux"), ("unix", os.name == "posix")):
        if item.get_closest_marker(system) and not is_here:
            pytest.skip(f"needs {system}")


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_earlier_files_left():
    """Or each full collection walks all that torch and the compilers hold, which takes up to a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def _forced(name):
    if name != "torch":
        pytest.importorskip(name)
    with trajops.use_backend(name):
        yield name


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    """Runs the test once on each backend of the CPU."""
    yield from _forced(request.param)


@pytest.fixture(params=["torch", "numba", "triton"])
def every_backend(request):
    """Runs the test once on each backend, Triton included. Put its tensors on `device`."""
    yield from _forced(request.param)


@pytest.fixture
def device(every_backend):
    """The GPU, if there is one and the backend can use it."""
    return torch.device("cuda" if torch.cuda.is_available() and every_backend != "numba" else "cpu")


@pytest.fixture
def bodies_on_meta(monkeypatch):
    """Meta tensors reach the ops' bodies, where reading a value raises. Else they would get the fakes."""
    monkeypatch.setattr("trajops._runtime.ops.is_eager", lambda *tensors: not needs_gradient(*tensors))


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def data():
    """The folder of real data, which is not part of the project."""
    folder = os.environ.get("TRAJOPS_DATA")
    if not folder:
        pytest.skip("TRAJOPS_DATA is unset: this test needs real data")
    return Path(folder)


@pytest.fixture
def ctrl_c():
    """A function that sends Ctrl-C to this process, which would ignore it if run in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)
