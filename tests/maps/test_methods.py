import random

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.interpolate import RBFInterpolator
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import planewise as pw
from planewise.maps.grid import Grid, evaluate_adaptive_grid

METHODS = ["guided", "dbm", "sdbm", "deepview", "pca"]


@pytest.mark.parametrize("method", METHODS)
def test_pixels_equal_predictions_at_backprojections(method, get_map, blobs):
    decision_map, model = get_map(method), blobs[0]
    synthetic = decision_map.backproject(decision_map.points)
    assert decision_map.labels.shape == decision_map.confidence.shape == (60, 60)
    assert np.mean(decision_map.labels.ravel() == model.predict(synthetic)) > 0.999
    assert np.allclose(
        decision_map.confidence.ravel(), model.predict_proba(synthetic).max(axis=1), atol=1e-3
    )
    assert np.allclose(decision_map.project(blobs[1].X), decision_map.embedding, atol=1e-3)


@pytest.mark.parametrize("method", METHODS[:4])
def test_held_out_samples_project_into_their_zone(method, get_map, blobs):
    decision_map, (_, _, test) = get_map(method), blobs
    assert decision_map.quality(test.X, test.y).data_consistency > 0.9


def test_quality_is_low_for_shuffled_inverse(blobs, get_map):
    model, train, test = blobs
    reference = get_map("guided")
    broken = pw.decision_map(
        model,
        train.X,
        resolution=20,
        projection=reference.project,
        inverse=lambda p: reference.backproject(1 - p),
    )
    good, bad = reference.quality(test.X, test.y), broken.quality(test.X, test.y)
    assert (
        max(bad.data_consistency, bad.accuracy, bad.pixel_consistency)
        < 0.5
        < 0.9
        < min(good.accuracy, good.pixel_consistency)
    )
    assert bad.reconstruction_error > 3 * good.reconstruction_error
    assert broken.misdrawn.mean() > 0.5 > 0.05 > reference.misdrawn.mean()
    scrambled = pw.decision_map(
        model,
        train.X,
        resolution=20,
        projection=lambda X: np.sin(1e4 * X.iloc[:, :2]),
        inverse="linear",
    )
    assert scrambled.quality(test.X).trustworthiness < 0.65 < 0.9 < good.trustworthiness


def test_guided_map_is_more_consistent_than_sdbm_for_overlapping_classes():
    digits = pw.load_dataset("mnist")
    X, y = PCA(20, random_state=0).fit_transform(digits.X[:900] / 255), digits.y[:900]
    model = LogisticRegression(max_iter=500).fit(X[:600], y[:600])
    guided, sdbm = (
        pw.decision_map(model, X[:600], y[:600], m, 10).quality(X[600:]).data_consistency
        for m in ("guided", "sdbm")
    )
    assert guided >= 0.97 > sdbm


@pytest.mark.parametrize("method", ["guided", "dbm", "deepview"])
def test_corners_are_finite_and_marked_as_extrapolation(method, get_map):
    decision_map = get_map(method)
    left, right, bottom, top = decision_map.grid.extent
    wide = decision_map.window(
        (2 * left - right, 2 * right - left, 2 * bottom - top, 2 * top - bottom), 90
    )
    assert np.isfinite(wide.backproject(wide.points)).all(axis=None)
    assert wide.layer("extrapolation")[[0, 0, -1, -1], [0, -1, 0, -1]].all()
    assert (
        decision_map.grid.compute_interpolation(decision_map.embedding)
        @ decision_map.layer("extrapolation").ravel()
    ).mean() < 0.15


@pytest.mark.parametrize("method", ["sdbm", "dbm", "deepview"])
def test_decision_map_preserves_units_and_caller_state(method, two_classes):
    X, y = two_classes
    X = X * [3000, 1, 0, 0] + [0, -50, 7.3, 0]
    model = SVC().fit(X, y)

    def get_state():
        seeds = str(np.random.get_state()), random.getstate()  # noqa: NPY002
        of_torch = torch.get_rng_state().tolist(), torch.get_num_threads()
        return X.tobytes(), model.dual_coef_.tobytes(), seeds, of_torch

    before = get_state()
    decision_map = pw.decision_map(model, X, y, method, resolution=20)
    reconstructed = decision_map.backproject(decision_map.embedding)
    assert get_state() == before
    assert (
        np.abs(reconstructed[:, 0] - X[:, 0]).mean() < 3000
        and np.abs(reconstructed[:, 1] + 50).max() < 5
    )
    assert (reconstructed[:, 2:] == [7.3, 0]).all()
    assert np.mean(model.predict(reconstructed) == y) > 0.95


def test_random_state_determines_embedding(blobs, get_map):
    model, train, _ = blobs
    same, other = (
        pw.decision_map(model, train.X, train.y, "sdbm", 60, seed).embedding for seed in (0, 1)
    )
    assert np.array_equal(same, get_map("sdbm").embedding)
    assert not np.allclose(other, same)


def test_custom_projection_combines_with_any_inverse(blobs):
    model, train, test = blobs
    pca = PCA(2).fit(train.X)
    own = pw.decision_map(model, train.X, resolution=30, projection=pca, inverse=pca)
    assert np.allclose(own.backproject(own.points), pca.inverse_transform(own.points))
    given = pw.decision_map(
        model,
        train.X,
        resolution=30,
        projection=pd.DataFrame(pca.transform(train.X)),
        inverse="linear",
    )
    assert np.array_equal(given.labels, own.labels)
    with pytest.raises(pw.InputError, match="cannot place new points"):
        given.project(test.X)
    assert (
        pw.decision_map(
            model, train.X, resolution=30, projection="tsvd", inverse="kernel"
        ).misdrawn.mean()
        < 0.5
    )


def test_window_resamples_same_surface(get_map):
    decision_map = get_map("guided")
    left, right, bottom, top = decision_map.grid.extent
    half = decision_map.window((left, (left + right) / 2, bottom, top), (180, 90))
    assert np.mean(half.labels[1::3, 1::3] == decision_map.labels[:, :30]) > 0.999


@pytest.mark.parametrize("method", ["dbm", "deepview"])
def test_pixel_dimension_equals_dimension_of_backprojections(method, get_map):
    decision_map = get_map(method)
    plain = pw.local_dimension(
        decision_map.space.transform(decision_map.backproject(decision_map.points))
    )
    assert np.mean(decision_map.local_dimension().pointwise == plain.pointwise) >= 0.995


def test_local_dimension_uses_units_of_scaling():
    wine = pw.load_dataset("wine")
    model = pw.fit_classifier("tree", wine.X, wine.y)
    assert pw.decision_map(model, wine.X, None, "pca", 30).local_dimension().mean == 2
    unscaled = pw.decision_map(model, wine.X, None, "pca", 30, scaling="minmax")
    assert unscaled.local_dimension().mean < 2


def test_adaptive_grid_traces_boundaries_with_few_evaluations():
    batch_sizes = []

    def classify(points):
        batch_sizes.append(len(points))
        return (np.hypot(*points.T) > 0.6) + 2 * (
            points[:, 1] > np.sin(5 * points[:, 0]) / 2
        ), points[:, 0]

    grid = Grid.from_extent((-1, 1, -1, 1), (403, 500))
    class_indices, confidence = evaluate_adaptive_grid(classify, grid, np.empty((0, 2)))
    assert sum(batch_sizes) < class_indices.size / 10
    assert np.array_equal(class_indices.ravel(), classify(grid.points)[0])
    assert np.allclose(confidence.ravel(), grid.points[:, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sdmb"}, "'sdbm'"),
        ({"resolution": 10**6}, "1000000"),
        ({"y": [0, 1]}, "120 rows, but y has 2"),
        ({"y": ["a", None] * 60}, "no label in row 1"),
        ({"projection": np.zeros((3, 2))}, "120 rows"),
        ({"inverse": lambda points: points}, "requires `projection`"),
        ({"inverse": lambda embedding, X, seed: None}, "must return a function"),
        ({"projection": PCA(2)}, "must be fitted"),
        ({"projection": "pca", "inverse": 3}, "inverse_transform"),
        ({"scaling": "min-max"}, "'minmax'"),
        ({"method": "sdbm", "device": "abacus"}, "abacus"),
        ({"geometry": -1}, "geometry must be from 0"),
        ({"model": LogisticRegression()}, "not a fitted classifier"),
        ({"model": lambda X: (X[:, 0] > 0).astype(int)}, "returns labels"),
    ],
)
def test_decision_map_rejects_invalid_arguments(options, message, two_classes):
    X, y = two_classes
    with pytest.raises(pw.InputError, match=message):
        pw.decision_map(**{"model": LogisticRegression().fit(X, y), "X": X, "y": y} | options)


def test_local_dimension_passes_estimator(get_map):
    estimate = get_map("pca").local_dimension(estimator=lambda neighborhood: 7.0)
    assert estimate.mean == 7 != get_map("pca").local_dimension().mean


def fit_rbf(embedding, X, random_state):
    return RBFInterpolator(embedding, X, smoothing=1e-3)


@pytest.mark.parametrize("method", ["guided", "sdbm", "pca"])
def test_inverse_keeps_layout_of_method(method, two_classes):
    X, y = (each[:90] for each in two_classes)
    model, held_out = LogisticRegression().fit(X, y), two_classes[0][90:]
    reference = pw.decision_map(model, X, y, method, 10)
    for inverse in ("kernel", fit_rbf):
        replaced = pw.decision_map(model, X, y, method, 10, inverse=inverse)
        np.testing.assert_array_equal(replaced.embedding, reference.embedding)
        np.testing.assert_array_equal(replaced.project(held_out), reference.project(held_out))
        synthetic = replaced.backproject(replaced.points)
        assert not np.allclose(synthetic, reference.backproject(replaced.points), atol=1e-3)
    expected = fit_rbf(reference.embedding, X, 0)(replaced.points)
    np.testing.assert_allclose(synthetic, expected, atol=1e-4)
