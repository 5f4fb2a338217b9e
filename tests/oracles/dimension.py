"""Algorithm 1, one point at a time, in float64."""

import numpy as np


def count_dimensions(neighborhood, threshold=0.95):
    centered = neighborhood - neighborhood.mean(axis=0, dtype=float)
    variances = np.linalg.svd(centered, compute_uv=False) ** 2
    return (
        int(np.argmax(np.cumsum(variances) / variances.sum() > threshold)) + 1
        if variances.sum()
        else 0
    )


def compute_local_dimensions(X, indices, n_neighbors=120, threshold=0.95):
    """Compute the dimension at `X[indices]`, with neighbors searched among all of `X`."""
    from sklearn.neighbors import NearestNeighbors

    # scikit-learn computes float32 distances in float64, so a large float32 `X` needs no copy.
    neighbors = (
        NearestNeighbors(n_neighbors=n_neighbors, algorithm="brute")
        .fit(X)
        .kneighbors(X[indices])[1]
    )
    return np.array([count_dimensions(X[each], threshold) for each in neighbors])
