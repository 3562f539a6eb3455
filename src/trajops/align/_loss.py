"""Soft-DTW as a module. Models that users have saved whole name this file, so it must not move."""

from torch import Tensor, nn

from trajops._runtime.checks import TensorLike, check_bool, check_choice
from trajops.align.api import check_divergence, check_options, soft_dtw, soft_dtw_divergence
from trajops.align.autograd import check_gamma
from trajops.align.op import Cost
from trajops.align.series import SeriesLike


class SoftDTWLoss(nn.Module):
    """`soft_dtw`, or with `divergence` `soft_dtw_divergence`, reduced over the batch.

    Args:
        gamma: as in `soft_dtw`. An `nn.Parameter` is learned.
        cost: as in `soft_dtw`. A module becomes a submodule.
        divergence: whether to subtract the mean of each side's value against itself.
        reduction: `"mean"`, `"sum"` or `"none"`.
        band, steps, penalty, open_begin, open_end: as in `soft_dtw`.

    >>> loss = SoftDTWLoss(gamma=0.1, divergence=True)
    >>> loss(torch.zeros(4, 1, 2), torch.ones(4, 1, 2))
    tensor(2.)
    """

    # The defaults, which also serve a saved model that has none of its own.
    steps, penalty, open_begin, open_end = "symmetric1", 0.0, False, False

    def __init__(
        self,
        gamma: float | Tensor = 1.0,
        *,
        band: int | None = None,
        divergence: bool = False,
        cost: Cost = "sqeuclidean",
        reduction: str = "mean",
        steps: str = "symmetric1",
        penalty: float = 0.0,
        open_begin: bool = False,
        open_end: bool = False,
    ) -> None:
        super().__init__()
        checked = check_options(check_gamma(gamma), band, cost, steps, penalty, open_begin, open_end)
        self.cost, self.gamma, self.band, self.steps, self.penalty, self.open_begin, self.open_end, _ = (
            checked
        )
        self.divergence = check_bool("divergence", divergence)
        if divergence:
            check_divergence(checked)
        self.reduction = check_choice("reduction", reduction, ("mean", "sum", "none"))

    def forward(
        self, x: SeriesLike, y: SeriesLike, x_lengths: TensorLike = None, y_lengths: TensorLike = None
    ) -> Tensor:
        """The loss between `x`, `[B, N, D]`, and `y`, `[B, M, D]`, in any form that `soft_dtw` takes."""
        function = soft_dtw_divergence if self.divergence else soft_dtw
        values = function(
            x,
            y,
            gamma=self.gamma,
            band=self.band,
            x_lengths=x_lengths,
            y_lengths=y_lengths,
            cost=self.cost,
            steps=self.steps,
            penalty=self.penalty,
            open_begin=self.open_begin,
            open_end=self.open_end,
        )
        if self.reduction == "none":
            return values
        return values.mean() if self.reduction == "mean" else values.sum()

    def extra_repr(self) -> str:
        names = ["gamma", "band", "divergence", "cost", "reduction"]
        steps = "steps", "penalty", "open_begin", "open_end"
        names += [name for name in steps if getattr(self, name) != getattr(SoftDTWLoss, name)]
        return ", ".join(
            f"{name}={getattr(self, name)!r}" for name in names if name not in dict(self.named_children())
        )
