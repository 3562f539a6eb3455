"""k-means under DTW or soft-DTW."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from trajops._runtime.checks import TensorLike, check_bool, check_float, check_int, check_seed
from trajops._runtime.dtypes import compute_dtype, wide_dtype
from trajops._runtime.modes import check_not_traced
from trajops._runtime.progress import progress_bar
from trajops.align._barycenter import Descent, averaged, check_data, check_init, descended
from trajops.align._functions import divergence_of
from trajops.align._options import Options, check_options
from trajops.align._pairwise import pairwise_dtw, with_themselves
from trajops.align._series import Series, SeriesLike, as_series

_DESCENT_STEPS, _DESCENT_TOL = 5, 1e-5
_LEAST_GAIN = 1e-3  # As a part of the summed distances.


def dtw_kmeans(
    x: SeriesLike,
    k: int,
    *,
    lengths: TensorLike = None,
    gamma: float = 0.0,
    band: int | None = None,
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
        x: the series, `[P, N, D]` or any form that `soft_dtw` takes.
        k: the number of clusters.
        lengths: `[P]`, the lengths of a padded `x`.
        gamma: 0 for `dtw` and a step of DBA; more for `soft_dtw_divergence` and a few steps of L-BFGS.
        band: as in `soft_dtw`.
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
    x: SeriesLike,
    k: int,
    *,
    lengths: TensorLike,
    gamma: float,
    band: int | None,
    init: TensorLike = None,
    max_iter: int,
    seed: int,
    progress: bool = False,
) -> tuple[Tensor, Tensor, int]:
    """For `trajops.interop`: `dtw_kmeans`, and the number of iterations that it took."""
    check_not_traced("dtw_kmeans")
    options = check_options(gamma := check_float("gamma", gamma, minimum=0), band)
    k, max_iter = check_int("k", k, minimum=1), check_int("max_iter", max_iter, minimum=0)
    seed, progress = check_seed(seed), check_bool("progress", progress)
    given = as_series("x", x, "lengths", lengths)
    frames, lengths = check_data(given)
    if k > len(frames):
        raise ValueError(f"k must be at most the number of series in x, {len(frames)}, got {k}")
    data = _Data(Series(frames.to(compute_dtype(given.frames.dtype)), given.lengths), lengths, options)
    centres = data.draw(k, seed) if init is None else check_init(init, data.series.frames, k)
    (distances, labels), done = data.distances(centres).min(1), 0
    with progress_bar(progress, max_iter, "iteration") as advance:
        for done in range(1, max_iter + 1):
            centres, before, old_labels = data.moved(centres, labels, distances), distances.sum(), labels
            distances, labels = data.distances(centres).min(1)
            advance(1)
            if labels.equal(old_labels) and before - distances.sum() <= _LEAST_GAIN * before.abs():
                advance(max_iter - done)
                break
    if given.frames.dtype != centres.dtype:  # Rounding a centre may change who is nearest to it.
        labels = data.distances(centres.to(given.frames.dtype).to(centres.dtype)).argmin(1)
    return centres.to(given.frames.dtype), labels, done


class _Data:
    def __init__(self, series: Series, lengths: Tensor, options: Options) -> None:
        self.series, self.lengths, self.options = series, lengths.tolist(), options
        self.own = with_themselves(options, series)[:, None] if options.gamma else None

    def distances(self, centres: Tensor) -> Tensor:
        """[P, k]: each series' `dtw` to each centre, or with `gamma` their divergence."""
        (frames, lengths), (gamma, band, *_) = self.series, self.options
        across = pairwise_dtw(frames, centres, gamma=gamma, band=band, x_lengths=lengths)
        if self.own is None:
            return across
        return divergence_of(across, self.own, with_themselves(self.options, Series(centres, None)))

    def stretched(self, indices: list[int], length: int) -> Tensor:
        chosen = (self.series.frames[index, None, : self.lengths[index]].mT for index in indices)
        return torch.cat(
            [interpolate(one, length, mode="linear", align_corners=True) for one in chosen]
        ).mT.contiguous()

    def draw(self, k: int, seed: int) -> Tensor:
        """Greedy k-means++: of a few series drawn by their distance, take the one that gains most."""
        random, trials = torch.Generator().manual_seed(seed), 2 + int(math.log(k))
        nearest = torch.full((len(self.lengths),), math.inf, dtype=torch.float64, device="cpu")
        centres: list[Tensor] = []
        for _ in range(k):
            chances = nearest if 0 < nearest.sum() < math.inf else torch.ones_like(nearest)
            drawn = torch.multinomial(chances, trials if centres else 1, replacement=True, generator=random)
            candidates = self.stretched(drawn.tolist(), max(self.lengths))
            lowered = self.distances(candidates).cpu().clamp(min=0).minimum(nearest[:, None])
            best = int(lowered.sum(0).argmin())
            centres.append(candidates[best])
            nearest = lowered[:, best]
        return torch.stack(centres)

    def moved(self, centres: Tensor, labels: Tensor, distances: Tensor) -> Tensor:
        counts = labels.bincount(minlength=len(centres))
        if self.options.gamma:
            centres, wide = centres.clone(), wide_dtype(centres.device)
            descent = Descent(_DESCENT_STEPS, _DESCENT_TOL, centres.dtype, divergence=True)
            for label in counts.nonzero()[:, 0].tolist():
                frames, lengths = self.series.select((labels == label).nonzero()[:, 0])
                members, start = Series(frames.to(wide), lengths), centres[label].to(wide)
                weights = start.new_full((len(frames),), 1 / len(frames))
                centres[label] = descended(self.options, members, start, weights, descent)
        else:
            centres = averaged(self.options, self.series, centres, labels, torch.ones_like(distances))[0]
        if len(empty := (counts == 0).nonzero()[:, 0]):
            centres[empty] = self.stretched(distances.topk(len(empty)).indices.tolist(), centres.shape[1])
        return centres
