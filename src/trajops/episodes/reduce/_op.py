"""The op behind `Episodes.reduce`."""

from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.episodes.reduce import _torch
from trajops.episodes.reduce._job import Reduction

reduce_op = define_op(
    "reduce_segments",
    Reduction,
    results=Tensor,
    bodies={"torch": _torch.reduce, "numba": f"{__package__}._numba:reduce"},
    fake=None,
)
