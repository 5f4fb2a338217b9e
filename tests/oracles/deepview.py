"""DeepView's distances and inverse, as in its paper: every pair, and every gradient step."""

import numpy as np
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist
from scipy.special import rel_entr


def compute_fisher_distances(probabilities, X):
    lengths = np.zeros((len(X), len(X)))
    for i in range(len(X) - 1):
        path = [probabilities(X[i] + step / 6 * (X[i + 1 :] - X[i])) for step in range(7)]
        for p, q in zip(path, path[1:], strict=False):  # noqa: RUF007
            divergence = (rel_entr(p, (p + q) / 2) + rel_entr(q, (p + q) / 2)).sum(axis=1) / 2
            lengths[i, i + 1 :] += np.sqrt(np.maximum(divergence, 0))
    return lengths + lengths.T


def compute_distances(probabilities, X):
    euclidean, fisher = cdist(X, X), compute_fisher_distances(probabilities, X)
    return 0.65 * euclidean / euclidean.max() + 0.35 * fisher / fisher.max()


def compute_weights(points, embedding):
    kernel = 1 / (
        1 + 500 / np.ptp(embedding, axis=0).mean() * cdist(points, embedding, "sqeuclidean")
    )
    return kernel / kernel.sum(axis=1, keepdims=True)


def fit_inverse_values(W, X):
    S = X.copy()
    for _ in range(2000):
        S -= 0.1 * (W.T @ (W @ S - X))
    return S


def compute_triangulated_weights(points, embedding, centroids):
    """Compute the weights of 2023, one point and one member at a time."""
    size = int(0.7 * len(embedding))
    margin = 1.1 * np.ptp(embedding, axis=0).mean()
    (x0, y0), (x1, y1) = embedding.min(axis=0) - margin, embedding.max(axis=0) + margin
    mesh = Delaunay(np.vstack([[[x0, y0], [x1, y0], [x0, y1], [x1, y1]], centroids]))
    rankings = cdist(mesh.points, embedding).argsort(axis=1)[:, :size]
    weights = compute_weights(points, embedding)
    for row, point in zip(weights, points, strict=True):
        queues = [iter(rankings[corner]) for corner in mesh.simplices[mesh.find_simplex(point)]]
        members = set()
        while len(members) < size:
            members.add(next(each for each in queues[len(members) % 3] if each not in members))
        row[[each not in members for each in range(len(embedding))]] = 0
    return weights / weights.sum(axis=1, keepdims=True)
