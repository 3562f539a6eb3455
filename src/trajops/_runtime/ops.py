"""Registration of ops with torch's dispatcher.

A registered op is opaque to `torch.compile`, and its bodies see plain tensors, whose values they may
check. It has no derivative of its own. Call it inside an `autograd.Function` that has `setup_context`,
`generate_vmap_rule = True` and no `jvp`, or on detached inputs: `torch.library.register_autograd`
gives silent zeros in forward mode, and a `jvp` breaks `fullgraph=True`.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("trajops", "FRAGMENT")


def define_op(
    schema: str,
    *,
    bodies: Mapping[str, str],
    fake: Callable[..., Any],
    vmap: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register `trajops::<schema>`, whose last argument is `str backend`.

    Args:
        schema: such as `"scale(Tensor x, float by, str backend) -> Tensor"`.
        bodies: for each backend, `"module:function"`, imported at first use. A body takes every
            argument but the last, and returns fresh tensors, which a caller may change in place.
        fake: takes the same arguments, and returns empty tensors of the results' shapes and strides.
        vmap: `(op, size, in_dims, *args) -> (results, out_dims)`; see `fold_into_batch`.
    """
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run_body(bodies), "CompositeExplicitAutograd")
    op = getattr(torch.ops.trajops, name).default
    # A Meta kernel serves fake tensors too, without the stack inspection that makes register_fake slow.
    _LIBRARY.impl(name, lambda *args: fake(*args[:-1]), "Meta")
    if vmap is not None:
        torch.library.register_vmap(
            op, lambda info, in_dims, *args: vmap(op, info.batch_size, in_dims, *args), lib=_LIBRARY
        )
    return op


def run_body(bodies: Mapping[str, str]) -> Callable[..., Any]:
    """The op without the dispatcher, which can take as long as a small call. It is for `is_plain` tensors."""
    return untraced(lambda *args: _body(bodies[args[-1]])(*args[:-1]))


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from `torch.compile`, which after a graph break traces every call, Numba's too."""
    # Its first call imports the compiler, which takes a second. It sets an attribute, which a method refuses.
    hidden = torch._disable_dynamo(lambda *args: function(*args))
    return lambda *args: (hidden if "torch._dynamo" in sys.modules else function)(*args)


@cache
def _body(path: str) -> Callable[..., Any]:
    module, _, function = path.partition(":")
    return getattr(import_module(module), function)


def mapped_first(tensor: Tensor, in_dim: int | None, size: int) -> Tensor:
    """`tensor` with the axis that `vmap` maps over in front, added if it has none."""
    return tensor.expand(size, *tensor.shape) if in_dim is None else tensor.movedim(in_dim, 0)


def fold_into_batch(op: Callable[..., Any], size: int, in_dims: tuple[Any, ...], *args: Any) -> Any:
    """The `vmap` rule of an op whose tensors, in and out, all have independent items along axis 0."""
    folded = list(args)
    for position, (arg, in_dim) in enumerate(zip(args, in_dims, strict=True)):
        if isinstance(arg, Tensor):
            stacked = mapped_first(arg, in_dim, size)
            batch = stacked.shape[1]
            folded[position] = stacked.flatten(0, 1)
    results = op(*folded)
    if isinstance(results, Tensor):
        return results.unflatten(0, (size, batch)), 0
    return tuple(result.unflatten(0, (size, batch)) for result in results), (0,) * len(results)


def one_at_a_time(op: Callable[..., Any], size: int, in_dims: tuple[Any, ...], *args: Any) -> Any:
    """The `vmap` rule of an op with one result, whose calls are large enough to make in a loop."""
    mapped = list(zip(args, in_dims, strict=True))
    calls = ([arg if dim is None else arg.select(dim, index) for arg, dim in mapped] for index in range(size))
    return torch.stack([op(*call) for call in calls]), 0
