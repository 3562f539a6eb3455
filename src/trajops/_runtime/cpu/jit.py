"""The decorators that compile CPU code."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

from trajops._runtime.backend import BackendError
from trajops._runtime.cpu.numba_internals import (
    KernelCompiler,
    LinkingCompiler,
    around_compiling,
    cache_on_disk,
    share_across_constants,
)
from trajops._runtime.threads import BUILDING

Function = TypeVar("Function", bound=Callable[..., Any])

# Division by zero follows IEEE instead of raising, and no fast-math flag may lose a NaN.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """An entry point, which a body calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(pipeline_class=KernelCompiler, **_OPTIONS)(function)
    cache_on_disk(dispatcher, on_miss=_announce_compiling)
    around_compiling(dispatcher, _compiling)
    return cast(Function, dispatcher)


@cache
def _announce_compiling() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("trajops: compiling a kernel, which will be cached on disk.", file=sys.stderr)


@contextmanager
def _compiling() -> Iterator[None]:
    with BUILDING:
        collecting = gc.isenabled()
        gc.disable()  # The compiler's many objects would set off repeated walks over all of torch's.
        try:
            yield
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise BackendError(f"compiling a kernel failed with {type(error).__name__}: {cause}") from error
        finally:
            if collecting:
                gc.enable()


def plain_kernel(function: Function) -> Function:
    """A `kernel` of undecorated functions, which also run without Numba. Its callees may not allocate."""
    _register_callees(function)
    return kernel(function)


def routine(function: Function) -> Function:
    """A function that only compiled code calls. From Python it would crash: it has no wrapper."""
    return _internal(function, forceinline=False)


def inline(function: Function) -> Function:
    """A `routine` that is always inlined, so that constant arguments fold away."""
    return _internal(function, forceinline=True)


def _internal(function: Function, *, forceinline: bool) -> Function:
    dispatcher = numba.njit(
        no_cpython_wrapper=True, forceinline=forceinline, pipeline_class=LinkingCompiler, **_OPTIONS
    )(function)
    if forceinline:
        share_across_constants(dispatcher)
    return cast(Function, dispatcher)


def _register_callees(function: Any) -> None:
    for callee in inspect.getclosurevars(function).globals.values():
        if inspect.isfunction(callee):
            _register(callee)


@cache
def _register(function: Any) -> None:
    # Counting references to a callee's arrays would take most of its time.
    register_jitable(
        _nrt=False,
        pipeline_class=LinkingCompiler,
        forceinline=True,
        error_model="numpy",
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )(function)
    _register_callees(function)
