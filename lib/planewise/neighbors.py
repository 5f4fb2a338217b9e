"""Exact nearest neighbors, computed in batches, at any scale of the data."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from planewise.parallel import get_cpu_count, make_batch_slices, map_in_threads

MAX_TREE_WIDTH = 6  # With more columns, matrix products are faster than a k-d tree.


def find_nearest_neighbors(
    X: np.ndarray, k: int, queries: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of the `k` samples nearest to each query, ascending.

    Without `queries`, the samples of `X` are the queries, and each is its own first neighbor.
    """
    center = np.median(X[:: max(1, len(X) // 200)], axis=0).astype(float)
    points = X - center
    centered_queries = points if queries is None else queries - center
    if X.shape[1] <= MAX_TREE_WIDTH:
        ranks = range(1, k + 1)
        distances, indices = KDTree(points).query(centered_queries, ranks, workers=get_cpu_count())
    else:
        norms = compute_squared_norms(points)
        results = map_in_threads(
            lambda batch: _search_batch(centered_queries[batch], points, norms, k),
            make_batch_slices(len(centered_queries), len(X), 1 << 21),
            "Neighbors",
        )
        indices, distances = map(np.concatenate, zip(*results, strict=True))
    if queries is None:  # A duplicate may have been ranked before the sample itself.
        samples = np.arange(len(X))
        indices[samples, (indices == samples[:, None]).argmax(axis=1)] = indices[:, 0]
        indices[:, 0], distances[:, 0] = samples, 0
    return indices, distances


def compute_squared_norms(X: np.ndarray) -> np.ndarray:
    """Compute the squared Euclidean norm of each row."""
    return np.vecdot(X, X)


def compute_squared_distances(
    A: np.ndarray, B: np.ndarray, norms: np.ndarray | None = None
) -> np.ndarray:
    """Compute all squared distances between centered `A` and `B`. `norms` are `B`'s, squared."""
    squared = (-2 * A) @ B.T
    squared += compute_squared_norms(B) if norms is None else norms
    squared += compute_squared_norms(A)[:, None]
    return np.maximum(squared, 0, out=squared)


def select_smallest(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and values of each row's `k` smallest entries, the largest last."""
    columns = np.argpartition(values, k - 1, axis=1)[:, :k]
    return columns, np.take_along_axis(values, columns, axis=1)


def _search_batch(
    queries: np.ndarray, points: np.ndarray, norms: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    indices, squared = select_smallest(compute_squared_distances(queries, points, norms), k)
    # Cancellation erases a neighborhood that is tiny relative to its distance from the center.
    is_inexact = squared[:, -1] < 1e-9 * compute_squared_norms(queries)
    if is_inexact.any():
        exact = cdist(queries[is_inexact], points, "sqeuclidean")
        indices[is_inexact], squared[is_inexact] = select_smallest(exact, k)
    order = np.lexsort((indices, squared))
    distances = np.sqrt(np.take_along_axis(squared, order, axis=1))
    return np.take_along_axis(indices, order, axis=1), distances
