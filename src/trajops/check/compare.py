"""Runs the cases, tells which kernels ran, compares and reports.

An error is the largest difference in a result, over that result's largest value. The limit is 1e-4 (float64:
1e-9), and integers, inf and NaN must match. TF32 is off, but for the row `unroll.tf32`, whose limit is 1e-2.
With `TRITON_INTERPRET=1`, the GPU kernels run on the CPU at tiny sizes.
"""

import math
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops import __version__, use_backend
from trajops.check._cases import CASES
from trajops.check._inputs import Case, Inputs, Scale


@contextmanager
def triton_launches() -> Iterator[list[Any]]:
    """Lists the kernels that any thread launches. Triton's own launch hooks miss its interpreter."""
    from triton.runtime.jit import KernelInterface

    launched, with_grid = [], KernelInterface.__getitem__

    def noted(kernel: Any, grid: Any) -> Any:
        launched.append(kernel)
        return with_grid(kernel, grid)

    KernelInterface.__getitem__ = noted
    try:
        yield launched
    finally:
        KernelInterface.__getitem__ = with_grid


TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
TF32_TOLERANCE = 1e-2  # It keeps 11 bits.
_CPU = torch.device("cpu")


class Target(NamedTuple):
    backend: str
    device: torch.device
    scale: Scale


class Verdict(NamedTuple):
    error: float  # The largest.
    fault: str  # Empty if it passed.
    no_kernel: bool  # Whether Triton was asked for, and launched nothing.

    def __str__(self) -> str:
        if self.fault:
            return "FAILED"
        return (f"{self.error:.0e}" if self.error else "exact") + " (no kernel)" * self.no_kernel


def run(names: Sequence[str], dtype: str, repeats: int, backend: str | None = None) -> int:
    """Print a line for each op, and return how many checks failed. A GPU runs each kernel `repeats` times."""
    torch.set_float32_matmul_precision("highest")  # Some containers turn TF32 on, which keeps only 11 bits.
    torch.backends.cudnn.allow_tf32 = False  # It is on by default, and `unroll` follows it.
    print(*_environment(), sep="\n")
    print(f"\nErrors of {dtype} against the portable path in float64. The limit is {TOLERANCES[dtype]:g}.")
    if dtype == "float32" and "unroll.tf32" in names:
        print(f"unroll.tf32 is the GPU's default kernel, which rounds more. Its limit is {TF32_TOLERANCE:g}.")
    print("An op with no kernel for a backend takes the portable path. A first run compiles the kernels.\n")
    targets, failures = targets_of(dtype, backend), []
    print(f"{'op':22}", *(f"{f'{t.backend} on {t.device}':20}" for t in targets), sep="")
    for name in names:
        print(f"{name:22}", end="", flush=True)
        for target, verdict in zip(targets, verdicts(CASES[name], targets, dtype, repeats), strict=True):
            print(f"{verdict!s:20}", end="", flush=True)
            if verdict.fault:
                failures.append(f"{name}, {target.backend} on {target.device}: {verdict.fault}")
        print()
    checks = len(names) * len(targets)
    print("", *failures, sep="\n")
    print(f"{len(failures)} of {checks} checks failed." if failures else f"All {checks} checks passed.")
    if not torch.cuda.is_available():
        print("No CUDA device was found, so the GPU kernels did not run on one.")
    elif all(target.scale != "gpu" for target in targets):
        print("The GPU kernels did not run on the GPU. They need Triton, and TRITON_INTERPRET unset.")
    return len(failures)


def _environment() -> Iterator[str]:
    yield ", ".join([f"trajops {__version__}", *map(_version, ("torch", "numpy", "numba", "triton"))])
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield f"cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}: {card.name} ({card.major}.{card.minor}), {card.total_memory / 1e9:.0f} GB"


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:  # Some builds of torch bring Triton under another name.
        return f"{package} {'of unknown version' if find_spec(package) else 'absent'}"


def targets_of(dtype: str, backend: str | None) -> list[Target]:
    """Where this backend, or else each, can run here."""
    return [target for target in _targets(dtype) if backend in (None, target.backend)]


def _targets(dtype: str) -> Iterator[Target]:
    has_triton, interpreted = find_spec("triton") is not None, os.environ.get("TRITON_INTERPRET") == "1"
    yield Target("torch", _CPU, "cpu")
    if find_spec("numba"):
        yield Target("numba", _CPU, "cpu")
    if has_triton and interpreted:
        yield Target("triton", _CPU, "interpreter")
    for index in range(torch.cuda.device_count()):
        yield Target("torch", torch.device("cuda", index), "cpu")
        if has_triton and not interpreted:
            yield Target("triton", torch.device("cuda", index), "gpu")
        elif not has_triton:  # Some ops then use the CPU's kernels.
            yield Target("auto", torch.device("cuda", index), "cpu")
    if torch.backends.mps.is_available() and dtype == "float32":
        yield from (Target(backend, torch.device("mps"), "cpu") for backend in ("torch", "auto"))


def verdicts(case: Case, targets: list[Target], dtype: str, repeats: int) -> Iterator[Verdict]:
    @cache
    def reference(scale: Scale) -> list[Tensor]:
        with use_backend("torch"):
            return case(Inputs(scale, torch.float64, _CPU))

    for backend, device, scale in targets:
        largest, fault, no_kernel = 0.0, "", False
        in_tf32 = case is CASES["unroll.tf32"] and (backend, dtype) == ("triton", "float32")
        limit = TF32_TOLERANCE if in_tf32 else TOLERANCES[dtype]
        try:
            for attempt in range(repeats if scale == "gpu" else 1):
                watch = triton_launches() if backend == "triton" else nullcontext()
                with use_backend(backend), watch as launched:
                    results = case(Inputs(scale, getattr(torch, dtype), device))
                no_kernel = launched == []
                errors = [error_of(*pair) for pair in zip(results, reference(scale), strict=True)]
                largest = max(largest, *errors)
                if largest > limit:
                    first = next(index for index, off in enumerate(errors) if off > limit)
                    fault = f"result {first} is off by {errors[first]:.1e} in run {attempt + 1}"
                if fault or no_kernel:
                    break
        except Exception as error:  # One broken backend must not hide the state of the others.
            fault = f"{type(error).__name__}: {error}"
        yield Verdict(largest, fault, no_kernel)


def error_of(actual: Tensor, expected: Tensor) -> float:
    """The largest difference over the largest value. Shapes, integers, inf and NaN must be equal."""
    actual, expected = actual.detach().to(expected.device), expected.detach()
    if actual.shape != expected.shape:
        return math.inf
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    error = (actual - expected)[differs].abs().max() / expected.nan_to_num(0, 0, 0).abs().max()
    return math.inf if error.isnan() else float(error)
