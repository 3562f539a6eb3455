"""The registered op behind every alignment, and what its bodies share.

    align(x, y, x_lengths, y_lengths, cost, gamma, band, want) -> (values, x_result, y_result)

`x` and `y` are [B, N, D] and [B, M, D], both float32 or float64, in any strides. `cost` is "sqeuclidean",
"euclidean" or "manhattan"; or it is "given", `x` holds the costs [B, N, M], and `y` is None. `gamma` 0 is
hard DTW, whose ties go diagonal, up, left. `band` is at most max(N, M), which keeps every cell.

`values` is [B], in `wide_dtype`, so that a divergence can subtract before it rounds. `want` says what else:

    "value"      nothing: unused results are [B, 0]
    "gradient"   the values' gradients in x and in y (not with given costs)
    "alignment"  in x_result, each cell's share of all paths, [B, N, M]: the gradient in the costs
    "path"       in x_result, int64 [B, N + M - 1]: the best path's row on each anti-diagonal, or -1

Padding is never read, and its results are 0. A pair with no path has the value inf and results of 0. A pair
has the value NaN, and NaN for gradients and alignment, if its series hold a NaN or a given cost in its band
is NaN or -inf. A length out of range raises on a CPU, and gives NaN elsewhere.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops._runtime.ops import define_op, fold_into_batch, one_at_a_time, run_body
from trajops.align._series import check_lengths, within

KERNELS = ("numba", "triton")


def padded_sizes(x: Tensor, y: Tensor | None) -> tuple[int, int, int]:
    """B, N and M."""
    batch, rows, last = x.shape
    return batch, rows, last if y is None else y.shape[1]


def new_results(
    x: Tensor, y: Tensor | None, want: str, empty: Callable[..., Tensor] = torch.empty
) -> tuple[Tensor, Tensor, Tensor]:
    """Uninitialised and contiguous."""
    batch, rows, columns = padded_sizes(x, y)
    x_shape: Sequence[int] = (batch, 0)
    y_shape = x_shape
    if want == "gradient" and y is not None:
        x_shape, y_shape = x.shape, y.shape
    elif want != "value":
        x_shape = (batch, rows + columns - 1) if want == "path" else (batch, rows, columns)
    dtype, device = x.dtype, x.device
    # By name, a size is parsed in half the time.
    return (
        empty(size=(batch,), dtype=wide_dtype(device), device=device),
        empty(size=x_shape, dtype=torch.int64 if want == "path" else dtype, device=device),
        empty(size=y_shape, dtype=dtype, device=device),
    )


def check_call(
    x: Tensor, y: Tensor | None, x_lengths: Tensor | None, y_lengths: Tensor | None, want: str
) -> None:
    """The checks that every body begins with."""
    batch, rows, columns = padded_sizes(x, y)
    check_lengths("x_lengths", x_lengths, rows)
    check_lengths("y_lengths", y_lengths, columns)
    if want == "alignment":
        check_dense_fits("an alignment", batch, rows, columns, x.dtype.itemsize, x.device)


def check_dense_fits(
    what: str, batch: int, rows: int, columns: int, cell_bytes: int, device: torch.device
) -> None:
    check_fits(
        f"{what} of {batch:,} x {rows:,} x {columns:,} cells", batch * rows * columns * cell_bytes, device
    )


def settle_non_finite(
    results: tuple[Tensor, Tensor, Tensor], x_lengths: Tensor | None, y_lengths: Tensor | None, want: str
) -> None:
    """In place, give the pairs whose value is inf or NaN the gradients or the alignment that go with it."""
    values, x_result, y_result = results
    if want not in ("gradient", "alignment"):
        return
    gradients = ((x_result, x_lengths, None), (y_result, y_lengths, None))
    for result, rows, columns in gradients if want == "gradient" else ((x_result, x_lengths, y_lengths),):
        poisoned = values.isnan()[:, None, None]
        if rows is not None:
            poisoned = poisoned & within(rows, result.shape[1])[:, :, None]
        if columns is not None:
            poisoned = poisoned & within(columns, result.shape[2])[:, None, :]
        result.masked_fill_(~values.isfinite()[:, None, None], 0).masked_fill_(poisoned, math.nan)


_BODIES = {
    "torch": "trajops.align._torch:align",
    "numba": "trajops.align._numba.body:align",
    "triton": "trajops.align._triton.body:align",
}
align_plain = run_body(_BODIES)
align = define_op(
    "align(Tensor x, Tensor? y, Tensor? x_lengths, Tensor? y_lengths, str cost, float gamma, SymInt band, "
    "str want, str backend) -> (Tensor, Tensor, Tensor)",
    bodies=_BODIES,
    fake=lambda x, y, *settings: new_results(x, y, settings[-1]),
    vmap=fold_into_batch,
)

# How the alignment of float64 `costs` changes as they move along `direction`: a Hessian-vector product.
alignment_tangent = define_op(
    "alignment_tangent(Tensor costs, Tensor direction, Tensor? x_lengths, Tensor? y_lengths, float gamma, "
    "SymInt band, str backend) -> Tensor",
    bodies={"numba": "trajops.align._numba.tangent:alignment_tangent"},
    fake=lambda costs, *_: costs.new_empty(costs.shape),
    vmap=fold_into_batch,
)

# Hard DTW of every x with every y, [P, Q], for series with no NaN. A band needs equal lengths on each side.
# With `upper`, what lies below the diagonal may be left as 0.
hard_block = define_op(
    "hard_block(Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths, str cost, SymInt band, bool upper, "
    "str backend) -> Tensor",
    bodies={"numba": "trajops.align._numba.all_pairs:hard_block"},
    fake=lambda x, y, *_: x.new_empty(x.shape[0], y.shape[0]),
    vmap=one_at_a_time,
)
