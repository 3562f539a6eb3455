"""Seeded inputs that hold the same numbers in every dtype and on every device."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from trajops import Episodes

Scale: TypeAlias = Literal["interpreter", "cpu", "gpu"]
Case: TypeAlias = Callable[["Inputs"], list[Tensor]]


class Inputs:
    def __init__(self, scale: Scale, dtype: torch.dtype, device: torch.device) -> None:
        self.scale, self.dtype, self.device = scale, dtype, device
        self._generator = torch.Generator().manual_seed(0)

    def size(self, interpreter: int, cpu: int, gpu: int) -> int:
        """Enough for two programs, for several threads, and to fill a GPU."""
        return {"interpreter": interpreter, "cpu": cpu, "gpu": gpu}[self.scale]

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self.device, self.dtype)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator).to(self.device)

    def flags(self, one_in: int, *shape: int) -> Tensor:
        return self.integers(one_in, *shape) == 0

    def episodes(self, *shape: int, time_dim: int = 0) -> Episodes:
        first = self.flags(2, *(size for axis, size in enumerate(shape) if axis != time_dim))
        return Episodes.from_dones(self.flags(12, *shape), time_dim=time_dim, first=first)

    def with_gradients(self, results: list[Tensor], *leaves: Tensor) -> list[Tensor]:
        upstream = [self.floats(*result.shape) for result in results]
        return [*results, *torch.autograd.grad(results, leaves, upstream)]
