import numpy as np
import pandas as pd
import pytest

import planewise as pw
from definitions import load_definitions
from planewise.tgt import compute_pairwise_differences, keep_largest_amounts

SETTINGS = {"seed": 0, "vae_steps": 20}


@pytest.fixture(scope="module")
def chapter():
    return load_definitions("audit", lambdas=[0.0])


def score_solvers(chapter, name, lambdas=(0,), **settings):
    problems = chapter.make_problems([name], ["pca"], **SETTINGS | settings)
    solvers = chapter.make_solvers(pw.Published(lambdas, trials=1))
    rows = {
        label: chapter.score_solver(problems[name, "pca"], solver)
        for label, solver in solvers.items()
    }
    return pd.DataFrame(rows).loc["correctness"]


def test_published_solver_stalls_on_raw_wine_but_not_on_scaled_wine(chapter):
    raw, scaled = score_solvers(chapter, "wine"), score_solvers(chapter, "wine", scaling="minmax")
    assert raw["published solver"] == pytest.approx(raw["no translation"], abs=0.02)
    assert min(raw["default solver"], raw["mean difference"], scaled["published solver"]) > 0.9


@pytest.mark.parametrize(
    "change", [{"epsilon": 0.2}, {"n_groups": 5}, {"scaling": "standard"}, {"lambdas": [50]}]
)
def test_each_swept_parameter_changes_the_result(chapter, change):
    assert not np.allclose(score_solvers(chapter, "iris"), score_solvers(chapter, "iris", **change))


def test_conclusions_use_best_built_in_solver(chapter):
    problems = pd.MultiIndex.from_tuples(
        [("wine", "isomap"), ("wine", "pca")], names=chapter.CONFIGURATION
    )
    table = pd.DataFrame(0.4, problems, list(chapter.make_solvers(None))).assign(yours=1.0)
    assert chapter.measure_conclusions(table)["best correctness"].tolist() == [0.4, 0.4]
    table["mean difference"] = [0.9, 0.4]
    assert chapter.measure_conclusions(table)["best correctness"].tolist() == [0.9, 0.9]


def test_only_feature_scaling_improves_correctness_on_wine(chapter):
    problem = chapter.make_problem(pw.load_dataset("wine"), "pca", **SETTINGS)
    scores = chapter.run_ablations(problem).query("size == 'largest k'").set_index("choice")
    change = scores["correctness"] - scores.loc["as in the code", "correctness"]
    assert change["same picture, features in units of their range"] > 0.4
    assert change["diagonal left out"] < -0.2
    assert abs(change["best iterate in place of the last"]) < 0.02


def test_truncation_breaks_transitivity_and_preserves_symmetry(chapter):
    deltas = compute_pairwise_differences(np.random.default_rng(0).normal(size=(4, 6)))
    assert (
        chapter.compute_intransitivity(deltas)
        < 1e-9
        < 0.3
        < chapter.compute_intransitivity(keep_largest_amounts(deltas, 1))
    )
    assert (
        chapter.compute_asymmetry(keep_largest_amounts(deltas, 1))
        == 0
        < chapter.compute_asymmetry(np.abs(deltas))
    )


def test_half_scores_average_to_full_score(chapter):
    problem = chapter.make_problem(pw.load_dataset("seeds"), "pca", **SETTINGS)
    deltas = problem.mean_difference(1)
    halves = chapter.score_halves(problem, deltas, chapter.sample_training_mask(problem))
    full_score = problem.scores(deltas).mean(axis=(1, 2))
    np.testing.assert_allclose(halves.mean(axis=0), full_score, atol=0.005)
    assert not np.allclose(*halves)
