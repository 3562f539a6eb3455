"""k-means under DTW or soft-DTW."""

import math

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_bool, check_float, check_int, check_seed
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops._runtime.modes import check_not_traced
from trajops._runtime.progress import progress_bar
from trajops.align._barycenter import Descent, check_data, check_init, descended, stretched
from trajops.align._dba import Averaging, averaged
from trajops.align._options import Options, check_options
from trajops.align._pairwise import divergences, pairwise_dtw, with_themselves
from trajops.align._series import SeriesLike
from trajops.align._sets import SeriesSet, as_set, band_in_frames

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
    data = _Data(series, check_options(gamma, width))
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


class _Data:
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
