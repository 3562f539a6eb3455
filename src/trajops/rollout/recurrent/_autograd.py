"""A whole GRU or LSTM layer as one autograd node, which is the same on every backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend
from trajops._runtime.modes import in_export, is_transformed, needs_gradient
from trajops._runtime.ops import needs_torch_ops
from trajops.rollout.recurrent._modules import Weights
from trajops.rollout.recurrent._op import BackwardJob, ForwardJob, backward_op, forward_op
from trajops.rollout.recurrent._torch import plain_forward, plain_layer

# The job's tensors, in the order in which the Function takes them.
_INPUTS = tuple(name for name in ForwardJob._fields if name != "taped")


def layer(
    kind: str,
    x: Tensor,
    starts: Tensor,
    state: Sequence[Tensor],
    initial: Sequence[Tensor] | None,
    weights: Weights,
) -> tuple[Tensor, Sequence[Tensor]]:
    """`plain_layer`, through the ops if they cover it."""
    if kind not in ("gru", "lstm") or weights.weight_hr is not None or x.numel() == 0 or needs_torch_ops():
        return plain_layer(kind, x, starts, state, initial, weights)
    at_start = None if initial is None else torch.cat(tuple(initial))
    if needs_gradient(x, *state, at_start, *weights) and not in_export():
        # `cat` copies even one part, so the caller may overwrite the state before the backward pass.
        output, last = _Layer.apply(x, starts, torch.cat(tuple(state)), at_start, *weights[:4])
    else:
        output, last, _ = forward_op(ForwardJob(x, starts, joined(state), at_start, *weights[:4], False))
    # Copies, as autograd lets nobody change one of several views in place.
    return output, (last,) if kind == "gru" else (last[:1].clone(), last[1:].clone())


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


class _Layer(torch.autograd.Function):
    """It needs no `setup_context` or vmap rule, as a transform takes `plain_layer`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.backend = chosen_backend()
        output, last, tape = forward_op(ForwardJob._make((*inputs, True)))
        ctx.save_for_backward(*inputs, tape)
        return output, last

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_last: Tensor) -> tuple[Tensor | None, ...]:
        *saved, tape = ctx.saved_tensors
        inputs = dict(zip(_INPUTS, saved, strict=True))
        wanted = [name for name, needed in zip(_INPUTS, ctx.needs_input_grad, strict=True) if needed]
        if torch.is_grad_enabled() or is_transformed():
            gradients = _differentiable_gradients(inputs, wanted, grad_output, grad_last)
        else:
            del inputs["bias_ih"], inputs["bias_hh"]
            job = BackwardJob(
                **inputs,
                tape=tape,
                grad_output=grad_output,
                grad_last=grad_last,
                for_x="x" in wanted,
                for_weights=any(name in Weights._fields for name in wanted),
            )
            gradients = backward_op(job, ctx.backend)._asdict()
            if "initial" in wanted:
                gradients["initial"] = gradients["initial"].sum(1, keepdim=True)
        return tuple(gradients[name] if name in wanted else None for name in _INPUTS)


def _differentiable_gradients(
    inputs: dict[str, Any], wanted: list[str], grad_output: Tensor, grad_last: Tensor
) -> dict[str, Tensor]:
    """For `create_graph=True` and transforms of a backward pass: autograd follows the portable layer."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that each gets its own partial derivative even if one input was computed from another.
        aliases = {name: inputs[name].view_as(inputs[name]) for name in wanted}
        results = plain_forward(ForwardJob(**inputs | aliases, taped=False))
        gradients = torch.autograd.grad(
            results, list(aliases.values()), (grad_output, grad_last), create_graph=create_graph
        )
    return dict(zip(wanted, gradients, strict=True))
