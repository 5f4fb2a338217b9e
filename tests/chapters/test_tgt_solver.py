import numpy as np
import pandas as pd
import pytest

import planewise as pw
from definitions import load_definitions


@pytest.fixture(scope="module")
def chapter():
    return load_definitions("solver")


def make_two_groups(width):
    """Sample two Gaussian groups, the second `width` times as wide as the first."""
    points = np.random.default_rng(0).normal(size=(100, 2))
    X = np.vstack([points, width * points + 30])
    groups = np.repeat([0, 1], 100)
    return pw.TranslationProblem(X, pw.fit_projection("pca", X), groups, 1.5, bounds=None)


@pytest.fixture(scope="module")
def seeds(chapter):
    return chapter.make_problem(pw.load_dataset("seeds"), "pca", seed=0, vae_steps=1)


def get_scores(rows):
    return np.array([row["score"] for row in rows])


def test_default_solver_beats_mean_difference_with_one_feature(chapter, seeds):
    limits = {4: chapter.LIMITS[4]}
    [default], [plain] = (
        get_scores(chapter.score_held_out(seeds, chapter.SOLVERS[name], limits, [1]))
        for name in ("default solver", "mean difference")
    )
    assert plain + 0.05 < default


def test_solver_receives_only_training_half(chapter, seeds):
    masks = []

    def record_samples(problem, k):
        masks.append(problem.is_grouped)
        return problem.no_translation()

    scores = get_scores(chapter.score_held_out(seeds, record_samples))
    is_training = chapter.sample_training_mask(seeds)
    assert np.array_equal(masks[0], is_training) and 0.45 < is_training.mean() < 0.55
    assert scores.max() < 0.3  # The diagonal alone would give 0.33.


@pytest.mark.parametrize(
    "name", ["scaled mean difference", "Plumb et al.", "Plumb et al., standardised"]
)
def test_baseline_uses_its_limit_and_does_not_exceed_it(chapter, seeds, name):
    rows = pd.DataFrame(chapter.score_held_out(seeds, chapter.SOLVERS[name], ks=[1]))
    assert (rows["largest amount"] <= rows["setting"] + 1e-9).all()
    assert rows["largest amount"][0] == pytest.approx(1)
    assert rows["score"].iloc[-1] > rows["score"][0] + 0.1


def test_optimizer_settings_explain_failure_under_lle(chapter):
    problem = chapter.make_problem(pw.load_dataset("iris"), "lle", seed=0, vae_steps=1)
    before, after = (
        chapter.score_intervention(problem, chapter.INTERVENTIONS[name])["score"]
        for name in ("replication's solver", "both, and 5 steps a pair")
    )
    assert after > before + 0.2


def test_matrices_recover_score_lost_to_unequal_widths(chapter):
    equal, unequal = make_two_groups(1), make_two_groups(4)
    pairs = pd.DataFrame(
        chapter.measure_width_ratios(equal) + chapter.measure_width_ratios(unequal)
    )
    assert pairs["ratio"].tolist() == pytest.approx([1, 4])
    assert chapter.compute_width_penalty(pairs) > 0.2
    assert chapter.compute_width_penalty(pairs.assign(score=1.0)) == 0
    same, wider = (
        chapter.score_matrices(problem).set_index(["size", "solver"])["score"]["all features"]
        for problem in (equal, unequal)
    )
    assert wider[["diagonal", "full matrix"]].min() > wider["translation"] + 0.1
    assert np.ptp(same) < 0.02


def test_full_matrix_matches_covariances_and_diagonal_does_not(chapter):
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(2, 4000, 2)) @ [[[1, 1], [0, 1]], [[2, -1], [0, 1]]]
    full, diagonal = (
        np.cov(source @ chapter.fit_matrix(source, target, kind), rowvar=False)
        for kind in ("full matrix", "diagonal")
    )
    assert full == pytest.approx(np.cov(target.T), abs=0.05)
    assert diagonal[0, 1] > 0 > full[0, 1]


def test_similarity_requires_shared_features(chapter):
    deltas = np.array([[0, 1], [-1, 0]])[..., None] * [1.0, 0]
    assert chapter.compute_mean_similarity(deltas, 2 * deltas) == 1
    assert chapter.compute_mean_similarity(deltas, deltas[..., ::-1]) == 0
