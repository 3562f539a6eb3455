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
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler, CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from trajops._runtime.cpu.cache import KernelFiles

_TESTED = (0, 62) <= numba.version_info.short <= (0, 68)

# The features that each level of x86-64 adds, the first being the one that tells the level.
_X86_LEVELS = {
    "x86-64-v2": "sse4.2 sse3 ssse3 sse4.1 popcnt cx16",
    "x86-64-v3": "avx2 avx bmi bmi2 f16c fma lzcnt movbe",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


def level_of(triple: str, model: str, features: str) -> tuple[str, str]:
    """The model and features to compile for, so that the code serves every processor of this one's level."""
    if triple.startswith(("aarch64", "arm64")):
        return "generic", "+neon"
    if not triple.startswith("x86_64"):
        return model, features
    present, model, kept = features.split(","), "x86-64", []
    for level, names in _X86_LEVELS.items():
        model = level if f"+{names.split()[0]}" in present else model
        # A virtual machine may hide some features of its level.
        kept += [f"+{name}" if f"+{name}" in present else f"-{name}" for name in names.split()]
    return model, ",".join(kept)


class _LevelCodegen(JITCPUCodegen):
    """Ours alone, so that the user's own Numba code is still compiled for the very processor."""

    _model, _features = level_of(*cpu_target.target_context.codegen().magic_tuple())

    def _get_host_cpu_name(self) -> str:
        return self._model

    def _get_host_cpu_features(self) -> str:
        return self._features


_CONTEXT = cpu_target.target_context
if _TESTED:
    _CONTEXT = _CONTEXT.subtarget(_internal_codegen=_LevelCodegen("trajops"))
TARGET: tuple[str, str, str] = _CONTEXT.codegen().magic_tuple()  # The triple, the model and the features.


def cache_on_disk(dispatcher: Any, on_miss: Callable[[], None]) -> None:
    """If these hooks are gone, every process compiles its own kernels."""
    if hasattr(CompileResult, "_rebuild") and hasattr(CompileResult, "_reduce"):
        dispatcher._cache = _Cache(KernelFiles(dispatcher.py_func), on_miss)


class _Cache(NullCache):
    def __init__(self, files: KernelFiles, on_miss: Callable[[], None]) -> None:
        self._files, self._on_miss = files, on_miss

    def load_overload(self, signature: Any, context: Any) -> Any:
        payload = self._files.load(self._key(signature))
        if payload is None:
            self._on_miss()
            return None
        if _TESTED:  # Compiled code needs only Numba's allocator. The rest takes a third of a second to load.
            rtsys.initialize(context)
        else:
            context.refresh()
        return CompileResult._rebuild(_CONTEXT, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            self._files.save(self._key(signature), dumps(result._reduce()))

    @staticmethod
    def _key(signature: Any) -> Any:
        return signature, TARGET, sys.implementation.cache_tag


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


class KernelCompiler(Compiler):
    def __init__(self, typing_context: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing_context, _CONTEXT, *rest)


class LinkingCompiler(KernelCompiler):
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
