"""The default solver's limits, its least squares, and its choice among features."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

import planewise as pw
from planewise.tgt.search import _solve_bounded

WINE = pw.load_dataset("wine")
PCA = pw.fit_projection("pca", WINE.X)
STD = WINE.X.std(ddof=0).to_numpy()


@settings(max_examples=30)
@given(st.integers(0, 9999), st.integers(1, 8))
def test_bounded_least_squares_matches_scipy(seed, size):
    rng = np.random.default_rng(seed)
    effects, target, upper = rng.normal(size=(size, 2)), rng.normal(0, 3, 2), 0.1 + rng.random(size)
    limits = np.array([np.zeros(size), upper / 2, upper])
    [amounts], [residual] = _solve_bounded(np.ones((1, size), bool), target, effects, limits)
    expected = lsq_linear(effects.T, target, (0, upper), method="bvls")
    assert (amounts >= 0).all() and (amounts <= upper).all()
    assert residual == pytest.approx(np.linalg.norm(expected.fun), abs=0.01)


@pytest.mark.parametrize("solver", ["auto", "transitive", pw.Published.original([0.0], 1)])
def test_max_shift_limits_amounts_of_every_solver(solver):
    X = WINE.X / STD
    options = {"projection": pw.fit_projection("pca", X), "groups": WINE.y, "solver": solver}
    limited, default = (pw.explain_groups(X, max_shift=shift, **options) for shift in (0.5, None))
    assert np.abs(limited.deltas).max() == pytest.approx(0.5)
    assert np.abs(default.deltas).max() > 1
    assert (limited.pairs["mean difference"] < default.pairs["mean difference"]).any()


def test_max_shift_replaces_observed_range_but_not_sign_or_explicit_bounds():
    problem = pw.TranslationProblem(WINE.X, PCA, WINE.y, bounds={"hue": (0, 2)}, max_shift=9)
    lower, upper = problem.room(0, 1)
    is_hue, difference = WINE.X.columns == "hue", problem.means[1] - problem.means[0]
    assert (lower + upper)[~is_hue] == pytest.approx((9 * STD * np.sign(difference))[~is_hue])
    assert (upper - lower)[is_hue] < 2
    assert (np.subtract(*problem.replace(max_shift=None).room(0, 1)) > -9 * STD).all()


def test_max_shift_keeps_indicator_proportions_within_range():
    table = WINE.X.assign(cellar=np.where(WINE.y == "class_0", "east", "west"))
    problem = pw.TranslationProblem(table, PCA.embedding, WINE.y, max_shift=9)
    assert np.abs(problem.room(0, 1))[:, -1].max() == pytest.approx(1)


@pytest.mark.parametrize("max_shift", [0, -1, "3", np.nan])
def test_invalid_max_shift_raises_input_error(max_shift):
    with pytest.raises(pw.InputError, match="max_shift"):
        pw.explain_groups(WINE.X, PCA, WINE.y, max_shift=max_shift)


def test_custom_solver_must_respect_max_shift():
    def double_difference(problem, k):
        return 2 * problem.mean_difference(k)

    with pytest.raises(pw.InputError, match="max_shift"):
        pw.explain_groups(WINE.X, PCA, WINE.y, max_shift=1, solver=double_difference)


def test_default_bounds_keep_translated_means_in_range_and_beat_data_bounds():
    default, strict, wide = (
        pw.explain_groups(WINE.X, PCA, WINE.y, **options)
        for options in ({}, {"bounds": "data"}, {"max_shift": 8})
    )

    def is_in_range(explanation):
        pairs = permutations(explanation.groups, 2)
        means = np.array([explanation.means.loc[a] + explanation.between(a, b) for a, b in pairs])
        return ((means >= WINE.X.min().to_numpy()) & (means <= WINE.X.max().to_numpy())).all()

    assert is_in_range(default) and not is_in_range(wide)
    assert default.pairs["score"].mean() > strict.pairs["score"].mean() + 0.05


def test_beam_search_finds_features_outside_largest_differences():
    """x0 and x1 differ most but move one axis. Only x2 moves the other."""
    X, groups = np.random.default_rng(0).normal(size=(200, 8)), np.arange(200) % 2
    X[groups == 1, :3] += [6, 6, 2]
    problem = pw.TranslationProblem(
        X, lambda X: np.c_[X[:, 0] + X[:, 1], 2 * X[:, 2]], groups, max_shift=5
    )
    deltas = pw.solve_translations(problem, [2])[2]
    assert deltas[0, 1, 2] > 0
    assert problem.scores(deltas).mean() > problem.scores(problem.mean_difference(2)).mean() + 0.1


@pytest.mark.parametrize("cause", [0, 1])
@pytest.mark.parametrize("noise", [0.05, 0.3])
def test_feature_that_moves_embedding_is_preferred_to_its_copy(cause, noise):
    rng, groups = np.random.default_rng(0), np.arange(200) % 2
    X = rng.normal(0, 0.2, (200, 3))
    X[:, cause] += groups
    X[:, 1 - cause] = X[:, cause] + rng.normal(0, noise, 200)
    weights = np.roll([1, 0.1], cause)
    problem = pw.TranslationProblem(
        X, lambda X: np.tanh(np.c_[X[:, :2] @ weights, X[:, 2]] / 2), groups
    )
    ours, baseline = pw.solve_translations(problem, [3])[3], problem.mean_difference()
    assert ours[0, 1, cause] / ours[0, 1, :2].sum() >= 0.85
    assert baseline[0, 1, cause] / baseline[0, 1, :2].sum() < 0.6


def test_amounts_are_not_shrunk_when_every_candidate_scores_zero():
    X, groups = np.random.default_rng(0).normal(size=(200, 30)), np.arange(200) % 2
    X += 5 * groups[:, None]
    changes = pw.explain_groups(X, pw.fit_projection("pca", X), groups).get_changes(0, 1)
    assert len(changes) == 3 and (changes["amount"] >= changes["difference"]).all()


def test_default_bounds_exclude_feature_without_real_difference():
    X, groups = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) % 2
    X[groups == 1, :2] = X[groups == 0, :2] + [3, 0.001]
    problem = pw.TranslationProblem(X, lambda X: X @ [[1, 0], [5, 0], [0, 1]], groups)
    assert problem.room(0, 1)[1][1] == pytest.approx(0.004)
    assert problem.replace(bounds="data").room(0, 1)[1][1] > 0.1
