"""Pickling of maps, and reuse of a fit with other models and custom methods."""

import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.tree import DecisionTreeClassifier

import planewise as pw

METHODS = ["guided", "dbm", "sdbm", "deepview", "pca"]


def fit_pca_pair(model, X, y, random_state):
    pca = PCA(2, random_state=random_state).fit(X)
    return pca, pw.fit_inverse("linear", pca.transform(X), X)


def assert_survives_pickling(decision_map, X):
    copy = pickle.loads(pickle.dumps(decision_map))
    assert np.array_equal(copy.window().confidence, decision_map.confidence)
    assert np.array_equal(copy.project(X), decision_map.project(X))


@pytest.mark.parametrize("method", METHODS)
def test_fitted_and_steered_maps_survive_pickling(method, get_map, blobs):
    decision_map, X = get_map(method).window(resolution=12), blobs[2].X[:5]
    assert_survives_pickling(decision_map, X)
    steered = (
        decision_map.through(X.iloc[0] + [1e6, *[0] * 9]).along(X.columns[0]).toward_boundary()
    )
    assert_survives_pickling(steered, X)


def test_custom_method_equals_its_pair_and_pickles(blobs):
    model, train, test = blobs
    decision_map = pw.decision_map(model, train.X, train.y, fit_pca_pair, 12)
    pca = PCA(2).fit(train.X)
    paired = pw.decision_map(model, train.X, resolution=12, projection=pca, inverse=pca)
    named = pw.decision_map(model, train.X, resolution=12, projection="isomap", inverse="kernel")
    assert np.allclose(decision_map.confidence, paired.confidence) and "fit_pca_pair" in repr(
        decision_map
    )
    for each in (decision_map, paired, named):
        assert_survives_pickling(each, test.X)
    with pytest.raises(pw.InputError, match=r"return \(projection, inverse\)"):
        pw.decision_map(model, train.X, method=lambda *_: pca)


def test_saved_map_is_small_and_loads_without_torch_or_pyplot(get_map, blobs, tmp_path):
    joblib.dump([get_map(method) for method in METHODS], tmp_path / "maps")
    assert (tmp_path / "maps").stat().st_size < 3e6
    code = """import sys, joblib
for decision_map in joblib.load(sys.argv[1]):
    decision_map.window(resolution=5).project(decision_map.X[:3])
print({"torch", "matplotlib.pyplot", "umap"} & set(sys.modules))"""
    command = [sys.executable, "-c", code, tmp_path / "maps"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.strip() == "set()"


def test_with_model_evaluates_same_surface(get_map, blobs):
    decision_map, (_, train, test) = get_map("guided"), blobs
    stump = DecisionTreeClassifier(max_depth=2, random_state=0).fit(train.X, train.y)
    other = decision_map.with_model(stump)
    assert np.array_equal(other.project(test.X), decision_map.project(test.X))
    assert (
        np.mean(
            other.labels.ravel() == stump.predict(decision_map.backproject(decision_map.points))
        )
        > 0.999
    )
    assert np.array_equal(other.predictions, stump.predict(train.X))
    assert np.mean(other.labels == decision_map.labels) < 0.8


@pytest.mark.parametrize("name", ["nninv", "kernel", "linear"])
def test_fit_inverse_equals_inverse_of_map(name, blobs):
    model, X = blobs[0], blobs[1].X[:100]
    embedding = X.to_numpy()[:, :2]
    decision_map = pw.decision_map(
        model, X, resolution=8, projection=embedding, inverse=name, scaling="minmax"
    )
    inverse = pickle.loads(pickle.dumps(pw.fit_inverse(name, embedding, X)))
    assert inverse(decision_map.points).equals(decision_map.backproject(decision_map.points))
    in_other_units = pw.fit_inverse(name, embedding, 50 * X - 7, epochs=10)(embedding)
    assert np.abs(in_other_units - (50 * X.to_numpy() - 7)).iloc[:, :2].mean(axis=None) < 3


def test_explorer_pickles_and_renders_html(get_map, monkeypatch):
    explorer = pickle.loads(pickle.dumps(get_map("pca").explore(layers=["stretch"])))
    assert explorer._repr_mimebundle_() == {"text/html": explorer.html}
    assert "http" not in explorer.html.partition("<script>")[2]
    monkeypatch.setenv("QUARTO_DOCUMENT_PATH", ".")
    assert explorer._repr_mimebundle_()["text/markdown"].startswith("```{=html}\n<planewise-")
