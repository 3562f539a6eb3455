"""Tells a kernel that Triton cannot build from a fault that the portable path must not hide.

Triton has no one class for the first: its C builds, its compiler and its loader raise what they meet.
Whatever it raises, the kernel has not started.
"""

import subprocess
import textwrap

from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from trajops._runtime.backend import BackendError, KernelError


def as_backend_error(kernel: str, error: Exception) -> BackendError | None:
    """None for a fault of the call or of the device's state: a wrong argument, no memory, a bad address."""
    text = str(error)
    if (
        isinstance(error, CompilationError | OutOfResources)
        or "PassManager::run failed" in text
        or "too many resources requested" in text
    ):
        return KernelError(f"its kernel {kernel} failed with {_cause(error)}")
    if isinstance(error, subprocess.CalledProcessError):  # Its text is a long command, with no cause.
        return BackendError(
            f"it needs a C compiler and Python.h, and {error.cmd[0]} exited with status {error.returncode}"
        )
    if text.startswith("Triton Error ["):  # Then come CUDA or HIP, and the driver's own words.
        lacks_a_tool = "kernel image" in text  # The driver is older than Triton's ptxas.
    else:
        # Torch raises subclasses of RuntimeError for no memory and for a device's faults.
        lacks_a_tool = (
            isinstance(error, OSError | ImportError | PTXASError)
            or type(error) is RuntimeError
            or "libcuda.so" in text
        )
    return BackendError(f"building a kernel failed with {_cause(error)}") if lacks_a_tool else None


def _cause(error: BaseException) -> str:
    while isinstance(error, CompilationError) and error.__cause__ is not None:  # One for each nested call.
        error = error.__cause__
    text = error.error_message if isinstance(error, CompilationError) else error
    return textwrap.shorten(f"{type(error).__name__}: {text}", 300).rstrip(".")
