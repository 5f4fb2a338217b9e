import warnings
from unittest import mock

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.manifold import trustworthiness

from planewise import InputError
from planewise.neighbors import find_nearest_neighbors
from planewise.parallel import run_in_worker_process
from planewise.projections import umap as umap_module
from planewise.projections.umap import ATTRACTION, INTERVAL_BITS, REPULSION, Forces, fit_umap


def fit_reference(X, graph, **settings):
    """Run umap-learn in a worker process, since it changes global thread settings.

    Its distances between components are made exact, as their rounding depends on the processor.
    """

    def compute_exact_distances(X, Y=None, metric=None):
        return cdist(X, X if Y is None else Y)

    def fit_model():
        if graph is not None:
            settings["precomputed_knn"] = graph[0].astype(np.int32), np.float32(graph[1]), None
        model = umap_module._import_umap().UMAP(force_approximation_algorithm=True, **settings)
        with (
            mock.patch("umap.spectral.pairwise_distances", compute_exact_distances),
            warnings.catch_warnings(action="ignore"),
        ):
            return model.fit_transform(X)

    return run_in_worker_process(fit_model)


def test_umap_transform_is_trustworthy_continuous_and_batch_independent():
    X = make_blobs(500, 10, centers=10, random_state=0)[0]
    umap, new = fit_umap(X[:400]), X[400:]
    points = umap.transform(new)
    assert trustworthiness(new, points) > 0.95 > 0.65 > trustworthiness(new, points[::-1])
    assert np.allclose(umap.transform(new[5:6]), points[5])
    assert np.allclose(umap.transform(new + 1e-8), points, atol=1e-4)
    assert np.allclose(umap.transform(X[:400]), umap.embedding, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("X", "n_neighbors", "min_dist"),
    [
        (np.random.default_rng(1).normal(size=(300, 20)), 15, 0.1),
        (np.random.default_rng(2).normal(size=(6, 3)), 5, 0.5),
        (make_blobs(18, 3, centers=6, cluster_std=0.1, random_state=3)[0] / 20, 3, 0.0),
        (np.random.default_rng(4).integers(3, size=(150, 3)) / 3, 15, 1.0),
        (make_blobs(150, 10, centers=3, random_state=5)[0], 10, 0.1),
        (make_blobs(240, 50, centers=8, random_state=6)[0] / 40, 15, 0.1),
    ],
    ids=["connected", "six samples", "tiny components", "duplicates", "3 clusters", "8 clusters"],
)
def test_embedding_equals_umap_learn(X, n_neighbors, min_dist):
    settings = {"n_neighbors": n_neighbors, "min_dist": min_dist}
    expected = fit_reference(X, find_nearest_neighbors(X, n_neighbors), random_state=7, **settings)
    assert np.array_equal(fit_umap(X, 7, **settings).embedding, expected)
    assert not np.allclose(fit_umap(X, 8, **settings).embedding, expected)


@pytest.mark.slow
def test_embedding_of_approximate_graph_equals_umap_learn(monkeypatch):
    monkeypatch.setattr(umap_module, "MAX_EXACT_SAMPLES", 100)
    X = np.random.default_rng(0).normal(size=(300, 20))
    expected = fit_reference(X, None, random_state=0)
    assert np.array_equal(fit_umap(X).embedding, expected)


@pytest.mark.parametrize("min_dist", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize("kind", [ATTRACTION, REPULSION])
def test_interpolated_bounds_enclose_force(kind, min_dist):
    forces = Forces.from_min_dist(min_dist)
    squared = np.exp(np.random.default_rng(0).uniform(-60, 20, 20_000)).astype(np.float32)
    intervals, t = np.divmod(squared.view(np.uint32), 1 << INTERVAL_BITS)
    bounds = np.polynomial.polynomial.polyval(t, forces.cubics[kind, intervals].T, tensor=False)
    ratios = umap_module._compute_force(kind, squared.astype(float), forces.a, forces.b) / bounds
    assert ratios.min() > 1 and ratios.max() < 1 + 2 * umap_module.INTERPOLATION_ERROR


@pytest.mark.parametrize(
    "X", [np.zeros((20, 3)), np.eye(20), np.eye(5).repeat(20, axis=0)], ids=["zeros", "eye", "five"]
)
def test_equidistant_samples_give_finite_repeatable_embedding(X):
    embedding = fit_umap(X, n_neighbors=19).embedding
    assert np.isfinite(embedding).all()
    assert np.array_equal(fit_umap(X, n_neighbors=19).embedding, embedding)


def test_symmetric_components_give_repeatable_embedding():
    X = np.random.default_rng(3).normal(size=(60, 3))
    assert np.array_equal(*(fit_umap(X, n_neighbors=2).embedding for _ in range(2)))


@pytest.mark.parametrize("seed", range(8))
def test_no_component_starts_as_a_single_point(seed):
    X, labels = make_blobs(240, 50, centers=8, random_state=seed)
    weights = umap_module._build_fuzzy_graph(find_nearest_neighbors(X, 15), 500)
    points = umap_module._initialize_layout(X / 40, weights, np.random.RandomState(7))
    assert min(np.ptp(points[labels == label], axis=0).max() for label in range(8)) > 2e-3


def test_values_beyond_float32_range_are_rejected():
    with pytest.raises(InputError, match="float32"):
        fit_umap(np.eye(10) * 1e40)
