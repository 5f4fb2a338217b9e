"""The baselines of the trust chapter, and its summaries of the recording."""

import numpy as np
import pandas as pd
import pytest
from planewise.book.figures.trust import select_best_baseline, tabulate_maps
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group

import planewise as pw
from definitions import load_definitions


@pytest.fixture(scope="module")
def trust():
    return load_definitions("trust", resolution=30)


def test_ilamp_inverts_an_isometry_and_rbf_interpolates(trust):
    rng = np.random.default_rng(0)
    embedding, points = rng.normal(size=(2, 50, 2))
    axes = ortho_group.rvs(6, random_state=0)[:2]
    X = embedding @ axes + 3
    np.testing.assert_allclose(trust.fit_ilamp(embedding, X, 0)(points), points @ axes + 3)
    assert not np.allclose(trust.fit_ilamp(embedding, 2 * X, 0)(points), 2 * (points @ axes + 3))
    X = rng.random((50, 6))
    np.testing.assert_allclose(trust.fit_rbf(embedding, X, 0)(embedding), X, atol=1e-3)


@pytest.mark.parametrize("method", ["fit_darksight", "fit_anchors"])
def test_layout_separates_predictions_and_projects_samples_independently(trust, method):
    X = np.random.default_rng(0).normal(size=(200, 5))
    model = pw.fit_classifier("logistic", X, X[:, 2:].argmax(axis=1))
    project = getattr(trust, method)(model, X, None, 0)[0]
    points, predictions = project(X), model.predict(X)
    np.testing.assert_allclose(project(X[:7]), points[:7], atol=1e-4)

    def compute_agreement(embedding):
        nearest = cdist(embedding, embedding).argsort(axis=1)[:, 1]
        return np.mean(predictions[nearest] == predictions)

    assert compute_agreement(points) > 0.9 > 0.5 > compute_agreement(X[:, :2])


def test_large_network_probe_keeps_the_layout_and_beats_the_mean_sample(trust, monkeypatch):
    monkeypatch.setattr("planewise.networks.decoders.LARGE_WIDTHS", (64, 64))
    samples = {"wine": trust.sample_dataset(pw.load_dataset("wine"), 178)}
    method = trust.METHODS["dbm-large"] | {"method": "pca"}  # UMAP differs between processors.
    result, reference = (trust.run_job((each, samples, ["tree"])) for each in (method, "pca"))
    np.testing.assert_array_equal(result["map"].embedding, reference["map"].embedding)
    scores = result["table"].set_index("metric")["value"]
    assert scores["round-trip error"] < 0.7 * scores["chance round-trip error"]


def test_best_baseline_is_selected_per_run_and_excludes_transductive_map():
    values = {"guided": [0.9, 0.9], "dbm": [0.2, 0.6], "sdbm": [0.4, 0.1], "deepview-shown": [1, 0]}
    scores = pd.DataFrame(values).rename_axis(index="seed", columns="method").stack()
    assert select_best_baseline(scores).to_dict() == {(0, "sdbm"): 0.4, (1, "dbm"): 0.6}
    assert select_best_baseline(scores, minimize=True).tolist() == [0.2, 0.1]


def test_tabulate_maps_returns_samples_and_predicted_pixels():
    X = np.random.default_rng(0).normal(size=(40, 3))
    model = pw.fit_classifier("logistic", X, X[:, 0] > 0)
    decision_map = pw.decision_map(model, X, X[:, 0] > 0, "pca", 20)
    table = tabulate_maps({"pca": decision_map}, resolution=8).loc["pca"]
    np.testing.assert_allclose(table.loc["sample", ["x", "y"]], decision_map.embedding, atol=1e-4)
    pixels = table.loc["pixel"]
    expected = model.predict(decision_map.backproject(pixels[["x", "y"]].to_numpy()))
    assert pixels["prediction"].tolist() == expected.tolist() and 0 < expected.sum() < 64
