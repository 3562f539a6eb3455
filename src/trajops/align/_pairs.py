"""From users' series and options to the arguments of the op."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trajops._runtime.autograd import is_plain, savable
from trajops._runtime.backend import select_backend
from trajops._runtime.checks import (
    TensorLike,
    check_device,
    check_float,
    check_float_tensor,
    check_int,
    describe,
)
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops.align._autograd import Pairs
from trajops.align._costs import cosine_features
from trajops.align._op import KERNELS, check_dense_fits, padded_sizes
from trajops.align._series import Series, SeriesLike, as_series_pair

Cost: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]

_KERNEL_COSTS = "sqeuclidean", "euclidean", "manhattan"
_NAMED_COSTS = *_KERNEL_COSTS, "cosine"
_KERNEL_DTYPES = torch.float32, torch.float64


class Options(NamedTuple):
    gamma: float  # 0 is hard DTW.
    band: int | None
    cost: Cost

    def values(self, x: SeriesLike, y: SeriesLike, x_lengths: TensorLike, y_lengths: TensorLike) -> Tensor:
        if x_lengths is None and y_lengths is None and (pairs := self._as_they_are(x, y)):
            return pairs.eager_values(pairs.x.dtype)
        first, second = as_series_pair(x, y, x_lengths, y_lengths)
        return self.pairs(first, second).values(compute_dtype(first.frames.dtype))

    def _as_they_are(self, x: Any, y: Any) -> Pairs | None:
        """The commonest call needs nothing converted, and a small one would feel the longer way."""
        if x is None or y is None or not is_plain(x, y) or x.is_nested or y.is_nested:
            return None
        if not isinstance(self.cost, str) or self.cost not in _KERNEL_COSTS:
            return None
        if x.dtype not in _KERNEL_DTYPES or y.dtype != x.dtype:
            return None
        if x.ndim != 3 or y.ndim != 3 or x.is_inference() or y.is_inference():
            return None
        (batch, rows, channels), (y_batch, columns, y_channels) = x.shape, y.shape
        if batch != y_batch or channels != y_channels or not (rows and columns and channels):
            return None
        return self._ready(x, y, None, None, self.cost, max(rows, columns))

    def pairs(self, x: Series, y: Series) -> Pairs:
        """`x` and `y` hold equally many series."""
        if not isinstance(self.cost, str):
            return self.of_costs(_call_cost(self.cost, x, y), x.lengths, y.lengths)
        if x.frames.shape[2] != y.frames.shape[2]:
            raise ValueError(
                f"y must have as many channels as x, {x.frames.shape[2]}, got {describe(y.frames)}"
            )
        x, y = x.computable(), y.computable()
        if self.cost == "cosine":
            return self._of(cosine_features(x, 0), cosine_features(y, 1), x.lengths, y.lengths, "sqeuclidean")
        return self._of(x.frames, y.frames, x.lengths, y.lengths, self.cost)

    def of_costs(self, costs: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None) -> Pairs:
        return self._of(Series(costs, None).computable().frames, None, x_lengths, y_lengths, "given")

    def wide_values(self, x: Series, y: Series) -> Tensor:
        return self.pairs(x, y).values(wide_dtype(x.frames.device))

    def _of(
        self, x: Tensor, y: Tensor | None, x_lengths: Tensor | None, y_lengths: Tensor | None, cost: str
    ) -> Pairs:
        if torch.compiler.is_compiling():  # It refuses a tensor that goes into one function twice.
            y = y.view_as(y) if y is not None and y is x else y
            y_lengths = (
                y_lengths.view_as(y_lengths)
                if y_lengths is not None and y_lengths is x_lengths
                else y_lengths
            )
        else:
            x, y, x_lengths, y_lengths = savable(x), savable(y), savable(x_lengths), savable(y_lengths)
        return self._ready(x, y, x_lengths, y_lengths, cost, max(padded_sizes(x, y)[1:]))

    def _ready(
        self,
        x: Tensor,
        y: Tensor | None,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        cost: str,
        longest: int,
    ) -> Pairs:
        band = longest if self.band is None else min(self.band, longest)
        return Pairs(x, y, x_lengths, y_lengths, cost, self.gamma, band, select_backend(x.device, KERNELS))


def soft_options(gamma: float, band: int | None, cost: Cost = "sqeuclidean") -> Options:
    return check_options(check_float("gamma", gamma, positive=True), band, cost)


def check_options(gamma: float, band: int | None, cost: Cost) -> Options:
    if not callable(cost) and not (isinstance(cost, str) and cost in _NAMED_COSTS):
        names = ", ".join(map(repr, _NAMED_COSTS))
        raise ValueError(
            f"cost must be one of {names}, or a function (x, y) -> [B, N, M], got {describe(cost)}"
        )
    return Options(gamma, None if band is None else check_int("band", band, minimum=0), cost)


def _call_cost(cost: Callable[[Tensor, Tensor], Tensor], x: Series, y: Series) -> Tensor:
    shape = padded_sizes(x.frames, y.frames)
    if not torch.compiler.is_compiling():
        check_dense_fits("a cost matrix", *shape, x.frames.dtype.itemsize, x.frames.device)
    costs = check_float_tensor("the result of cost", cost(x.last_frame_padded(), y.last_frame_padded()))
    if costs.shape != shape:
        raise ValueError(f"the result of cost must have shape {list(shape)}, got {describe(costs)}")
    check_device("the result of cost", costs, x.frames.device, "x")
    return costs
