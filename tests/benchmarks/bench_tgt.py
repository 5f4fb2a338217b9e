"""Projections and TGT: the replication's protocol, the default solver, and larger tables."""

import warnings
from functools import partial

import numpy as np
from scipy.optimize import approx_fprime
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, minmax_scale, scale
from threadpoolctl import threadpool_limits

from benchmarks.timing import run_timed, time_call
from oracles import tgt as oracle
from planewise import (
    Published,
    TranslationProblem,
    explain_groups,
    find_groups,
    fit_projection,
    load_dataset,
    solve_translations,
)

# These come from scikit-learn's Isomap.
warnings.filterwarnings("ignore", "The number of connected|Changing the sparsity")
SIZES = range(1, 14, 2)
FINITE_DIFFERENCE_STEP = np.sqrt(np.finfo(float).eps)


def make_record(work, size, elapsed, peer=None, peer_seconds=None):
    return {
        "work": work,
        "size": size,
        "seconds": elapsed,
        "peer": peer,
        "peer_seconds": peer_seconds,
    }


def make_blobs(n, d, n_groups, dtype=np.float64):
    rng = np.random.default_rng(5)
    groups, X = rng.integers(n_groups, size=n), rng.standard_normal((n, d), dtype)
    centers = rng.normal(0, 2, (n_groups, 3)) @ (
        rng.normal(size=(3, d)) * (rng.random(d) < max(0.05, 20 / d))
    )
    for group, center in enumerate(centers):
        X[groups == group] += center
    return X, groups


def build_housing_problem(name):
    """Build the replication's configuration of Housing under the projection `name`."""
    X = np.ascontiguousarray(minmax_scale(load_dataset("housing").X))
    projection = fit_projection(name, X)
    projector = projection.projector_.rescaled(np.sqrt(10 / projection.embedding.var()))
    groups = find_groups(projector.transform(X), 6)
    problem = TranslationProblem(X, projector, groups, 1.5, bounds=None)
    solve_translations(problem, [1], Published(max_steps=2))  # compile
    return problem


def bench_default_solver():
    for name in ("pca", "kpca", "isomap", "lle"):
        elapsed = time_call(solve_translations, build_housing_problem(name), SIZES)
        yield make_record(f"Default solver, {name}", "Housing, 7 sizes", elapsed)


def bench_published_solver():
    """Time the protocol, and its Jacobians against SciPy's, which the replication uses."""
    threadpool_limits(1)  # The solvers use one thread.
    for name in ("pca", "kpca", "isomap", "lle"):
        problem = build_housing_problem(name)
        elapsed = time_call(solve_translations, problem, SIZES, Published())
        yield make_record(f"Published solver, {name}", "Housing, 55 fits, 7 sizes", elapsed)

        model = oracle.make_reference_model(name).fit(problem.X)
        # The replication multiplies by PCA's components itself, without scikit-learn's checks.
        transform = model.components_.T.__rmatmul__ if name == "pca" else model.transform
        points = problem.X[:55] + 0.01
        ours = partial(
            problem.projector.linearize, points, np.full(points.shape[1], FINITE_DIFFERENCE_STEP)
        )
        elapsed = np.median([time_call(ours) for _ in range(21)])
        peer = "SciPy's approx_fprime over scikit-learn"
        peer_seconds = time_call(compute_finite_differences, transform, points)
        yield make_record(
            f"Its Jacobians, {name}", "Housing, 55 points", elapsed, peer, peer_seconds
        )


def compute_finite_differences(transform, points):
    return [
        approx_fprime(point, lambda x: transform(x[None])[0], FINITE_DIFFERENCE_STEP)
        for point in points
    ]


def bench_projections():
    for n in (300, 3000):
        X = make_blobs(n, 20, 5)[0] / 10
        for name in ("pca", "tsvd", "spca", "kpca", "isomap", "lle"):
            fit_projection(name, X[:50])  # compile
            projection, elapsed = run_timed(fit_projection, name, X)
            model, peer = run_timed(oracle.make_reference_model(name).fit, X)
            new = np.tile(X, (10, 1)) + 0.01
            yield make_record(
                f"fit_projection, {name}", f"{n:,} x 20", elapsed, "scikit-learn", peer
            )
            yield make_record(
                f"transform, {name}",
                f"{len(new):,} x 20",
                time_call(projection.transform, new),
                "scikit-learn",
                time_call(model.transform, new),
            )


def bench_explain_groups():
    for n, d, n_groups in (
        (2000, 100, 8),
        (20_000, 100, 8),
        (200_000, 100, 8),
        (2000, 1000, 8),
        (5000, 20, 50),
    ):
        X, groups = make_blobs(n, d, n_groups)
        projection, size = fit_projection("pca", X), f"{n:,} x {d:,}, {n_groups} groups"
        explain = partial(explain_groups, X, groups=groups, k=3)
        explain_groups(X[:200], projection, groups[:200] % 2)  # compile
        yield make_record("explain_groups, PCA", size, time_call(explain, projection))
        if n <= 20_000 and d == 100:
            nonlinear = np.tanh(projection.embedding / projection.embedding.std())
            yield make_record(
                "explain_groups, transitive",
                size,
                time_call(explain, projection, solver="transitive"),
            )
            yield make_record(
                "explain_groups, with scaling", size, time_call(explain, projection, stretch=True)
            )
            yield make_record("explain_groups, surrogate", size, time_call(explain, nonlinear))
            yield make_record("find_groups", f"{n:,} x 2", time_call(find_groups, nonlinear))


def bench_user_estimators():
    """Time a user's pipeline against the same projection from `fit_projection`."""
    table = load_dataset("housing").X
    X = scale(table)
    for name in ("kpca", "isomap", "lle"):
        ours = fit_projection(name, X)
        pipeline = make_pipeline(StandardScaler(), oracle.make_reference_model(name)).fit(table)
        groups = find_groups(ours.embedding, 4)
        explain_groups(X, ours, groups % 2, 1)  # compile
        elapsed, peer = time_call(explain_groups, table, pipeline, groups), "fit_projection's"
        work = f"explain_groups, own {name}"
        yield make_record(
            work, "Housing, 4 groups", elapsed, peer, time_call(explain_groups, X, ours, groups)
        )


def bench_auto_k():
    pbmc = load_dataset("pbmc")
    embeddings = {
        "t-SNE": TSNE(random_state=0).fit_transform(PCA(50, random_state=0).fit_transform(pbmc.X)),
        "PCA": fit_projection("pca", pbmc.X),
    }
    for name, embedding in embeddings.items():
        elapsed = time_call(explain_groups, pbmc.X, embedding, pbmc.y, "auto")
        yield make_record(f"explain_groups, k='auto', {name}", "PBMC, 10 groups", elapsed)


def bench_bipolar_size():
    X, groups = make_blobs(27_499, 13_166, 18)
    elapsed = time_call(lambda: explain_groups(X, fit_projection("pca", X), groups, k=10))
    return make_record(
        "fit_projection and explain_groups, PCA", "27,499 x 13,166, 18 groups, k = 10", elapsed
    )


def bench_explanation_methods():
    for n in (5000, 50_000):
        X, groups = make_blobs(n, 60, 6, np.float32)
        explanation = explain_groups(X, fit_projection("pca", X), groups, k=3)
        calls = {
            "score": [X, groups],
            "apply": [X, 0, 1],
            "transform": [X],
            "table": [],
            "plot": [0, 1],
        }
        for name, arguments in calls.items():
            yield make_record(
                f"Explanation.{name}",
                f"{n:,} x 60",
                time_call(getattr(explanation, name), *arguments),
            )


def bench_trained_projections():
    for n in (1000, 10_000):
        for name in ("vae", "umap"):
            yield make_record(
                f"fit_projection, {name}",
                f"{n:,} x 20",
                time_call(fit_projection, name, make_blobs(n, 20, 5)[0]),
            )
