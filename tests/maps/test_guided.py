import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_blobs, make_circles, make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression

import planewise as pw
from planewise.maps import guided as guided_module
from planewise.maps import layout as layout_module
from planewise.maps.grid import Grid
from planewise.maps.layout import MarginNormalizer, Zones, fit_zones
from planewise.models import Predictions

MODELS = {
    "logistic": LogisticRegression(max_iter=300),
    "forest": RandomForestClassifier(50, random_state=0),
}


@pytest.fixture(scope="module", params=MODELS)
def digits(request):
    X, y = load_digits(return_X_y=True, n_class=8)
    model = MODELS[request.param].fit(X[::2] / 16, y[::2])
    decision_map = pw.decision_map(model, X[::2] / 16, y[::2], resolution=150)
    return model, decision_map, X[1::2] / 16, y[1::2]


def test_depth_follows_margin_and_adjacent_zone_is_runner_up(digits):
    model, decision_map, X, y = digits
    quality = decision_map.quality(X, y)
    assert quality.data_consistency >= 0.995 and quality.trustworthiness > 0.92
    assert quality.margin_rank >= 0.95 and quality.rival >= 0.7
    assert quality.error_auc >= quality.model_error_auc - 0.02
    free = pw.decision_map(model, decision_map.X, resolution=100, geometry=0).quality(X, y)
    assert free.margin_rank < 0.7 and free.rival < 0.6
    assert free.trustworthiness > quality.trustworthiness


def test_synthetic_samples_reveal_confusion_of_extra_trees(monkeypatch):
    X, y = load_digits(return_X_y=True, n_class=7)
    model = ExtraTreesClassifier(40, random_state=0).fit(X[::2], y[::2])
    assert model.predict_proba(X[::2]).max(axis=1).min() == 1
    quality = pw.decision_map(model, X[::2], resolution=100).quality(X[1::2])
    monkeypatch.setattr(guided_module, "SYNTHESIS_FRACTIONS", (0, 0))
    control = pw.decision_map(model, X[::2], resolution=100).quality(X[1::2])
    assert quality.rival >= 0.7 > control.rival and quality.margin_rank >= 0.95


def test_repair_removes_islands_of_boosted_trees(monkeypatch):
    X, y = make_classification(
        800, 12, n_informative=6, n_classes=4, n_clusters_per_class=1, random_state=0
    )
    model = HistGradientBoostingClassifier(max_iter=20, learning_rate=0.3).fit(X[:500], y[:500])
    decision_map = pw.decision_map(model, X[:500], resolution=100)
    quality = decision_map.quality(X[500:])
    assert quality.data_consistency >= 0.995 and quality.margin_rank >= 0.95
    monkeypatch.setattr(guided_module, "REPAIR_RADII", ())
    islands, control = (
        sum(
            ndimage.label(each.class_indices == index, np.ones((3, 3)))[1] - 1 for index in range(4)
        )
        for each in (decision_map, pw.decision_map(model, X[:500], resolution=100))
    )
    assert islands < control / 2


def test_nearly_one_dimensional_features_spread_over_plane(monkeypatch):
    rng = np.random.default_rng(0)
    logits = rng.choice([-1, 1], (400, 1)) * (5 - rng.exponential(0.7, (400, 1)))
    X = np.maximum(logits * rng.normal(size=40) + 2, 0) + 0.03 * rng.normal(size=(400, 40))
    model = LogisticRegression().fit(X, logits[:, 0] > 0)

    def count_occupied_cells():
        embedding = pw.decision_map(model, X, resolution=2).embedding
        return len(np.unique(np.floor(10 * embedding), axis=0))

    assert count_occupied_cells() >= 45
    monkeypatch.setattr(layout_module.MarginTrend, "subtract_from", lambda _, values, __: values)
    assert count_occupied_cells() < 30


def test_many_classes_keep_margin_rank_and_adjacency(monkeypatch):
    X, y = make_blobs(2000, 3, centers=40, cluster_std=0.8, random_state=0)
    model = LinearDiscriminantAnalysis().fit(X[:1200], y[:1200])
    quality = pw.decision_map(model, X[:1200], resolution=100).quality(X[1200:])
    assert quality.data_consistency >= 0.99 and quality.margin_rank >= 0.9
    monkeypatch.setattr(layout_module, "MAX_GAIN_COUNT", 0)
    control = pw.decision_map(model, X[:1200], resolution=100).quality(X[1200:])
    assert quality.rival >= 0.7 > control.rival


def test_zones_ignore_outputs_that_are_never_predicted():
    scores = np.random.default_rng(0).random((200, 3))
    padded = np.zeros((200, 20_000))  # One table over pairs of outputs would take 3 GB.
    columns = np.array([5, 700, 19_999])
    padded[:, columns] = scores
    expected, zones = (
        fit_zones(Predictions(each.argmax(axis=1), each, each, False), 0, np.random.default_rng(0))
        for each in (scores, padded)
    )
    assert np.array_equal(zones.class_indices, columns[expected.class_indices])
    assert np.array_equal(zones.sites, expected.sites)


def test_guided_pixels_equal_predictions_at_backprojections(digits):
    model, decision_map, *_ = digits
    rows = decision_map.backproject(decision_map.points[::7])
    assert np.array_equal(decision_map.labels.ravel()[::7], model.predict(rows))
    assert rows.min() >= 0 and rows.max() <= 1 + 1e-6


def test_projection_is_continuous_and_independent_of_other_samples(digits):
    _, decision_map, X, _ = digits
    embedding = decision_map.project(X)
    assert decision_map.project(X[::-9]) == pytest.approx(embedding[::-9], abs=1e-6)
    assert decision_map.project(X[4]) == pytest.approx(embedding[[4]], abs=1e-6)
    assert decision_map.project(decision_map.X) == pytest.approx(decision_map.embedding, abs=1e-6)
    assert len(np.unique(embedding[:, 0].round(7))) > 0.98 * len(X)
    steps = np.linalg.norm(
        decision_map.project(X * (1 - 1e-5)) - embedding, axis=1
    )  # trees split at <=
    assert 0 < np.median(steps) < 1e-4


def test_embedding_depends_on_seed_but_not_resolution(two_classes):
    X, y = two_classes
    model = LogisticRegression().fit(X, y)
    coarse, fine, other = (
        pw.decision_map(model, X, resolution=side, random_state=seed).embedding
        for side, seed in [(2, 0), (40, 0), (2, 1)]
    )
    assert np.array_equal(coarse, fine) and not np.allclose(coarse, other)


@pytest.mark.parametrize("name", ["svm", "tree", "knn"])
def test_nonconvex_class_has_zone(name):
    X, y = make_circles(400, noise=0.1, factor=0.4, random_state=0)
    model = pw.fit_classifier(name, X[:250], y[:250])
    assert model.predict([X[y == 0].mean(axis=0)]) == 1
    decision_map = pw.decision_map(model, X[:250], resolution=50)
    quality = decision_map.quality(X[250:])
    assert quality.data_consistency >= 0.99 and quality.reconstruction_error < 0.01


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [[0, 0, 0, 1, 1], [0, 1, 2, 3, 4]])
def test_five_samples_suffice(y):
    X = np.random.default_rng(0).normal(size=(5, 3))
    for seed in range(3):
        decision_map = pw.decision_map(pw.fit_classifier("tree", X, y), X, y, "guided", 30, seed)
        assert decision_map.missing_classes == [] and not decision_map.misdrawn.any()


@pytest.mark.filterwarnings("error")
def test_constant_model_gives_trustworthy_embedding(two_classes):
    X, y = two_classes
    decision_map = pw.decision_map(DummyClassifier().fit(X, y), X, resolution=10)
    assert decision_map.missing_classes == [1] and decision_map.quality(X).trustworthiness > 0.85


def test_class_absent_from_fit_is_marked_misdrawn(two_classes):
    X, y = two_classes
    decision_map = pw.decision_map(LogisticRegression().fit(X, y), X[y == 0], resolution=10)
    shown = decision_map.with_rows(X)
    assert np.isfinite(shown.embedding).all() and np.array_equal(shown.misdrawn, y == 1)


def test_rare_class_keeps_zone_under_subsampling(monkeypatch):
    monkeypatch.setattr(guided_module, "MAX_FITTED_SAMPLES", 30)
    X, y = np.random.default_rng(0).normal(size=(600, 4)), np.arange(600) // 599
    X[-1] += 8
    decision_map = pw.decision_map(LogisticRegression().fit(X, y), X, resolution=30)
    assert len(decision_map.embedding) == 600 and not decision_map.misdrawn.any()
    assert np.mean(decision_map.class_indices == 1) > 0.05


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 9))
def test_depth_equals_distance_to_nearest_other_region(seed, n_cells):
    rng = np.random.default_rng(seed)
    zones = Zones(np.arange(n_cells), rng.random((n_cells, 2)), rng.normal(size=n_cells) / 50)
    points, dense = rng.random((20, 2)), Grid((-2, 3, -2, 3), (200, 200)).points
    cells = np.argmin(cdist(dense, zones.sites, "sqeuclidean") - zones.weights, axis=1)
    class_indices, _, depths = zones.locate_points(points)
    literal = np.where(class_indices[:, None] != cells, cdist(points, dense), 2).min(axis=1)
    assert (depths <= literal + 1e-9).all() and np.median(literal - depths) < 0.03


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(-1, 30), min_size=5, max_size=40))
def test_normalized_margins_are_monotonic(margins):
    low, high = MarginNormalizer.fit(np.array(margins, float)).transform(np.arange(-2, 40, 0.5))
    assert low[0] >= 0 and high[-1] <= 1
    assert (low <= high + 1e-9).all() and (high[:-1] <= low[1:] + 1e-9).all()


def test_follow_confirms_explanation_on_guided_map(two_classes):
    X, y = two_classes
    decision_map = pw.decision_map(LogisticRegression().fit(X, y), X, y, resolution=20)
    explanation = pw.explain_groups(X, decision_map.project, y, k=1)
    assert set(explanation.changes["feature"]) == {"x0"} and explanation.pairs["explained"].all()
    followed = decision_map.follow(explanation)
    assert (followed["before"] < 0.05).all() and (followed["after"] > 0.95).all()
    assert decision_map.along(explanation.between(0, 1), 2).missing_classes == [0]
