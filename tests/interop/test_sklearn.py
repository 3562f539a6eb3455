import pickle

import numpy as np
import pytest

pytest.importorskip("sklearn")
from sklearn import cluster, metrics, neighbors, pipeline, preprocessing
from sklearn.utils.estimator_checks import parametrize_with_checks

import trajops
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


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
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
        np.testing.assert_allclose(found.kneighbors(), expected.kneighbors())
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


def test_copies_are_each_others_neighbours():
    fitted = KNeighborsRegressor().fit(np.zeros((4, 3)), range(4))
    assert fitted.kneighbors(n_neighbors=2, return_distance=False).tolist() == [
        [1, 2],
        [0, 2],
        [0, 1],
        [0, 1],
    ]
    with pytest.raises(ValueError, match="n_neighbors must be at most 3"):
        fitted.kneighbors(n_neighbors=4)


@pytest.mark.parametrize(
    "weights", [np.zeros_like, np.negative, np.ravel, lambda distances: distances + np.inf]
)
def test_weights_that_make_no_vote_are_refused(weights):
    fitted = KNeighborsClassifier(2, weights=weights).fit(np.eye(3), range(3))
    with pytest.raises(ValueError, match="weights must return"):
        fitted.predict(np.ones((2, 3)))


@pytest.mark.parametrize("listed", [False, True])
def test_channels_first(listed):
    X, y = np.random.default_rng(0).normal(size=(12, 20, 3)), np.arange(12) % 3
    last = [series[: 8 + n] for n, series in enumerate(X)] if listed else X
    first = [series.T for series in last] if listed else X.swapaxes(1, 2)
    for estimator in KNeighborsClassifier(), KNeighborsRegressor(), KMeans(2):
        with pytest.raises(ValueError, match="channels_first"):
            estimator.fit(first, y)
    fitted = KNeighborsClassifier(3, channels_first=True).fit(first, y).set_params(channels_first=False)
    np.testing.assert_array_equal(
        fitted.kneighbors(first), KNeighborsClassifier(3).fit(last, y).kneighbors(last)
    )
    assert KNeighborsClassifier(channels_first=False).fit(X[:, :2], y).score(X[:, :2], y) == 1

    found = KMeans(2, init=X[:2].swapaxes(1, 2), channels_first=True).fit(first)
    expected = KMeans(2, init=X[:2]).fit(last)
    np.testing.assert_array_equal(found.cluster_centers_, expected.cluster_centers_.swapaxes(1, 2))
    np.testing.assert_array_equal(found.transform(first), expected.transform(last))


def test_fit_fixes_the_length_that_a_fraction_as_band_is_of():
    X, longer = np.random.default_rng(0).normal(size=(2, 9, 40))
    X[:, 20:] = np.nan
    for kind, method in (KNeighborsRegressor, "kneighbors"), (KMeans, "transform"):
        options = {"n_clusters": 2, "random_state": 0} if kind is KMeans else {}
        found, expected = (
            getattr(kind(band=band, **options).fit(X, range(9)), method)(longer) for band in (0.1, 2)
        )
        np.testing.assert_array_equal(found, expected)
        with pytest.raises(ValueError, match="None for no band"):
            kind(band=1.0).fit(X, range(9))


def test_one_long_series_pads_no_other():
    X = [np.arange(n, dtype=np.int16) for n in [3] * 99 + [1000]]
    fitted = KNeighborsClassifier().fit(X, [0] * 99 + [1])
    assert len(pickle.dumps(fitted)) < 20_000
    assert fitted.predict(X[::-1]).tolist() == [1] + [0] * 99


def test_n_init_keeps_the_least_inertia():
    X, random = np.random.default_rng(0).normal(size=(40, 8)), np.random.RandomState(2)
    runs = [KMeans(5, random_state=random).fit(X) for _ in range(4)]
    best, found = min(runs, key=lambda run: run.inertia_), KMeans(5, n_init=4, random_state=2).fit(X)
    assert found.inertia_ == best.inertia_ < runs[0].inertia_
    assert (found.labels_.tolist(), found.n_iter_) == (best.labels_.tolist(), best.n_iter_)


def test_given_centres_with_band_0_are_scikit_learns_kmeans():
    X = np.random.default_rng(0).normal(size=(40, 5))
    found, expected = (
        KMeans(3, init=X[:3], band=0, n_init=5).fit(X),
        cluster.KMeans(3, init=X[:3], tol=0).fit(X),
    )
    np.testing.assert_allclose(found.cluster_centers_[..., 0], expected.cluster_centers_)
    for init, message in (
        ("random", "'k-means"),
        (X[:2], r"\[3, time, 1\]"),
        ([X[0], X[1], X[2, :2]], "one length"),
    ):
        with pytest.raises(ValueError, match=f"init must .*{message}"):
            KMeans(3, init=init).fit(X)


def test_kmeans_in_a_pipeline_that_gives_data_frames():
    X = pytest.importorskip("pandas").DataFrame(np.eye(4), index=list("abcd"))
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), KMeans(2)).set_output(transform="pandas")
    found = steps.fit_transform(X)
    assert (list(found.columns), list(found.index)) == (["kmeans0", "kmeans1"], list("abcd"))


def test_divergences_of_near_copies_serve_as_distances():
    random = np.random.default_rng(0)
    X = (random.normal(size=(2, 50)).repeat(10, 0) + 1e-4 * random.normal(size=(20, 50))).astype(np.float32)
    distances = trajops.pairwise_dtw(X, gamma=1, divergence=True)
    assert metrics.silhouette_score(distances, np.arange(20) // 10, metric="precomputed") > 0.999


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


def test_masked_entries_are_refused_and_an_empty_mask_is_not():
    x, y = np.arange(12.0).reshape(3, 4), np.arange(3)
    for estimator in (KNeighborsClassifier(1), KNeighborsRegressor(1)):
        for data in ((np.ma.masked_greater(x, 10), y), (x, np.ma.masked_greater(y, 1))):
            with pytest.raises(ValueError, match="no masked entries"):
                estimator.fit(*data)
        assert estimator.fit(np.ma.masked_greater(x, 20), y).predict(x).tolist() == [0, 1, 2]


@pytest.mark.parametrize("model", [KNeighborsClassifier(), KMeans(2, random_state=0)], ids=repr)
def test_data_that_is_laid_out_otherwise_than_in_fit_is_refused(model):
    pandas = pytest.importorskip("pandas")
    X = pandas.DataFrame(np.random.default_rng(0).normal(size=(6, 12)), columns=[f"t{t}" for t in range(12)])
    model.fit(X.iloc[:, :11], range(6))
    for good in X, X.iloc[:, :5]:
        assert model.predict(good).tolist() == model.predict(good.to_numpy()).tolist()
    for bad in X.sort_index(axis=1), X.reset_index():
        with pytest.raises(ValueError, match="as in fit"):
            model.predict(bad)
    with pytest.raises(ValueError, match="For one series"):
        model.predict(X.to_numpy()[0].reshape(-1, 1))

    padded = np.ones((6, 2, 9))
    padded[0, :, 5:] = np.nan
    with pytest.raises(ValueError, match="channels_first"):
        model.fit(padded, range(6))
