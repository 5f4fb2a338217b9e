import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

import planewise as pw

COLUMNS = ["x", "y", "label", "prediction", "confidence", "rival", "margin"]


@pytest.fixture(scope="module")
def wine():
    data = pw.load_dataset("wine")
    X = ((data.X - data.X.mean()) / data.X.std()).set_axis([f"cask {i}" for i in range(178)])
    y = data.y.to_numpy()
    model = pw.fit_classifier("logistic", X[::2], y[::2])
    return model, pw.decision_map(model, X[::2], y[::2], resolution=30), X[1::2], y[1::2]


def test_rows_contain_model_output_with_input_index(wine):
    model, decision_map, X, y = wine
    rows = decision_map.with_rows(X[X.columns[::-1]], y).rows
    probabilities = model.predict_proba(X)
    second, first = np.sort(probabilities)[:, -2:].T
    assert list(rows) == COLUMNS and rows.index.equals(X.index)
    assert rows[["x", "y"]].to_numpy() == pytest.approx(decision_map.project(X))
    assert list(rows["label"]) == list(y) and list(rows["prediction"]) == list(model.predict(X))
    assert list(rows["rival"]) == list(model.classes_[probabilities.argsort()[:, -2]])
    assert rows["confidence"].to_numpy() == pytest.approx(first)
    assert rows["margin"].to_numpy() == pytest.approx(np.log(first / second))
    assert (
        decision_map.rows.index[1] == "cask 2"
        and decision_map.with_rows(X).rows["label"].isna().all()
    )


def test_with_rows_preserves_pixels_and_layers(wine):
    _, decision_map, X, y = wine
    few = decision_map.with_rows(X, y).with_rows(X[:2], y[:2])
    assert few.class_indices is decision_map.class_indices and few.bounds == decision_map.bounds
    assert len(few.misdrawn) == len(few.window(resolution=10).rows) == 2
    for name in ["extrapolation", "distance", "stretch"]:
        assert np.array_equal(few.layer(name), decision_map.layer(name))
    assert few.through(1).backproject(few.embedding[1]).to_numpy() == pytest.approx(
        X[1:2].to_numpy(), abs=1e-5
    )


def test_forest_margins_use_probability_unit_for_any_samples(wine):
    _, decision_map, X, y = wine
    forest = RandomForestClassifier(20, random_state=0).fit(decision_map.X, decision_map.y)
    probabilities = forest.predict_proba(X)
    second, first = np.sort(probabilities)[:, -2:].T
    split = probabilities.all(axis=1)
    assert split.any() and (second == 0).any()
    for shown in [
        decision_map.with_model(forest).with_rows(X[split]),
        decision_map.with_rows(X[split]).with_model(forest),
    ]:
        assert shown.rows["margin"].to_numpy() == pytest.approx((first - second)[split])
    runners_up = decision_map.with_model(forest).with_rows(X, y).rows["rival"]
    assert np.array_equal(runners_up.isna(), second == 0)


def test_compare_lists_flips_of_real_samples(wine):
    model, decision_map, X, y = wine
    other = pw.fit_classifier("tree", decision_map.X, decision_map.y)
    both = decision_map.with_rows(X, y).compare(other)
    flipped = model.predict(X) != other.predict(X)
    assert list(both.rows) == [*COLUMNS, "other prediction"]
    assert list(both.rows["other prediction"]) == list(other.predict(X))
    assert list(both.flips.index) == list(X.index[flipped])
    by_pixel = both.disagreement.ravel()[both.grid.find_pixels(both.embedding)]
    assert (flipped & ~by_pixel).any()
    pixels = decision_map.backproject(decision_map.points)
    assert np.array_equal(both.disagreement.ravel(), model.predict(pixels) != other.predict(pixels))
    for same in [decision_map.compare(other).with_rows(X, y), pickle.loads(pickle.dumps(both))]:
        pd.testing.assert_frame_equal(same.window(resolution=8).rows, both.rows)


def test_compare_with_own_predict_proba_finds_no_flips(wine):
    model, decision_map, X, y = wine
    both = decision_map.with_rows(X[:3], y[:3]).compare(model.predict_proba)
    assert both.flips.empty and not both.disagreement.any()


def test_invalid_samples_and_models_are_rejected(wine):
    _, decision_map, X, y = wine
    numbered = pw.fit_classifier("tree", X, pd.factorize(y)[0])
    for call, message in [
        (lambda: decision_map.with_rows(X, y[:5]), "89 rows, but y has 5"),
        (lambda: decision_map.with_rows(X[:0]), "row"),
        (lambda: decision_map.with_rows(X.drop(columns="hue")), "hue"),
        (lambda: decision_map.compare(numbered), "classes are"),
        (lambda: decision_map.flips, "compare"),
    ]:
        with pytest.raises(pw.InputError, match=message):
            call()
