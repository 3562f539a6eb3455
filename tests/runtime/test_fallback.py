"""Every op where Numba is broken or turned off, or where torch lacks the private names that are used."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.whole import calls

pytest.importorskip("numba")
pytestmark = pytest.mark.slow

RUN_ALL = """
import sys, warnings, torch
{prelude}
from tests.whole import calls
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = calls.run_all()
ours = [str(warning.message) for warning in caught if "trajops" in str(warning.message)]
torch.save((results, ours, "numba" in sys.modules), sys.argv[1])
"""


def python(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    root, env = Path(__file__).parents[2], os.environ | variables
    return subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=False)


def run_all(folder, prelude="", **variables):
    """Checks the results. Returns our warnings, and whether Numba was imported."""
    process = python(RUN_ALL.format(prelude=prelude), folder / "results", **variables)
    assert process.returncode == 0, process.stderr
    results, warnings, imported = torch.load(folder / "results")
    assert_close(results, calls.run_all(), rtol=1e-4, atol=1e-4)
    return warnings, imported


def test_with_the_jit_disabled(tmp_path):
    (warning,), _ = run_all(tmp_path, NUMBA_DISABLE_JIT="1")
    assert "NUMBA_DISABLE_JIT" in warning


def test_with_a_numba_that_fails_to_import(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs NumPy 1.0 or less')")
    (warning,), _ = run_all(tmp_path, f"sys.path.insert(0, {str(tmp_path)!r})")
    assert "Numba needs NumPy 1.0 or less" in warning


def test_with_a_numba_that_fails_to_compile(tmp_path):
    prelude = "import numba.core.compiler; numba.core.compiler.compile_extra = None"
    (warning,), _ = run_all(tmp_path, prelude, NUMBA_CACHE_DIR=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert "compiling a kernel failed" in warning


def test_the_variable_chooses_the_portable_path_in_silence(tmp_path):
    assert run_all(tmp_path, TRAJOPS_BACKEND="torch") == ([], False)


def test_a_forced_backend_that_is_broken_raises():
    script = "import torch, trajops; trajops.dtw(torch.ones(1, 2, 1), torch.ones(1, 2, 1))"
    assert "BackendError" in python(script, TRAJOPS_BACKEND="numba", NUMBA_DISABLE_JIT="1").stderr


def test_a_misspelt_variable_is_named():
    assert "TRAJOPS_BACKEND must be" in python("import trajops", TRAJOPS_BACKEND="cuda").stderr


def test_without_the_private_names_of_torch(tmp_path):
    prelude = """
import operator, torch._dynamo
real = operator.attrgetter
operator.attrgetter = lambda path: real("missing" if path.startswith("_") else path)
import trajops
operator.attrgetter = real
assert trajops._runtime.torch_internals.EXTENSION_FILE is None
"""
    assert run_all(tmp_path, prelude) == ([], True)
