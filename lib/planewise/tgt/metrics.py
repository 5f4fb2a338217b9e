"""Matching within a radius epsilon, which underlies correctness and coverage, and similarity."""

import numba
import numpy as np
from scipy.spatial import KDTree

from planewise.outliers import find_outlier_samples

WITHIN_GROUP_FRACTION = 0.95  # Of each group, matched within that group at the default epsilon.
MIN_EPSILON_GROUP_SIZE = 20  # Distinct points that a group needs to influence epsilon.


def find_matches(points: np.ndarray, references: np.ndarray, epsilon: float) -> np.ndarray:
    """Return a mask (n_batch, n_points) of the `points` that have a reference within `epsilon`.

    `points` and `references` each have shape (n, 2) or (n_batch, n, 2).

    >>> find_matches(np.array([[0.0, 0], [3, 0]]), np.array([[0.0, 1]]), epsilon=1)
    array([[ True, False]])
    """
    return compute_squared_distances(points, references, epsilon, epsilon) <= epsilon**2


def compute_squared_distances(
    points: np.ndarray, references: np.ndarray, min_radius: float, max_radius: float
) -> np.ndarray:
    """Return each point's squared distance to its nearest reference, as in `find_matches`.

    A distance is exact between the radii. Otherwise it is only on the correct side of them.
    """
    # The spatial index is a uniform grid, stored as sorted keys. Building a k-d tree for each of
    # a solver's many small point sets would cost more than the queries.
    points = np.ascontiguousarray(points, float).reshape(-1, *points.shape[-2:])
    references = np.ascontiguousarray(references, float).reshape(-1, *references.shape[-2:])
    keys = _compute_grid_keys(references, float(max_radius))
    point_keys = _compute_grid_keys(points, float(max_radius))
    return _query_grid(points, references, (point_keys, keys, keys.argsort()), min_radius**2.0)


def compute_neighbor_distances(points: np.ndarray) -> np.ndarray:
    """Return each point's distance to its nearest neighbor, or infinity for a single point."""
    distinct, inverse, counts = np.unique(points, axis=0, return_inverse=True, return_counts=True)
    return np.where(counts > 1, 0, KDTree(distinct).query(distinct, k=2)[0][:, 1])[inverse]


def choose_epsilon(groups: list[np.ndarray]) -> float:
    """Return the smallest epsilon at which each group matches 95% of itself (Verma et al. 2021).

    Duplicate points count once. Groups of under 20 points are ignored unless all are that small:
    their large neighbor distances would inflate epsilon until every translation matched.
    """
    distinct = [np.unique(points, axis=0) for points in groups]
    eligible = [points for points in distinct if len(points) >= MIN_EPSILON_GROUP_SIZE]
    radii = [
        np.quantile(distances, WITHIN_GROUP_FRACTION, method="inverted_cdf")
        for distances in map(compute_neighbor_distances, eligible or distinct)
        if len(distances) > 1
    ]
    points = np.concatenate(groups)
    min_radius = 1e-3 * np.sqrt(points[~find_outlier_samples(points)].var(axis=0).mean())
    return float(max([*radii, min_radius]) * (1 + 1e-9))


def compute_similarity(sparser: np.ndarray, denser: np.ndarray) -> np.ndarray:
    """Return sum(|sparser| where denser != 0) / sum(|sparser|) for each pair of groups.

    This is Equation 2 of Reijnaers et al. (2021). The diagonal is 1, and a zero translation has 0.
    """
    weights = np.abs(sparser)
    totals = np.where(weights.any(axis=-1), weights.sum(axis=-1), 1)
    similarity = (weights * (denser != 0)).sum(axis=-1) / totals
    np.fill_diagonal(similarity, 1)
    return similarity


@numba.njit(cache=True, nogil=True)
def _compute_grid_keys(points: np.ndarray, spacing: float) -> np.ndarray:
    """Return column-major bin keys. Distant and non-finite points fall in the outermost bins."""
    keys = np.zeros(points.shape[:2], np.int64)
    for batch, i, axis in np.ndindex(points.shape):
        position = float(points[batch, i, axis] / spacing)
        position = min(position, 2.0**30) if position > -(2.0**30) else -(2.0**30)
        keys[batch, i] = (keys[batch, i] << 32) + int(np.floor(position))
    return keys


@numba.njit(cache=True, nogil=True)
def _query_grid(
    points: np.ndarray, references: np.ndarray, keys: tuple[np.ndarray, ...], min_distance: float
) -> np.ndarray:
    """Scan the 3 x 3 bins around each point, until a squared distance is at most `min_distance`."""
    point_keys, reference_keys, order = keys
    distances = np.empty((max(len(points), len(references)), points.shape[1]))
    n_references = references.shape[1]
    for batch in range(len(distances)):
        p, r = batch % len(points), batch % len(references)
        for i in range(points.shape[1]):
            nearest = np.inf
            for column in (0, -1, 1):
                key = point_keys[p, i] + (column << 32)
                low, high = 0, n_references
                while low < high:
                    middle = (low + high) // 2
                    is_below = reference_keys[r, order[r, middle]] < key - 1
                    low, high = (middle + 1, high) if is_below else (low, middle)
                for position in range(low, n_references):
                    j = order[r, position]
                    if reference_keys[r, j] > key + 1 or nearest <= min_distance:
                        break
                    dx = points[p, i, 0] - references[r, j, 0]
                    dy = points[p, i, 1] - references[r, j, 1]
                    nearest = dx**2 + dy**2 if dx**2 + dy**2 < nearest else nearest
                if nearest <= min_distance:
                    break
            distances[batch, i] = nearest
    return distances
