"""Maps of tables with categories, missing values and outliers, in each table library."""

import anndata
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import planewise as pw
from planewise.features import TableEncoder

pytestmark = pytest.mark.filterwarnings("error")


def make_pca_map(model, X, y=None, **options):
    return pw.decision_map(model, X, y, "pca", 12, **options)


def make_forest():
    return RandomForestClassifier(20, random_state=0)


def predict_through(decision_map, model, row):
    return model.predict_proba(decision_map.through(row).backproject(decision_map.project(row)))


def test_class_defined_by_missing_value_has_zone():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 4)), np.arange(200) % 2
    X[y == 1, 0] = np.nan
    model = HistGradientBoostingClassifier(max_iter=10).fit(X, y)
    decision_map = pw.decision_map(model, X, y, resolution=20)
    quality = decision_map.quality(X, y)
    assert quality.model_accuracy == model.score(X, y) == 1
    assert quality.missing_classes == [] and quality.data_consistency > 0.95
    for row in X[:2]:
        assert np.allclose(predict_through(decision_map, model, row), model.predict_proba([row]))
    assert model.score(np.nan_to_num(X), y) < 0.6


@pytest.mark.parametrize("dtype", ["str", "object", "category"])
def test_through_preserves_unseen_level_discrete_value_and_missing_value(dtype):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=120), "code": rng.integers(3, size=120)})
    X["tree"] = pd.Series(["oak", "elm", "oak", "ash"] * 30, dtype=dtype)
    y = (X["tree"] == "ash").to_numpy()
    X.loc[y, "code"], X.loc[y, "size"] = 7, np.nan
    columns = make_column_transformer(
        (OneHotEncoder(), ["tree", "code"]), (SimpleImputer(add_indicator=True), ["size"])
    )
    model = make_pipeline(columns, LogisticRegression()).fit(X, y)
    decision_map = make_pca_map(model, X[~y])
    assert decision_map.quality(X, y).model_accuracy == 1
    for row in (X.iloc[3], X.iloc[[3]]):
        assert np.allclose(predict_through(decision_map, model, row), model.predict_proba(X[3:4]))
    assert decision_map.missing_classes == [True]


@pytest.mark.parametrize("values", [[1, 2, 3], [0.5, 1.5, 40]])
def test_pixels_contain_only_observed_discrete_values(values):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(150, 2)), rng.choice(values, 150)])
    y = X[:, 2] == values[1]
    columns = make_column_transformer((OneHotEncoder(), [2]), remainder="passthrough")
    model = make_pipeline(columns, LogisticRegression()).fit(X, y)
    decision_map = pw.decision_map(lambda rows: model.predict_proba(rows), X, y, resolution=20)
    assert set(decision_map.backproject(decision_map.points)[:, 2]) == set(values)
    assert decision_map.missing_classes == [] and decision_map.misdrawn.mean() < 0.05
    with pytest.raises(pw.InputError, match=r"unknown categories.*synthetic.*`category`"):
        make_pca_map(model, X, y, scaling="minmax")


@pytest.mark.parametrize("labels", [["a", "b"], [1, 2]])
def test_labels_in_another_encoding_are_rejected(labels, two_classes):
    X, y = two_classes
    model, other = LogisticRegression().fit(X, y), np.array(labels)[y]
    for call in (
        lambda: make_pca_map(model, X, other),
        lambda: make_pca_map(model, X).quality(X, other),
    ):
        with pytest.raises(pw.InputError) as error:
            call()
        assert "[0, 1]" in str(error.value) and str(labels) in str(error.value)
    extended_labels = np.where(np.arange(120) < 6, 2, y)
    quality = make_pca_map(model, X, extended_labels).quality(X, extended_labels)
    assert quality.model_accuracy == model.score(X, extended_labels)


def test_one_hot_labels_are_rejected(two_classes):
    X, y = two_classes
    with pytest.raises(pw.InputError, match=r"\(120, 2\).*argmax"):
        make_pca_map(LogisticRegression().fit(X, y), X, np.eye(2)[y])


def test_follow_evaluates_real_samples(two_classes):
    X, y = two_classes
    X[0] = 99999

    def predict(rows):
        return 1.0 * ((rows[:, 0] > 3) | (rows[:, 1] > 5000))

    model = predict
    decision_map = make_pca_map(model, X, y)
    explanation = pw.explain_groups(X, lambda rows: rows[:, :2], y, k=1, epsilon=1)
    first = decision_map.follow(explanation).iloc[0]
    assert first["before"] == model(X[y == 0]).mean() > 0
    assert first["after"] == model(explanation.apply(X[y == 0], 0, 1)).mean()


def test_column_order_does_not_change_map(two_classes):
    X, y = pd.DataFrame(two_classes[0], columns=list("abcd")), two_classes[1]
    model, shuffled = LogisticRegression().fit(X, y), X[list("dacb")]
    decision_map, other = make_pca_map(model, X, y), make_pca_map(model, shuffled, y)
    assert np.array_equal(other.confidence, decision_map.confidence)
    assert list(other.backproject([0, 0])) == list("dacb")
    assert np.array_equal(other.project(shuffled.to_numpy()), decision_map.project(X))
    assert np.array_equal(other.along([0, 1, 0, 0]).confidence, decision_map.along("a").confidence)
    pca = PCA(2).fit(X)
    own = make_pca_map(model, shuffled, projection=pca, inverse=pca)
    assert np.allclose(own.backproject(own.points)[list(X)], pca.inverse_transform(own.points))
    with pytest.raises(pw.InputError, match="lacks the column 'a'"):
        decision_map.project(X.rename(columns={"a": "A"}))


def test_polars_table_gives_same_map_as_pandas(two_classes):
    X, y = pd.DataFrame(two_classes[0], columns=list("abcd")), two_classes[1]
    X["kind"] = np.where(X["b"] > 0, "up", "down")

    def predict(rows):
        return rows.select((pl.col("a") + pl.col("c") - 3) * (pl.col("kind") == "up")).to_numpy()

    def predict_pandas(rows):
        return (rows["a"] + rows["c"] - 3) * (rows["kind"] == "up")

    decision_map = make_pca_map(predict, pl.from_pandas(X), pl.Series(y)).along("c", 2)
    assert np.allclose(
        decision_map.confidence, make_pca_map(predict_pandas, X, y).along("c", 2).confidence
    )
    assert decision_map.backproject(decision_map.points).columns == list(X)
    assert np.allclose(
        decision_map.project(pl.from_pandas(X.iloc[:, ::-1])), decision_map.embedding
    )


def test_anndata_and_sparse_matrix_give_same_map_as_array(two_classes):
    X, y = np.maximum(two_classes[0], 0), two_classes[1]
    matrix = sparse.csr_matrix(X)
    cells = anndata.AnnData(matrix, var=pd.DataFrame(index=["CD3E", "LYZ", "CD14", "NKG7"]))
    model = LogisticRegression().fit(matrix, y)
    expected = make_pca_map(model, X, y).along("x1").confidence
    assert np.allclose(make_pca_map(model, cells, y).along("LYZ").confidence, expected)
    assert np.allclose(make_pca_map(model, matrix, y).along("x1").confidence, expected)
    assert make_pca_map(model, cells, y).quality(cells[:, ::-1], y).model_accuracy == model.score(
        X, y
    )
    only_sparse = make_pca_map(lambda rows: model.predict_proba(rows.tocsc()), matrix, y)
    assert np.array_equal(only_sparse.predictions, model.predict(matrix))
    with pytest.raises(pw.InputError, match="20,000 rows x 50,000 columns"):
        make_pca_map(model, sparse.csr_matrix((20_000, 50_000)))


def test_lightgbm_booster_receives_columns_in_fitted_order(two_classes):
    X, y = pd.DataFrame(two_classes[0], columns=["a b", "c", "d", "e"]), two_classes[1]
    X["kind"] = pd.Categorical(np.where(X["c"] > 0, "up", "down"))
    settings = {"objective": "binary", "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(X, y), 10)
    decision_map = make_pca_map(booster, X.iloc[:, ::-1], y)
    assert np.array_equal(decision_map.predictions, booster.predict(X) > 0.5)
    synthetic = decision_map.through(X.iloc[0]).backproject(decision_map.embedding[0])
    assert np.allclose(booster.predict(synthetic[list(X)]), booster.predict(X[:1]))


def test_single_outlier_sample_does_not_degrade_map():
    seeds = pw.load_dataset("seeds")
    X, y = seeds.X.assign(rare=np.arange(210) % 10 // 9), seeds.y.to_numpy()
    contaminated, labels = pd.concat([X, X[:1] * 0 + 99999]), np.append(y, y[0])
    model = make_forest().fit(contaminated, labels)

    def compute_consistency(rows, **options):
        decision_map = pw.decision_map(model, rows, method="sdbm", resolution=10, **options)
        return decision_map.quality(X).data_consistency

    clean = compute_consistency(X)
    assert (
        compute_consistency(contaminated)
        > clean - 0.03
        > compute_consistency(contaminated, scaling="minmax")
    )
    decision_map = make_pca_map(model, contaminated)
    assert np.allclose(decision_map.through(210).backproject(decision_map.embedding[210]), 99999)
    assert decision_map.backproject(decision_map.embedding)["rare"].mean() < 0.3


def test_rare_class_of_outliers_has_zone():
    X, y = np.random.default_rng(0).normal(size=(300, 3)), np.arange(300) < 9
    X[y, 0] += 5000
    decision_map = pw.decision_map(
        DecisionTreeClassifier(random_state=0).fit(X, y), X, y, resolution=30
    )
    assert decision_map.missing_classes == [] and not decision_map.misdrawn[y].any()


def test_lognormal_features_map_like_their_logarithms():
    rng = np.random.default_rng(0)
    y = np.arange(450) % 3
    logs = 2.5 * rng.normal(size=(450, 8)) + 2 * rng.normal(size=(3, 8))[y]

    def compute_consistency(X, **options):
        model = make_forest().fit(X[:300], y[:300])
        decision_map = pw.decision_map(model, X[:300], method="pca", resolution=10, **options)
        return decision_map.quality(X[300:]).data_consistency

    X = np.exp(logs)
    assert (
        compute_consistency(X)
        > compute_consistency(logs) - 0.1
        > compute_consistency(X, scaling="minmax")
    )
    features = TableEncoder.from_table(X).encode(X)
    assert min(np.corrcoef(features[:, i], logs[:, i])[0, 1] for i in range(8)) > 0.99
    decision_map = make_pca_map(make_forest().fit(X, y), X)
    shift = decision_map.along("x0", 5).backproject(decision_map.points) - decision_map.backproject(
        decision_map.points
    )
    assert np.allclose(shift, 5 * np.eye(8)[0], atol=1e-6)


def make_random_table(rng, kinds, n_rows=90):
    """Return a table with one informative column of each of `kinds`, and its labels."""
    y = rng.integers(3, size=n_rows)
    signal = lambda: y + rng.normal(size=n_rows)  # noqa: E731
    level = lambda: np.clip(signal().round(), 0, 3).astype(int)  # noqa: E731
    columns = {
        "plain": signal(),
        "single": signal().astype(np.float32),
        "missing": np.where(signal() > 1.5, np.nan, signal()),
        "flag": signal() > 1,
        "code": np.array([1, 2, 5, 90])[level()],
        "text": np.array(["?", "None", " oak", None])[level()],
        "category": pd.Categorical(np.array(list("wxyz"))[level()]),
        "outliers": np.where(rng.random(n_rows) < 0.03, 99999, signal()),
        "lognormal": np.exp(3 * signal()),
    }
    return pd.DataFrame(columns)[["plain", "single", *sorted(kinds)]], y


def make_model(name):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="floating")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    tree = make_pipeline(columns, DecisionTreeClassifier(random_state=0))
    return {
        "tree": tree,
        "linear": make_pipeline(columns, LogisticRegression()),
        "searched": GridSearchCV(tree, {"decisiontreeclassifier__max_depth": [4]}, cv=2),
        "calibrated": CalibratedClassifierCV(tree, cv=2),
    }[name]


@settings(max_examples=15)
@given(
    st.integers(0, 999),
    st.sets(
        st.sampled_from(["missing", "flag", "code", "text", "category", "outliers", "lognormal"])
    ),
    st.sampled_from(["tree", "linear", "searched", "calibrated"]),
)
def test_model_accuracy_equals_score_for_any_column_order(seed, kinds, name):
    rng = np.random.default_rng(seed)
    X, y = make_random_table(rng, kinds)
    model = make_model(name).fit(X[:60], y[:60])
    shuffled = X[rng.permutation(X.columns)]
    decision_map, other = (
        make_pca_map(model, X[:60], y[:60]),
        make_pca_map(model, shuffled[:60], y[:60]),
    )
    quality = decision_map.quality(X[60:], y[60:])
    assert quality.model_accuracy == model.score(X[60:], y[60:])
    assert quality == decision_map.quality(shuffled[60:], y[60:]) == other.quality(X[60:], y[60:])
    assert np.array_equal(decision_map.confidence, other.confidence)
    point_labels = model.predict(decision_map.backproject(decision_map.embedding))
    assert np.array_equal(decision_map.misdrawn, point_labels != model.predict(X[:60]))
    assert np.allclose(
        predict_through(decision_map, model, X.iloc[70]), model.predict_proba(X[70:71])
    )


def test_series_sample_preserves_missing_values_of_nullable_columns(two_classes):
    X, y = pd.DataFrame(two_classes[0], columns=list("abcd")), two_classes[1]
    X["count"] = pd.array([None, 1, 2] * 40, "Int64")
    X["flag"] = pd.array([None, True, False, True] * 30, "boolean")
    model = HistGradientBoostingClassifier(max_iter=5).fit(X, y)
    decision_map = make_pca_map(model, X, y)
    synthetic = decision_map.through(X.iloc[0]).backproject(decision_map.embedding[0])
    pd.testing.assert_frame_equal(synthetic, X[:1])
