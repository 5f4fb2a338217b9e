from dataclasses import replace

import numpy as np
import pytest
from sklearn.preprocessing import minmax_scale

from oracles import tgt as oracle
from planewise import (
    InputError,
    TranslationProblem,
    explain_groups,
    find_groups,
    fit_projection,
    load_dataset,
    solve_translations,
)
from planewise.tgt.published import DescentResult, Published, sample_pairs

DATA = load_dataset("seeds")
X = minmax_scale(DATA.X.to_numpy())


@pytest.mark.parametrize(
    ("name", "penalty", "steps"),
    [
        ("pca", "euclidean", 3000),
        ("pca", "l1", 100),
        ("kpca", "euclidean", 20),
        ("isomap", "l1", 20),
        ("lle", "euclidean", 20),
    ],
)
def test_batched_descent_equals_oracle(name, penalty, steps):
    projection, model = fit_projection(name, X), oracle.make_reference_model(name).fit(X)
    problem = TranslationProblem(X, projection, DATA.y, 1.0)
    settings = Published(
        (0.0, 0.5), trials=1, penalty=penalty, n_iter_no_change=25, max_steps=steps
    )
    fits = settings.descend(problem, random_state=1)
    for fit, weight in enumerate(settings.lambdas):
        rng = np.random.default_rng(1)
        offsets, step_count = oracle.run_replication_descent(
            model.transform,
            problem.means,
            problem.centres,
            weight,
            lambda rng=rng, fit=fit: [groups[fit] for groups in sample_pairs(rng, 2, 3)],
            1 if penalty == "l1" else 2,
            25,
            steps,
        )
        assert fits.steps[fit] == step_count
        # Finite differences smooth the penalty at zero, by far less than one step of 2.5e-4.
        np.testing.assert_allclose(fits.last[fit], offsets, rtol=1e-3, atol=1e-6)


def test_original_settings_equal_plumb_oracle():
    problem = TranslationProblem(X, fit_projection("pca", X), DATA.y, 1.0)
    settings, rng = replace(Published.original([1.5], 1), max_steps=200), np.random.default_rng(1)
    arguments = problem.projector.weights, problem.means - X.mean(axis=0), problem.centres, 1.5
    expected = oracle.run_plumb_descent(*arguments, lambda: np.ravel(sample_pairs(rng, 1, 3)), 200)
    np.testing.assert_allclose(settings.descend(problem, 1).last[0], expected, atol=1e-9)
    replication = replace(settings, penalty="l1").descend(problem, 1)
    assert not np.allclose(replication.last[0], expected, atol=0.01)


def test_pairs_are_sampled_uniformly():
    counts = np.zeros((4, 4))
    np.add.at(counts, sample_pairs(np.random.default_rng(0), 12_000, 4), 1)
    np.testing.assert_allclose(counts, 1000 * (1 - np.eye(4)), rtol=0.1)


def test_published_solver_is_seeded_and_respects_frozen_features():
    settings, projection = Published((0.0,), trials=2, max_steps=3000), fit_projection("pca", X)
    first, repeated, other = (
        explain_groups(X, projection, DATA.y, 6, frozen=["x0"], solver=settings, random_state=seed)
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first.deltas, repeated.deltas) and not np.array_equal(
        first.deltas, other.deltas
    )
    assert not first.deltas[..., 0].any()
    assert first.pairs["score"].mean() > first.pairs["no translation"].mean() + 0.2
    assert set(first.pairs["stopped"]) == {"step limit"}


@pytest.mark.parametrize(
    "settings", [{"penalty": "l2"}, {"trials": 0}, {"lambdas": ()}, {"lambdas": (-1,)}]
)
def test_invalid_settings_raise_input_error(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Published(**settings)


def test_solver_selects_fit_with_highest_correctness_for_each_k():
    problem = TranslationProblem(X, fit_projection("pca", X), DATA.y)
    settings = Published((2.0, 0.0, 0.5), trials=1, max_steps=3000)
    fits = settings.descend(problem)
    for k, deltas in solve_translations(problem, [2, 7], settings).items():
        correctness = problem.scores(fits.get_deltas(k))[0].mean(axis=(1, 2))
        assert problem.scores(deltas)[0].mean() == correctness.max() > correctness.min()
        assert np.array_equal(deltas, fits.select_deltas(problem, k))


@pytest.mark.parametrize(("group_count", "epsilon"), [(2, 0.05), (3, 5.0), (5, 0.05), (7, 0.15)])
@pytest.mark.parametrize("max_shift", [None, 1])
def test_branch_and_bound_selects_same_fit_as_exhaustive_scoring(group_count, epsilon, max_shift):
    projection, rng = fit_projection("pca", X), np.random.default_rng(group_count)
    groups = find_groups(projection.embedding, group_count)
    problem = TranslationProblem(X, projection, groups, epsilon, max_shift=max_shift)
    offsets = problem.means + rng.normal(0, 0.1, (12, *problem.means.shape))
    offsets = np.concatenate([offsets, offsets])  # Of tied fits, the first is selected.
    fits = DescentResult(offsets, offsets, np.ones(len(offsets), int))
    for k in (1, 4, 7):
        correctness, _ = problem.scores(problem.clip_amounts(fits.get_deltas(k)))
        assert fits.find_best_fit(problem, k) == correctness.mean(axis=(1, 2)).argmax()
