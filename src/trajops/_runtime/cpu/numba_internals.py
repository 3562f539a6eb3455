"""Every use of Numba's private API. With a version that it was not tested on, Numba's own ways stay."""

import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types
from numba.core import errors
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.serialize import dumps

from trajops._runtime.cpu.cache import KernelFiles

_TESTED = (0, 62) <= numba.version_info.short <= (0, 68)


def cache_on_disk(dispatcher: Any, on_miss: Callable[[], None]) -> None:
    """If these hooks are gone, every process compiles its own kernels."""
    if hasattr(CompileResult, "_rebuild") and hasattr(CompileResult, "_reduce"):
        dispatcher._cache = _Cache(KernelFiles(dispatcher.py_func), on_miss)


class _Cache(NullCache):
    def __init__(self, files: KernelFiles, on_miss: Callable[[], None]) -> None:
        self._files, self._on_miss = files, on_miss

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        payload = self._files.load(self._key(signature, context))
        if payload is None:
            self._on_miss()
            return None
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            self._files.save(self._key(signature, result.target_context), dumps(result._reduce()))

    @staticmethod
    def _key(signature: Any, context: Any) -> Any:
        return signature, context.codegen().magic_tuple(), sys.implementation.cache_tag


def around_compiling(dispatcher: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have the dispatcher enter `context` whenever it meets new argument types."""
    compile_for: Any = getattr(dispatcher, "_compile_for_args", None)

    def compile_in_context(*args: Any) -> Any:
        with context():
            return compile_for(*args)

    if compile_for is not None:
        dispatcher._compile_for_args = compile_in_context


class _LinkedOnly(JITCodeLibrary):
    """Code that only kernels call. Numba would optimise it and make its machine code in every caller."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        # Numba stores each function's environment in a global, which the engine must have.
        names = [
            variable.name for variable in self._final_module.global_variables if "NumbaEnv" in variable.name
        ]
        self._codegen._add_module(
            llvm.parse_assembly("".join(f'@"{name}" = common global i8* null\n' for name in names))
        )
        self._finalized = True


class LinkingCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        if _TESTED:
            self.state.library = _LinkedOnly(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def share_across_constants(dispatcher: Any) -> None:
    """Lower an inlined function once for all constant arguments, unless its types depend on their values."""
    for_types = dispatcher.get_call_template

    def get_call_template(args: Any, keywords: Any) -> Any:
        plain = tuple(map(types.unliteral, args))
        try:
            return for_types(plain, keywords)
        except errors.TypingError:
            if plain == tuple(args):
                raise
            return for_types(args, keywords)

    if _TESTED:
        dispatcher.get_call_template = get_call_template
