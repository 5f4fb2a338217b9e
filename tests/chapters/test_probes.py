"""Regression tests of the long probes at a small size, against values computed by version 0.2.0.

UMAP's embedding differs between processors, so PCA replaces it here. The code of the probes and
their inverse projections run unchanged, except that the large network trains for four epochs.
"""

from functools import partial

import pytest

import planewise as pw
from definitions import load_definitions

FITTED_TOLERANCE = 0.02  # Relative, for closed-form fits: rounding can change a neighbor.
TRAINED_TOLERANCE = 0.1  # Relative, for networks, whose training amplifies rounding.


@pytest.fixture
def load_chapter(monkeypatch):
    """Return a loader of a chapter's functions, uncached and with PCA in place of UMAP."""
    monkeypatch.setattr("planewise.book.cached", lambda function: function)

    def load(name, **parameters):
        chapter = load_definitions(name, **parameters)

        def fit_map(X, y, method, *arguments):
            method = "pca" if method in ("dbm", "deepview") else method
            return chapter.fit_map(X, y, method, *arguments)

        train_large_network = partial(chapter.train_large_network, epochs=4)
        chapter.fit_map.__globals__.update(fit_map=fit_map, train_large_network=train_large_network)
        return chapter

    return load


def load_wine(chapter):
    return chapter.sample_dataset(pw.load_dataset("wine"), 178)


def assert_metrics(result, expected, **tolerance):
    assert {name: result[name] for name in expected} == pytest.approx(expected, **tolerance)


def test_large_network_round_trip_matches_reference(load_chapter):
    chapter = load_chapter("round-trip", n_neighbors=30)
    result = chapter.measure_round_trip(load_wine(chapter), "dbm-large")
    assert result["estimate"].mean == pytest.approx(2, rel=FITTED_TOLERANCE)
    # Four epochs are too few to amplify rounding errors.
    assert result["variance lost"] == pytest.approx(0.9843, rel=FITTED_TOLERANCE)


@pytest.mark.parametrize(
    ("method", "expected", "tolerance"),
    [
        ("dbm", {"15 epochs": 4.713, "150 epochs": 9.567}, TRAINED_TOLERANCE),
        ("deepview", {"layout × 0.25": 6.646, "layout × 4": 9.640}, FITTED_TOLERANCE),
    ],
)
def test_round_trip_probe_matches_reference(load_chapter, method, expected, tolerance):
    chapter = load_chapter("round-trip")
    rows = chapter.run_round_trip_probe((*load_wine(chapter), method))
    dimensions = {row["change"]: row["round trip"] for row in rows}
    assert dimensions == pytest.approx({"none": 2} | expected, rel=tolerance)


def test_pixel_probe_matches_reference(load_chapter):
    chapter = load_chapter("pixels")
    rows = chapter.run_pixel_probe((*load_wine(chapter), "deepview"), 30, [50])
    expected = {"none": 2, "layout × 0.25": 4.883, "layout × 4": 6.112, "50 pixels": 2}
    dimensions = {row["change"]: row["pixels"] for row in rows}
    assert dimensions == pytest.approx(expected, rel=FITTED_TOLERANCE)


def test_windowed_pixel_estimate_matches_reference(load_chapter):
    chapter = load_chapter("pixels")
    decision_map = chapter.fit_map_variants(*load_wine(chapter), "dbm")["150 epochs"]
    dimension = chapter.estimate_mean_in_windows(decision_map, 60)
    assert dimension == pytest.approx(5.817, rel=TRAINED_TOLERANCE)


def test_smooth_inverse_probe_matches_reference(load_chapter):
    chapter = load_chapter("pixels", resolution=30, n_neighbors=30)
    result = chapter.measure_filaments(load_wine(chapter), "deepview-kernel")
    expected = {"dimension": 4.228, "planarity": 0.7822, "by edges": 0.7215, "by samples": 0.7841}
    assert_metrics(result, expected, rel=FITTED_TOLERANCE)


@pytest.mark.parametrize(
    ("method", "side", "expected"),
    [("deepview-kernel", 20, 2.533), ("deepview-kernel", 40, 2.831), ("dbm-large", 20, 2)],
)
def test_grid_probe_matches_reference(load_chapter, method, side, expected):
    chapter = load_chapter("surfaces", voxels=10)
    result = chapter.estimate_dimension_on_grid(("iris", method, "logistic"), side)
    assert result["dimension"] == pytest.approx(expected, rel=FITTED_TOLERANCE)


def test_seed_probe_matches_reference(load_chapter):
    result = load_chapter("surfaces", methods=["deepview-kernel"]).run_iris_study(1).iloc[0]
    expected = {
        "gap": 0.01057,
        "angle": 62.78,
        "sample distance": 0.01415,
        "boundary reached": 0.1049,
        "crumpling": 7.134,
        "roughness": 0.09383,
        "true tree parts": 2,
    }
    assert_metrics(result, expected, rel=FITTED_TOLERANCE)
