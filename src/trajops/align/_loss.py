"""Soft-DTW as a module."""

from torch import Tensor, nn

from trajops._runtime.checks import TensorLike, check_bool, check_choice
from trajops.align._functions import soft_dtw, soft_dtw_divergence
from trajops.align._options import Cost, soft_options
from trajops.align._series import SeriesLike


class SoftDTWLoss(nn.Module):
    """`soft_dtw`, or with `divergence` `soft_dtw_divergence`, reduced over the batch.

    `reduction` is `"mean"`, `"sum"` or `"none"`. A `cost` that is a module becomes a submodule, and
    a `gamma` that is an `nn.Parameter` is learned.
    """

    def __init__(
        self,
        gamma: float | Tensor = 1.0,
        *,
        band: int | None = None,
        divergence: bool = False,
        cost: Cost = "sqeuclidean",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        self.gamma, self.band, self.cost = soft_options(gamma, band, cost)
        self.divergence = check_bool("divergence", divergence)
        self.reduction = check_choice("reduction", reduction, ("mean", "sum", "none"))

    def forward(
        self, x: SeriesLike, y: SeriesLike, x_lengths: TensorLike = None, y_lengths: TensorLike = None
    ) -> Tensor:
        function = soft_dtw_divergence if self.divergence else soft_dtw
        values = function(
            x, y, gamma=self.gamma, band=self.band, x_lengths=x_lengths, y_lengths=y_lengths, cost=self.cost
        )
        if self.reduction == "none":
            return values
        return values.mean() if self.reduction == "mean" else values.sum()

    def extra_repr(self) -> str:
        names = "gamma", "band", "divergence", "cost", "reduction"
        return ", ".join(
            f"{name}={getattr(self, name)!r}" for name in names if name not in dict(self.named_children())
        )
