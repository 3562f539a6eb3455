"""From users' series and options to the arguments of the op."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from trajops._runtime.backend import chosen_backend
from trajops._runtime.checks import check_device, check_float_tensor, check_int, describe
from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.modes import savable
from trajops.align._autograd import values_of
from trajops.align._costs import cosine_features
from trajops.align._gamma import check_gamma, in_units_of, times
from trajops.align._op import Pairs, Settings, check_dense_fits, padded_sizes
from trajops.align._second_order import alignment_of, through_autograd
from trajops.align._series import Series, computable
from trajops.align._steps import PLAIN, Steps

Cost: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]

NAMED_COSTS = "sqeuclidean", "euclidean", "manhattan", "cosine"
_WIDEST_BAND = 2**62  # The dispatcher takes no integer past 64 bits.


class Options(NamedTuple):
    gamma: float | Tensor  # 0 is hard DTW.
    band: int | None
    cost: Cost
    steps: Steps

    def pairs(self, x: Series, y: Series) -> Pairs:
        """The op's arguments. With a tensor `gamma`, their costs are in units of it."""
        if not isinstance(self.cost, str):
            return self.of_costs(_call_cost(self.cost, x, y), x.lengths, y.lengths)
        if x.frames.shape[2] != y.frames.shape[2]:
            raise ValueError(
                f"y must have as many channels as x, {x.frames.shape[2]}, got {describe(y.frames)}"
            )
        first, second, cost = computable(x.frames), computable(y.frames), self.cost
        if cost == "cosine":
            first = cosine_features(Series(first, x.lengths), 0)
            second = cosine_features(Series(second, y.lengths), 1)
            cost = "sqeuclidean"
        return self._pairs(first, second, x.lengths, y.lengths, cost)

    def of_costs(self, costs: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None) -> Pairs:
        return self._pairs(computable(costs), None, x_lengths, y_lengths, "given")

    def scales_penalty(self) -> bool:
        """Whether the penalty, in units of `gamma`, is a tensor."""
        return isinstance(self.gamma, Tensor) and self.steps.penalty > 0

    def values(self, pairs: Pairs, dtype: torch.dtype) -> Tensor:
        if not isinstance(self.gamma, Tensor):
            return values_of(pairs, dtype)
        return times(self._in_units(pairs, "value"), savable(self.gamma)).to(dtype)

    def alignment(self, pairs: Pairs) -> Tensor:
        return self._in_units(pairs, "alignment")

    def _in_units(self, pairs: Pairs, want: str) -> Tensor:
        if self.scales_penalty() and len(pairs.x):
            gamma = cast(Tensor, self.gamma).to(pairs.x.dtype)
            return through_autograd(pairs, self.steps.penalty / gamma, want)
        return values_of(pairs, pairs.x.dtype) if want == "value" else alignment_of(pairs)

    def wide_values(self, x: Series, y: Series) -> Tensor:
        return self.values(self.pairs(x, y), wide_dtype(x.frames.device))

    def _pairs(
        self, x: Tensor, y: Tensor | None, x_lengths: Tensor | None, y_lengths: Tensor | None, cost: str
    ) -> Pairs:
        if torch.compiler.is_compiling():  # It refuses a tensor that goes into one Function twice.
            y, y_lengths = (None if tensor is None else tensor.view_as(tensor) for tensor in (y, y_lengths))
        gamma, band = self.gamma, None if self.band is None else min(self.band, _WIDEST_BAND)
        settings = Settings(
            cost, 1.0 if isinstance(gamma, Tensor) else gamma, band, self.steps, chosen_backend()
        )
        pairs = Pairs(savable(x), savable(y), savable(x_lengths), savable(y_lengths), settings)
        return in_units_of(savable(gamma), pairs) if isinstance(gamma, Tensor) else pairs


def soft_options(gamma: float | Tensor, band: int | None, cost: Cost, steps: Steps) -> Options:
    return check_options(check_gamma(gamma), band, cost, steps)


def check_options(
    gamma: float | Tensor, band: int | None, cost: Cost = "sqeuclidean", steps: Steps = PLAIN
) -> Options:
    if band is not None and steps.is_open():
        raise ValueError(f"band must be None with open_begin or open_end, got {describe(band)}")
    if not callable(cost) and not (isinstance(cost, str) and cost in NAMED_COSTS):
        names = ", ".join(map(repr, NAMED_COSTS))
        raise ValueError(
            f"cost must be one of {names}, or a function (x, y) -> [B, N, M], got {describe(cost)}"
        )
    return Options(gamma, None if band is None else check_int("band", band, minimum=0), cost, steps)


def check_divergence(steps: Steps) -> None:
    if steps.is_open():
        raise ValueError(
            "open_begin and open_end must be False for a divergence, which compares whole series"
        )
    if steps.pattern == "asymmetric":
        raise ValueError(
            "steps must not be 'asymmetric' for a divergence, which would not be least for equal series"
        )


def _call_cost(cost: Callable[[Tensor, Tensor], Tensor], x: Series, y: Series) -> Tensor:
    shape = padded_sizes(x.frames, y.frames)
    if not torch.compiler.is_compiling():
        check_dense_fits("a cost matrix", shape, x.frames.itemsize, x.frames.device)
    costs = check_float_tensor("the result of cost", cost(x.last_frame_padded(), y.last_frame_padded()))
    if costs.shape != shape:
        raise ValueError(f"the result of cost must have shape {list(shape)}, got {describe(costs)}")
    check_device("the result of cost", costs, x.frames.device, "x")
    return costs
