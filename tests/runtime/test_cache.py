"""The disk cache, across processes."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("numba")

HELPER = """
from trajops._runtime.cpu.jit import inline
@inline
def amount():
    return {}
"""
MAIN = """
import sys, tempfile
if len(sys.argv) > 1:
    # Root may write anywhere, so read-only folders are simulated where Numba probes them.
    def probe(dir, real=tempfile.TemporaryFile):
        if any(dir.startswith(folder) for folder in sys.argv[1:]):
            raise PermissionError(dir)
        return real(dir=dir)
    tempfile.TemporaryFile = probe
from helper import amount
from trajops._runtime.cpu.jit import kernel
@kernel
def add(x):
    return x + amount()
print(add(1), "cached" if add.stats.cache_hits else "compiled")
"""


@pytest.fixture
def install(tmp_path):
    folder = tmp_path / "install"
    folder.mkdir()
    (folder / "helper.py").write_text(HELPER.format(1))
    (folder / "main.py").write_text(MAIN)
    return folder


def run(install, *read_only):
    home = str(install.parent / "home")
    env = {**os.environ, "HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-B", install / "main.py", *read_only]
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def test_a_change_in_another_file_or_a_damaged_entry_recompiles(install):
    assert [run(install), run(install)] == ["2 compiled", "2 cached"]
    (install / "helper.py").write_text(HELPER.format(10))
    assert run(install) == "11 compiled"
    (entry,) = install.rglob("*.kernel")
    entry.write_bytes(entry.read_bytes()[:100])
    assert run(install) == "11 compiled"


def test_a_read_only_install_caches_in_the_home_folder(install):
    assert [run(install, install), run(install, install)] == ["2 compiled", "2 cached"]
    assert not list(install.rglob("*.kernel"))


def test_with_no_writable_folder_kernels_still_run(install):
    assert run(install, install.parent) == "2 compiled"
    assert not list(install.parent.rglob("*.kernel"))
