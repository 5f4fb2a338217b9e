"""Text columns, missing values, images and AnnData in `explain_groups`."""

import pickle

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import planewise as pw
from oracles import tgt as oracle


@pytest.fixture(scope="module")
def birds():
    """Species 1 is longer than species 0, and species 2 is on another island."""
    rng, labels = np.random.default_rng(0), np.arange(240) % 3
    X = pd.DataFrame({"length": rng.normal(size=240) + 8 * (labels == 1)})
    X["mass"] = pd.Series(rng.normal(0, 0.5, 240)).mask(rng.random(240) < 0.1)
    X["island"] = np.where(labels == 2, "Dream", "Biscoe")
    encoder = make_column_transformer(
        (SimpleImputer(), ["length", "mass"]), (OneHotEncoder(), ["island"])
    )
    encoder.set_params(transformer_weights={"onehotencoder": 5})
    return X, labels, make_pipeline(encoder, PCA(2)).fit(X)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_text_and_missing_values_become_indicator_features(birds, library):
    X, labels, pipeline = birds
    table = X if library == "pandas" else pl.from_pandas(X)
    projection = pipeline if library == "pandas" else pipeline.transform(X)
    explanation = pickle.loads(pickle.dumps(pw.explain_groups(table, projection, labels, "auto")))
    assert explanation.features == ["length", "mass", "mass is missing", "island = Dream"]
    assert explanation.pairs["explained"].all() and explanation.fidelity > 0.99
    assert explanation.between(0, 2)["island = Dream"] == pytest.approx(1, abs=0.1)
    assert explanation.score(table, labels)["correctness"].min() > 0.8

    translated = explanation.apply(table, 0, 1)
    assert type(translated) is type(table) and list(translated["island"]) == list(X["island"])
    assert np.mean(translated["length"].to_numpy() - X["length"]) == pytest.approx(8, abs=1)
    assert np.array_equal(np.isnan(translated["mass"].to_numpy()), X["mass"].isna())
    assert (explanation.apply(X[labels == 0], 0, 2)["island"] == "Dream").mean() > 0.9


def test_frozen_text_column_freezes_its_indicators(birds):
    X, labels, pipeline = birds
    explanation = pw.explain_groups(X, pipeline, labels, frozen=["island", "mass"])
    assert set(explanation.changes["feature"]) == {
        "length"
    } and "not explained" in explanation.sentence(0, 2)


def test_decision_map_follows_explanation_of_text_table(birds):
    X, labels, _ = birds
    X = X.astype({"island": "category"})
    model = HistGradientBoostingClassifier(max_iter=10).fit(X, labels)
    decision_map = pw.decision_map(model, X, labels, "pca", 20)
    arrows = decision_map.follow(pw.explain_groups(X, decision_map.project, labels))
    assert arrows["before"].max() < 0.05 and arrows["after"].min() > 0.8


def test_images_are_explained_by_pixel():
    X, labels = np.random.default_rng(0).normal(size=(200, 2, 3)), np.arange(200) % 2
    X[labels == 1, 1, 0] += 8
    explanation = pw.explain_groups(X, lambda images: images.sum(axis=2), labels, 1)
    assert (
        explanation.between(0, 1).idxmax() == "x3" and explanation.apply(X, 0, 1).shape == X.shape
    )


def test_anndata_keys_select_embedding_and_groups():
    iris = pw.load_dataset("iris")
    adata = anndata.AnnData(iris.X.rename(index=str), obs=iris.y.rename(index=str).to_frame("type"))
    adata.obsm["X_pca"] = PCA(3).fit_transform(iris.X)
    expected = pw.explain_groups(iris.X, adata.obsm["X_pca"], iris.y).changes
    for name in ("X_pca", "pca"):
        pd.testing.assert_frame_equal(pw.explain_groups(adata, name, "type").changes, expected)
    with pytest.raises(pw.InputError, match="X_pca"):
        pw.explain_groups(adata, "umap", "type")
    with pytest.raises(pw.InputError, match="type"):
        pw.explain_groups(adata, "pca", "typ")


def make_incomplete_groups(missing_fractions, seed=0):
    """Sample two groups that differ by 4 in column 0, with values missing from that column."""
    rng, labels = np.random.default_rng(seed), np.arange(400) % 2
    X = rng.normal(size=(400, 3)) * [0.5, 1, 0.1]
    X[labels == 1, 0] += 4
    X[rng.random(400) < np.take(missing_fractions, labels), 0] = np.nan
    return X, labels, make_pipeline(SimpleImputer(strategy="median"), PCA(2)).fit(X)


@settings(max_examples=4)
@given(st.integers(0, 999), st.tuples(st.floats(0.1, 0.7), st.floats(0.1, 0.7)))
def test_means_and_standard_deviations_use_observed_values(seed, missing_fractions):
    X, labels, pipeline = make_incomplete_groups(missing_fractions, seed)
    problem = pw.TranslationProblem(X, pipeline, labels)
    np.testing.assert_allclose(problem.means[:, 0], pd.Series(X[:, 0]).groupby(labels).mean())
    assert problem.spread[0] == pytest.approx(np.nanstd(X[:, 0]))


@pytest.mark.parametrize("stretch", [False, True])
def test_translation_leaves_missing_values_unchanged(stretch):
    X, labels, pipeline = make_incomplete_groups((0.5, 0.5))
    explanation = pw.explain_groups(X, pipeline, labels, k=1, stretch=stretch)
    (change,) = explanation.get_changes(0, 1).itertuples()
    expected = np.nanmean(X[labels == 1, 0]) - np.nanmean(X[labels == 0, 0])
    assert change.difference == pytest.approx(expected) and change.explained
    assert change.amount == pytest.approx(4, rel=0.1)
    points = explanation.transform(explanation.apply(X[labels == 0], 0, 1))
    is_near = oracle.find_matches(points, explanation.embedding[labels == 1], explanation.epsilon)
    assert is_near.any(axis=1).mean() == explanation.correctness.loc[0, 1] > 0.85
    assert explanation.score(X, labels)["coverage"].equals(explanation.pairs["coverage"])


def test_masked_array_is_explained_like_missing_values():
    X, labels, pipeline = make_incomplete_groups((0.2, 0.2))
    masked = np.ma.masked_equal(np.nan_to_num(X, nan=-9999), -9999)
    actual, expected = (pw.explain_groups(data, pipeline, labels) for data in (masked, X))
    pd.testing.assert_frame_equal(actual.changes, expected.changes)
    assert actual.means.abs().max(axis=None) < 5
