"""Explanations agree with the data and are stable and sparse, or the pair is not explained."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter
from matplotlib import pyplot as plt
from sklearn.decomposition import PCA

import planewise as pw


def make_shifted_groups(n_shifted, shift, n_features=40, n_rows=150, seed=0):
    """Sample two Gaussian groups that differ by `shift` in the first `n_shifted` features."""
    X = np.random.default_rng(seed).normal(size=(2 * n_rows, n_features))
    X[n_rows:, :n_shifted] += shift
    return X, np.repeat([0, 1], n_rows)


def explain_pca(X, groups, k, **options):
    return pw.explain_groups(X, PCA(2, random_state=0).fit(X), groups, k, **options)


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from(["auto", "transitive"]))
def test_amounts_follow_mean_difference_and_reduce_centroid_distance(seed, k, solver):
    rng = np.random.default_rng(seed)
    groups, weights = np.arange(90) % 3, rng.normal(size=(6, 2))
    X = rng.normal(size=(90, 6)) + rng.normal(0, 2, (3, 6))[groups]
    explanation = pw.explain_groups(X, lambda X: np.tanh(X / 4) @ weights, groups, k, solver=solver)
    means = pd.DataFrame(X).groupby(groups).mean().add_prefix("x")
    for row in explanation.changes.itertuples():
        difference = means.loc[row.target, row.feature] - means.loc[row.source, row.feature]
        assert row.difference == pytest.approx(difference) and row.amount * difference > 0
    assert (explanation.pairs.query("explained")["gap closed"] >= 0).all()
    assert all(len(explanation.sentence(0, b).split()) < 50 for b in (1, 2))


def test_amount_opposes_mean_difference_only_without_bounds():
    X, groups = make_shifted_groups(1, 6, n_features=3)
    X[groups == 1, 1] -= 1
    bounded, free = (
        pw.explain_groups(X, lambda X: X @ [[1, 0], [1, 0], [0, 1]], groups, 1, None, [0], bounds)
        for bounds in ("data", None)
    )
    assert free.between(0, 1)["x1"] > 3
    assert bounded.between(0, 1)["x1"] <= 0 and not bounded.pairs["explained"].any()
    assert (bounded.pairs["gap closed"] >= 0).all()


@pytest.mark.parametrize("n_rows", [8, 40])
def test_groups_from_one_distribution_are_not_explained(n_rows):
    X = make_shifted_groups(0, 0, n_features=100, n_rows=4 * n_rows)[0]
    explanation = explain_pca(X, np.arange(len(X)) % 8, "auto")
    assert not explanation.pairs["explained"].any() and not explanation.changes["explained"].any()
    assert "not explained, because the groups overlap" in explanation.sentence(0, 1)
    assert explanation.table()["explanation"].str.startswith("not explained").all()
    assert "insufficient: the groups overlap" in explanation.plot(0, 1).axes[0].get_xlabel()
    plt.close("all")


def test_auto_k_explains_pair_that_small_k_does_not():
    X, groups = make_shifted_groups(30, 3, n_features=60)
    sparse, automatic = explain_pca(X, groups, 3), explain_pca(X, groups, "auto")
    assert set(sparse.pairs["reason"]) == {"more features are needed"}
    assert "raise" not in sparse.sentence(0, 1) and not sparse.changes["substitutes"].any()
    assert automatic.pairs["explained"].all() and automatic.pairs["held out"].min() > 0.8
    assert set(automatic.pairs["features"]) <= {15, 20, 30}
    assert np.flatnonzero(automatic.between(0, 1)).max() < 30
    assert "more. Score" in automatic.sentence(0, 1) and len(automatic.sentence(0, 1).split()) < 50
    scores = automatic.curve.query("source == 0")["score"]
    assert (
        scores.iloc[-1] == pytest.approx(automatic.pairs["score"].mean()) and scores.iloc[0] < 0.1
    )
    assert explain_pca(*make_shifted_groups(1, 8), "auto").pairs["features"].max() == 1


def test_group_of_three_samples_is_not_explained():
    X, groups = make_shifted_groups(1, 8)
    assert set(explain_pca(X[:153], groups[:153], 1).pairs["reason"]) == {
        "a group has too few rows"
    }


def test_held_out_score_detects_overfitting():
    """Small groups from one distribution: the search overfits, and held-out samples show it."""
    X = make_shifted_groups(0, 0, n_rows=60)[0]
    means = explain_pca(X, np.arange(120) % 8, 3, epsilon=0.4).pairs.mean(numeric_only=True)
    assert means["score"] > means["no translation"] + 0.05 > means["held out"]


def test_stability_is_low_among_exchangeable_features():
    assert explain_pca(*make_shifted_groups(1, 8), 1).changes["stability"].min() == 1
    assert explain_pca(*make_shifted_groups(20, 3), 1).changes["stability"].max() <= 0.6


def test_custom_solver_is_assessed_in_sample():
    X, groups = make_shifted_groups(1, 8)
    good = explain_pca(X, groups, 1, solver=lambda problem, k: problem.mean_difference(k))
    bad = explain_pca(X, groups, 1, solver=lambda problem, k: -problem.mean_difference(k))
    assert good.pairs["explained"].all() and not bad.pairs["explained"].any()
    assert good.pairs["held out"].isna().all() and good.changes["stability"].isna().all()
    with pytest.raises(pw.InputError, match="k='auto' requires"):
        explain_pca(X, groups, "auto", solver="published")


def test_selected_genes_are_stable_across_subsamples():
    data = pw.load_dataset("pbmc")
    projection, chosen = pw.fit_projection("pca", data.X), []
    for seed in range(2):
        rows = np.random.default_rng(seed).permutation(700)[:560]
        problem = pw.TranslationProblem(data.X.iloc[rows], projection, data.y.iloc[rows])
        chosen.append(pw.solve_translations(problem, [5])[5] != 0)
    first, second = chosen
    assert (first & second).sum() >= 0.72 * first.sum()
    assert (first & np.roll(second, 1, axis=0)).sum() < 0.72 * first.sum()  # Control: another pair.


def test_plot_curve_requires_auto_k_and_plot_groups_requires_transitive_solver():
    wine = pw.load_dataset("wine")
    X = wine.X / wine.X.std()
    pairwise, transitive = (
        explain_pca(X, wine.y, "auto"),
        explain_pca(X, wine.y, 4, solver="transitive"),
    )
    assert sum(line.get_marker() == "o" for line in pairwise.plot_curve().axes[0].lines) == 3
    assert transitive.plot_groups().axes[0].images[0].get_array().shape == (4, 3)
    with pytest.raises(pw.InputError, match="transitive"):
        pairwise.plot_groups()
    with pytest.raises(pw.InputError, match="auto"):
        transitive.plot_curve()
    plt.close("all")


@pytest.mark.parametrize(("backend", "stays_open"), [("inline", False), ("agg", True)])
def test_figure_is_closed_after_inline_display(backend, stays_open, monkeypatch):
    figure = explain_pca(*make_shifted_groups(1, 8, n_features=3), 1).plot(0, 1)
    monkeypatch.setattr(plt, "get_backend", lambda: backend)
    assert plt.fignum_exists(figure.number)
    DisplayFormatter().format(figure)
    assert plt.fignum_exists(figure.number) == stays_open
    plt.close("all")


def test_search_swaps_one_feature_if_first_family_diverges():
    """The embedding opposes the two largest differences, and every candidate scores 0."""
    X, groups = make_shifted_groups(2, 8, n_features=6)
    X[groups == 1, 2:] += 1
    points = X @ np.c_[[-0.2, -0.2, 4, 4, 4, 4], [0, 0, 1, -1, 1, -1]]
    single, explanation = (pw.explain_groups(X, points, groups, k, epsilon=1e-3) for k in (1, 2))
    assert (explanation.pairs["gap closed"] > 0).all() and explanation.between(0, 1)[
        ["x0", "x1"]
    ].any()
    assert not single.between(0, 1)[["x0", "x1"]].any()
