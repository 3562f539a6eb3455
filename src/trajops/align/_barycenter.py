"""The mean of a set of series under soft-DTW or DTW."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import (
    TensorLike,
    as_tensor,
    check_bool,
    check_device,
    check_float,
    check_int,
    describe,
)
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops._runtime.modes import check_not_traced
from trajops._runtime.progress import progress_bar
from trajops._runtime.rows import add_rows
from trajops.align._options import Options, check_options
from trajops.align._paths import aligned_sums
from trajops.align._series import Series, SeriesLike, as_floats, as_series, check_lengths, within

_SMOOTHING = 10


@torch.no_grad()
def barycenter(
    x: SeriesLike,
    *,
    lengths: TensorLike = None,
    weights: TensorLike = None,
    gamma: float = 1.0,
    band: int | None = None,
    init: TensorLike = None,
    max_iter: int = 100,
    tol: float = 1e-5,
    progress: bool = False,
) -> Tensor:
    """The series `[N, D]` that minimises the weighted sum of its `soft_dtw` to x's series, by L-BFGS.

    With `gamma` 0 it is DBA (Petitjean et al. 2011): each iteration replaces a frame by the mean of those
    aligned with it. The problem is not convex, so this is the minimum near `init`. It carries no gradient.

    Args:
        x: the series, `[B, N, D]` or any form that `soft_dtw` takes.
        lengths: `[B]`, the lengths of a padded `x`.
        weights: `[B]`, none negative; by default equal.
        gamma: in the unit of the costs. The default over-smooths data of unit variance: try 0.01 to 0.1.
        band: as in `soft_dtw`.
        init: `[N, D]`, where to start. By default the series' weighted mean, each stretched to the longest;
            the first quarter of the iterations then runs at ten times `gamma`.
        max_iter: the most iterations.
        tol: stop when an iteration gains less, with the data scaled to unit variance.
        progress: show a progress bar.

    >>> early, late = torch.tensor([0.0, 4, 0, 0]), torch.tensor([0.0, 0, 6, 0])
    >>> barycenter([early[:, None], late[:, None]], gamma=0, init=early[:, None]).flatten()  # One peak.
    tensor([0., 5., 0., 0.])
    """
    check_not_traced("barycenter")
    gamma = check_float("gamma", gamma, minimum=0)
    options = check_options(gamma, band)
    max_iter, tol = check_int("max_iter", max_iter, minimum=0), check_float("tol", tol, minimum=0)
    progress = check_bool("progress", progress)
    given = as_series("x", x, "lengths", lengths)
    frames, lengths = check_data(given)
    weights = _check_weights(weights, frames)
    centre = _stretched_mean(frames, lengths, weights) if init is None else check_init(init, frames)

    series = Series(frames, given.lengths)
    with progress_bar(progress, max_iter, "iteration") as advance:
        if gamma:
            # A smoother problem first steers past the poor minima that lie near the plain mean.
            smooth = max_iter // 4 if init is None else 0
            for factor, iterations in ((_SMOOTHING, smooth), (1, max_iter - smooth)):
                descent = Descent(iterations, tol, compute_dtype(given.frames.dtype), advance)
                centre = descended(options._replace(gamma=factor * gamma), series, centre, weights, descent)
        else:
            least_gain = tol * _origin_and_spread(series, weights)[1] ** 2
            centre = _average(centre, series, weights, options, max_iter, least_gain, advance)
    return centre.to(given.frames.dtype, copy=True)


def _origin_and_spread(x: Series, weights: Tensor) -> tuple[Tensor, float]:
    counted = (weights > 0)[:, None].expand(x.frames.shape[:2])
    real = x.frames[counted if x.lengths is None else counted & within(x.lengths, x.frames.shape[1])]
    origin = real.mean(0)
    return origin, float((real - origin).square().mean().sqrt())


def averaged(
    options: Options, x: Series, centres: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """One step of DBA for each of `centres`, with the series of its label, and their values before it."""
    values, sums, counts = aligned_sums(options, x, Series(centres[labels], None))
    sums, counts = (
        add_rows(part.new_zeros(len(centres), *part.shape[1:]), labels, part * weights[:, None, None])
        for part in (sums, counts)
    )
    return torch.where(counts > 0, sums / counts, centres), values


def _average(
    centre: Tensor,
    x: Series,
    weights: Tensor,
    options: Options,
    iterations: int,
    least_gain: float,
    advance: Callable[[int], object],
) -> Tensor:
    labels, before = torch.zeros_like(weights, dtype=torch.int64), math.inf
    for done in range(1, iterations + 1):
        (centre,), values = averaged(options, x, centre[None], labels, weights)
        advance(1)
        if not before - (now := float(weights @ values)) > least_gain:
            advance(iterations - done)
            break
        before = now
    return centre


class Descent(NamedTuple):
    iterations: int
    tol: float
    dtype: torch.dtype  # That of the alignments.
    advance: Callable[[int], object] = lambda _: None
    divergence: bool = False


def descended(options: Options, x: Series, start: Tensor, weights: Tensor, descent: Descent) -> Tensor:
    """Where L-BFGS gets to from `start`, on the mean of its soft-DTW to x by `weights`, which sum to 1."""
    if not descent.iterations:
        return start
    # In units of the data's spread, so that the optimiser's steps and tolerances suit any scale.
    origin, spread = _origin_and_spread(x, weights)
    spread = spread or float(options.gamma) ** 0.5
    targets = Series(((x.frames - origin) / spread).to(descent.dtype), x.lengths)
    centre = ((start - origin) / spread).contiguous()
    options = options._replace(gamma=options.gamma / spread / spread)
    optimiser = torch.optim.LBFGS(
        [centre],
        max_iter=descent.iterations,
        max_eval=25 * descent.iterations,
        tolerance_grad=descent.tol,
        tolerance_change=descent.tol,
        history_size=20,
        line_search_fn="strong_wolfe",
    )
    shown = 0

    def objective() -> Tensor:
        nonlocal shown
        copies = Series(centre.to(descent.dtype).expand(len(weights), -1, -1), None)
        values, gradients, _ = options.pairs(copies, targets).run("gradient")
        value, gradient = weights @ values, (weights[:, None, None] * gradients).sum(0)
        if descent.divergence:  # With itself, both sides have the same gradient.
            (own,), (own_gradient,), _ = options.pairs(*[copies.select(slice(1))] * 2).run("gradient")
            value, gradient = value - own / 2, gradient - own_gradient
        centre.grad = gradient
        descent.advance(optimiser.state[centre]["n_iter"] - shown)
        shown = optimiser.state[centre]["n_iter"]
        return value

    optimiser.step(objective)
    descent.advance(descent.iterations - shown)
    return centre * spread + origin


def check_data(series: Series) -> tuple[Tensor, Tensor]:
    """The frames in float64 with zeros for padding, and their lengths. Both are read on the host."""
    batch, longest, _ = series.frames.shape
    if not batch:
        raise ValueError("x must hold at least one series, got none")
    lengths = torch.full((batch,), longest, device="cpu") if series.lengths is None else series.lengths.cpu()
    check_lengths("lengths", lengths, longest)
    frames = series.zero_padded().detach().to(wide_dtype(series.frames.device))
    for index in (~frames.isfinite().all((1, 2))).nonzero()[:1, 0].tolist():
        raise ValueError(f"x must be finite, got NaN or inf in series {index}")
    return frames, lengths.to(frames.device)


def _check_weights(weights: TensorLike, frames: Tensor) -> Tensor:
    """The weights, scaled to sum to 1."""
    given = weights
    weights = frames.new_ones(len(frames)) if given is None else as_tensor("weights", given)
    if weights.shape != frames.shape[:1] or weights.is_complex():
        raise ValueError(
            f"weights must be {len(frames)} numbers, one for each series, got {describe(weights)}"
        )
    # A list is read again, as it came in as float32.
    weights = frames.new_tensor(given) if isinstance(given, list | tuple) else weights.detach().to(frames)
    if not (weights.isfinite().all() and (weights >= 0).all() and weights.any()):
        found = f"values from {float(weights.min())} to {float(weights.max())}"
        raise ValueError(f"weights must be finite, not negative and not all 0, got {found}")
    return weights / weights.sum()


def check_init(init: TensorLike, frames: Tensor, *leading: int) -> Tensor:
    """A copy of `init`, `[*leading, time, channels]`, in the dtype of `frames`."""
    init, channels = as_floats("init", init, frames.device), frames.shape[2]
    check_device("init", init, frames.device, "x")
    if init.ndim < 2 or init.shape[:-2] != leading or not init.shape[-2] or init.shape[-1] != channels:
        shape = ", ".join(map(str, (*leading, "time", channels)))
        raise ValueError(f"init must be [{shape}] and not empty, got {describe(init)}")
    if not init.isfinite().all():
        raise ValueError("init must be finite, got NaN or inf")
    return init.detach().to(frames.dtype, copy=True)


def _stretched_mean(frames: Tensor, lengths: Tensor, weights: Tensor) -> Tensor:
    longest, last = int(lengths.max()), lengths[:, None] - 1
    times = (torch.arange(longest, device=frames.device) * last).to(frames.dtype) / max(longest - 1, 1)
    series, before = torch.arange(len(frames), device=frames.device)[:, None], times.long().minimum(last)
    stretched = frames[series, before].lerp(
        frames[series, (before + 1).minimum(last)], (times - before)[..., None]
    )
    return (weights[:, None, None] * stretched).sum(0)
