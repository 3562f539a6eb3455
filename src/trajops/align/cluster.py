"""Barycenters by DBA (Petitjean et al. 2011) or soft-DTW, and k-means.

A step aligns each centre with its series, and replaces each of its frames by the weighted mean of the frames
that are aligned with it. A centre stops after a step that began within `least_gain` of the step before.
"""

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
    check_seed,
    describe,
)
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops._runtime.modes import check_not_traced
from trajops._runtime.ops import define_op
from trajops._runtime.progress import progress_bar
from trajops._runtime.rows import add_rows
from trajops.align.api import check_options, pairs_of
from trajops.align.op import Options
from trajops.align.pairwise import divergences, pairwise_dtw, with_themselves
from trajops.align.paths import aligned_sums
from trajops.align.series import Series, SeriesLike, as_frames, check_lengths, unwrapped, within
from trajops.align.sets import Group, SeriesSet, as_set, band_in_frames


class Averaging(NamedTuple):
    centres: Tensor  # [K, N, D]
    weights: Tensor  # [K, B]. A pair of weight 0 is left out.
    values: Tensor  # [K, B]: each pair's `dtw` at the step before, or inf.
    band: int | None
    steps: int  # At most.
    least_gain: float
    x: Tensor | None = None  # [B, M, D], finite. `averaged` fills in these two.
    lengths: Tensor | None = None


class Averaged(NamedTuple):
    centres: Tensor
    weights: Tensor  # With zeros for the centres that have stopped.
    values: Tensor  # The series' values before each centre's last step.


def averaged(x: SeriesSet, job: Averaging) -> Averaged:
    """The job's tensors, and the results, are in `wide_dtype`."""
    if len(x.groups) > 1:
        return _along_paths(x, job)
    frames, lengths = x.groups[0].series
    return _averaged(job._replace(x=frames, lengths=lengths))


def portable(job: Averaging) -> Averaged:
    assert job.x is not None
    places = torch.arange(len(job.x), device=job.x.device)
    return _along_paths(SeriesSet([Group(Series(job.x, job.lengths), places)]), job)


def _along_paths(x: SeriesSet, job: Averaging) -> Averaged:
    options, wide = check_options(0.0, job.band), wide_dtype(x.device)
    centres, weights, values = job.centres.clone(), job.weights.clone(), job.values.clone()
    most = int((weights > 0).sum(0).max())  # The centres that one series may have.
    for _ in range(job.steps):
        if not weights.any():
            break
        before, total = values.clone(), centres.new_zeros(*centres.shape[:2], x.channels + 1)
        for series, places in x.chunks(centres.shape[1], most):
            labels, members = weights[:, places].nonzero().T
            pairs, onto = (labels, places[members]), Series(centres[labels], None)
            values[pairs], *sums = aligned_sums(options, series.select(members).to(wide), onto)
            total = add_rows(total, labels, torch.cat(sums, 2) * weights[pairs][:, None, None])
        centres = torch.where(total[..., -1:] > 0, total[..., :-1] / total[..., -1:], centres)
        gains = torch.where(weights > 0, weights * (before - values), 0).sum(1, keepdim=True)
        weights *= gains > job.least_gain
    return Averaged(centres, weights, values)


_averaged = define_op(
    "averaged",
    Averaging,
    results=Averaged,
    bodies={"torch": portable, "numba": "trajops.align.cpu.averaging:averaged"},
    fake=lambda job: Averaged._make(given.new_empty(given.shape) for given in job[:3]),
    on_host=torch.float64,
)


_SMOOTHING = 10
_MEDOID_SAMPLE = 256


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

    A `gamma` above 0 gives a smoother result: try 0.01 to 0.1 for data of unit variance, and c^2 times that
    for data scaled by c.

    Args:
        x: the series, `[B, N, D]` or any form that `pairwise_dtw` takes. Trailing frames of NaN are padding.
        lengths: `[B]`, the lengths of a padded `x`.
        weights: `[B]`, none negative; by default equal.
        gamma: 0 runs DBA (Petitjean et al. 2011): each iteration replaces a frame by the mean of those
            aligned with it. Above 0, in the unit of the costs, L-BFGS minimises `soft_dtw`.
        band: as in `pairwise_dtw`.
        init: `[N, D]`, where to start. By default it returns the best result from several starts: the series'
            weighted mean and their medoid, both stretched to the longest series, and in DBA of unequal
            lengths also the mean with no stretching. Of more than 256 series, the medoid is that of a fixed
            sample.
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
    origin, spread = _origin_and_spread(data, weights)
    if start is None:
        # In these units, float32 is enough to pick the medoid, and twice as fast.
        scaled = data.map(lambda part: Series(((part.frames - origin) / (spread or 1)).float(), part.lengths))
        starts = _starts(data, weights, _medoid(scaled, weights, width), unstretched=not gamma)
    else:
        starts = start[None]
    with progress_bar(progress, (len(starts) if gamma else 1) * max_iter, "iteration") as advance:
        if gamma:
            descent = Descent(max_iter, tol, compute_dtype(given.dtype), advance)
            centre = _by_lbfgs(options, data, starts, weights, descent)
        else:
            every = weights.expand(len(starts), -1)
            unknown = torch.full_like(every, math.inf)
            job = Averaging(starts, every, unknown, width, 1 if progress else max_iter, tol * spread * spread)
            centre = _by_dba(job, data, max_iter, advance)
    return centre.to(given.dtype, copy=True)


class Descent(NamedTuple):
    iterations: int
    tol: float
    dtype: torch.dtype  # In which the series are aligned.
    advance: Callable[[int], object] = lambda _: None
    divergence: bool = False


def stretched(series: Series, length: int) -> Tensor:
    """`[B, length, D]`, by linear interpolation."""
    frames, steps = series.frames, max(length - 1, 1)
    rows = torch.arange(len(frames), device=frames.device)[:, None]
    last = (torch.full_like(rows, frames.shape[1]) if series.lengths is None else series.lengths[:, None]) - 1
    times = torch.arange(length, device=frames.device) * last
    before, fraction = times // steps, (times % steps).to(frames.dtype) / steps
    return frames[rows, before].lerp(frames[rows, (before + 1).minimum(last)], fraction[..., None])


def _starts(x: SeriesSet, weights: Tensor, medoid: Tensor, *, unstretched: bool) -> Tensor:
    length = x.longest()
    mean = weights.new_zeros(length, x.channels)
    for series, places in x.chunks(length):
        mean += (weights[places, None, None] * stretched(series, length)).sum(0)
    starts = [mean, stretched(x.select(medoid).groups[0].series, length)[0]]
    if not unstretched or (len(x.groups) == 1 and x.groups[0].series.lengths is None):
        return torch.stack(starts)
    # Series that start in step and only end at different times are nearer to their mean frame by frame.
    sums, counts = torch.zeros_like(mean), weights.new_zeros(length)
    for (frames, lengths), places in x.groups:
        own, longest = weights[places], min(frames.shape[1], length)
        sums[:longest] += (own[:, None, None] * frames[:, :longest]).sum(0)
        counts[:longest] += own.sum() if lengths is None else own @ within(lengths, longest).to(own.dtype)
    return torch.stack([*starts, torch.where(counts[:, None] > 0, sums / counts[:, None], mean)])


def _medoid(x: SeriesSet, weights: Tensor, band: int | None) -> Tensor:
    """`[1]`: the index of the series with the least weighted `dtw` to the others."""
    chosen = weights.nonzero()[:, 0]
    if len(chosen) > _MEDOID_SAMPLE:  # Draw by weight. A fixed seed, as even steps could follow a pattern.
        draws = torch.rand(_MEDOID_SAMPLE, generator=torch.Generator().manual_seed(0), device="cpu")
        drawn = torch.searchsorted(weights[chosen].cpu().cumsum(0)[:-1], draws).to(x.device)
        chosen, counts = chosen[drawn].unique(return_counts=True)
        weights = counts.to(weights.dtype)
    else:
        weights = weights[chosen]
    sample = x if len(chosen) == x.size else x.select(chosen)
    return chosen[(pairwise_dtw(sample, band=band) * weights).sum(1).argmin(0, keepdim=True)]


def _origin_and_spread(x: SeriesSet, weights: Tensor) -> tuple[Tensor, float]:
    parts = []
    for (frames, lengths), places in x.groups:
        counted = (weights[places] > 0)[:, None].expand(frames.shape[:2])
        parts.append(frames[counted if lengths is None else counted & within(lengths, frames.shape[1])])
    real = torch.cat(parts)
    origin = real.mean(0)
    return origin, float((real - origin).square().mean().sqrt())


def _by_dba(job: Averaging, x: SeriesSet, steps: int, advance: Callable[[int], object]) -> Tensor:
    """The best result from the job's centres, after at most so many steps. It takes `job.steps` at a time."""
    every = job.weights
    while steps:
        job = job._replace(**averaged(x, job)._asdict())
        taken = job.steps if job.weights.any() else steps
        advance(taken)
        steps -= taken
    if len(every) == 1:
        return job.centres[0]
    values = averaged(x, job._replace(weights=every, steps=1)).values
    return job.centres[torch.where(every > 0, every * values, 0).sum(1).argmin()]


def _by_lbfgs(options: Options, x: SeriesSet, starts: Tensor, weights: Tensor, descent: Descent) -> Tensor:
    """The descent from the only start, or the better of the descents from the mean and the medoid."""
    if len(starts) == 1:
        return descended(options, x, starts[0], weights, descent)
    # A smoother problem first steers past the poor minima that lie near the mean.
    (mean, medoid), smooth = starts, descent.iterations // 4
    for factor, iterations in ((_SMOOTHING, smooth), (1, descent.iterations - smooth)):
        stage = descent._replace(iterations=iterations)
        mean = descended(options._replace(gamma=factor * options.gamma), x, mean, weights, stage)
    centres = torch.stack([mean, descended(options, x, medoid, weights, descent)])
    return centres[(weights @ pairwise_dtw(x, centres, gamma=options.gamma, band=options.band)).argmin()]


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
        value, gradient = weights.new_zeros(()), torch.zeros_like(centre)
        alone = centre[None].to(descent.dtype)
        for series, places in targets.chunks(len(centre)):
            copies = Series(alone.expand(len(places), -1, -1), None)
            values, gradients, _ = pairs_of(options, copies, series).run("gradient")
            value += weights[places] @ values
            gradient += (weights[places, None, None] * gradients).sum(0)
        if descent.divergence:  # With itself, both sides have the same gradient.
            (own,), (own_gradient,), _ = pairs_of(options, *[Series(alone, None)] * 2).run("gradient")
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


_DESCENT_STEPS, _DESCENT_TOL = 5, 1e-5
_LEAST_GAIN = 1e-3  # As a part of the summed distances.


def dtw_kmeans(
    x: SeriesLike,
    k: int,
    *,
    lengths: TensorLike = None,
    gamma: float = 0.0,
    band: float | None = None,
    init: TensorLike = None,
    max_iter: int = 50,
    seed: int = 0,
    progress: bool = False,
) -> tuple[Tensor, Tensor]:
    """`k` centres `[k, N, D]`, and for each of x's P series the label `[P]` of the nearest.

    An iteration gives each series to its nearest centre, and then moves each centre nearer to its
    series. An empty cluster restarts at the farthest series. It stops when no label changes and the summed
    distance falls by less than a thousandth. There is no gradient.

    Args:
        x: the series, `[P, N, D]` or any form that `pairwise_dtw` takes. Trailing frames of NaN are padding.
        k: the number of clusters.
        lengths: `[P]`, the lengths of a padded `x`.
        gamma: 0 for `dtw` and a step of DBA; more for `soft_dtw_divergence` and a few steps of L-BFGS.
        band: as in `pairwise_dtw`.
        init: `[k, N, D]`, the first centres. By default k-means++ draws series, and stretches them to the
            longest one's length.
        max_iter: the most iterations.
        seed: that of k-means++.
        progress: show a progress bar.

    >>> centres, labels = dtw_kmeans(torch.tensor([0.0, 1, 8, 9]).view(4, 1, 1), 2)
    >>> centres[labels].flatten()
    tensor([0.5000, 0.5000, 8.5000, 8.5000])
    """
    centres, labels, _ = kmeans_with_iterations(
        x,
        k,
        lengths=lengths,
        gamma=gamma,
        band=band,
        init=init,
        max_iter=max_iter,
        seed=seed,
        progress=progress,
    )
    return centres, labels


@torch.no_grad()
def kmeans_with_iterations(
    x: SeriesLike | SeriesSet,
    k: int,
    *,
    lengths: TensorLike = None,
    gamma: float,
    band: float | None,
    init: TensorLike = None,
    max_iter: int,
    seed: int,
    progress: bool = False,
) -> tuple[Tensor, Tensor, int]:
    """For `trajops.interop`: `dtw_kmeans`, and the number of iterations that it took."""
    check_not_traced("dtw_kmeans")
    gamma = check_float("gamma", gamma, minimum=0)
    k, max_iter = check_int("k", k, minimum=1), check_int("max_iter", max_iter, minimum=0)
    seed, progress = check_seed(seed), check_bool("progress", progress)
    given = check_data(x, lengths)
    if k > given.size:
        raise ValueError(f"k must be at most the number of series in x, {given.size}, got {k}")
    series, longest = given.map(lambda part: part.to(compute_dtype(given.dtype))), given.longest()
    start = None if init is None else check_init(init, series, k)
    width = band_in_frames(band, lambda: max(longest, 0 if start is None else start.shape[1]))
    data = _ClusteredSeries(series, check_options(gamma, width))
    centres = data.draw(k, longest, seed) if start is None else start
    (distances, labels), done = data.distances(centres).min(1), 0
    with progress_bar(progress, max_iter, "iteration") as advance:
        for done in range(1, max_iter + 1):
            centres, before, old_labels = data.moved(centres, labels, distances), distances.sum(), labels
            distances, labels = data.distances(centres).min(1)
            advance(1)
            if labels.equal(old_labels) and before - distances.sum() <= _LEAST_GAIN * before.abs():
                advance(max_iter - done)
                break
    if given.dtype != centres.dtype:  # Rounding a centre may change who is nearest to it.
        labels = data.distances(centres.to(given.dtype).to(centres.dtype)).argmin(1)
    return centres.to(given.dtype), labels, done


class _ClusteredSeries:
    def __init__(self, series: SeriesSet, options: Options) -> None:
        self.series, self.options = series, options
        self.own = with_themselves(options, series) if options.gamma else None

    def distances(self, centres: Tensor) -> Tensor:
        """[P, k]: each series' `dtw` to each centre, or with `gamma` their divergence."""
        others = as_set("centres", centres, "lengths", None)
        across = pairwise_dtw(self.series, others, gamma=self.options.gamma, band=self.options.band)
        if self.own is None:
            return across
        return divergences(across, self.own, with_themselves(self.options, others))

    def as_centres(self, indices: Tensor, length: int) -> Tensor:
        return self.series.select(indices.to(self.series.device)).each(lambda part: stretched(part, length))

    def draw(self, k: int, length: int, seed: int) -> Tensor:
        """Greedy k-means++: of a few series drawn by their distance, take the one that gains most."""
        random, trials = torch.Generator().manual_seed(seed), 2 + int(math.log(k))
        nearest = torch.full((self.series.size,), math.inf, dtype=torch.float64, device="cpu")
        centres: list[Tensor] = []
        for _ in range(k):
            chances = nearest if 0 < nearest.sum() < math.inf else torch.ones_like(nearest)
            drawn = torch.multinomial(chances, trials if centres else 1, replacement=True, generator=random)
            candidates = self.as_centres(drawn, length)
            lowered = self.distances(candidates).cpu().clamp(min=0).minimum(nearest[:, None])
            best = int(lowered.sum(0).argmin())
            centres.append(candidates[best])
            nearest = lowered[:, best]
        return torch.stack(centres)

    def moved(self, centres: Tensor, labels: Tensor, distances: Tensor) -> Tensor:
        counts, wide = labels.bincount(minlength=len(centres)), wide_dtype(centres.device)
        if self.options.gamma:
            centres = centres.clone()
            descent = Descent(_DESCENT_STEPS, _DESCENT_TOL, centres.dtype, divergence=True)
            for label in counts.nonzero()[:, 0].tolist():
                members = self.series.select((labels == label).nonzero()[:, 0]).map(
                    lambda part: part.to(wide)
                )
                start = centres[label].to(wide)
                weights = start.new_full((members.size,), 1 / members.size)
                centres[label] = descended(self.options, members, start, weights, descent)
        else:
            belongs = labels == torch.arange(len(centres), device=labels.device)[:, None]
            weights, values = belongs.to(wide), distances.to(wide).expand_as(belongs)
            job = Averaging(centres.to(wide), weights, values, self.options.band, steps=1, least_gain=0.0)
            centres = averaged(self.series, job).centres.to(centres.dtype)
        if len(empty := (counts == 0).nonzero()[:, 0]):
            centres[empty] = self.as_centres(distances.topk(len(empty)).indices, centres.shape[1])
        return centres
