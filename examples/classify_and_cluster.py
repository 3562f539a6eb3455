"""Choose a band by cross-validation, and cluster series, with scikit-learn.

    python examples/classify_and_cluster.py DATA.npz

DATA.npz holds `train_x` and `test_x` [series, time, channels], with their `_lengths` and `_labels`.
"""

import argparse

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV

from trajops.interop.sklearn import KMeans, KNeighborsClassifier


def load(path, part):
    with np.load(path) as data:
        every = [x[:n] for x, n in zip(data[f"{part}_x"], data[f"{part}_lengths"], strict=True)]
        return every, data[f"{part}_labels"]


def classify(train, test, bands=(0, 1, 2, 4, 8, 16, None)):
    """The best band, and the test error with it."""
    search = GridSearchCV(KNeighborsClassifier(), {"band": bands}).fit(*train)
    return search.best_params_["band"], 1 - search.score(*test)


def cluster(series, labels):
    """How well k-means finds the classes: 1 is perfectly, and 0 is chance."""
    return adjusted_rand_score(labels, KMeans(len(set(labels)), random_state=0).fit_predict(series))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    train, test = (load(parser.parse_args().data, part) for part in ("train", "test"))
    print("1-NN: band {}, test error {:.4f}".format(*classify(train, test)))
    print(f"k-means: adjusted Rand index {cluster(*train):.3f}")
