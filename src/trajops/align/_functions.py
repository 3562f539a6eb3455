"""The alignment of each series in one batch with its partner in another."""

import math

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike
from trajops._runtime.dtypes import compute_dtype
from trajops.align._options import Cost, Options, check_divergence, check_options, soft_options
from trajops.align._series import Series, SeriesLike, as_costs, as_series_pair
from trajops.align._steps import check_steps

_ROUNDINGS = 2  # In units of the last place. Trials from gamma 1e-3 to 1e4 came to 0.3 at most.


def soft_dtw(
    x: SeriesLike,
    y: SeriesLike,
    *,
    gamma: float | Tensor = 1.0,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> Tensor:
    """The soft minimum, over all warping paths, of the summed costs (Cuturi and Blondel 2017)::

        R[i, j] = cost(x[i], y[j]) - gamma * log(sum of exp(-R / gamma) at [i-1, j-1], [i-1, j], [i, j-1])

    Args:
        x: `[B, N, D]`, a list of `[n, D]` or `[n]`, a `PackedSequence` or a jagged nested tensor. NumPy
            arrays serve as tensors. Integers count as float32, or as float64 above 16 bits.
        y: `[B, M, D]`, or any of those. Mixed float dtypes promote.
        gamma: the smoothing, above 0, in the unit of the costs. A 0-d tensor gets a gradient.
        band: keep only the cells within this many steps of the pair's own diagonal.
        x_lengths: `[B]`, the lengths of a padded `x`. Padding has no effect and gets zero gradient.
        y_lengths: the same for `y`.
        cost: `"sqeuclidean"`, `"euclidean"`, `"manhattan"`, `"cosine"`, or a function
            `(x, y) -> [B, N, M]`, which sees padding as repeats of the last frame.
        steps: where a path may come from to reach (i, j), in the order that wins ties.
            `"symmetric1"`: (i-1, j-1), (i-1, j), (i, j-1).
            `"symmetric2"`: the same, but a cell that is entered diagonally counts twice.
            `"asymmetric"`: (i-1, j-1), (i-1, j), (i-1, j-2), so one cell for each frame of x.
            `"monotonic"`: (i-1, j-1), (i, j-1), so one cell for each frame of y.
        penalty: added for each step that is not from (i-1, j-1).
        open_begin: a path may begin at any frame of y. Not with `band`.
        open_end: a path may end at any frame of y. Not with `band`.

    Returns:
        `[B]`; float32 for the half types. It can be negative: see `soft_dtw_divergence`.

    >>> x, y = torch.tensor([[[0.0], [1.0], [2.0]]]), torch.tensor([[[1.0], [2.0], [4.0]]])
    >>> soft_dtw(x, y, band=1)
    tensor([4.0897])
    """
    options = soft_options(gamma, band, cost, check_steps(steps, penalty, open_begin, open_end))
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
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> Tensor:
    """`soft_dtw(x, y) - (soft_dtw(x, x) + soft_dtw(y, y)) / 2`, `[B]` (Blondel, Mensch and Vert 2021).

    It is 0 for equal series, and rounding does not make it negative. A band with unequal lengths can.

    Args:
        x, y: `[B, N, D]` and `[B, M, D]`, or any form that `soft_dtw` takes.
        x_lengths, y_lengths: `[B]`, the lengths of a padded `x` and `y`.
        gamma, band, cost, penalty: as in `soft_dtw`.
        steps: as in `soft_dtw`, but not `"asymmetric"`.
        open_begin, open_end: must be false.

    >>> x = torch.tensor([[[0.0], [1.0], [2.0]]])
    >>> soft_dtw(x, x), soft_dtw_divergence(x, x)
    (tensor([-1.1904]), tensor([0.]))
    """
    options = soft_options(gamma, band, cost, check_steps(steps, penalty, open_begin, open_end))
    check_divergence(options.steps)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    across, x_own, y_own = (
        options.wide_values(*pair) for pair in ((first, second), (first, first), (second, second))
    )
    error = rounding_error(options, first, x_own) + rounding_error(options, second, y_own)
    return divergence_of(across, x_own + y_own, error).to(compute_dtype(first.frames.dtype))


def rounding_error(options: Options, series: Series, own: Tensor) -> Tensor:
    """`[B]`: a bound on the error of `own`, each series' value with itself, or of that with a near copy."""
    frames = series.frames.shape[1] if series.lengths is None else series.lengths
    unit = _ROUNDINGS * torch.finfo(compute_dtype(series.frames.dtype)).eps
    return unit * (own.abs() + options.gamma * frames).detach()


def divergence_of(across: Tensor, own: Tensor, error: Tensor) -> Tensor:
    """`own` is the sum of both sides' values with themselves. Down to `-error`, a negative result is 0."""
    result = across - own / 2
    value = result.detach()
    result = result - torch.where((value < 0) & (value > -error), value, 0)
    # A pair with no path stays at inf, with zero gradient.
    return torch.where(across == math.inf, across, result)


def soft_alignment(
    x: SeriesLike,
    y: SeriesLike,
    *,
    gamma: float | Tensor = 1.0,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> Tensor:
    """The expected alignment `[B, N, M]`: each cell's chance of lying on the path.

    It is the gradient of `soft_dtw` in the costs, but for `"symmetric2"`, and is itself differentiable.

    Args:
        x, y: `[B, N, D]` and `[B, M, D]`, or any form that `soft_dtw` takes.
        x_lengths, y_lengths: `[B]`, the lengths of a padded `x` and `y`.
        gamma, band, cost, steps, penalty, open_begin, open_end: as in `soft_dtw`.

    >>> soft_alignment(torch.zeros(1, 2, 1), torch.zeros(1, 2, 1))  # Three paths, all equally good.
    tensor([[[1.0000, 0.3333],
             [0.3333, 1.0000]]])
    """
    options = soft_options(gamma, band, cost, check_steps(steps, penalty, open_begin, open_end))
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    return options.alignment(options.pairs(first, second)).to(first.frames.dtype)


def soft_dtw_from_cost(
    costs: TensorLike,
    *,
    gamma: float | Tensor = 1.0,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> Tensor:
    """`soft_dtw` of given costs, `[B]`. With no allowed path the value is inf, and its gradient 0.

    Args:
        costs: `[B, N, M]`, which may be negative. +inf forbids a cell.
        x_lengths, y_lengths: `[B]`, the rows and the columns of each pair.
        gamma, band, steps, penalty, open_begin, open_end: as in `soft_dtw`.

    >>> soft_dtw_from_cost(torch.zeros(1, 2, 2))  # Three paths of cost 0, so -log(3).
    tensor([-1.0986])
    """
    options = soft_options(gamma, band, "sqeuclidean", check_steps(steps, penalty, open_begin, open_end))
    given = as_costs("costs", costs, x_lengths, y_lengths)
    return options.values(options.of_costs(*given), compute_dtype(given[0].dtype))


def dtw(
    x: SeriesLike,
    y: SeriesLike,
    *,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    cost: Cost = "sqeuclidean",
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> Tensor:
    """The summed costs of the best warping path, `[B]`, with no square root::

        R[i, j] = cost(x[i], y[j]) + min(R[i-1, j-1], R[i-1, j], R[i, j-1])

    The gradient is taken along `dtw_path`.

    Args:
        x, y: `[B, N, D]` and `[B, M, D]`, or any form that `soft_dtw` takes.
        x_lengths, y_lengths: `[B]`, the lengths of a padded `x` and `y`.
        band, cost, steps, penalty, open_begin, open_end: as in `soft_dtw`.

    >>> dtw(torch.tensor([[[0.0], [0.0], [1.0]]]), torch.tensor([[[0.0], [3.0]]]))
    tensor([4.])
    """
    options = check_options(0.0, band, cost, check_steps(steps, penalty, open_begin, open_end))
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    return options.values(options.pairs(first, second), compute_dtype(first.frames.dtype))


def dtw_from_cost(
    costs: TensorLike,
    *,
    band: int | None = None,
    x_lengths: TensorLike = None,
    y_lengths: TensorLike = None,
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> Tensor:
    """`dtw` of given costs, `[B]`.

    Args:
        costs: `[B, N, M]`, which may be negative. +inf forbids a cell.
        x_lengths, y_lengths: `[B]`, the rows and the columns of each pair.
        band, steps, penalty, open_begin, open_end: as in `soft_dtw`.

    >>> dtw_from_cost(torch.tensor([[[1.0, 5.0], [5.0, 2.0]]]), steps="symmetric2")
    tensor([5.])
    """
    options = check_options(0.0, band, steps=check_steps(steps, penalty, open_begin, open_end))
    given = as_costs("costs", costs, x_lengths, y_lengths)
    return options.values(options.of_costs(*given), compute_dtype(given[0].dtype))
