import pytest
from sklearn.linear_model import LogisticRegression

import planewise as pw
from oracles.samples import sample, split


@pytest.fixture(scope="session")
def blobs():
    """Return a model of ten blobs, 400 training samples and 100 held-out ones."""
    train, test = split(sample("blobs10", 500))
    return LogisticRegression(C=20).fit(train.X, train.y), train, test


@pytest.fixture(scope="session")
def get_map(blobs):
    model, train, _ = blobs
    cache = {}

    def fit_cached(method):
        if method not in cache:
            cache[method] = pw.decision_map(model, train.X, train.y, method, resolution=60)
        return cache[method]

    return fit_cached
