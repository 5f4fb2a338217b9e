import numpy as np
import pytest

import planewise as pw
from planewise.maps import explorer as map_explorer
from planewise.maps.grid import Grid, evaluate_adaptive_grid, evaluate_full_grid

GRID = Grid.from_extent((0, 1, 0, 1), 400)


def test_adaptive_grid_finds_small_zone_that_holds_a_sample():
    center = GRID.points[[400 * 204 + 204]]

    def classify(points):
        return (np.linalg.norm(points - center, axis=1) < 0.003).astype(int), points[:, 0]

    expected = evaluate_full_grid(classify, GRID)[0]
    assert expected.sum() == 5 and not evaluate_adaptive_grid(classify, GRID, center + 9)[0].any()
    assert np.array_equal(evaluate_adaptive_grid(classify, GRID, center)[0], expected)


@pytest.mark.parametrize("density", [0.0005, 0.002, 0.02])
def test_adaptive_grid_bounds_error_rate_of_isolated_pixels(density):
    expected = (np.random.default_rng(1).random(GRID.shape) < density).astype(int)

    def classify(points):
        return expected.ravel()[GRID.find_pixels(points)], points[:, 0]

    assert np.mean(evaluate_adaptive_grid(classify, GRID, np.empty((0, 2)))[0] == expected) >= 0.999


@pytest.mark.parametrize("name", ["forest", "knn"])
def test_refined_map_agrees_with_full_map(name):
    glass = pw.load_dataset("glass")
    model = pw.fit_classifier(name, glass.X, glass.y)
    refined, full = (
        pw.decision_map(model, glass.X, glass.y, "pca", 200, refine=refine)
        for refine in (True, False)
    )
    pixels = full.grid.find_pixels(full.embedding)
    assert np.mean(refined.labels == full.labels) >= 0.999
    assert np.array_equal(refined.labels.flat[pixels], full.labels.flat[pixels])


def test_explore_evaluates_at_most_displayed_samples(monkeypatch):
    monkeypatch.setattr(map_explorer, "MAX_SAMPLES", 50)
    batch_sizes = []

    def predict(samples):
        batch_sizes.append(len(samples))
        return samples[:, :3]

    X = np.random.default_rng(0).normal(size=(5000, 4))
    decision_map = pw.decision_map(predict, X, None, "pca", 10)
    batch_sizes.clear()
    decision_map.explore(layers=["distance", "extrapolation"])
    assert sum(batch_sizes) <= 50
