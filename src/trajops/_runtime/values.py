"""Checks of a tensor's values: indices, flags, choices of environments, and any other rule.

They are ops, so that they see the values under `torch.compile` and `vmap` too. They raise on the CPU only, as
elsewhere the host would wait. Use a check's result: a compiler drops an op whose result is unused.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_tensor, describe
from trajops._runtime.modes import in_onnx_export, is_eager, is_recorded
from trajops._runtime.ops import define_op, needs_torch_ops
from trajops._runtime.threads import one_thread, would_hang
from trajops._runtime.vmap import mapped_first


class _Indices(NamedTuple):
    values: Tensor
    name: str
    lowest: int
    highest: int


class _Refusal(NamedTuple):
    wrong: Tensor
    shown: Tensor | None
    message: str


def checked_indices(name: str, values: Tensor, lowest: int, highest: int) -> Tensor:
    """A copy of `values`. One out of range raises on the CPU, and is clamped elsewhere."""
    return _indices_op(_Indices(values, name, lowest, highest))


def refuse(
    wrong: Tensor, message: str, values: Tensor, fill: float, *, shown: Tensor | None = None
) -> Tensor:
    """`values`, if no flag of `wrong` is set. Else the CPU raises, and other devices put `fill` at the flags.

    In `message`, `{at}` stands for the index of the first flag, and `{value}` for the entry of `shown` there.
    """
    if wrong.is_cpu:
        job = _Refusal(wrong, shown, message)
        if is_eager(wrong):
            _raise_if_wrong(job)
            return values
        if not (is_recorded() and needs_torch_ops()):  # Such a graph must run without trajops.
            wrong = _refusal_op(job)
    return values.masked_fill(wrong, fill)  # jit.trace takes no bool as `fill`.


def as_flags(
    name: str,
    value: TensorLike,
    device: torch.device | None = None,
    shape: Sequence[int] | None = None,
    *,
    copy: bool = False,
) -> Tensor:
    """A bool tensor that is true where `value` is not zero. It may share `value`'s memory, unless `copy`.

    If a `shape` is given, the flags must have it, with or without a last axis of size 1.
    """
    if would_hang():
        with one_thread():
            return as_flags(name, value, device, shape, copy=copy)
    flags = as_tensor(name, value, device, share=True)
    if shape is not None and flags.shape != tuple(shape):
        if flags.shape != (*shape, 1):
            raise ValueError(f"{name} must have shape {list(shape)}, got {describe(flags)}")
        flags = flags.squeeze(-1)
    if flags.dtype == torch.bool:
        return (flags.clone() if flags.is_contiguous() else flags.contiguous()) if copy else flags
    if not (flags.is_floating_point() and flags.is_cpu):
        return flags != 0
    flags = flags.detach()
    message = (
        f"{name} must be true or false, got {{value}} at index {{at}}. "
        "Give discounts as gamma, and compare probabilities with a threshold"
    )
    return refuse(flags != flags.trunc(), message, flags != 0, 1, shown=flags)


def check_envs(envs: TensorLike | None, count: int, device: torch.device) -> Tensor:
    """Some of `count` environments, as a bool mask `[count]` or as int64 ids `[n]`. None is all of them."""
    if envs is None:
        return torch.ones(count, dtype=torch.bool, device=device)
    chosen = as_tensor("envs", envs)
    if isinstance(envs, list | tuple | range) and not envs:
        chosen = chosen.long()
    if chosen.dtype == torch.bool:
        if chosen.shape != (count,):
            raise ValueError(f"envs as a mask must have shape [{count}], got {describe(chosen)}")
        return chosen if chosen.device == device else chosen.to(device)
    if chosen.dtype != torch.int64:
        raise TypeError(f"envs must be a bool mask or int64 ids, got {describe(chosen)}")
    if chosen.ndim > 1:
        raise ValueError(f"envs must be one id or a list of them, got {describe(chosen)}")
    if chosen.is_cpu:  # Elsewhere the check would clamp a wrong id, and so choose another environment.
        chosen = checked_indices("envs", chosen, 0, count - 1)
    return chosen.to(device).reshape(-1)


def mask_of(envs: Tensor, count: int) -> Tensor:
    """What `check_envs` gave, as a mask."""
    return envs if envs.dtype == torch.bool else spread(envs, torch.ones_like(envs, dtype=torch.bool), count)


def spread(ids: Tensor, values: Tensor, count: int) -> Tensor:
    """`[count]`, zero but at `ids`. An id out of range goes to a spare slot."""
    slots = torch.where((ids >= 0) & (ids < count), ids, count)
    return values.new_zeros(count + 1).scatter_(0, slots, values)[:count]


def _check_indices(job: _Indices) -> Tensor:
    values, name, lowest, highest = job
    clamped = values.clamp(lowest, highest).contiguous()
    if values.is_cpu and not in_onnx_export() and not clamped.equal(values):
        raise ValueError(
            f"{name} must be from {lowest} to {highest}, got {int(values[clamped != values][0])}"
        )
    return clamped


def _raise_if_wrong(job: _Refusal) -> None:
    if job.wrong.numel() and job.wrong.view(torch.uint8).max().item():  # `any` takes 15 times as long.
        at = job.wrong.nonzero()[0].tolist()
        value = None if job.shown is None else f"{float(job.shown[tuple(at)]):g}"
        raise ValueError(job.message.format(at=at, value=value))


def _no_flags(job: _Refusal) -> Tensor:
    _raise_if_wrong(job)
    return job.wrong.new_zeros(job.wrong.shape)


def _as_more_flags(op: Any, size: int, in_dims: Any, job: _Refusal) -> tuple[Tensor, int]:
    return op(mapped_first(job, in_dims, size)), 0


_indices_op = define_op(
    "checked_indices",
    _Indices,
    results=Tensor,
    bodies={"torch": _check_indices},
    fake=lambda job: job.values.new_empty(job.values.shape),
    vmap=lambda op, size, in_dims, job: (op(job), in_dims.values),
)
_refusal_op = define_op(
    "refuse",
    _Refusal,
    results=Tensor,
    bodies={"torch": _no_flags},
    fake=lambda job: job.wrong.new_empty(job.wrong.shape),
    vmap=_as_more_flags,
)
