import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import planewise as pw
from oracles import tgt as oracle

IRIS = pw.load_dataset("iris")
PCA = pw.fit_projection("pca", IRIS.X)
PROBLEM = pw.TranslationProblem(IRIS.X, PCA, IRIS.y)


def solve_by_mean_difference(problem, k):
    return problem.mean_difference(k)


@given(st.integers(0, 999))
def test_scores_equal_oracle_and_decompose_over_samples(seed):
    rng = np.random.default_rng(seed)
    deltas = PROBLEM.mean_difference() * rng.uniform(0.5, 1.5, (3, 3, 4))
    get_index = PROBLEM.groups.index
    expected = oracle.compute_scores(
        PCA.transform,
        IRIS.X,
        IRIS.y,
        lambda a, b: deltas[get_index(a), get_index(b)],
        PROBLEM.epsilon,
    )
    np.testing.assert_allclose(PROBLEM.scores(deltas), expected)
    mask = np.concatenate([rng.permutation(50) < 10 for _ in range(3)])
    masked_scores, other_scores = (
        PROBLEM.scores(deltas, among=mask),
        PROBLEM.scores(deltas, among=~mask),
    )
    np.testing.assert_allclose(0.2 * masked_scores + 0.8 * other_scores, expected)
    assert not np.allclose(masked_scores, other_scores)


def test_gap_closed_equals_fraction_of_mean_difference_under_linear_projection():
    is_off_diagonal = ~np.eye(3, dtype=bool)
    for fraction in (0, 0.5, 1, -1):
        closed = PROBLEM.gap_closed(fraction * PROBLEM.mean_difference())
        np.testing.assert_allclose(closed[is_off_diagonal], fraction, atol=1e-9)


def test_groups_are_in_sorted_or_mapping_order():
    assert pw.TranslationProblem(IRIS.X, PCA, IRIS.y.to_numpy()[::-1]).groups == PROBLEM.groups
    reordered = PROBLEM.replace(groups={"z": range(100, 150), "a": range(50)})
    assert reordered.groups == ["z", "a"] and reordered.epsilon == PROBLEM.epsilon
    np.testing.assert_allclose(reordered.means, PROBLEM.means[[2, 0]])
    with pytest.raises(pw.InputError, match="sample indices"):
        PROBLEM.replace(groups={"z": [150], "a": [0]})


def test_replace_recomputes_embedding_unless_given():
    larger = PROBLEM.projector.rescaled(3)
    problem = PROBLEM.replace(projection=larger, epsilon=None)
    assert problem.epsilon == pytest.approx(3 * PROBLEM.epsilon)
    kept = PROBLEM.replace(projection=larger, embedding=PROBLEM.embedding)
    np.testing.assert_array_equal(kept.centres, PROBLEM.centres)


@pytest.mark.parametrize("solver", ["auto", "transitive"])
def test_solve_translations_equals_explain_groups_for_each_k(solver):
    for k, deltas in pw.solve_translations(PROBLEM, [1, 3], solver).items():
        assert np.array_equal(
            deltas, pw.explain_groups(IRIS.X, PCA, IRIS.y, k, solver=solver).deltas
        )


def test_custom_solver_is_run_and_scored():
    explanation = pw.explain_groups(IRIS.X, PCA, IRIS.y, k=4, solver=solve_by_mean_difference)
    means = IRIS.X.groupby(IRIS.y, observed=True).mean()
    expected = means.loc["setosa"] - means.loc["virginica"]
    np.testing.assert_allclose(explanation.between("virginica", "setosa"), expected)
    np.testing.assert_allclose(explanation.pairs["score"], explanation.pairs["mean difference"])


@pytest.mark.parametrize(
    ("solver", "options", "message"),
    [
        (lambda problem, k: None, {}, r"\(3, 3, 4\)"),
        (lambda problem, k: problem.mean_difference(), {}, "more than k=1"),
        (lambda problem, k: abs(problem.mean_difference(k)), {}, "negative"),
        (lambda problem, k: PROBLEM.mean_difference(k), {"frozen": IRIS.X.columns[2:]}, "frozen"),
        (solve_by_mean_difference, {"bounds": {"petal length (cm)": (1, 5)}}, "out of its bounds"),
    ],
)
def test_invalid_solver_result_raises_input_error(solver, options, message):
    with pytest.raises(pw.InputError, match=message):
        pw.explain_groups(IRIS.X, PCA, IRIS.y, k=1, solver=solver, **options)


def test_score_translations_reproduces_explanation_scores():
    explanation = pw.explain_groups(IRIS.X, PCA, IRIS.y, k=2)
    table = pw.score_translations(IRIS.X, PCA, IRIS.y, explanation.changes)
    columns = ["source", "target", "correctness", "coverage", "gap closed"]
    assert table[columns].equals(explanation.pairs[columns])

    delta = explanation.between("setosa", "virginica")[::-1]
    translations = {("setosa", "virginica"): delta, ("virginica", "setosa"): delta.to_dict()}
    right, wrong = pw.score_translations(IRIS.X, PCA, IRIS.y, translations)["correctness"]
    assert right == explanation.correctness.loc["setosa", "virginica"] and wrong == 0


@pytest.mark.parametrize(
    ("translations", "message"),
    [
        ({("setosa", "virginca"): {}}, "'virginica'"),
        ({("setosa", "setosa"): {}}, "two different"),
        ({("setosa", "virginica"): {"petal length": 1}}, r"'petal length \(cm\)'"),
        ({("setosa", "virginica"): {"petal length (cm)": "up"}}, "'up'"),
        ({"setosa": 1}, "translations must be"),
        (IRIS.X, "translations must be"),
    ],
)
def test_invalid_translations_raise_input_error(translations, message):
    with pytest.raises(pw.InputError, match=message):
        pw.score_translations(IRIS.X, PCA, IRIS.y, translations)
