import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot as plt
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oracles import tgt as oracle
from planewise import InputError, explain_groups, fit_projection, load_dataset
from planewise.tgt.groups import find_groups

COLUMNS = ["age", "mass", "height", "pulse", "dose"]
WINE, IRIS = load_dataset("wine"), load_dataset("iris")


def make_shifted_table(shift=8.0, n=120, seed=0):
    X = pd.DataFrame(np.random.default_rng(seed).normal(size=(2 * n, 5)), columns=COLUMNS)
    X.loc[n:, "mass"] += shift
    return X, np.repeat(["light", "heavy"], n)


def make_blobs(seed, n_groups=3, d=5, n=25):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(n_groups), n)
    return (
        rng.normal(0, 3, (n_groups, d))[groups] + rng.normal(size=(len(groups), d)),
        groups,
        rng.normal(size=(d, 2)),
    )


def fit_standardized_pca(X):
    return make_pipeline(StandardScaler(), PCA(2)).fit(X)


@pytest.mark.parametrize("ids", [(0, 2, 1), ("z", "a", "m"), (40, 7, 1000), (2.5, "two", 0)])
def test_explanation_is_invariant_to_group_names(ids):
    projection, names = fit_standardized_pca(WINE.X), dict(zip(WINE.y.unique(), ids, strict=True))
    named, renamed = (
        explain_groups(WINE.X, projection, y) for y in (WINE.y, [names[label] for label in WINE.y])
    )
    for a, b in itertools.permutations(names, 2):
        assert np.array_equal(named.between(a, b), renamed.between(names[a], names[b]))
        assert named.correctness.loc[a, b] == renamed.correctness.loc[names[a], names[b]]
        assert (
            named.sentence(a, b).split(":")[1] == renamed.sentence(names[a], names[b]).split(":")[1]
        )


def test_noise_is_excluded_and_singleton_group_is_scored():
    X, groups, weights = make_blobs(0)
    groups[:4], groups[-1] = -1, 9
    explanation = explain_groups(X, lambda X: X @ weights, groups)
    assert (explanation.groups, explanation.left_out) == (
        [0, 1, 2, 9],
        4,
    ) and "4 samples in no group" in repr(explanation)
    assert explanation.correctness.loc[9, 9] == 0 and explanation.correctness.loc[9, 0] == 1
    assert np.isfinite(explanation.coverage).all(axis=None) and explanation.pairs.notna().all(
        axis=None
    )


@pytest.mark.parametrize("name", ["pca", "isomap"])
@pytest.mark.parametrize("solver", ["auto", "transitive"])
def test_unit_change_rescales_only_the_amount(name, solver):
    scale = WINE.X.std().to_numpy()
    fitted, unit_factors = (
        fit_projection(name, WINE.X / scale),
        np.where(WINE.X.columns.isin(["flavanoids", "proline", "alcohol"]), 1000, 1),
    )
    before = explain_groups(WINE.X, lambda X: fitted.transform(X / scale), WINE.y, solver=solver)
    after = explain_groups(
        WINE.X * unit_factors,
        lambda X: fitted.transform(X / scale / unit_factors),
        WINE.y,
        solver=solver,
    )
    assert before.deltas[..., unit_factors > 1].any()
    np.testing.assert_allclose(after.deltas, before.deltas * unit_factors, rtol=1e-6)


@pytest.mark.parametrize("name", ["pca", "isomap"])
@pytest.mark.parametrize("seed", range(3))
def test_planted_shift_is_recovered(name, seed):
    X, groups = make_shifted_table(seed=seed)
    delta = explain_groups(X, fit_projection(name, X.to_numpy()), groups).between("light", "heavy")
    assert delta["mass"] == pytest.approx(8, rel=0.1)
    assert delta.drop("mass").abs().max() < 1


def test_frozen_feature_has_zero_amount_and_lowers_score():
    X, groups = make_shifted_table()
    free, constrained = (
        explain_groups(X, PCA(2).fit(X), groups, frozen=frozen) for frozen in ((), "mass")
    )
    assert constrained.between("light", "heavy")["mass"] == 0
    assert constrained.pairs["score"].max() < 0.1 and free.pairs["score"].min() > 0.85
    assert constrained.pairs["gap closed"].max() < 0.1


@pytest.mark.parametrize("name", ["pca", "lle"])
@pytest.mark.parametrize("solver", ["auto", "transitive", "published"])
def test_exported_amounts_reproduce_reported_scores(name, solver, tmp_path):
    projection = fit_projection(name, IRIS.X)
    explanation = explain_groups(IRIS.X, projection, IRIS.y, k=2, solver=solver)
    explanation.changes.to_csv(tmp_path / "changes.csv")
    exported = pd.read_csv(tmp_path / "changes.csv").set_index(["source", "target", "feature"])[
        "amount"
    ]

    def get_exported_delta(a, b):
        return [exported.get((a, b, feature), 0) for feature in IRIS.X]

    expected = oracle.compute_scores(
        projection.transform, IRIS.X, IRIS.y, get_exported_delta, explanation.epsilon
    )
    np.testing.assert_allclose([explanation.correctness, explanation.coverage], expected)
    pd.testing.assert_frame_equal(
        explanation.score(IRIS.X, IRIS.y),
        explanation.pairs[["source", "target", "correctness", "coverage"]],
    )


def test_sentence_makes_no_causal_claim_for_split_gaussian():
    X = np.random.default_rng(0).normal(size=(300, 4))
    projection = fit_projection("pca", X)
    text = explain_groups(X, projection, find_groups(projection.embedding, 2)).sentence(0, 1)
    claim, caveat = text.split("This describes the projection")
    assert "not real groups or causes" in caveat and "no translation" in claim
    assert not any(word in claim for word in ("cause", "group", "due to", "drives", "significant"))


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(1, 6), st.sampled_from(["auto", "transitive"]))
def test_explanations_are_sparse_antisymmetric_and_within_bounds(seed, k, solver):
    X, groups, weights = make_blobs(seed, n_groups=4)
    low, high = X[:, 1].min() - 1, X[:, 1].max() + 1
    explanation = explain_groups(
        X, lambda X: np.tanh(X / 9) @ weights, groups, k, None, ["x0"], {"x1": (low, high)}, solver
    )
    assert (
        np.count_nonzero(explanation.deltas, axis=-1).max() <= k
        and not explanation.deltas[..., 0].any()
    )
    assert np.array_equal(explanation.deltas, -explanation.deltas.swapaxes(0, 1))
    for a, b in itertools.permutations(range(4), 2):
        moved = explanation.apply(X[groups == a], a, b)
        assert low <= moved[:, 1].min() and moved[:, 1].max() <= high
        assert (X.min(axis=0) <= moved.mean(axis=0)).all() and (
            moved.mean(axis=0) <= X.max(axis=0)
        ).all()
    if solver == "transitive":
        assert explanation.deltas.any(axis=(0, 1)).sum() <= k
        np.testing.assert_allclose(
            explanation.deltas[0, 1] + explanation.deltas[1, 3],
            explanation.deltas[0, 3],
            atol=1e-12,
        )


def test_default_bounds_exclude_implausible_amount():
    X, groups = make_shifted_table()

    def project_table(X):
        return np.c_[X["mass"] + 0.1 * X["age"], X["height"]]

    bounded, free = (
        explain_groups(X, project_table, groups, 1, frozen=["mass"], bounds=b)
        for b in ("data", None)
    )
    assert free.between("light", "heavy")["age"] > 60 and free.pairs["out of range"].min() == 1
    assert (
        abs(bounded.between("light", "heavy")["age"]) < 2
        and bounded.pairs["out of range"].max() < 0.1
    )


def test_substitute_must_correlate_and_preserve_score():
    X, groups = make_shifted_table()
    X["weight"], X["ignored"] = (2 * X["mass"] + X[noise] / 10 for noise in ("age", "dose"))
    explanation = explain_groups(
        X, lambda X: np.c_[X["mass"] + X["weight"] / 2, X["height"]], groups, k=1, bounds=None
    )
    (change,) = explanation.get_changes("light", "heavy").itertuples()
    other = {"mass": "weight", "weight": "mass"}[change.feature]
    assert change.substitutes.startswith(f"{other} (+") and "ignored" not in change.substitutes
    assert other in explanation.table()["substitutes"][0]


def test_stretch_improves_score_for_unequal_variances_and_is_invertible():
    X, groups = make_shifted_table(shift=0, n=200)
    X.loc[200:, "mass"] = 5 * X.loc[200:, "mass"] + 30
    plain, scaled = (
        explain_groups(X, PCA(2).fit(X), groups, 1, 0.6, bounds=None, stretch=s)
        for s in (False, True)
    )
    assert scaled.pairs["score"].mean() > plain.pairs["score"].mean() + 0.1
    assert scaled.get_changes("light", "heavy")["factor"].item() == pytest.approx(5, rel=0.2)
    translated = scaled.apply(X[:200], "light", "heavy")
    np.testing.assert_allclose(scaled.apply(translated, "heavy", "light"), X[:200], atol=1e-9)
    assert np.array_equal(
        scaled.score(X, groups).set_index("source")["coverage"][scaled.groups],
        scaled.pairs["coverage"],
    )
    assert "scale its spread" in scaled.sentence("light", "heavy")


def test_squared_distance_takes_square_root_of_epsilon():
    projection = fit_projection("pca", IRIS.X)
    squared, plain = (
        explain_groups(IRIS.X, projection, IRIS.y, 1, 0.04, distance="squared"),
        explain_groups(IRIS.X, projection, IRIS.y, 1, 0.2),
    )
    assert squared.correctness.equals(plain.correctness)
    assert not squared.correctness.equals(
        explain_groups(IRIS.X, projection, IRIS.y, 1, 0.04).correctness
    )


def test_planted_features_are_found_in_wide_table_with_large_groups():
    X, groups = (
        np.random.default_rng(0).normal(size=(1500, 300)).astype(np.float32),
        np.arange(1500) % 2,
    )
    X[groups == 1, 77] += 9
    X[groups == 1, 201] -= 9
    explanation = explain_groups(X, PCA(2, random_state=0).fit(X), groups, k=2)
    np.testing.assert_allclose(explanation.between(0, 1)[["x77", "x201"]], [9, -9], rtol=0.1)
    assert (
        explanation.similarity(explain_groups(X, PCA(2, random_state=0).fit(X), groups, k=30)).min(
            axis=None
        )
        == 1
    )


def test_column_transformer_works_without_mutating_input_or_global_seed():
    X, groups = make_shifted_table()
    X["constant"] = 3.0
    pipeline = make_pipeline(
        ColumnTransformer([("kept", StandardScaler(), ["mass", "age", "dose"])]), PCA(2)
    ).fit(X)
    copy, state = X.copy(), np.random.get_state()[1].copy()  # noqa: NPY002
    with warnings.catch_warnings(action="error"):
        explanation = explain_groups(X[X.columns[::-1]], pipeline, groups)
    assert (
        explanation.between("light", "heavy").idxmax() == "mass"
        and explanation.between("light", "heavy")["constant"] == 0
    )
    assert X.equals(copy) and np.array_equal(state, np.random.get_state()[1])  # noqa: NPY002


def test_plot_shows_literal_names_and_amounts_in_data_units():
    X, groups = make_shifted_table(shift=8000)
    X = X.rename(columns={"mass": r"$\frac$"})
    figure = explain_groups(X, PCA(2).fit(X), groups, k=1).plot("heavy", "light")
    figure.canvas.draw()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [r"$\frac$"]
    assert [text.get_text() for text in figure.axes[0].texts] == ["-8,000 (real -8,000)"]


def test_plot_creates_open_figure_or_uses_given_axes():
    explanation = explain_groups(IRIS.X, PCA(2).fit(IRIS.X), IRIS.y)
    assert explanation.plot("setosa", "virginica").number in plt.get_fignums()
    figure, (left, right) = plt.subplots(1, 2)
    assert explanation.plot("setosa", "virginica", ax=right) is figure
    assert right.patches and not left.patches
    plt.close("all")


def test_identical_groups_get_zero_translation():
    X = np.tile(make_blobs(0)[0], (2, 1))
    explanation = explain_groups(X, fit_projection("pca", X), np.arange(len(X)) >= len(X) // 2)
    assert not explanation.deltas.any() and "not explained" in explanation.sentence(False, True)
    assert (
        list(explanation.table()["explanation"]) == ["not explained: the groups overlap"] * 2
        and explanation.plot(False, True).axes
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k must"),
        ({"epsilon": -1}, "-1"),
        ({"frozen": ["mas"]}, "'mass'"),
        ({"frozen": [0]}, "Unknown frozen"),
        ({"frozen": COLUMNS}, "frozen or constant"),
        ({"bounds": "date"}, "'date'"),
        ({"bounds": {"age": (3, 1)}}, "'age'"),
        ({"bounds": {"age": (0, 1)}, "solver": "published"}, "does not support bounds"),
        ({"solver": "publish"}, "'published'"),
        ({"groups": [0, 1]}, "240 samples"),
        ({"groups": np.arange(240)}, "got 240"),
        ({"groups": [0] * 200 + [-1] * 40}, "got 1"),
        ({"projection": "pca"}, "fit_projection"),
        ({"projection": lambda X: X}, r"\(240, 5\)"),
        (
            {"projection": lambda X: np.zeros((len(X), 2))},
            "same place|identical|same point|distinct",
        ),
    ],
)
def test_invalid_argument_raises_input_error(change, message):
    X, groups = make_shifted_table()
    with pytest.raises(InputError, match=message):
        explain_groups(**{"X": X, "projection": PCA(2).fit(X), "groups": groups} | change)


@pytest.mark.parametrize("column", ["proline", "hue"])
def test_default_projection_selects_features_independently_of_units(column):
    def select_features(X, **options):
        projection = fit_projection("pca", X, **options)
        return explain_groups(X, projection, WINE.y, k=1).changes["feature"].tolist()

    rescaled = WINE.X.assign(**{column: WINE.X[column] * {"proline": 1e-4, "hue": 1e5}[column]})
    assert select_features(rescaled) == select_features(WINE.X)
    assert select_features(rescaled, scale=False) != select_features(WINE.X, scale=False)
