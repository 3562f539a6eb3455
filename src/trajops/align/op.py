"""The ops behind every alignment: their jobs, the steps that count, and what their bodies share.

`align` takes an `AlignJob`. `x` and `y` are [B, N, D] and [B, M, D], both float32 or both float64, in any
strides. `cost` is "sqeuclidean", "euclidean" or "manhattan"; or it is "given", `x` holds the costs
[B, N, M], and `y` is None. `gamma` 0 is hard DTW. A `band` of None keeps every cell. The last four fields are
`soft_dtw`'s.

`values` is [B], in `wide_dtype`, so that a divergence can subtract before it rounds. `mode` says what else:

    "value"      nothing: unused results are [B, 0]
    "gradient"   the values' gradients in x and in y (not with given costs)
    "alignment"  in x_result, each cell's probability, [B, N, M]
    "weights"    in x_result, the gradient in the costs, which is the alignment but for "symmetric2"
    "path"       in x_result, int64 [B, N + M - 1]: the best path's row on each anti-diagonal, or -1

Padding is never read, and its results are 0. A pair with no path has the value inf and results of 0. A pair
has the value NaN, and NaN for gradients and alignment, if its series hold a NaN or a given cost in its band
is NaN or -inf. A length out of range raises on a CPU, and gives NaN elsewhere.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops._runtime.ops import define_op
from trajops._runtime.vmap import fold_into_batch, one_at_a_time
from trajops.align.series import check_lengths, within

# How far back in x and in y a cell's predecessors lie, in the order in which they win ties.
MOVES = {
    "symmetric1": ((1, 1), (1, 0), (0, 1)),
    "symmetric2": ((1, 1), (1, 0), (0, 1)),
    "asymmetric": ((1, 1), (1, 0), (1, 2)),
    "monotonic": ((1, 1), (0, 1)),
}


_DENSE = "alignment", "weights"

Cost: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]


class Options(NamedTuple):
    """An alignment's checked options, as `soft_dtw` describes them, and the backend of the call."""

    cost: Any  # A name or a function; in `Pairs`, always a name.
    gamma: Any  # A float, 0 for hard DTW; or, but not in `Pairs`, a 0-d tensor.
    band: int | None
    pattern: str
    penalty: float
    open_begin: bool
    open_end: bool
    backend: str


class AlignJob(NamedTuple):
    """`Pairs` as the dispatcher takes them, flat, and a mode."""

    x: Tensor
    y: Tensor | None
    x_lengths: Tensor | None
    y_lengths: Tensor | None
    cost: str
    gamma: float
    band: int | None
    mode: str
    pattern: str = "symmetric1"
    penalty: float = 0.0
    open_begin: bool = False
    open_end: bool = False


def is_plain(steps: Options | AlignJob) -> bool:
    return steps.pattern == "symmetric1" and not (steps.penalty or steps.open_begin or steps.open_end)


def is_symmetric(steps: Options) -> bool:
    """Whether x and y may change places."""
    return steps.pattern in ("symmetric1", "symmetric2") and not (steps.open_begin or steps.open_end)


class AlignResults(NamedTuple):
    values: Tensor
    x_result: Tensor
    y_result: Tensor


class Pairs(NamedTuple):
    """What to align. Autograd Functions take its fields as their first arguments."""

    x: Tensor
    y: Tensor | None
    x_lengths: Tensor | None
    y_lengths: Tensor | None
    options: Options

    def job(self, mode: str) -> AlignJob:
        x, y, x_lengths, y_lengths, (cost, gamma, band, *steps, _) = self
        mode = "alignment" if mode == "weights" and self.options.pattern != "symmetric2" else mode
        return AlignJob._make((x, y, x_lengths, y_lengths, cost, gamma, band, mode, *steps))

    def run(self, mode: str) -> AlignResults:
        """The op's results, which have no derivative."""
        return align(self.job(mode), self.options.backend)

    def with_costs(self, costs: Tensor) -> "Pairs":
        return Pairs(costs, None, self.x_lengths, self.y_lengths, self.options._replace(cost="given"))

    def save(self, ctx: Any) -> None:
        ctx.save_for_backward(self.x, self.y, self.x_lengths, self.y_lengths)
        ctx.options = self.options

    @staticmethod
    def saved_in(ctx: Any) -> "Pairs":
        x, y, x_lengths, y_lengths = ctx.saved_tensors
        return Pairs(x, y, x_lengths, y_lengths, ctx.options)


class TangentJob(NamedTuple):
    """The derivative along `direction` of the alignment of float64 `costs`, with plain steps."""

    costs: Tensor
    direction: Tensor
    x_lengths: Tensor | None
    y_lengths: Tensor | None
    gamma: float
    band: int | None


class BlockJob(NamedTuple):
    """Hard DTW of every x with every y, [P, Q]."""

    x: Tensor
    y: Tensor
    x_lengths: Tensor | None
    y_lengths: Tensor | None
    cost: str
    band: int | None
    mirrored: bool  # Whether x is y.
    limits: Tensor | None = None  # [P]: a value above it may come as inf, and so may the NaN of a NaN in x.


def padded_sizes(x: Tensor, y: Tensor | None) -> tuple[int, int, int]:
    """B, N and M."""
    batch, rows, last = x.shape
    return batch, rows, last if y is None else y.shape[1]


def band_width(band: int | None, rows: int, columns: int) -> int:
    """At most the longer side, which keeps every cell."""
    return max(rows, columns) if band is None else min(band, max(rows, columns))


def new_results(
    job: AlignJob, empty: Callable[[Sequence[int], torch.dtype], Tensor] | None = None
) -> AlignResults:
    """Contiguous, and from `empty` if it is given."""
    x, y, mode = job.x, job.y, job.mode
    batch, rows, columns = padded_sizes(x, y)
    x_shape: Sequence[int] = (batch, 0)
    y_shape = x_shape
    if mode == "gradient" and y is not None:
        x_shape, y_shape = x.shape, y.shape
    elif mode != "value":
        x_shape = (batch, rows + columns - 1) if mode == "path" else (batch, rows, columns)
    empty = empty or (lambda shape, dtype: x.new_empty(shape, dtype=dtype))
    return AlignResults(
        values=empty((batch,), wide_dtype(x.device)),
        x_result=empty(x_shape, torch.int64 if mode == "path" else x.dtype),
        y_result=empty(y_shape, x.dtype),
    )


def check_job(job: AlignJob) -> None:
    """The checks that every body begins with."""
    sizes = _, rows, columns = padded_sizes(job.x, job.y)
    check_lengths("x_lengths", job.x_lengths, rows)
    check_lengths("y_lengths", job.y_lengths, columns)
    if job.mode in _DENSE:
        check_dense_fits("an alignment", sizes, job.x.itemsize, job.x.device)


def check_dense_fits(what: str, sizes: Sequence[int], cell_bytes: int, device: torch.device) -> None:
    cells = " x ".join(f"{int(size):,}" for size in sizes)
    check_fits(f"{what} of {cells} cells", math.prod(sizes) * cell_bytes, device)


def settle_non_finite(job: AlignJob, results: AlignResults) -> None:
    """In place, give the pairs whose value is inf or NaN the gradients or the alignment that go with it."""
    values, x_result, y_result = results
    settled: dict[str, list[tuple[Tensor, Tensor | None, Tensor | None]]] = {
        "gradient": [(x_result, job.x_lengths, None), (y_result, job.y_lengths, None)],
        **{mode: [(x_result, job.x_lengths, job.y_lengths)] for mode in _DENSE},
    }
    for result, rows, columns in settled.get(job.mode, []):
        is_nan = values.isnan()[:, None, None]
        if rows is not None:
            is_nan = is_nan & within(rows, result.shape[1])[:, :, None]
        if columns is not None:
            is_nan = is_nan & within(columns, result.shape[2])[:, None, :]
        result.masked_fill_(~values.isfinite()[:, None, None], 0).masked_fill_(is_nan, math.nan)


align = define_op(
    "align",
    AlignJob,
    results=AlignResults,
    bodies={
        "torch": "trajops.align.portable:align",
        "numba": "trajops.align.cpu.body:align",
        "triton": "trajops.align.gpu.tiles:align",
    },
    fake=new_results,
    vmap=fold_into_batch,
    on_host=True,
)
alignment_tangent = define_op(
    "alignment_tangent",
    TangentJob,
    results=Tensor,
    bodies={
        "torch": "trajops.align.second_order:tangent",
        "numba": "trajops.align.cpu.tangent:tangent",
    },
    fake=lambda job: job.costs.new_empty(job.costs.shape),
    vmap=fold_into_batch,
    on_host=torch.float64,
)
hard_block = define_op(
    "hard_block",
    BlockJob,
    results=Tensor,
    bodies={
        "torch": "trajops.align.portable:hard_block",
        "numba": "trajops.align.cpu.across.all_pairs:hard_block",
    },
    fake=lambda job: job.x.new_empty(job.x.shape[0], job.y.shape[0]),
    vmap=one_at_a_time,
    on_host=True,
)
