"""An op as torch's dispatcher sees it, which is how compilers, tracers, transforms and modes reach it."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, TypeAlias, get_type_hints

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from trajops._runtime.modes import needs_gradient
from trajops._runtime.torch_internals import in_forward_mode

# (op, size, in_dims, job) -> (results, out_dims), where `in_dims` has the job's fields.
VmapRule: TypeAlias = Callable[[Callable[[Any], Any], int, Any, Any], tuple[Any, Any]]

_LIBRARY = torch.library.Library("trajops", "FRAGMENT")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    float: "Tensor",  # torch.compile would compile again for each value of a plain float.
    int: "SymInt",
    int | None: "SymInt?",
    int | float | None: "Scalar?",
    tuple[int, ...]: "SymInt[]",
    bool: "bool",
    str: "str",
}


def register(
    name: str,
    job_type: Any,
    *,
    results: Any,
    run: Callable[[Any, str, Tensor], Any],
    fake: Callable[[Any], Any] | None,
    vmap: VmapRule | None,
    mutates: Collection[str],
) -> tuple[Callable[[Any], Sequence[Any]], Callable[[Any, str], Any]]:
    """Returns two functions: one gives a job's tensors, and one sends a job through the dispatcher.

    The first field may be a NamedTuple of like tensors, such as an object's state. One stands for all.
    """
    kinds = get_type_hints(job_type)
    groups = [field for field, kind in kinds.items() if kind not in _SCHEMA_TYPES]
    floats = [field for field, kind in kinds.items() if kind is float]
    places = [place for place, kind in enumerate(kinds.values()) if kind in (Tensor, Tensor | None)]
    lists = [place for place, kind in enumerate(kinds.values()) if kind == list[Tensor]]
    declared = []
    for place, (field, kind) in enumerate(kinds.items()):
        schema_type = _SCHEMA_TYPES.get(kind, "Tensor[]")
        if field in mutates:
            schema_type = schema_type.replace("Tensor", f"Tensor(a{place}!)")
        declared.append(f"{schema_type} {field}")
    named = results is not None and results not in _SCHEMA_TYPES
    returns = ["Tensor"] * len(results._fields) if named else [_SCHEMA_TYPES[results]] if results else []
    schema = f"{name}({', '.join(declared)}, str backend) -> ({', '.join(returns)})"
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    raw_op = getattr(torch.ops.trajops, name).default

    def tensors_of(job: Any) -> list[Any]:
        tensors = [job[0][0]] if groups else []
        for place in places:
            if job[place] is not None:
                tensors.append(job[place])
        for place in lists:
            tensors += job[place]
        return tensors

    def dispatch(job: Any, backend: str) -> Any:
        arguments = [
            _as_scalar_tensor(value) if field in floats else list(value) if field in groups else value
            for field, value in zip(kinds, job, strict=True)
        ]
        returned = raw_op(*arguments, backend)
        return results(*returned) if named else returned

    def job_of(arguments: tuple[Any, ...]) -> Any:
        job = job_type._make(arguments[:-1])
        return job._replace(**{field: kinds[field]._make(getattr(job, field)) for field in groups})

    def on_real_tensors(*arguments: Any) -> Any:
        job = job_of(arguments)
        job = job._replace(**{field: float(getattr(job, field)) for field in floats})
        return run(job, arguments[-1], tensors_of(job)[0])

    def on_batched_tensors(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> Any:
        assert vmap is not None
        job = job_of(arguments)
        scalars = {field: getattr(job, field) for field in floats}
        returned, out_dims = vmap(
            lambda folded: dispatch(folded._replace(**scalars), arguments[-1]),
            info.batch_size,
            job_type._make(in_dims[:-1]),
            job._replace(**dict.fromkeys(floats)),
        )
        return tuple(returned) if named else returned, out_dims

    _LIBRARY.impl(name, on_real_tensors, "CompositeExplicitAutograd")
    if fake is not None:
        # A Meta kernel serves fake tensors too, without the stack inspection that makes register_fake slow.
        _LIBRARY.impl(name, lambda *arguments: fake(job_of(arguments)), "Meta")
    _LIBRARY.impl(name, _refuse_derivatives(raw_op, bool(mutates)), "Autograd", with_keyset=True)
    if vmap is not None:
        torch.library.register_vmap(raw_op, on_batched_tensors, lib=_LIBRARY)
    return tensors_of, dispatch


def _as_scalar_tensor(value: float | Tensor) -> Tensor:
    # torch.compile keeps a float symbolic in a product, but not in `torch.tensor`.
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def _refuse_derivatives(raw_op: Any, mutates: bool) -> Callable[..., Any]:
    """The autograd kernel. Torch's default, and `register_autograd` in forward mode, give silent zeros."""
    message = (
        f"{raw_op.name()} has no derivative in a graph from torch.export, make_fx or jit.trace. Train the "
        "original module, or its torch.compile; unroll and stack_frames also train if they are traced "
        "inside trajops.use_backend('torch')"
    )

    def kernel(keys: Any, *arguments: Any) -> Any:
        def below_autograd() -> Any:
            return raw_op.redispatch(keys.remove(keys.highestPriorityTypeId()), *arguments)

        flat = chain.from_iterable(each if isinstance(each, list) else [each] for each in arguments)
        tensors = [argument for argument in flat if isinstance(argument, Tensor)]
        tracked = needs_gradient(*tensors)
        dual = in_forward_mode() and any(unpack_dual(tensor).tangent is not None for tensor in tensors)
        if dual or (tracked and mutates):
            raise NotImplementedError(message)
        return _RaiseInBackward.apply(message, below_autograd, *tensors) if tracked else below_autograd()

    return kernel


class _RaiseInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, compute: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.message, results = message, compute()
        return tuple(results) if isinstance(results, list) else results  # Autograd does not look into a list.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(ctx.message)
