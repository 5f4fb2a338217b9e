import numpy as np
import pytest

import planewise as pw
from definitions import load_definitions


@pytest.fixture(scope="module")
def chapter():
    return load_definitions("translations", lambdas=[0.0], trials=1)


def test_worked_example_reports_amounts_in_data_units(chapter):
    explanation, original_score = chapter.explain_species(pw.load_dataset("iris"))
    assert original_score > explanation.pairs["no translation"].mean() + 0.5
    assert explanation.changes["amount"].abs().max() > 2  # Exceeds the scaled range of 1.


@pytest.mark.parametrize(("used_feature", "fraction"), [(0, 1), (3, 0)])
def test_weight_goes_to_feature_that_projection_uses(chapter, used_feature, fraction):
    rng = np.random.default_rng(0)
    is_on = rng.random((200, 2)) < 0.5
    X = is_on[:, [0, 1, 1, 0]] + rng.normal(0, 0.05, (200, 4))
    problem = pw.TranslationProblem(X, lambda X: 5 * X[:, [used_feature, 1]], is_on @ [1, 2], 0.5)
    fractions = {
        row["solver"]: row["share of x0"] for row in chapter.compare_feature_weights(problem)
    }
    assert fractions["their solver"] == pytest.approx(fraction, abs=0.1)
    assert fractions["mean difference"] == pytest.approx(0.5, abs=0.1)


def test_added_group_differs_only_by_planted_shift(chapter):
    problem = chapter.make_plumb_problem(pw.load_dataset("iris"), 0, 5)
    deltas = chapter.add_shifted_group(problem, 0, {1: -0.4}, seed=0).mean_difference()
    np.testing.assert_allclose(deltas[0, -1], [0, -0.4, 0, 0], atol=0.03)
    assert not np.allclose(deltas[1, -1], [0, -0.4, 0, 0], atol=0.03)
