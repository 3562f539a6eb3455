"""The alignment of each series in one batch with its partner in another, and the checks of the options."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend
from trajops._runtime.checks import (
    TensorLike,
    check_bool,
    check_choice,
    check_device,
    check_float,
    check_float_tensor,
    check_int,
    describe,
)
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops._runtime.modes import savable
from trajops._runtime.ops import for_autograd
from trajops.align.autograd import check_gamma, in_units_of, kernel_values, times
from trajops.align.op import MOVES, Cost, Options, Pairs, check_dense_fits, padded_sizes
from trajops.align.second_order import alignment_of, through_autograd
from trajops.align.series import Series, SeriesLike, as_costs, as_series_pair, computable, cosine_features

NAMED_COSTS = "sqeuclidean", "euclidean", "manhattan", "cosine"
_WIDEST_BAND = 2**62  # The dispatcher takes no integer past 64 bits.


def check_options(
    gamma: float | Tensor,
    band: int | None,
    cost: Cost = "sqeuclidean",
    steps: str = "symmetric1",
    penalty: float = 0.0,
    open_begin: bool = False,
    open_end: bool = False,
) -> Options:
    """All but `gamma`, which `check_gamma` has seen."""
    if not callable(cost) and not (isinstance(cost, str) and cost in NAMED_COSTS):
        names = ", ".join(map(repr, NAMED_COSTS))
        raise ValueError(
            f"cost must be one of {names}, or a function (x, y) -> [B, N, M], got {describe(cost)}"
        )
    open_begin, open_end = check_bool("open_begin", open_begin), check_bool("open_end", open_end)
    if band is not None:
        if open_begin or open_end:
            raise ValueError(f"band must be None with open_begin or open_end, got {describe(band)}")
        band = min(check_int("band", band, minimum=0), _WIDEST_BAND)
    steps, penalty = check_choice("steps", steps, MOVES), check_float("penalty", penalty, minimum=0)
    return Options(cost, gamma, band, steps, penalty, open_begin, open_end, chosen_backend())


def check_divergence(options: Options) -> None:
    if options.open_begin or options.open_end:
        raise ValueError(
            "open_begin and open_end must be False for a divergence, which compares whole series"
        )
    if options.pattern == "asymmetric":
        raise ValueError(
            "steps must not be 'asymmetric' for a divergence, which would not be least for equal series"
        )


def pairs_of(options: Options, x: Series, y: Series) -> Pairs:
    """The op's arguments. With a tensor `gamma`, their costs are in units of it."""
    if not isinstance(options.cost, str):
        return pairs_of_costs(options, _call_cost(options.cost, x, y), x.lengths, y.lengths)
    if x.frames.shape[2] != y.frames.shape[2]:
        raise ValueError(f"y must have as many channels as x, {x.frames.shape[2]}, got {describe(y.frames)}")
    first, second = computable(x.frames), computable(y.frames)
    if options.cost == "cosine":
        first = cosine_features(Series(first, x.lengths), 0)
        second = cosine_features(Series(second, y.lengths), 1)
        options = options._replace(cost="sqeuclidean")
    return _pairs(options, first, second, x.lengths, y.lengths)


def pairs_of_costs(
    options: Options, costs: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None
) -> Pairs:
    return _pairs(options._replace(cost="given"), computable(costs), None, x_lengths, y_lengths)


def _pairs(
    options: Options, x: Tensor, y: Tensor | None, x_lengths: Tensor | None, y_lengths: Tensor | None
) -> Pairs:
    pairs = for_autograd(Pairs(x, y, x_lengths, y_lengths, options), (x, y, x_lengths, y_lengths))
    if not isinstance(options.gamma, Tensor):
        return pairs
    return in_units_of(savable(options.gamma), pairs._replace(options=options._replace(gamma=1.0)))


def scales_penalty(options: Options) -> bool:
    """Whether the penalty, in units of `gamma`, is a tensor."""
    return isinstance(options.gamma, Tensor) and options.penalty > 0


def values_of(options: Options, pairs: Pairs, dtype: torch.dtype) -> Tensor:
    if not isinstance(options.gamma, Tensor):
        return kernel_values(pairs, dtype)
    return times(result_in_units(options, pairs, "value"), savable(options.gamma)).to(dtype)


def wide_values_of(options: Options, x: Series, y: Series) -> Tensor:
    return values_of(options, pairs_of(options, x, y), wide_dtype(x.frames.device))


def result_in_units(options: Options, pairs: Pairs, mode: str) -> Tensor:
    """The `"value"` or the `"alignment"`, differentiable, of costs in the units that `pairs_of` gave them."""
    if scales_penalty(options) and len(pairs.x):
        return through_autograd(pairs, options.penalty / options.gamma.to(pairs.x.dtype), mode)
    return kernel_values(pairs, pairs.x.dtype) if mode == "value" else alignment_of(pairs)


def _call_cost(cost: Callable[[Tensor, Tensor], Tensor], x: Series, y: Series) -> Tensor:
    shape = padded_sizes(x.frames, y.frames)
    if not torch.compiler.is_compiling():
        check_dense_fits("a cost matrix", shape, x.frames.itemsize, x.frames.device)
    costs = check_float_tensor("the result of cost", cost(x.last_frame_padded(), y.last_frame_padded()))
    if costs.shape != shape:
        raise ValueError(f"the result of cost must have shape {list(shape)}, got {describe(costs)}")
    check_device("the result of cost", costs, x.frames.device, "x")
    return costs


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

    Apart from rounding, a pair's result does not depend on the rest of its batch. A cell whose chance is
    below 1e-12 (float64: 1e-24) is skipped in the backward pass. On the CPU, Ctrl-C stops a long call.

    - A tensor `gamma` makes the call compute in float64.
    - The Euclidean cost has the gradient 0 at distance 0, and the cosine cost is 1 for a zero vector.
    - With `"symmetric2"`, the first cell counts once. With `"asymmetric"` or `"monotonic"`, some pairs of
      lengths have no path.
    - Open ends do not normalise the value by the path's length.
    - A jagged tensor is padded first. A GPU waits for that, unless the tensor states its `min_seqlen` and
      `max_seqlen`, as those from `Episodes.nested` do.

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
    options = check_options(check_gamma(gamma), band, cost, steps, penalty, open_begin, open_end)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    return values_of(options, pairs_of(options, first, second), compute_dtype(first.frames.dtype))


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
    options = check_options(check_gamma(gamma), band, cost, steps, penalty, open_begin, open_end)
    check_divergence(options)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    across, x_own, y_own = (
        wide_values_of(options, *pair) for pair in ((first, second), (first, first), (second, second))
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
    options = check_options(check_gamma(gamma), band, cost, steps, penalty, open_begin, open_end)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    return result_in_units(options, pairs_of(options, first, second), "alignment").to(first.frames.dtype)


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
    options = check_options(check_gamma(gamma), band, "sqeuclidean", steps, penalty, open_begin, open_end)
    given = as_costs("costs", costs, x_lengths, y_lengths)
    return values_of(options, pairs_of_costs(options, *given), compute_dtype(given[0].dtype))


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
    options = check_options(0.0, band, cost, steps, penalty, open_begin, open_end)
    first, second = as_series_pair(x, y, x_lengths, y_lengths)
    return values_of(options, pairs_of(options, first, second), compute_dtype(first.frames.dtype))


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
    options = check_options(0.0, band, "sqeuclidean", steps, penalty, open_begin, open_end)
    given = as_costs("costs", costs, x_lengths, y_lengths)
    return values_of(options, pairs_of_costs(options, *given), compute_dtype(given[0].dtype))
