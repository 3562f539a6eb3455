"""The alignment of each series in one batch with its partner in another."""

import math

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, describe
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.modes import check_not_traced
from trajops.align._options import Cost, check_options, soft_options
from trajops.align._second_order import alignment_of
from trajops.align._series import SeriesLike, as_floats, as_lengths, as_series_pair


def soft_dtw(
    x: SeriesLike,
    y: SeriesLike,
    *,
    gamma: float | Tensor = 1.0,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
) -> Tensor:
    """The soft minimum, over all warping paths, of the summed costs (Cuturi and Blondel 2017).

        R[i, j] = cost(x[i], y[j]) - gamma * log(sum of exp(-R / gamma) at [i-1, j-1], [i-1, j], [i, j-1])

    Args:
        x: `[B, N, D]`, a list of `[n, D]`, a `PackedSequence` or a jagged nested tensor. NumPy arrays
            serve as tensors.
        y: `[B, M, D]`, or any of those. Mixed float dtypes promote.
        gamma: the smoothing, above 0, in the unit of the costs. A 0-d tensor gets a gradient.
        band: keep only the cells within this many steps of the pair's own diagonal.
        x_lengths: `[B]`, the lengths of a padded `x`. Padding has no effect and gets zero gradient.
        y_lengths: the same for `y`.
        cost: `"sqeuclidean"`, `"euclidean"`, `"manhattan"`, `"cosine"`, or a function
            `(x, y) -> [B, N, M]`, which sees padding as repeats of the last frame.

    Returns:
        `[B]`; float32 for the half types. It can be negative: see `soft_dtw_divergence`.

    >>> x, y = torch.tensor([[[0.0], [1.0], [2.0]]]), torch.tensor([[[1.0], [2.0], [4.0]]])
    >>> soft_dtw(x, y, band=1)
    tensor([4.0897])
    """
    options = soft_options(gamma, band, cost)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    return options.values(options.pairs(first, second), compute_dtype(first.frames.dtype))


def soft_dtw_divergence(
    x: SeriesLike,
    y: SeriesLike,
    *,
    gamma: float | Tensor = 1.0,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
) -> Tensor:
    """`soft_dtw(x, y) - (soft_dtw(x, x) + soft_dtw(y, y)) / 2`, `[B]` (Blondel, Mensch and Vert 2021).

    It is 0 for equal series. With a band and unequal lengths it can be negative. Arguments: see `soft_dtw`.
    """
    options = soft_options(gamma, band, cost)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    across = options.wide_values(first, second)
    result = divergence_of(across, options.wide_values(first, first), options.wide_values(second, second))
    return result.to(compute_dtype(first.frames.dtype))


def divergence_of(across: Tensor, x_with_itself: Tensor, y_with_itself: Tensor) -> Tensor:
    # A pair with no path stays at inf, with zero gradient.
    return torch.where(across == math.inf, across, across - (x_with_itself + y_with_itself) / 2)


def soft_alignment(
    x: SeriesLike,
    y: SeriesLike,
    *,
    gamma: float | Tensor = 1.0,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
) -> Tensor:
    """The expected alignment `[B, N, M]`: each cell's chance of lying on the path.

    It is the gradient of `soft_dtw` in the costs, and is itself differentiable. Arguments: see `soft_dtw`.
    """
    options = soft_options(gamma, band, cost)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    return alignment_of(options.pairs(first, second)).to(first.frames.dtype)


def soft_dtw_from_cost(
    costs: TensorLike,
    *,
    gamma: float | Tensor = 1.0,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
) -> Tensor:
    """`soft_dtw` of given costs `[B, N, M]`.

    +inf forbids a cell. With no allowed path the value is inf, and its gradient 0.
    """
    options = soft_options(gamma, band)
    costs = as_floats("costs", costs)
    if costs.is_nested or costs.ndim != 3 or (costs.shape[0] and not (costs.shape[1] and costs.shape[2])):
        raise ValueError(f"costs must be [batch, N, M], with N and M from 1, got {describe(costs)}")
    lengths = as_lengths("x_lengths", x_lengths, costs, 1), as_lengths("y_lengths", y_lengths, costs, 2)
    return options.values(options.of_costs(costs, *lengths), compute_dtype(costs.dtype))


def dtw(
    x: SeriesLike,
    y: SeriesLike,
    *,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
) -> Tensor:
    """The summed costs of the best warping path, `[B]`, with no square root.

    The gradient is taken along `dtw_path`. Arguments: see `soft_dtw`.
    """
    options = check_options(0.0, band, cost)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    return options.values(options.pairs(first, second), compute_dtype(first.frames.dtype))


def dtw_path(
    x: SeriesLike,
    y: SeriesLike,
    *,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
) -> list[Tensor]:
    """Each pair's best path: int64 `[K, 2]`, from (0, 0) to its last frames.

    Read from the end, ties go diagonal, then up (back in x), then left. A pair that holds a NaN or has no
    allowed path is an error. Arguments: see `soft_dtw`.
    """
    options = check_options(0.0, band, cost)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    check_not_traced("dtw_path")
    with torch.no_grad():
        pairs = options.pairs(first, second)
        if not len(first.frames):
            return []
        values, rows, _ = pairs.run("path")
    for pair in (~values.isfinite()).nonzero()[:1, 0].tolist():
        fault = "a NaN or a length out of range" if values[pair].isnan() else "no path of finite cost"
        raise ValueError(f"x and y must have a best path, but pair {pair} has {fault}")
    on_path = rows >= 0
    i, diagonal = rows[on_path], on_path.nonzero()[:, 1]
    return list(torch.stack([i, diagonal - i], 1).split(on_path.sum(1).tolist()))
