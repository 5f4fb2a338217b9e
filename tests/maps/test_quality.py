import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import planewise as pw
from planewise.maps.grid import Grid
from planewise.maps.quality import compute_coverage, compute_depths, compute_metrics

ANGLES = np.arange(3) * 2 * np.pi / 3
WEIGHTS = 2 * np.array([np.cos(ANGLES), np.sin(ANGLES)])


def compute_wedge_logits(X):
    """Return logits of three classes, with margins proportional to the distance from a boundary."""
    return X[:, :2] @ WEIGHTS


def return_unchanged(X):
    return X


@pytest.fixture(scope="module")
def plane():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (600, 2))
    return X, np.argmax(compute_wedge_logits(X) + 0.4 * rng.gumbel(size=(600, 3)), axis=1)


def test_identity_projection_has_perfect_quality(plane):
    X, y = plane
    decision_map = pw.decision_map(
        compute_wedge_logits,
        X,
        y,
        resolution=200,
        projection=return_unchanged,
        inverse=return_unchanged,
    )
    quality = decision_map.quality(X, y)
    assert quality.margin_rank > 0.99 and quality.rival > 0.97
    assert quality.confidence_error < 1e-9 and quality.probability_error < 1e-9
    assert quality.confidence_rank > 0.999 and 0.9 < quality.coverage < 1.1
    assert quality.error_auc == pytest.approx(quality.model_error_auc, abs=0.01)
    logits = np.sort(compute_wedge_logits(X))
    expected = roc_auc_score(
        compute_wedge_logits(X).argmax(axis=1) != y, logits[:, 1] - logits[:, 2]
    )
    assert quality.model_error_auc == pytest.approx(expected)
    close_up = decision_map.window((0.2, 0.4, 0.2, 0.4)).quality(X, y)
    assert close_up.margin_rank == pytest.approx(quality.margin_rank, abs=0.005)


def test_shuffling_within_zones_preserves_only_consistency(plane):
    X, y = plane
    class_indices = compute_wedge_logits(X).argmax(axis=1)

    def shuffle_within_zones(rows):
        rng = np.random.default_rng(0)
        return np.array(
            [
                rng.choice(X[class_indices == code])
                for code in compute_wedge_logits(rows).argmax(axis=1)
            ]
        )

    decision_map = pw.decision_map(
        compute_wedge_logits,
        X,
        y,
        resolution=100,
        projection=shuffle_within_zones,
        inverse=return_unchanged,
    )
    quality = decision_map.quality(X, y)
    metrics = compute_metrics(decision_map)
    assert metrics["chance data consistency"] == pytest.approx(1 / 3, abs=0.01)
    for name, tolerance in [("rival", 0.1), ("confidence rank", 0.1), ("probability error", 0.02)]:
        assert metrics[name] == pytest.approx(metrics[f"chance {name}"], abs=tolerance)
    assert quality.data_consistency == 1
    assert abs(quality.margin_rank) < 0.15 and quality.rival < 0.7
    assert quality.error_auc < 0.6 < 0.75 < quality.model_error_auc
    assert quality.confidence_error > 0.1


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 15), st.integers(2, 15))
def test_compute_depths_equals_exhaustive_search(seed, rows, columns):
    rng = np.random.default_rng(seed)
    weights, X = rng.normal(size=(2, 4)) * 3, rng.uniform(-1, 1, (30, 2))
    decision_map = pw.decision_map(
        lambda X: np.sin(X @ weights) - 2, X, None, "pca", resolution=(rows, columns)
    )
    points, class_indices = rng.uniform(-1, 1, (40, 2)), rng.integers(4, size=40)
    distances, pixels = cdist(points, decision_map.points), decision_map.class_indices.ravel()
    is_own = class_indices[:, None] == pixels
    own, other = np.where(is_own, distances, np.inf), np.where(is_own, np.inf, distances)
    depths, adjacent = compute_depths(
        decision_map.grid, decision_map.class_indices, points, class_indices
    )
    inside = own.min(axis=1) < other.min(axis=1)
    assert depths == pytest.approx(np.where(inside, other.min(axis=1), -own.min(axis=1)))
    expected = np.where(is_own.all(axis=1), -1, pixels[other.argmin(axis=1)])
    assert np.array_equal(adjacent, expected)


@pytest.mark.filterwarnings("error")
def test_undefined_metrics_are_nan(plane):
    X, y = plane
    tree = pw.fit_classifier("tree", X, y)
    decision_map = pw.decision_map(tree, X, y, "pca", resolution=20)
    quality = decision_map.quality(X, y)  # no errors, equal margins, no runner-up
    assert np.isnan([quality.margin_rank, quality.rival, quality.error_auc]).all()
    assert np.isnan(
        [decision_map.quality(X[:1]).error_auc, decision_map.quality(X[:1]).trustworthiness]
    ).all()


@pytest.mark.parametrize("sample_count", [400, 4000])
def test_coverage_falls_as_points_concentrate(sample_count):
    grid, points = Grid((0, 1, 0, 1), (2, 2)), np.random.default_rng(0).random((sample_count, 2))
    assert compute_coverage(grid, points) == pytest.approx(1, abs=0.06)
    assert compute_coverage(grid, points / 2) == pytest.approx(0.25 / (1 - 1 / np.e), abs=0.03)
    assert compute_coverage(grid, points * [1, 0]) < 0.1
