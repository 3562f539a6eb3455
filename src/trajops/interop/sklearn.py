"""scikit-learn estimators for series under DTW.

`X` is `[n, T]`, `[n, T, D]`, or a list of `[t]` or `[t, D]` arrays. Trailing frames of NaN are padding. A
distance is the square root of `trajops.dtw`. Both are as in tslearn.

With `channels_first=True`, series are `[D, t]`, as in aeon. `False` means `[t, D]`. So does `None`, but `fit`
then refuses series with more channels than frames. A float as `band` is a fraction of the longest series that
`fit` saw.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trajops import nearest_dtw, pairwise_dtw
from trajops._runtime.checks import check_bool, check_int, check_unmasked, describe
from trajops._runtime.optional import require
from trajops.align import SeriesSet, as_set, band_in_frames, kmeans_with_iterations

if not TYPE_CHECKING:
    require("sklearn", "scikit-learn", "trajops.interop.sklearn")

from sklearn import base
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

__all__ = ["KMeans", "KNeighborsClassifier", "KNeighborsRegressor"]


# scikit-learn converts any other dtype to the first.
_DTYPES = [np.float64, np.float32, np.int8, np.uint8, np.int16, np.uint16]


def _read(X: Any, channels_first: bool | None, name: str = "X") -> SeriesSet:
    """With any padding of NaN still in place."""

    def checked(array: Any, axes: int) -> np.ndarray:
        """With its channels last, as axis number `axes`."""
        check_unmasked(name, array)
        options = {"dtype": _DTYPES, "ensure_all_finite": "allow-nan", "allow_nd": True, "input_name": name}
        array = check_array(array, ensure_2d=axes == 2, **options)
        if array.ndim == axes:
            return array[..., None]
        return array.swapaxes(-1, -2) if channels_first else array

    listed = isinstance(X, list | tuple) or (getattr(X, "dtype", None) == np.dtype(object) and X.ndim == 1)
    if not (listed and len(X) and all(np.ndim(series) for series in X)):
        return as_set(name, checked(X, 2), "lengths", None)
    every = [checked(series, 1) for series in X]
    if len(channels := {series.shape[-1] for series in every}) > 1:
        raise ValueError(
            f"{name}'s series must have the same channels, got from {min(channels)} to {max(channels)}: "
            f"is channels_first={channels_first} right for them?"
        )
    return as_set(name, every, "lengths", None)


def _column_names(X: Any) -> list[str]:
    """A DataFrame's. As in scikit-learn, they count only if all are text."""
    names = list(getattr(X, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else []


class _Estimator(base.BaseEstimator):
    band: float | None
    channels_first: bool | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _read_to_fit(self, X: Any) -> SeriesSet:
        if self.channels_first is not None:
            return _read(X, check_bool("channels_first", self.channels_first)).unpadded("X", "lengths")
        series = _read(X, None)
        if series.channels <= series.longest():  # Or NaN in the wrong axis would hide the cause.
            series = series.unpadded("X", "lengths")
        if series.channels > series.longest():
            raise ValueError(
                f"X has {series.channels} channels but at most {series.longest()} frames: pass "
                "channels_first=True if it is [series, channels, time], or False if it is meant so"
            )
        return series

    def _note_layout(self, X: Any, series: SeriesSet, longest: int) -> None:
        self._columns = _column_names(X)
        self._channels, self._channels_first, self._longest = series.channels, self.channels_first, longest
        self.n_features_in_ = max(group.series.frames.shape[1] for group in series.groups)

    def _read_as_fitted(self, X: Any) -> SeriesSet:
        check_is_fitted(self)
        for place, (name, fitted) in enumerate(zip(_column_names(X), self._columns, strict=False)):
            if name != fitted:  # Either may have more, as series may have any length.
                raise ValueError(f"X's column {place} must be {fitted!r}, as in fit, got {name!r}")
        if getattr(X, "shape", ())[1:] == (1,) and self._longest > 1:
            raise ValueError(f"X must be [series, time], got {list(X.shape)}. For one series, pass [X]")
        series = _read(X, self._channels_first)
        if series.channels != self._channels:
            axes = f"{self._channels}, time" if self._channels_first else f"time, {self._channels}"
            raise ValueError(f"X must be [series, {axes}], as in fit, got {series.channels} channels")
        return series.unpadded("X", "lengths")

    def _band(self) -> int | None:
        return band_in_frames(self.band, lambda: self._longest)


class _Neighbors(_Estimator):
    def __init__(
        self,
        n_neighbors: int = 1,
        *,
        band: float | None = None,
        weights: str | Callable[[np.ndarray], np.ndarray] = "uniform",
        channels_first: bool | None = None,
    ) -> None:
        self.n_neighbors, self.band, self.weights = n_neighbors, band, weights
        self.channels_first = channels_first

    def _keep(self, X: Any, y: np.ndarray) -> None:
        check_int("n_neighbors", self.n_neighbors, minimum=1)
        named = isinstance(self.weights, str) and self.weights in ("uniform", "distance")
        if not (named or callable(self.weights)):
            raise ValueError(
                f"weights must be 'uniform', 'distance' or a function, got {describe(self.weights)}"
            )
        series = self._read_to_fit(X)
        band_in_frames(self.band, series.longest)
        if len(y) != series.size:
            raise ValueError(f"X and y have inconsistent numbers of samples: {series.size} and {len(y)}")
        self._series, self._targets, self.n_samples_fit_ = series, y.copy(), series.size
        self._note_layout(X, series, series.longest())

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and the indices `[n, n_neighbors]` of the nearest training series, nearest first.

        Without `X`, they are those of each training series among the others.
        """
        check_is_fitted(self)
        queries, spare = (self._series, 1) if X is None else (self._read_as_fitted(X), 0)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        k = check_int("n_neighbors", k, minimum=1, maximum=self.n_samples_fit_ - spare)
        found = nearest_dtw(queries, self._series, k=k + spare, band=self._band())
        distances, indices = found[0].sqrt().numpy(), found[1].numpy()
        if X is None:
            others = indices != np.arange(len(indices))[:, None]
            others[others.all(1), -1] = False  # Copies of the series have crowded it out.
            distances, indices = distances[others].reshape(-1, k), indices[others].reshape(-1, k)
        return (distances, indices) if return_distance else indices

    def _votes(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The neighbours' targets, and weights that sum to 1. By distance, exact matches share all of it."""
        distances, indices = self.kneighbors(X)
        weights = np.ones(distances.shape)
        if callable(self.weights):
            weights = np.asarray(self.weights(distances), np.float64)
            if weights.shape != distances.shape:
                raise ValueError(
                    f"weights must return shape {list(distances.shape)}, got {describe(weights)}"
                )
            usable = np.isfinite(weights).all(1) & (weights >= 0).all(1) & weights.any(1)
            for row in np.flatnonzero(~usable)[:1]:
                raise ValueError(
                    "weights must return finite numbers, not negative and not all 0, "
                    f"got {weights[row]} for series {row}"
                )
        elif self.weights == "distance":
            np.divide(distances[:, :1], distances, out=weights, where=distances > distances[:, :1])
        return self._targets[indices], weights / weights.sum(1, keepdims=True)


class KNeighborsClassifier(base.ClassifierMixin, _Neighbors):
    """A vote of the `n_neighbors` nearest training series.

    `weights` is `"uniform"`, `"distance"`, or a function from an array of distances to their weights.
    """

    def fit(self, X: Any, y: Any) -> Self:
        check_unmasked("y", y)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, targets = np.unique(y, return_inverse=True)
        self._keep(X, targets)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        targets, weights = self._votes(X)
        shares = np.zeros((len(targets), len(self.classes_)))
        np.add.at(shares, (np.arange(len(targets))[:, None], targets), weights)
        return shares

    def predict(self, X: Any) -> np.ndarray:
        chosen = self.predict_proba(X).argmax(1)
        return self.classes_[chosen]


class KNeighborsRegressor(base.MultiOutputMixin, base.RegressorMixin, _Neighbors):
    """The mean target of the `n_neighbors` nearest training series. `weights` is as for the classifier."""

    def fit(self, X: Any, y: Any) -> Self:
        if y is None:
            raise ValueError("KNeighborsRegressor requires y to be passed, but the target y is None")
        check_unmasked("y", y)
        self._keep(X, check_array(y, ensure_2d=False, input_name="y"))
        return self

    def predict(self, X: Any) -> np.ndarray:
        targets, weights = self._votes(X)
        return np.einsum("nk,nk...->n...", weights, targets)


class KMeans(base.ClassNamePrefixFeaturesOutMixin, base.ClusterMixin, base.TransformerMixin, _Estimator):
    """`trajops.dtw_kmeans`. With `gamma` above 0, a distance is the root of the divergence.

    `init` is `"k-means++"`, which is run `n_init` times to keep the least inertia, or the first centres, laid
    out as `X` is. After `fit`, `cluster_centers_` is `[n_clusters, T, D]`, or with `channels_first`
    `[n_clusters, D, T]`, and `inertia_` is the sum of the squared distances.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        gamma: float = 0.0,
        band: float | None = None,
        init: Any = "k-means++",
        n_init: int = 1,
        max_iter: int = 50,
        random_state: Any = None,
        channels_first: bool | None = None,
    ) -> None:
        self.n_clusters, self.gamma, self.band = n_clusters, gamma, band
        self.init, self.n_init, self.max_iter = init, n_init, max_iter
        self.random_state, self.channels_first = random_state, channels_first

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        series, runs = self._read_to_fit(X), check_int("n_init", self.n_init, minimum=1)
        if series.size < check_int("n_clusters", self.n_clusters, minimum=1):
            raise ValueError(f"n_clusters must be at most n_samples={series.size}, got {self.n_clusters}")
        init, random = self._first_centres(), check_random_state(self.random_state)
        longest = max(series.longest(), 0 if init is None else init.shape[1])
        band, best = band_in_frames(self.band, lambda: longest), None
        for _ in range(runs if init is None else 1):
            centres, labels, iterations = kmeans_with_iterations(
                series,
                self.n_clusters,
                gamma=self.gamma,
                band=band,
                init=init,
                max_iter=self.max_iter,
                seed=random.randint(2**31 - 1),
            )
            inertia = float(self._between(series, centres.numpy(), band).min(1).sum())
            if best is None or inertia < best[0]:
                best = inertia, centres.numpy(), labels.numpy(), iterations
        assert best is not None
        self.inertia_, found, self.labels_, self.n_iter_ = best
        self.cluster_centers_ = found.swapaxes(1, 2).copy() if self.channels_first else found
        self._n_features_out = self.n_clusters
        self._note_layout(X, series, longest)
        return self

    def _first_centres(self) -> Any:
        """`[n_clusters, T, D]`, or None for k-means++."""
        if isinstance(self.init, str):
            if self.init != "k-means++":
                raise ValueError(f"init must be 'k-means++' or an array of centres, got {self.init!r}")
            return None
        centres = _read(self.init, self.channels_first, "init").unpadded("init", "lengths")
        ((frames, lengths), _), *others = centres.groups
        if others or (lengths is not None and lengths.min() != lengths.max()):
            raise ValueError("init must hold centres of one length, got several lengths")
        return frames if lengths is None else frames[:, : int(lengths[0])]

    def transform(self, X: Any) -> np.ndarray:
        """The distances `[n, n_clusters]` to the centres."""
        return np.sqrt(self._squared_distances(X).clip(min=0))

    def predict(self, X: Any) -> np.ndarray:
        return self._squared_distances(X).argmin(1)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the sum of the squared distances to the nearest centres."""
        return -float(self._squared_distances(X).min(1).sum())

    def _squared_distances(self, X: Any) -> np.ndarray:
        series, centres = self._read_as_fitted(X), self.cluster_centers_
        return self._between(
            series, centres.swapaxes(1, 2) if self._channels_first else centres, self._band()
        )

    def _between(self, series: SeriesSet, centres: np.ndarray, band: int | None) -> np.ndarray:
        return pairwise_dtw(series, centres, gamma=self.gamma, divergence=self.gamma > 0, band=band).numpy()
