"""A GRU or LSTM layer: its forward and backward jobs, its portable body, and its autograd node.

    GRU    r, z = sigmoid(W x + U h + b)    n = tanh(W x + b + r * (U h + b'))    h = (1 - z) * n + z * h
    LSTM   i, f, o = sigmoid(W x + U h + b)    g = tanh(W x + U h + b)    c = f * c + i * g    h = o * tanh(c)

Each gate has its own W, U and b. Before a step that starts an episode, the state is reset.

The *tape* is what the backward pass needs of each step, `[rows, T, 5, hidden]`: r, z, n, the state's share of
n and the previous h for a GRU; i, f, g, o and the previous c for an LSTM. The output is not needed, so the
caller may change it in place. All bodies write the same tape, so each can follow another's forward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

from trajops._runtime.dtypes import without_autocast
from trajops._runtime.modes import is_transformed
from trajops._runtime.ops import Derivative, define_op
from trajops.rollout.recurrent.modules import Weights

TAPE_SLOTS = 5
# A step's four sums lie side by side: i, f, g, o, or r, z, the input's share of n, the state's share of n.
SLOTS = 4

Allocator: TypeAlias = Callable[[Sequence[int], torch.dtype], Tensor]


class LayerJob(NamedTuple):
    x: Tensor  # [outer, T, inner, features], not empty. There are outer * inner rows.
    starts: Tensor  # [outer, T, inner]
    state: Tensor  # [parts, rows, hidden]: h, and for an LSTM c.
    initial: Tensor | None  # [parts, 1, hidden]: the state at a start. None is zero.
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    taped: bool


class LayerResults(NamedTuple):
    output: Tensor
    last: Tensor  # The state after the last step.
    tape: Tensor  # Of no steps, unless the job is `taped`.


class LayerBackwardJob(NamedTuple):
    x: Tensor
    starts: Tensor
    state: Tensor
    initial: Tensor | None
    weight_ih: Tensor
    weight_hh: Tensor
    tape: Tensor
    grad_output: Tensor
    grad_last: Tensor
    for_x: bool
    for_weights: bool


class LayerGradients(NamedTuple):
    """A gradient that the job does not ask for is empty."""

    x: Tensor
    state: Tensor
    initial: Tensor  # Each row's part, shaped as the state.
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor


def new_results(job: LayerJob, empty: Allocator | None = None) -> LayerResults:
    """Contiguous, and from `empty` if it is given."""
    outer, steps, inner, _ = job.x.shape
    parts, rows, hidden = job.state.shape
    empty, dtype = empty or _like(job.x), job.x.dtype
    return LayerResults(
        empty((outer, steps, inner, hidden), dtype),
        empty((parts, rows, hidden), dtype),
        empty((rows, steps if job.taped else 0, TAPE_SLOTS, hidden), dtype),
    )


def _like(x: Tensor) -> Allocator:
    return lambda shape, _: x.new_empty(shape)


def new_gradients(job: LayerBackwardJob, empty: Allocator | None = None) -> LayerGradients:
    """Contiguous, and from `empty` if it is given."""
    units = job.weight_hh.shape[0] if job.for_weights else 0
    shapes = (
        job.x.shape if job.for_x else (0,),
        job.state.shape,
        (0,) if job.initial is None else job.state.shape,
        (units, job.weight_ih.shape[1]),
        (units, job.weight_hh.shape[1]),
        (units,),
        (units,),
    )
    return LayerGradients._make((empty or _like(job.x))(shape, job.x.dtype) for shape in shapes)


def plain_layer(
    kind: str,
    x: Tensor,
    starts: Tensor,
    state: Sequence[Tensor],
    initial: Sequence[Tensor] | None,
    weights: Weights,
    tape: Tensor | None = None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """The output and the last state, for `x` `[outer, T, inner, features]` and states `[1, rows, width]`."""
    outer, _, inner, _ = x.shape
    resets = starts.transpose(0, 1).flatten(1).unsqueeze(-1)
    state = [part[0] for part in state]
    at_start = [part.new_zeros(()) for part in state] if initial is None else [part[0] for part in initial]
    outputs = []
    with without_autocast(x):
        inputs = linear(x.transpose(0, 1).flatten(1, 2), weights.weight_ih, weights.bias_ih)
        # Indexing by step would fill a whole gradient with zeros at each step; `unbind` does not.
        for step, (from_input, reset) in enumerate(zip(inputs.unbind(), resets.unbind(), strict=True)):
            state = [torch.where(reset, *pair) for pair in zip(at_start, state, strict=True)]
            state, record = _step(kind, from_input, state, weights)
            outputs.append(state[0].unflatten(0, (outer, inner)))
            if tape is not None:
                tape[:, step] = torch.stack(record, 1)
        return torch.stack(outputs, 1), [part[None].clone() for part in state]


def _step(
    kind: str, from_input: Tensor, state: Sequence[Tensor], weights: Weights
) -> tuple[list[Tensor], list[Tensor]]:
    """The next state, and the step's record for the tape."""
    from_state = linear(state[0], weights.weight_hh, weights.bias_hh)
    if kind == "gru":
        (xr, xz, xn), (hr, hz, hn) = from_input.chunk(3, -1), from_state.chunk(3, -1)
        r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
        n = torch.addcmul(xn, r, hn).tanh()
        return [torch.addcmul(n, z, state[0] - n)], [r, z, n, hn, state[0]]
    total = from_input + from_state
    if kind == "lstm":
        i, f, g, o = total.chunk(4, -1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c = torch.addcmul(f * state[1], i, g)
        h = o * c.tanh()
        return [h if weights.weight_hr is None else linear(h, weights.weight_hr), c], [i, f, g, o, state[1]]
    return [total.tanh() if kind == "tanh" else total.relu()], []


def plain_forward(job: LayerJob, tape: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A job's output and last state."""
    kind = "lstm" if len(job.state) == 2 else "gru"
    weights = Weights(job.weight_ih, job.weight_hh, job.bias_ih, job.bias_hh)
    initial = None if job.initial is None else job.initial.split(1)
    output, last = plain_layer(kind, job.x, job.starts, job.state.split(1), initial, weights, tape)
    return output, torch.cat(tuple(last))


def forward(job: LayerJob) -> LayerResults:
    _, rows, hidden = job.state.shape
    tape = job.x.new_empty(rows, job.x.shape[1] if job.taped else 0, TAPE_SLOTS, hidden)
    output, last = plain_forward(job, tape if job.taped else None)
    return LayerResults(output.contiguous(), last.contiguous(), tape)


def backward(job: LayerBackwardJob) -> LayerGradients:
    outer, steps, inner, _ = job.x.shape
    parts, _, hidden = job.state.shape
    tape = job.tape.unflatten(0, (outer, inner)).transpose(1, 2)  # [outer, T, inner, slots, hidden]
    resets = job.starts.unsqueeze(-1)
    deltas = job.x.new_empty(outer, steps, inner, SLOTS * hidden)
    grad_state = list(job.grad_last.unflatten(1, (outer, inner)))
    grad_initial = job.x.new_zeros(parts, outer, inner, hidden)
    step_backward = _lstm_backward if parts == 2 else _gru_backward
    with without_autocast(job.x):
        for step in reversed(range(steps)):
            grad_state[0] = grad_state[0] + job.grad_output[:, step]
            deltas[:, step], grad_state = step_backward(tape[:, step].unbind(-2), grad_state, job.weight_hh)
            if job.initial is not None:
                grad_initial += torch.where(resets[:, step], torch.stack(grad_state), 0)
            grad_state = [torch.where(resets[:, step], 0, part) for part in grad_state]

        *_, o, previous = tape.unbind(-2)
        if parts == 2:  # The previous h is not on an LSTM's tape, but its o and its c are.
            first = job.state[0].reshape(outer, 1, inner, hidden)
            previous = torch.cat([first, o[:, :-1] * previous[:, 1:].tanh()], 1)
            previous = torch.where(resets, 0 if job.initial is None else job.initial[0], previous)
        grad_first = torch.stack(grad_state).flatten(1, 2)
    return gradients_from_deltas(
        job, deltas.flatten(0, 2), previous.flatten(0, 2), grad_first, grad_initial.flatten(1, 2)
    )


def _gru_backward(
    record: Sequence[Tensor], grad_state: Sequence[Tensor], weight_hh: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The step's deltas, and the gradient of the state before it."""
    (r, z, n, hn, previous), (dh,) = record, grad_state
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz, dhn = dn * hn * r * (1 - r), dh * (previous - n) * z * (1 - z), dn * r
    return torch.cat([dr, dz, dn, dhn], -1), [torch.addcmul(torch.cat([dr, dz, dhn], -1) @ weight_hh, dh, z)]


def _lstm_backward(
    record: Sequence[Tensor], grad_state: Sequence[Tensor], weight_hh: Tensor
) -> tuple[Tensor, list[Tensor]]:
    (i, f, g, o, previous), (dh, dc) = record, grad_state
    squashed = torch.addcmul(f * previous, i, g).tanh()
    dc = torch.addcmul(dc, dh * o, 1 - squashed * squashed)
    di, df = dc * g * i * (1 - i), dc * previous * f * (1 - f)
    deltas = torch.cat([di, df, dc * i * (1 - g * g), dh * squashed * o * (1 - o)], -1)
    return deltas, [deltas @ weight_hh, dc * f]


def gradients_from_deltas(
    job: LayerBackwardJob, deltas: Tensor, previous_h: Tensor, grad_state: Tensor, grad_initial: Tensor
) -> LayerGradients:
    """The part of a backward pass that needs no loop over time.

    `deltas` are the gradients of the gates' sums, and `previous_h` is what each step multiplied by weight_hh.
    Both have a row for each of `[outer, T, inner]`.
    """
    gradients = new_gradients(job)
    units, hidden = job.weight_hh.shape
    gradients.state.copy_(grad_state)
    if job.initial is not None:
        gradients.initial.copy_(grad_initial)
    # With `out`, a product ignores autocast.
    if job.for_x:
        torch.mm(deltas[:, :units], job.weight_ih, out=gradients.x.flatten(0, 2))
    if job.for_weights:
        totals = deltas.sum(0)
        torch.mm(deltas[:, :units].T, job.x.flatten(0, 2), out=gradients.weight_ih)
        gradients.bias_ih.copy_(totals[:units])
        # The state's share of the last gate has the last slot.
        for gates in (slice(units - hidden), slice(-hidden, None)):
            torch.mm(deltas[:, gates].T, previous_h, out=gradients.weight_hh[gates])
            gradients.bias_hh[gates] = totals[gates]
    return gradients


def layer(
    kind: str,
    x: Tensor,
    starts: Tensor,
    state: Sequence[Tensor],
    initial: Sequence[Tensor] | None,
    weights: Weights,
) -> tuple[Tensor, Sequence[Tensor]]:
    """`plain_layer`, through the ops if they cover it."""
    if kind not in ("gru", "lstm") or weights.weight_hr is not None or x.numel() == 0:
        return plain_layer(kind, x, starts, state, initial, weights)
    at_start = None if initial is None else torch.cat(tuple(initial))
    # `cat` copies even one part, so the caller may overwrite the state before the backward pass.
    before = state[0] if kind == "gru" and not torch.is_grad_enabled() else torch.cat(tuple(state))
    output, last, *_ = forward_op(LayerJob(x, starts, before, at_start, *weights[:4], False))
    # Copies, as autograd lets nobody change one of several views in place.
    return output, (last,) if kind == "gru" else (last[:1].clone(), last[1:].clone())


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


_INPUTS = tuple(name for name in LayerJob._fields if name not in ("starts", "taped"))


def _saving(job: LayerJob, wanted: Sequence[bool]) -> tuple[tuple, tuple, Sequence[bool]]:
    output, last, tape = forward_op(job._replace(taped=True))
    return (output, last), (*job[:-1], tape), wanted


def _vjp(saved: tuple, wanted: Sequence[bool], backend: str, *grads: Tensor) -> list[Tensor | None]:
    job, tape = LayerJob._make((*saved[:-1], False)), saved[-1]
    names = [name for name, needed in zip(_INPUTS, wanted, strict=True) if needed]
    if torch.is_grad_enabled() or is_transformed():
        gradients = _differentiable_gradients(job, names, grads)
    else:
        needs = "x" in names, any(name in Weights._fields for name in names)
        gradients = backward_op(LayerBackwardJob._make((*job[:6], tape, *grads, *needs)), backend)._asdict()
        if "initial" in names:
            gradients["initial"] = gradients["initial"].sum(1, keepdim=True)
    return [gradients.get(name) for name in _INPUTS]


def _differentiable_gradients(job: LayerJob, names: list[str], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    """For `create_graph=True` and transforms of a backward pass: autograd follows the portable layer."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that each gets its own partial derivative even if one input was computed from another.
        aliases = {name: getattr(job, name).view_as(getattr(job, name)) for name in names}
        results = plain_forward(job._replace(**aliases))
        gradients = torch.autograd.grad(results, list(aliases.values()), grads, create_graph=create_graph)
    return dict(zip(names, gradients, strict=True))


_CPU, _GPU = "trajops.rollout.recurrent.cpu", "trajops.rollout.recurrent.gpu"
forward_op = define_op(
    "recurrent_forward",
    LayerJob,
    results=LayerResults,
    bodies={"torch": forward, "numba": f"{_CPU}.forward:forward", "triton": f"{_GPU}:forward"},
    fake=new_results,
    derivative=Derivative(_INPUTS, _saving, _vjp),
)
backward_op = define_op(
    "recurrent_backward",
    LayerBackwardJob,
    results=LayerGradients,
    bodies={"torch": backward, "numba": f"{_CPU}.backward:backward", "triton": f"{_GPU}:backward"},
    fake=new_gradients,
)
