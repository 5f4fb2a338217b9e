"""Table types, label types, outliers, and projections with a restricted domain."""

import functools

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import planewise as pw
from oracles import tgt as oracle
from planewise.outliers import replace_outliers
from planewise.tables import as_matrix
from planewise.tgt.groups import read_groups

SEEDS = pw.load_dataset("seeds")
X, Y = SEEDS.X, SEEDS.y.astype(str)
PIPELINE = make_pipeline(StandardScaler(), PCA(2)).fit(X)


@functools.cache
def explain_seeds():
    return pw.explain_groups(X, PIPELINE, Y)


def as_anndata(table, convert=np.array):
    data = anndata.AnnData(convert(table.to_numpy()))
    data.var_names = list(table.columns)
    return data


TABLE_CONVERTERS = {
    "pandas": lambda table: table,
    "polars": pl.from_pandas,
    "anndata": as_anndata,
    "sparse anndata": lambda table: as_anndata(table, sparse.csr_matrix),
}


@pytest.mark.parametrize("kind", TABLE_CONVERTERS)
@settings(max_examples=3)
@given(order=st.permutations(list(X.columns)))
def test_columns_are_matched_by_name_in_every_call(kind, order):
    table = TABLE_CONVERTERS[kind](X[order])
    options = {"frozen": ["area"], "bounds": {"perimeter": (12, 17.5)}}
    projection = pw.fit_projection("pca", table)
    np.testing.assert_allclose(projection.transform(X), projection.embedding, atol=1e-9)
    for fitted in (PIPELINE, projection):
        expected = pw.explain_groups(X, fitted, Y, 1, **options).between("Kama", "Rosa")
        actual = pw.explain_groups(table, fitted, Y, 1, **options).between("Kama", "Rosa")
        np.testing.assert_allclose(actual[X.columns], expected, rtol=1e-6)

    np.testing.assert_allclose(explain_seeds().transform(table), explain_seeds().embedding)
    assert explain_seeds().score(table, Y).equals(explain_seeds().score(X, Y))
    translated = explain_seeds().apply(table, "Kama", "Rosa")
    assert type(translated) is type(table)
    np.testing.assert_allclose(
        as_matrix(translated), (X + explain_seeds().between("Kama", "Rosa"))[order]
    )
    np.testing.assert_array_equal(as_matrix(table), X[order])


def test_apply_preserves_index_and_extra_columns_and_accepts_series():
    table = X.assign(variety=Y).iloc[::-7, ::-1]
    translated = explain_seeds().apply(table, "Kama", "Rosa")
    assert list(translated) == list(table) and translated["variety"].equals(table["variety"])
    assert (
        explain_seeds().apply(table.iloc[0], "Kama", "Rosa").to_dict()
        == translated.iloc[0].to_dict()
    )


def test_missing_column_raises_input_error():
    table = X.iloc[:, ::-1].rename(columns={"area": "Area"})
    calls = [
        lambda: explain_seeds().apply(table, "Kama", "Rosa"),
        lambda: explain_seeds().score(table, Y),
        lambda: explain_seeds().transform(table),
        lambda: pw.explain_groups(table, PIPELINE, Y),
        lambda: pw.explain_groups(table, pw.fit_projection("pca", X), Y),
    ]
    for call in calls:
        with pytest.raises(pw.InputError, match="'area'"):
            call()


def test_sparse_matrix_is_explained_or_rejected_by_size():
    matrix = sparse.csr_matrix(X.to_numpy())
    explanation = pw.explain_groups(matrix, PIPELINE, Y)
    np.testing.assert_allclose(explanation.deltas, explain_seeds().deltas, rtol=1e-6)
    assert sparse.issparse(explanation.apply(matrix, "Kama", "Rosa"))
    with pytest.raises(pw.InputError, match="20,000"):
        pw.explain_groups(sparse.csr_matrix((20_000, 50_000)), PIPELINE, np.arange(20_000) % 2)


def test_find_groups_accepts_polars_table():
    table = pl.DataFrame(explain_seeds().embedding, schema=["x", "y"])
    assert np.array_equal(pw.find_groups(table), pw.find_groups(explain_seeds().embedding))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([-1, 1, 1, -1], [-1, 1]),
        (["-1", "+1", "+1", "-1"], ["-1", "+1"]),
        ([-1, 1, 2, 2], [-1, 1, 2]),
        ([-2, -1, 0, 1], [-2, -1, 0, 1]),
        ([-1, 0, 0.5, 1], [-1, 0, 0.5, 1]),
        (["-1", "0", "a", "b"], ["-1", "0", "a", "b"]),
        ([-1, 0, 1, 1], [0, 1]),
        ([-3, -1, 0, 1], [0, 1]),
        (["-2", "0", "1", "1"], ["0", "1"]),
        (np.ma.masked_equal([5, -9999, 7, 7], -9999), [5, 7]),
        ([-1.0, 0.0, 1.0, np.nan], [0, 1]),
        (["-1", "0", "1", "1"], ["0", "1"]),
        (pd.Categorical(["b", None, "a", "a"], ["unused", "a", "b"]), ["b", "a"]),
        (pl.Series([3, None, 1, 1]), [3, 1]),
        (pl.Series(["b", None, "a", "a"], dtype=pl.Categorical), ["b", "a"]),
    ],
)
def test_negative_labels_are_noise_only_beside_cluster_labels(labels, expected):
    assert list(read_groups(labels, 4)) == expected


def test_score_uses_noise_labels_of_explanation():
    labels = np.repeat([0, 1, 2], 70)
    labels[-5:] = -1
    explanation = pw.explain_groups(X, PIPELINE, labels)
    assert set(explanation.score(X[70:], labels[70:])["source"]) == {1, 2}


def append_outlier_sample(value, label="Kama"):
    row = pd.DataFrame(value, [len(X)], X.columns)
    return pd.concat([X, row]), [*Y, label]


@pytest.mark.parametrize(("value", "label"), [(99999, "Kama"), (-999, "Rosa"), (99999, None)])
def test_outlier_sample_does_not_change_explanation(value, label):
    table, labels = append_outlier_sample(value, label)
    explanation = pw.explain_groups(table, PIPELINE, labels)
    assert explanation.epsilon == pytest.approx(explain_seeds().epsilon, rel=0.03)
    for column in ("score", "no translation", "mean difference", "gap closed", "out of range"):
        np.testing.assert_allclose(
            explanation.pairs[column], explain_seeds().pairs[column], atol=0.03
        )
    assert explanation.changes["feature"].equals(explain_seeds().changes["feature"])
    for column in ("amount", "standard deviations"):
        np.testing.assert_allclose(
            explanation.changes[column], explain_seeds().changes[column], rtol=0.05
        )


def test_outlier_sample_does_not_change_nonlinear_search():
    def project_squares(table):
        return (table / X.mean()).iloc[:, [0, 5]] ** 2

    table, labels = append_outlier_sample(99999)
    typical = pd.concat([X, X[Y == "Kama"].median().to_frame().T])
    clean, explanation = (
        pw.explain_groups(data, project_squares, labels) for data in (typical, table)
    )
    for column in ("score", "gap closed"):
        np.testing.assert_allclose(explanation.pairs[column], clean.pairs[column], atol=0.03)


def test_outlier_sample_does_not_change_clusters_or_surrogate():
    table, labels = append_outlier_sample(99999)
    embedding = PIPELINE.transform(table)
    clusters = pw.find_groups(embedding, 3)
    assert adjusted_rand_score(clusters[:-1], pw.find_groups(explain_seeds().embedding, 3)) == 1

    nonlinear = np.tanh(embedding)
    clean = pw.TranslationProblem(X, nonlinear[:-1], Y).fidelity
    assert pw.TranslationProblem(table, nonlinear, labels).fidelity == pytest.approx(
        clean, abs=0.01
    )
    noise = np.random.default_rng(0).normal(size=(len(X), 2))
    with pytest.raises(pw.InputError, match="fidelity"):
        pw.TranslationProblem(table, np.vstack([noise, embedding[-1]]), labels)


def test_small_distant_group_is_not_treated_as_outliers():
    far = X[:6] + 1000 * (X.columns == "area")
    table, labels = pd.concat([X, far]), [*Y, *["far"] * 6]
    explanation = pw.explain_groups(table, PIPELINE, labels, k=1)
    assert explanation.between("Kama", "far")["area"] == pytest.approx(1000, rel=0.01)


def test_explicit_bound_applies_to_outlier_within_it():
    table = X.copy()
    table.loc[0, "area"] = 500
    options = {"frozen": X.columns.drop("area"), "bounds": {"area": (0, 501)}}
    explanation = pw.explain_groups(table, PIPELINE, Y, **options)
    assert 500 < explanation.apply(table[:1], "Kama", "Rosa")["area"].item() <= 501


@pytest.mark.parametrize("name", ["housing", "iris", "heart", "seeds", "wine", "glass"])
def test_replication_datasets_have_no_outliers(name):
    matrix = pw.load_dataset(name).X.to_numpy(float)
    assert replace_outliers(matrix) is matrix


@pytest.mark.parametrize("label", [-2, -3])
def test_hdbscan_noise_labels_are_excluded(label):
    labels = np.repeat([0, 1, 2], 70)
    labels[::30], labels[1] = -1, label
    explanation = pw.explain_groups(X, PIPELINE, labels)
    expected = pw.explain_groups(X, PIPELINE, np.where(labels < 0, np.nan, labels))
    assert (explanation.groups, explanation.left_out) == ([0, 1, 2], 8)
    assert explanation.epsilon == expected.epsilon
    assert np.array_equal(explanation.deltas, expected.deltas)


def test_groups_and_coordinates_are_aligned_by_index():
    table, labels = X.rename(index="s{}".format), Y.rename(index="s{}".format)
    shuffled = labels.sample(frac=1, random_state=0)
    assert np.array_equal(
        pw.explain_groups(table, PIPELINE, shuffled).deltas, explain_seeds().deltas
    )
    assert explain_seeds().score(table, shuffled).equals(explain_seeds().score(X, Y))
    assert not explain_seeds().score(table, shuffled.to_numpy()).equals(explain_seeds().score(X, Y))
    coordinates = pd.DataFrame(explain_seeds().embedding, table.index).loc[shuffled.index]
    assert pw.TranslationProblem(table, coordinates, labels).fidelity > 0.99
    with pytest.raises(pw.InputError, match="index of groups"):
        pw.explain_groups(X, PIPELINE, Y.sample(frac=1, random_state=0))


def make_count_table():
    """Sample Poisson counts in which each of three groups overexpresses one gene."""
    groups = np.arange(180) % 3
    counts = np.random.default_rng(0).poisson(2 + 20 * np.eye(3, 6)[groups])
    return pd.DataFrame(counts).add_prefix("gene"), groups


TRANSFORMS = {
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "normalized log1p": lambda X: np.log1p(50 * X.div(X.sum(axis=1) + 1, axis=0)),
    "bounded above": lambda X: np.sqrt(45 - X),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("transform", "options"),
    [
        *((name, {}) for name in TRANSFORMS),
        ("log1p", {"bounds": None, "stretch": True}),
        ("log1p", {"k": "auto", "solver": "transitive"}),
    ],
)
def test_counts_are_explained_under_projection_with_restricted_domain(transform, options):
    table, groups = make_count_table()
    pipeline = make_pipeline(FunctionTransformer(TRANSFORMS[transform]), PCA(2)).fit(table)
    explanation = pw.explain_groups(table, pipeline, groups, **options)
    delta = explanation.between(0, 1)
    assert (delta.idxmin(), delta.idxmax()) == ("gene0", "gene1")
    assert explanation.pairs["explained"].all() and explanation.fidelity is None
    points = pipeline.transform(explanation.apply(table[groups == 0], 0, 1))
    is_near = oracle.find_matches(points, explanation.embedding[groups == 1], explanation.epsilon)
    assert is_near.any(axis=1).mean() == explanation.correctness.loc[0, 1]
    assert explanation.score(table, groups)["coverage"].equals(explanation.pairs["coverage"])


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": {f"gene{index}": (0, None) for index in range(6)}},
        {"solver": pw.Published((0.0,), trials=1, learning_rate=1, max_steps=50)},
    ],
)
def test_log1p_projection_works_with_explicit_bounds_and_published_solver(options):
    table, groups = make_count_table()
    pipeline = make_pipeline(FunctionTransformer(np.log1p), PCA(2)).fit(table)
    explanation = pw.explain_groups(table, pipeline, groups, **options)
    assert explanation.apply(table[groups == 0], 0, 1).min(axis=None) >= 0
    assert (explanation.pairs["gap closed"] > 0).all()


def test_values_are_not_clipped_if_projection_is_defined_everywhere():
    table, groups = make_count_table()
    pipeline = make_pipeline(FunctionTransformer(np.arcsinh), PCA(2)).fit(table)
    assert pw.explain_groups(table, pipeline, groups).apply(table, 0, 1).min(axis=None) < 0
