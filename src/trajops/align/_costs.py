"""Costs in plain torch ops: the cosine as a distance, and whole matrices for second derivatives."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from trajops._runtime.dtypes import wide_dtype
from trajops.align._series import Series


def cost_of(differences: Tensor, cost: str) -> Tensor:
    if cost == "sqeuclidean":
        return differences.square().sum(-1)
    return torch.linalg.vector_norm(differences, 1 if cost == "manhattan" else 2, dim=-1)


def cosine_features(series: Series, side: int) -> Tensor:
    """Frames whose squared distance, from side 0 to side 1, is 1 - cos.

    They have length 1/sqrt(2). A zero vector goes along a new axis that only its side has.
    """
    frames = series.zero_padded()
    if not frames.shape[2]:  # Only an empty batch may have no channels.
        return frames
    largest = frames.detach().abs().amax(-1, keepdim=True)
    zero = largest == 0
    # No square over- or underflows, and a zero vector gets no gradient.
    scaled = frames / largest.masked_fill(zero, math.inf)
    extended = torch.cat([scaled, pad(zero.to(scaled.dtype), (side, 1 - side))], -1)
    return extended * (math.sqrt(0.5) / torch.linalg.vector_norm(extended, dim=-1, keepdim=True))


def widened(x: Series, y: Series) -> tuple[Tensor, Tensor]:
    """Both in float64, with clean padding."""
    dtype = wide_dtype(x.frames.device)
    return x.zero_padded().to(dtype), y.zero_padded().to(dtype)


def _centred(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    origin = x[:, :1].detach()
    return x - origin, y - origin


def cost_matrix(x: Tensor, y: Tensor, cost: str) -> Tensor:
    """[B, N, M] from `widened` series, differentiable to any order."""
    if cost == "manhattan":
        total = (x[:, :, None, 0] - y[:, None, :, 0]).abs()
        for channel in range(1, x.shape[2]):
            total = total + (x[:, :, None, channel] - y[:, None, :, channel]).abs()
        return total
    a, b = _centred(x, y)
    squared = torch.baddbmm(a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None, :], a, b.mT, alpha=-2)
    if cost == "sqeuclidean":
        return squared
    # The root needs the value of direct differences near 0, and takes the derivatives of the product.
    exact = torch.cdist(x.detach(), y.detach(), compute_mode="donot_use_mm_for_euclid_dist").square()
    return torch.where(exact == 0, 0, torch.where(exact == 0, 1, exact + (squared - squared.detach())).sqrt())


def pull_back(weights: Tensor, x: Tensor, y: Tensor, cost: str) -> tuple[Tensor, Tensor]:
    """The gradients of `(weights * cost_matrix(x, y, cost)).sum()`, differentiable to any order."""
    if cost == "manhattan":
        x_parts, y_parts = [], []
        for channel in range(x.shape[2]):
            pulls = weights * (x[:, :, None, channel] - y[:, None, :, channel]).sign()
            x_parts.append(pulls.sum(2))
            y_parts.append(-pulls.sum(1))
        return torch.stack(x_parts, -1), torch.stack(y_parts, -1)
    factor = 2 if cost == "sqeuclidean" else 1
    if cost == "euclidean":
        distances = cost_matrix(x, y, cost)
        weights = torch.where(distances == 0, 0, weights / torch.where(distances == 0, 1, distances))
    a, b = _centred(x, y)
    x_gradient = a * weights.sum(2)[..., None] - weights @ b
    return factor * x_gradient, factor * (b * weights.sum(1)[..., None] - weights.mT @ a)
