"""scikit-learn estimators for series under DTW.

`X` is `[n, T]`, `[n, T, D]`, or a list of `[t]` or `[t, D]` arrays. Trailing frames of NaN are padding. A
distance is the square root of `trajops.dtw`. Both are as in tslearn.
"""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trajops import nearest_dtw, pairwise_dtw
from trajops._runtime.checks import check_choice, check_int
from trajops._runtime.optional import require
from trajops.align import kmeans_with_iterations

if not TYPE_CHECKING:
    require("sklearn", "scikit-learn", "trajops.interop.sklearn")

from sklearn import base
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

__all__ = ["KMeans", "KNeighborsClassifier", "KNeighborsRegressor"]


def _read(X: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Frames `[n, T, D]`, and their lengths if any is padded."""
    options = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan", "allow_nd": True}
    listed = isinstance(X, list | tuple) or (getattr(X, "dtype", None) == np.dtype(object) and X.ndim == 1)
    if listed and len(X) and all(np.ndim(series) for series in X):
        every = [check_array(series, ensure_2d=False, input_name="X", **options) for series in X]
        if len(shapes := {series.shape[1:] or (1,) for series in every}) > 1:
            raise ValueError(f"X's series must have the same channels, got {sorted(shapes)}")
        X = np.full((len(every), max(map(len, every)), *shapes.pop()), np.nan, np.result_type(*every))
        for padded, series in zip(X, every, strict=True):
            padded[: len(series)] = series.reshape(len(series), *X.shape[2:])
    frames = np.atleast_3d(check_array(X, input_name="X", **options))
    if frames.ndim != 3:
        raise ValueError(f"X must be [series, time] or [series, time, channels], got shape {frames.shape}")
    if not (missing := np.isnan(frames)).any():
        return frames, None
    lengths = frames.shape[1] - missing.all(2)[:, ::-1].argmin(1)
    for index, time in np.argwhere(missing.any(2) & (np.arange(frames.shape[1]) < lengths[:, None]))[:1]:
        raise ValueError(
            f"X may hold NaN only as padding after a series, got one in series {index} at {time}"
        )
    return frames, lengths


class _Estimator(base.BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _read_like(self, X: Any, fitted: str) -> tuple[np.ndarray, np.ndarray | None]:
        check_is_fitted(self)
        (frames, lengths), channels = _read(X), getattr(self, fitted).shape[2]
        if frames.shape[2] != channels:
            raise ValueError(f"X must be [series, time, {channels}], as in fit, got shape {frames.shape}")
        return frames, lengths


class _Neighbors(_Estimator):
    def __init__(self, n_neighbors: int = 1, *, band: int | None = None, weights: str = "uniform") -> None:
        self.n_neighbors, self.band, self.weights = n_neighbors, band, weights

    def _keep(self, X: Any, y: np.ndarray) -> None:
        check_int("n_neighbors", self.n_neighbors, minimum=1)
        check_int("band", 0 if self.band is None else self.band, minimum=0)
        check_choice("weights", self.weights, ("uniform", "distance"))
        frames, lengths = _read(X)
        check_consistent_length(frames, y)
        self._frames, self._lengths, self._targets = np.array(frames, order="C"), lengths, y.copy()
        self.n_samples_fit_, self.n_features_in_ = frames.shape[:2]

    def kneighbors(self, X: Any, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and the indices `[n, n_neighbors]` of the nearest training series, nearest first."""
        frames, lengths = self._read_like(X, "_frames")
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        k = check_int("n_neighbors", k, minimum=1, maximum=self.n_samples_fit_)
        values, indices = nearest_dtw(
            frames, self._frames, k=k, band=self.band, x_lengths=lengths, y_lengths=self._lengths
        )
        return (values.sqrt().numpy(), indices.numpy()) if return_distance else indices.numpy()

    def _votes(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The neighbours' targets, and weights that sum to 1. By distance, exact matches share all of it."""
        distances, indices = self.kneighbors(X)
        weights = np.ones(distances.shape)
        if self.weights == "distance":
            np.divide(distances[:, :1], distances, out=weights, where=distances > distances[:, :1])
        return self._targets[indices], weights / weights.sum(1, keepdims=True)


class KNeighborsClassifier(base.ClassifierMixin, _Neighbors):
    """A vote of the `n_neighbors` nearest training series. `weights` is `"uniform"` or `"distance"`."""

    def fit(self, X: Any, y: Any) -> Self:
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
        self._keep(X, check_array(y, ensure_2d=False, input_name="y"))
        return self

    def predict(self, X: Any) -> np.ndarray:
        targets, weights = self._votes(X)
        return np.einsum("nk,nk...->n...", weights, targets)


class KMeans(base.ClusterMixin, base.TransformerMixin, _Estimator):
    """`trajops.dtw_kmeans`. With `gamma` above 0, a distance is the root of the divergence.

    After `fit`, `cluster_centers_` is `[n_clusters, T, D]`, and `inertia_` the sum of the squared distances.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        gamma: float = 0.0,
        band: int | None = None,
        max_iter: int = 50,
        random_state: Any = None,
    ) -> None:
        self.n_clusters, self.gamma, self.band = n_clusters, gamma, band
        self.max_iter, self.random_state = max_iter, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        frames, lengths = _read(X)
        if len(frames) < check_int("n_clusters", self.n_clusters, minimum=1):
            raise ValueError(f"n_clusters must be at most n_samples={len(frames)}, got {self.n_clusters}")
        centres, labels, self.n_iter_ = kmeans_with_iterations(
            frames,
            self.n_clusters,
            lengths=lengths,
            gamma=self.gamma,
            band=self.band,
            max_iter=self.max_iter,
            seed=check_random_state(self.random_state).randint(2**31 - 1),
        )
        self.cluster_centers_, self.labels_ = centres.numpy(), labels.numpy()
        self.n_features_in_, self.inertia_ = frames.shape[1], -self.score(frames)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The distances `[n, n_clusters]` to the centres."""
        return np.sqrt(self._squared_distances(X).clip(min=0))

    def predict(self, X: Any) -> np.ndarray:
        return self._squared_distances(X).argmin(1)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the sum of the squared distances to the nearest centres."""
        return -float(self._squared_distances(X).min(1).sum())

    def _squared_distances(self, X: Any) -> np.ndarray:
        frames, lengths = self._read_like(X, "cluster_centers_")
        return pairwise_dtw(
            frames,
            self.cluster_centers_,
            gamma=self.gamma,
            divergence=self.gamma > 0,
            band=self.band,
            x_lengths=lengths,
        ).numpy()
