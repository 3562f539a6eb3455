"""The job of `Episodes.reduce`. It knows only the segments that flags can show, so none is empty."""

from typing import NamedTuple

import torch
from torch import Tensor


class Reduction(NamedTuple):
    x: Tensor
    flags: Tensor
    are_dones: bool  # Else the flags are starts.
    time_dim: int
    how: str  # Any but "mean".

    def result_dtype(self) -> torch.dtype:
        is_integer = not (self.x.is_floating_point() or self.x.is_complex())
        return torch.int64 if is_integer and self.how == "sum" else self.x.dtype
