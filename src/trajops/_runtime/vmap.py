"""Rules that tell `torch.vmap` how to batch an op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def mapped_first(job: Any, in_dims: Any, size: int) -> Any:
    """The job with the mapped axis in front of every tensor, added to those that have none."""
    return job._make(
        (value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0))
        if isinstance(value, Tensor)
        else value
        for value, dim in zip(job, in_dims, strict=True)
    )


def fold_into_batch(op: Callable[[Any], Any], size: int, in_dims: Any, job: Any) -> tuple[Any, Any]:
    """For an op whose tensors, in and out, all have independent items along axis 0."""
    stacked = mapped_first(job, in_dims, size)
    sizes = stacked[0].shape[:2]
    results = op(job._make(value.flatten(0, 1) if isinstance(value, Tensor) else value for value in stacked))
    if isinstance(results, Tensor):
        return results.unflatten(0, sizes), 0
    return [result.unflatten(0, sizes) for result in results], (0,) * len(results)


def one_at_a_time(op: Callable[[Any], Any], size: int, in_dims: Any, job: Any) -> tuple[Any, Any]:
    """For an op whose calls are large enough to make in a loop."""
    stacked = mapped_first(job, in_dims, size)
    jobs = (
        job._make(value[i] if isinstance(value, Tensor) else value for value in stacked) for i in range(size)
    )
    results = [op(one) for one in jobs]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return [torch.stack(parts) for parts in zip(*results, strict=True)], (0,) * len(results[0])
