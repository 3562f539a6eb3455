"""The mean of a set of series under soft-DTW or DTW."""

import math
from collections.abc import Callable, Iterator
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
from trajops.align._pairwise import pairwise_dtw
from trajops.align._paths import aligned_sums
from trajops.align._series import Series, SeriesLike, as_frames, check_lengths, unwrapped, within
from trajops.align._sets import Group, SeriesSet, as_set, band_in_frames

_SMOOTHING = 10
_MEDOID_SAMPLE = 256
_CHUNK_ELEMENTS = 1 << 22  # Of what is held for the series that are aligned at once; on a GPU, 16 times it.


@torch.no_grad()
def barycenter(
    x: SeriesLike,
    *,
    lengths: TensorLike = None,
    weights: TensorLike = None,
    gamma: float = 0.0,
    band: float | None = None,
    init: TensorLike = None,
    max_iter: int = 100,
    tol: float = 1e-5,
    progress: bool = False,
) -> Tensor:
    """The series `[N, D]` that minimises the weighted sum of its `dtw`, or `soft_dtw`, to x's series.

    The problem is not convex, so this is a local minimum. It carries no gradient.

    Args:
        x: the series, `[B, N, D]` or any form that `pairwise_dtw` takes. Trailing frames of NaN are padding.
        lengths: `[B]`, the lengths of a padded `x`.
        weights: `[B]`, none negative; by default equal.
        gamma: 0 runs DBA (Petitjean et al. 2011): each iteration replaces a frame by the mean of those
            aligned with it. Above 0, in the unit of the costs, L-BFGS minimises `soft_dtw`.
        band: as in `pairwise_dtw`.
        init: `[N, D]`, where to start. By default it starts from the series' weighted mean, and again from
            their medoid, and returns the better result. Both are stretched to the longest series. Of more
            than 256 series, the medoid is that of a fixed sample.
        max_iter: the most iterations from each start.
        tol: stop when an iteration gains less, with the data scaled to unit variance.
        progress: show a progress bar.

    >>> barycenter([torch.tensor([0.0, 4, 0, 0]), torch.tensor([0.0, 0, 6, 0])]).amax()  # One peak.
    tensor(5.)
    """
    check_not_traced("barycenter")
    gamma = check_float("gamma", gamma, minimum=0)
    max_iter, tol = check_int("max_iter", max_iter, minimum=0), check_float("tol", tol, minimum=0)
    progress = check_bool("progress", progress)
    given = check_data(x, lengths)
    data = given.map(lambda series: series.to(wide_dtype(given.device)))
    weights, longest = _check_weights(weights, data), data.longest()
    start = None if init is None else check_init(init, data)
    width = band_in_frames(band, lambda: max(longest, 0 if start is None else len(start)))
    options = check_options(gamma, width)
    starts = (
        [start]
        if start is not None
        else [_mean(data, weights, longest), _medoid(data, weights, longest, width)]
    )

    with progress_bar(progress, len(starts) * max_iter, "iteration") as advance:
        descent, centres = Descent(max_iter, tol, compute_dtype(given.dtype), advance), []
        for centre in starts:
            if not gamma:
                centres.append(_average(options, data, centre, weights, descent))
                continue
            # A smoother problem first steers past the poor minima that lie near the plain mean.
            smooth = max_iter // 4 if init is None and not centres else 0
            for factor, iterations in ((_SMOOTHING, smooth), (1, max_iter - smooth)):
                stage = descent._replace(iterations=iterations)
                centre = descended(options._replace(gamma=factor * gamma), data, centre, weights, stage)
            centres.append(centre)
    best = 0
    if len(centres) > 1:
        best = int((weights @ pairwise_dtw(data, torch.stack(centres), gamma=gamma, band=width)).argmin())
    return centres[best].to(given.dtype, copy=True)


def _chunks(x: SeriesSet, length: int) -> Iterator[Group]:
    """A few series at a time, as each takes memory for a whole centre of this length."""
    most = _CHUNK_ELEMENTS if x.device.type == "cpu" else 16 * _CHUNK_ELEMENTS
    for series, places in x.groups:
        size = max(most // ((series.frames.shape[1] + length) * (x.channels + 4)), 1)
        for start in range(0, len(places), size):
            yield Group(series.select(part := slice(start, start + size)), places[part])


def stretched(series: Series, length: int) -> Tensor:
    """`[B, length, D]`, by linear interpolation."""
    frames, steps = series.frames, max(length - 1, 1)
    rows = torch.arange(len(frames), device=frames.device)[:, None]
    last = (
        torch.full_like(rows, frames.shape[1] - 1) if series.lengths is None else series.lengths[:, None] - 1
    )
    times = torch.arange(length, device=frames.device) * last
    before, fraction = times // steps, (times % steps).to(frames.dtype) / steps
    return frames[rows, before].lerp(frames[rows, (before + 1).minimum(last)], fraction[..., None])


def _mean(x: SeriesSet, weights: Tensor, length: int) -> Tensor:
    total = weights.new_zeros(length, x.channels)
    for series, places in _chunks(x, length):
        total += (weights[places, None, None] * stretched(series, length)).sum(0)
    return total


def _medoid(x: SeriesSet, weights: Tensor, length: int, band: int | None) -> Tensor:
    """The series with the least weighted `dtw` to the others."""
    chosen = weights.nonzero()[:, 0]
    if len(chosen) > _MEDOID_SAMPLE:  # Draw by weight. A fixed seed, as even steps could follow a pattern.
        draws = torch.rand(_MEDOID_SAMPLE, generator=torch.Generator().manual_seed(0), device="cpu")
        drawn = torch.searchsorted(weights[chosen].cpu().cumsum(0)[:-1], draws).to(x.device)
        chosen, counts = chosen[drawn].unique(return_counts=True)
        weights = counts.to(weights.dtype)
    else:
        weights = weights[chosen]
    sample = x if len(chosen) == x.size else x.select(chosen)
    best = (pairwise_dtw(sample, band=band) @ weights).argmin()
    return stretched(sample.select(best[None]).groups[0].series, length)[0]


def _origin_and_spread(x: SeriesSet, weights: Tensor) -> tuple[Tensor, float]:
    parts = []
    for (frames, lengths), places in x.groups:
        counted = (weights[places] > 0)[:, None].expand(frames.shape[:2])
        parts.append(frames[counted if lengths is None else counted & within(lengths, frames.shape[1])])
    real = torch.cat(parts)
    origin = real.mean(0)
    return origin, float((real - origin).square().mean().sqrt())


def averaged(
    options: Options, x: SeriesSet, centres: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """One step of DBA for each of `centres`, with the series of its label, and their values before it."""
    sums, counts = torch.zeros_like(centres), torch.zeros_like(centres[..., :1])
    values = centres.new_empty(x.size, dtype=wide_dtype(x.device))
    for series, places in _chunks(x, centres.shape[1]):
        own, factors = labels[places], weights[places, None, None]
        values[places], frames, met = aligned_sums(options, series, Series(centres[own], None))
        sums, counts = add_rows(sums, own, frames * factors), add_rows(counts, own, met * factors)
    return torch.where(counts > 0, sums / counts, centres), values


def _average(options: Options, x: SeriesSet, centre: Tensor, weights: Tensor, descent: "Descent") -> Tensor:
    labels, before = torch.zeros_like(weights, dtype=torch.int64), math.inf
    least_gain = descent.tol * _origin_and_spread(x, weights)[1] ** 2
    for done in range(1, descent.iterations + 1):
        (centre,), values = averaged(options, x, centre[None], labels, weights)
        descent.advance(1)
        if not before - (now := float(weights @ values)) > least_gain:
            descent.advance(descent.iterations - done)
            break
        before = now
    return centre


class Descent(NamedTuple):
    iterations: int
    tol: float
    dtype: torch.dtype  # That of the alignments.
    advance: Callable[[int], object] = lambda _: None
    divergence: bool = False


def descended(options: Options, x: SeriesSet, start: Tensor, weights: Tensor, descent: Descent) -> Tensor:
    """Where L-BFGS gets to from `start`, on the mean of its soft-DTW to x by `weights`, which sum to 1."""
    if not descent.iterations:
        return start
    # In units of the data's spread, so that the optimiser's steps and tolerances suit any scale.
    origin, spread = _origin_and_spread(x, weights)
    spread = spread or float(options.gamma) ** 0.5
    targets = x.map(lambda part: Series((part.frames - origin) / spread, part.lengths).to(descent.dtype))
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
        value, gradient, alone = (
            weights.new_zeros(()),
            torch.zeros_like(centre),
            centre[None].to(descent.dtype),
        )
        for series, places in _chunks(targets, len(centre)):
            copies = Series(alone.expand(len(places), -1, -1), None)
            values, gradients, _ = options.pairs(copies, series).run("gradient")
            value += weights[places] @ values
            gradient += (weights[places, None, None] * gradients).sum(0)
        if descent.divergence:  # With itself, both sides have the same gradient.
            (own,), (own_gradient,), _ = options.pairs(*[Series(alone, None)] * 2).run("gradient")
            value, gradient = value - own / 2, gradient - own_gradient
        centre.grad = gradient
        descent.advance(optimiser.state[centre]["n_iter"] - shown)
        shown = optimiser.state[centre]["n_iter"]
        return value

    optimiser.step(objective)
    descent.advance(descent.iterations - shown)
    return centre * spread + origin


def check_data(x: SeriesLike | SeriesSet, lengths: TensorLike) -> SeriesSet:
    """Finite series, with zeros for padding. On any device, their values are read on the host."""
    given = as_set("x", x, "lengths", lengths)
    if not given.size:
        raise ValueError("x must hold at least one series, got none")
    for (frames, own), _ in given.groups:
        check_lengths("lengths", None if own is None else own.cpu(), frames.shape[1])
    data = given.unpadded("x", "lengths").map(lambda part: Series(part.zero_padded().detach(), part.lengths))
    for index in (~data.each(lambda part: part.frames.isfinite().all((1, 2)))).nonzero()[:1, 0].tolist():
        raise ValueError(f"x must be finite, got NaN or inf in series {index}")
    return data


def _check_weights(weights: TensorLike, x: SeriesSet) -> Tensor:
    """The weights, scaled to sum to 1."""
    given, frames = unwrapped(weights), x.groups[0].series.frames
    weights = frames.new_ones(x.size) if given is None else as_tensor("weights", given)
    if weights.shape != (x.size,) or weights.is_complex():
        raise ValueError(f"weights must be {x.size} numbers, one for each series, got {describe(weights)}")
    # A list is read again, as it came in as float32.
    weights = frames.new_tensor(given) if isinstance(given, list | tuple) else weights.detach().to(frames)
    if not (weights.isfinite().all() and (weights >= 0).all() and weights.any()):
        found = f"values from {float(weights.min())} to {float(weights.max())}"
        raise ValueError(f"weights must be finite, not negative and not all 0, got {found}")
    return weights / weights.sum()


def check_init(init: TensorLike, x: SeriesSet, *leading: int) -> Tensor:
    """A copy of `init`, `[*leading, time, channels]`, in x's dtype. One channel needs no axis."""
    given = as_frames("init", init, x.device)
    check_device("init", given, x.device, "x")
    init = given[..., None] if given.ndim == len(leading) + 1 else given
    if init.ndim < 2 or init.shape[:-2] != leading or not init.shape[-2] or init.shape[-1] != x.channels:
        shape = ", ".join(map(str, (*leading, "time", x.channels)))
        raise ValueError(f"init must be [{shape}] and not empty, got {describe(given)}")
    if not init.isfinite().all():
        raise ValueError("init must be finite, got NaN or inf")
    return init.detach().to(x.dtype, copy=True)
