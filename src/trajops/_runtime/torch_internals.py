"""Every use of torch's private API.

Where a version lacks a name, its stand-in gives the answer that leads to the slower, general route.
"""

import sys
from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, stand_in: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return stand_in


in_func_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)
has_dispatch_mode: Callable[[], bool] = _find("_C._len_torch_dispatch_stack", lambda: True)
has_function_mode: Callable[[], bool] = _find("_C._is_torch_function_mode_enabled", lambda: True)
is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)
is_profiling: Callable[[], bool] = _find("_C._autograd._profiler_enabled", lambda: True)
# Whether the running backward pass was given `retain_graph`.
retains_graph: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
# The number of the running backward pass, or -1 outside one.
backward_pass_id: Callable[[], int] = _find("_C._current_graph_task_id", lambda: -1)
# The shared library through which torch's C functions can be found.
EXTENSION_FILE: str | None = _find("_C.__file__", None)
# None unless torch.compile would trace the next Python frame.
_frame_tracer: Callable[[], object] = _find(
    "_C._dynamo.eval_frame.get_eval_frame_callback", lambda: sys.modules.get("torch._dynamo")
)
# Nested containers of tensors. These have no stand-in: every supported version has them, and TensorDict
# and other libraries register their containers there.
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
# The names of a module's tables of hooks, and of those that all modules share.
_HOOK_TABLES = tuple(
    (f"_{kind}_hooks", f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
)


def in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which torch 2.11 answers with True inside any compiled function."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """Every hook that a call of `module` would run or set up, global ones included. None for a lost table."""
    hooks: list[Any] = []
    for own, shared in _HOOK_TABLES:
        for table in getattr(module, own, None), getattr(torch.nn.modules.module, shared, None):
            if table or table is None:
                hooks += [None] if table is None else table.values()
    return hooks


def stated_lengths(jagged: torch.Tensor) -> tuple[int, int] | None:
    """The `min_seqlen` and `max_seqlen` that a jagged tensor keeps on the host, if it has both."""
    shortest, longest = getattr(jagged, "_maybe_min_seqlen", None), getattr(jagged, "_maybe_max_seqlen", None)
    return None if shortest is None or longest is None else (shortest, longest)


def hidden_from_dynamo(function: Function) -> Function:
    """`torch.compiler.disable`, without the second that it takes to import a compiler that is not in use.

    NumPy code needs it too: the compiler would run it as torch ops, not all of which agree with NumPy's.
    """
    hidden = _find("_disable_dynamo", torch.compiler.disable)(function)

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        return (hidden if is_dynamo_compiling() or _frame_tracer() else function)(*args, **keywords)

    return cast(Function, call)
