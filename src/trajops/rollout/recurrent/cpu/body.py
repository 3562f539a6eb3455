"""The CPU bodies: they allocate the results and call the kernels."""

from torch import Tensor

from trajops._runtime.cpu.pointers import Pointers
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops._runtime.memory import contiguous, empty, recycled, scratch
from trajops._runtime.threads import Team, run_interruptibly, team_for
from trajops.rollout.recurrent import op
from trajops.rollout.recurrent.cpu.backward import BackwardTensors, backward_scratch, run_backward
from trajops.rollout.recurrent.cpu.forward import ForwardTensors, forward_scratch, run_forward
from trajops.rollout.recurrent.cpu.plan import Sizes
from trajops.rollout.recurrent.op import (
    LayerBackwardJob,
    LayerGradients,
    LayerJob,
    LayerResults,
    new_gradients,
    new_results,
)

_TERMS_PER_MICROSECOND = 50_000  # Multiply-adds, on one thread.
# These four go into `Sizes`, which explains them.
_BLOCK_ROWS = 96
_FORWARD_LINES = 96
_BACKWARD_LINES = 512
_SHARED_FROM_BYTES = 512 << 10
# The kernels first repack the weights. From this many on, that costs more than they save on two steps.
_SLOW_TO_PACK = 1 << 19


def forward(job: LayerJob) -> LayerResults:
    team, sizes, microseconds = _measure(job, _FORWARD_LINES)
    if _is_mostly_packing(sizes):
        return op.forward(job)
    results, pointers = new_results(job, recycled), Pointers()
    bias_ih, bias_hh = job.bias_ih, job.bias_hh
    if bias_ih is None or bias_hh is None:
        bias_ih = bias_hh = job.x.new_zeros(len(job.weight_hh))
    tensors = ForwardTensors(
        x=pointers.to(contiguous(job.x)),
        starts=pointers.to(job.starts),
        state=pointers.to(job.state),
        initial=pointers.to(job.initial, job.x.dtype),
        weight_ih=pointers.to(job.weight_ih),
        weight_hh=pointers.to(job.weight_hh),
        bias_ih=pointers.to(bias_ih),
        bias_hh=pointers.to(bias_hh),
        output=pointers.to(results.output),
        last=pointers.to(results.last),
        tape=pointers.to(results.tape),
        has_initial=job.initial is not None,
        taped=job.taped,
    )
    run_interruptibly(run_forward, microseconds, team, sizes, tensors, scratch(forward_scratch(sizes)))
    return results


def backward(job: LayerBackwardJob) -> LayerGradients:
    team, sizes, microseconds = _measure(job, _BACKWARD_LINES)
    if _is_mostly_packing(sizes):
        return op.backward(job)
    gradients, pointers = new_gradients(job, empty), Pointers()
    # The kernel writes these in whole vectors, so an odd width is padded, and cut back afterwards.
    padded = gradients._replace(
        state=_in_whole_vectors(gradients.state),
        weight_ih=_in_whole_vectors(gradients.weight_ih),
        weight_hh=_in_whole_vectors(gradients.weight_hh),
    )
    tensors = BackwardTensors(
        x=pointers.to(contiguous(job.x)),
        starts=pointers.to(job.starts),
        state=pointers.to(job.state),
        initial=pointers.to(job.initial, job.x.dtype),
        weight_ih=pointers.to(job.weight_ih),
        weight_hh=pointers.to(job.weight_hh),
        tape=pointers.to(job.tape),
        grad_output=pointers.to(contiguous(job.grad_output)),
        grad_last=pointers.to(job.grad_last),
        grad_x=pointers.to(padded.x),
        grad_initial=pointers.to(padded.initial.zero_()),
        grad_state=pointers.to(padded.state),
        grad_ih=pointers.to(padded.weight_ih),
        grad_hh=pointers.to(padded.weight_hh),
        grad_bias_ih=pointers.to(padded.bias_ih),
        grad_bias_hh=pointers.to(padded.bias_hh),
        has_initial=job.initial is not None,
        for_x=job.for_x,
        for_weights=job.for_weights,
    )
    run_interruptibly(run_backward, 2 * microseconds, team, sizes, tensors, scratch(backward_scratch(sizes)))
    for gradient, written in zip(gradients, padded, strict=True):
        if written is not gradient:
            gradient.copy_(written[..., : gradient.shape[-1]])
    return gradients


def _measure(job: LayerJob | LayerBackwardJob, lines: int) -> tuple[Team, Sizes, float]:
    """The team, the sizes, and the microseconds of a forward pass on one thread."""
    _, steps, inner, features = job.x.shape
    parts, rows, hidden = job.state.shape
    # Fewer than four rows take as long as four, as they wait for the weights to load.
    microseconds = steps * max(rows, 4) * (2 + parts) * hidden * (features + hidden) / _TERMS_PER_MICROSECOND
    team = team_for(microseconds)
    sizes = Sizes(
        steps=steps,
        rows=rows,
        inner=inner,
        features=features,
        hidden=hidden,
        gates=2 + parts,
        itemsize=job.x.itemsize,
        threads=team.size,
        block_rows=_BLOCK_ROWS,
        lines=lines,
        shared_from_bytes=_SHARED_FROM_BYTES,
    )
    return team, sizes, microseconds


def _is_mostly_packing(sizes: Sizes) -> bool:
    return sizes.steps * sizes.rows <= 2 and sizes.gates * sizes.hidden**2 >= _SLOW_TO_PACK


def _in_whole_vectors(tensor: Tensor) -> Tensor:
    """`tensor` if its rows are whole vectors, and else an uninitialised one with longer rows."""
    *leading, width = tensor.shape
    padding = -width % (VECTOR_BYTES // tensor.itemsize)
    return recycled((*leading, width + padding), tensor.dtype) if padding else tensor
