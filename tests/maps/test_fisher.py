import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from oracles import deepview
from planewise.features import InputSpace
from planewise.maps.fisher import FisherMetric


def make_space(model, X, scaling="auto"):
    return InputSpace.from_model(model, X, None, scaling, batch_size=None)[0]


@pytest.fixture(scope="module")
def fitted_space():
    X = np.random.default_rng(0).random((300, 5))
    y = (np.sin(6 * X[:, 0]) + X[:, 1] * 2).round().astype(int)
    model = MLPClassifier((30,), solver="lbfgs", max_iter=60, random_state=0)
    with pytest.warns(Warning, match="converge"):
        return make_space(model.fit(X, y), X), X


def test_pruned_neighbor_search_equals_full_search(fitted_space):
    model, X = fitted_space[0], fitted_space[1][:150]
    literal = deepview.compute_distances(model.predict_proba, X)
    indices, distances = FisherMetric.fit(model, X, 0).find_neighbors(30, X)
    assert np.array_equal(indices, np.argsort(literal, axis=1)[:, :30])
    assert np.allclose(distances, np.sort(literal, axis=1)[:, :30], atol=1e-6)
    euclidean = np.argsort(np.linalg.norm(X[:, None] - X, axis=2), axis=1)[:, :30]
    assert np.mean(indices == euclidean) < 0.5


def test_estimated_maximum_is_a_tight_lower_bound(fitted_space):
    model, X = fitted_space
    ratio = (
        FisherMetric.fit(model, X, 0).max_fisher
        / deepview.compute_fisher_distances(model.predict_proba, X).max()
    )
    assert 0.95 < ratio <= 1 + 1e-9


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("scaling", ["minmax", "auto"])
def test_logit_interpolation_is_used_only_for_affine_logits(n_classes, scaling):
    X = np.random.default_rng(0).lognormal(size=(80, 4)) ** 2
    model = LogisticRegression(max_iter=1000).fit(X, X[:, :n_classes].argmax(axis=1))
    space = make_space(model, X, scaling)
    features = space.transform(X).astype(float)
    metric = FisherMetric.fit(space, features, 0)
    assert (metric.affine_logits is not None) == (scaling == "minmax")
    literal = deepview.compute_distances(space.predict_proba, features)
    assert np.allclose(
        metric.find_neighbors(10, features)[1], np.sort(literal, axis=1)[:, :10], atol=1e-5
    )
