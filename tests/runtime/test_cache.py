"""The disk cache, across processes."""

import os
import platform
import subprocess
import sys

import pytest

pytest.importorskip("numba")
pytestmark = pytest.mark.slow

HELPER = """
from trajops._runtime.cpu.jit import inline
@inline
def amount():
    return {}
"""
MAIN = """
import pathlib, sys
# Root may write anywhere, so read-only folders are simulated.
def write_bytes(path, content, real=pathlib.Path.write_bytes):
    if any(path.is_relative_to(folder) for folder in sys.argv[1:]):
        raise PermissionError(path)
    return real(path, content)
pathlib.Path.write_bytes = write_bytes
from helper import amount
from trajops._runtime.cpu.jit import kernel
@kernel
def add(x):
    return x + amount()
add(1.0)
print(add(1), "cached" if add.stats.cache_hits else "compiled")
"""


@pytest.fixture
def install(tmp_path):
    folder = tmp_path / "install"
    folder.mkdir()
    (folder / "helper.py").write_text(HELPER.format(1))
    (folder / "main.py").write_text(MAIN)
    return folder


def run(install, *read_only, stderr=None, **variables):
    home = str(install.parent / "home")
    env = {**os.environ, "HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": "", **variables}
    command = [sys.executable, "-B", install / "main.py", *read_only]
    process = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, stderr=stderr, text=True)
    return process.stdout.strip()


def test_a_change_in_another_file_or_a_damaged_entry_recompiles(install):
    assert [run(install), run(install)] == ["2 compiled", "2 cached"]
    (install / "helper.py").write_text(HELPER.format(10))
    assert run(install) == "11 compiled"
    assert len(list(install.rglob("*.kernel"))) == 2  # The stale ones are gone.
    for entry in install.rglob("*.kernel"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert run(install) == "11 compiled"


def test_a_read_only_install_caches_in_the_home_folder(install):
    assert [run(install, install), run(install, install)] == ["2 compiled", "2 cached"]
    assert not list(install.rglob("*.kernel"))


def test_with_no_writable_folder_kernels_still_run(install):
    assert run(install, install.parent) == "2 compiled"
    assert not list(install.parent.rglob("*.kernel"))


@pytest.mark.unix
def test_a_cache_that_another_user_filled_is_read(install):
    assert [run(install), run(install, install.parent)] == ["2 compiled", "2 cached"]
    umask = os.umask(0)
    os.umask(umask)
    assert {entry.stat().st_mode & 0o777 for entry in install.rglob("*.kernel")} == {0o666 & ~umask}


def test_compiling_is_announced_once_and_only_on_a_terminal(install):
    reader, terminal = pytest.importorskip("pty").openpty()
    for _ in range(2):
        run(install, stderr=terminal)
    os.write(terminal, b"end\n")
    with open(reader) as screen:
        assert ["it will be cached" in next(screen), next(screen)] == [True, "end\n"]
    os.close(terminal)
    with (install / "log").open("w") as log:
        (install / "helper.py").write_text(HELPER.format(10))
        assert run(install, stderr=log) == "11 compiled"
    assert not (install / "log").read_text()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 processors")
def test_a_cache_serves_other_processors_of_its_level_and_no_lower_one(install):
    v2 = "+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16"
    assert run(install, NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES=f"{v2},-aes") == "2 compiled"
    assert run(install, NUMBA_CPU_NAME="silvermont", NUMBA_CPU_FEATURES=f"+aes,+pclmul,{v2}") == "2 cached"
    assert run(install, NUMBA_CPU_NAME="core2", NUMBA_CPU_FEATURES="+sse3,+ssse3,+cx16") == "2 compiled"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 processors")
def test_kernels_target_the_level_while_the_users_numba_code_targets_the_processor(install):
    script = """
import numba
from trajops._runtime.cpu.jit import kernel
def ones(x):
    return (x & (x - 1)) + 1
ours, theirs = kernel(ones), numba.njit(ones)
for function in ours, theirs:
    function.compile((numba.int64,))
    print(function.overloads[numba.int64,].library.codegen.magic_tuple()[1:])
"""
    variables = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+sse4.2,+avx2,+sse4a"}
    (install / "main.py").write_text(script)
    ours, theirs = run(install, **variables).splitlines()
    assert ("x86-64-v3" in ours, "+avx2" in ours, "-fma" in ours, "sse4a" in ours) == (
        True,
        True,
        True,
        False,
    )
    assert theirs == str(tuple(variables.values()))
