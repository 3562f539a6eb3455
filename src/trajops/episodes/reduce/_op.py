"""The op behind `Episodes.reduce`. It knows only the segments that flags can show, so none is empty."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.ops import define_op


class Reduction(NamedTuple):
    x: Tensor
    flags: Tensor
    are_dones: bool  # Else the flags are starts.
    time_dim: int
    how: str  # Any but "mean".

    def result_dtype(self) -> torch.dtype:
        is_integer = not (self.x.is_floating_point() or self.x.is_complex())
        return torch.int64 if is_integer and self.how == "sum" else self.x.dtype


reduce_op = define_op(
    "reduce_segments",
    Reduction,
    results=Tensor,
    bodies={"torch": f"{__package__}._torch:reduce", "numba": f"{__package__}._numba:reduce"},
    fake=None,
)
