"""The one way into a kernel: `define_op` decides on the route, the backend and the fallback.

A body takes one NamedTuple, its *job*, whose tensors are plain ones, so it may check their values. A call
takes the first of these routes that applies:

1. straight to a body, if nothing in torch follows the call;
2. through the op's autograd node, if it has a `Derivative` for the inputs that need one;
3. through the portable body in the open, where torch must see its own ops;
4. through the dispatcher, where the op has no derivative, and raises if autograd asks for one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from trajops._runtime import threads
from trajops._runtime.backend import BackendError, chosen_backend, give_up_on, resolve_backend
from trajops._runtime.modes import (
    in_export,
    in_onnx_export,
    is_eager,
    is_recorded,
    is_transformed,
    needs_gradient,
    savable,
)
from trajops._runtime.registry import VmapRule, register
from trajops._runtime.torch_internals import hidden_from_dynamo

Job = TypeVar("Job", contravariant=True)
Body: TypeAlias = str | Callable[[Any], Any]


class Op(Protocol[Job]):
    def __call__(self, job: Job, backend: str | None = None) -> Any:
        """A backward pass gives the `chosen_backend()` of its forward pass. The default is today's."""


class Derivative(NamedTuple):
    """An op's VJP. Forward mode, `torch.func` and inputs that it lacks take the portable body."""

    inputs: tuple[str, ...]  # The job's fields that it gives gradients for.
    # (job, whether each input needs its gradient) -> results, the tensors to save, and anything else to keep
    forward: Callable[[Any, Sequence[bool]], tuple[Any, Sequence[Tensor | None], Any]]
    # (the saved tensors, what was kept, the backend, *the results' gradients) -> a gradient for each input.
    # With `create_graph`, gradients are enabled in it.
    backward: Callable[..., Sequence[Tensor | None]]
    applies: Callable[[Any], bool] | None = None  # For a VJP that serves only some jobs.


def define_op(
    name: str,
    job_type: type[Job],
    *,
    results: type | None,
    bodies: Mapping[str, Body],
    fake: Callable[[Job], Any] | None,
    vmap: VmapRule | None = None,
    mutates: Collection[str] = (),
    differentiable: bool = False,
    derivative: Derivative | None = None,
    detaches: bool = False,
    on_host: bool | torch.dtype = False,
) -> Op[Job]:
    """Register `trajops::<name>`, and return the function that runs it.

    Args:
        job_type: a NamedTuple, whose annotations give the schema. Its first field sets the device.
        results: `Tensor`, `list[Tensor]`, a NamedTuple of tensors, or None. They are fresh, so a caller may
            change them.
        bodies: for each backend a function, or `"module:function"` to import at first use. `"torch"` must be
            among them.
        fake: returns empty results of the right shapes and strides. It must not read the job's floats. None
            is for shapes that depend on values: all but eager calls then take the portable body in the open.
        vmap: see `fold_into_batch`.
        mutates: the fields that bodies write to. A body that raises `BackendError` must have written
            nothing that counts twice, as the portable body then takes the whole job.
        differentiable: whether the portable body, given as a function, is plain torch ops that autograd can
            follow. It then serves the calls that need a derivative, and a compiler may fuse it.
        derivative: a VJP that is faster than autograd through the portable body. Autograd must still be able
            to follow that body.
        detaches: whether its results carry no gradient, whatever its inputs do.
        on_host: whether a device with no kernels copies the job to the CPU, and the results back. It is for
            a portable body that is a long loop of tiny launches. A dtype also says which floats the CPU's
            body needs. That body must check the job's values. The op needs a `fake`, and must not mutate.
    """
    if on_host:
        assert fake is not None
        assert not mutates
        floats = None if on_host is True else on_host
        bodies = {**bodies, "host": partial(_run_on_host, name, bodies, fake, floats)}
    run = partial(_run, name, bodies)
    tensors_of, dispatch = register(
        name, job_type, results=results, run=run, fake=fake, vmap=vmap, mutates=mutates
    )
    portable, fields = bodies["torch"], job_type._fields  # type: ignore[attr-defined]
    node: Any = derivative and _node_for(name, job_type, derivative)
    others = [place for place, field in enumerate(fields) if derivative and field not in derivative.inputs]

    def op(job: Job, backend: str | None = None) -> Any:
        backend, tensors = backend or chosen_backend(), tensors_of(job)
        if is_eager(*tensors):  # The dispatcher can take longer than a small kernel.
            return _run(name, bodies, job, backend, tensors[0])
        if detaches:
            job = job._make(x.detach() if isinstance(x, Tensor) else x for x in job)  # type: ignore[attr-defined]
            if is_eager(*(tensors := tensors_of(job))):
                return _run(name, bodies, job, backend, tensors[0])
        return followed(job, backend, tensors)

    def followed(job: Any, backend: str, tensors: Sequence[Tensor | None]) -> Any:
        tracked, is_open = needs_gradient(*tensors), needs_torch_ops()
        if tracked and not mutates:
            job = for_autograd(job, tensors)
        if derivative and tracked and not (is_open or in_export()):
            is_open = any(getattr(job[place], "requires_grad", False) for place in others)
            if not is_open and (derivative.applies is None or derivative.applies(job)):
                return node.apply(backend, *job)
        if differentiable:  # A compiler may as well see a body that no kernel replaces.
            is_open = is_open or tracked or resolve_backend(backend, bodies, tensors[0], name) == "torch"
        if fake is None or in_onnx_export() or (is_open and (differentiable or derivative)):
            return (portable if callable(portable) else _load(portable))(job)
        return dispatch(job, backend)

    return op


def for_autograd(job: Any, tensors: Sequence[Tensor | None]) -> Any:
    """Autograd cannot save a tensor from inference mode, nor a compiled Function take one tensor twice."""
    if torch.compiler.is_compiling():
        return job._make(
            x.view_as(x) if isinstance(x, Tensor) and any(x is earlier for earlier in job[:place]) else x
            for place, x in enumerate(job)
        )
    for tensor in tensors:
        if tensor is not None and tensor.is_inference():
            return job._make(savable(x) if isinstance(x, Tensor) else x for x in job)
    return job


def _node_for(name: str, job_type: Any, derivative: Derivative) -> Any:
    """The `autograd.Function`. It has no `setup_context`, which is slow, as no transform comes this way."""
    places = [1 + job_type._fields.index(field) for field in derivative.inputs]
    count = 1 + len(job_type._fields)

    def forward(ctx: Any, backend: str, *fields: Any) -> Any:
        ctx.backend, ctx.wanted = backend, [ctx.needs_input_grad[place] for place in places]
        results, saved, ctx.kept = derivative.forward(job_type._make(fields), ctx.wanted)
        ctx.save_for_backward(*saved)
        return results

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = derivative.backward(ctx.saved_tensors, ctx.kept, ctx.backend, *grads)
        gradients: list[Tensor | None] = [None] * count
        for place, wanted, gradient in zip(places, ctx.wanted, found, strict=True):
            gradients[place] = gradient if wanted else None
        return tuple(gradients)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)


def needs_torch_ops() -> bool:
    """Whether a kernel's work must be spelled out in torch's ops: for a transform, or a portable graph."""
    return is_transformed() or (is_recorded() and (chosen_backend() == "torch" or in_onnx_export()))


def host_loop(loop: Callable[..., Any]) -> Callable[..., Any]:
    """An op on NumPy arrays, with nothing for torch to trace. Its one source runs compiled or as it is."""
    compiled = cache(lambda: _load("trajops._runtime.cpu.jit:plain_kernel")(loop))
    bodies = {"torch": lambda args: loop(*args), "numba": lambda args: compiled()(*args)}
    return lambda *args: _run(loop.__name__, bodies, args, chosen_backend(), None)


@hidden_from_dynamo
def _run(name: str, bodies: Mapping[str, Body], job: Any, chosen: str, first: Tensor | None) -> Any:
    if threads.would_hang():
        with threads.one_thread():
            return _run(name, bodies, job, chosen, first)
    backend = resolve_backend(chosen, bodies, first, name)
    body = bodies[backend]
    try:
        return (body if callable(body) else _load(body))(job)
    except BackendError as error:
        if chosen != "auto" or backend in ("torch", "host"):
            raise
        give_up_on(backend, first, name, error)
    return _run(name, bodies, job, chosen, first)


def _run_on_host(
    name: str, bodies: Mapping[str, Body], fake: Callable[[Any], Any], floats: torch.dtype | None, job: Any
) -> Any:
    """The results get the dtypes of `fake`. Floats change width on the CPU, as a device may lack float64."""

    def on_cpu(tensor: Tensor) -> Tensor:
        return tensor.cpu().to(floats) if floats and tensor.is_floating_point() else tensor.cpu()

    def copied(target: Tensor, source: Tensor) -> Tensor:
        return target.copy_(source.to(target.dtype))

    copy = job._make(on_cpu(x.detach()) if isinstance(x, Tensor) else x for x in job)
    found, results = _run(name, bodies, copy, "auto", copy[0]), fake(job)
    if isinstance(results, Tensor):
        return copied(results, found)
    return results._make(map(copied, results, found))


@cache
def _load(path: str) -> Callable[..., Any]:
    module, _, function = path.partition(":")
    try:
        with threads.BUILDING:
            return getattr(import_module(module), function)
    except Exception as error:  # A broken install can raise anything.
        raise BackendError(f"importing it failed with {type(error).__name__}: {error}") from error
