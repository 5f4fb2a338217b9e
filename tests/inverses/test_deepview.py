import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression

import planewise as pw
from oracles import deepview
from planewise.inverses import (
    TIE_BREAK_OFFSET,
    KernelInverse,
    build_triangulation,
    fit_kernel,
    fit_triangulated,
)


def compute_oracle_weights(points, embedding, triangles):
    return deepview.compute_triangulated_weights(points, embedding, triangles.mesh.points[4:])


@pytest.mark.parametrize(("side", "n_features"), [(0.05, 7), (1, 7), (20, 7), (1, 100)])
def test_triangulated_inverse_equals_oracle_and_differs_from_smooth(side, n_features):
    rng = np.random.default_rng(0)
    embedding = rng.normal(size=(90, 2)) * side + 100
    points = rng.normal(size=(200, 2)) * side + 100
    X = rng.random((90, n_features))
    fitted = fit_triangulated(embedding, X)
    # A sample on a vertex lies in several triangles, and the oracle may choose any.
    shifted = embedding + TIE_BREAK_OFFSET * np.ptp(fitted.triangles.mesh.points, axis=0)
    values = deepview.fit_inverse_values(
        compute_oracle_weights(shifted, embedding, fitted.triangles), X
    )
    expected = compute_oracle_weights(points, embedding, fitted.triangles) @ values
    assert np.allclose(fitted(points), expected, atol=1e-3)
    assert not np.allclose(fit_kernel(embedding, X)(points), expected, atol=1e-2)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(5, 60), st.integers(0, 1000))
def test_triangle_members_equal_oracle(n_samples, seed):
    rng = np.random.default_rng(seed)
    embedding = make_blobs(n_samples, random_state=seed)[0]
    points = rng.uniform(embedding.min(axis=0), embedding.max(axis=0), (30, 2))
    triangles = build_triangulation(embedding, seed)
    assert triangles.mesh.npoints == 4 + int(0.7 * n_samples)
    members = triangles.get_members(triangles.find_triangles(points))
    assert np.array_equal(members, compute_oracle_weights(points, embedding, triangles) > 0)


def test_centroid_inertia_matches_scikit_learn():
    embedding = make_blobs(300, random_state=0)[0]
    inertia = np.sum(KDTree(build_triangulation(embedding).mesh.points).query(embedding)[0] ** 2)
    greedy, uniform = (
        KMeans(210, init=init, n_init=10, random_state=0).fit(embedding).inertia_
        for init in ("k-means++", "random")
    )
    assert inertia == pytest.approx(greedy, rel=0.1) and uniform > 1.5 * greedy


def test_interpolated_triangulated_kernel_equals_oracle():
    rng = np.random.default_rng(0)
    embedding = rng.normal(size=(900, 2)) * 4
    values = rng.normal(size=(900, 5)).astype(np.float32)
    triangles = build_triangulation(embedding)
    patch = 1 + rng.random((1600, 2))
    actual = KernelInverse(embedding, values, triangles)(patch)[:100]
    expected = compute_oracle_weights(patch[:100], embedding, triangles) @ values
    assert np.allclose(actual, expected, atol=2e-6, rtol=0)


def test_vertex_backprojection_is_batch_independent():
    rng = np.random.default_rng(0)
    embedding = rng.normal(size=(80, 2))
    inverse = fit_triangulated(embedding, rng.random((80, 3)))
    alone = np.vstack([inverse(point[None]) for point in embedding])
    assert np.allclose(inverse(embedding), alone, atol=1e-5)


@pytest.mark.parametrize(
    "embedding",
    [np.zeros((12, 2)), np.arange(24.0).reshape(12, 2), np.eye(2).repeat(6, axis=0)],
    ids=["one point", "a line", "two points"],
)
def test_degenerate_embedding_gives_finite_samples(embedding):
    X = np.random.default_rng(0).random((12, 3))
    samples = pw.fit_inverse("triangulated", embedding, X)([[0, 0], [1e6, -1e6], [-500, 3]])
    assert np.isfinite(samples).all()


def test_deepview_defaults_to_triangulated_inverse_and_pickles():
    X, y = make_blobs(150, 6, centers=4, random_state=0)
    model = LogisticRegression().fit(X, y)
    decision_map = pw.decision_map(model, X, y, "deepview", 40, scaling="minmax")
    smooth = pw.decision_map(model, X, y, "deepview", 40, scaling="minmax", inverse="kernel")
    assert np.array_equal(decision_map.embedding, smooth.embedding)
    assert smooth.surface.inverse.triangles is None
    samples = decision_map.backproject(decision_map.points)
    assert not np.allclose(samples, smooth.backproject(decision_map.points), atol=0.01)
    assert np.array_equal(
        pickle.loads(pickle.dumps(decision_map)).backproject(decision_map.points), samples
    )

    # The tile search must stay exact on a discontinuous surface.
    exact = pw.local_dimension(samples, 30, scale=False).pointwise
    assert np.array_equal(decision_map.local_dimension(30).pointwise, exact)
