"""The interface of sdtw-cuda-torch's `softdtw_cuda`, on any device.

Unlike the original, it computes costs from differences, which stay accurate far from the origin, and
`normalize=True` takes unequal lengths. Barycenters minimise the same objective with L-BFGS in place of Adam,
so they differ. For `DTW`, `dtw` and `dtw_barycenter`, use `trajops.dtw` and `trajops.barycenter`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from trajops import barycenter, soft_dtw, soft_dtw_divergence
from trajops._runtime.checks import check_choice, check_float, check_float_tensor
from trajops._runtime.dtypes import compute_dtype

__all__ = ["SoftDTW", "softdtw", "softdtw_barycenter", "softdtw_barycenter_cpu"]

_SPELLINGS = ("sqeuclidean", "sq_euclidean", "squared_euclidean")


class SoftDTW(nn.Module):
    """Soft-DTW of `[B, N, D]` and `[B, M, D]`, as `[B]`. `[N, D]` is a batch of one.

    Args:
        gamma: the smoothing, above 0.
        bandwidth: keep only the cells with |i - j| <= bandwidth; all if it is None, 0 or less. Lengths that
            differ by more leave no path, and give inf.
        normalize: return the divergence.
        dist: only `"sqeuclidean"`.
        fused: has no effect, as the cost matrix is never built.
    """

    def __init__(
        self,
        *,
        gamma: float = 1.0,
        bandwidth: float | None = None,
        normalize: bool = False,
        dist: str = "sqeuclidean",
        fused: bool | None = None,
    ) -> None:
        super().__init__()
        self.gamma = check_float("gamma", gamma, positive=True)
        self.bandwidth = _check_bandwidth(bandwidth)
        self.normalize, self.dist, self.fused = bool(normalize), _check_dist(dist), fused

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return softdtw(x, y, gamma=self.gamma, bandwidth=self.bandwidth, normalize=self.normalize)


def softdtw(
    x: Tensor,
    y: Tensor,
    *,
    gamma: float = 1.0,
    bandwidth: float | None = None,
    normalize: bool = False,
    dist: str = "sqeuclidean",
    fused: bool | None = None,
) -> Tensor:
    """`SoftDTW` as a function.

    >>> softdtw(torch.tensor([[0.0]]), torch.tensor([[1.0], [2.0]]))
    tensor([5.])
    """
    _check_dist(dist)
    bandwidth = _check_bandwidth(bandwidth)
    band = None if bandwidth is None or bandwidth == math.inf else int(bandwidth)
    x, y = _batched("x", x), _batched("y", y)
    if (
        band is None
        or x.ndim != 3
        or y.ndim != 3
        or x.shape[1] == y.shape[1]
        or 0 in (x.shape[1], y.shape[1])
    ):
        return (soft_dtw_divergence if normalize else soft_dtw)(x, y, gamma=gamma, band=band)

    values = soft_dtw(*_equally_long(x, y), gamma=gamma, band=band)
    if normalize:
        values = (
            values - (soft_dtw(x, x, gamma=gamma, band=band) + soft_dtw(y, y, gamma=gamma, band=band)) / 2
        )
    return values if abs(x.shape[1] - y.shape[1]) <= band else values.masked_fill(~values.isnan(), math.inf)


def softdtw_barycenter(
    X: Tensor,
    *,
    gamma: float = 1.0,
    weights: Tensor | None = None,
    max_iter: int = 100,
    lr: float = 0.1,
    init: Tensor | None = None,
    device: str | torch.device | None = None,
    verbose: bool = False,
    fused: bool | None = None,
    early_stopping: bool = True,
    patience: int = 10,
    tol: float = 1e-5,
) -> Tensor:
    """The series `[N, D]` that minimises the weighted sum of its soft-DTW to those of `X`, on `device`.

    This is `trajops.barycenter`, whose L-BFGS finds its own steps: `lr`, `patience` and `fused` have no
    effect. `verbose` shows a progress bar.
    """
    series = check_float_tensor("X", X).to(device)
    return barycenter(
        series,
        weights=weights,
        gamma=check_float("gamma", gamma, positive=True),
        init=None if init is None else check_float_tensor("init", init).to(series.device),
        max_iter=max_iter,
        tol=tol if early_stopping else 0,
        progress=bool(verbose),
    )


def softdtw_barycenter_cpu(X: Tensor, **options: Any) -> Tensor:
    """`softdtw_barycenter` on the CPU."""
    return softdtw_barycenter(X, device="cpu", **options)


def _check_bandwidth(bandwidth: float | None) -> float | None:
    width = 0 if bandwidth is None else check_float("bandwidth", bandwidth, finite=False)
    return width if width > 0 else None


def _check_dist(dist: str) -> str:
    return check_choice("dist", dist.lower() if isinstance(dist, str) else dist, _SPELLINGS)


def _batched(name: str, series: Tensor) -> Tensor:
    return series[None] if check_float_tensor(name, series).ndim == 2 else series


def _equally_long(x: Tensor, y: Tensor) -> list[Tensor]:
    """With the same value, for `band` is |i - j| <= band only where the lengths are equal.

    Both end in frames that are far from all data, and the longer has just one. So every path that counts
    leaves the data at its last cell, and goes on by one route that costs nothing.
    """
    length = max(x.shape[1], y.shape[1]) + 1
    wide = [series.to(compute_dtype(series.dtype)) for series in (x, y)]
    return [pad(s, (0, 0, 0, length - s.shape[1]), value=torch.finfo(s.dtype).max ** 0.4) for s in wide]
