import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import KernelPCA

import planewise as pw
from definitions import load_definitions
from planewise.datasets import load_published_table

SETTINGS = {"seed": 0, "vae_steps": 20}


@pytest.fixture(scope="module")
def chapter():
    return load_definitions("replication", lambdas=[0.0, 0.5], trials=1)


def load_problem(chapter, name, method, **settings):
    return chapter.make_problem(pw.load_dataset(name), method, **SETTINGS | settings)


def test_table_3_is_reproduced_under_pca_but_not_by_no_translation(chapter):
    published = load_published_table("tgt-table3").query(
        "method == 'pca' and metric == 'correctness'"
    )
    published = published.set_index("dataset")["published"]
    for name in ("iris", "seeds"):
        problem = load_problem(chapter, name, "pca")
        scores = pd.DataFrame(chapter.run_replication(problem))
        assert scores["correctness"].iloc[-1] == pytest.approx(published[name], abs=0.05)
        assert problem.scores(problem.no_translation())[0].mean() < published[name] - 0.3
        assert chapter.compute_max_asymmetry(scores) < 1e-9
    assert chapter.compute_max_asymmetry(scores.assign(coverage=scores["coverage"] / 2)) > 0.1


@pytest.mark.parametrize(
    ("kernel", "sklearn_name"),
    [("sigmoid", "sigmoid"), ("polynomial", "poly"), ("rbf", "rbf"), ("cosine", "cosine")],
)
def test_kernel_projector_matches_sklearn_and_finite_differences(chapter, kernel, sklearn_name):
    X, queries = np.random.default_rng(0).random((2, 30, 5))
    projector, step = chapter.KernelProjector(kernel, X), np.full(5, 1e-7)
    expected = KernelPCA(2, kernel=sklearn_name, eigen_solver="dense").fit(X).transform(queries)
    embedding, jacobian = projector.linearize(queries, step)
    np.testing.assert_allclose(embedding, expected, atol=1e-8)
    _, differences = pw.Projector.linearize(projector, queries, step)
    np.testing.assert_allclose(jacobian, differences, atol=1e-5)


def test_indexing_error_repeats_each_method_once_per_k(chapter):
    curves = pd.DataFrame({"method": np.repeat([*"zyx"], 2), "k": [1, 3] * 3})
    printed = chapter.apply_indexing_error(curves.assign(published=[0, 2, 4, 6, 8, 10]))
    assert printed.to_dict() == {"z": 1, "y": 1, "x": 5}


def test_kernel_pca_has_components_only_on_scaled_data(chapter):
    assert list(chapter.make_problems(["wine"], ["kpca"], scaling="minmax", **SETTINGS))
    with pytest.raises(pw.InputError, match="None of these projections"):
        chapter.make_problems(["wine"], ["kpca"], **SETTINGS)


@pytest.mark.parametrize(
    ("n_features", "ks"),
    [(2, [1, 2]), (4, [1, 2, 3, 4]), (8, [1, 3, 5, 7, 8]), (99, [1, 3, 5, 7, 9, 11, 13, 99])],
)
def test_k_values_end_with_feature_count(chapter, n_features, ks):
    X = np.random.default_rng(0).normal(size=(20, n_features))
    problem = pw.TranslationProblem(X, pw.fit_projection("pca", X), np.arange(20) % 2)
    assert chapter.list_k_values(problem) == ks


def test_float32_gradient_is_accurate_only_with_large_step(chapter):
    problem = load_problem(chapter, "iris", "vae")
    single, X = chapter.with_single_precision(problem).projector, problem.means
    _, exact = problem.projector.linearize(X, np.ones(4))

    def compute_error(step):
        _, jacobian = single.linearize(X, np.full(4, step))
        return np.linalg.norm(jacobian - exact) / np.linalg.norm(exact)

    assert compute_error(1e-3) < 0.05
    assert compute_error(1.5e-8) > 0.5


def test_legacy_isomap_reproduces_table_1_on_iris(chapter):
    published = load_published_table("tgt-table1").set_index(chapter.CONFIGURATION)["published"][
        "iris", "isomap"
    ]
    legacy = load_problem(chapter, "iris", "isomap")
    current = pw.fit_projection("isomap", legacy.X)
    current = legacy.replace(
        projection=current.projector_.rescaled((10 / current.embedding.var()) ** 0.5)
    )
    current = current.replace(groups=pw.find_groups(current.embedding, 3))
    assert legacy.within_group_scores.mean() == pytest.approx(published, abs=0.05)
    assert current.within_group_scores.mean() != pytest.approx(published, abs=0.05)


def test_mismatches_ignore_similarity_and_values_within_tolerance(chapter):
    rows = load_published_table("tgt-table3").query("dataset == 'iris'")
    errors = 0.04 + 0.02 * ((rows["method"] == "lle") | (rows["metric"] == "similarity"))
    rows = rows.assign(source="tgt-table3", value=rows["published"] - errors)
    assert list(chapter.find_mismatches([rows.drop(columns="published")])) == [("iris", "lle")]


def test_saved_lle_translations_reproduce_published_score(chapter):
    problem, saved = chapter.load_lle_problem(pw.load_dataset("glass"))
    published = load_published_table("tgt-table3").query("dataset == 'glass' and method == 'lle'")[
        "published"
    ]
    scores = problem.scores(chapter.compute_sparse_deltas(saved[9], 9)).mean(axis=(1, 2))
    np.testing.assert_allclose(scores, published[:2], atol=0.02)
    assert problem.scores(problem.no_translation())[0].mean() < published.iloc[0] - 0.05


def test_permutation_search_recovers_group_order(chapter):
    problem = load_problem(chapter, "seeds", "pca")
    for order in ([0, 1, 2], [2, 0, 1]):
        offsets = problem.means[order]
        assert np.array_equal(
            offsets[chapter.find_best_permutation(problem, offsets, 7)], problem.means
        )


def test_plumb_problem_has_published_samples_and_groups(chapter):
    problem = chapter.make_plumb_problem(pw.load_dataset("iris"), 0, 20)
    assert (len(problem.X), [len(rows) for rows in problem.rows]) == (149, [43, 56, 48])
    curves = pd.DataFrame({"method": ["tgt", "mean difference"] * 2, "coverage": 0.5})
    summary = chapter.summarize_curves(curves.assign(correctness=[0.6, 0.2, 0.8, 0.8]))
    np.testing.assert_allclose(summary, [0.7, 0.5, 0.6, 0.2])


def test_procrustes_similarity_ignores_rotation_and_scale(chapter):
    first, other = np.random.default_rng(0).normal(size=(2, 200, 2))
    assert chapter.compute_procrustes_similarity(first, 3 * first[:, ::-1] + 1) == pytest.approx(1)
    assert chapter.compute_procrustes_similarity(first, other) < 0.05


@pytest.mark.parametrize(("manifold", "lead"), [(0.5, 0.4), (0.9, 0)])
def test_statements_use_largest_k_and_skip_missing_configurations(chapter, manifold, lead):
    scores = pd.DataFrame({"dataset": "wine", "method": ["pca", "pca", "lle"]})
    scores["correctness"] = scores["coverage"] = [0.2, 0.9, manifold]
    values = chapter.measure_statements({}, scores).groupby("metric")["value"].max()
    assert values["shortfall from linear maps"] == pytest.approx(lead)
    assert values["range over k"] == pytest.approx(0.7)
    assert "likeness to lle" not in values
