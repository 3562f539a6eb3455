"""The one way into a kernel: `define_op` decides on the route, the backend and the fallback.

A body takes one NamedTuple, its *job*, whose tensors are plain ones, so it may check their values. An op has
no derivative of its own, and raises if autograd asks for one. Call it on detached inputs, or inside an
`autograd.Function` that has `setup_context`, `generate_vmap_rule = True` and no `jvp`, which would break
`fullgraph=True`. Skip the Function if `in_export()`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, Protocol, TypeAlias, TypeVar

from torch import Tensor

from trajops._runtime import threads
from trajops._runtime.backend import BackendError, chosen_backend, give_up_on, resolve_backend
from trajops._runtime.modes import in_onnx_export, is_eager, is_recorded, is_transformed, needs_gradient
from trajops._runtime.registry import VmapRule, register
from trajops._runtime.torch_internals import hidden_from_dynamo

Job = TypeVar("Job", contravariant=True)
Body: TypeAlias = str | Callable[[Any], Any]


class Op(Protocol[Job]):
    def __call__(self, job: Job, backend: str | None = None) -> Any:
        """A backward pass gives the `chosen_backend()` of its forward pass. The default is today's."""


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
    """
    run = partial(_run, name, bodies)
    tensors_of, dispatch = register(
        name, job_type, results=results, run=run, fake=fake, vmap=vmap, mutates=mutates
    )
    portable = bodies["torch"]

    def is_left_to_torch(backend: str, tensors: Sequence[Tensor | None]) -> bool:
        """Whether torch must follow the call, or no kernel would run it anyway."""
        return (
            needs_gradient(*tensors)
            or needs_torch_ops()
            or resolve_backend(backend, bodies, tensors[0], name) == "torch"
        )

    def op(job: Job, backend: str | None = None) -> Any:
        backend, tensors = backend or chosen_backend(), tensors_of(job)
        if is_eager(*tensors):  # The dispatcher can take longer than a small kernel.
            return _run(name, bodies, job, backend, tensors[0])
        if fake is None or in_onnx_export() or (differentiable and is_left_to_torch(backend, tensors)):
            return (portable if callable(portable) else _load(portable))(job)
        return dispatch(job, backend)

    return op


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
        if chosen != "auto" or backend == "torch":
            raise
        give_up_on(backend, first, name, error)
    return _run(name, bodies, job, "torch", first)


@cache
def _load(path: str) -> Callable[..., Any]:
    module, _, function = path.partition(":")
    try:
        return getattr(import_module(module), function)
    except Exception as error:  # A broken install can raise anything.
        raise BackendError(f"importing it failed with {type(error).__name__}: {error}") from error
