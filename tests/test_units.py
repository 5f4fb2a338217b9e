import anndata
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import scale

import planewise as pw
from planewise.projections import LinearProjector, Projector
from planewise.units import AffineMap, compute_column_std, should_scale

WINE = pw.load_dataset("wine")
CONVERTED = WINE.X * 10.0 ** np.arange(-9, 17, 2) + 32 * 10.0 ** np.arange(-9, 17, 2)
PROJECTIONS = ["pca", "tsvd", "spca", "kpca", "isomap", "lle"]


def test_auto_scales_data_frames_only():
    cells = anndata.AnnData(WINE.X.rename(index=str))
    inputs = [WINE.X, pl.from_pandas(WINE.X), WINE.X.to_numpy(), cells]
    assert [should_scale(X, "auto") for X in inputs] == [True, True, False, False]
    with pytest.raises(pw.InputError, match="'standard'"):
        should_scale(WINE.X, "standard")


@pytest.mark.parametrize(("name", "expected"), [("seeds", 3.0), ("glass", 5.5)])
def test_local_dimension_scales_a_data_frame(name, expected):
    X = pw.load_dataset(name).X
    result, unscaled = pw.local_dimension(X), pw.local_dimension(X, scale=False)
    assert result.mean == pytest.approx(expected, abs=0.15) and unscaled.mean < expected - 0.8
    assert result.scaled and "scaled" in repr(result.recount(0.9))
    assert not unscaled.scaled and "scaled" not in repr(unscaled)


@pytest.mark.parametrize("estimator", ["pca", "mle", "twonn"])
def test_local_dimension_is_invariant_to_units(estimator):
    result, converted = (pw.local_dimension(X, estimator=estimator) for X in (WINE.X, CONVERTED))
    np.testing.assert_allclose(converted.pointwise, result.pointwise)


@pytest.mark.parametrize("name", PROJECTIONS)
def test_projection_is_invariant_to_units(name):
    projection, converted = pw.fit_projection(name, WINE.X), pw.fit_projection(name, CONVERTED)
    np.testing.assert_allclose(converted.embedding, projection.embedding, atol=1e-6)
    assert projection.scaled_ and "scaled" in repr(projection)
    assert isinstance(projection.projector_, LinearProjector) == (name in PROJECTIONS[:3])
    X, step = WINE.X.to_numpy()[:9] * 1.01, 1e-7 * WINE.X.std().to_numpy()
    numeric = Projector.linearize(projection.projector_, X, step)[1]
    np.testing.assert_allclose(projection.jacobian(X), numeric, atol=1e-3 * abs(numeric).max())


def test_scaled_pca_equals_scikit_learn_and_unscaled_equals_array_result():
    expected = PCA(2).fit_transform(scale(WINE.X))
    np.testing.assert_allclose(pw.fit_projection("pca", WINE.X).embedding, expected, atol=1e-9)
    unscaled = pw.fit_projection("pca", WINE.X, scale=False)
    assert np.array_equal(unscaled.embedding, pw.fit_projection("pca", WINE.X.values).embedding)
    assert not unscaled.scaled_ and not np.allclose(unscaled.embedding, expected, atol=1)


@pytest.mark.parametrize("name", ["logistic", "svm", "tree", "knn"])
def test_classifier_is_invariant_to_units(name):
    predictions = [
        pw.fit_classifier(name, X[::2], WINE.y[::2]).predict(X[1::2]) for X in (WINE.X, CONVERTED)
    ]
    assert np.array_equal(*predictions)


@pytest.mark.parametrize(("name", "accuracy"), [("svm", 0.98), ("knn", 0.94)])
def test_scaled_classifier_is_a_scikit_learn_classifier(name, accuracy):
    model = pw.fit_classifier(name, WINE.X, WINE.y)
    assert is_classifier(model) and list(model.feature_names_in_) == list(WINE.X)
    assert list(model.classes_) == sorted(set(WINE.y))
    assert cross_val_score(clone(model), WINE.X, WINE.y).mean() >= accuracy
    assert pw.fit_classifier(name, WINE.X, WINE.y, scale=False).score(WINE.X, WINE.y) < 0.8
    with pytest.raises(ValueError, match="feature names"):
        model.predict(WINE.X.iloc[:, ::-1])


@pytest.mark.parametrize("value", [99999, 1e30, -3.4e38])
def test_outlier_determines_neither_projection_nor_classifier(value):
    X = WINE.X.copy()
    X.iloc[0, 0] = value
    expected = pw.fit_projection("pca", WINE.X).embedding[1:]
    np.testing.assert_allclose(pw.fit_projection("pca", X).embedding[1:], expected, atol=0.1)
    assert pw.fit_classifier("logistic", X, WINE.y).score(WINE.X, WINE.y) > 0.98


def test_scaled_tree_accepts_missing_values_and_polars():
    X = pl.from_pandas(WINE.X.mask(np.eye(178, 13, dtype=bool)).assign(empty=np.nan))
    assert pw.fit_classifier("tree", X, WINE.y).score(X, WINE.y) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_column_of_rounding_errors_is_constant(dtype):
    shares = np.random.default_rng(0).dirichlet(np.ones(5), 600).astype(dtype)
    X = pd.DataFrame(shares, columns=list("abcde")).assign(total=shares.sum(axis=1))
    assert X["total"].nunique() > 1
    assert pw.local_dimension(X).mean == pw.local_dimension(X.astype(float)).mean == 4
    assert not pw.fit_projection("isomap", X[:99]).jacobian(X[:3])[..., -1].any()


def test_small_exact_variation_is_not_constant():
    X = np.array([[2e6, 1e9 + 0.1, 1e-30], [2e6 + 1, 1e9 + 0.2, 2e-30]])
    np.testing.assert_allclose(compute_column_std(X), X.std(axis=0))


@given(st.integers(0, 999), st.integers(2, 80), st.sampled_from([1e-9, 1, 1e9]))
def test_affine_map_standardizes_like_scikit_learn(seed, sample_count, unit):
    X = np.random.default_rng(seed).normal(3, 1, (sample_count, 4))
    np.testing.assert_allclose(
        AffineMap.from_inlier_moments(X * unit)(X * unit), scale(X), atol=1e-8
    )


@pytest.mark.filterwarnings("error")
def test_pandas_transform_output_changes_no_result():
    def fit_all():
        embeddings = [pw.fit_projection(name, WINE.X).embedding for name in PROJECTIONS]
        inverse = pw.fit_inverse("triangulated", embeddings[0][:40], WINE.X[:40])
        return [*embeddings, inverse(embeddings[0])], pw.fit_classifier("svm", WINE.X, WINE.y)

    with sklearn.config_context(transform_output="pandas"):
        arrays, model = fit_all()
    expected_arrays, expected_model = fit_all()
    assert all(map(np.array_equal, arrays, expected_arrays))
    assert np.array_equal(model.predict(WINE.X), expected_model.predict(WINE.X))
