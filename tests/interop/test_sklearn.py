import numpy as np
import pytest

pytest.importorskip("sklearn")
from sklearn import neighbors
from sklearn.utils.estimator_checks import parametrize_with_checks

from examples import classify_and_cluster
from trajops.interop.sklearn import KMeans, KNeighborsClassifier, KNeighborsRegressor

_ANY_LENGTH = "it wants an error for another number of features, but series may have any length"
NOT_FOR_SERIES = dict.fromkeys(
    ["check_n_features_in_after_fitting", "check_classifiers_train", "check_transformer_general"], _ANY_LENGTH
)


@parametrize_with_checks(
    [KNeighborsClassifier(), KNeighborsRegressor(3, band=0, weights="distance"), KMeans(3, max_iter=5)],
    expected_failed_checks=lambda _: NOT_FOR_SERIES,
    xfail_strict=True,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_with_band_0_they_are_scikit_learns_own(weights):
    random = np.random.default_rng(0)
    train, labels, targets = (
        random.normal(size=(400, 6)),
        random.choice(list("abc"), 400),
        random.normal(size=(400, 2)),
    )
    test = np.concatenate([random.normal(size=(30, 6)), train[:2]])
    for ours, theirs, y, method in (
        (KNeighborsClassifier, neighbors.KNeighborsClassifier, labels, "predict_proba"),
        (KNeighborsRegressor, neighbors.KNeighborsRegressor, targets, "predict"),
    ):
        found, expected = (
            ours(4, band=0, weights=weights).fit(train, y),
            theirs(4, weights=weights).fit(train, y),
        )
        np.testing.assert_allclose(getattr(found, method)(test), getattr(expected, method)(test))
        np.testing.assert_allclose(found.kneighbors(test), expected.kneighbors(test))
        assert found.score(train[::-1], y) == pytest.approx(expected.score(train[::-1], y))


@pytest.mark.parametrize("gamma", [0, 0.1])
def test_lists_and_nan_padding_are_the_same(gamma):
    listed = [np.sin(np.arange(n)) + 5 * (n % 2) for n in range(5, 13)]
    padded = np.stack([np.pad(series, (0, 14 - len(series)), constant_values=np.nan) for series in listed])
    one, other = (KMeans(2, gamma=gamma, random_state=0).fit(X) for X in (listed, padded[..., None]))
    np.testing.assert_allclose(one.cluster_centers_, other.cluster_centers_, atol=1e-6)
    assert one.labels_.tolist() == one.predict(padded).tolist() == one.labels_[:2].tolist() * 4
    assert one.inertia_ == pytest.approx(np.square(one.transform(np.array(listed, object)).min(1)).sum())
    classifier = KNeighborsClassifier().fit(padded, range(8))
    assert classifier.predict(listed[::-1]).tolist() == list(range(8))[::-1]


def test_refusals_leave_the_fit_as_it_was():
    X = np.arange(24.0).reshape(2, 4, 3)
    classifier = KNeighborsClassifier().fit(X, ["a", "b"])
    with pytest.raises(ValueError, match=r"X must be \[series, time, 3\]"):
        classifier.predict(X.transpose(0, 2, 1))
    with pytest.raises(ValueError, match="only as padding after a series, got one in series 1 at 2"):
        classifier.fit(np.where(X == 19, np.nan, X), ["c", "d"])
    with pytest.raises(ValueError, match="same channels"):
        classifier.fit([X[0], X[1, :, :2]], ["c", "d"])
    with pytest.raises(ValueError, match="n_neighbors must be at most 2"):
        classifier.kneighbors(X, 3)
    assert classifier.predict(X).tolist() == ["a", "b"]


def test_a_grid_search_on_gunpoint(data):
    parts = (classify_and_cluster.load(data / "series" / "gunpoint.npz", part) for part in ("train", "test"))
    band, error = classify_and_cluster.classify(*parts, bands=(0, None))
    assert (band, round(error, 4)) == (0, 0.0867)


def test_kmeans_of_japanese_vowels(data):
    assert (
        classify_and_cluster.cluster(
            *classify_and_cluster.load(data / "series" / "japanese_vowels.npz", "train")
        )
        > 0.6
    )
