"""The layer in plain torch ops, which have every derivative, and the portable bodies of the two ops."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from trajops._runtime.dtypes import without_autocast
from trajops.rollout.recurrent._modules import Weights
from trajops.rollout.recurrent._op import (
    SLOTS,
    TAPE_SLOTS,
    BackwardJob,
    ForwardJob,
    Gradients,
    Results,
    new_gradients,
)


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


def plain_forward(job: ForwardJob, tape: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A job's output and last state."""
    kind = "lstm" if len(job.state) == 2 else "gru"
    weights = Weights(job.weight_ih, job.weight_hh, job.bias_ih, job.bias_hh)
    initial = None if job.initial is None else job.initial.split(1)
    output, last = plain_layer(kind, job.x, job.starts, job.state.split(1), initial, weights, tape)
    return output, torch.cat(tuple(last))


def forward(job: ForwardJob) -> Results:
    _, rows, hidden = job.state.shape
    tape = job.x.new_empty(rows, job.x.shape[1] if job.taped else 0, TAPE_SLOTS, hidden)
    output, last = plain_forward(job, tape if job.taped else None)
    return Results(output.contiguous(), last.contiguous(), tape)


def backward(job: BackwardJob) -> Gradients:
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
    job: BackwardJob, deltas: Tensor, previous_h: Tensor, grad_state: Tensor, grad_initial: Tensor
) -> Gradients:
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
