"""Literal reference implementations of TGT, with distance matrices and unbatched fits."""

import numpy as np
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist


def find_matches(points, references, epsilon):
    """Return the mask (n_points, n_references) of the pairs within `epsilon`."""
    return cdist(points, references) <= epsilon


def compute_scores(transform, X, groups, get_delta, epsilon):
    """Compute correctness and coverage of `get_delta(a, b)`, for the sorted groups."""
    X, groups = np.asarray(X, float), np.asarray(groups)
    names, embedding = np.unique(groups), transform(X)
    result = np.zeros((2, len(names), len(names)))
    for i, a in enumerate(names):
        for j, b in enumerate(names):
            points = transform(X[groups == a] + np.asarray(get_delta(a, b)))
            is_near = find_matches(points, embedding[groups == b], epsilon)
            min_matches = 2 if a == b else 1  # A point always matches itself.
            result[:, i, j] = (
                np.mean(is_near.sum(axis=1) >= min_matches),
                np.mean(is_near.sum(axis=0) >= min_matches),
            )
    return result


def run_replication_descent(
    transform,
    means,
    centroids,
    weight,
    sample_pair,
    order=2,
    n_iter_no_change=2000,
    max_steps=10**9,
):
    """Return one fit's offsets and step count. `sample_pair()` returns two group indices."""
    offsets, best_loss, best_step, step = np.zeros_like(means), np.inf, 0, 0

    def compute_loss(delta, a, b):
        residual = transform((means[a] + delta)[None])[0] - centroids[b]
        return residual @ residual + weight * np.linalg.norm(delta, order)

    while step - best_step <= n_iter_no_change and step < max_steps:
        if step % 10 == 0:
            a, b = sample_pair()
        delta = offsets[b] - offsets[a]
        loss = compute_loss(delta, a, b)
        mean_loss = loss if step == 0 else 0.99 * mean_loss + 0.01 * loss  # noqa: F821
        if mean_loss < best_loss - 1e-4:
            best_loss, best_step = mean_loss, step
        update = 5e-4 * np.clip(
            approx_fprime(delta, compute_loss, np.sqrt(np.finfo(float).eps), a, b), -5, 5
        )
        if a == 0:
            offsets[b] -= update
        elif b == 0:
            offsets[a] += update
        else:
            offsets[a] += update / 2
            offsets[b] -= update / 2
        step += 1
    return offsets, step


def run_plumb_descent(weights, means, centroids, weight, sample_pair, steps):
    """Return one fit's offsets under the solver of Plumb et al., for the map `x @ weights`."""
    offsets = np.zeros_like(means)
    for step in range(steps):
        if step % 5 == 0:
            a, b = sample_pair()
        delta = offsets[b] - offsets[a]
        residual = (means[a] + delta) @ weights - centroids[b]
        update = 0.01 * np.clip(weights @ residual + weight * np.sign(delta) / len(delta), -5, 5)
        fraction = 0.5 if a and b else 1.0
        offsets[a] += fraction * update * bool(a)
        offsets[b] -= fraction * update * bool(b)
    return offsets


def make_reference_model(name):
    """Return scikit-learn's estimator, with the replication's settings."""
    from sklearn import decomposition, manifold

    return {
        "pca": decomposition.PCA(2, random_state=0),
        "tsvd": decomposition.TruncatedSVD(2, n_iter=7, random_state=0),
        "spca": decomposition.SparsePCA(2, alpha=1e-4, random_state=0),
        "kpca": decomposition.KernelPCA(2, kernel="sigmoid", eigen_solver="dense"),
        "isomap": manifold.Isomap(n_neighbors=8, eigen_solver="dense"),
        "lle": manifold.LocallyLinearEmbedding(n_neighbors=8, eigen_solver="dense"),
    }[name]
